"""`naive`: each reduction as a plain `@njit` loop over the rows of a matrix, in 64 bits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import njit

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.loops.rungs import Batch, Part, rung, widest
from cpukernels.ops.reduce.plan import SCALAR
from cpukernels.ops.reduce.problem import OUT, Rows, X
from cpukernels.runtime.arrays import Array
from cpukernels.simd import ELEMENTS


@njit
def add(total: float, lost: float, x: float) -> tuple[float, float]:
    """Kahan's sum: what rounding has lost joins the next term."""
    term = x + lost
    rounded = total + term
    return rounded, term - (rounded - total) if abs(rounded) < math.inf else 0


@njit
def running_sums(x: Array, out: Array) -> None:
    """`cumsum`; or `sum`, if `out` has one column, where the last sum stays."""
    for i in range(len(x)):
        total = lost = x.dtype.type(0)
        for j in range(x.shape[1]):
            total, lost = add(total, lost, x[i, j]) if j else (x[i, j], lost)
            out[i, min(j, out.shape[1] - 1)] = total
        out[i, -1] = total


@njit(error_model="numpy")
def means(x: Array, out: Array) -> None:
    """`mean`."""
    running_sums(x, out)
    for i in range(len(x)):
        out[i, 0] /= x.shape[1]


@njit
def products(x: Array, out: Array, is_float: bool) -> None:
    """`prod`. A float's exponent is kept apart, so that no partial product leaves the range."""
    for i in range(len(x)):
        whole, fraction, exponent = x.dtype.type(1), 1.0, 0
        for value in x[i]:
            own, shift = math.frexp(float(value))
            fraction, carried = math.frexp(fraction * own)
            whole, exponent = whole * value, exponent + shift + carried
        if is_float:
            out[i, 0] = math.ldexp(fraction, min(max(exponent, -9999), 9999))
        else:
            out[i, 0] = whole


@njit(error_model="numpy")
def moments(row: Array, least: float, is_centred: bool) -> tuple[int, float, float, float]:
    """Give e, and of `row / 2**e` the mean in two parts and the sum of squares around it.

    `2**e` is about the largest magnitude, or `least`, so that no square overflows or vanishes.
    """
    for value in row:
        least = max(least, abs(value))
    e, mean, rest, total = math.frexp(least)[1], 0.0, 0.0, 0.0
    for step in range(0 if is_centred else 2, 3):
        total = lost = 0.0
        for value in row:
            d = math.ldexp(value, -e) - mean - rest
            total, lost = add(total, lost, d * d if step == 2 else d)
        mean = total / row.size if step == 0 else mean
        rest = total / row.size if step == 1 else rest
    return e, mean, rest, total


@njit(error_model="numpy")
def spreads(x: Array, out: Array, divisor: float, takes_root: bool) -> None:
    """`var` and `std`."""
    for i in range(len(x)):
        e, _, _, squares = moments(x[i], 0.0, True)
        mean = squares / divisor
        out[i, 0] = math.ldexp(math.sqrt(mean), e) if takes_root else math.ldexp(mean, 2 * e)


@njit
def extremes(x: Array, values: Array, places: Array, is_largest: bool) -> None:
    """Find the first NaN, or else the first of the largest or smallest."""
    for i in range(len(x)):
        best = 0
        for j in range(x.shape[1]):
            is_better = x[i, j] > x[i, best] if is_largest else x[i, j] < x[i, best]
            if x[i, best] == x[i, best] and (is_better or x[i, j] != x[i, j]):
                best = j
        values[i, 0], places[i, 0] = x[i, best], best


def part_of(p: Rows, operand: int, wanted: str = "") -> Part | None:
    """Describe an operand as the kept axes and then the reduced ones, if it has those."""
    axes = p.kept if operand == OUT and not p.writer else (*p.kept, *p.reduced)
    shape, strides = [axis.extent for axis in axes], [axis.strides[operand] for axis in axes]
    return Part(p.elements[operand], shape, strides, wanted) if p.elements[operand] else None


def _sums(op: str, p: Rows) -> Batch:
    """As in NumPy, an element is first cast to an integer result's type."""
    element = "float64" if ELEMENTS[p.elements.out].kind == "f" else "int64"
    options: Any = (max(p.length - p.ddof, 0.0), op == "std") if op in ("var", "std") else ()
    options = (element == "float64",) if op == "prod" else options

    def call(reduce: Any, x: Array, out: Array) -> None:
        rows = x.astype(element, copy=False).reshape(p.rows, p.length)
        reduce(rows, out.reshape(p.rows, -1), *options)

    cast = p.elements.out if element == "int64" else ""
    buffers = 8 * p.rows * p.length * (cast not in ("", element))
    return Batch(call, element, (), [part_of(p, X, cast), part_of(p, OUT)], p.flops, buffers)


def _extremes(op: str, p: Rows) -> Batch:
    finds = op.startswith("arg")

    def call(find: Any, x: Array, out: Array) -> None:
        column, other = (
            out.reshape(p.rows, 1),
            np.empty((p.rows, 1), x.dtype if finds else np.int64),
        )
        results = (other, column) if finds else (column, other)
        find(x.reshape(p.rows, p.length), *results, op.endswith("max"))

    parts = part_of(p, X), part_of(p, OUT, "int64" * finds)
    return Batch(call, widest(p.elements.x), (), parts, p.flops, 8 * p.rows)


_LOOPS: dict[str, tuple[Any, Callable[[str, Rows], Batch]]] = {
    "sum": (running_sums, _sums),
    "cumsum": (running_sums, _sums),
    "mean": (means, _sums),
    "prod": (products, _sums),
    **dict.fromkeys(("var", "std"), (spreads, _sums)),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), (extremes, _extremes)),
}


def references(op: str) -> tuple[Algorithm[Rows], ...]:
    """The last rows of an operator's table."""
    function, batch_of = _LOOPS[op]
    return SCALAR, rung("naive", function, partial(batch_of, op), 0.04)
