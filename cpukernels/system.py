"""What the operating system knows about the CPU, and LLVM does not."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

# For each of LLVM's features: the entry of Linux's auxiliary vector and its bit (`asm/hwcap.h`),
# and macOS's name.
_ARM_FEATURES = {"dotprod": (16, 20, "FEAT_DotProd"), "i8mm": (26, 13, "FEAT_I8MM")}
_WINDOWS_DOTPROD = 43  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE


def sysctl(name: str) -> int:
    """Read one of macOS's numbers. It is 0 if there is none of this name."""
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    arguments = ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    ctypes.CDLL(None).sysctlbyname(name.encode(), *arguments)
    return value.value


def arm_features() -> list[str]:
    """List the optional instructions that this AArch64 CPU has, of those that kernels use."""
    if sys.platform == "darwin":
        return [
            key for key, (*_, name) in _ARM_FEATURES.items() if sysctl(f"hw.optional.arm.{name}")
        ]
    if sys.platform == "win32":
        has_feature = ctypes.WinDLL("kernel32").IsProcessorFeaturePresent
        return ["dotprod"] if has_feature(_WINDOWS_DOTPROD) else []
    if sys.platform == "linux":
        read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return [key for key, (entry, bit, _) in _ARM_FEATURES.items() if read(entry) >> bit & 1]
    return []


def cache_line() -> int:
    """Find the bytes in a cache line, or 0 if the system does not tell."""
    if pretended := os.environ.get("_CPUKERNELS_CACHE_LINE"):  # tests stand in for other CPUs
        return int(pretended)
    if sys.platform == "darwin":
        return sysctl("hw.cachelinesize")
    with suppress(OSError, ValueError):
        return int(
            Path("/sys/devices/system/cpu/cpu0/cache/index0/coherency_line_size").read_text()
        )
    return 0
