"""Making tiles, and changing their shapes and types."""

import math
from typing import Any

import numpy as np

from cpukernels.simt.engine.lanes import Group
from cpukernels.simt.engine.launch import unravel
from cpukernels.simt.intrinsics.libdevice import redirected
from cpukernels.simt.ir.builder import Builder
from cpukernels.simt.ir.registry import Intrinsic
from cpukernels.simt.tile import dtypes
from cpukernels.simt.tile.tensor import (
    METHODS,
    Tensor,
    common_shape,
    converted,
    elementwise,
    expand,
    method,
    rearranged,
    tensor,
    variable,
    whole,
)


def _from_grid(b: Builder, name: str, axis: Any, read: Any) -> Tensor:
    if whole(axis, "axis") not in (0, 1, 2):
        raise ValueError(f"the axis of {name} is 0, 1 or 2, not {axis}")
    return Tensor(dtypes.int32, b.emit(name, lambda g: np.int32(read(g)[axis]), [], np.int32))


@Intrinsic
def program_id(b: Builder, axis: int) -> Tensor:
    def read(group: Group) -> Any:
        return unravel(group.batch.first_block + group.lanes, group.batch.launch.grid)

    return _from_grid(b, "program_id", axis, read)


@Intrinsic
def num_programs(b: Builder, axis: int) -> Tensor:
    return _from_grid(b, "num_programs", axis, lambda group: group.batch.launch.grid)


@Intrinsic
def arange(b: Builder, start: int, end: int) -> Tensor:
    if not 0 <= whole(start, "arange's start") < whole(end, "arange's end") <= 2**31:
        raise ValueError(f"arange needs 0 <= start < end <= 2**31, not {start} and {end}")
    target = variable(dtypes.int32, (end - start,))
    values = np.arange(start, end).astype(np.int32)

    def run(group: Group) -> Any:
        return np.broadcast_to(values, (group.size, len(values)))

    return Tensor(dtypes.int32, b.emit("arange", run, [], target, inert=True))


@Intrinsic
def full(b: Builder, shape: Any, value: Any, dtype: Any) -> Tensor:
    scalar = tensor(value, dtypes.checked(dtype))
    if math.prod(scalar.shape) > 1:
        raise TypeError(f"full takes a scalar, not {scalar}")
    return expand(b, converted(b, scalar, dtype), shape)


@Intrinsic
def zeros(b: Builder, shape: Any, dtype: Any) -> Tensor:
    return full.rule(b, shape, 0, dtype)


@Intrinsic
def zeros_like(b: Builder, input: Tensor) -> Tensor:
    return full.rule(b, input.shape, 0, input.dtype)


@method
def cast(
    b: Builder, input: Any, dtype: Any, fp_downcast_rounding: Any = None, bitcast: bool = False
) -> Tensor:
    x = tensor(input)
    if fp_downcast_rounding not in (None, "rtne", "rtz"):
        raise ValueError(f"fp_downcast_rounding is {fp_downcast_rounding!r}: expected rtne or rtz")
    if fp_downcast_rounding == "rtz" and x.dtype.is_floating() and dtype.is_floating():

        def truncate(near: Any, exact: Any) -> Any:
            return redirected(np.asarray(near, dtype.stored), near - exact, "rz")

        return elementwise(b, "cast", truncate, dtype, converted(b, x, dtype), x)
    if not bitcast or x.dtype.is_ptr() or dtypes.checked(dtype).is_ptr():
        return converted(b, x, dtype)
    if x.dtype.primitive_bitwidth != dtype.primitive_bitwidth:
        raise TypeError(f"cannot bitcast {x.dtype} to {dtype}: their sizes differ")
    return elementwise(
        b, "bitcast", lambda each: np.asarray(each, x.dtype.stored).view(dtype.stored), dtype, x
    )


METHODS["to"] = cast.rule
to_tensor = Intrinsic(lambda b, x: tensor(x), "to_tensor")


