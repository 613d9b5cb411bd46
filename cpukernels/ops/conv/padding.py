"""The detour that keeps padding away from weights that are not finite. It compiles on first use."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.conv.plain import naive
from cpukernels.ops.conv.problem import Convolution
from cpukernels.ops.conv.weights import remembered
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import Launch

Scheduler = Callable[[Convolution, Settings], Schedule]


def _is_finite(weight: Array) -> bool:
    return bool(np.isfinite(weight).all())


def if_finite(fast: Launch, p: Convolution, settings: Settings, threads: int) -> Launch:
    """`fast`, but `naive` for any weight that would turn the padding's zeros to NaN."""
    slow = functools.cache(lambda: naive(p, settings).bind(threads))
    is_finite = remembered("finite", _is_finite, p.packed)

    def launch(x: Array, weight: Array, bias: Any, residual: Any, out: Array, *more: Any) -> None:
        if is_finite(weight):
            fast(x, weight, bias, residual, out, *more)
        else:
            slow()(x, weight, bias, residual, out)

    return launch if any(each.reads_padding for each in p.slides) else fast


def guarded(scheduler: Scheduler, *, checks_weights: bool = False) -> Scheduler:
    """Leave an empty sum to `naive`, and add `if_finite` unless the algorithm does so itself."""

    def schedule(p: Convolution, settings: Settings) -> Schedule:
        if not p.flops:
            return naive(p, settings)
        inner = scheduler(p, settings)

        def bind(threads: int) -> Launch:
            return if_finite(inner.bind(threads), p, settings, threads)

        return inner if checks_weights else replace(inner, bind=bind)

    return schedule
