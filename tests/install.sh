#!/usr/bin/env bash
# Usage: install.sh PYTHON [OVERRIDES...]
# Installs the last commit from a wheel and from a git URL, and runs `distill` outside the checkout.
# The new environments borrow PYTHON's dependencies, which saves installing PyTorch twice more.
set -euo pipefail
repository=$(git rev-parse --show-toplevel)
python=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

git clone --quiet "$repository" "$work/clone"
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" "$work/clone"
rm -rf "$work/clone"

for source in "$work"/distill-*.whl "git+file://$repository"; do
    environment=$(mktemp -d -p "$work")
    "$python" -m venv "$environment"
    "$environment/bin/python" -m pip install --quiet --no-deps "$source"
    packages "$python" > "$(packages "$environment/bin/python")/borrowed.pth"
    (
        cd "$environment"
        bin/python -c 'import sys, distill.conf; assert distill.conf.__file__.startswith(sys.prefix)'
        bin/distill output_dir=run trainer.progress=false "$@"
        test -s run/student.safetensors
    )
done
