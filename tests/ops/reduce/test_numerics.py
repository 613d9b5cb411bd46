"""Hard inputs: long sums, large offsets, the ends of the range, NaN, and the same bits."""

import tracemalloc

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.strategies import random_values
from tests.ops.reduce.drawing import assert_reproducible_rows, every_way, thorough, wide
from tests.support.checks import assert_same_bits_on_any_threads, legal_algorithms, run_python
from tests.support.memory import sparse_file


def test_sums_are_blocked_on_every_axis():
    x = np.ones((2, 4097), "f4")
    x[:, 0] = 2**24
    for total in every_way(ck.sum, x):
        assert np.all(abs(total - 16781312) <= 64)
    for totals in every_way(ck.cumsum, x):
        assert np.all(totals[:, -1] == 16781312)


def test_float64_sums_are_blocked_too():
    x = np.full((2, 1 << 20), 0.1)
    exact = np.longdouble(0.1) * (1 << 20)  # a running sum is off by 70,000 eps
    for total, totals in zip(every_way(ck.sum, x), every_way(ck.cumsum, x), strict=True):
        assert np.all(abs(total - exact) < 20 * np.finfo(float).eps * exact)
        assert np.all(abs(totals[:, -1] - exact) < 300 * np.finfo(float).eps * exact)


def test_the_mean_of_many_ones_is_one():
    ones = np.ones(2**25, "f4")
    for algo in legal_algorithms(ck.mean, ones):
        assert ck.mean(ones, algo=algo) == 1


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e6), ("f8", 1e14)])
def test_variances_are_centred(dtype, offset):
    x = (random_values((3, 9000), dtype) + offset).astype(dtype)
    exact = np.var(wide(x) - wide(x[:, :1]), axis=1)
    for result in every_way(ck.var, x):
        assert np.all(abs(result - exact) < 40 * np.finfo(dtype).eps * exact)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("length", [1, 3, 49, 1000, 70001])
def test_a_constant_row_has_no_variance(dtype, length):
    values = np.array([0.1, -1e-30, 30000.7, np.finfo(dtype).max], dtype)
    for result in every_way(ck.var, np.repeat(values[:, None], length, 1)):
        assert not result.any()


@pytest.mark.parametrize(("dtype", "size"), [("f4", 3e37), ("f4", 1e20), ("f8", 1e300)])
@pytest.mark.parametrize("length", [2, 40000])
def test_squares_do_not_overflow_and_other_rows_keep_their_bits(dtype, size, length):
    plain = random_values((3, length), dtype)
    x = plain * np.array([[1], [size], [1]], dtype)
    exact = np.std(plain[1].astype(float)) * size
    for result, before in zip(every_way(ck.std, x), every_way(ck.std, plain), strict=True):
        assert result[1] == pytest.approx(exact, rel=1e-5)
        assert result[::2].tobytes() == before[::2].tobytes()
    assert np.isinf(ck.var(x, axis=1)[1])


def test_only_a_whole_product_can_leave_the_range():
    x = np.tile(np.float32([[2.0**100, 2.0**-100], [2, 2], [0.5, -0.5], [0, np.inf]]), 3000)
    for result in every_way(ck.prod, x):
        np.testing.assert_array_equal(result, [1, np.inf, 0, np.nan])


def test_subnormals_are_kept():
    tiny = np.finfo("f4").smallest_subnormal
    x = np.full((2, 100), tiny)
    for op, expected in [(ck.sum, 100 * tiny), (ck.mean, tiny), (ck.max, tiny)]:
        for result in every_way(op, x):
            assert np.all(result == expected)
    assert tiny * np.float32(2) > 0


@pytest.mark.parametrize("op", [ck.argmax, ck.argmin])
@pytest.mark.parametrize("length", [70, 70001])
def test_the_first_nan_or_the_first_of_equals_is_found(op, length):
    best = np.inf if op is ck.argmax else -np.inf
    x = np.full((4, length), -best, "f4")
    x[1, [37, 38, 65, -1]] = 5
    x[2, [3, 50, 66, -1]] = best, np.nan, np.nan, np.nan
    x[3, -1] = np.nan
    for result in every_way(op, x):
        assert result.tolist() == [0, 37, 50, length - 1]
    for result in every_way(ck.max if op is ck.argmax else ck.min, x):
        np.testing.assert_array_equal(result, [-best, 5, np.nan, np.nan])


