import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.exceptions import AxisError

import cpukernels as ck
from cpukernels.testing.memory import ARRANGEMENTS, guarded
from cpukernels.testing.strategies import arrangements, sizes
from tests.ops.move.exact import check_bits, random_bits
from tests.support.checks import assert_same_bits_on_any_threads, fast_algorithms, legal_algorithms
from tests.support.memory import read_only, sparse_file

WORDS = ["u1", "f2", "f4", "f8"]


def check_transpose(x, axes=None, arrange_out=guarded):
    expected = np.transpose(x, axes)
    return check_bits(ck.transpose, x, axes, expected=expected, arrange_out=arrange_out)


@pytest.mark.parametrize("dtype", [*WORDS, "c16", "S3", "V40", "V200"])
@given(data=st.data())
def test_every_algorithm_keeps_every_bit(dtype, data):
    extents = [data.draw(sizes(1, 70)), data.draw(sizes(1, 70))]
    extents += data.draw(st.lists(st.integers(1, 4), max_size=3))
    shape = tuple(data.draw(st.permutations(extents)))
    axes = data.draw(st.none() | st.permutations(range(-len(shape), 0)))
    x = data.draw(arrangements)(random_bits(shape, dtype))
    check_transpose(x, axes, data.draw(arrangements))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize("shape", [(512, 16), (577, 37), (703, 300), (8300, 17), (513, 4100)])
def test_streaming_at_every_alignment(dtype, shape):
    x = guarded(random_bits(shape, dtype))
    assert "streamed" in check_transpose(x)
    check_transpose(x, None, ARRANGEMENTS["unaligned"])
    check_transpose(x[::-1], None, ARRANGEMENTS["after a guard page"])


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_channels_are_split_and_merged(dtype, channels):
    for pixels in (64, 67, 16389):
        assert "shuffled" in check_transpose(
            guarded(random_bits((2, pixels, channels), dtype)), (0, 2, 1)
        )
        assert "shuffled" in check_transpose(guarded(random_bits((channels, pixels), dtype)))


def test_runs_of_every_length():
    for length in (*range(1, 200), 70_000):
        check_transpose(guarded(random_bits((3, 2, length), "u1")), (1, 0, 2))


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 70), (1,) * 64, (2,) * 12 + (1,) * 52])
def test_empty_and_degenerate_shapes(shape):
    check_transpose(random_bits(shape, "f4"), arrange_out=np.copy)


def test_broadcast_read_only_and_sizeless_items():
    x = read_only(random_bits((1, 40, 1), "f4"))
    for axes in ((2, 1, 0), (0, 2, 1), (1, 0, 2)):
        check_transpose(np.broadcast_to(x, (20, 40, 30), subok=False), axes)
    assert ck.transpose(np.empty((2, 3), [])).shape == (3, 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "M8[s]", "U2", "g", [("a", "u1"), ("b", "f4")]])
def test_any_plain_dtype_runs_on_the_kernels(dtype):
    x = np.arange(35).reshape(5, 7).astype(dtype)
    assert "numpy" not in legal_algorithms(ck.transpose, x)
    np.testing.assert_array_equal(ck.transpose(x), x.T, strict=True)


@pytest.mark.parametrize("dtype", [object, np.dtypes.StringDType(), [("a", "u1"), ("b", "O")]])
def test_python_objects_go_to_numpy(dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    assert legal_algorithms(ck.transpose, x) == ["numpy"]
    np.testing.assert_array_equal(ck.transpose(x), x.T, strict=True)


def test_the_result_is_a_copy_and_out_may_be_x():
    x = random_bits((70, 70), "u4")
    assert not np.shares_memory(ck.transpose(x, (0, 1)), x)
    expected = x.T.copy()
    np.testing.assert_array_equal(ck.transpose(x, out=x), expected)


@pytest.mark.parametrize("shape", [(1100, 1300), (300_000, 3), (1_000_000,)])
def test_bits_do_not_depend_on_threads(shape):
    assert_same_bits_on_any_threads(ck.transpose, random_bits(shape, "f4"))


def test_no_temporary_is_as_large_as_the_input():
    x, out = np.zeros((2, 2048, 2048), "f4")
    for algo in fast_algorithms(ck.transpose, x):
        ck.transpose(x, out=out, algo=algo)
        tracemalloc.start()
        ck.transpose(x, out=out, algo=algo)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        plan = ck.explain(ck.transpose, x, algo=algo)
        assert peak + plan.workspace // plan.threads < x.nbytes // 32


def test_offsets_past_2_to_the_31(tmp_path):
    x = sparse_file(tmp_path / "x", (600, 2**23), "u1")[:, :20]
    x[:] = random_bits(x.shape, "u1")
    check_transpose(x)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"axes": (0,)}, ValueError, r"axes has 1 entries, but x has shape \(2, 3\)"),
        ({"axes": (1, -1)}, ValueError, "each axis once"),
        ({"axes": (0, 2)}, AxisError, "axis 2"),
        ({"axes": (0, -(10**30))}, AxisError, "axis -1000"),
        ({"axes": (1.0, 0)}, TypeError, "must be an integer, got 1.0"),
        ({"axes": (True, False)}, TypeError, "must be an integer"),
        ({"axes": "10"}, TypeError, "must be an integer"),
        ({"x": np.ma.ones((2, 3))}, TypeError, "masked"),
        ({"out": np.zeros((2, 3))}, ValueError, "out has shape"),
        ({"algo": "tiled"}, ValueError, "shorter than 4; legal: .*blocked, scalar, naive"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(changes, error, message):
    good = {"x": np.ones((2, 3)), "axes": (1, 0)}
    ck.transpose(**good, out=np.zeros((3, 2)))
    arguments = good | {"out": np.zeros((3, 2))} | changes
    with pytest.raises(error, match=f"transpose: .*{message}"):
        ck.transpose(**arguments)
    assert not arguments["out"].any()
