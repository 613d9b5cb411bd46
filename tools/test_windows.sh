#!/usr/bin/env bash
# Runs the smoke tests and those of runtime/ and formats/ with Python for Windows, under Wine.
# Needs Debian's wine and wine64, and micromamba. Arguments go to pytest, in place of those tests.
set -euo pipefail
cd "$(dirname "$0")/.."
windows=$(realpath -m "${WINDOWS_DIR:-.windows}")

if [ ! -e "$windows/ready" ]; then
  rm -rf "$windows/python"
  micromamba create --quiet --yes --prefix "$windows/python" --platform win-64 \
    --override-channels --channel conda-forge python=3.12
  rm "$windows/python/DLLs/_wmi.pyd"  # Wine 8 crashes in it, and `platform` can do without
  # Code in Rust, as safetensors is, wants random bytes from a library that Wine 8 lacks.
  echo "EXPORTS ProcessPrng = advapi32.SystemFunction036" > "$windows/random.def"
  ld -m i386pep --shared --entry 0 -o "$windows/python/bcryptprimitives.dll" "$windows/random.def"
  tools/install_for.sh "$windows/python/Lib/site-packages" 3.12 win_amd64 -- colorama
  touch "$windows/ready"
fi

# No .NET and no browser, which Wine would offer to download, and Microsoft's own C library.
export WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b" WINEPREFIX=$windows/wine WINEDEBUG=-all
[ $# -gt 0 ] || set -- -m "not lengthy" tests/test_smoke.py tests/runtime tests/formats
PYTHONPATH=Z:$PWD PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
  wine "$windows/python/python.exe" -m pytest "$@" 2>&1 < /dev/null | cat  # Python needs a pipe
