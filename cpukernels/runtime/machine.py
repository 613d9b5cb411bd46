"""The machine: its instruction set, its caches and the cores that this process may use."""

import functools
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from cpukernels.jit.interrupts import uninterrupted
from cpukernels.runtime.caches import detect_caches
from cpukernels.simd import TARGET


@dataclass(frozen=True)
class Machine:
    """What kernels are compiled and sized for.

    Attributes
    ----------
    cpu : str
        LLVM's name for the processor.
    isa : str
        "avx512", "avx2", "neon" or "generic".
    vector_bytes : int
        The width of a vector register.
    cores : int
        Physical cores, within the CPU affinity and a container's CPU quota.
    l1, l2 : int
        Bytes of data cache that one performance core has to itself.
    l3 : int
        Bytes of shared cache; 0 if there is none.
    """

    cpu: str
    isa: str
    vector_bytes: int
    cores: int
    l1: int
    l2: int
    l3: int


def cpu_quota(root: Path = Path("/")) -> float:
    """The CPUs' worth of time that this process's control groups allow; infinite without a limit.

    joblib and loky can tell too, but importing them changes other libraries' settings.
    """
    groups, limits = [], [math.inf]
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in groups):
        if controllers and "cpu" not in controllers.split(","):
            continue
        version_1 = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
        mount, files = version_1 if controllers else ("", ["cpu.max"])
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):  # a parent's limit binds too
            folder = root / "sys/fs/cgroup" / mount / each
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    limits.append(int(quota) / int(period))
    return min(limits)


def _allowed_cpus() -> list[int]:
    if hasattr(psutil.Process, "cpu_affinity"):  # macOS has no affinity
        return list(psutil.Process().cpu_affinity())
    return list(range(os.cpu_count() or 1))


@functools.cache
def machine() -> Machine:
    """Describe the machine that kernels are compiled and sized for.

    Examples
    --------
    >>> ck.machine().vector_bytes in (16, 32, 64)
    True
    """
    return uninterrupted(_detect)


def _detect() -> Machine:
    cpus = _allowed_cpus()
    # A core's second hardware thread shares its vector units and caches, and so adds nothing.
    cores = min(len(cpus), psutil.cpu_count(logical=False) or len(cpus), cpu_quota())
    return Machine(
        TARGET.cpu, TARGET.isa, TARGET.vector_bytes, math.ceil(cores), *detect_caches(cpus)
    )
