from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
import pytest

import cpukernels as ck
from cpukernels.jit.compiled import Static
from cpukernels.runtime.kernel import kernel
from cpukernels.simd import load, maths, store, traced
from cpukernels.simd.maths import coefficients
from tools import fit_polynomials
from tools.sweep_errors import (
    EXACT,
    operator_for,
    worst_against_mpmath,
    worst_float32,
    worst_float64,
)

DTYPES = ["float32", "float64"]
INF, NAN = np.inf, np.nan
LESS_USED = "exp2 log2 log10 tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh cbrt"
LESS_USED = LESS_USED.split()
FUNCTIONS = [pytest.param(x, marks=[pytest.mark.thorough] * (x in LESS_USED)) for x in EXACT]


class Call(NamedTuple):
    name: Any
    lanes: Any
    size: int


@traced
def _step(call, x, out, i):
    value = load(x, i, lanes=call.lanes) if call.lanes else x[i]
    store(out, i, getattr(maths, call.name)(value))
    return i + (call.lanes or 1)


@kernel
def _apply(team, call, x, out):
    i = 0
    while i < call.size:
        i = _step(call, x, out, i)


def apply(name, x, lanes):
    out = np.empty_like(x)
    _apply.bind(Call(Static(name), Static(lanes), x.size), [x.dtype.name] * 2)(x, out)
    return out


def assert_identical(result, expected):
    """Also in the sign of zero."""
    np.testing.assert_array_equal(result, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(result)[numbers], np.signbit(expected)[numbers])


