"""Kernels against the same functions compiled by Numba for the CPU, and what is refused."""

import collections
import linecache
import math
from fractions import Fraction

import numba
import numpy as np
import pytest
from numba import float32, int32
from numba.extending import register_jitable

from cpukernels import simt
from cpukernels.simt import cuda
from cpukernels.simt.frontend.contraction import emulated_multiply_add, fused_multiply_add

Point = collections.namedtuple("Point", "x y")
PRIMES = (2, 3, 5, 7)
TABLE = np.arange(12.0).reshape(3, 4)


@numba.njit
def first_factor(n, default=-1):
    for p in PRIMES:
        if n % p == 0:
            return p
    return default


def widening(t, a):
    acc = float32(2**24)
    before = acc + float32(1)  # still float32
    for _ in range(t % 3):
        acc += float32(1)  # float64 from the first trip, because of the next line
        acc += 0.5
    return acc - before


def nested_loops(t, a):
    total = 0
    for i in range(t % 7, -2, -1):
        j = 0
        while True:
            j += 1
            if j > i:
                break
            if (i + j) % 3 == 0:
                continue
            total += i * j
        else:
            total = -1
        if total > 40:
            break
    else:
        total += 1000
    return total


def set_on_an_earlier_trip(t, a):
    total = 0.0
    for k in range(t % 5):
        if k > 0:
            total += previous  # noqa: F821
        previous = a[k, t % 8]  # noqa: F841
    return total


def conditions(t, a):
    x = (t % 3 and t % 5) or -2
    y = 1 if 3 < t % 11 <= 7 else 2 if not t & 1 else 3
    return x * 100 + y * 10 + (t in (1, 4, 9)) + (t < 8 and a[0, t] > 3)


def swaps(t, a):
    x, y, z = 1, t, 2.5
    for _ in range(t % 6):
        x, y, z = y, x + 1, z + x
    p = Point(x, y)
    return p.x * 1000 + p[1] + z + PRIMES[t % 4] + PRIMES[-1 - t % 2] + first_factor(t)


def views(t, a):
    row = a[t % 6] if t % 2 else a[:, t % 8]
    total = len(row[t % 3 - 1 :: -2]) + a[1:, ::3].size + a.T[t % 8, 1] + TABLE[t % 3][-1]
    for i, (x, y) in enumerate(zip(row[t % 4 :], row[::-1])):  # noqa: B905
        total += i * x - y
    return total + a.reshape(4, -1)[1, t % 12] + a.ravel()[t % 48] + a[..., 2][1]


def numbers(t, a):
    z = complex(t, 1) * (2 - 1j) / 2
    q, r = divmod(t - 20, 7)
    whole = int32(t * 2**28) + (t - 20) // -3 + (t - 20) % 8 + (t - 20) // 4 + t**3 + q * r
    return z.real - z.conjugate().imag + whole + max(t, 7, 2.5) + round(t / 4) + math.sqrt(t)


def inner_functions(t, a):
    def scaled(x, shift=t):
        if x > 20:
            return x
        return x * factor + shift

    def twice(f, x):
        nudge = lambda: factor + x  # noqa: E731
        return f(f(x)) + nudge()

    total = factor = 2
    for k in range(t % 4):
        factor += k  # `scaled` sees the value at its call
        total += twice(scaled, a[k, t % 8]) + twice(lambda x: x - k, t)  # noqa: B023
    return total + scaled(1, shift=factor)


@register_jitable
def spread(row):
    return max(row) - min(row[1:])


def small_conveniences(t, a):
    total = spread(a[t % 6, t % 5 :]) + max(a[::-1, t % 8]) + a[0, 1].item()
    for dy, dx in [(0, t), (1, -1)]:
        total += a[dy, dx % 8]
    return total


