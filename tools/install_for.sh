#!/usr/bin/env bash
# Installs our dependencies and the tests' for another system, from its wheels.
# Usage: install_for.sh FOLDER PYTHON_VERSION PLATFORM... [-- MORE_PACKAGES...]
set -euo pipefail
cd "$(dirname "$0")/.."
options=(--target "$1" --python-version "$2")
shift 2
while [ $# -gt 0 ] && [ "$1" != -- ]; do options+=(--platform "$1") && shift; done

python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
  python3 -m pip install --quiet --only-binary=:all: --no-compile "${options[@]}" \
    --requirement /dev/stdin pytest hypothesis gguf safetensors scipy "$@"
