"""The rows of the tables for `ladder.py` and `naive.py`, whose functions take a matrix of rows."""

from typing import Any

from cpukernels.loops.rungs import Batch, Part, rung
from cpukernels.ops.norm import ladder
from cpukernels.ops.reduce.problem import OUT, Rows, X
from cpukernels.runtime.arrays import Array
from cpukernels.simd import ELEMENTS


def _softmax(p: Rows) -> Batch:
    extents = [axis.extent for axis in (*p.kept, *p.reduced)]
    parts = [
        Part(p.elements[i], extents, [axis.strides[i] for axis in (*p.kept, *p.reduced)])
        for i in (X, OUT)
    ]
    shape = p.rows, p.length

    def call(softmax: Any, x: Array, out: Array) -> None:
        softmax(x.reshape(shape), out.reshape(shape))

    return Batch(call, ELEMENTS[p.elements.out].register, (), parts, p.flops)


SOFTMAX_RUNGS = (
    rung("njit_3pass", ladder.three_pass, _softmax, 1),
    rung("njit_online", ladder.online, _softmax, 0.5),
    rung("naive", ladder.naive, _softmax, 0.04),
)