@pytest.mark.parametrize(
    "function",
    [
        *(widening, nested_loops, set_on_an_earlier_trip, conditions, swaps, views, numbers),
        *(inner_functions, small_conveniences),
    ],
)
def test_same_as_numba(function):
    device = cuda.jit(function, device=True)

    @cuda.jit
    def kernel(a, out):
        out[cuda.grid(1)] = device(cuda.grid(1), a)

    a, out = np.arange(48.0).reshape(6, 8), np.zeros(90)
    kernel[2, 45](a, out)
    reference = numba.njit(function) if function in (widening, numbers) else function
    np.testing.assert_array_equal(out, [reference(t, a) for t in range(90)])


@pytest.mark.parametrize("device", ["h100", "warp64"])
def test_three_dimensions_across_batches(device):
    @cuda.jit
    def kernel(out):
        x, y, z = cuda.grid(3)
        out[z, y, x] = (z * cuda.gridsize(3)[1] + y) * cuda.gridsize(3)[0] + x

    out = np.zeros((14, 45, 35), np.int32)
    assert not simt.run(kernel, (7, 15, 2), (5, 3, 7), out, device=device).findings
    np.testing.assert_array_equal(out.ravel(), np.arange(out.size))


def test_warps_of_64_lanes():
    @cuda.jit
    def kernel(out):
        t = cuda.threadIdx.x
        v, offset = t, cuda.warpsize // 2
        while offset:
            v += cuda.shfl_xor_sync(-1, v, offset)
            offset //= 2
        out[0, t], out[1, t], out[2, t] = v, cuda.ballot_sync(-1, t % 64 > 61), cuda.lanemask_lt()

    out = np.zeros((3, 128), np.int64)
    report = simt.run(kernel, 1, 128, out, device="warp64")
    assert (report.findings, report.counters["global_store_requests"]) == ([], 6)
    assert out[:, 127].tolist() == [sum(range(64, 128)), -(2**62), 2**63 - 1]


def test_one_variable_holds_arrays_of_different_spaces():
    @cuda.jit
    def kernel(a, out):
        t = cuda.threadIdx.x
        s, own = cuda.shared.array(32, np.float64), cuda.local.array(32, "float64")
        target = a if t % 3 == 0 else s if t % 3 == 1 else own
        target[t] = t
        out[t] = target[t]

    a, out = np.zeros(32), np.zeros(32)
    counters = simt.run(kernel, 1, 32, a, out).counters
    np.testing.assert_array_equal([out, a], [np.arange(32), out * (out % 3 == 0)])
    assert (counters["global_load_requests"], counters["shared_load_requests"]) == (1, 1)


def test_records_and_slice_assignment():
    @cuda.jit
    def kernel(items, grid):
        t = cuda.threadIdx.x
        item = items[t]
        item.weight += item["count"]
        item.corner[:] = (t, -t)
        grid[t, 1:] = item.corner
        grid[t, :1].fill(9)

    items = np.ones(4, [("count", "i1"), ("weight", "f8"), ("corner", "i4", 2)])
    grid = np.zeros((4, 3))
    kernel[1, 4](items, grid)
    assert items["weight"].tolist() == [2] * 4
    assert grid.tolist() == [[9, t, -t] for t in range(4)]


def test_a_record_argument_is_written_back():
    @cuda.jit
    def kernel(item):
        item.limit = np.iinfo(np.int16).max

    items = np.zeros(2, [("limit", "i4")])
    kernel[1, 1](items[1])
    assert items["limit"].tolist() == [0, 32767]


def test_globals_and_closures_are_frozen_at_the_first_launch():
    scale, table = 2, np.ones(1)

    @cuda.jit
    def kernel(out, extra):
        out[0] = scale * table[0]
        if extra is not None:
            out[0] += extra[0] + extra[1]

    scale, out = 3, np.zeros(1)
    kernel[1, 1](out, None)
    scale, table[0] = 4, 10
    kernel[1, 1](out, None)
    assert out[0] == 3
    kernel[1, 1](out, (1, 0.5))
    assert out[0] == 41.5


def test_signatures_convert_and_refuse():
    halve = cuda.jit("int32(float32)", device=True)(lambda x: x / 2)

    @cuda.jit("void(float64[::1], int8)")
    def kernel(out, n):
        out[0] = halve(n)

    out = np.zeros(4)
    kernel[1, 1](out, 256 + 7)
    assert out[0] == 3
    with pytest.raises(TypeError, match="No matching definition"):
        kernel[1, 1](out.astype(np.float32), 1)
    with pytest.raises(TypeError, match="missing a required argument"):
        kernel[1, 1](out)


