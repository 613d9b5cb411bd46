"""What differs between families of cores that share an instruction set, from `layouts/cores/`."""

import os
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from cpukernels.jit.target import TARGET


class Core(NamedTuple):
    """Choices that were measured on a family of cores. `default.toml` explains each."""

    slow_masked_stores: bool
    follows_many_rows: bool
    sweep_depth: int
    sweep_rows: int
    read_ahead_rows: int
    panel_rows: int
    packs_colliding_rows: bool
    l2_slowdown: float
    pair_dot_slowdown: float
    prefetches_gathers: bool
    prefetches_transposed: bool
    prefetches_for_one_query: bool


def shipped_folder() -> Path:
    """The folder `layouts`, inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / "layouts" if (package / "layouts").is_dir() else package.parent / "layouts"


def _chosen_core() -> dict[str, Any]:
    """The one that `CPUKERNELS_CORE` names, or else the one for this CPU."""
    files = sorted(shipped_folder().glob("cores/*.toml"))
    cores = {path.stem: tomllib.loads(path.read_text("utf-8")) for path in files}
    fitting = (name for name, core in cores.items() if TARGET.cpu.startswith(tuple(core["cpus"])))
    name = os.environ.get("CPUKERNELS_CORE", "").strip().lower() or next(fitting, "default")
    if name not in cores:
        raise ValueError(f"CPUKERNELS_CORE must be one of {', '.join(cores)}, got {name!r}")
    return cores["default"] | cores[name]


_CHOSEN = _chosen_core()
CORE = Core._make(_CHOSEN[key] for key in Core._fields)
LLVM_TUNING: str | None = _CHOSEN["llvm_tuning"].get(TARGET.isa)
