"""`naive`: for each stored value, add a multiple of a row of B to a row of C in memory."""

from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.index.driver import is_outside
from cpukernels.ops.matmul.sparse.driver import Panels, bind_sparse, workspace_for
from cpukernels.ops.matmul.sparse.product import Compressed, SparseProduct, multiply_rows
from cpukernels.runtime.launch import Launch
from cpukernels.simd import cast, view

_CALL = 1000  # so that a tie never goes to this


class Loops(NamedTuple):
    """The types and the block, fixed at compile time."""

    element: str
    a_element: str
    b_element: str
    indices: str
    height: int
    width: int


@multiply_rows.routine(fastmath=("contract",))
def multiply_naive(
    loops: Loops, first: int, end: int, columns: int, a: Compressed, b: Matrix, c: Matrix
) -> None:
    """B may have any strides."""
    data, indptr = view(a.data, loops.a_element), view(a.indptr, loops.indices)
    for i in range(first * loops.height, end * loops.height):
        target, block_row = at(c, i, 0, loops.element), i // loops.height
        for j in range(columns):
            target[j] = 0
        for entry in range(indptr[block_row], indptr[block_row + 1]):
            column = cast(view(a.indices, loops.indices)[entry], "int64")
            if is_outside(column, a.block_columns):
                a.failed[0] = 1
                return
            for p in range(loops.width):
                x = data[(entry * loops.height + i % loops.height) * loops.width + p]
                for j in range(columns):
                    y = at(b, column * loops.width + p, j, loops.b_element)[0]
                    target[j] += cast(x, loops.element) * cast(y, loops.element)


def naive(p: SparseProduct, _: Settings) -> Schedule:
    """One panel holds all of B."""
    loops = Loops(p.element, p.a_element, p.b.element, p.index_element, *p.block)
    width = max(p.n, 1)

    def bind(threads: int) -> Launch:
        routine = multiply_naive.address(loops)
        return bind_sparse(p, Panels(width, routine, routine), threads)

    cost = p.flops + p.items * (10 * p.stored + p.m * (30 + 20 * width) + _CALL)
    return Schedule(cost, bind, workspace_for(p, width, False), p.m // p.block[0])
