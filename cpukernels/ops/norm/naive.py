"""`naive`: the norms as plain `@njit` loops over the rows of a matrix, in float64.

That of `softmax` is the first rung of `ladder.py`. An absent weight or bias is an empty array.
"""

import math
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numba import njit

from cpukernels.loops.rungs import Batch, Part, dense, naive_row, rung
from cpukernels.ops.norm import ladder
from cpukernels.ops.reduce.naive import add, moments, part_of
from cpukernels.ops.reduce.problem import BIAS, OUT, WEIGHT, Rows, X
from cpukernels.runtime.arrays import Array
from cpukernels.simd import ELEMENTS

_NONE, _TINY = np.empty((0, 0)), math.ulp(0)


@njit(error_model="numpy")
def normalise(
    x: Array, weight: Array, bias: Array, out: Array, eps: float, is_centred: bool
) -> None:
    """`layer_norm` and `group_norm`, or else `rms_norm`."""
    for i in range(len(x)):
        e, mean, rest, squares = moments(x[i], math.sqrt(eps), is_centred)
        deviation = math.hypot(math.sqrt(squares / x.shape[1]), math.ldexp(math.sqrt(eps), -e))
        deviation = max(deviation, _TINY) if eps else deviation
        for j in range(x.shape[1]):
            if is_centred:
                y = (math.ldexp(x[i, j], -e) - mean - rest) / deviation
            else:  # scaled last, so that a subnormal result is rounded once
                fraction, own = math.frexp(x[i, j])
                y = math.ldexp(fraction / deviation, own - e)
            y = y * weight[i, j] if weight.size else y
            out[i, j] = y + bias[i, j] if bias.size else y


@njit(error_model="numpy")
def standardise(
    x: Array, mean: Array, var: Array, weight: Array, bias: Array, out: Array, eps: float
) -> None:
    """`batch_norm`, with a row for each channel."""
    for i in range(len(x)):
        gain = (weight[i, 0] if weight.size else 1.0) / math.sqrt(var[i, 0] + eps)
        for j in range(x.shape[1]):
            half = 0.5 if math.isinf(x[i, j] - mean[i, 0]) else 1.0  # lest that overflow
            y = (half * x[i, j] - half * mean[i, 0]) * gain / half
            out[i, j] = y + bias[i, 0] if bias.size else y


@njit
def logarithms(x: Array, out: Array, is_reduction: bool) -> None:
    """`logsumexp`, or else `log_softmax`. The peak's own 1 is left to `log1p`."""
    for i in range(len(x)):
        peak, place, excess, lost = -math.inf, -1, 0.0, 0.0
        for j in range(x.shape[1]):
            if x[i, j] > peak or math.isnan(x[i, j]):
                peak, place = x[i, j], j
        for j in range(x.shape[1]):
            excess, lost = add(excess, lost, 0.0 if j == place else math.exp(x[i, j] - peak))
        logarithm = math.log1p(excess) if math.isfinite(peak) else math.nan
        if is_reduction:
            out[i, 0] = peak + logarithm if math.isfinite(peak) else peak
        for j in range(0 if is_reduction else x.shape[1]):
            out[i, j] = x[i, j] - peak - logarithm


@njit(error_model="numpy")
def cross_entropies(
    x: Array, targets: Array, ignored: int, smoothing: float, losses: Array
) -> None:
    """`cross_entropy` of each row. `x` is left as its `log_softmax`."""
    logarithms(x, x, False)
    for i in range(len(x)):
        if targets[i] != ignored:
            spread = smoothing * x[i].mean() if smoothing else 0.0
            losses[i] = -(1 - smoothing) * x[i, targets[i]] - spread


def refuse_target(classes: int, target: int, *_: Any) -> NoReturn:
    """Raise the error for a target of `cross_entropy` that is out of range."""
    expected = f"expected 0 to {classes - 1}, or ignore_index"
    raise IndexError(f"cross_entropy: a target is {target}, {expected}")


def _cross_entropy(p: Any, function: Any, logits: Array, targets: Array, out: Array) -> None:
    classes, flat = logits.shape[-1], dense(targets, "int64").reshape(-1)
    counted, losses = flat[flat != p.ignored], np.zeros(len(flat))
    for target in counted[(counted < 0) | (counted >= classes)]:
        refuse_target(classes, target)
    function(logits.astype(float, "C").reshape(-1, classes), flat, p.ignored, p.smoothing, losses)
    total = np.sum(losses) / (len(counted) if p.reduction == "mean" else 1)
    out[...] = losses.reshape(targets.shape) if p.reduction == "none" else total


def _batch(p: Rows, inputs: list[Part | None], *options: Any, element: str = "float64") -> Batch:
    """Hand the function each array as a matrix with `p.rows` rows, and then the options."""

    def call(function: Any, *arrays: Any) -> None:
        function(*[_NONE if x is None else x.reshape(p.rows, -1) for x in arrays], *options)

    return Batch(call, element, (), [*inputs, part_of(p, OUT)], p.flops)


def _norm(p: Rows) -> Batch:
    """`rms_norm` is the one that takes no bias."""
    is_centred = p.inputs == 3
    batch = _batch(
        p, [part_of(p, each) for each in (X, WEIGHT, BIAS)[: p.inputs]], p.eps, is_centred
    )
    if is_centred:
        return batch
    return batch._replace(call=lambda f, x, weight, out: batch.call(f, x, weight, None, out))


def _batch_norm(p: Rows) -> Batch:
    given = [Part(element, [p.rows], [stride]) if element else None for element, stride in p.given]
    return _batch(p, [part_of(p, X), *given], p.eps)


def _logarithms(p: Rows) -> Batch:
    return _batch(p, [part_of(p, X)], p.writer is None)


def _softmax(p: Rows) -> Batch:
    return _batch(p, [part_of(p, X)], element=ELEMENTS[p.elements.out].register)


_naive = partial(rung, "naive", flops_a_cycle=0.04)
NAIVE_NORM, NAIVE_BATCH_NORM = _naive(normalise, _norm), _naive(standardise, _batch_norm)
NAIVE_LOGARITHM = _naive(logarithms, _logarithms)
NAIVE_CROSS_ENTROPY = naive_row(
    cross_entropies,
    _cross_entropy,
    lambda p: 8 * p.logits.size + 24 * p.targets.size,
    lambda p: "it keeps nothing for a gradient" if len(p.results) > 1 else None,
)
SOFTMAX_RUNGS = (
    rung("njit_3pass", ladder.three_pass, _softmax, 1),
    rung("njit_online", ladder.online, _softmax, 0.5),
    _naive(ladder.naive, _softmax),
)
