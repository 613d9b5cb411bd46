"""Operators inside @njit: against Numba's own, and what a call costs beyond its kernel."""

import time
from functools import partial

import numpy as np
import pytest
from numba import njit

import cpukernels as ck
from cpukernels.bench.measure.case import OURS, Case
from cpukernels.jit.compiled import Native
from cpukernels.runtime.launch import launch_listeners, run_program
from cpukernels.runtime.workspace import aligned_empty
from cpukernels.simd import span_at
from cpukernels.tuning.calls import random_array
from cpukernels.tuning.timing import race

CALLS = 2000  # in one compiled loop


def random(*shape, dtype="float32"):
    return random_array(shape, dtype)


@njit
def loop_over_numbas_matmul(a, b):
    c = np.empty((len(a), a.shape[1], b.shape[2]), a.dtype)
    for i in range(len(a)):
        c[i] = a[i] @ b[i]
    return c


@njit
def loop_over_numbas_dot(a, b):
    c = np.empty((len(a), a.shape[1], b.shape[2]), a.dtype)
    for i in range(len(a)):
        np.dot(a[i], b[i], c[i])
    return c


def case(group, name, ours, peers, arguments):
    def prepare(_threads):
        given = arguments()
        return {key: partial(each, *given) for key, each in ({OURS: ours} | peers).items()}

    return Case(f"@njit {group}", name, prepare)


def repeated(function):
    """Ten calls from compiled code, so that the call from Python hardly counts."""
    compiled = njit(function)

    @njit
    def ten_times(x, axis):
        for _ in range(10):
            result = compiled(x, axis)
        return result

    return ten_times


def cases():
    ours = njit(lambda a, b: ck.matmul(a, b))
    peers = {"numba @": loop_over_numbas_matmul, "numba dot": loop_over_numbas_dot}
    sums = (
        repeated(lambda x, axis: ck.sum(x, axis=axis)),
        {"numba": repeated(lambda x, axis: x.sum(axis=axis))},
    )
    sorts = njit(lambda x: ck.argsort(x)), {"numba": njit(lambda x: np.argsort(x))}
    for dtype in ("float32", "float64"):
        for n in (8, 12, 16, 24, 32):
            x = partial(random, 256, n, n, dtype=dtype)
            yield case("matmul", f"256x{n}x{n} {dtype}", ours, peers, lambda x=x: (x(), x()))
        for m, n, axis in (
            (m, n, i) for m, n in ((64, 64), (512, 512), (10000, 8)) for i in (0, 1)
        ):
            x = partial(random, m, n, dtype=dtype)
            yield case(
                "sum", f"10 of {m}x{n} axis={axis} {dtype}", *sums, lambda x=x, i=axis: (x(), i)
            )
        for n in (1000, 30_000, 1_000_000):
            distinct = partial(np.random.default_rng(0).permutation, np.arange(n, dtype=dtype) / 3)
            yield case("argsort", f"{n} {dtype}", *sorts, lambda x=distinct: (x(),))


@pytest.mark.parametrize("case", [*cases()], ids=lambda case: f"{case.group} {case.name}")
def test_against_numba(compare, case):
    compare(case)


SMALL_CALLS = {
    "multiply": (lambda x, out: ck.multiply(x, 2.5, out=out), lambda: [random(16)]),
    "sum": (lambda x, out: ck.sum(x, axis=1, out=out), lambda: [random(4, 16)]),
    "matmul": (lambda a, b, out: ck.matmul(a, b, out=out), lambda: [random(8, 8), random(8, 8)]),
    "linear": (
        lambda x, weight, bias, out: ck.linear(x, weight, bias, activation="relu", out=out),
        lambda: [random(1, 16), ck.pack_linear(random(16, 16)), random(16)],
    ),
    "conv2d": (
        lambda x, weight, bias, out: ck.conv2d(x, weight, bias, out=out),
        lambda: [random(1, 4, 3, 3), ck.pack_conv(random(4, 4, 3, 3)), random(4)],
    ),
    "attention": (
        lambda q, k, v, out: ck.attention(q, k, v, causal=True, out=out),
        lambda: [random(1, 1, n, 16) for n in (1, 4, 4)],
    ),
}


def _repeat_program(program: int, addresses: int, count: int, workspace: int) -> None:
    for _ in range(CALLS):
        run_program(span_at(program, "int64"), span_at(addresses, "int64"), count, workspace)


def kernels_of(call):
    """A function that runs nothing but the kernels of a call, `CALLS` times."""
    launches, workspace = [], aligned_empty(1 << 20)
    launch_listeners.append(lambda *launch: launches.append(launch))
    call()
    launch_listeners.pop()
    program, _, arrays = launches[-1]
    addresses = np.array([0 if x is None else x.ctypes.data for x in arrays])
    repeat = Native(_repeat_program, holds_gil=True).entry_point(int, int, int, int)
    words = np.frombuffer(program, np.int64)
    return lambda kept=launches: repeat(
        words.ctypes.data, addresses.ctypes.data, len(arrays), workspace.ctypes.data
    )


@njit
def allocate(like):
    for _ in range(CALLS):
        last = np.empty_like(like)
    return last


@pytest.mark.parametrize("op", SMALL_CALLS)
def test_what_a_warm_call_adds(note, pytestconfig, op):
    function, given = njit(SMALL_CALLS[op][0]), SMALL_CALLS[op][1]()

    @njit
    def repeat(arguments):
        for _ in range(CALLS):
            function(*arguments)

    out = function(*given, None)
    contenders = {
        "out": partial(repeat, (*given, out)),
        "new": partial(repeat, (*given, None)),
        "kernel": kernels_of(partial(function.py_func, *given, out)),
        "allocation": partial(allocate, out),
    }
    for each in contenders.values():
        each()
    times = race(contenders, rounds=pytestconfig.getoption("rounds"))
    into, new, kernel, allocation = (1e6 * each.seconds / CALLS for each in times.values())
    note(
        f"{op} in @njit: kernel {kernel:.2f} us; a call adds {into - kernel:.2f} us with out=, and"
        f" else {new - kernel - allocation:.2f} us beyond an allocation of {allocation:.2f} us"
    )


def test_what_a_new_shape_adds(note):
    @njit
    def ragged(x, first, last):
        for n in range(first, last):
            ck.sum(x[:n], axis=1)

    x, times = random(2000, 4), []
    ragged(x, 0, 1000)  # so that nothing is left to compile
    for _ in range(2):
        start = time.perf_counter()
        ragged(x, 1000, 2000)
        times.append(time.perf_counter() - start)
    note(f"sum in @njit: the first call with a shape adds {1e3 * (times[0] - times[1]):.0f} us")
