import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing import reference
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import random_values, sizes
from tests.ops.conv.checks import check_convolution
from tests.ops.conv.strategies import convolutions, ordered
from tests.support.checks import assert_same_bits_on_any_threads, legal_algorithms
from tests.support.memory import sparse_file

ORDERS = pytest.mark.parametrize("last", [False, True], ids=["channels first", "channels last"])


def layer(x_shape, weight_shape, last=False, dtype="f4"):
    x, weight = random_values(ordered(x_shape, last), dtype), random_values(weight_shape, dtype, 1)
    return x, weight, random_values(weight_shape[:1], dtype, 2)


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype"),
    [
        ("float32", "float32"),
        *(
            pytest.param(*pair, marks=pytest.mark.thorough)
            for pair in [
                ("float64", "float64"),
                ("float16", "float16"),
                ("bfloat16", "bfloat16"),
                ("float32", "bfloat16"),
            ]
        ),
    ],
)
@given(data=st.data())
def test_every_algorithm_agrees_with_the_definition(x_dtype, weight_dtype, data):
    arguments, keywords = data.draw(convolutions(x_dtype, weight_dtype))
    check_convolution(*arguments, dtype=x_dtype, **keywords)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("groups", [64, 600])
def test_each_block_of_a_depthwise_layers_groups_has_its_own_weights(groups, threads):
    """Two dilated taps suit no unrolled kernel, so the channels are the lanes of a patch."""
    x, weight, bias = layer((2, groups, 67), (groups, 1, 2), last=True)
    with ck.config(threads=threads):
        check_convolution(
            ck.conv1d, x, weight, bias, dtype="f4", dilation=(3,), groups=groups, channels_last=True
        )


def test_16_bit_floats_are_summed_in_float32_and_rounded_once():
    x, weight, bias = layer((1, 150, 6, 7), (70, 150, 3, 3), dtype="f2")
    check_convolution(ck.conv2d, x, weight, bias, padding=1, dtype="f2")


def test_an_integer_image_takes_the_type_of_the_weight():
    x, weight = random_values((1, 9, 9, 3), "u1"), random_values((70, 3, 2, 2), "f4")
    check_convolution(ck.conv2d, x, weight, channels_last=True)


@ORDERS
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((1, 300, 9, 8), (70, 300, 3, 3), {"padding": 1}),  # several blocks of k
        ((1, 8, 5, 5), (600, 8, 3, 3), {"padding": 1}),  # and of filters
        ((2, 4, 150, 130), (5, 4, 3, 3), {"padding": 1}),  # boxes of whole rows
        ((1, 1, 20, 5000), (1, 1, 5, 5), {"padding": 2}),  # pieces of rows
        ((1, 80, 9, 700), (80, 1, 3, 3), {"padding": 1, "groups": 80}),
        ((2, 160, 9, 8), (120, 16, 3, 3), {"padding": 1, "groups": 10}),
        ((3, 600, 7, 7), (600, 1, 5, 5), {"padding": 2, "groups": 600}),
        ((1, 3, 64, 70), (64, 3, 7, 7), {"padding": 3, "stride": 2}),
        ((1, 1, 1, 9000), (1, 1, 1, 3000), {}),  # a kernel longer than any block
        ((1, 2, 1, 9000), (3, 2, 1, 3), {"dilation": 4000}),
    ],
)
def test_shapes_that_need_several_blocks(x_shape, weight_shape, options, last):
    x, weight, bias = layer(x_shape, weight_shape, last)
    residual = np.ones_like(ck.conv2d(x, weight, channels_last=last, **options))
    finish = {"activation": "relu", "residual": guarded(residual), "channels_last": last}
    check_convolution(ck.conv2d, guarded(x), weight, bias, **finish, **options)


@ORDERS
@pytest.mark.parametrize(
    ("taps", "stride", "dtype"),
    [
        (3, 1, "f4"),
        (5, 2, "f4"),
        *(
            pytest.param(*each, marks=pytest.mark.thorough)
            for each in [(3, 2, "f4"), (5, 1, "f4"), (7, 1, "f4"), (7, 2, "f4"), (3, 2, "f8")]
        ),
    ],
)
@settings(max_examples=12)
@given(data=st.data())
def test_the_depthwise_kernels_that_copy_nothing(taps, stride, dtype, last, data):
    groups = data.draw(st.integers(8, 40) if last else st.integers(1, 3))
    multiplier = 1 if last else data.draw(st.integers(1, 2))
    padding = [data.draw(st.tuples(st.integers(0, 9), st.integers(0, 9))) for _ in range(2)]
    space = [max(taps - sum(pads), 2) + data.draw(sizes(0, 40)) for pads in padding]
    x, weight, bias = layer((2, groups, *space), (groups * multiplier, 1, taps, taps), last, dtype)
    x.flat[data.draw(st.integers(0, x.size - 1))] = np.inf
    x = guarded(x, at_start=data.draw(st.booleans()))
    options = {"stride": stride, "padding": padding, "groups": groups, "channels_last": last}
    residual = guarded(random_values(ck.conv2d(x, weight, **options).shape, dtype))
    finish = data.draw(st.sampled_from([{}, {"residual": residual, "activation": "relu"}]))
    check_convolution(
        ck.conv2d, x, weight, bias, dtype=dtype, arrange_out=guarded, **options, **finish
    )