def hard_values(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(960 * info.dtype.itemsize), dtype)
    special = [0, -0.0, INF, -INF, NAN, info.max, info.min, info.smallest_subnormal] * 12
    underflow = np.log(info.tiny) - rng.uniform(0, 40, 960)
    with np.errstate(invalid="ignore"):
        return np.concatenate([any_bits, special, rng.normal(0, 5, 960), underflow], dtype=dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_is_within_4_ulp_over_its_whole_range(name):
    error, _ = worst_float32(name, stride=4099)
    assert 0.5 < error <= 4


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_is_within_4_ulp(name):
    assert 0.4 < worst_float64(name, samples=1000) <= 4


# At 0, -0, inf, -inf, NaN, the largest float and its negative; a string stands for that argument.
EDGES = {
    "exp": [1, 1, INF, 0, NAN, INF, 0],
    "expm1": [0, -0.0, INF, -1, NAN, INF, -1],
    "log": [-INF, -INF, INF, NAN, NAN, None, NAN],
    "log1p": [0, -0.0, INF, NAN, NAN, None, NAN],
    "sin": [0, -0.0, NAN, NAN, NAN, None, None],
    "cos": [1, 1, NAN, NAN, NAN, None, None],
    "tanh": [0, -0.0, 1, -1, NAN, 1, -1],
    "erf": [0, -0.0, 1, -1, NAN, 1, -1],
    "sigmoid": [0.5, 0.5, 1, 0, NAN, 1, 0],
    **{x: [0, -0.0, INF, -0.0, NAN, "x", -0.0] for x in ("silu", "gelu", "gelu_tanh")},
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EDGES)
def test_edges_are_exact(name, dtype):
    x = np.array([0, -0.0, INF, -INF, NAN, np.finfo(dtype).max, np.finfo(dtype).min], dtype)
    known = [i for i, each in enumerate(EDGES[name]) if each is not None]
    expected = np.array([x[i] if EDGES[name][i] == "x" else EDGES[name][i] for i in known], dtype)
    assert_identical(operator_for(name)(x)[known], expected)


SINGLE_FIRST = ["float32", pytest.param("float64", marks=pytest.mark.thorough)]


@pytest.mark.parametrize("dtype", SINGLE_FIRST)
@pytest.mark.parametrize("name", [*LESS_USED, "arctan2", "hypot", "logaddexp"])
def test_values_and_special_values_are_numpys(name, dtype):
    info, ufunc = np.finfo(dtype), getattr(np, name)
    sizes = np.array([0, info.smallest_subnormal, info.tiny, 0.5, 1, 3, 89, info.max, INF, NAN])
    x = [each.astype(dtype).ravel() for each in np.meshgrid(*[np.r_[sizes, -sizes]] * ufunc.nin)]
    with np.errstate(all="ignore"):
        expected = ufunc(*(each.astype(np.longdouble) for each in x)).astype(dtype)
    result, special = operator_for(name)(*x), ~np.isfinite(expected) | (expected == 0)
    assert_identical(result[special], expected[special])
    np.testing.assert_array_max_ulp(result[~special], expected[~special], 4)


@pytest.mark.parametrize("dtype", SINGLE_FIRST)
def test_functions_of_two_arguments_are_within_4_ulp(dtype):
    rng, reach = np.random.default_rng(0), 0.9 * np.finfo(dtype).maxexp
    scale = np.exp2(np.r_[rng.uniform(-reach, reach, 500), rng.uniform(-3, 5, 1500)])
    x, y = (rng.standard_normal((2, scale.size)) * scale).astype(dtype)
    assert worst_against_mpmath(ck.arctan2, mp.atan2, x, y) <= 4
    assert worst_against_mpmath(ck.hypot, mp.hypot, x, y) <= 4

    def logaddexp(x, y):
        return max(x, y) + mp.log1p(mp.exp(max(-abs(x - y), -1000)))

    assert worst_against_mpmath(ck.logaddexp, logaddexp, abs(x), y) <= 4
    assert worst_against_mpmath(ck.logaddexp, logaddexp, abs(x[500:]) / 2**20, -abs(y[500:])) <= 4


@pytest.mark.parametrize("dtype", SINGLE_FIRST)
def test_whole_results_are_exact(dtype):
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    powers, tens = np.ldexp(np.ones(1, dtype), n), np.arange(int(np.log10(info.max)) + 1)
    assert_identical(ck.exp2(n.astype(dtype)), powers)
    assert_identical(ck.log2(powers), n)
    assert_identical(ck.log10(np.array([f"1e{k}" for k in tens], dtype)), tens)
    roots = np.arange(-256, 257, dtype=dtype)
    assert_identical(ck.cbrt(roots * roots * roots), roots)


@pytest.mark.parametrize("dtype", DTYPES)
def test_subnormals_are_kept(dtype):
    tiny = np.finfo(dtype).smallest_subnormal * np.array([1, 3, 1001], dtype)
    for function in (ck.expm1, ck.log1p, ck.sin, ck.tanh):
        assert_identical(function(tiny), tiny)
    assert_identical(ck.exp(ck.log(tiny)), tiny)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sin_and_cos_hold_next_to_their_zeros(dtype):
    # The floats nearest to multiples of pi / 2, on both sides of the switch to the long reduction.
    with mp.workprec(200):
        x = [float(mp.pi / 2 * (3**k + j)) for k in range(34) for j in range(4)]
    x = np.array(
        [*x, 6381956970095103 * 2.0**797 if dtype == "float64" else 16367173 * 2.0**72], dtype
    )
    assert worst_against_mpmath(ck.sin, mp.sin, x) <= 4
    assert worst_against_mpmath(ck.cos, mp.cos, x) <= 4
    assert worst_against_mpmath(ck.tan, mp.tan, x) <= 4
    assert np.abs(ck.sin(np.linspace(1.57, 1.572, 10000, dtype=dtype))).max() <= 1
    peaks = np.array([np.pi / 2, -np.pi / 2, np.pi, 2 * np.pi], dtype)
    assert [*ck.sin(peaks[:2]), *ck.cos(peaks[2:])] == [1, -1, -1, 1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_power_is_within_4_ulp_up_to_overflow(dtype):
    rng, reach = np.random.default_rng(0), np.log(np.finfo(dtype).max)
    x = np.r_[rng.uniform(0.5, 2, 2000), np.exp(rng.uniform(-reach, reach, 500))].astype(dtype)
    y = (rng.uniform(-1.2, 1.05, x.size) * reach / np.log(x)).astype(dtype)
    assert worst_against_mpmath(ck.power, mp.power, x, y) <= 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_power_is_exact_where_the_result_is_a_float(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    x, y, exact = np.array(
        [(a, b, a**b) for a in range(-300, 300) for b in range(54) if abs(a**b) <= limit], dtype
    ).T.copy()
    assert_identical(ck.power(x, y), exact)


@pytest.mark.parametrize("dtype", DTYPES)
def test_power_has_the_special_cases_of_c(dtype):
    sizes = np.array([0, 0.25, 0.5, 1, 2, 3, 4, np.finfo(dtype).max, INF, NAN], dtype)
    x, y = np.meshgrid(np.r_[sizes, -sizes], np.r_[sizes, -sizes])
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(np.longdouble), y.astype(np.longdouble)).astype(dtype)
    result, special = ck.power(x, y), ~np.isfinite(expected) | np.isin(expected, (0, 1, -1))
    assert_identical(result[special], expected[special])
    np.testing.assert_array_max_ulp(result[~special], expected[~special], 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lanes", [4, 32])
def test_exp_of_nonpositive_has_the_bits_of_exp(dtype, lanes):
    x = hard_values(dtype)
    x[x > 40] *= -1
    assert_identical(apply("exp_of_nonpositive", x, lanes), ck.exp(x))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name",
    [x if x in ("exp", "log") else pytest.param(x, marks=pytest.mark.thorough) for x in EDGES],
)
def test_any_number_of_lanes_gives_the_same_bits(name, dtype):
    x = hard_values(dtype)
    for lanes in (None, 3):  # neither can use AVX-512's own instructions
        assert_identical(apply(name, x, lanes), operator_for(name)(x))


@pytest.mark.thorough
@mp.workdps(fit_polynomials.DIGITS)
def test_the_coefficients_are_as_good_as_the_script_makes_them():
    for element in DTYPES:
        for name, (_, fit) in fit_polynomials.fits(single=element == "float32").items():
            _, best = fit_polynomials.solve(fit, element)
            terms = np.array(getattr(coefficients, name)[element], element).tolist()[::-1]
            grid = map(mp.mpf, np.linspace(fit.low, fit.high, 302)[1:-1])
            errors = [fit.weight(x) * abs(mp.polyval(terms, x) - fit.function(x)) for x in grid]
            assert len(terms) == fit.terms
            assert max(errors) < 2 * best, (name, element)
