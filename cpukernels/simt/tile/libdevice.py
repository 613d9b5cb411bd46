"""`triton.language.extra`: libdevice, whose functions are chosen by their arguments' types."""

import functools
from collections import defaultdict
from typing import Any

from cpukernels.simt.cuda.modules import module
from cpukernels.simt.intrinsics.libdevice import TABLE, Entry
from cpukernels.simt.ir.builder import Builder
from cpukernels.simt.ir.registry import Intrinsic
from cpukernels.simt.tile import dtypes
from cpukernels.simt.tile.tensor import Tensor, elementwise, tensor

_TESTS = ("isnan", "isinf", "finitef", "isfinited")  # truth values here, and integers in C


def _call(name: str, entries: list[Entry], b: Builder, *args: Any) -> Tensor:
    operands = list(map(tensor, args))
    given = tuple(each.dtype.stored for each in operands)
    entry = next((each for each in entries if each.operands == given), None)
    if entry is None:
        offered = " or ".join(f"({', '.join(map(str, each.operands))})" for each in entries)
        raise TypeError(f"libdevice.{name} takes {offered}, not {operands}")
    kind = dtypes.int1 if name in _TESTS else dtypes.BY_NUMPY[entry.results[0]]
    if name.startswith(("float2u", "double2u", "float_as_u")):  # Triton declares these as signed
        kind = dtypes.int32 if kind == dtypes.uint32 else dtypes.int64
    return elementwise(b, name, entry, kind, *operands, flops=kind.is_floating())


def _functions() -> dict[str, Intrinsic]:
    families = defaultdict(list)
    for entry in TABLE.values():
        if len(entry.results) == 1:
            families[entry.family].append(entry)
    return {
        name: Intrinsic(functools.partial(_call, name, x), name) for name, x in families.items()
    }


libdevice = module("triton.language.extra.libdevice", **_functions())
extra = module(
    "triton.language.extra",
    libdevice=libdevice,
    cuda=module(
        "triton.language.extra.cuda",
        libdevice=libdevice,
        # A launch has ended before the next begins, so there is nothing to wait for.
        **{name: Intrinsic(lambda b: None, name) for name in ("gdc_wait", "gdc_launch_dependents")},
    ),
)
