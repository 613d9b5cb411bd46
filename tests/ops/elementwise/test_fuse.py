import math
import operator
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.jit.compiled import compile_listeners
from cpukernels.ops.elementwise.fusion import Fused
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.floats import eps
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import (
    FLOATS,
    INTEGERS,
    arrangements,
    arrays,
    random_values,
    sizes,
)
from tests.support.checks import check, run_python
from tests.support.memory import read_only

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the references'
X, Y = random_values((7, 90), "float32"), random_values((7, 90), "float32", 1)
SCALE = 2.0


@ck.fuse
def scaled(x):
    return x * SCALE


@ck.fuse
def butterfly(x, y):
    return x + y, x - y


def assert_as_unfused(function, *args, **kwargs):
    results, expected = ck.fuse(function)(*args, **kwargs), function(*args, **kwargs)
    assert type(results) is type(expected)
    pairs = zip(results, expected, strict=True) if type(results) is tuple else [(results, expected)]
    for i, (result, wanted) in enumerate(pairs):
        assert result.dtype == wanted.dtype, i
        assert_within(result, wanted, label=f"result {i}")


@given(data=st.data(), shape=st.tuples(sizes(0, 9), sizes(0, 600)))
def test_arithmetic_has_numpys_bits(data, shape):
    def function(x, y):
        return np.where((x > 0) & ~(y > 1), x * y + 0.1, abs(1 - x) / y**2)

    x, y = (data.draw(arrays(each, "float32", special=True)) for each in (shape, shape[1:]))
    out = data.draw(arrangements)
    check(ck.fuse(function), x, y, expected=function(x, y), dtype="float32", arrange_out=out)


def test_gelu_written_out():
    @ck.fuse
    def gelu(x):
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    check(gelu, X, expected=ck.gelu(X, "tanh"), dtype="float32", bound=4 * eps("f4") * np.abs(X))


def test_functions_are_ours_under_any_name():
    fused = ck.fuse(lambda x: (np.exp(x), scipy.special.erf(x), scipy.special.expit(x), ck.gelu(x)))
    for result, op in zip(fused(X), (ck.exp, ck.erf, ck.sigmoid, ck.gelu), strict=True):
        assert_within(result, op(X))


ONE = """square reciprocal positive fabs sign floor ceil trunc rint isnan isinf isfinite invert
    logical_not signbit"""
TWO = """floor_divide remainder copysign bitwise_and bitwise_or bitwise_xor logical_and logical_or
    logical_xor less less_equal greater greater_equal equal not_equal fmax fmin"""


@pytest.mark.parametrize(
    "dtype",
    [
        x if x in ("float32", "int32") else pytest.param(x, marks=pytest.mark.thorough)
        for x in (*FLOATS[:3], *INTEGERS, "bool")
    ],
)
def test_the_other_ufuncs(dtype):
    info = np.iinfo(dtype) if dtype in INTEGERS else None
    ends = np.array([info.min, info.max] if info else [np.nan, np.inf, -np.inf, 2.5, -0.5, 0.1])
    values = np.concatenate([each.astype(dtype) for each in (np.arange(-7, 8), ends)])
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    ufuncs = [getattr(np, name) for name in (ONE + " " + TWO).split()]
    if dtype in FLOATS:
        ufuncs = [f for f in ufuncs if not f.__name__.startswith(("invert", "bitwise"))]
    else:  # what 1 / 0 gives as an integer is left to the platform
        left_out = (np.reciprocal, *[np.positive, np.sign] * (dtype == "bool"))
        ufuncs = [f for f in ufuncs if f not in left_out]
    assert_as_unfused(lambda x, y: tuple(f(*(x, y)[: f.nin]) for f in ufuncs), x, y)


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("float64", "int16"))],
)
def test_round_and_nan_to_num_have_numpys_bits(dtype):
    def function(x):
        rounded = x.round(), np.round(x, 2), np.around(x, -1)
        return *rounded, np.nan_to_num(x), np.nan_to_num(x, nan=2, posinf=np.inf, neginf=-1.5)

    x = (random_values(500, "float64") * 100).astype(dtype)
    x[:7] = [0.5, 1.5, 2.675, 25, *([np.nan, np.inf, -np.inf] if dtype in FLOATS else [35, -15, 0])]
    assert_as_unfused(function, x)


def test_nan_to_num_of_float16_stays_finite():
    assert_as_unfused(np.nan_to_num, np.float16([np.inf, -np.inf, np.nan, 1]))


