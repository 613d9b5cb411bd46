"""What is an error, what only a warning, and what no finding at all."""

import tracemalloc
import warnings

import numpy as np
import pytest
from numba import float32

import cpukernels.simt.tile as triton
import cpukernels.simt.tile.language as tl
from cpukernels import simt
from cpukernels.simt import cuda


def floats(n):
    return np.arange(n, dtype=np.float32)


def ints(n):
    return np.zeros(n, np.int32)


def verdicts(report):
    return [(each.kind, each.severity) for each in report.findings]


RACE, UNSET = ("race", "error"), ("uninitialized", "error")


@pytest.mark.parametrize("blocks", [4, 200])
@pytest.mark.parametrize(("ticket", "expected"), [(-1, []), (0, [RACE])])
def test_only_the_last_ticket_may_reset_the_counter(blocks, ticket, expected):
    @cuda.jit
    def kernel(tickets, ticket):
        mine = cuda.shared.array(1, np.int32)
        if cuda.threadIdx.x == 0:
            mine[0] = cuda.atomic.add(tickets, 0, 1)
        cuda.syncthreads()
        if mine[0] == ticket and cuda.threadIdx.x == 5:
            tickets[0] = 0

    assert verdicts(simt.run(kernel, blocks, 128, ints(1), ticket % blocks)) == expected


def test_a_counter_whose_tickets_nobody_reads_orders_nothing():
    @cuda.jit
    def kernel(count):
        cuda.atomic.add(count, 0, 1)
        if cuda.grid(1) == 63:
            count[0] = 0

    assert verdicts(simt.run(kernel, 2, 32, ints(1))) == [RACE]


@cuda.jit
def largest(x, best, seen):
    if x[cuda.grid(1)] > best[0]:
        if seen is not None:
            seen[cuda.grid(1)] = 1
        cuda.atomic.max(best, 0, x[cuda.grid(1)])


def test_a_read_that_only_guards_an_atomic_warns_at_the_launch():
    best = floats(1)
    with pytest.warns(simt.KernelWarning, match="only guards an atomic") as caught:
        largest[2, 32](floats(64), best, None)
    assert (best[0], caught[0].filename) == (63, __file__)
    assert verdicts(simt.run(largest, 2, 32, floats(64), floats(1), ints(64))) == [RACE]
    with simt.config(on_finding="ignore"), warnings.catch_warnings(action="error"):
        largest[2, 32](floats(64), floats(1), None)


def test_a_comment_accepts_one_kind_on_one_line():
    @cuda.jit
    def kernel(a, b, c):
        a[0] = cuda.grid(1)  # simt: ignore[race]
        b[0] = cuda.grid(1)  # simt: ignore[out_of_bounds, barrier]
        c[cuda.grid(1)] = cuda.grid(1) + 1  # simt: ignore[mask, race]
        a[1 + cuda.grid(1)] = c[0]

    [finding] = simt.run(kernel, 1, 32, ints(33), ints(1), ints(32)).findings
    assert finding.array == "b"


@cuda.jit
def edge(x, out, sink, limit):
    s, own, t = cuda.shared.array(32, float32), cuda.local.array(2, float32), cuda.threadIdx.x
    if t < 5:
        s[t] = x[t]
    cuda.syncthreads()
    own[0], own[1] = s[t] * 2, 1
    value = cuda.shfl_xor_sync(-1, own[0], 0) + own[1]
    chosen = cuda.selp(t < 5, value, 0) + ((t < 5) & (value > 0))
    out[t] = chosen
    if t < limit:
        if sink == 0:
            out[t] = value
        elif sink == 1:
            out[t] = x[int(value) % 2]
        elif value > 0:
            out[t] = 1


@pytest.mark.parametrize("sink", [0, 1, 2])
def test_unset_memory_is_a_bug_once_it_reaches_memory_an_address_or_a_branch(sink):
    assert simt.run(edge, 1, 32, floats(5), floats(32), sink, 5).findings == []
    [finding] = simt.run(edge, 1, 32, floats(5), floats(32), sink, 7).findings
    first = edge.py_func.__code__.co_firstlineno
    assert (finding.kind, finding.array, finding.index, finding.count) == (UNSET[0], "s", (5,), 2)
    assert (finding.line - first, finding.other_line - first) == (6, (12, 14, 15)[sink])


