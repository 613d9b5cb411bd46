"""Tensor cores: a warp multiplies 16 x 16 fragments, float16 in and float32 out.

This is the simulator's own, after CUDA C's `nvcuda::wmma`: Numba has nothing like it, so a kernel
that uses it does not run on a GPU. All lanes of a warp make each call, with the same arguments.

Lane l holds a run of row l % 16, and moves it in accesses of up to 16 bytes, as `ldmatrix` does.
So a fragment's rows start on multiples of 16 bytes, and the usual counters and checks apply.

Examples
--------
>>> from cpukernels.simt import cuda, wmma
>>> @cuda.jit
... def square(a, out):
...     fragment = wmma.load(a, 0, 0)
...     wmma.store(out, 0, 0, wmma.mma(fragment, fragment, wmma.fill(0.5)))
>>> out = np.empty((16, 16), np.float32)
>>> square[1, 32](np.ones((16, 16), np.float16), out)
>>> float(out[3, 4])
16.5
"""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpukernels.simt.engine.lanes import Group, by_warp
from cpukernels.simt.intrinsics import arrays, threads
from cpukernels.simt.intrinsics.arithmetic import dtype_argument
from cpukernels.simt.intrinsics.containers import integer
from cpukernels.simt.intrinsics.warp import collective
from cpukernels.simt.ir.builder import Builder, Compound, constant, describe
from cpukernels.simt.ir.program import DType, Number, Site
from cpukernels.simt.ir.registry import Intrinsic

__all__ = ["fill", "load", "mma", "store"]

_SIDE = 16
_ALL_LANES = constant(-1)


@dataclass(frozen=True)
class _Fragment(Compound):
    dtype: DType
    values: tuple[Number, ...]  # this lane's run


def _run_length(b: Builder) -> int:
    return _SIDE * _SIDE // b.program.warp_size


def _checked_dtype(name: str, dtype: DType) -> DType:
    if dtype not in (np.float16, np.float32):
        raise TypeError(f"{name} works on float16 and float32, not {dtype}")
    return dtype


def _fragment(name: str, value: Any, dtype: Any) -> _Fragment:
    if not isinstance(value, _Fragment) or value.dtype != dtype:
        given = f"one of {value.dtype}" if isinstance(value, _Fragment) else describe(value)
        raise TypeError(f"{name} must be a fragment of {np.dtype(dtype)}, not {given}")
    return value


def _check_warps(name: str, site: Site, group: Group, *arguments: Any) -> None:
    """Report warps that are not whole, or whose lanes give different arguments."""
    launch, threads = group.batch.launch, group.batch.first_thread + group.lanes
    partial = np.bincount(group.warp)[group.warp] < group.batch.warp_size
    if partial.any():
        launch.find("mask", site, f"calls {name} without the rest of its warp", threads[partial])
        return
    for each in arguments:
        if each.ndim and (differs := each != by_warp(group, each)[group.warp, 0]).any():
            launch.find("mask", site, f"gives {name} another tile than lane 0", threads[differs])
            return


def _pieces(b: Builder, name: str, array: Any, row: Any, col: Any) -> tuple[list[Any], int]:
    """Where each of a lane's accesses starts, and the elements in one."""
    if not isinstance(array, arrays.Array) or len(array.shape) != 2:
        raise TypeError(f"{name} takes an array of two dimensions")
    size, site, length = _checked_dtype(name, array.dtype).itemsize, b.site, _run_length(b)
    b.require(lambda x: x == size, array.strides[1:], f"{name} needs contiguous rows")
    row, col = integer(row), integer(col)
    same = [array.buffer, array.offset, row, col]
    collective(b, name, lambda g, _, *x: _check_warps(name, site, g, *x), _ALL_LANES, same, None)
    run, within = b.apply(divmod, threads.laneid.rule(b), constant(_SIDE))
    row = b.apply(operator.add, row, within)
    col = b.apply(operator.add, col, b.apply(operator.mul, run, constant(length)))
    count = min(length, 16 // size)
    return [(row, b.apply(operator.add, col, constant(k))) for k in range(0, length, count)], count


@Intrinsic
def fill(b: Builder, value: Any, dtype: Any = np.float32) -> Any:
    """A fragment that holds one value throughout: by default a float32 accumulator."""
    dtype = _checked_dtype("wmma.fill", dtype_argument(dtype))
    return _Fragment(dtype, (b.cast(value, dtype),) * _run_length(b))


@Intrinsic
def load(b: Builder, array: Any, row: Any, col: Any) -> Any:
    """`array[row : row + 16, col : col + 16]`: an operand if float16, an accumulator if float32."""
    starts, count = _pieces(b, "wmma.load", array, row, col)
    values = (value for start in starts for value in arrays.load(b, array, start, count))
    return _Fragment(array.dtype, tuple(values))


@Intrinsic
def store(b: Builder, array: Any, row: Any, col: Any, fragment: Any) -> None:
    """`array[row : row + 16, col : col + 16] = fragment`, which has the array's dtype."""
    starts, count = _pieces(b, "wmma.store", array, row, col)
    values = _fragment("what wmma.store writes", fragment, array.dtype).values
    for k, start in enumerate(starts):
        arrays.store(b, array, start, *values[k * count : (k + 1) * count])


@Intrinsic
def mma(b: Builder, left: Any, right: Any, total: Any) -> Any:
    """`left @ right + total`, rounded once to float32. Hardware may differ in the last bits."""
    operands = [
        *_fragment("wmma.mma's first argument", left, np.float16).values,
        *_fragment("wmma.mma's second argument", right, np.float16).values,
        *_fragment("wmma.mma's third argument", total, np.float32).values,
    ]
    site, length = b.site, _run_length(b)
    runs = _SIDE // length  # in a row

    def run(group: Group, mask: Any, *values: Any) -> Any:
        _check_warps("wmma.mma", site, group)
        held = np.array([by_warp(group, each) for each in values], np.float64)
        # (operand, element of a run, warp, run, row) becomes (operand, warp, row, column).
        tiles = held.reshape(3, length, -1, runs, _SIDE).transpose(0, 2, 4, 3, 1)
        x, y, z = tiles.reshape(3, -1, _SIDE, _SIDE)
        result = (np.einsum("wik,wkj->wij", x, y) + z).astype(np.float32)
        piece, row = np.divmod(group.laneid, _SIDE)
        return tuple(result[group.warp, row, piece * length + k] for k in range(length))

    whole_warp = constant(np.uint64(2**b.program.warp_size - 1))
    args, flops = [whole_warp, *operands], 2 * _SIDE * length
    values = b.emit("wmma.mma", run, args, [np.float32] * length, scope="warp", flops=flops)
    return _Fragment(np.dtype(np.float32), values)