def test_empty_axes():
    x = np.empty((2, 0), "f4")
    for op, expected in [(ck.sum, 0), (ck.prod, 1), (ck.mean, np.nan), (ck.var, np.nan)]:
        for result in every_way(op, x):
            np.testing.assert_array_equal(result, [expected] * 2)
    for op in (ck.max, ck.min, ck.argmax, ck.argmin):
        with pytest.raises(ValueError, match=r"shape \(2, 0\)"):
            op(x, axis=1)
        assert op(x, axis=0).shape == (0,)


@pytest.mark.parametrize("op", [ck.sum, ck.std, ck.argmin, ck.cumsum])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 200_000), 1), ((200, 3000), 1), ((3000, 200), 0), ((150, 3000), 0)]
    + [((100_003, 3), axis) for axis in (0, 1)],
)
def test_bits_do_not_depend_on_threads(op, shape, axis):
    assert_same_bits_on_any_threads(op, random_values(shape, "f4"), axis=axis)


@pytest.mark.parametrize("op", [ck.sum, ck.var, ck.cumsum])
def test_bits_do_not_depend_on_addresses(op):
    values, room = random_values((5, 1000), "f4"), np.empty(5016, "f4")
    results = set()
    for offset in (0, 1, 4, 13):
        x = room[offset : offset + 5000].reshape(5, 1000)
        x[...] = values
        results.add(op(x, axis=0).tobytes() + op(x, axis=1).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("op", [ck.sum, ck.var, *thorough(ck.prod, ck.max)])
@pytest.mark.parametrize("shape", [(40, 1, 3), (20, 7, 33), (4, 300, 131)])
def test_reproducible_rows_depend_on_neither_batch_nor_strides(op, shape):
    assert_reproducible_rows(op, random_values(shape, "f4"))


def test_a_reproducible_flat_scan_does_not_depend_on_strides():
    x = random_values((70, 33), "f8")
    with ck.config(mode="reproducible"):
        assert ck.cumsum(x).tobytes() == ck.cumsum(np.asfortranarray(x)).tobytes()


@pytest.mark.thorough
@pytest.mark.skipif(ck.machine().isa != "avx512", reason="it needs two vector widths with FMA")
def test_reproducible_bits_do_not_depend_on_the_vector_width():
    code = """
        import hashlib, numpy as np, cpukernels as ck
        x = np.random.default_rng(0).standard_normal((3, 40003))
        names = "sum prod var cumsum logsumexp softmax log_softmax layer_norm rms_norm".split()
        with ck.config(mode="reproducible"):
            for each in (x, x.astype("f4")):
                for name in names:
                    print(name, hashlib.md5(getattr(ck, name)(each, axis=1)).hexdigest())
    """
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi2"}
    assert run_python(code) == run_python(code, **avx2)


def test_offsets_past_two_to_the_31(tmp_path):
    x = sparse_file(tmp_path / "large", (3, 2**30 + 8), np.uint8)[:, -70:]
    x[2, -1] = 7
    for axis in (None, 0, 1):
        for algo in legal_algorithms(ck.max, x, axis):
            np.testing.assert_array_equal(ck.max(x, axis, algo=algo), np.max(x, axis))


@pytest.mark.thorough
def test_an_index_past_two_to_the_31(tmp_path):
    x = sparse_file(tmp_path / "large", 2**31 + 100, np.uint8)
    x[-3] = 1
    assert ck.argmax(x) == 2**31 + 97


@pytest.mark.parametrize("op", [ck.sum, ck.std, ck.argmin])
@pytest.mark.parametrize("shape", [(1000, 1000), (300_000, 3)])
def test_no_temporary_has_the_size_of_the_input(op, shape):
    x = random_values(shape, "f4")
    for view, axis in [(x, 0), (x, 1), (x.T, None), (x[::-1, ::-1], 0)]:
        result = op(view, axis)
        tracemalloc.start()
        op(view, axis)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        with ck.config(threads=2):
            assert peak - result.nbytes + ck.explain(op, view, axis).workspace < x.nbytes // 8