def test_print_and_assert(capsys):
    @cuda.jit
    def kernel(limit):
        t = cuda.threadIdx.x
        print("thread", t, t / 2)
        assert t < limit, "too many"

    kernel[1, 2](2)
    assert capsys.readouterr().out == "thread 0 0.000000\nthread 1 0.500000\n"
    with pytest.raises(AssertionError, match=r"(?s)too many.*thread \(2, 0, 0\)"):
        kernel[1, 3](2)


def test_grid_sync():
    @cuda.jit
    def kernel(a, out):
        i = cuda.grid(1)
        a[i] = i
        cuda.cg.this_grid().sync()
        out[i] = a[-1 - i]

    a, out = np.zeros((2, 20480), np.int32)
    kernel[80, 256](a, out)
    np.testing.assert_array_equal(out, a[::-1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fused_multiply_add_rounds_once(dtype):
    x, y, z = np.random.default_rng(0).normal(size=(3, 300)).astype(dtype)
    z[::2] = -(x * y)[::2]
    exact = [
        Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
        for a, b, c in zip(x, y, z, strict=True)
    ]
    for function in (emulated_multiply_add, fused_multiply_add):
        np.testing.assert_array_equal(function(x, y, z), np.array(list(map(float, exact)), dtype))


def in_a_cell(source, name="<cell 1>"):
    """Define a kernel as IPython does: its source is only in linecache."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = {"cuda": cuda, "np": np, "plain": widening}
    exec(compile(source, name, "exec"), scope)
    return scope["kernel"]


def test_a_notebook_cell():
    out = np.zeros(1)
    in_a_cell("%s\n@cuda.jit\ndef kernel(a):\n    a[0] = 5" % "x = 1")[1, 1](out)  # noqa: UP031
    assert out[0] == 5


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("x = [1, 2]", "List is not supported"),
        ("x = np.zeros(3)", "zeros is not supported"),
        ("x = a + 1", "add is not supported"),
        ("x = a.sum()", "no attribute 'sum'"),
        ("a[0.5] = 1", "must be an integer"),
        ("a[0, 0] = 1", "too many indices"),
        ("a[0] = 1j", "cannot convert complex128"),
        ("a[0] = 1.5 << 1", "unsupported operand|not supported"),
        ("a[0] = missing", "'missing' is not defined"),
        ("x += 1", "x is read before it is set"),
        ("x = a if a[0] else 1", "no common type"),
        ("x = cuda.shared.array(a.size, np.int32)", "must be a constant"),
        ("cuda.syncthreads_count(a[0] > 0)", "takes an integer"),
        ("cuda.atomic.xor(a, 0, 1)", "not of float64"),
        ("x, y = a.shape", "cannot unpack"),
        ("x, y = cuda.grid(1)", "cannot unpack int64 into 2 names"),
        ("cuda.atomic.add(a[0], 1)", "atomic.add: missing a required argument: 'val'"),
        ("a[0] = round(1.5, 1, 1)", "round: too many positional arguments"),
        ("f = lambda: f(); f()", "recursion"),
        ("f = (lambda x: lambda: x)(1); f()", "after the function around it has returned"),
        ("f = lambda: x; f(); x = 1", "x is read before it is set"),
        ("plain(1, a)", "needs @cuda.jit"),
        ("kernel(a)", "recursion"),
        ("cuda.nonsense()", "no attribute 'nonsense'"),
        ("return 1", "must return nothing"),
    ],
)
def test_what_is_unsupported_names_its_line(statement, message):
    kernel = in_a_cell(f"@cuda.jit\ndef kernel(a):\n    a[0] = 1\n    {statement}\n")
    a = np.zeros(2)
    with pytest.raises(simt.CompileError, match=message) as caught:
        kernel[1, 1](a)
    assert "<cell 1>:4" in str(caught.value)
    assert statement in str(caught.value)
    assert not a.any()
