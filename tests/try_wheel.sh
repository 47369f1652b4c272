#!/usr/bin/env bash
# Install the built wheel, with no extras, outside the checkout; run the demo and the README's examples.
# The argument is the bin folder of an environment that has uv.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

bin=$(cd "$1" && pwd)
"$bin/uv" build --quiet --wheel --python "$bin/python" --out-dir "$work" "$root"
cd "$work"
"$bin/uv" venv --quiet --python "$bin/python" env
"$bin/uv" pip install --quiet --python env/bin/python outsize-*.whl
env/bin/outsize demo --size 128MiB --budget 32MiB --steps 5
sed -n '/^```python$/,/^```$/{/^```/!p;}' "$root/README.md" > readme.py
test -s readme.py
env/bin/python readme.py
