#!/usr/bin/env bash
# Install the built wheel, with no extras, outside the checkout; run the demo and the README's examples.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$1" -m pip wheel --quiet --no-deps --wheel-dir "$work" "$root"
"$1" -m venv "$work/env"
cd "$work"
env/bin/pip install --quiet outsize-*.whl
env/bin/outsize demo --size 128MiB --budget 32MiB --steps 5
sed -n '/^```python$/,/^```$/{/^```/!p;}' "$root/README.md" > readme.py
test -s readme.py
env/bin/python readme.py