@ORDERS
@pytest.mark.parametrize("groups", [1, 20])
def test_any_activation_is_applied_once_to_the_whole_sum(groups, last):
    @ck.fuse
    def shifted(y):
        return y * 0.5 + 1

    channels = 300 if groups == 1 else groups
    x, weight, bias = layer((1, channels, 9, 11), (20, channels // groups, 3, 3), last)
    options = {"padding": 1, "groups": groups, "channels_last": last, "residual": np.float32(1)}
    for algo in legal_algorithms(ck.conv2d, x, weight, bias, **options):
        for finish in (options, options | {"residual": None}):
            plain = ck.conv2d(x, weight, bias, algo=algo, **finish)
            for activation, function in [("tanh", np.tanh), (shifted, lambda y: y / 2 + 1)]:
                result = ck.conv2d(x, weight, bias, algo=algo, activation=activation, **finish)
                assert_within(result, function(plain), 1e-6 * (1 + abs(plain)), algo)


@pytest.mark.parametrize(
    ("n", "taps", "options", "pads"),
    [
        (7, 4, {}, (1, 2)),
        (7, 2, {"dilation": 3}, (1, 2)),
        (8, 3, {"stride": 2}, (0, 1)),
        (7, 3, {"stride": 2}, (1, 1)),
        (8, 1, {"stride": 3}, (0, 0)),
    ],
)
def test_same_padding_puts_the_odd_cell_at_the_end(n, taps, options, pads):
    x, weight, _ = layer((1, 2, n), (1, 2, taps))
    same = ck.conv1d(x, weight, padding="same", **options)
    assert same.shape[-1] == -(-n // options.get("stride", 1))
    assert_within(same, ck.conv1d(x, weight, padding=[pads], **options))


@ORDERS
def test_the_batch_axis_may_be_left_out(last):
    x, weight, bias = layer((1, 4, 6, 5), (6, 2, 3, 3), last)
    options = {"groups": 2, "channels_last": last, "residual": np.float32(2)}
    for algo in legal_algorithms(ck.conv2d, x[0], weight, bias, **options):
        whole = ck.conv2d(x, weight, bias, algo=algo, **options)
        assert_within(ck.conv2d(x[0], weight, bias, algo=algo, **options), whole[0], 0, algo)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [
        ((0, 2, 5, 5), (3, 2, 3, 3)),
        ((1, 2, 5, 5), (0, 2, 3, 3)),
        ((1, 0, 5, 5), (3, 0, 3, 3)),
        ((1, 2, 0, 5), (3, 2, 3, 3)),
    ],
)
def test_empty_axes(x_shape, weight_shape):
    check_convolution(ck.conv2d, *layer(x_shape, weight_shape), padding=2)


@ORDERS
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_nan_infinity_and_overflow_stay_within_their_reach(value, last):
    x, weight, _ = layer((1, 16, 12, 12), (64, 16, 3, 3), last)
    x[(0, 5, 6, 3) if last else (0, 3, 5, 6)] = value
    check_convolution(ck.conv2d, x, weight / 8, padding=1, channels_last=last)


def test_padding_never_meets_an_infinite_weight_but_a_zero_does():
    x, weight = np.ones((1, 1, 4, 4), "f4"), np.ones((1, 1, 3, 3), "f4")
    weight[0, 0, 0, 0], x[0, 0, 1, 1] = np.inf, 0
    result = ck.conv2d(x, weight, padding=1)[0, 0]
    assert (result[0, 0], result[1, 1]) == (3, np.inf)
    assert np.isnan(result[2, 2])
    check_convolution(ck.conv2d, x, weight, padding=1)


@ORDERS
@pytest.mark.parametrize("with_nan", [False, True])
def test_out_may_be_the_residual_or_the_input(last, with_nan):
    x, weight, bias = layer((1, 150, 9, 9), (150, 150, 3, 3), last)
    x.flat[0] = np.nan if with_nan else 1
    residual, options = random_values(x.shape, "f4", 3), {"padding": 1, "channels_last": last}
    for algo in legal_algorithms(ck.conv2d, x, weight, **options):
        expected = ck.conv2d(x, weight, bias, residual=residual, algo=algo, **options)
        out, own = residual.copy(), x.copy()
        ck.conv2d(x, weight, bias, residual=out, out=out, algo=algo, **options)
        ck.conv2d(own, weight, bias, residual=residual, out=own, algo=algo, **options)
        assert_within(out, expected, 0, algo)
        assert_within(own, expected, 0, algo)


@ORDERS
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "groups"),
    [
        ((1, 40, 13, 14), (130, 40, 3, 3), 1),
        ((2, 200, 20, 20), (200, 1, 3, 3), 200),
        ((1, 64, 20, 20), (64, 4, 3, 3), 16),
        ((1, 300, 7, 7), (200, 300, 1, 1), 1),
    ],
)
def test_bits_do_not_depend_on_threads(x_shape, weight_shape, groups, last):
    x, weight, bias = layer(x_shape, weight_shape, last)
    options = {"padding": weight_shape[-1] // 2, "channels_last": last}
    assert_same_bits_on_any_threads(
        ck.conv2d, x, ck.pack_conv(weight, groups=groups), bias, **options
    )


@pytest.mark.parametrize(
    ("weight_shape", "groups"), [((70, 300, 3, 3), 1), ((70, 300, 1, 1), 1), ((300, 1, 3, 3), 300)]
)
def test_reproducible_bits_depend_on_neither_batch_order_layout_nor_algorithm(
    weight_shape, groups, tmp_path
):
    x, weight, bias = layer((3, 300, 6, 7), weight_shape)
    layout = tmp_path / "layout.toml"
    layout.write_text("version = 1\n[conv]\nmc = 10\nkc = 7\nnc = 64\n")
    options = {"groups": groups, "padding": "same"}
    with ck.config(mode="reproducible"):
        expected = ck.conv2d(x, weight, bias, **options)[:1]
        for last, file in [(False, None), (True, None), (True, layout)]:
            item = x[:1].transpose(0, 2, 3, 1).copy() if last else x[:1]
            call = item, ck.pack_conv(weight, groups=groups), bias
            with ck.config(layout=file):
                legal = legal_algorithms(ck.conv2d, *call, channels_last=last, **options)
                assert "winograd" not in legal
                for algo in legal:
                    result = ck.conv2d(*call, channels_last=last, algo=algo, **options)
                    result = result.transpose(0, 3, 1, 2) if last else result
                    assert result.tobytes() == expected.tobytes(), algo


def test_subnormals_are_kept():
    x, weight = np.full((1, 1, 5, 5), 2.0**-140, "f4"), np.ones((1, 1, 3, 3), "f4")
    for algo in legal_algorithms(ck.conv2d, x, weight):
        assert_within(ck.conv2d(x, weight, algo=algo), np.full((1, 1, 3, 3), 9 * 2.0**-140))


def test_offsets_past_2_to_the_31(tmp_path):
    x = sparse_file(tmp_path / "x", (2, 2, 2**29, 4), "f4")[:, :, :: 2**27]
    x[...] = random_values(x.shape, "f4")
    check_convolution(ck.conv2d, np.asarray(x), random_values((3, 2, 3, 3), "f4"), padding=1)


def test_a_huge_stride_dilation_or_padding_takes_no_more_than_the_result_needs():
    x, weight, _ = layer((1, 2, 5), (3, 2, 3))
    huge = 2**31 - 1
    for options in ({"stride": huge}, {"dilation": huge}, {"stride": huge, "dilation": huge // 2}):
        assert ck.explain(ck.conv1d, x, weight, padding=huge, **options).workspace < 1 << 20
        check_convolution(ck.conv1d, x, weight, padding=huge, **options)


def test_the_reference_agrees_with_scipy():
    from scipy.signal import correlate

    x, weight, _ = layer((1, 3, 9, 8), (1, 3, 2, 3), dtype="f8")
    ours = reference(ck.conv2d, x, weight, stride=(2, 3), padding=[(1, 0), (2, 1)])
    theirs = correlate(np.pad(x[0], [(0, 0), (1, 0), (2, 1)]), weight[0], "valid")
    assert_within(ours[0], theirs[:, ::2, ::3], 1e-12)
