#!/usr/bin/env bash
# Runs the smoke tests on the oldest and the newest Python and Numba, and on free-threaded Python.
# Needs micromamba, for the Pythons. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$(realpath -m "${VERSIONS_DIR:-.versions}")

smoke() {
  local home=$folder/$1 python=$2 packages=$3
  if [ ! -e "$home/ready" ]; then
    rm -rf "$home"
    micromamba create --quiet --yes --prefix "$home" --override-channels --channel conda-forge \
      "$python" pip
    # shellcheck disable=SC2086
    "$home/bin/python" -m pip install --quiet --no-compile --editable . pytest $packages
    touch "$home/ready"
  fi
  "$home/bin/python" -c "import numba, sys; print(sys.version, 'with Numba', numba.__version__)"
  "$home/bin/python" -m pytest -q --noconftest -p no:cacheprovider tests/test_smoke.py "${@:4}"
}

(smoke oldest python=3.11 "numba==0.66.* numpy==2.0.*" "$@") &
smoke newest python=3.15 "" "$@"
wait $!
PYTHON_GIL=0 smoke free-threaded python-freethreading=3.14 "" "$@"
