"""The instruction set that kernels are compiled for.

It is Numba's target and not the host, so `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` steer it.
"""

from dataclasses import dataclass

from llvmlite import binding
from numba.core import config
from numba.core.codegen import get_host_cpu_features


@dataclass(frozen=True)
class Target:
    """A CPU, as far as code generation cares."""

    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def isa(self) -> str:
        """The name of the file in `layouts/` that suits this target."""
        if self.is_arm:  # LLVM may list no features on Arm, but AArch64 always has NEON
            return "neon"
        if "avx512f" in self.features:
            return "avx512"
        return "avx2" if "avx2" in self.features else "generic"

    @property
    def vector_bytes(self) -> int:
        return {"avx512": 64, "avx2": 32}.get(self.isa, 16)

    @property
    def registers(self) -> int:
        return 32 if self.isa in ("avx512", "neon") else 16

    @property
    def has_fma(self) -> bool:
        return self.is_arm or not self.features.isdisjoint({"fma", "avx512f"})

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or not self.features.isdisjoint({"f16c", "avx512f"})


def _numba_target() -> Target:
    settings = vars(config)
    cpu, features = settings["CPU_NAME"], settings["CPU_FEATURES"]
    flags = get_host_cpu_features() if features is None else features
    return Target(
        triple=binding.get_process_triple(),
        cpu=binding.get_host_cpu_name() if cpu is None else cpu,
        features=frozenset(flag[1:] for flag in flags.split(",") if flag.startswith("+")),
    )


TARGET = _numba_target()
