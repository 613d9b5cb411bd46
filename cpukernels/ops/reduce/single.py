"""`copy`: rows of one element are their own extreme and product, and position 0 is the best."""

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.ops.move.steps import Placed, Steps, composed, repeated
from cpukernels.ops.reduce.problem import OUT, Rows, X
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.runtime.launch import Slot


def _rows_are_single(p: Rows) -> str | None:
    if p.length != 1:
        return "a row is not one element"
    return None if p.ordered or p.elements.x == p.elements.out else "the result has another dtype"


def _copy(p: Rows, steps: Steps) -> None:
    x, out = (
        Placed(Slot(i), ((n, strides[i]) for n, strides in p.kept), dtype_named(p.elements[i]))
        for i in (X, OUT)
    )
    steps.copy(repeated(0, out.shape, out.dtype) if p.ordered else x, out)


COPY = Algorithm("copy", composed(_copy), _rows_are_single)
