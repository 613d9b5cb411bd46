"""Whether a kernel gives what NumPy would for a call: its values, its order and its warnings.

Kernels give no warnings. But an overflow, a division by zero or an invalid operation leaves an
infinity or a NaN in the result, so such a result is dropped, and NumPy does the call again.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from cpukernels.dispatch.settings import changed_settings, current_settings, get_num_threads
from cpukernels.ops.contract.api import dot, einsum
from cpukernels.ops.contract.subscripts import parse
from cpukernels.runtime.arrays import Array, by_stride

FLOATS = frozenset(map(np.dtype, "fd"))
REALS = FLOATS | frozenset(map(np.dtype, "?bBhHiIlLqQ"))
INEXACT = FLOATS | frozenset(map(np.dtype, "FD"))

_REFUSALS = TypeError, ValueError, IndexError, OverflowError  # NumPy then raises its own
_NUMBERS = frozenset({int, float, np.float32, np.float64, np.int32, np.int64})
_WORDS = frozenset({type(None), bool, str})
_LONGEST_LIST = 1024
_SAMPLES = 61
_LARGEST = 1e38  # of a scalar: NumPy warns if one overflows float32
_TAME = {"f": 1e27, "d": 1e200}  # a result's sum of squares; beyond it, a step may have overflowed


def in_c_order(arrays: Sequence[Array]) -> bool:
    """Whether all axes lie from the outermost to the innermost, as then do those of a result."""
    for x in arrays:
        if not x.flags.c_contiguous:
            strides = [stride for n, stride in zip(x.shape, x.strides, strict=True) if n > 1]
            if min(strides) <= 0 or strides != sorted(strides, reverse=True):
                return False
    return True


def in_one_order(arrays: Sequence[Array]) -> bool:
    """Whether they are in C order, or else alike and in Fortran order."""
    shape = arrays[0].shape
    return in_c_order(arrays) or all(x.flags.f_contiguous and x.shape == shape for x in arrays)


def matrices_or_c_order(arrays: Sequence[Array]) -> bool:
    """For a result that takes at most one axis's place from a matrix."""
    return in_c_order([x for x in arrays if x.ndim > 2])


def in_any_order(_: Sequence[Array]) -> bool:
    """For a result whose order does not follow from the arguments'."""
    return True


