"""Views whose rows are cut short, or whose elements are not neighbours. They have no target."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import Case, Contenders
from cpukernels.bench.measure.peers import contenders_for
from cpukernels.tuning.calls import Call, operator_named, random_array

_VIEWS: dict[str, Any] = {"of wider rows": np.s_[:, 3:-5], "every other column": np.s_[:, ::2]}


def _case(op: str, operands: int, shape: tuple[int, int], view: str) -> Case:
    rows, columns = shape
    whole = rows, 2 * columns if _VIEWS[view][1].step else columns + 8

    def prepare(threads: int) -> Contenders:
        arrays = (random_array(whole, "f4", seed)[_VIEWS[view]] for seed in range(operands))
        return contenders_for(Call(operator_named(op), tuple(arrays), {}), threads)

    flops, nbytes = 2 * rows**3 * (op == "matmul"), 4 * (operands + 1) * math.prod(shape)
    return Case("strided inputs", f"{op} {rows}x{columns}, {view}", prepare, flops, nbytes)


def cases() -> Iterator[Case]:
    """Three kinds of kernel, on each kind of view."""
    for view in _VIEWS:
        yield _case("matmul", 2, (500, 500), view)
        yield _case("softmax", 1, (128, 1000), view)
        yield _case("add", 2, (128, 1000), view)
