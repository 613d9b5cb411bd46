"""Shapes that change from call to call, and calls on a few elements."""

import time

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.bench import ragged
from cpukernels.bench.measure.case import OURS
from cpukernels.tuning.calls import random_array


@pytest.mark.parametrize("case", [*ragged.cases()], ids=lambda case: f"{case.group} {case.name}")
def test_ragged(compare, case):
    compare(case)


@pytest.mark.parametrize("op", ragged.operators(with_torch=False))
def test_what_a_new_shape_adds(note, threads, op):
    """Each shape's first call against its second, in the last half of the shapes and over all."""
    call = ragged.operators(with_torch=False)[op][OURS]
    x, extra = random_array((ragged.MOST_ROWS, ragged.WIDTH), "float32"), []
    for n in ragged.ROWS:  # so that nothing is left to compile
        call(x[:n])
    with ck.config(threads=threads, workspace_limit=2**40 + id(x)):  # a setting with no plan yet
        for n in ragged.ROWS:
            rows, times = x[:n], [time.perf_counter()]
            for _ in range(2):
                call(rows)
                times.append(time.perf_counter())
            extra.append(2 * times[1] - times[0] - times[2])
    usual, total = 1e6 * np.median(extra[len(extra) // 2 :]), 1e3 * sum(extra)
    note(f"{op}, threads={threads}: a new shape adds {usual:.1f} us; all add {total:.0f} ms")