@pytest.mark.parametrize(("limit", "expected"), [(3, []), (4, [UNSET])])
def test_a_variable_that_some_threads_or_trips_have_not_set(limit, expected):
    @cuda.jit
    def branch(out, limit):
        t = cuda.threadIdx.x
        if t < 3:
            value = t
        if t < limit:
            out[t] = value

    @cuda.jit
    def loop(out, limit):
        for k in range(3 - cuda.threadIdx.x):
            last = k
        if cuda.threadIdx.x < limit:
            out[cuda.threadIdx.x] = last

    for kernel in (branch, loop):
        assert verdicts(simt.run(kernel, 1, 8, ints(8), limit)) == expected


def test_an_index_that_slips_to_minus_one():
    @cuda.jit
    def threads(x, out):
        out[cuda.grid(1)] = x[cuda.grid(1) - 1, 0]

    @cuda.jit
    def trips(x, out):
        for k in range(4):
            out[cuda.grid(1)] += x[k - 1][0]

    @cuda.jit
    def meant(x, out):
        out[cuda.grid(1)] = x[-1, 0] + x[-1 - cuda.grid(1), 0] + x[(cuda.grid(1) - 1) % 4, 0]

    found = [
        verdicts(simt.run(each, 1, 4, np.ones((4, 1)), floats(4)))
        for each in (threads, trips, meant)
    ]
    assert found == [[("negative_index", "warning")]] * 2 + [[]]


def test_a_finding_in_a_device_function_names_each_call_and_its_array():
    @cuda.jit(device=True)
    def last(row):
        return row[row.size]

    @cuda.jit(device=True)
    def through(matrix):
        return last(matrix[0])

    @cuda.jit
    def kernel(table, other, out):
        out[0] = through(table)
        out[1] = last(row=other[1:])

    one, two = simt.run(kernel, 1, 1, np.ones((2, 2)), floats(4), floats(2)).findings
    assert [each.text for each in one.calls] == [
        "return last(matrix[0])",
        "out[0] = through(table)",
    ]
    assert one.message.endswith("passes table")
    assert two.message.endswith("passes other[1:]")
    assert "called from\n    out[1] = last(" in str(two)


@triton.jit
def masked(x, out, n, USE: tl.constexpr):
    i = tl.arange(0, 16)
    values = tl.load(x + i, mask=i < n)
    tl.store(out + i, USE(values, i < n), mask=i < n)


@pytest.mark.parametrize(
    ("use", "is_clean"),
    [
        (lambda x, inside: x * 2 + tl.cumsum(x), True),
        (lambda x, inside: tl.sum(tl.where(inside, x, 0)), True),
        (lambda x, inside: tl.sum((inside & (x > 0)).to(tl.int32)), True),
        (lambda x, inside: (x.reshape(4, 4) + tl.max(x.reshape(4, 4), 1)[:, None]).ravel(), True),
        (lambda x, inside: (x.reshape(4, 4) + tl.max(x.reshape(4, 4), 0)).ravel(), False),
        (
            lambda x, inside: tl.sum(
                tl.dot(x[:, None] + tl.zeros((16, 16), x.dtype), tl.zeros((16, 16), x.dtype)), 1
            ),
            True,
        ),
        (
            lambda x, inside: tl.sum(
                tl.dot(x[None, :] + tl.zeros((16, 16), x.dtype), tl.zeros((16, 16), x.dtype)), 1
            ),
            False,
        ),
        (lambda x, inside: tl.max(x), False),
        (lambda x, inside: tl.flip(x), False),
        (lambda x, inside: tl.sort(x), False),
        (lambda x, inside: tl.gather(x, tl.arange(0, 16) // 2, 0), True),
    ],
)
def test_a_masked_load_without_other_warns_if_it_reaches_a_result(use, is_clean):
    report = triton.run(masked, (1,), floats(16), floats(16), 8, triton.jit(use))
    assert verdicts(report) == [("uninitialized", "warning")] * (not is_clean)
    assert not triton.run(masked, (1,), floats(16), floats(16), 16, triton.jit(use)).findings


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_the_race_check_keeps_under_eight_times_the_array_and_still_finds_races(dtype):
    @cuda.jit
    def kernel(x):
        i = cuda.grid(1)
        x[i] += 1
        if i == x.size - 1:
            x[i - 2**15] = 7

    x = cuda.to_device(np.zeros(2**22 // np.dtype(dtype).itemsize, dtype))
    simt.run(kernel, 1, 32, x)
    tracemalloc.start()
    report = simt.run(kernel, x.size // 256, 256, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * x.nbytes
    assert verdicts(report) == [RACE]
