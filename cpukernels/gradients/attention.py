"""The gradients of `attention` and `rope`."""

from typing import Any

import numpy as np

from cpukernels.gradients.rules import Call, Gradients, Pullback, converted, rule, summed_to
from cpukernels.ops.attention.api import checked_scoring
from cpukernels.ops.attention.backward import ATTENTION_GRADIENT, KEEPING_STATISTICS
from cpukernels.ops.elementwise.fusion import fuse
from cpukernels.ops.index.api import copy_into
from cpukernels.runtime.arrays import Array


@fuse
def attention_delta(dy: Any, y: Any, one: Any) -> Any:
    """Each query's `sum(dy * y)`, in the type of `one`."""
    return (dy * one * y).sum(-1, keepdims=True)


def attention_with_statistics(
    q: Any, k: Any, v: Any, mask: Any, *options: Any, algo: Any = None
) -> Any:
    """Give the result, and each query's row sum and row max. The options go from `causal` on."""
    scoring = checked_scoring("attention", *options)
    return KEEPING_STATISTICS.run((q, k, v, mask), scoring, None, algo, None)


def attention_gradients(
    dy: Array, y: Array, statistics: Array, arrays: Any, *options: Any, of_mask: bool = False
) -> Gradients:
    """Those of the arrays q, k and v and, if it is asked for, of the fourth: the mask."""
    *inputs, mask = arrays
    if not inputs[1].shape[-2]:
        return {}
    dy, y, statistics = (x if x.ndim > 2 else x[None] for x in (dy, y, statistics))
    shapes = [(*y.shape[:-3], *(1, *x.shape)[-3:]) for x in inputs]
    whole = [
        x if x.shape == own else np.broadcast_to(x, own)
        for x, own in zip(inputs, shapes, strict=True)
    ]
    delta = converted(attention_delta(dy, y, statistics.dtype.type(1)), statistics.dtype)
    dmask = np.zeros((*y.shape[:-1], shapes[1][-2]), delta.dtype) if of_mask else None
    given, scoring = (
        (*whole, mask, dy, statistics, delta, dmask),
        checked_scoring("attention", *options),
    )
    found: Any = *ATTENTION_GRADIENT.run(given, scoring, None, None, None), dmask
    pairs = zip(("q", "k", "v", "mask")[: 3 + of_mask], found, arrays, strict=False)
    return {name: summed_to(gradient, x.shape) for name, gradient, x in pairs}


@rule("attention", "q k v mask")
def _attention(call: Call) -> tuple[Any, Pullback]:
    arrays, options = call.get("q k v mask"), call.get("causal scale window softcap")
    out, algo = call.get("out algo")
    y, statistics = attention_with_statistics(*arrays, *options, algo=algo)
    kept, of_mask = y if out is not None else call.kept(y), "mask" in call.wanted
    y = y if out is None else copy_into("attention", out, y)
    return y, lambda dy: attention_gradients(
        dy, kept, statistics, arrays, *options, of_mask=of_mask
    )


@fuse
def angle_gradients(da: Any, db: Any, a: Any, b: Any, positions: Any, frequencies: Any) -> Any:
    """Those of the positions and the frequencies, for each pair of a and b."""
    angles = db.astype(np.float64) * a - da.astype(np.float64) * b
    return (angles * frequencies).sum(-1), (angles * positions).sum(-2)


def _of_angles(call: Call, dx: Array) -> Gradients:
    """A turn keeps the angle between x and its gradient, so those serve as well as y and dy."""
    x, positions, inv_freq, turned = call.get("x positions inv_freq rotary_dim")
    n = int(turned or x.shape[-1]) // 2
    halves = [slice(n), slice(n, 2 * n)]
    if call.arguments["interleaved"]:
        halves = [slice(0, 2 * n, 2), slice(1, 2 * n, 2)]
    if inv_freq is None:
        inv_freq = float(call.arguments["base"]) ** -(np.arange(n) / n)
    if positions.ndim == 2:
        positions = positions[:, *[None] * (x.ndim - 3)]
    pairs = (each[..., half] for each in (dx, x) for half in halves)
    by_row, by_pair = angle_gradients(*pairs, positions[..., None], inv_freq)
    return {"positions": summed_to(by_row, positions.shape), "inv_freq": summed_to(by_pair, (n,))}


@rule("rope", "x positions inv_freq")
def _rope(call: Call) -> tuple[Any, Pullback]:
    def backward(dy: Array) -> Gradients:
        back = np.negative(call.arguments["positions"], dtype=np.float64)
        dx = call.run(x=dy, positions=back, out=None, algo=None)
        return {"x": dx} | ({} if [*call.wanted] == ["x"] else _of_angles(call, dx))

    return call.run(), backward
