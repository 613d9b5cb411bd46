"""Inputs on which Winograd's transforms alone would spoil outputs."""

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.comparing import assert_within, expected_of
from cpukernels.testing.memory import guarded
from tests.support.checks import value_and_bound

# The shapes of x and of the weight, and the groups. The small image gets the smaller tiles.
LAYERS = {
    "3x3": ((1, 32, 22, 23), (32, 32, 3, 3), 1),
    "small": ((2, 80, 2, 6), (144, 80, 3, 3), 1),
    "2x2": ((1, 16, 21, 19), (32, 16, 2, 2), 1),
    "groups": ((1, 40, 15, 14), (30, 8, 3, 3), 5),
    "3-D": ((1, 16, 3, 9, 10), (16, 16, 2, 3, 3), 1),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
each_order = pytest.mark.parametrize("last", [False, True], ids=["channels first", "channels last"])
each_dtype = pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        *(pytest.param(d, marks=pytest.mark.thorough) for d in ("float64", "float16", "bfloat16")),
    ],
)


def layer(name):
    x_shape, weight_shape, groups = LAYERS[name]
    rng = np.random.default_rng(0)
    return rng.standard_normal(x_shape), rng.standard_normal(weight_shape), groups


def run(x, weight, groups, last=False, **options):
    """With the channels first, whichever order the call has."""
    op = ck.conv2d if x.ndim == 4 else ck.conv3d
    x = guarded(np.moveaxis(x, 1, -1).copy() if last else x)
    y = op(x, weight, padding=1, groups=groups, channels_last=last, algo="winograd", **options)
    return np.moveaxis(y, -1, 1) if last else y


def reference(x, weight, groups, dilation=1):
    op = ck.conv2d if x.ndim == 4 else ck.conv3d
    (expected,) = expected_of(op, x, weight, padding=1, dilation=dilation, groups=groups)
    return expected.value, expected.bound.error


def pixel(x, weight, size):
    x[..., 1, 4] *= size


def element(x, weight, size):
    x[:, 3, ..., 1::7, 4::7] = size


def positive_region(x, weight, size):
    x[...], weight[...] = abs(x), abs(weight)
    x[..., 5:] *= size


def faint_region(x, weight, size):
    x[..., :5] /= size


def mask(x, weight, size):
    x[..., :5] = 0
    x *= size


def sparse(x, weight, size):
    x[x < 2.7] = 0
    x[x > 3.2] *= size


def ignored_channel(x, weight, size):
    positive_region(x, weight, 1)
    element(x, weight, size)
    x[:, 0], weight[:, 0] = size, 0


def channel_that_one_filter_ignores(x, weight, size):
    element(x, weight, size)
    x[:, 0], weight[1, 0] = size, weight[1, 0] / size


def ignored_tap(x, weight, size):
    x[..., 1::4] *= size
    weight[..., 1] /= size


def ignored_tap_of_a_channel(x, weight, size):
    x[:, 0, ..., ::2] *= size
    weight[::3, 0, ..., ::2] = 0


def large_weight(x, weight, size):
    x[x < 0] = 0
    weight[1, 2, ..., 0, 0] = size


def large_tap_beside_padding(x, weight, size):
    weight[1, ..., 0, 0] *= size


def tiny_weights(x, weight, size):
    x *= size
    weight *= 1e-38 / size**0.2


def tiny_inputs(x, weight, size):
    tiny_weights(weight, x, size)


HARD = [
    pixel,
    element,
    positive_region,
    faint_region,
    mask,
    sparse,
    ignored_channel,
    channel_that_one_filter_ignores,
    ignored_tap,
    ignored_tap_of_a_channel,
    large_weight,
    large_tap_beside_padding,
    tiny_weights,
    tiny_inputs,
]


@pytest.mark.thorough
@each_layer
@pytest.mark.parametrize("spoil", HARD)
@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(d, marks=pytest.mark.thorough) for d in ("float64", "bfloat16"))],
)
def test_an_outputs_error_is_bounded_by_its_own_window(name, spoil, dtype):
    for i, size in enumerate([30, 1e3, 1e4, 1e5, 1e7, 1e20, 1e35]):
        x, weight, groups = layer(name)
        spoil(x, weight, size)
        x, weight = x.astype(dtype), weight.astype(dtype)
        form = ck.pack_conv(weight, groups=groups) if i % 3 else weight
        assert_within(run(x, form, groups, bool(i % 2)), *reference(x, weight, groups), str(size))


@each_layer
@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38])
def test_nan_infinity_and_overflow_reach_only_the_outputs_that_read_them(name, value):
    x, weight, groups = layer(name)
    x, weight = x.astype("f4"), (weight / 8).astype("f4")
    element(x, weight, value)
    weight[::2, 3] = 0
    assert_within(run(x, weight, groups), *reference(x, weight, groups))


