import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing import assert_close, calls, reference
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.floats import eps
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import FLOATS, arrangements, arrays, random_values, sizes
from tests.support.checks import assert_same_bits_on_any_threads, check, legal_algorithms
from tests.support.memory import sparse_file
from tests.support.op_db import pytorch_entry

DTYPES = ["float32", *(pytest.param(x, marks=pytest.mark.thorough) for x in FLOATS[1:])]
POOLS = [ck.max_pool2d, ck.avg_pool2d]
OTHER_RANKS = [ck.max_pool1d, ck.avg_pool1d, ck.max_pool3d, ck.avg_pool3d]


def check_pool(op, x, axes, last, arrange_out=None, **options):
    kernel, stride, dilation, padding = zip(*axes, strict=True)
    options |= {"stride": stride, "padding": padding, "channels_last": last}
    options |= {"dilation": dilation} if op is ck.max_pool2d else {}
    options |= {"dtype": x.dtype.newbyteorder("="), "arrange_out": arrange_out}
    check(op, x, kernel, **options)


@st.composite
def axis(draw, dilated, longest):
    kernel, dilation = draw(st.integers(1, 5)), draw(st.integers(1, 3 if dilated else 1))
    reach = (kernel - 1) * dilation + 1
    padding = draw(st.tuples(*[st.integers(0, reach // 2)] * 2))
    size = draw(sizes(max(reach - sum(padding), 1), longest))
    return size, (kernel, draw(st.integers(1, 5)), dilation, padding)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("op", POOLS)
@given(data=st.data())
def test_every_algorithm_agrees_with_the_definition(op, last, dtype, data):
    height, down = data.draw(axis(op is ck.max_pool2d, 14))
    width, across = data.draw(axis(op is ck.max_pool2d, 14 if last else 70))
    items, depth = data.draw(st.sampled_from([1, 2, 3, 0])), data.draw(sizes(1, 130 if last else 3))
    shape = (items, height, width, depth) if last else (items, depth, height, width)
    options = {"ceil_mode": data.draw(st.booleans())}
    if op is ck.avg_pool2d:
        options["count_include_pad"] = data.draw(st.booleans())
    x = data.draw(arrays(shape, dtype, special=True))
    for each in (x, guarded(np.ascontiguousarray(x))):
        check_pool(op, each, (down, across), last, data.draw(arrangements), **options)


@pytest.mark.parametrize("op", POOLS)
@pytest.mark.parametrize("stride", [1, 2, 7, 1500])
def test_rows_longer_than_a_strip(op, stride):
    x = guarded(random_values((1, 2, 3, 2300), "f4"))
    check_pool(op, x, [(2, 2, 1, (0, 0)), (5, stride, 1, (2, 1))], False, ceil_mode=True)


@pytest.mark.parametrize("op", POOLS)
def test_bits_depend_on_neither_threads_nor_strides_nor_algorithm(op):
    x = random_values((2, 40, 50, 60), "f4")
    x[x > 0.5], x[x < -0.5] = 0.0, -0.0
    results = set()
    for form in (x, np.moveaxis(np.moveaxis(x, 1, 3).copy(), 3, 1)):
        assert_same_bits_on_any_threads(op, form, 3, stride=2, padding=1)
        for algo in legal_algorithms(op, form, 3):
            results.add(op(form, 3, stride=2, padding=1, algo=algo).tobytes())
    assert len(results) == 1


def test_same_padding_uses_the_dilated_window_and_puts_the_odd_cell_last():
    x = random_values((1, 2, 7, 10), "f4")
    same = ck.max_pool2d(x, (2, 3), stride=(1, 3), dilation=(3, 2), padding="same")
    assert same.shape == (1, 2, 7, 4)
    options = {"stride": (1, 3), "dilation": (3, 2), "padding": [(1, 2), (2, 2)]}
    assert_within(same, reference(ck.max_pool2d, x, (2, 3), **options))
    assert_within(ck.avg_pool2d(x, 3, padding="valid"), ck.avg_pool2d(x, 3))


@pytest.mark.parametrize("shape", [(1, 4097, 2), (1, 2, 4097)])
def test_a_long_mean_does_not_stall(shape):
    x = np.ones(shape, "f4")
    x[0, 0, 0] = 2**24
    mean = np.full((1, 1, 1), (2**24 + 8193) / 8194)
    check(ck.avg_pool2d, x, shape[1:], expected=mean, dtype="f4", bound=eps("f4") * mean)


def test_float16_is_added_in_float32():
    x = np.full((3, 4, 4), 60000, "f2")
    check(ck.avg_pool2d, x, 4, expected=x[:, :1, :1], dtype="f2")


def test_a_huge_window_costs_only_the_cells_of_the_image():
    x, kernel = random_values((2, 3, 4), "f4"), 2**31 - 1
    expected = np.broadcast_to(x.max((1, 2), keepdims=True), x.shape)
    check(ck.max_pool2d, x, kernel, stride=1, padding=kernel // 2, expected=expected, dtype="f4")


def test_out_may_overlap_x():
    x = random_values((2, 9, 40), "f4")
    expected = ck.max_pool2d(x, 3, stride=1, padding=1)
    assert_within(ck.max_pool2d(x, 3, stride=1, padding=1, out=x), expected)


@pytest.mark.parametrize("last", [False, True])
def test_offsets_past_2_to_the_31(tmp_path, last):
    x = sparse_file(tmp_path / "x", (2, 2**31 + 8), "f4")[:, :8].reshape(2, 2, 2, 2)
    x[1] = 3
    expected = np.repeat([0, 3], 2).reshape((2, 1, 1, 2) if last else (2, 2, 1, 1))
    check(ck.max_pool2d, x, 2, channels_last=last, expected=expected, dtype="f4")


@pytest.mark.parametrize("op", POOLS)
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kernel_size": 5}, ValueError, r"shape \(1, 4, 4\); a window of 5"),
        ({"kernel_size": 0}, ValueError, "kernel_size must be from 1"),
        ({"kernel_size": 10**5000}, ValueError, "kernel_size must be from 1"),
        ({"kernel_size": 2.0}, TypeError, "kernel_size must be an integer"),
        ({"kernel_size": None}, TypeError, "kernel_size"),
        ({"kernel_size": (2, 2, 2)}, ValueError, "kernel_size has 3 values"),
        ({"stride": (1, 0)}, ValueError, "stride"),
        ({"stride": True}, TypeError, "stride"),
        ({"padding": -1}, ValueError, "padding"),
        ({"padding": 2}, ValueError, "padding.*half"),
        ({"padding": "full"}, ValueError, "padding"),
        ({"padding": [(1,), 0]}, ValueError, "before, after"),
        ({"ceil_mode": "yes"}, TypeError, "ceil_mode"),
        ({"x": np.ones((4, 4), "f4")}, ValueError, r"shape \(4, 4\)"),
        ({"x": np.ones((0, 4, 4), "f4")}, ValueError, "only N may be 0"),
        ({"x": np.ones((1, 4, 4), int)}, TypeError, "dtype int64"),
        ({"out": np.zeros((1, 2, 3), "f4")}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(op, changes, error, message):
    good = {"x": np.ones((1, 4, 4), "f4"), "kernel_size": 2}
    op(**good, out=np.zeros((1, 2, 2), "f4"))
    arguments = good | {"out": np.zeros((1, 2, 2), "f4")} | changes
    with pytest.raises(error, match=f"{op.__name__}: .*{message}"):
        op(**arguments)
    assert not arguments["out"].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", [*OTHER_RANKS, ck.adaptive_avg_pool2d])
@given(data=st.data())
def test_other_ranks_and_adaptive_windows(op, dtype, data):
    args, options = data.draw(calls(op, dtypes=dtype, max_side=20))
    check(op, *args, arrange_out=data.draw(arrangements), **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", [ck.max_pool1d, ck.max_pool2d, ck.max_pool3d])
@given(data=st.data())
def test_indices(op, dtype, data):
    (x, size), options = data.draw(calls(op, dtypes=dtype, max_side=20, return_indices=True))
    x = data.draw(st.sampled_from([x, guarded(np.ascontiguousarray(x))]))
    for algo in legal_algorithms(op, x, size, **options):
        assert_close(op(x, size, algo=algo, **options), op, x, size, **options)


def test_the_first_of_equal_cells_or_the_last_nan_is_indexed_and_out_may_be_x():
    x = np.float32([[2, 7, 7, np.nan, np.nan]])
    y, indices = ck.max_pool1d(x, 3, stride=1, padding=1, return_indices=True, out=x)
    assert y is x
    assert indices.tolist() == [[1, 1, 3, 4, 4]]
    assert_within(x, np.float32([[7, 7, np.nan, np.nan, np.nan]]))


def test_threads_change_no_bit_of_volumes_or_indices():
    x = random_values((2, 9, 20, 30, 40), "f4")
    for last in (False, True):
        assert_same_bits_on_any_threads(ck.avg_pool3d, x, 3, channels_last=last)
        assert_same_bits_on_any_threads(
            ck.max_pool3d, x, 2, channels_last=last, return_indices=True
        )


def options_of(sample):
    """A sample's arguments by name, without `divisor_override`, which only PyTorch has."""
    names = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad")
    options = dict(zip(names, sample.args, strict=False)) | sample.kwargs
    return {k: v for k, v in options.items() if k != "divisor_override"}


@pytest.mark.thorough
@pytest.mark.parametrize("op", [*POOLS, *OTHER_RANKS, ck.adaptive_avg_pool2d])
def test_pytorch_samples(op):
    entry, torch = pytorch_entry(f"nn.functional.{op.__name__}"), pytest.importorskip("torch")
    samples = list(entry.sample_inputs("cpu", torch.float32))
    assert samples
    for sample in samples:
        x, options, channels = sample.input.numpy(), options_of(sample), -1 - int(op.__name__[-2])
        args = [options.pop("kernel_size")]
        if options.pop("return_indices", False):
            _, indices = entry.op(sample.input, *args, return_indices=True, **options)
            assert_within(op(x, *args, return_indices=True, **options)[1], indices.numpy())
        expected = entry.op(sample.input.double(), *args, **options).numpy()
        bound = 0 if "max" in op.__name__ else 12 * eps("f4") * np.abs(x).max(initial=0)
        options |= {"dtype": "f4", "bound": bound}
        check(op, x, *args, expected=expected, **options)
        x, expected = np.moveaxis(x, channels, -1).copy(), np.moveaxis(expected, channels, -1)
        check(op, x, *args, expected=expected, channels_last=True, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("op", [*POOLS, ck.max_pool3d, ck.avg_pool3d])
def test_pytorch_errors(op):
    errors = pytorch_entry(f"nn.functional.{op.__name__}").error_inputs("cpu")
    samples = [x.sample_input for x in errors if "divisor_override" not in x.sample_input.kwargs]
    assert samples
    for sample in samples:
        with pytest.raises(ValueError, match=op.__name__):
            op(sample.input.numpy(), **options_of(sample))
