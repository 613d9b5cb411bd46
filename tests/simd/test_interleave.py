from typing import Any, NamedTuple

import numpy as np
import pytest

from cpukernels.jit.compiled import Static
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.workspace import aligned_empty
from cpukernels.simd import load, traced
from cpukernels.simd.interleave import deinterleave, interleave
from cpukernels.simd.shuffle import transpose
from cpukernels.simd.stream import finish_streams, stream


class Job(NamedTuple):
    function: Any
    count: Any
    lanes: Any


@traced
def _apply(job, x, out):
    vectors = [load(x, i * job.lanes, lanes=job.lanes) for i in range(job.count)]
    for i, vector in enumerate(job.function(vectors)):
        stream(out, i * job.lanes, vector)
    finish_streams()


@kernel
def apply(team, job, x, out):
    _apply(job, x, out)


def shuffled(function, x):
    """`function` of the rows of `x`, written with streaming stores."""
    out = aligned_empty(x.nbytes).view(x.dtype)
    apply.bind(Job(*map(Static, (function, *x.shape))), [x.dtype.name] * 2)(x, out)
    return out.reshape(x.shape)


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_interleave_and_its_inverse(count):
    planes = np.arange(16 * count, dtype=np.uint16).reshape(count, 16)
    pixels = planes.T.reshape(count, 16).copy()
    np.testing.assert_array_equal(shuffled(interleave, planes), pixels)
    np.testing.assert_array_equal(shuffled(deinterleave, pixels), planes)


@pytest.mark.parametrize(
    ("dtype", "side"), [("u1", 16), ("u2", 16), ("u4", 4), ("u4", 16), ("u8", 2), ("u8", 8)]
)
def test_transpose_by_zips(dtype, side):
    square = np.arange(side * side).astype(dtype).reshape(side, side)
    np.testing.assert_array_equal(shuffled(transpose, square), square.T)