@each_layer
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_never_meets_padding(name, value):
    x, weight, groups = layer(name)
    large_weight(x, weight, value)
    x, weight = np.float32(x), np.float32(weight)
    assert_within(run(x, weight, groups), *reference(x, weight, groups))


@each_order
def test_dilated_tiles_are_guarded(last):
    x, weight, _ = (np.float32(each) for each in layer("3x3"))
    for spoil in (element, mask):
        spoil(x, weight, 1e9)
        assert_within(run(x, weight, 1, last, dilation=2), *reference(x, weight, 1, 2))


def test_the_phases_of_a_transposed_convolution_are_guarded():
    rng = np.random.default_rng(0)
    x, weight = (
        rng.standard_normal((1, 16, 12, 13), "f4"),
        rng.standard_normal((16, 32, 4, 4), "f4"),
    )
    element(x, weight, 1e20)
    axes = {"stride": [2, 2], "padding": [(1, 1)] * 2, "dilation": [1, 1], "output_padding": [0, 0]}
    for a, b in [(x, weight), (np.round(x.clip(-9, 9)), np.round(weight))]:
        exact, bound = value_and_bound(ck.conv_transpose2d, a, b, **axes)
        assert_within(ck.conv_transpose2d(a, b, algo="winograd", **axes), exact, bound * (a is x))


@each_layer
@each_dtype
@pytest.mark.parametrize(("x_unit", "weight_unit"), [(1, 1), (2.0**-8, 2.0**-5), (2.0**4, 2.0**-9)])
def test_small_integers_sum_exactly(name, dtype, x_unit, weight_unit):
    """Also where only a part of the image, or only one filter, holds integers."""
    x, weight, groups = layer(name)
    x[..., :4] = np.round(x[..., :4] * 40 + 128)
    weight[1] = np.round(weight[1] * 3)
    x, weight = (x * x_unit).astype(dtype), (weight * weight_unit).astype(dtype)
    exact = reference(x, weight, groups)[0][:, 1, ..., :3]
    assert_within(run(x, weight, groups)[:, 1, ..., :3], exact.astype("f8").astype(dtype))


def test_large_and_subnormal_integers_sum_exactly():
    x, weight, _ = layer("3x3")
    x, weight = np.round(x * 2e5), np.round(weight / 5)
    for unit in (1, 2.0**-149):
        a, b = np.float32(x * unit), np.float32(weight)
        assert_within(run(a, b, 1), reference(a, b, 1)[0])


def test_a_uint8_image_sums_exactly():
    x, weight, _ = layer("3x3")
    x, weight = np.uint8(abs(x) * 50), np.float32(np.round(weight * 20))
    assert_within(run(x, weight, 1), reference(np.float32(x), weight, 1)[0])


@each_order
@pytest.mark.parametrize("step", [1, -2])
def test_a_tile_that_is_redone_gets_its_bias_residual_and_activation_once(last, step):
    x, weight, _ = (np.float32(each) for each in layer("3x3"))
    residual, bias = x[:, ::-1].copy(), weight[:, 0, 0, 0]
    large_weight(x, weight, 1e4)
    x[:, 2, 6:] += 1  # so that only the upper tiles are redone
    exact, bound = reference(x, weight, 1)
    out = np.zeros((1, 22, 23 * abs(step), 32) if last else (1, 32, 22 * abs(step), 23), "f4")
    out = out[:, :, ::step]
    out[...] = np.moveaxis(residual, 1, -1) if last else residual
    result = run(x, weight, 1, last, bias=bias, residual=out, out=out, activation="relu")
    assert_within(result, np.maximum(exact + bias[:, None, None] + residual, 0), bound)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "groups"),
    [((1, 64, 18, 18), (200, 64, 3, 3), 1), ((1, 96, 30, 30), (96, 32, 3, 3), 3)],
)
@pytest.mark.parametrize("spoil", [element, large_weight, channel_that_one_filter_ignores])
def test_the_guard_does_not_depend_on_threads(x_shape, weight_shape, groups, spoil):
    rng, results = np.random.default_rng(0), set()
    x, weight = rng.standard_normal(x_shape, "f4"), rng.standard_normal(weight_shape, "f4")
    spoil(x, weight, 1e3)
    for threads in (1, 2, 3, 7):
        with ck.config(threads=threads):
            results.add(run(x, weight, groups).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("name", ["2x2", "groups"])
def test_ordinary_data_is_not_redone(name):
    """A short sum that is redone has the bits that the direct algorithms give."""
    x, weight, groups = layer(name)
    x, weight = np.float32(np.maximum(x, 0)), np.float32(weight)

    def share_redone():
        with ck.config(mode="reproducible"):
            direct = (ck.conv2d if x.ndim == 4 else ck.conv3d)(x, weight, padding=1, groups=groups)
        return (run(x, weight, groups) == direct).mean()

    assert share_redone() < 0.3
    x[..., ::2] *= 1e6
    assert share_redone() > 0.9
