import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing import calls
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.strategies import arrangements, arrays, random_values, sizes
from tests.ops.conv.checks import check_convolution
from tests.support.checks import assert_same_bits_on_any_threads, check


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("float64", "float16"))],
)
@given(data=st.data())
def test_every_algorithm_agrees_with_the_definition(dtype, data):
    def pair(strategy):
        return data.draw(st.tuples(strategy, strategy))

    groups, channels, filters = (data.draw(sizes(1, n)) for n in (3, 9, 20))
    space, kernel, stride, dilation = (pair(st.integers(1, n)) for n in (9, 6, 3, 3))
    padding = pair(st.tuples(st.integers(0, 3), st.integers(0, 3)))
    extra = tuple(
        data.draw(st.integers(0, max(steps) - 1)) for steps in zip(stride, dilation, strict=True)
    )
    axes = zip(space, kernel, stride, dilation, padding, strict=True)
    assume(all((n - 1) * s + (k - 1) * d >= sum(pads) for n, k, s, d, pads in axes))
    last, items = data.draw(st.booleans()), data.draw(st.integers(0, 2))
    shape = (items, *space, groups * channels) if last else (items, groups * channels, *space)
    check_convolution(
        ck.conv_transpose2d,
        data.draw(arrays(shape, dtype, special=True)),
        data.draw(arrays((groups * channels, filters, *kernel), dtype, special=True)),
        data.draw(st.none() | arrays((groups * filters,), dtype)),
        dtype=dtype,
        stride=stride,
        padding=padding,
        output_padding=extra,
        dilation=dilation,
        groups=groups,
        channels_last=last,
        arrange_out=data.draw(arrangements),
    )


@pytest.mark.parametrize("op", [ck.conv_transpose1d, ck.conv_transpose3d])
@given(data=st.data())
def test_one_and_three_axes(op, data):
    args, options = data.draw(calls(op, dtypes="float32", max_side=12))
    check(op, *args, arrange_out=data.draw(arrangements), **options)


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (6, 2), (2, 2), (4, 2)])
@pytest.mark.parametrize("last", [False, True])
def test_phases_that_suit_winograd_pointwise_and_implicit(taps, stride, last):
    x, weight = random_values((1, 9, 9, 9), "f4"), random_values((9, 70, taps, taps), "f4")
    check_convolution(ck.conv_transpose2d, x, weight, stride=stride, padding=1, channels_last=last)


@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (4, 2), (1, 3), (4, 1)])
def test_same_padding_is_the_transpose_of_a_convolutions(taps, stride):
    small, large = (random_values((1, 2, 5 * s, 4 * s), "f4", s) for s in (1, stride))
    weight, options = random_values((2, 2, taps, taps), "f4"), {"stride": stride, "padding": "same"}
    up, down = ck.conv_transpose2d(small, weight, **options), ck.conv2d(large, weight, **options)
    assert up.shape == large.shape
    assert_within(np.vdot(up, large), np.vdot(down, small), 1e-5 * np.vdot(abs(up), abs(large)))


def test_bits_do_not_depend_on_threads():
    x, weight = random_values((1, 40, 14, 14), "f4"), random_values((40, 70, 4, 4), "f4")
    assert_same_bits_on_any_threads(ck.conv_transpose2d, x, weight, stride=2, padding=1)
