"""Reductions, scans and maps with the user's function, and sorting, gathering and counting.

The user's function is written for scalars. It is inlined on whole tiles, once for each level of a
tree, and always gets earlier elements as its first arguments.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.simt.engine.undefined import Origin, worst
from cpukernels.simt.ir.builder import Builder
from cpukernels.simt.ir.registry import Intrinsic
from cpukernels.simt.tile import dtypes, maths, shapes
from cpukernels.simt.tile.operators import require_mask
from cpukernels.simt.tile.tensor import (
    Tensor,
    common_shape,
    compute,
    expand,
    method,
    rearranged,
    tensor,
    variable,
    whole,
)

Tiles = tuple[Tensor, ...]


def _tiles(input: Any) -> Tiles:
    tiles = tuple(map(tensor, input if isinstance(input, tuple) else (input,)))
    if len({each.shape for each in tiles}) != 1 or not tiles[0].shape:
        raise TypeError(f"expected tiles of one shape, got {list(tiles)}")
    return tiles


def _taken(b: Builder, tiles: Tiles, axis: int, indices: Any) -> Tiles:
    shape = tuple(len(indices) if k == axis else n for k, n in enumerate(tiles[0].shape))
    return tuple(
        rearranged(b, "take", lambda x: x.take(indices, axis + 1), [each], shape) for each in tiles
    )


def _combined(b: Any, function: Any, earlier: Tiles, later: Tiles) -> Tiles:
    found = b.on_each_element(function, (*earlier, *later))
    results = tuple(map(tensor, found if isinstance(found, tuple) else (found,)))
    if [each.dtype for each in results] != [each.dtype for each in later]:
        raise TypeError(
            f"the function turns {[x.dtype for x in later]} into {[x.dtype for x in results]}"
        )
    return tuple(expand(b, each, later[0].shape) for each in results)


@method
def reduce(b: Builder, input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False) -> Any:
    tiles = _tiles(input)
    shape = tiles[0].shape
    axes = range(len(shape)) if axis is None else [shapes.checked_axis(axis, len(shape))]
    for along in reversed(axes):
        while (size := tiles[0].shape[along]) > 1:
            pairs = (_taken(b, tiles, along, np.arange(k, size, 2)) for k in (0, 1))
            tiles = _combined(b, combine_fn, *pairs)
    left = tuple(n for k, n in enumerate(tiles[0].shape) if keep_dims or k not in axes)
    tiles = tuple(shapes.reshape.rule(b, each, left) for each in tiles)
    return tiles if isinstance(input, tuple) else tiles[0]


@method
def associative_scan(
    b: Builder, input: Any, axis: int, combine_fn: Any, reverse: bool = False
) -> Any:
    tiles = _tiles(input)
    rank = len(tiles[0].shape)
    along = shapes.checked_axis(axis, rank)
    size = tiles[0].shape[along]
    order = np.arange(size)[:: -1 if reverse else 1]
    places = shapes.reshape.rule(
        b, shapes.arange.rule(b, 0, size), (size, *[1] * (rank - 1 - along))
    )
    tiles = _taken(b, tiles, along, order)
    for distance in (2**k for k in range(size.bit_length() - 1)):
        earlier = _taken(b, tiles, along, np.maximum(np.arange(size) - distance, 0))
        choose = functools.partial(maths.where.rule, b, b.apply(operator.ge, places, distance))
        tiles = tuple(map(choose, _combined(b, combine_fn, earlier, tiles), tiles))
    tiles = _taken(b, tiles, along, order)
    return tiles if isinstance(input, tuple) else tiles[0]


@Intrinsic
def map_elementwise(b: Any, scalar_fn: Any, *args: Any, pack: int = 1) -> Any:
    if pack != 1:
        raise ValueError(f"pack={pack} is not supported")
    shape = common_shape(*map(tensor, args))
    found = b.on_each_element(scalar_fn, args)
    if isinstance(found, tuple):
        return tuple(expand(b, tensor(each), shape) for each in found)
    return expand(b, tensor(found), shape)


@method
def flip(b: Builder, x: Any, dim: Any = None) -> Tensor:
    along = shapes.checked_axis(-1 if dim is None else dim, len(tensor(x).shape))
    return _taken(b, (x,), along, np.arange(x.shape[along])[::-1])[0]


@Intrinsic
def topk(b: Builder, x: Any, k: int, dim: Any = None, descending: bool = True) -> Tensor:
    rank = len(tensor(x).shape)
    if shapes.checked_axis(-1 if dim is None else dim, rank) != rank - 1:
        raise ValueError("Triton sorts only along the last axis")
    if whole(k, "k") > x.shape[-1]:
        raise ValueError(f"k is {k}, more than the last axis of {x}")

    def run(values: Any) -> Any:
        return np.sort(values)[..., :: -1 if descending else 1][..., :k]

    def spread(args: Any, marks: Any) -> Any:
        return marks[0].max(-1, keepdims=True)

    return compute(b, "sort", run, [x], x.dtype, (*x.shape[:-1], k), spread=spread)


@method
def sort(b: Builder, x: Any, dim: Any = None, descending: bool = False) -> Tensor:
    return topk.rule(b, x, _tiles(x)[0].shape[-1], dim, descending)


bitonic_merge = Intrinsic(sort.rule, "bitonic_merge")


@method
def gather(b: Builder, src: Any, index: Any, axis: int) -> Tensor:
    """An index outside the tile gives an undefined value."""
    along = shapes.checked_axis(axis, len(tensor(src).shape))
    others = [(*each.shape[:along], *each.shape[along + 1 :]) for each in (src, tensor(index))]
    if not index.dtype.is_int() or len(src.shape) != len(index.shape) or others[0] != others[1]:
        raise TypeError(f"gather along axis {axis} cannot index {src} with {index}")
    size = src.shape[along]
    origin = Origin("out_of_bounds", b.site, f"gathers from outside a tile of {size}", "warning")

    def take(values: Any, indices: Any) -> Any:
        return np.take_along_axis(values, indices.astype(np.int64) % size, along + 1)

    def run(group: Any, values: Any, indices: Any) -> Any:
        if (outside := (indices < 0) | (indices >= size)).any():
            group.batch.undefined.produce(origin, indices.size, outside.ravel())
        return take(values, indices)

    def spread(group: Any, args: Any, marks: Any) -> Any:
        return worst([take(marks[0], args[1]), marks[1]])

    operands, target = [src.number, index.number], variable(src.dtype, index.shape)
    return Tensor(src.dtype, b.emit("gather", run, operands, target, inert=True, spread=spread))


@method
def histogram(b: Builder, input: Any, num_bins: int, mask: Any = None) -> Tensor:
    """Count the elements that equal 0, 1 and so on. The others are left out."""
    if len(tensor(input).shape) != 1 or not input.dtype.is_int():
        raise TypeError(f"histogram takes a vector of integers, not {input!r}")
    allowed = expand(b, require_mask(tensor(True if mask is None else mask), "a mask"), input.shape)

    def run(values: Any, counted: Any) -> Any:
        programs, places = np.nonzero(counted & (values >= 0) & (values < num_bins))
        bins = programs * num_bins + values[programs, places].astype(np.int64)
        return np.bincount(bins, minlength=len(values) * num_bins).reshape(-1, num_bins)

    def spread(args: Any, marks: Any) -> Any:
        return worst([marks[0] * args[1], marks[1]]).max(1)

    return compute(b, "histogram", run, [input, allowed], dtypes.int32, (num_bins,), spread=spread)


def _on_bits(name: str, function: Callable[..., Any]) -> Intrinsic:
    def rule(b: Builder, input: Any, axis: Any = None, keep_dims: bool = False) -> Tensor:
        if not tensor(input).dtype.is_int():
            raise TypeError(f"{name} takes integers, not {input!r}")
        return maths.reduced(b, function, input, input.dtype, axis, keep_dims)

    return method(rule, name)


xor_sum = _on_bits("xor_sum", np.bitwise_xor.reduce)
reduce_or = _on_bits("reduce_or", np.bitwise_or.reduce)