def _listed(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Read sizes that are given as f(x, 2, 4) or as f(x, (2, 4))."""
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple) else sizes


def checked_axis(axis: Any, rank: int) -> int:
    if not -rank <= whole(axis, "axis") < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


@method
def broadcast_to(b: Builder, input: Any, *shape: Any) -> Tensor:
    return expand(b, tensor(input), _listed(shape))


@Intrinsic
def broadcast(b: Builder, input: Any, other: Any) -> tuple[Tensor, Tensor]:
    x, y = tensor(input), tensor(other)
    return expand(b, x, common_shape(x, y)), expand(b, y, common_shape(x, y))


@method
def reshape(b: Builder, input: Any, *shape: Any, can_reorder: bool = False) -> Tensor:
    x = tensor(input)
    sizes = variable(x.dtype, _listed(shape)).shape
    if math.prod(sizes) != math.prod(x.shape):
        raise ValueError(f"cannot reshape {x} to {list(sizes)}")
    if not x.shape:
        return expand(b, x, sizes)
    return rearranged(b, "reshape", lambda each: each.reshape(-1, *sizes), [x], sizes)


view = method(reshape.rule, "view")
item = method(lambda b, input: reshape.rule(b, input, ()), "item")


@method
def ravel(b: Builder, x: Tensor, can_reorder: bool = False) -> Tensor:
    return reshape.rule(b, x, math.prod(x.shape))


@method
def expand_dims(b: Builder, input: Any, axis: Any) -> Tensor:
    sizes, axes = list(tensor(input).shape), axis if isinstance(axis, tuple) else (axis,)
    places = sorted({checked_axis(each, len(sizes) + len(axes)) for each in axes})
    if len(places) < len(axes):
        raise ValueError(f"expand_dims got an axis twice in {axes}")
    for each in places:
        sizes.insert(each, 1)
    return reshape.rule(b, input, tuple(sizes))


unsqueeze = method(lambda b, x, dim: expand_dims.rule(b, x, dim), "unsqueeze")


@method
def squeeze(b: Builder, x: Tensor, dim: int) -> Tensor:
    axis = checked_axis(dim, len(x.shape))
    return reshape.rule(b, x, x.shape[:axis] + x.shape[axis + 1 :])


@method
def permute(b: Builder, input: Tensor, *dims: Any) -> Tensor:
    order = [whole(each, "an axis") for each in _listed(dims)]
    if not order or sorted(order) != list(range(len(input.shape))):
        raise ValueError(f"{order} is not a permutation of the axes of {input}")
    axes, shape = (0, *(k + 1 for k in order)), tuple(input.shape[k] for k in order)
    return rearranged(b, "permute", lambda each: each.transpose(axes), [input], shape)


@method
def trans(b: Builder, input: Tensor, *dims: Any) -> Tensor:
    """Permute the axes. By default the last two change places."""
    rank = len(input.shape)
    if rank < 2 and not dims:
        raise ValueError(f"trans needs two dimensions or more, not {input}")
    return permute.rule(b, input, _listed(dims) or (*range(rank - 2), rank - 1, rank - 2))


@Intrinsic
def join(b: Builder, a: Any, other: Any) -> Tensor:
    """Stack two tiles along a new last axis."""
    x, y = broadcast.rule(b, a, other)
    if x.dtype != y.dtype:
        raise TypeError(f"join takes tensors of one type, not {x} and {y}")
    return rearranged(b, "join", lambda *pair: np.stack(pair, -1), [x, y], (*x.shape, 2))


@Intrinsic
def cat(b: Builder, input: Any, other: Any, can_reorder: bool = False, dim: int = 0) -> Tensor:
    x, y = tensor(input), tensor(other)
    if (x.dtype, x.shape) != (y.dtype, y.shape):
        raise TypeError(f"cat takes tiles of one type and shape, not {x} and {y}")
    axis = checked_axis(dim, len(x.shape))
    shape = tuple(n * (1 + (k == axis)) for k, n in enumerate(x.shape))
    return rearranged(b, "cat", lambda *pair: np.concatenate(pair, axis + 1), [x, y], shape)


@method
def split(b: Builder, a: Tensor) -> tuple[Tensor, ...]:
    """Undo `join`."""
    if a.shape[-1:] != (2,):
        raise ValueError(f"split needs a last axis of size 2, not {a}")
    halves = (lambda each: each[..., 0], lambda each: each[..., 1])
    return tuple(rearranged(b, "split", half, [a], a.shape[:-1]) for half in halves)
