import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.strategies import random_values
from tests.ops.quantize.weights import AFFINE


def heavy_tailed(shape):
    return np.random.default_rng(0).laplace(0.3, 1, shape).astype("f4")


@pytest.mark.parametrize("format", AFFINE)
@pytest.mark.parametrize("axis", [None, 1, -1])
def test_minmax_gives_what_quantize_would_for_all_batches_at_once(format, axis):
    x = heavy_tailed((50, 7, 5))
    scale, zero_point = ck.calibrate(iter([x[:20], x[20:20], x[20:]]), format, axis=axis)
    q = ck.quantize(x, format, axis=axis)
    assert (scale.dtype, zero_point.dtype) == (q.scale.dtype, q.zero_point.dtype)
    np.testing.assert_array_equal(scale, q.scale)
    np.testing.assert_array_equal(zero_point, q.zero_point)


@pytest.mark.parametrize("percentile", [50, 99.9, 100])
def test_percentile_is_right_in_each_channel_though_the_range_grows(percentile):
    x = heavy_tailed((40_000, 3)) * np.float32([1e-20, 1, 1e20])
    x[:10_000] *= 1e-3
    x[-1] *= 1e6
    batches = np.array_split(x, 4)
    scale, _ = ck.calibrate(batches, "int8", method="percentile", axis=1, percentile=percentile)
    np.testing.assert_allclose(127 * scale, np.percentile(np.abs(x), percentile, axis=0), 0.02)


@pytest.mark.parametrize("format", AFFINE)
@pytest.mark.parametrize("outlier", [0, 300])
def test_mse_is_as_good_as_a_search(format, outlier):
    x = heavy_tailed(100_000)
    x[0] = outlier

    def error(scale, zero_point):
        q = ck.quantize(x, format, scale=scale, zero_point=zero_point)
        return np.mean((ck.dequantize(q) - x.astype("f8")) ** 2)

    limits = np.abs(x).max() * np.geomspace(0.01, 1, 30)
    searched = min(error(*ck.calibrate([x.clip(-t, t)], format)) for t in limits)
    assert error(*ck.calibrate([x], format, method="mse")) < 1.1 * searched


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_zeros_and_other_dtypes_give_usable_scales(method):
    assert ck.calibrate(np.zeros((4, 4)), "uint8", method=method) == (1, 0)
    x = random_values(1000, "i1")
    scales = {ck.calibrate([x.astype(t)], "int8", method=method) for t in ("i1", "f2", "f4")}
    assert len(scales) == 1
    assert 0.95 < scales.pop()[0] < 1.01


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"batches": []}, ValueError, "no values"),
        ({"batches": None}, TypeError, "iterable"),
        ({"batches": [[1.0], [np.nan]]}, ValueError, "batch 1 must be finite"),
        ({"batches": [["a"]]}, TypeError, "batch 0 has dtype"),
        ({"batches": [[1], [1, 2]], "axis": 0}, ValueError, r"batch 1 has shape \(2,\)"),
        ({"batches": [np.ones(200_000)], "axis": 0, "method": "mse"}, ValueError, "channels"),
        ({"format": "q4_0"}, ValueError, "format must be one of int8"),
        ({"method": "kl"}, ValueError, "method"),
        ({"percentile": 0}, ValueError, "percentile"),
        ({"percentile": True}, TypeError, "percentile must be a real number"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=f"calibrate: .*{message}"):
        ck.calibrate(**{"batches": [[1.0]], "format": "int8"} | changes)