def _looks_finite(x: Array) -> bool:
    """Sample an argument. If it is full of NaN, the kernel's result would only be dropped."""
    return x.dtype.kind not in "fc" or bool(np.isfinite(x.flat[:: x.size // _SAMPLES | 1]).all())


def _is_tame(result: Any) -> bool:
    """Whether a result is finite, and far from overflowing."""
    if result.dtype.kind not in "fc":
        return True
    flat = result.ravel("K").view(part := result.dtype.char.lower())
    if current_settings().logs:  # a profile is to show the program's own calls
        with changed_settings(logs=()):
            return _is_tame(result)
    return bool(dot(flat, flat) < _TAME[part])


class Rule(NamedTuple):
    """The calls of one function that go to the operator."""

    least: int  # elements in an argument, below which NumPy is done before the checks are
    positional: int  # arguments at most
    keywords: str = ""
    dtypes: frozenset[np.dtype[Any]] = FLOATS
    order: Callable[[Sequence[Array]], bool] = in_c_order
    warns: bool = True  # whether NumPy may
    skips_nan: bool = False
    threads: int = 1  # at least; only for a function whose bits are NumPy's
    joins: bool = False  # whether the first argument is a list of the arrays
    through: Callable[..., Any] | None = None  # calls the operator; it may refuse by returning None

    def function(self, theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        """Make the replacement. A small call pays only for its first lines."""
        least, allowed, ours = self.least, frozenset(self.keywords.split()), self.through or ours

        def call(*args: Any, **keywords: Any) -> Any:
            for x in args:
                if type(x) is ndarray and x.size >= least:
                    return large(args, keywords)
            return theirs(*args, **keywords)

        def join(*args: Any, **keywords: Any) -> Any:
            x = args[0][0] if args and type(args[0]) in (list, tuple) and args[0] else None
            if type(x) is ndarray and x.size >= least:
                return large(args, keywords)
            return theirs(*args, **keywords)

        def large(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            fits = len(args) <= self.positional and keywords.keys() <= allowed
            result = self._attempt(ours, args, keywords) if fits else None
            return theirs(*args, **keywords) if result is None else result

        return join if self.joins else call

    def _attempt(self, ours: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
        """The operator's result, or None if NumPy has to do the call."""
        arrays: list[Array] = []
        others = (x for name, x in keywords.items() if name != "out")
        if not (self._are_plain((*args, *others), arrays) and self.order(arrays)):
            return None
        if self.threads > 1 and get_num_threads() < self.threads:
            return None
        if (out := keywords.get("out")) is not None and not _is_spare(out, arrays):
            return None
        if self.warns and np.geterr()["under"] != "ignore":  # an underflow leaves no trace
            return None
        if self.warns and not self.skips_nan and not all(map(_looks_finite, arrays)):
            return None
        try:
            result = ours(*args, **keywords)
        except _REFUSALS:
            return None
        return result if result is None or not self.warns or _is_tame(result) else None

    def _are_plain(self, values: Iterable[Any], arrays: list[Array]) -> bool:
        """Whether all are arrays of these dtypes, small numbers or lists. Collect the arrays."""
        for x in values:
            if (kind := type(x)) is ndarray:
                arrays.append(x)
                plain = x.dtype in self.dtypes and x.size
            elif kind in (list, tuple):
                plain = len(x) <= _LONGEST_LIST and self._are_plain(x, arrays)
            else:
                plain = kind in _WORDS or (kind in _NUMBERS and -_LARGEST < x < _LARGEST)
            if not plain:
                return False
        return True


def _is_spare(out: Any, arrays: Sequence[Array]) -> bool:
    """Whether `out` needs no cast, and NumPy could still do the call after it has been written."""
    if type(out) is not ndarray or not out.flags.forc:
        return False
    return all(x.dtype == out.dtype and not np.may_share_memory(x, out) for x in arrays)


@functools.lru_cache(maxsize=256)
def _einsum_layout(subscripts: str, optimize: Any, *operands: Any) -> tuple[Any, Any]:
    """The result's shape from its outermost axis on, and the way back to the order of its labels.

    NumPy's order follows from its path and from the strides, so it is asked, with tiny operands.
    """
    inputs, output = parse(subscripts, tuple(len(shape) for shape, _ in operands))
    extents, tiny = dict[Any, int](), []
    for labels, (shape, strides) in zip(inputs, operands, strict=True):
        extents |= {x: max(n, extents.get(x, 1)) for x, n in zip(labels, shape, strict=True)}
        order = by_stride(range(len(shape)), strides)
        tiny.append(np.ones([min(shape[i], 2) for i in order]).transpose(np.argsort(order)))
    if optimize:
        hollow = (np.broadcast_to(0.0, shape) for shape, _ in operands)
        optimize = np.einsum_path(subscripts, *hollow, optimize=optimize)[0]
    order = by_stride(range(len(output)), np.einsum(subscripts, *tiny, optimize=optimize).strides)
    return [extents[output[i]] for i in order], np.argsort(order).tolist()


def einsum_in_numpys_order(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    """Refuse one operand, which may give a view, and a broadcast one, whose order is not told."""
    if type(subscripts) is not str or len(operands) < 2:
        return None
    if not all(type(x) is ndarray and x.ndim and all(x.strides) for x in operands):
        return None
    shape, back = _einsum_layout(subscripts, optimize, *((x.shape, x.strides) for x in operands))
    out = (
        np.empty(shape, np.result_type(*operands)).transpose(back) if back != sorted(back) else None
    )
    return einsum(subscripts, *operands, out=out, optimize=optimize)
