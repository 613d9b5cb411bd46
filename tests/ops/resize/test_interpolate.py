import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing import assert_close, calls
from cpukernels.testing.floats import eps
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import FLOATS, arrangements, random_values
from tests.support.checks import assert_same_bits_on_any_threads, check
from tests.support.op_db import pytorch_entry

DTYPES = ["float32", *(pytest.param(x, marks=pytest.mark.thorough) for x in FLOATS[1:])]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ndim", [3, 4, 5])
@given(data=st.data())
def test_every_algorithm_agrees_with_the_definition(ndim, dtype, data):
    (x, *size), options = data.draw(calls(ck.interpolate, dtypes=dtype, ndim=ndim, max_side=40))
    x = data.draw(st.sampled_from([x, guarded(np.ascontiguousarray(x))]))
    check(ck.interpolate, x, *size, arrange_out=data.draw(arrangements), **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"size": 5}, [1, 1, 1, 5, 5]),
        ({"size": 5, "mode": "nearest-exact"}, [1, 1, 5, 5, 5]),
        ({"scale_factor": 2, "mode": "linear"}, [1, 2, 4, 5]),
        ({"size": 5, "mode": "linear", "align_corners": True}, [1, 2, 3, 4, 5]),
        ({"size": 1, "mode": "linear", "antialias": True}, [3]),
    ],
)
def test_values_by_hand(options, expected):
    x, expected = np.float32([[[1, 5]]]), np.float32([[expected]])
    check(ck.interpolate, x, expected=expected, dtype="f4", **options)


def test_an_infinity_reaches_only_the_outputs_that_weigh_it():
    x, expected = np.float32([[[1, np.inf, 3]]]), np.float32([[[1, np.inf, np.inf, np.inf, 3]]])
    check(ck.interpolate, x, 5, mode="linear", align_corners=True, expected=expected, dtype="f4")


def test_a_cell_at_the_very_edge_of_a_filter_is_not_read():
    x = np.ones((1, 1, 33), "f4")
    x[..., 27] = np.nan  # the last output's filter ends there
    for algo in ck.algorithms(ck.interpolate):
        assert np.isfinite(ck.interpolate(x, 9, mode="linear", antialias=True, algo=algo)[0, 0, 8])


def test_the_nearest_cell_keeps_its_sign():
    for algo in ck.algorithms(ck.interpolate):
        assert np.signbit(ck.interpolate(np.float32([[[-0.0]]]), 3, algo=algo)).all()


def test_an_empty_batch():
    assert ck.interpolate(np.ones((0, 2, 3, 3), "f4"), 5).shape == (0, 2, 5, 5)


def test_many_taps_are_summed_in_float64():
    x = np.ones((1, 1, 40_000), "f4")
    options = {"mode": "linear", "antialias": True, "dtype": "f4", "bound": eps("f4")}
    check(ck.interpolate, x, 2, expected=x[..., :2], **options)


def test_bits_depend_on_neither_threads_nor_the_order_of_channels():
    x, options = random_values((2, 20, 50, 60), "f4"), {"mode": "bicubic"}
    assert_same_bits_on_any_threads(ck.interpolate, x, (70, 45), **options)
    rows, channels = (ck.interpolate(x, 45, algo=each, **options) for each in ("rows", "channels"))
    assert rows.tobytes() == channels.tobytes()


def test_new_sizes_are_replayed(plans):
    x = random_values((1, 2, 9, 400), "f4")
    for width in range(300, 340):
        y = ck.interpolate(image := x[..., :width].copy(), scale_factor=1.5, mode="bilinear")
    assert len(plans) < 10
    assert_close(y, ck.interpolate, image, scale_factor=1.5, mode="bilinear")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"size": None}, ValueError, "either size or scale_factor"),
        ({"scale_factor": 2}, ValueError, "not both"),
        ({"size": 0}, ValueError, "size must be from 1"),
        ({"size": 2.0}, TypeError, "size must be an integer"),
        ({"size": (2, 2, 2)}, ValueError, "size has 3 values, expected 1 or 2"),
        ({"size": 2**27}, ValueError, r"up to 2\*\*44"),
        ({"size": None, "scale_factor": 0}, ValueError, "above 0"),
        ({"size": None, "scale_factor": 0.1}, ValueError, "an axis has 1 to"),
        ({"size": None, "scale_factor": 1e308}, ValueError, "an axis has 1 to"),
        ({"mode": "area"}, ValueError, "mode must be one of"),
        ({"mode": "linear"}, ValueError, "1 more axes for mode 'linear'"),
        ({"align_corners": True}, ValueError, "takes neither"),
        ({"x": np.ones((1, 1, 4, 4), int)}, TypeError, "dtype int64"),
        ({"x": np.ones((1, 1, 0, 4), "f4")}, ValueError, "only N may be 0"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(changes, error, message):
    out = np.zeros((1, 1, 2, 2), "f4")
    with pytest.raises(error, match=f"interpolate: .*{message}"):
        ck.interpolate(**{"x": np.ones((1, 1, 4, 4), "f4"), "size": 2, "out": out} | changes)
    assert not out.any()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "mode", ["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear"]
)
def test_pytorch_samples(mode):
    import torch

    entry = pytorch_entry(f"nn.functional.interpolate.{mode}")
    samples = list(entry.sample_inputs("cpu", torch.float32))
    assert len(samples) > 4
    for sample, antialias in itertools.product(samples, {False, mode.startswith("bi")}):
        names = "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"
        options = dict(zip(names, sample.args, strict=False)) | sample.kwargs
        x, options["antialias"] = sample.input, antialias
        expected = entry.op(x if "nearest" in mode else x.double(), **options).numpy()
        if options.pop("recompute_scale_factor", False):
            options |= {"size": expected.shape[2:], "scale_factor": None}
        options["align_corners"] = bool(options["align_corners"])
        check(ck.interpolate, x.numpy(), expected=expected, dtype="f4", bound=1e-5, **options)
