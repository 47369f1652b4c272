#!/usr/bin/env bash
# Install the package, with no extras, outside the checkout; run the demo and the README's examples.
# The arguments are the bin folder of an environment that has uv, and `wheel` or `git` (the last commit).
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

bin=$(cd "$1" && pwd)
cd "$work"
package="outsize @ git+file://$root"
if [ "$2" = wheel ]; then
    "$bin/uv" build --quiet --wheel --python "$bin/python" --out-dir . "$root"
    package=$(ls outsize-*.whl)
fi
"$bin/uv" venv --quiet --python "$bin/python" env
"$bin/uv" pip install --quiet --python env/bin/python "$package"
env/bin/outsize demo --size 128MiB --budget 32MiB --steps 5
sed -n '/^```python$/,/^```$/{/^```/!p;}' "$root/README.md" > readme.py
test -s readme.py
env/bin/python readme.py
