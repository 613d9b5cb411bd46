"""Medians, quantiles, searches and counts, against NumPy's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders
from cpukernels.dispatch.signature import OPERATORS
from cpukernels.tuning.calls import random_array

MILLION = 1_000_000


def _case(op: str, name: str, arguments: Callable[[], tuple[Any, ...]]) -> Case:
    def prepare(_threads: int) -> Contenders:
        given = arguments()
        return {OURS: partial(OPERATORS[op], *given), "numpy": partial(getattr(np, op), *given)}

    return Case(op, name, prepare, tolerance=1e-6)


def _along(shape: tuple[int, ...], dtype: str, *options: Any) -> tuple[Any, ...]:
    return random_array(shape, dtype), *options


def _searches(n: int, dtype: str) -> tuple[Any, ...]:
    return np.sort(random_array((n,), dtype)), random_array((100_000,), dtype, 1)


def _counts(bins: int, dtype: str | None) -> tuple[Any, ...]:
    x = np.random.default_rng(0).integers(0, bins, MILLION)
    return x, dtype and random_array((MILLION,), dtype)


def cases() -> Iterator[Case]:
    """Every case that has a speed target."""
    for dtype in ("float32", "float64"):
        for shape, axis in (
            ((MILLION,), 0),
            ((1000, 1000), 0),
            ((1000, 1000), 1),
            ((50000, 16), 1),
        ):
            name = f"{'x'.join(map(str, shape))} {dtype}, axis {axis}"
            yield _case("median", name, partial(_along, shape, dtype, axis))
            yield _case("quantile", name, partial(_along, shape, dtype, [0.25, 0.5, 0.75], axis))
        for n in (1000, MILLION):
            yield _case("searchsorted", f"100000 in {n} {dtype}", partial(_searches, n, dtype))
        yield _case("bincount", f"1M in 1000, {dtype} weights", partial(_counts, 1000, dtype))
    for bins in (10, 1000, 100_000):
        yield _case("bincount", f"1M int64 in {bins}", partial(_counts, bins, None))
