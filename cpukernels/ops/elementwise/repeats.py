"""A fused function's call that is like an earlier one, recognised in compiled code."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cpukernels.ops.elementwise.formula import Formula
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.objects import (
    Builtin,
    axes_of,
    call_object,
    dtype_word,
    items_of,
    length_of,
    release,
    retain,
    type_of,
)
from cpukernels.simd import address_of, span_at, stack
from cpukernels.simd.calls import call_c


class Repeat(NamedTuple):
    """What a call must be like for a trace to serve it again, and how to run it then."""

    arguments: tuple[Any, ...]  # an array stands for any with axes and its dtype
    probes: tuple[Callable[[], Any], ...]  # see `Reach`
    values: tuple[Any, ...]
    record: Array | None
    options: tuple[Formula]
    run: Callable[..., Any]


_ARGUMENTS, _PROBES, _VALUES, _RECORD, _OPTIONS, _RUN = range(6)
_REPEAT, _GIVEN, _OUT, _ALGO, _COUNT = range(5)
_NDARRAY, _NONE = range(2)


@Builtin
def _repeat(state: int, arguments: int, count: int) -> int:
    ndarray, none = items_of(state)[_NDARRAY], items_of(state)[_NONE]
    call, given = stack("int64", 5), span_at(arguments, "int64")
    if count != _COUNT:
        return retain(none)
    known, args, arrays = items_of(given[_REPEAT]), given[_GIVEN], 0
    if length_of(args) != length_of(known[_ARGUMENTS]):
        return retain(none)
    for i in range(length_of(args)):
        x, model = items_of(args)[i], items_of(known[_ARGUMENTS])[i]
        if type_of(x) == ndarray and type_of(model) == ndarray:
            if dtype_word(x) != dtype_word(model) or not axes_of(x)[0]:
                return retain(none)
            arrays += 1
        elif x != model:
            return retain(none)
    for i in range(length_of(known[_PROBES])):
        value = call_object(items_of(known[_PROBES])[i])
        release(value)
        if value != items_of(known[_VALUES])[i]:
            return retain(none) if value else 0
    inputs = call_c("PyTuple_New", 1 + arrays)
    if not inputs:
        return 0
    items_of(inputs)[0], arrays = retain(known[_RECORD]), 0
    for i in range(length_of(args)):
        if type_of(items_of(args)[i]) == ndarray:
            arrays += 1
            items_of(inputs)[arrays] = retain(items_of(args)[i])
    call[0], call[1], call[2], call[3] = inputs, known[_OPTIONS], given[_OUT], given[_ALGO]
    call[4] = none
    result = call_object(known[_RUN], address_of(call), 5)
    release(inputs)
    return result


@_repeat.twin
def _leave_to_caller(*_: Any) -> None:
    return None


@functools.cache
def repeater() -> Callable[..., Any]:
    """A function of (a `Repeat`, the arguments, out, algo), which gives the result or None."""
    return _repeat.bind(np.ndarray, None)
