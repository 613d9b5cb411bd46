"""The data caches of a performance core, as the operating system reports them.

The operating system is asked directly because no portable library tells one core's share:
`py-cpuinfo` adds up the caches of all cores, and hwloc has no wheel for most platforms.
"""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from cpukernels.system import sysctl


class Caches(NamedTuple):
    """Bytes. `l1` and `l2` are one core's share; `l3` is whole, and 0 if there is none."""

    l1: int
    l2: int
    l3: int


# Where the system does not tell (some containers and Arm boards): small enough for any laptop.
FALLBACK = Caches(32 << 10, 256 << 10, 0)


def _largest(cores: Iterable[dict[int, int]]) -> Caches:
    """Performance cores have the most L2 to themselves."""
    sizes = max(cores, key=lambda core: (core.get(2, 0), core.get(1, 0)), default={})
    return Caches(sizes.get(1) or FALLBACK.l1, sizes.get(2) or FALLBACK.l2, sizes.get(3, 0))


def _count_cpus(bitmap: Path) -> int:
    return int(bitmap.read_text().replace(",", ""), 16).bit_count()


def linux_caches(cpus: Iterable[int], root: Path = Path("/sys/devices/system/cpu")) -> Caches:
    """Read the caches from sysfs, for the best of these CPUs."""

    def caches_of(cpu: Path) -> dict[int, int]:
        sizes, siblings = {}, _count_cpus(cpu / "topology/thread_siblings")
        for index in (size.parent for size in cpu.glob("cache/index*/size")):
            if (index / "type").read_text().strip() != "Instruction":
                level = int((index / "level").read_text())
                cores = max(_count_cpus(index / "shared_cpu_map") // siblings, 1)
                size = int((index / "size").read_text().strip().removesuffix("K")) << 10
                sizes[level] = size // cores if level < 3 else size
        return sizes

    ordered = sorted(cpus)
    sample = ordered[:: max(len(ordered) // 16, 1)]  # a server's hundreds of CPUs are all alike
    return _largest(caches_of(root / f"cpu{cpu}") for cpu in sample)


def macos_caches(sysctl: Callable[[str], int]) -> Caches:
    """Read the caches from `sysctl`, which gives 0 for a missing name.

    Level 0 is the fastest kind of core.
    """
    prefix = "hw.perflevel0" if sysctl("hw.perflevel0.l2cachesize") else "hw"
    threads_per_core = max(sysctl("hw.logicalcpu") // max(sysctl("hw.physicalcpu"), 1), 1)
    sharing = max(sysctl("hw.perflevel0.cpusperl2") // threads_per_core, 1)
    l1, l2, l3 = (sysctl(f"{prefix}.{name}cachesize") for name in ("l1d", "l2", "l3"))
    return _largest([{1: l1, 2: l2 // sharing, 3: l3}])


# SYSTEM_LOGICAL_PROCESSOR_INFORMATION: mask, relationship, a cache's level, size and type.
WINDOWS_RECORD = struct.Struct("<QI4xB3xII4x")
_CORE, _CACHE, _INSTRUCTION = 0, 2, 1


def windows_caches(records: bytes) -> Caches:
    """Read the caches from what `GetLogicalProcessorInformation` writes."""
    rows = list(WINDOWS_RECORD.iter_unpack(records))
    cores = [mask for mask, relationship, *_ in rows if relationship == _CORE]
    return _largest(
        {
            level: size // sum(bool(mask & other) for other in cores) if level < 3 else size
            for mask, relationship, level, size, kind in rows
            if relationship == _CACHE and kind != _INSTRUCTION and mask & core
        }
        for core in cores
    )


def detect_caches(cpus: Iterable[int]) -> Caches:
    """The caches to size blocks for, given the CPUs that this process may use."""
    if sys.platform == "darwin":
        return macos_caches(sysctl)
    if sys.platform == "win32":
        query, size = ctypes.WinDLL("kernel32").GetLogicalProcessorInformation, ctypes.c_uint32(0)
        query(None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        query(records, ctypes.byref(size))
        return windows_caches(records.raw)
    try:
        return linux_caches(cpus)
    except (OSError, ValueError):
        return FALLBACK
