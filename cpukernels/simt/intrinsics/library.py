"""The libraries of `numba.cuda`: `libdevice`, `fp16`, `bf16` and the cache hints."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.simt.frontend.contraction import fused_multiply_add
from cpukernels.simt.intrinsics import arrays
from cpukernels.simt.intrinsics.libdevice import ELEMENTARY, MODES, TABLE, Entry, conversion
from cpukernels.simt.intrinsics.maths import rounded_once
from cpukernels.simt.ir.builder import Builder, describe
from cpukernels.simt.ir.program import DType
from cpukernels.simt.ir.promotion import BFLOAT16, HALF
from cpukernels.simt.ir.registry import Intrinsic


def _call(name: str, entry: Entry, b: Builder, *args: Any) -> Any:
    if len(args) != len(entry.operands):
        raise TypeError(f"{name} takes {len(entry.operands)} arguments, not {len(args)}")
    operands, results = list(map(b.cast, args, entry.operands)), entry.results
    flops = (results[0].kind in "fV") * (1 + ("fma" in entry.family.split("_")))
    return b.compute(name, entry, operands, list(results) if results[1:] else results[0], flops)


def _intrinsics(library: str, entries: dict[str, Entry]) -> dict[str, Intrinsic]:
    return {
        name: Intrinsic(functools.partial(_call, f"{library}.{name}", entry), f"{library}.{name}")
        for name, entry in entries.items()
    }


def _signed(entry: Entry) -> Entry:
    """Numba declares libdevice's unsigned results as signed."""
    kinds = (np.dtype(f"i{x.itemsize}") if x.kind == "u" else x for x in entry.results)
    return dataclasses.replace(entry, results=tuple(kinds))


def _of_halves(half: DType) -> dict[str, Entry]:
    """What `fp16` and `bf16` both have."""
    unary = "sin cos tanh log log2 log10 exp exp2 exp10 sqrt rsqrt floor ceil rint trunc"
    functions: dict[str, tuple[Callable[..., Any], int]] = {
        **{name: (rounded_once(ELEMENTARY[name]), 1) for name in unary.split()},
        **{"abs": (np.abs, 1), "neg": (np.negative, 1), "rcp": (rounded_once(np.reciprocal), 1)},
        **{name: (getattr(operator, name), 2) for name in ("add", "sub", "mul")},
        **{"div": (operator.truediv, 2), "max": (np.fmax, 2), "min": (np.fmin, 2)},
        **{"max_nan": (np.maximum, 2), "min_nan": (np.minimum, 2), "fma": (fused_multiply_add, 3)},
        "fma_relu": (lambda *x: np.maximum(fused_multiply_add(*x), half.type(0)), 3),
    }
    functions["tanh_approx"] = functions["tanh"]
    for name in ("add", "sub", "mul", "fma"):
        function, count = functions[f"{name}_rn"] = functions[name]
        functions[f"{name}_sat"] = (lambda *x, f=function: TABLE["saturatef"](f(*x)), count)
    entries = {name: Entry(name, f, (half,), (half,) * n) for name, (f, n) in functions.items()}
    truth = (np.dtype(bool),)
    for name in ("eq", "ne", "ge", "gt", "le", "lt"):
        for suffix, with_nan in (("", False), ("u", True)):
            test = functools.partial(_compare, getattr(operator, name), with_nan)
            entries[name + suffix] = Entry(name, test, truth, (half, half))
    entries["isnan"] = Entry("isnan", np.isnan, truth, (half,))
    entries["isinf"] = Entry(
        "isinf", lambda x: np.isinf(x) * np.where(x < 0, -1, 1), (np.dtype("i4"),), (half,)
    )
    return {f"h{name}": entry for name, entry in entries.items()}


def _compare(test: Callable[[Any, Any], Any], with_nan: bool, x: Any, y: Any) -> Any:
    return np.where(np.isnan(x) | np.isnan(y), with_nan, test(x, y))


def _bfloat16_casts() -> dict[str, Entry]:
    casts = {}
    for other in map(
        np.dtype, ["f4", "f8", *(f"{kind}{n}" for kind in "iu" for n in (1, 2, 4, 8))]
    ):
        for old, new in ((other, BFLOAT16), (BFLOAT16, other)):
            for mode in MODES:
                casts[f"{old}_to_{new}_{mode}"] = Entry("", conversion(new, mode), (new,), (old,))
            if other.kind == "f":
                casts[f"{old}_to_{new}"] = casts[f"{old}_to_{new}_rn"]
            elif other.itemsize == 2:
                view = operator.methodcaller("view", new)
                casts[f"{old}_as_{new}"] = Entry("", view, (new,), (old,))
    return casts


LIBDEVICE = _intrinsics("libdevice", {name: _signed(entry) for name, entry in TABLE.items()})
FP16 = _intrinsics("fp16", _of_halves(HALF))
FP16["hne"] = FP16["hneu"]  # as `!=` does, Numba's holds for NaN
BF16 = _intrinsics("bf16", _of_halves(BFLOAT16) | _bfloat16_casts())


def _hinted(name: str, b: Builder, array: Any, i: Any, *value: Any) -> Any:
    """Caches are not simulated, so this is a plain load or store."""
    if not isinstance(array, arrays.Array) or len(value) != name.startswith("st"):
        raise TypeError(f"{name} does not take {describe((array, i, *value))}")
    return arrays.store(b, array, i, *value) if value else arrays.load(b, array, i)


CACHE_HINTS = {
    name: Intrinsic(functools.partial(_hinted, name), name)
    for name in ("ldca", "ldcg", "ldcs", "ldlu", "ldcv", "stcg", "stcs", "stwb", "stwt")
}
