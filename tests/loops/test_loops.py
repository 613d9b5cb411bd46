"""The shared loops, each in a kernel of its own against NumPy."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpukernels.loops.axes import axes_table, count_places, locate, merge_axes
from cpukernels.loops.matrix import Operand, at
from cpukernels.loops.staging import Arena, Staged, in_place, stage, stage_in, stage_out, unstaged
from cpukernels.loops.tasks import block_count, block_of, parallel_range, tiling
from cpukernels.loops.vectors import fold_vectors, for_vectors, for_wide_vectors, write_vector
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import ALL, inline, load, reduce_sum, splat, store, traced
from cpukernels.simd.stream import finish_streams
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import arrangements


class Sizes(NamedTuple):
    m: int = 0
    n: int = 0
    rows: int = 1
    columns: int = 1


@kernel
def copy_by_places(_, p, axes, x, out):
    for i in range(count_places(axes, 0)):
        source, target = locate(axes, 0, i, (x, out))
        target[0] = source[0]


@given(st.lists(st.integers(0, 4), max_size=5), arrangements, arrangements)
def test_merged_axes_visit_every_place_of_each_operand(shape, arrange, arrange_out):
    x = arrange(np.arange(np.prod(shape), dtype=np.uint8).reshape(shape))
    out = arrange_out(np.full(shape, 255, np.uint8))
    axes = merge_axes(shape, x.strides, out.strides)
    copy_by_places.bind(Sizes(), ("int64", "uint8", "uint8"))(np.array(axes_table(axes)), x, out)
    np.testing.assert_array_equal(out, x)


def test_only_axes_that_all_operands_agree_on_are_merged():
    assert merge_axes((2, 1, 3, 4), (12, 0, 4, 1), (24, 0, 8, 1)) == ((6, (4, 8)), (4, (1, 1)))
    assert merge_axes((), (), least=1) == ((1, (0,)),)


@inline
def _mark_blocks(start, stop, _, p, blocks, marks, starts):
    starts[start] += 1
    for index in range(start, stop):
        item, i, j, rows, columns = block_of(blocks, index)
        for r in range(i, i + rows):
            for c in range(j, j + columns):
                marks[(item * p.m + r) * p.n + c] += 1


@kernel
def mark_blocks(team, p, marks, starts):
    blocks = tiling(3, p.m, p.n, p.rows, p.columns)
    parallel_range(team, block_count(blocks), _mark_blocks, (p, blocks, marks, starts), 2)


@given(*[st.integers(0, 20)] * 2, *[st.integers(1, 7)] * 3)
def test_ranges_of_blocks_cover_each_cell_once(m, n, rows, columns, threads):
    marks, starts = guarded(np.zeros((3, m, n), np.int64)), np.zeros(3 * m * n + 1, np.int64)
    mark_blocks.bind(Sizes(m, n, rows, columns), ("int64", "int64"), threads)(marks, starts)
    assert (marks == 1).all()
    assert not starts[1::2].any()
    assert starts.sum() <= (1 if threads == 1 else 8 * threads)


@traced
def _double(j, live, x):
    store(x, j, 2 * load(x, j, live, lanes=8), live)


@traced
def _add(j, live, total, x):
    return total + load(x, j, live, lanes=8)


@kernel
def double_and_sum(_, p, x, total):
    for_vectors(p.n, 8, _double, x)
    total[0] = reduce_sum(fold_vectors(p.n, 8, _add, splat(0, "float32", 8), x))


@pytest.mark.parametrize("n", [0, 1, 7, 8, 9, 16, 100])
def test_vectors_and_their_tail_stop_at_the_end(n):
    x, total = guarded(np.arange(n, dtype=np.float32)), np.ones(1, np.float32)
    double_and_sum.bind(Sizes(n=n), ("float32", "float32"))(x, total)
    assert (x.tolist(), total[0]) == ([*range(0, 2 * n, 2)], n * (n - 1))


@traced
def _mark_width(j, live, x):
    lanes = 16 if live is ALL else 4
    write_vector(x + j, load(x, j, live, lanes=lanes) + lanes, live, True)


@kernel
def mark_widths(_, p, x):
    for_wide_vectors(p.n, 4, 16, x, _mark_width, x)
    finish_streams()


@pytest.mark.parametrize("n", [0, 1, 15, 16, 21, 127, 128, 133, 150, 160])
def test_wide_vectors_cover_a_row_once_and_start_a_line_if_it_is_long(n):
    x = guarded(np.zeros(n, np.float32))
    mark_widths.bind(Sizes(n=n), ("float32",))(x)
    head = -x.ctypes.data % 64 // 4 if n >= 128 else 0
    wide = (n - head) // 16 * 16
    assert x.tolist() == [4] * head + [16] * wide + [4] * (n - head - wide)


class Negation(NamedTuple):
    x: Staged
    out: Staged


@inline
def _negate(start, stop, workspace, p, x, out):
    source = stage_in(p.x, 3, 5, in_place(p.x, x), workspace)
    target = stage(p.out, in_place(p.out, out), workspace)
    for i in range(3):
        for j in range(5):
            at(target, i, 0, "float32")[j] = -at(source, i, 0, "float32")[j]
    stage_out(p.out, 3, 5, in_place(p.out, out), workspace)


@kernel
def negate(team, p, x, out):
    parallel_range(team, 1, _negate, (p, x, out))


@pytest.mark.parametrize("staged", [False, True])
def test_operands_pass_through_buffers_or_stay_in_place(staged):
    dtype, order = (np.float16, "F") if staged else (np.float32, "C")
    x = np.arange(15).reshape(3, 5).astype(dtype, order)
    out, arena, operand = np.empty_like(x), Arena(), Operand(x.dtype.name, *x.strides)
    plan = Negation(unstaged(operand), unstaged(operand))
    if staged:
        plan = Negation(
            arena.input(operand, "float32", 3, 5), arena.output(operand, "float32", 3, 5)
        )
    negate.bind(plan, ("uint8", "uint8"), 1, Workspace(arena.nbytes))(x, out)
    np.testing.assert_array_equal(out, -x)