def test_integers_compare_by_value():
    small, signed, unsigned = (
        np.uint8([0, 5, 255]),
        np.int64([-1, 5, 9]),
        np.uint64([2**64 - 1, 5, 1]),
    )
    assert_as_unfused(
        lambda a, b, c: (a < 300, a > -1, b < c, c <= b, c == -1, c == 2**64 - 1, b < 2**63),
        *(small, signed, unsigned),
    )


def test_each_step_has_numpys_dtype():
    def function(i, x):
        y = x * 2
        same = y
        y += np.float64(0.1)
        fills = np.zeros_like(i), np.full_like(x, 2), x.clip(0, 1), np.clip(i, max=3)
        return i * i + x, i / 2, x * np.float64(3), same, x.astype("f2") * x, x.astype(int), *fills

    assert_as_unfused(function, random_values(X.shape, "int8"), X)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_are_rounded_once(dtype):
    x = (X * 100).astype(dtype)
    wide = x.astype(np.float32)
    expected = (wide * wide * 0.001 - wide).astype(dtype)
    check(ck.fuse(lambda x: x * x * 0.001 - x), x, expected=expected, dtype=dtype)
    assert ck.fuse(lambda x: (x == 0.1) | (x > 1))(np.array([0.1], dtype)).all()


def test_scalars_are_ordinary_values_and_compile_nothing():
    def function(x, a, *, flip=False, how="none"):
        return ck.gelu(-x if flip else x, how) / math.sqrt(a) + (1 - a)

    fused, compiled = ck.fuse(function), []
    fused(X, 2.0)
    compile_listeners.append(compiled.append)
    results = [fused(X, a) for a in (3.0, 0.7, 2)]
    compile_listeners.pop()
    assert not compiled
    for result, a in zip(results, (3.0, 0.7, 2), strict=True):
        assert_within(result, function(X, a))
    assert_within(fused(a=4, x=X, flip=True, how="tanh"), function(X, 4, flip=True, how="tanh"))


def test_a_function_of_plain_values_is_traced_once():
    scaled(X)
    first = scaled._latest
    scaled(Y[:2])
    assert first is scaled._latest is not None


def count_traces(monkeypatch):
    traces, record = [], Fused._record
    monkeypatch.setattr(Fused, "_record", lambda *given: traces.append(1) or record(*given))
    return traces


def test_a_scalar_that_only_enters_arithmetic_needs_no_new_trace(monkeypatch):
    def function(x, rate, step, axis):
        decay = (1 - rate) ** 2 / step if isinstance(rate, float) else 1
        return (decay * x + np.clip(x, -rate, rate)).max(axis)

    fused, traces = ck.fuse(function), count_traces(monkeypatch)
    for step in range(1, 20):
        assert_within(fused(X, 0.01 * step, step, 1), function(X, 0.01 * step, step, 1))
    assert len(traces) == 2
    with pytest.raises(ZeroDivisionError):
        fused(X, 0.5, 0, 1)
    for args in [(1, 2, 1), (0.5, 2, 0), (0.25, 3, 0), (0.5, 2, 1)]:
        assert_within(fused(X, *args), function(X, *args))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x * (5 if a else 7),
        lambda x, a: x * (5 if a == 2 else 7),
        lambda x, a: x * (5 if a in (1, 2) else 7),
        lambda x, a: x * (5 if a - 1 != 0 else 7),
        lambda x, a: x * max(a, 1),
        lambda x, a: x * len(f"{10.0 * a}"),
        lambda x, a: x * len(str([10 * a])),
        lambda x, a: x * math.sqrt(a),
        lambda x, a: x * float(np.exp(a)),
        lambda x, a: x * np.float32(a),
        lambda x, a: x * float(np.float64(3) * a),
        lambda x, a: x * (1, 2, 3)[a],
        lambda x, a: x ** (a + 2),
        lambda x, a: x[a:] * 2,
    ],
)
def test_a_scalar_whose_value_matters_is_seen(function):
    fused = ck.fuse(function)
    for a in (0, 1, 2, 0, 2, 1):
        assert fused(X, a).tobytes() == ck.fuse(function)(X, a).tobytes()


def test_it_sees_the_present_value_of_what_it_reads(monkeypatch):
    shift, bias, settings = 0.0, Y[0].copy(), types.SimpleNamespace(gain=1.0)
    functions = [lambda x: x + shift, lambda x: x * bias + bias[0], lambda x: x * settings.gain]
    fused = [ck.fuse(each) for each in functions]
    for value in (1.0, 5.0):
        monkeypatch.setitem(globals(), "SCALE", value)
        shift = settings.gain = bias[:] = value
        assert_within(scaled(X), X * value)
        for ours, function in zip(fused, functions, strict=True):
            assert_within(ours(X), function(X))


