from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.memory import poisoned
from cpukernels.testing.strategies import arrangements, arrays, random_values, sizes
from tests.support.checks import assert_same_bits_on_any_threads, repeated

COMMON = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
RARE = tuple(x for x in dir(ml_dtypes) if x.startswith("float8") and x not in COMMON)
NARROW = (*COMMON, *(pytest.param(x, marks=pytest.mark.thorough) for x in RARE))
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def bits(x):
    return x.view(f"u{x.itemsize}")


def every_pattern(name):
    size = np.dtype(name).itemsize
    return np.arange(256**size).astype(f"u{size}").view(name)


def around_every_boundary(name):
    """Each value, each tie between two, the tie before overflow, and the floats beside those."""
    values = every_pattern(name).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.concatenate([[0], values, [2 * values[-1] - values[-2], 2 * values[-1], np.inf]])
    points = bits(np.concatenate([values, (values[:-1] + values[1:]) / 2]).astype(np.float32))
    near = np.concatenate([points - 1, points, points + 1, random_values(50_000, "u4")])
    return np.concatenate([near, near ^ 0x80000000]).view(np.float32)


def assert_as_astype(x, name, algos=("stream", "scalar", "naive")):
    expected = x.astype(name)
    for algo in algos:
        result = repeated(partial(ck.convert, x, name, algo=algo))
        # Whether NumPy makes a float16 NaN quiet depends on the CPU.
        quiet = 1 << ml_dtypes.finfo(name).nmant - 1 if np.float16 in (x.dtype, name) else 0
        if algo == "naive":  # which keeps no payload
            assert (np.isnan(result) == np.isnan(expected)).all()
            quiet = -1
        free = np.where(np.isnan(expected), quiet, 0).astype(bits(result).dtype)
        assert result.dtype == name
        np.testing.assert_array_equal(bits(result) | free, bits(expected) | free)


@pytest.mark.parametrize("name", NARROW)
def test_every_pattern_widens_and_every_boundary_rounds_as_in_ml_dtypes(name):
    assert_as_astype(every_pattern(name), np.dtype("f4"))
    assert_as_astype(around_every_boundary(name), np.dtype(name))


@pytest.mark.parametrize("source", NARROW)
def test_every_pattern_goes_to_each_other_narrow_type(source):
    for target in COMMON:
        if np.can_cast(source, target, "unsafe"):
            assert_as_astype(every_pattern(source), np.dtype(target), ["stream"])


@pytest.mark.parametrize("name", [*NARROW, "float32"])
def test_saturation_stops_at_the_largest_value_and_keeps_nan(name):
    x = around_every_boundary("bfloat16" if name == "float32" else name)
    limit = np.float32(ml_dtypes.finfo(name).max)
    result, expected = ck.convert(x, name, saturate=True), np.clip(x, -limit, limit).astype(name)
    np.testing.assert_array_equal(result.astype("f4"), expected.astype("f4"))


def test_e4m3_saturates_at_448_and_else_overflows_to_nan():
    x = np.float32([464, 465, -1e9, np.inf])
    assert ck.convert(x, "float8_e4m3fn", saturate=True).tolist() == [448, 448, -448, 448]
    assert np.isnan(ck.convert(x, "float8_e4m3fn")).tolist() == [False, True, True, True]


def test_float64_is_rounded_once():
    x = np.array([1 + 2.0**-8 + 2.0**-40, 1 + 3 * 2.0**-8 - 2.0**-40, 1e300, -1e-300])
    assert ck.convert(x, "bfloat16").tolist() == [1 + 2.0**-7, 1 + 2.0**-7, np.inf, 0]
    assert_as_astype(x, np.dtype("f4"))


@given(data=st.data())
def test_any_shape_in_any_arrangement(data):
    shape = data.draw(st.lists(sizes(0, 70), max_size=2).map(tuple))
    source, target = data.draw(st.permutations(["float32", "float16", "bfloat16"]))[:2]
    x = data.draw(arrays(shape, source))
    out, expected = data.draw(arrangements)(poisoned(shape, target)), x.astype(target)
    assert repeated(partial(ck.convert, x, target)).tobytes() == expected.tobytes()
    assert ck.convert(x, target, out=out) is out
    assert out.astype(target).tobytes() == expected.tobytes()


def test_the_same_dtype_keeps_every_bit_of_a_strided_array():
    x = every_pattern("float16").reshape(256, 256).T[::-1]
    result = repeated(partial(ck.convert, x, "float16"))
    assert result.flags.c_contiguous
    assert result.tobytes() == x.tobytes()


def test_out_may_overlap_and_threads_change_nothing():
    x = random_values(100_000, "f4")
    assert_same_bits_on_any_threads(ck.convert, x, "float16")
    expected = x.astype("f2")
    np.testing.assert_array_equal(ck.convert(x, "f2", out=x.view("f2")[-len(x) :]), expected)


@pytest.mark.parametrize(
    ("x", "dtype", "options", "message"),
    [
        ([1], "f2", {}, "x has dtype int64"),
        ([1.0], "i1", {}, "dtype is int8"),
        ([1.0], "float8", {}, "dtype must be a data type, got 'float8'"),
        ([1.0], "f2", {"saturate": "no"}, "saturate must be True or False"),
    ],
)
def test_bad_arguments_are_named(x, dtype, options, message):
    with pytest.raises(TypeError, match=f"convert: {message}"):
        ck.convert(x, dtype, **options)
