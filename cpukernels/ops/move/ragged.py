"""`rows` without a plan: compiled code checks the arrays and fills the kernel's table.

A plan takes microseconds for each piece, and ragged pieces never repeat. This takes nanoseconds.
It raises no error of its own: whatever it is not sure of, it leaves to the family.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.dispatch.cost import CYCLES_PER_THREAD, threads_for
from cpukernels.dispatch.settings import get_num_threads
from cpukernels.ops.move.join import CYCLES_PER_RUN, CYCLES_PER_STEP, rows_launch
from cpukernels.ops.move.plan import CYCLES_PER_BYTE
from cpukernels.runtime import results
from cpukernels.runtime.arrays import Array, element_of
from cpukernels.runtime.launch import arguments
from cpukernels.runtime.objects import (
    Builtin,
    axes_of,
    call_object,
    data_of,
    dtype_word,
    is_writeable,
    items_of,
    length_of,
    new_array,
    numpy_api,
    release,
    retain,
    type_of,
    words_of,
)
from cpukernels.simd import Span, address_of, cdiv, inline, maximum, minimum, span_at, stack
from cpukernels.simd.calls import call_c
from cpukernels.simd.pages import PAGE

MOST_PLANNED = 64  # arrays; for more, planning costs more than any other algorithm could save
_FEW_ROWS = CYCLES_PER_STEP // CYCLES_PER_RUN  # with more, `pieces` may be cheaper
_MOST_AXES, _MOST_BYTES = 64, 1 << 56
_ARRAYS, _AXIS, _OUT, _COUNT = range(4)
_ITEMSIZE_OF, _ALONE, _SHARED, _NDARRAY, _NONE, _DTYPE_NAME, _INT64, _API, _STACKS = range(9)


@functools.lru_cache(maxsize=64)
def _itemsize_of(dtype: np.dtype[Any]) -> int:
    """0 unless `dtype_word` tells all about the dtype, and the result has it too."""
    return dtype.itemsize if dtype.isnative and (dtype.kind == "c" or element_of(dtype)) else 0


@functools.cache
def _launch(threads: int) -> Callable[..., None]:
    table, out = arguments(2)
    return rows_launch(threads).on(table, table, out).function


def _join_shared(table: Array, result: Array, out: Array | None, cycles: int) -> Array:
    """Fill a result that is large enough for threads, and perhaps for recycled memory."""
    if out is None and result.nbytes >= results.RECYCLED.start:
        result = results.new_array(result.shape, result.dtype)
    _launch(threads_for(cycles, min(get_num_threads(), cdiv(result.nbytes, PAGE))))(table, result)
    return result


@inline
def _runs(x: int, axis: int, itemsize: int) -> tuple[int, int, int]:
    """The number of an array's runs, their stride, and their bytes: -1 if it is not such runs."""
    rank, shape, strides = axes_of(x)
    count, stride, size, is_even = 1, 0, itemsize, True
    for i in range(rank - 1, axis - 1, -1):
        is_even &= shape[i] == 1 or strides[i] == size
        size *= shape[i]
    for i in range(axis - 1, -1, -1):
        stride = strides[i] if count == 1 else stride
        is_even &= shape[i] == 1 or strides[i] == stride * count
        count *= shape[i]
    return count, stride, size if is_even or not size * count else -1


@inline
def _matches(x: int, model: int, rank: int, shape: Span, but: int) -> bool:
    """Whether `x` has the type and dtype of `model`, and this shape but for one axis."""
    if type_of(x) != type_of(model) or dtype_word(x) != dtype_word(model):
        return False
    own_rank, own, _ = axes_of(x)
    alike = rank < 0 or own_rank == rank
    for i in range(rank if alike else 0):
        alike &= i == but or own[i] == shape[i]
    return alike


@inline
def _fill(table: Span, arrays: int, axis: int, stacks: int, itemsize: int, shape: Span) -> int:
    """Write the table, with the addresses behind it, and the result's shape. Give its rank, or 0.

    An `axis` of -1 stands for None. With `stacks`, 1 or 0, it is a new one.
    """
    first, count, along = items_of(arrays)[0], length_of(arrays), maximum(axis, 0)
    rank, common, _ = axes_of(first)
    rows, pieces, row_bytes, length = _runs(first, along, itemsize)[0], 0, 0, 0
    if rows > _FEW_ROWS and count <= MOST_PLANNED:
        return 0
    for i in range(count):
        x = items_of(arrays)[i]
        if not _matches(x, first, rank if axis >= 0 else -1, common, -1 if stacks else axis):
            return 0
        _, stride, size = _runs(x, along, itemsize)
        if size < 0 or not 0 < rows * (1.0 + row_bytes + size) < _MOST_BYTES:
            return 0
        if size:
            pieces, position = pieces + 1, 3 * (1 + count) + i
            table[3 * pieces], table[3 * pieces + 1], table[3 * pieces + 2] = position, stride, size
            table[position] = data_of(x, 0)
        row_bytes += size
        length += 1 if stacks else axes_of(x)[1][along] if axis >= 0 else size // itemsize
    table[0], table[1], table[2] = pieces, row_bytes, rows * row_bytes
    for i in range(rank):
        shape[i + stacks * (i >= along)] = common[i]
    shape[along] = length
    return 0 if not pieces else rank + stacks if axis >= 0 else 1


