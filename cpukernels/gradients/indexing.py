"""The gradients of the gathers and scatters, which are each other's, and of `cumsum`."""

from functools import partial
from typing import Any

import numpy as np

from cpukernels.gradients.rules import Call, Gradients, Pullback, converted, rule, summed_to
from cpukernels.ops.elementwise.api import divide, where
from cpukernels.ops.elementwise.fusion import fuse
from cpukernels.ops.index.api import (
    scatter,
    scatter_along_axis,
    segment_reduce,
    take,
    take_along_axis,
)
from cpukernels.ops.index.plan import as_indices
from cpukernels.ops.reduce.api import cumsum
from cpukernels.runtime.arrays import ABSENT, Array, as_array


def take_gradient(dy: Array, indices: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Repeated indices add up in float64."""
    before, after = shape[: axis % len(shape)], shape[axis % len(shape) + 1 :]
    rows = np.moveaxis(dy.reshape(*before, indices.size, *after), axis, 0)
    ids = indices.reshape(-1).view(np.uint8) if indices.dtype == bool else indices.reshape(-1)
    return np.moveaxis(segment_reduce(rows, ids, shape[axis]), 0, axis)


@rule("take take_along_axis", "a arr x")
def _take(call: Call) -> tuple[Any, Pullback]:
    y, (indices, axis) = call.run(), call.get("indices axis")
    name = "x" if call.arguments["x"] is not ABSENT else next(iter(call.arguments))

    def backward(dy: Array) -> Gradients:
        x, places = call.arguments[name], as_indices(indices, "vjp")
        shape, along = ((x.size,), 0) if axis is None or not x.ndim else (x.shape, int(axis))
        if call.op is take:
            return {name: take_gradient(dy, places, shape, along)}
        scatter_along_axis(dx := np.zeros(shape, dy.dtype), places, dy, reduce="sum", axis=along)
        return {name: dx}

    return y, backward


@fuse
def _wins(x: Any, best: Any) -> Any:
    return ((x == best) | (x != x)).astype(np.int32)


@fuse
def _share(dy: Any, wins: Any, count: Any) -> Any:
    return where(wins > 0, dy / count, 0)


@rule("scatter scatter_along_axis", "target values")
def _scatter(call: Call) -> tuple[Any, Pullback]:
    target, indices, values, reduce, axis = call.get("target indices values reduce axis")
    kept = []  # for a maximum or minimum: the values, and the target before and after
    if isinstance(reduce, str) and reduce in ("max", "min"):
        kept = [np.array(as_array(each, "vjp")) for each in (values, target)]
    call.run()
    kept += [np.array(as_array(target, "vjp"))] if kept else []
    gather: Any = take if call.op is scatter else take_along_axis
    read = partial(gather, indices=as_indices(indices, "vjp"), axis=axis)

    def backward(dy: Array) -> Gradients:
        own, each = dy, np.asarray(read(dy))
        if kept:  # ties share evenly, the target's own value among them
            given, before, after = kept
            wins, stays = _wins(converted(given, after.dtype), read(after)), _wins(before, after)
            call.run(
                target=(counts := np.array(stays, order="C")), values=wins, reduce="sum", algo=None
            )
            own, each = _share(dy, stays, counts), _share(each, wins, read(counts))
        elif reduce == "assign":  # only the last of those with one index has an effect
            numbers, last = np.arange(each.size).reshape(each.shape), np.full(dy.shape, -1)
            call.run(target=last, values=numbers, algo=None)
            own, each = where(last < 0, dy, 0), where(read(last) == numbers, each, 0)
        return {"target": own, "values": summed_to(np.asarray(each), np.shape(values))}

    return target, backward


@rule("segment_reduce", "values")
def _segment_reduce(call: Call) -> tuple[Any, Pullback]:
    y, (values, ids, segments, reduce) = (
        call.run(),
        call.get("values segment_ids num_segments reduce"),
    )
    best = call.kept(y) if reduce in ("max", "min") else None

    def backward(dy: Array) -> Gradients:
        if best is not None:  # ties share evenly
            wins = _wins(values, take(best, ids, 0))
            counts = segment_reduce(wins, ids, segments)
            return {"values": _share(take(dy, ids, 0), wins, take(counts, ids, 0))}
        if reduce == "mean":
            counts = segment_reduce(np.broadcast_to(1, len(values)), ids, segments)
            dy = converted(divide(dy, counts.reshape(-1, *[1] * (dy.ndim - 1))), dy.dtype)
        return {"values": take(dy, ids, 0)}

    return y, backward


@rule("cumsum", "a")
def _cumsum(call: Call) -> tuple[Any, Pullback]:
    def backward(dy: Array) -> Gradients:
        dx, axis = np.empty_like(dy), call.arguments["axis"] or 0
        cumsum(np.flip(dy, axis), axis, out=np.flip(dx, axis))
        return {"a": dx}

    return call.run(), backward