def test_nesting_methods_lists_and_scalars():
    class Layer:
        slope = 0.25

        @ck.fuse
        def act(self, x):
            return ck.maximum(scaled(x), self.slope * x)

    assert_within(Layer().act(X), np.maximum(2 * X, 0.25 * X))
    assert scaled([1.0, 2.0]).tolist() == [2, 4]
    assert scaled(np.float32(3)) == 6
    assert_as_unfused(lambda x: (x + 1,), X)
    assert ck.fuse(lambda x: x)(X) is not X
    assert ck.fuse(lambda x: 1.5)(X).tolist() == np.full(X.shape, 1.5).tolist()


@pytest.mark.parametrize("count", [6, 7, 20])
def test_many_arguments(count):
    args = [random_values((3, 40), "float32", seed) for seed in range(count)]
    assert_as_unfused(lambda *args: sum(args) * 0.5, *args)


def test_limits():
    with pytest.raises(ValueError, match="at most 64"):
        ck.fuse(lambda *args: sum(args))(*[X] * 64)
    with pytest.raises(ValueError, match="steps; split it"):
        ck.fuse(lambda x: sum(x for _ in range(10**9)))(X)


def test_out_may_alias_the_arguments():
    for pick in [
        lambda x, y: (x, y),
        lambda x, y: (y, x),
        lambda x, y: (x[::-1], y),
        lambda x, y: (None, x),
        lambda x, y: (x, np.empty(x.shape)),
        lambda x, y: (y.T.copy().T, np.empty(x.shape, ">f4")),
    ]:
        x, y = X.copy(), Y.copy()
        out = pick(x, y)
        results = butterfly(x, y, out=out)
        assert all(
            given is None or given is result for given, result in zip(out, results, strict=True)
        )
        assert_within(results, (X + Y, X - Y))
    x = X.copy()
    assert_within(scaled(x[:-1], out=x[1:]), 2 * X[:-1])


def test_a_bad_out_is_refused_before_anything_is_written():
    good = np.zeros_like(X)
    for error, out in [
        (TypeError, good),
        (TypeError, (good, [])),
        (TypeError, (good, X.astype(int))),
        (ValueError, (good,)),
        (ValueError, (good, X[0].copy())),
        (ValueError, (good, read_only(X))),
    ]:
        with pytest.raises(error, match="butterfly: out"):
            butterfly(X, Y, out=out)
    assert not good.any()


def test_explain_shows_the_bytes_saved():
    row = Y[0]
    plan = ck.explain(ck.fuse(lambda x, y: ck.tanh(x * y + 0.5) * ck.exp(row)), X, row)
    assert plan.bytes == 2 * X.nbytes + 2 * row.nbytes
    assert plan.layout["bytes_saved"] == 6 * X.nbytes  # three temporaries, written and read
    assert "bytes_saved" in repr(plan)


def _leak(x):
    kept = []
    ck.fuse(lambda y: kept.append(y) or y)(X)
    return x + kept[0]


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x > 0 else -x, r"ck\.where"),
        (lambda x: max(x, 0), r"ck\.maximum"),
        (lambda x: 0 < x < 1, r"& \|"),
        (lambda x: math.exp(x), r"ck\.exp"),
        (lambda x: x - x.cumsum(), "outside the fused"),
        (lambda x: x - np.median(x), "outside the fused"),
        (lambda x: x.sum(where=x > 0), "outside the fused"),
        (lambda x: x.max(0, Y[0]), "fused function itself"),
        (lambda x: np.linalg.norm(x, 1), "outside the fused"),
        (lambda x: np.nan_to_num(x, copy=False), "outside the fused"),
        (lambda x: x.reshape(-1, order="F"), "outside the fused"),
        (lambda x: np.add.reduce(x), "outside the fused"),
        (lambda x: x / x.shape[0], "outside the fused"),
        (lambda x: x[[0]], "outside the fused"),
        (lambda x: x[x > 0], "outside the fused"),
        (lambda x: x[True], "outside the fused"),
        (lambda x: x @ x, "outside the fused"),
        (lambda x: ck.matmul(x, x), "outside the fused"),
        (lambda x: np.nextafter(x, 0), "outside the fused"),
        (lambda x: np.exp(x, dtype="f8"), "outside the fused"),
        (lambda x: x.astype(complex), "outside the fused"),
        (lambda x: np.exp(x, out=x), "value that it returns"),
        (lambda x: ck.exp(x, out=Y), "fused function itself"),
        (lambda x: np.where(x), r"ck\.where"),
        (lambda x: operator.setitem(x, x > 0, 0), r"ck\.where"),
        (lambda x: operator.iadd(x, 1), "out=x"),
        (lambda x: 2 ** x.astype(int), "astype"),
        (lambda x: None, "expected an array"),
        (_leak, "another call"),
    ],
)
def test_what_cannot_be_fused_says_what_to_write(function, advice):
    with pytest.raises(TypeError, match=advice):
        ck.fuse(function)(X)