@inline
def _is_apart(out: int, table: Span) -> bool:
    """Whether no piece reaches into `out`."""
    apart, rows = True, table[2] // table[1]
    for k in range(1, 1 + table[0]):
        start, reach = table[table[3 * k]] - data_of(out, 0), (rows - 1) * table[3 * k + 1]
        low, high = start + minimum(reach, 0), start + maximum(reach, 0) + table[3 * k + 2]
        apart &= high <= 0 or low >= table[2]
    return apart


@inline
def _stacks(own: Span) -> int:
    return int(own[_STACKS] != own[_NONE])


@inline
def _join_as(own: Span, given: Span, axis: int, dtype: int, itemsize: int) -> int:
    """A new reference to the result, or to None. 0 after an exception."""
    arrays, out, api = given[_ARRAYS], given[_OUT], words_of(own[_API])
    shape, call = stack("int64", _MOST_AXES), stack("int64", 4)
    shape[0] = 3 + 4 * length_of(arrays)
    call[0] = new_array(api, own[_INT64], 1, shape, 0)
    if not call[0]:
        return 0
    table = span_at(data_of(call[0], 0), "int64")
    rank = _fill(table, arrays, axis, _stacks(own), itemsize, shape)
    if rank and out != own[_NONE]:
        fits = _matches(out, items_of(arrays)[0], rank, shape, -1) and is_writeable(out)
        rank *= fits and _runs(out, 0, itemsize)[2] > 0 and _is_apart(out, table)
    result = (
        new_array(api, dtype, rank, shape, 0)
        if rank and out == own[_NONE]
        else retain(out if rank else own[_NONE])
    )
    if rank and result:
        cycles = int(table[2] * CYCLES_PER_BYTE) + table[2] // table[1] * table[0] * CYCLES_PER_RUN
        call[1], call[2] = result, out
        if cycles < 2 * CYCLES_PER_THREAD:
            done = call_object(own[_ALONE], address_of(call), 2)
            result = retain(result) if done else 0
            release(done)
        else:
            call[3] = call_c("PyLong_FromLongLong", cycles)
            result = call_object(own[_SHARED], address_of(call), 4) if call[3] else 0
            release(call[3])
        release(call[1])
    release(call[0])
    return result


@Builtin
def _join(state: int, arguments: int, count: int) -> int:
    own, given, cell = items_of(state), span_at(arguments, "int64"), stack("int64", 1)
    first = items_of(given[_ARRAYS])[0] if count == _COUNT and length_of(given[_ARRAYS]) else 0
    if not first or type_of(first) != own[_NDARRAY]:
        return retain(own[_NONE])
    axis, rank = -1, axes_of(first)[0] + _stacks(own)
    if rank > _MOST_AXES or (_stacks(own) and given[_AXIS] == own[_NONE]):
        return retain(own[_NONE])
    if given[_AXIS] != own[_NONE]:
        cell[0] = 0
        axis = call_c("PyLong_AsLongLongAndOverflow", given[_AXIS], address_of(cell))
        if cell[0] or not -rank <= axis < rank:
            return retain(own[_NONE])
        axis += rank if axis < 0 else 0
    cell[0] = call_c("PyObject_GetAttr", first, own[_DTYPE_NAME])
    size, result = call_object(own[_ITEMSIZE_OF], address_of(cell), 1), 0
    if size:
        itemsize = call_c("PyLong_AsLongLong", size)
        result = _join_as(own, given, axis, cell[0], itemsize) if itemsize else retain(own[_NONE])
    release(size)
    release(cell[0])
    return result


@_join.twin
def _leave_to_family(*_: Any) -> None:
    return None


@functools.cache
def joiner(stacks: bool) -> Callable[..., Array | None]:
    """A function of (a tuple of arrays, an int or None, out), which gives the result or None."""
    constants = np.ndarray, None, "dtype", np.dtype(np.int64), numpy_api()
    return _join.bind(_itemsize_of, _launch(1), _join_shared, *constants, stacks or None)
