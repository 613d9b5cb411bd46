"""`cpukernels.simd` as a user meets it: in `@njit` functions, on NumPy's arrays."""

import doctest
import math
import textwrap

import numpy as np
import pytest
import scipy.special
from numba import TypingError, njit, prange

from cpukernels import simd
from cpukernels.testing.floats import eps
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import FLOATS, INTEGERS, random_values
from tests.support.checks import ROOT, run_python
from tests.support.memory import read_only

VERBS = """aligned_empty as_bits cast fma gather iota lanes load maximum minimum prefetch reduce_max
reduce_min reduce_sum select shuffle splat sqrt store unrolled""".split()  # noqa: SIM905
MATHS = [name for name in simd.__all__ if name not in VERBS]
QUICK = ("float32", "bfloat16", "uint8")


def each(names, quick=QUICK):
    marked = [x if x in quick else pytest.param(x, marks=pytest.mark.thorough) for x in names]
    return pytest.mark.parametrize("name", marked)


def widths(x):
    """The lanes of SSE and NEON, of AVX2 and of AVX-512. LLVM splits what the CPU lacks."""
    return [simd.lanes(x) * nbytes // simd.TARGET.vector_bytes for nbytes in (16, 32, 64)]


def test_only_verbs_are_public():
    assert set(VERBS) | {"exp", "log", "tanh", "sin", "erf", "power"} <= set(simd.__all__)
    assert set(MATHS) < set(simd.maths.__all__)
    assert all(getattr(simd, name).__doc__ for name in simd.__all__)


@pytest.mark.thorough
def test_the_examples_run():
    runner, names = doctest.DocTestRunner(), {"np": np, "simd": simd, "njit": njit, "math": math}
    for each in (simd, *(getattr(simd, name) for name in VERBS)):
        runner.run(doctest.DocTestParser().get_doctest(each.__doc__, names, each.__name__, None, 0))
    assert runner.tries
    assert not runner.failures


@simd.unrolled
def _every_verb(x, y, count, out):
    for w, lanes in enumerate(widths(x)):
        a, b = simd.load(x, x.size - lanes, lanes=lanes), simd.load(y, 0, lanes=lanes)
        places = simd.iota(np.int32, lanes)
        simd.prefetch(x, 10**9)
        vectors = [
            simd.load(x, x.size - count, count, fill=1, lanes=lanes),
            simd.load(x, 0, a > b, lanes=lanes),
            simd.select(a > b, a, b),
            simd.maximum(a, b),
            simd.minimum(a, b),
            simd.splat(simd.reduce_max(a), x.dtype, lanes),
            simd.splat(simd.reduce_min(a), x.dtype, lanes),
            simd.cast(places, x.dtype),
            simd.shuffle(a, places ^ 1),
            simd.shuffle(a, b, range(1, 2 * lanes, 2)),
            simd.gather(x, 63 - places),
            simd.splat(simd.reduce_sum(a == a), x.dtype, lanes),
        ]
        if a.dtype != bool:
            vectors += [simd.fma(a, b, a) - b * 2, simd.splat(simd.reduce_sum(a), x.dtype, lanes)]
        for i, v in enumerate(vectors):
            simd.store(out, (w, i, 0), v)
        simd.store(out, (w, 15, 0), b, count)


@each([*FLOATS, *INTEGERS, "bool"])
def test_each_verb_at_each_width(name):
    x, y = (guarded(each) for each in np.random.default_rng(0).integers(0, 7, (2, 64)).astype(name))
    out, run = np.zeros((3, 16, 64), name), njit(lambda x, y, n, out: _every_verb(x, y, n, out))
    run(read_only(simd.as_bits(x)), simd.as_bits(y), 1, simd.as_bits(out))
    for lanes, got in zip(widths(x), out, strict=True):
        a, b, i = x[-lanes:].astype(int), y[:lanes].astype(int), np.arange(lanes)
        expected = [
            *(np.where(i < 1, a[-1], 1), np.where(a > b, x[:lanes].astype(int), 0)),
            *(np.maximum(a, b), np.maximum(a, b), np.minimum(a, b), a.max(), a.min()),
            *(i, a[i ^ 1], np.hstack([a, b])[1::2], x[63 - i], lanes),
            *((0, 0) if name == "bool" else (a * b + a - 2 * b, a.sum())),
            *(0, np.where(i < 1, b, 0)),
        ]
        wanted = np.array([np.broadcast_to(each, lanes).astype(name) for each in expected])
        np.testing.assert_array_equal(got[:, :lanes], wanted)
        assert not got[:, lanes:].any()


def _gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


REFERENCES = {
    "erf": scipy.special.erf,
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: x * scipy.special.ndtr(x),
    "gelu_tanh": _gelu_tanh,
}


@each([*MATHS, "sqrt"], quick=("exp", "log"))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_maths_keep_their_accuracy_and_nan_under_fastmath(name):
    function, reference = getattr(simd, name), REFERENCES.get(name) or getattr(np, name)
    arity, dtype = getattr(reference, "nin", 1), "f8" if name == "exp" else "f4"

    @simd.unrolled
    def apply(x, i, out):
        for w, lanes in enumerate(widths(x)):
            for j in range(0, 16, lanes)[: 1 + (w == 2)]:
                v = simd.load(x, i + j, lanes=lanes)
                simd.store(out, (w, i + j), function(*[v] * arity))

    @njit(fastmath=True)
    def run(x, out):
        for i in range(x.size - 16):
            apply(x, i, out)

    x = np.array([*np.linspace(0.01, 3, 50), np.nan, *[1] * 16], dtype)
    out = np.zeros((3, x.size), dtype)
    run(x, out)
    for got in out:
        np.testing.assert_allclose(
            got[:51], reference(*[x.astype("f8")] * arity)[:51], 5 * eps(dtype)
        )


DISTANCE = """
    import numpy as np
    from numba import njit
    from cpukernels import simd

    @njit(fastmath=True, cache=True)
    def distance(a, b):
        total = simd.splat(0, a.dtype)
        for i in range(0, a.size, simd.lanes(a)):
            d = simd.load(a, i, a.size - i) - simd.load(b, i, a.size - i)
            total = simd.fma(d, d, total)
        return simd.reduce_sum(total)
"""


@pytest.mark.thorough
def test_a_later_process_loads_it_from_numbas_cache(tmp_path):
    (tmp_path / "mine.py").write_text(textwrap.dedent(DISTANCE))
    script = """
        from mine import distance, np
        print(distance(np.arange(5.0), np.ones(5)), len(distance.stats.cache_hits))
    """
    printed = [run_python(script, cwd=tmp_path, PYTHONPATH=ROOT) for _ in range(2)]
    assert printed == ["15.0 0", "15.0 1"]


def test_a_function_needs_no_source_file():
    names = {}
    exec(textwrap.dedent(DISTANCE.replace("cache=True", "")), names)
    for n in (0, 1, 37):
        assert names["distance"](guarded(np.full(n, 3, "f4")), guarded(np.ones(n, "f4"))) == 4 * n


def test_prange_and_helpers_that_take_vectors():
    @njit
    def scaled(v, factor):
        return v * factor

    @njit(parallel=True)
    def sum_of_doubles(x, out):
        total, two = 0.0, simd.splat(2, x.dtype)
        for row in prange(len(x)):
            for i in range(0, x.shape[1], simd.lanes(x)):
                v = scaled(simd.load(x[row], i, x.shape[1] - i), two)
                simd.store(out[row], i, v, x.shape[1] - i)
                total += simd.reduce_sum(v)
        return total

    x = np.arange(9 * 37, dtype="f4").reshape(9, 37)
    out = np.zeros_like(x)
    assert sum_of_doubles(x, out) == 2 * x.sum()
    np.testing.assert_array_equal(out, 2 * x)


def test_boundscheck_looks_at_live_lanes_only():
    @njit(boundscheck=True)
    def access(how, x, row, i, count):
        v = simd.splat(1, x.dtype)
        if how == 0:
            return simd.load(x, (row, i), count)[0]
        if how == 1:
            simd.store(x, (row, i), v, count)
        elif how == 2:
            return simd.load(x[row], i)[0]
        elif how == 3:
            return simd.gather(x[row], simd.iota(np.int64) + i)[0]
        return v[count if how == 4 else 0]

    x, lanes = np.zeros((2, 20)), simd.lanes(np.float64)
    for how in (0, 1):
        for row, i, count in [(0, 19, 2), (0, -1, 2), (2, 0, 1), (-1, 0, 1), (1, 2**62, 99)]:
            with pytest.raises(IndexError):
                access(how, x, row, i, count)
        assert not x.any()
        for row, i, count in [(0, 99, 0), (5, 0, -3), (1, 19, 1), (0, 0, 99)]:
            access(how, x, row, i, count)
    for how in (2, 3):
        assert access(how, x, 0, 20 - lanes, 0) == x[0, 20 - lanes]
        with pytest.raises(IndexError):
            access(how, x, 0, 21 - lanes, 0)
    with pytest.raises(IndexError):
        access(4, x, 0, 0, lanes)


def test_an_unrolled_helper_indexes_as_numba_does_and_may_return_an_array():
    @simd.unrolled
    def swap_corners(x):
        x[0, 0], x[-1, -1] = x[-1, -1], x[0, 0]
        return x

    x = random_values((4, 6), "f4")
    expected, view = x.copy(), x[::-1, ::2]
    expected[3, 0], expected[0, 4] = x[0, 4], x[3, 0]
    np.testing.assert_array_equal(njit(lambda x: swap_corners(x))(view), expected[::-1, ::2])
    np.testing.assert_array_equal(x, expected)


def test_aligned_empty():
    for make in (simd.aligned_empty, njit(lambda shape, dtype: simd.aligned_empty(shape, dtype))):
        for shape in [(0, 3), (1, 1), (5, 7), (300, 1000)]:
            x = make(shape, np.float32)
            assert (x.shape, x.dtype, x.flags.c_contiguous) == (shape, "f4", True)
            assert not x.size or x.ctypes.data % 64 == 0
        with pytest.raises(ValueError, match="negative"):
            make((-2, -3), np.float32)


X = np.ones(64, "f4")


def _starts_as_a_number(x):
    total = 0.0
    for i in range(x.size):
        total += simd.load(x, i)
    return total[0]


@pytest.mark.parametrize(
    ("function", "x", "advice"),
    [
        (lambda x: simd.load(x, 0)[0], X[::2], "pass np.ascontiguousarray"),
        (lambda x: simd.load(x, (0, 0))[0], X.reshape(8, 8).T, "C-contiguous"),
        (lambda x: simd.load(x, 0)[0], X.reshape(8, 8), r"take a row, as in x\[i\]"),
        (lambda x: simd.load(x, 0)[0], X.astype(complex), "complex128.*expected a real dtype"),
        (lambda x: simd.load(x, 0)[0], 1.0, "expected an array"),
        (lambda x: simd.load(x, x.size / 2)[0], X, "index is float64, expected an integer"),
        (lambda x: simd.load(x, 0, x[0])[0], X, "count is float32, expected an integer"),
        (lambda x: simd.load(x, 0, lanes=x.size)[0], X, "expected a constant"),
        (lambda x: simd.store(x, 0, simd.load(x, 0)), read_only(X), r"read-only.*x.copy\(\)"),
        (lambda x: simd.store(x, 0, simd.iota(np.int32)), X, r"simd.cast\(v, x.dtype\)"),
        (lambda x: simd.store(x, 0, 1.0), X, "simd.splat"),
        (lambda x: simd.store(x, simd.load(x, 0)), X, "missing a required argument"),
        (lambda x: (simd.load(x, 0) + simd.iota(np.float64))[0], X, "convert one by simd.cast"),
        (lambda x: simd.fma(x, x, x)[0], X, r"write simd.load\(x, i\)"),
        (lambda x: simd.reduce_sum(x), X, "simd.load"),
        (lambda x: simd.exp(simd.load(x, 0))[0], X.astype(int), "expected floats: write simd.cast"),
        (lambda x: (simd.load(x, 0) / 2)[0], X.astype(int), "expected floats: write simd.cast"),
        (lambda x: simd.splat(0, x)[0], X, "such as x.dtype"),
        (lambda x: simd.select(simd.load(x, 0), 1.0, 2.0)[0], X, "expected a comparison"),
        (lambda x: simd.shuffle(simd.load(x, 0), (0, 99))[0], X, "expected some lanes from 0"),
        (lambda x: simd.gather(x, simd.load(x, 0))[0], X, "expected integers"),
        (lambda x: 1 if simd.load(x, 0) > 0 else 0, X, "write simd.select"),
        (_starts_as_a_number, X, r"start it as simd.splat\(0, np.float32\)"),
    ],
)
def test_a_mistake_gets_a_typing_error_that_says_what_to_write(function, x, advice):
    with pytest.raises(TypingError, match=advice):
        njit(function)(x)


def test_python_knows_the_lanes_but_has_no_vectors():
    assert simd.lanes(X) == simd.lanes(np.float16) == 2 * simd.lanes(np.dtype("i8"))
    for call in (lambda: simd.load(X, 0), lambda: simd.exp(1.0), lambda: simd.maximum(X, X)):
        with pytest.raises(TypeError, match=r"call it from a function under @numba\.njit"):
            call()
    with pytest.raises(TypeError, match=r"cannot go to Python: simd\.store it"):
        njit(lambda x: simd.load(x, 0))(X)
