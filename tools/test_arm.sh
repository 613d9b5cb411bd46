#!/usr/bin/env bash
# Runs tests/test_smoke.py as four Arm CPUs under qemu, some twenty times slower than natively.
# Needs Debian's qemu-user and mmdebstrap. ARM_CPUS chooses among them; arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
arm=${ARM_DIR:-.arm}

if [ ! -e "$arm/ready" ]; then
  rm -rf "$arm/root" "$arm/site"
  mkdir -p "$arm"
  mmdebstrap --quiet --variant=extract --architectures=arm64 \
    --include=python3.11,libstdc++6,zlib1g bookworm "$arm/root"
  tools/install_for.sh "$arm/site" 3.11 manylinux{_2_28,_2_27,2014}_aarch64
  touch "$arm/ready"
fi

for cpu in ${ARM_CPUS:-cortex-a72 neoverse-n1 neoverse-v2 apple-m1}; do
  # qemu has neither of the last two, so they run on models that have their instructions.
  case $cpu in
    cortex-a72) level=neon line=64 qemu=(-cpu "$cpu") ;;
    neoverse-n1) level=neon-dotprod line=64 qemu=(-cpu "$cpu") ;;
    neoverse-v2) level=neon-i8mm line=64 qemu=(-cpu "max,sve=off,sme=off,pauth=off") ;;
    apple-m1) level=neon-dotprod line=128 qemu=(-cpu neoverse-n1 -p 16384) ;;
    *) echo "no such CPU: $cpu" && exit 2 ;;
  esac
  echo "$cpu"
  EXPECTED_LEVEL=$level _CPUKERNELS_CACHE_LINE=$line NUMBA_CPU_NAME=$cpu \
    PYTHONPATH=$arm/site PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
    qemu-aarch64 "${qemu[@]}" -L "$arm/root" "$arm/root/usr/bin/python3.11" \
    -m pytest --noconftest tests/test_smoke.py "$@"
done
