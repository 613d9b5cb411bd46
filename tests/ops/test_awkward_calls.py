"""The short cuts for calls that were once far slower than NumPy's give NumPy's results."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import cpukernels as ck
from cpukernels.testing import assert_close
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import random_values
from tests.support.checks import check, legal_algorithms


def peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["any", "all", "argmax", "argmin"])
@pytest.mark.parametrize("place", [0, 70_000, 299_999])
def test_a_search_of_bools_stops_only_when_every_row_is_decided(name, place):
    mask = np.full((3, 300_000), name in ("all", "argmin"))
    mask[0, place:] ^= True
    mask[1, 5] ^= True
    for x, axis in (mask, 1), (mask[0], None), (mask.T.copy(), 0), (mask[:2, ::-2], 1):
        np.testing.assert_array_equal(getattr(ck, name)(x, axis), getattr(np, name)(x, axis))


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_reversed_repeated_and_alternate_rows_are_copied_within_their_ends(dtype):
    for n in (16, 17, 100):
        x = guarded(random_values((3, n), dtype))
        for view in x[:, ::-1], x[:, 1 - n % 2 :: 2], np.broadcast_to(x[:, -1:], x.shape):
            check(ck.transpose, view, (0, 1))


@pytest.mark.parametrize("op", [ck.sort, ck.argsort])
def test_rows_of_one_element(op):
    check(op, np.float32([[np.nan, -0.0, 3]]), 0)


def test_few_rows_of_a_table_of_the_other_byte_order_are_swapped_alone():
    table, rows = random_values((100_000, 8), "f4").astype(">f4"), np.array([5, -1, 5])
    calls = {
        "take": (table, rows, 0),
        "take_along_axis": (table, rows[:, None], 0),
        "compress": (np.arange(100_000) == 7, table, 0),
    }
    for name, arguments in calls.items():
        op = getattr(ck, name)
        np.testing.assert_array_equal(op(*arguments), getattr(np, name)(*arguments))
        assert peak_bytes(lambda op=op, arguments=arguments: op(*arguments)) < table.nbytes / 2


@pytest.mark.parametrize("dtype", ["f2", ">f4"])
def test_a_scatter_of_few_rows_converts_only_those(dtype):
    table, rows = np.full((100_000, 8), 2048, dtype), np.array([5, -1, 99_999, 5, 5, 5])
    ck.scatter(table, rows, 1, reduce="sum")
    ck.scatter_along_axis(table, rows[:1, None] + 1, 4, reduce="sum", axis=0)
    assert (table[[5, 6, -1]].T == [2052, 2052, 2050]).all()
    assert np.count_nonzero(table != 2048) == 24
    assert peak_bytes(lambda: ck.scatter(table, rows, 1, reduce="sum")) < table.nbytes / 10
    with pytest.raises(IndexError, match="scatter: index 100000 is out of bounds"):
        ck.scatter(table, [100_000], 1, reduce="sum")


@pytest.mark.parametrize("value", [0.1, -1e300, 1e-310, np.inf])
def test_a_wide_box_of_float64_keeps_a_constant(value):
    assert (ck.box_blur(np.full((40, 700), value), (7, 301), algo="box") == value).all()


@pytest.mark.parametrize("format", ["csc", "coo"])
@pytest.mark.parametrize("shape", [(30,), (30, 3), (30, 37)])
def test_csc_and_coo_are_multiplied_as_they_are(format, shape):
    a = scipy.sparse.random_array((20, 30), density=0.2, format=format, rng=0)
    for b in random_values(shape, "f8"), random_values(shape, "f8")[..., ::-1]:
        assert ck.explain(ck.matmul, a, b).algo == "entries"
        assert_close(ck.matmul(a, b), ck.matmul, a.toarray(), b)
    (a.indices if format == "csc" else a.coords[0])[-1] = 20
    out = np.ones((20, *shape[1:]))
    with pytest.raises(ValueError, match="holds 20, expected 0 to 19"):
        ck.matmul(a, b, out)
    assert (out == 1).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_repeated_call_rounds_a_scalar_to_16_bits_as_the_first_does(dtype):
    x = np.ones(3, dtype)
    for scalar in (2, 0.5, 0.1, 1 + 2**-11 + 2**-30, 2049, -3) * 2:
        np.testing.assert_array_equal(ck.multiply(x, scalar), x * scalar, strict=True)


def test_many_strided_pieces():
    pieces = [random_values((4, 6), "f4", seed)[:, ::2] for seed in range(100)]
    for name in ("stack", "concatenate") * 2:
        np.testing.assert_array_equal(getattr(ck, name)(pieces), getattr(np, name)(pieces))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spares_the_padding_and_the_other_filters(value):
    x, weight = abs(random_values((1, 3, 6, 9), "f4")) + 1, random_values((4, 3, 3, 3), "f4")
    weight[2, 1, 0, 0] = value
    check(ck.conv2d, x, weight, padding=1)


def test_the_mean_of_whole_images():
    x = random_values((3, 5, 7, 7), "f4")
    for op, size in (ck.adaptive_avg_pool2d, 1), (ck.avg_pool2d, 7):
        assert "whole" in legal_algorithms(op, x[:, 1:], size)
        check(op, x[:, 1:], size)


@pytest.mark.parametrize(("k", "n", "dtype"), [(2, 1, "f4"), (3, 3, "f4"), (1, 4, "f8")])
def test_many_points_times_a_tiny_matrix(k, n, dtype):
    a, b = guarded(random_values((2, 1037, k), dtype)), random_values((2, n, k), dtype).mT
    for threads in (1, 3):
        with ck.config(threads=threads):
            y = ck.matmul(a, b, guarded(np.empty((2, 1037, n), dtype)), algo="points")
        assert_close(y, ck.matmul, a, b)


@pytest.mark.parametrize("op", [ck.max, ck.argmin, ck.prod])
def test_reductions_of_one_element(op):
    check(op, np.float32([[[np.nan, -0.0, 3]], [[1, 2, np.inf]]])[..., ::-1], 1)


@pytest.mark.parametrize("op", [ck.sum, ck.max, ck.argmin, ck.var, ck.softmax])
@pytest.mark.parametrize("mode", ["fast", "reproducible"])
def test_short_runs_of_one_long_row_are_joined(op, mode):
    x = guarded(random_values((3, 901, 17), "f4"))
    with ck.config(mode=mode):
        for view in x[:, :, 3:], x[:, 1:, ::-1], x[::2, 2:, ::3]:
            check(op, view, None)


@pytest.mark.parametrize("channels", [2, 3, 12])
def test_a_few_channels_that_lie_the_other_way_round_are_shuffled(channels):
    planar, pixels = (guarded(random_values(x, "f4")) for x in ((channels, 1301), (1301, channels)))
    for a, b in (planar, pixels.T), (pixels, planar.T):
        for out in np.empty_like(a), np.empty_like(b):
            np.testing.assert_array_equal(ck.subtract(a, b, out, algo="buffered"), a - b)


@pytest.mark.parametrize("columns", [9, 17, 100])
def test_short_rows_with_a_bias_become_one_long_row(columns):
    x, bias = random_values((333, columns), "f4"), random_values((columns,), "f4")
    np.testing.assert_array_equal(ck.add(x, bias, algo="buffered"), x + bias)


@pytest.mark.parametrize("name", ["concatenate", "stack"])
def test_many_short_runs_are_joined_in_bands(name):
    for width in (1, 2, 3, 7, 16, 31, 33):
        pieces = [guarded(random_values((75, width), "u1") + i) for i in range(70)]
        for axis in (0, 1, -1, -2) * 2:  # a second call takes the way without a plan
            expected = getattr(np, name)(pieces, axis)
            np.testing.assert_array_equal(getattr(ck, name)(pieces, axis), expected, strict=True)


def test_stack_refuses_what_concatenate_would_join():
    ck.stack([np.ones(3), np.ones(3)])
    with pytest.raises(ValueError, match="expected the same"):
        ck.stack([np.ones(3), np.ones(4)])
    np.testing.assert_array_equal(ck.stack([np.array(1.0), np.array(2.0)]), [1, 2])


def test_quantiles_of_one_element_are_that_element():
    x = np.float32([[np.nan, np.inf, 3]])
    np.testing.assert_array_equal(ck.quantile(x, [0.1, 1], axis=0), [x[0], x[0]])
    np.testing.assert_array_equal(ck.median(np.int8([[5, -7]]), 0), [5.0, -7.0], strict=True)


def test_wide_segments_are_summed_in_strips():
    values, ids = random_values((5, 4500), "f8"), np.array([2, 0, 2, 2, 0])
    expected = [values[1] + values[4], np.zeros(4500), values[0] + values[2] + values[3]]
    np.testing.assert_array_equal(ck.segment_reduce(values, ids, 3, algo="buckets"), expected)


def test_long_and_strided_rows_are_taken_whole():
    x, rows = guarded(random_values((4, 9001), "f4")), np.array([3, -4, 3])
    for view in x, x[:, ::3], x[:, ::-1]:
        check(ck.take, view, rows, 0)
        with pytest.raises(IndexError):
            ck.take(view, rows + 1, 0)


@pytest.mark.parametrize(("side", "taps", "stride"), [(7, 5, 1), (8, 3, 2), (4, 3, 1)])
def test_a_batch_of_tiny_planes_gives_the_bits_of_the_other_channel_order(side, taps, stride):
    x = guarded(random_values((3, 37, side, side + 1), "f4"))[..., 1:]
    weight, bias = random_values((37, 1, taps, taps), "f4"), random_values((74,), "f4")[::2]
    options = {"stride": stride, "padding": taps // 2, "groups": 37, "algo": "depthwise"}
    check(ck.conv2d, x, weight, bias, stride=stride, padding=taps // 2, groups=37)
    with ck.config(mode="reproducible"):
        last = ck.conv2d(np.moveaxis(x, 1, -1).copy(), weight, bias, channels_last=True, **options)
        first = ck.conv2d(x, weight, bias, **options)
    np.testing.assert_array_equal(first, np.moveaxis(last, -1, 1))


def test_long_columns_are_gathered_by_whole_cache_lines():
    plan = ck.explain(ck.sort, np.empty((200_000, 64), "f4"), 0, algo="quicksort")
    assert plan.layout["batch_rows"] >= 16
