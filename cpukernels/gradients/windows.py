"""The gradients of the pools and of `interpolate`."""

import math
from typing import Any

import numpy as np

from cpukernels.gradients.rules import Call, Gradients, Pullback, rule
from cpukernels.ops.elementwise.api import where
from cpukernels.ops.index.api import scatter_along_axis
from cpukernels.ops.pool.api import mean_windows
from cpukernels.ops.resize.api import resize_of
from cpukernels.ops.resize.transposed import Averaged, Filtered, spread
from cpukernels.runtime.arrays import Array


def _options(call: Call) -> list[Any]:
    return [x for name, x in call.arguments.items() if name not in ("x", "out", "algo")]


def max_pool_gradient(
    dy: Array, indices: Array, shape: tuple[int, ...], rank: int, last: bool
) -> Array:
    """Add each of `dy` to the cell that has won its window."""

    def flat(x: Array) -> Array:
        return x.reshape(*x.shape[: -rank - last], -1, *x.shape[x.ndim - last :])

    dx = np.zeros(shape, dy.dtype)
    scatter_along_axis(flat(dx), flat(indices), flat(dy), reduce="sum", axis=-1 - last)
    return dx


@rule("max_pool1d max_pool2d max_pool3d", "x")
def _max_pool(call: Call) -> tuple[Any, Pullback]:
    y, indices = call.run(return_indices=True)
    (x, dilation, last, both), rank = (
        call.get("x dilation channels_last return_indices"),
        int(call.op.__name__[-2]),
    )
    indices.flags.writeable = False

    def backward(dy: Any) -> Gradients:
        dy, places = dy[0] if both else dy, indices
        if np.max(dilation) > 1:  # a window may then lie in the padding alone
            one = x[(0,) * (x.ndim - rank - 1)][(..., slice(1)) if last else slice(1)]
            has_cells = call.run(x=np.zeros_like(one), return_indices=False, out=None) > -math.inf
            dy, places = where(has_cells, dy, 0), where(has_cells, indices, 0)
        return {"x": max_pool_gradient(dy, places, x.shape, rank, bool(last))}

    return (y, indices) if both else y, backward


def mean_pool_gradient(op: str, dy: Array, x: Array, *options: Any) -> Array:
    """That of an average pool, given its options in their order."""
    g, has_batch = mean_windows(op, x, options).geometry, x.ndim > int(op[-2]) + 1
    axes = [Averaged(axis, bool(g.counts_padding)) for axis in (g.deep, g.down, g.across)]
    return spread(dy if has_batch else dy[None], axes, bool(options[-1])).reshape(x.shape)


@rule("avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool2d", "x")
def _mean_pool(call: Call) -> tuple[Any, Pullback]:
    name, x = call.op.__name__, call.arguments["x"]
    return call.run(), lambda dy: {"x": mean_pool_gradient(name, dy, x, *_options(call))}


def interpolation_gradient(dy: Array, x: Array, *options: Any) -> Array:
    """That of `interpolate`, given its options in their order."""
    p = resize_of(x, *options)
    return spread(dy, [Filtered(p.how, scale) for scale in p.scales], bool(options[-1]))


@rule("interpolate", "x")
def _interpolate(call: Call) -> tuple[Any, Pullback]:
    x = call.arguments["x"]
    return call.run(), lambda dy: {"x": interpolation_gradient(dy, x, *_options(call))}
