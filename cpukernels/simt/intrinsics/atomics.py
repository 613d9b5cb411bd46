"""`cuda.atomic`. The lanes of one instruction take their turns in order."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from cpukernels.simd import Span
from cpukernels.simt.engine.memory import Access, Reference, bits
from cpukernels.simt.engine.native import native
from cpukernels.simt.intrinsics.arrays import Array, access
from cpukernels.simt.ir.builder import Builder, constant, describe
from cpukernels.simt.ir.registry import Intrinsic

_NAMES = ["add", "sub", "max", "min", "nanmax", "nanmin", "exch", "cas", "inc", "dec"]
_NAMES += ["and_", "or_", "xor"]
ADD, SUB, MAX, MIN, NANMAX, NANMIN, EXCH, CAS, INC, DEC, AND, OR, XOR = range(13)
_KINDS = dict.fromkeys(_NAMES[:EXCH], "iuf") | {"inc": "u", "dec": "u"}  # the others take "iu"


@native
def _update(
    data: Span, at: Span, count: int, code: int, values: Span, expected: Span, old: Span, new: Span
) -> None:
    for i in range(count):
        k, value = at[i], values[i]
        was = old[i] = data[k]
        if code == ADD:
            data[k] = was + value
        elif code == SUB:
            data[k] = was - value
        elif code == INC:
            data[k] = 0 if was >= value else np.int64(was) + 1
        elif code == DEC and 0 < was <= value:
            data[k] = np.int64(was) - 1
        elif (
            code in (EXCH, DEC)
            or (code == CAS and was == expected[i])
            or (code in (MAX, NANMAX) and value > was)
            or (code in (MIN, NANMIN) and value < was)
            or (code in (NANMAX, NANMIN) and was != was)
        ):
            data[k] = value
        new[i] = data[k]


@native
def _update_bits(
    data: Span, at: Span, count: int, code: int, values: Span, _: Span, old: Span, new: Span
) -> None:
    for i in range(count):
        x, y = data[at[i]], values[i]
        old[i] = x
        new[i] = x & y if code == AND else x | y if code == OR else x ^ y
        data[at[i]] = new[i]


def updater(code: int) -> Callable[..., None]:
    """The loop for an operation. Those on bits stand apart, since floats would not compile."""
    return _update if code < AND else _update_bits


def _atomic(name: str, b: Builder, array: Any, index: Any, *operands: Any) -> Any:
    kinds = _KINDS.get(name, "iu")
    if not isinstance(array, Array):
        raise TypeError(f"atomic.{name} takes an array, not {describe(array)}")
    if array.dtype.kind not in kinds or array.dtype.itemsize < 4:
        names = {"i": "int", "u": "uint", "f": "float"}
        offered = ", ".join(f"{names[kind]}{size}" for kind in kinds for size in (32, 64))
        raise TypeError(f"atomic.{name} takes an array of {offered}, not of {array.dtype}")
    block, code = b.block, _NAMES.index(name)

    def perform(each: Access, *columns: Any) -> Any:
        if not each.is_aligned:
            site = each.reference.site
            raise ValueError(f"{site.file}:{site.line}: an atomic's address must be aligned")
        data = each.elements(each.buffer.data, array.dtype)
        old = data[each.key]
        new = np.empty_like(old)
        if name != "exch":
            each.check_set()
        each.unset(clear=True)
        values, expected = np.ascontiguousarray(columns[-1]), np.ascontiguousarray(columns[0])
        updater(code)(data, each.key, len(old), code, values, expected, old, new)
        each.written = bits(new)
        each.changed = each.written != bits(old)
        each.is_observed = result not in step.dead
        if each.is_observed and not each.changed.any():
            each.group.batch.launch.polled.add(block.position)
        each.announce()
        return old

    reference = Reference("atomic", b.site, b.subject, array.dtype, operation=name)
    result = access(
        b, reference, array, index, perform, *(b.cast(x, array.dtype) for x in operands)
    )
    step = block.instructions[-1]
    return result


def _intrinsic(name: str) -> Intrinsic:
    return Intrinsic(lambda b, ary, idx, val: _atomic(name, b, ary, idx, val), f"atomic.{name}")


atomic = SimpleNamespace(
    **{name: _intrinsic(name) for name in _NAMES if name != "cas"},
    cas=Intrinsic(
        lambda b, ary, idx, old, val: _atomic("cas", b, ary, idx, old, val), "atomic.cas"
    ),
    compare_and_swap=Intrinsic(
        lambda b, ary, old, val: _atomic("cas", b, ary, constant(0), old, val),
        "atomic.compare_and_swap",
    ),
)
