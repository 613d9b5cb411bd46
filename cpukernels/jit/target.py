"""The instruction set that kernels are compiled for.

It is a *level* that many CPUs share, so that compiled code can be shared too: the highest that
Numba's target has. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` therefore steer it.
"""

import mmap
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

from llvmlite import binding
from numba.core import config
from numba.core.codegen import get_host_cpu_features

from cpukernels.system import arm_features, cache_line


class Level(NamedTuple):
    """One of LLVM's CPU models, and the features that are added to it."""

    model: str
    extras: tuple[str, ...] = ()


_ARM = "aarch64", "arm64"
_V1 = ("sse2",)
_V2 = *_V1, "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16", "sahf"
_V3 = *_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"
_V4 = *_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"
_ICE_LAKE = "avx512vnni", "avx512vbmi", "avx512vbmi2"
# What each model has, by the x86-64 psABI. A list of features that names the key implies the rest.
_MODELS = {
    "x86-64": ("", _V1),
    "x86-64-v2": ("sse4.2", _V2),
    "x86-64-v3": ("avx2", _V3),
    "x86-64-v4": ("avx512f", _V4),
    "generic": ("", ()),
}
# For each architecture, from the highest down.
LEVELS = {
    "x86_64": {
        "avx512-bf16": Level("x86-64-v4", (*_ICE_LAKE, "avx512bf16")),
        "avx512-vbmi": Level("x86-64-v4", _ICE_LAKE),
        "avx512-vnni": Level("x86-64-v4", ("avx512vnni",)),
        "avx512": Level("x86-64-v4"),
        "avx2-vnni": Level("x86-64-v3", ("avxvnni",)),
        "avx2": Level("x86-64-v3"),
        "sse4": Level("x86-64-v2"),
        "sse2": Level("x86-64"),
    },
    "aarch64": {
        "neon-i8mm": Level("generic", ("dotprod", "i8mm")),
        "neon-dotprod": Level("generic", ("dotprod",)),
        "neon": Level("generic"),
    },
}


@dataclass(frozen=True)
class Target:
    """A CPU, as far as code generation cares."""

    triple: str
    cpu: str  # its own name, which chooses a family of cores and keys the tunings
    level: Level
    compiles_only: bool = False  # for a wheel: no compiled code is run, so results are unset
    cache_line: int = 64  # bytes
    page: int = 4096  # bytes: the hardware prefetches within so many

    @property
    def features(self) -> frozenset[str]:
        return frozenset(_MODELS[self.level.model][1] + self.level.extras)

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(_ARM)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def isa(self) -> str:
        """The name of the file in `layouts/` that suits this target."""
        if self.is_arm:
            return "neon"
        return {"x86-64-v4": "avx512", "x86-64-v3": "avx2"}.get(self.level.model, "generic")

    @property
    def vector_bytes(self) -> int:
        return {"avx512": 64, "avx2": 32}.get(self.isa, 16)

    @property
    def registers(self) -> int:
        return 32 if self.isa in ("avx512", "neon") else 16

    @property
    def has_fma(self) -> bool:
        return self.isa != "generic"

    @property
    def converts_float16(self) -> bool:
        return self.isa != "generic"


def target_for(triple: str, cpu: str, flags: str) -> Target:
    """Find the highest level of a CPU, whose features are given as in "+avx2,-avx512f"."""
    has, lacks = ({x[1:] for x in flags.split(",") if x.startswith(sign)} for sign in "+-")

    def fits(level: Level) -> bool:
        key, implied = _MODELS[level.model]
        return has >= {key, *level.extras} - {""} and lacks.isdisjoint(implied)

    levels = LEVELS.get(triple.partition("-")[0].replace("arm64", "aarch64"), {})
    return Target(triple, cpu, next(filter(fits, levels.values()), Level("generic")))


def _numba_target() -> Target:
    cpu, flags = vars(config)["CPU_NAME"], vars(config)["CPU_FEATURES"]
    triple = binding.get_process_triple()
    if flags is None and triple.startswith(_ARM):  # LLVM reports too few of these
        flags = ",".join(f"+{each}" for each in arm_features())
    target = target_for(
        triple,
        binding.get_host_cpu_name() if cpu is None else cpu,
        get_host_cpu_features() if flags is None else flags,
    )
    # Kernels move whole lines in registers, and prefetch a few pages ahead: hence the limits.
    line, page = 128 if cache_line() >= 128 else 64, min(mmap.PAGESIZE, 16384)
    return replace(target, cache_line=line, page=page)


def _wheel_target(name: str) -> Target:
    """The level of this name on a system like this one, or for "native" Numba's target."""
    if name == "native":
        return replace(_numba_target(), compiles_only=True)
    system = binding.get_process_triple().partition("-")[2]
    for arch, levels in LEVELS.items():
        if name in levels:
            target = Target(f"{arch}-{system}", name, levels[name], compiles_only=True)
            is_apple = target.is_arm and system.startswith("apple")
            return replace(target, cache_line=128, page=16384) if is_apple else target
    known = ", ".join(name for levels in LEVELS.values() for name in levels)
    raise ValueError(f"a level must be one of native, {known}, got {name!r}")


_FOR_WHEEL = os.environ.get("_CPUKERNELS_BUILD_FOR")  # only tools/build_backend.py sets it
TARGET = _wheel_target(_FOR_WHEEL) if _FOR_WHEEL else _numba_target()