def test_exotic_dtypes_go_to_numpy():
    z = X + 1j * Y
    assert ck.explain(butterfly, z, X).algo == "numpy"
    np.testing.assert_array_equal(butterfly(z, X), (z + X, z - X))
    np.testing.assert_array_equal(ck.fuse(lambda x: x**2 * 1j)(X), X**2 * 1j)


def test_pickling():
    assert_within(pickle.loads(pickle.dumps(ck.fuse(operator.neg)))(X), -X)
    printed = run_python("""
        import pickle, cpukernels as ck
        @ck.fuse
        def f(x): return x + 1
        print(pickle.loads(pickle.dumps(f)) is f)
    """)
    assert printed == "True"


def test_threads_may_call_with_different_scalars():
    fused = ck.fuse(lambda x, a: x * a)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda a: fused(X, a), map(float, range(200))))
    assert_within(results, [X * a for a in range(200)])


@pytest.mark.thorough
def test_another_process_finds_the_code_on_disk(tmp_path):
    script = """
        import numpy as np, cpukernels as ck
        from cpukernels.jit.compiled import compile_listeners
        compiled = []
        compile_listeners.append(compiled.append)
        print(ck.fuse(lambda x: x * x + {})(np.ones(1)), bool(compiled))
    """
    assert run_python(script.format(1.0), CPUKERNELS_CACHE_DIR=tmp_path) == "[2.] True"
    assert run_python(script.format(2.0), CPUKERNELS_CACHE_DIR=tmp_path) == "[3.] False"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floored_division_has_numpys_bits_over_the_whole_range(dtype):
    info, rng, bits = np.finfo(dtype), np.random.default_rng(0), dtype.replace("float", "uint")
    ends = [0, info.smallest_subnormal, info.tiny, 0.1, 1, 3, info.max, np.inf, np.nan]
    ends = np.array(ends + [-each for each in ends], dtype)
    anything = rng.integers(0, np.iinfo(bits).max, (2, 20_000), bits)
    small = anything >> rng.integers(6, 24, anything.shape, bits)
    y = rng.standard_normal(20_000).astype(dtype)
    multiples = y * rng.integers(-(1 << 26), 1 << 26, y.size).astype(dtype)
    pairs = [(ends[:, None], ends), anything.view(dtype), small.view(dtype), (multiples, y)]
    fused = ck.fuse(lambda a, b: (a // b, a % b))
    for a, b in pairs:
        for algo in (None, "naive"):
            for result, expected in zip(fused(a, b, algo=algo), np.divmod(a, b), strict=True):
                np.testing.assert_array_equal(result, expected, strict=True)
                assert np.all((np.signbit(result) == np.signbit(expected)) | np.isnan(expected))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_has_numpys_bits(dtype):
    powers = 2.0 ** np.arange(-3, 60)[:, None]
    x = (powers + np.arange(-6, 7) / 4).astype(dtype).ravel()
    x = np.concatenate([x, np.nextafter(x, 0), np.array([0, 1e-40, np.inf], dtype)])
    x, ufuncs = np.concatenate([x, -x]), (np.floor, np.ceil, np.trunc, np.rint)
    results = ck.fuse(lambda x: tuple(f(x) for f in ufuncs))(x)
    assert [each.tobytes() for each in results] == [f(x).tobytes() for f in ufuncs]


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize("columns", [7, 16, 17, 100])
def test_every_other_element_is_read_up_to_the_last_and_no_further(dtype, columns):
    x = guarded(random_values((3, 2 * columns - 1), dtype))[:, ::2]
    np.testing.assert_array_equal(ck.add(x, x, algo="buffered"), x + x)


def test_a_repeated_call_still_notices_every_change():
    shift = 1

    def plain(x, scale):
        return x * scale + shift

    fused, x = ck.fuse(plain), np.float32([1, 2])
    calls = (x, 0.0), (x, -0.0), (x.astype("f8"), -0.0), (x[0, ...], 2), (x, x), (x, 2)
    for shift in (-0.0, 3):
        for a, scale in calls[:: 1 if shift == 0 else -1]:
            for _ in range(3):
                assert fused(a, scale).tobytes() == plain(a, scale).tobytes()
