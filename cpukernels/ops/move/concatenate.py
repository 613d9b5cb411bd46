"""`concatenate` and its algorithms."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, numpy_fallback
from cpukernels.dispatch.family import Family
from cpukernels.ops.move.join import Join, Piece
from cpukernels.ops.move.pieces import one_by_one
from cpukernels.ops.move.rows import pieces_are_rows, rows
from cpukernels.ops.move.transpose import COPIES
from cpukernels.runtime.arrays import Array, element_of, result_for
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.options import checked_axis, whole_number

_MOST_REMEMBERED = 64  # arrays; what is remembered of a call grows with their number


def _joined_shape(arrays: Sequence[Array], axis: int) -> tuple[int, ...]:
    first = arrays[0].shape
    before, after = first[:axis], first[axis + 1 :]
    for i, x in enumerate(arrays):
        if x.ndim != len(first) or x.shape[:axis] != before or x.shape[axis + 1 :] != after:
            raise ValueError(
                f"concatenate: arrays[{i}] has shape {x.shape} and arrays[0] {first}, "
                f"expected them to differ only along axis {axis}"
            )
    return (*before, sum(x.shape[axis] for x in arrays), *after)


def _analyse(*arguments: Any) -> Join:
    *arrays, out, axis = arguments
    if not arrays:
        raise ValueError("concatenate: arrays is empty, expected at least one array")
    if axis is None:
        shape: tuple[int, ...] = (sum(x.size for x in arrays),)
    elif not arrays[0].ndim:
        raise ValueError("concatenate: arrays[0] has no axes; only axis=None joins such arrays")
    else:
        axis = checked_axis("concatenate", axis, arrays[0].ndim)
        shape = _joined_shape(arrays, axis)
    dtypes = dict.fromkeys(x.dtype for x in arrays)
    try:  # `result_type` has other rules for strings beside numbers
        dtype = np.concatenate([np.empty(0, each) for each in dtypes]).dtype
    except TypeError as error:
        names = ", ".join(map(str, dtypes))
        raise type(error)(f"concatenate: arrays have dtypes {names}, with no common one") from None
    converted = [each for each in dtypes if each != dtype]
    exotic = dtype.hasobject or any(not (element_of(x) and element_of(dtype)) for x in converted)
    pieces = tuple(Piece(x.shape, x.strides, x.dtype) for x in arrays)
    return Join((result_for("concatenate", shape, dtype, out),), pieces, axis, exotic)


def _with_numpy(p: Join) -> Launch:
    def run(*arrays: Array) -> None:
        np.concatenate(arrays[:-1], p.axis, arrays[-1])

    return run


_new_family = partial(
    Family,
    "concatenate",
    _analyse,
    Algorithm("rows", rows, legal=pieces_are_rows),
    Algorithm("pieces", partial(one_by_one, COPIES)),
    Algorithm("naive", partial(one_by_one, COPIES[-1:])),
    numpy_fallback(_with_numpy),
    any_strides=True,
)
CONCATENATE: Family[Join] = _new_family()


@CONCATENATE.operator
def concatenate(
    arrays: Sequence[ArrayLike] | Array,
    axis: int | None = 0,
    out: Array | None = None,
    *,
    algo: str | None = None,
) -> Array:
    """Join arrays along an axis that they have.

    Parameters
    ----------
    arrays : sequence of array_like
        Their shapes differ only along `axis`. They may have any dtypes and strides.
    axis : int or None
        With None, each array is flattened first.
    out : ndarray, optional
        Where to put the result. If it overlaps an input, the result passes through a new array.
    algo : str, optional
        One of `algorithms(concatenate)`, in place of the cheapest.

    Returns
    -------
    ndarray
        C-contiguous, with the dtype and the values that `np.concatenate` gives.

    Examples
    --------
    >>> ck.concatenate([[[1, 2]], [[0.5]]], axis=1)
    array([[1. , 2. , 0.5]])
    """
    if type(arrays) not in (list, tuple):
        indexed = hasattr(arrays, "__getitem__") and not isinstance(arrays, Mapping)
        if not (indexed and np.iterable(arrays)):
            raise TypeError(f"concatenate: arrays must be a sequence, got {type(arrays).__name__}")
    inputs = tuple(arrays)
    options = (axis if axis is None else whole_number("concatenate", "axis", axis),)
    family = CONCATENATE if len(inputs) <= _MOST_REMEMBERED else _new_family()
    return family.run(inputs, options, out, algo, (arrays, axis))
