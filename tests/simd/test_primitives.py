"""Each primitive against NumPy, for each element type, at each width."""

import operator
from typing import Any, NamedTuple

import numpy as np
import pytest

from cpukernels import simd
from cpukernels.jit.compiled import Static
from cpukernels.runtime.kernel import kernel
from cpukernels.simd import load, size_of, store, traced
from cpukernels.simd.narrow import narrow_float16_with_integers, widen_float16_with_integers
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.floats import eps
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import INTEGERS, SPECIAL, random_values

QUICK = ("float32", "float64", "int32", "uint8")
NUMBERS = ("float32", "float64", *INTEGERS)


def each(names):
    marked = [x if x in QUICK else pytest.param(x, marks=pytest.mark.thorough) for x in names]
    return pytest.mark.parametrize("element", marked)


def widths(element):
    """The lanes of SSE and NEON, of AVX2 and of AVX-512. LLVM splits what the CPU lacks."""
    return [nbytes // size_of(simd.ELEMENTS[element].register) for nbytes in (16, 32, 64)]


class Trial(NamedTuple):
    body: Any
    count: int


@traced
def _at_each_width(body, x, out, i):
    for row, lanes in enumerate(widths(x.element)):
        body(x, out + row * ROW, lanes, i)


@kernel
def _run(team, trial, x, out):
    for i in range(trial.count):
        _at_each_width(trial.body, x, out, i)


ROW = 1 << 17


def run(body, x, out_element=None, count=1):
    """(lanes, what `body(x, out, lanes, i)` wrote) for each width."""
    out = np.zeros((3, ROW), out_element or x.dtype)
    _run.bind(Trial(Static(body), count), (x.dtype.name, out.dtype.name))(x, out)
    return zip(widths(x.dtype.name), out, strict=True)


def operations(kind, library):
    """Functions of two operands, spelled with NumPy or with the vector layer."""
    select = np.where if library is np else simd.select
    compare = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
    common = [
        *(operator.add, operator.sub, operator.mul, library.maximum, library.minimum),
        *(lambda a, b, op=op: select(op(a, b), a, b) for op in compare),
        lambda a, b: select(~(a < b) & ((a > 1) | (b > 1)), -a, abs(b)),
        lambda a, b: 3 - a * 2,
    ]
    if kind == "f":
        return [*common, operator.truediv, lambda a, b: library.sqrt(a)]
    bitwise = operator.and_, operator.or_, operator.xor
    return [*common, *bitwise, lambda a, b: ~a << 3, lambda a, b: a >> (b & 7)]


@traced
def _arithmetic(x, out, lanes, _):
    a, b = load(x, 0, lanes=lanes), load(x, 64, lanes=lanes)
    for row, operation in enumerate(operations(a.kind, simd)):
        store(out, row * lanes, operation(a, b))


@each(NUMBERS)
def test_arithmetic(element):
    for shift in range(6):
        x = random_values((2, 64), element, shift)
        x[1, 1::3] = x[0, 1::3]
        if x.dtype.kind == "f":
            x[shift % 2, :5] = np.roll(SPECIAL, shift)
        for lanes, got in run(_arithmetic, x):
            with np.errstate(all="ignore"):
                expected = np.ravel([f(*x[:, :lanes]) for f in operations(x.dtype.kind, np)])
            np.testing.assert_array_equal(got[: expected.size], expected)


@traced
def _fma(x, out, lanes, _):
    store(out, 0, simd.fma(load(x, lanes=lanes), x[0], -1))


@each(NUMBERS[:2])
def test_fma_rounds_once_where_the_cpu_can(element):
    small = 2.0 ** -(np.finfo(element).nmant // 2 + 2)
    for lanes, got in run(_fma, np.full(16, 1 + small, element)):
        assert (got[:lanes] == 2 * small + small**2 * simd.TARGET.has_fma).all()


@traced
def _across_lanes(x, out, lanes, _):
    vector = load(x, lanes=lanes)
    out[0], out[1] = simd.reduce_sum(vector), simd.reduce_max(vector)
    out[2], out[3] = simd.reduce_min(vector), vector[lanes - 1]
    store(out, 64, simd.halves(vector)[1])
    store(out, 128, simd.shuffle(vector, load(x, lanes, lanes=lanes), range(1, 2 * lanes, 2)))
    store(out, 192, simd.iota(x.element, lanes) + simd.splat(x[0], x.element, lanes))
    side = min(lanes, 16)
    rows = [load(x, i * side, lanes=side) for i in range(side)]
    store(out, 256, simd.reduce_sums(rows[:2]))
    store(out, 320, simd.reduce_sums(rows))
    for i, column in enumerate(simd.transpose(rows)):
        store(out, 384 + i * side, column)


@each(NUMBERS)
def test_moves_between_lanes(element):
    x = np.random.default_rng(0).integers(-99, 99, 256).astype(element)
    for lanes, got in run(_across_lanes, x):
        vector, side = x[:lanes], min(lanes, 16)
        square = x[: side**2].reshape(side, side)
        sums = square.sum(1, element)
        folded = [vector.sum(dtype=element), vector.max(), vector.min(), vector[-1]]
        counted = np.arange(lanes, dtype=element) + x[0]
        parts = folded, vector[lanes // 2 :], x[1 : 2 * lanes : 2], counted, sums[:2], sums
        for start, part in zip(range(0, 448, 64), (*parts, square.T.ravel()), strict=True):
            np.testing.assert_array_equal(got[start : start + len(part)], part)
    if x.dtype.kind == "f":
        x[1] = np.nan
        assert all(np.isnan(got[:3]).all() for _, got in run(_across_lanes, x))


@traced
def _tails(x, out, lanes, i):
    """`x` has 64 elements. The last `i - 1` of them are live, which may be -1 or too many."""
    live = i - 1
    start = 64 - simd.minimum(simd.maximum(live, 0), lanes)
    simd.prefetch(x + 64)
    store(out, 192 * i, load(simd.pin_to_register(x), start, live, fill=1, lanes=lanes))
    store(out, 192 * i + 64, load(x, lanes=lanes), simd.first(live, lanes))
    store(out, 192 * i + 128, load(x, lanes=lanes), live)


@each([*NUMBERS, "float16", "bfloat16", "bool"])
def test_dead_lanes_touch_no_memory(element):
    x = guarded(random_values(64, element))
    for lanes, got in run(_tails, x, count=67):
        for i, (loaded, *stored) in enumerate(got[: 192 * 67].reshape(67, 3, 64)):
            live = min(max(i - 1, 0), lanes)
            assert loaded[:lanes].tolist() == [*x[64 - live :].tolist(), *[1] * (lanes - live)]
            for each in stored:  # by a mask, and by a count
                assert each.tolist() == [*x[:live].tolist(), *[0] * (64 - live)]


@traced
def _casts(x, out, lanes, _):
    for row, element in enumerate((*NUMBERS, "bool")):
        store(simd.view(out + 512 * row, element), 0, load(x, lanes=lanes))


@each(NUMBERS)
def test_casts_are_numpys(element):
    x = random_values(64, element)
    x = np.abs(30 * x).astype(element) if x.dtype.kind == "f" else x
    for lanes, got in run(_casts, x, "uint8"):
        for row, target in enumerate((*NUMBERS, "bool")):
            np.testing.assert_array_equal(
                got[512 * row :].view(target)[:lanes], x[:lanes].astype(target)
            )


def test_a_float_beyond_an_integers_range_saturates():
    x = np.resize(np.array([np.nan, 1e30, -1e30, -0.9], np.float32), 16)
    for _, got in run(_casts, x, "uint8"):
        for row, target in enumerate(INTEGERS, 2):
            limits = np.iinfo(target)
            assert got[512 * row :].view(target)[:4].tolist() == [0, limits.max, limits.min, 0]


@traced
def _copy(x, out, lanes, i):
    for j in range(0, 16, lanes):
        store(out, 16 * i + j, load(x, 16 * i + j, lanes=lanes))


@traced
def _copy_with_integers(x, out, lanes, i):
    for j in (16 * i + start for start in range(0, 16, lanes)):
        if x.element == "float16":
            bits = load(simd.view(x, "uint16"), j, lanes=lanes)
            store(out, j, widen_float16_with_integers(bits))
        else:
            store(
                simd.view(out, "uint16"), j, narrow_float16_with_integers(load(x, j, lanes=lanes))
            )


@pytest.mark.parametrize(
    ("element", "body"), [("float16", _copy), ("bfloat16", _copy), ("float16", _copy_with_integers)]
)
def test_every_16_bit_float_and_every_rounding_boundary(element, body):
    patterns = np.arange(1 << 16, dtype=np.uint16).view(element)
    with np.errstate(all="ignore"):
        wide = patterns.astype(np.float32)
        middles = (
            wide * (1 + np.float64(eps(element)) / 2 / (2 * np.abs(np.frexp(wide)[0])))
        ).astype("f4")
        subnormal = np.arange(1 << 16, dtype=np.float32) * (wide[1] / 2)
        beside = (np.nextafter(middles, np.float32(way)) for way in (-np.inf, np.inf))
        trials = [(x, element) for x in (wide, middles, subnormal, *beside)]
        for x, target in [(patterns, "float32"), *trials]:
            expected = x.astype(target)
            for _, got in run(body, x, target, count=len(x) // 16):
                assert_within(got[: len(x)], expected)
                number = ~np.isnan(x)
                assert got[: len(x)][number].tobytes() == expected[number].tobytes()


@traced
def _spans_and_atomics(x, out, lanes, _):
    room = simd.stack("int64", 2)
    simd.atomic_store(room, 1, x[0])
    out[0] = simd.atomic_add(room, 1, 5)
    out[1], out[2] = (simd.compare_and_swap(room, 1, expected, 1) for expected in (7, 12))
    simd.pause()
    out[3] = simd.atomic_load(room, 1)
    out[4] = simd.span_at(simd.address_of(simd.advance(x, 8)), "int64")[0]
    out[5] = simd.address_of(room) & (simd.CACHE_LINE - 1)
    store(out, 6, simd.bitcast(simd.like(1.0, simd.splat(0, "float64", lanes)), "int64"))


def test_spans_and_atomics():
    for _, got in run(_spans_and_atomics, np.array([7, 9])):
        assert got[:7].tolist() == [7, 0, 1, 1, 9, 0, 0x3FF << 52]


@traced
def _branches(x, out, lanes, _):
    if x[0] > 0:
        out[0] = 1


@traced
def _mixes_types(x, out, lanes, _):
    store(out, 0, load(x, lanes=lanes) * 0.5)


@pytest.mark.parametrize(
    ("body", "message"), [(_branches, "use select"), (_mixes_types, "combine")]
)
def test_a_misuse_fails_to_compile(body, message):
    with pytest.raises(Exception, match=message):
        run(body, np.ones(8, np.int64))
