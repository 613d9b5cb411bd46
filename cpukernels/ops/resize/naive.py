"""`naive`: interpolation by its definition, as a plain `@njit` loop in float64."""

import math
from typing import Any

import numpy as np
from numba import njit

from cpukernels.loops.rungs import Batch, Part, rung
from cpukernels.ops.resize.plan import LEAST_WEIGHT, Filter, Resize, Scale
from cpukernels.runtime.arrays import Array


@njit
def weights_of(how: Filter, axis: Scale, i: int) -> list[tuple[int, float]]:
    """The cells that output i reads along an axis, with their weights."""
    if axis.inputs == axis.outputs:
        return [(i, 1.0)]
    if not how.reach:
        nearest = np.float32((i + 0.5 * how.centred) * np.float32(axis.step))
        return [(min(int(nearest), axis.inputs - 1), 1.0)]
    place = (i + 0.5) * axis.step - 0.5 if how.centred else i * axis.step
    widening, a = (max(axis.step, 1.0), -0.5) if how.antialias else (1.0, -0.75)
    reach, taps, total = how.reach * widening, [], 0.0
    for cell in range(math.floor(place - reach), math.ceil(place + reach) + 1):
        t, inside = abs(cell - place) / widening, min(max(cell, 0), axis.inputs - 1)
        cubic = (t - 1) * ((a + 2) * t * t - t - 1 if t < 1 else a * (t - 2) ** 2)
        weight = 1 - t if how.reach == 1 else cubic
        if t < how.reach and abs(weight) >= LEAST_WEIGHT and (cell == inside or not how.antialias):
            taps.append((inside, weight))
            total += weight
    return [(cell, weight / total) for cell, weight in taps]


@njit
def interpolate(x: Array, out: Array, how: Filter, scales: tuple[Scale, ...]) -> None:
    """Each output is a weighted sum over a box of inputs."""
    for h, i, j in np.ndindex(out.shape[1:]):
        planes, rows = weights_of(how, scales[0], h), weights_of(how, scales[1], i)
        columns = weights_of(how, scales[2], j)
        for c in range(len(x)):
            total = -0.0
            for d, deep in planes:
                for y, down in rows:
                    for z, across in columns:
                        total += deep * down * across * x[c, d, y, z]
            out[c, h, i, j] = total


def _batch(p: Resize) -> Batch:
    def call(function: Any, x: Array, out: Array) -> None:
        function(x, out, p.how, p.scales)

    parts = [Part(each.dtype.name, each.shape[1:], each.strides) for each in (p.x, p.out)]
    return Batch(call, "float64", p.x.shape[:1], parts, p.flops)


NAIVE = rung("naive", interpolate, _batch, 0.05)
