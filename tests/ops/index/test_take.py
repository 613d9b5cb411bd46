import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import INTEGERS, arrangements, arrays, random_values
from tests.ops.index.indices import (
    indices_into,
    random_indices,
    shapes,
    shapes_along,
    table_shapes,
    with_thorough,
)
from tests.support.checks import assert_same_bits_on_any_threads, check, legal_algorithms
from tests.support.memory import sparse_file

TYPES = with_thorough(
    [("float32", "int64"), ("bfloat16", "int8")],
    [("float64", "uint64"), ("bool", "int32"), *(("int32", each) for each in INTEGERS)],
)


@pytest.mark.parametrize(("dtype", "index_dtype"), TYPES)
@given(data=st.data())
def test_take_agrees_with_numpy(dtype, index_dtype, data):
    shape, axis = data.draw(table_shapes())
    x = data.draw(arrays(shape, dtype, special=True))
    indices = data.draw(indices_into(data.draw(shapes(most=2)), shape[axis], index_dtype))
    axis = data.draw(st.sampled_from([axis, axis, None])) if x.size else axis
    expected, arrange = np.take(x, indices, axis), data.draw(arrangements)
    check(ck.take, x, indices, axis, expected=expected, dtype=dtype, arrange_out=arrange)


@pytest.mark.parametrize(("dtype", "index_dtype"), TYPES)
@given(data=st.data())
def test_take_along_axis_agrees_with_numpy(dtype, index_dtype, data):
    shape, axis = data.draw(table_shapes())
    x = data.draw(arrays(shape, dtype, special=True))
    indices = data.draw(
        indices_into(data.draw(shapes_along(shape, axis)), shape[axis], index_dtype)
    )
    expected, arrange = np.take_along_axis(x, indices, axis), data.draw(arrangements)
    check(ck.take_along_axis, x, indices, axis, expected=expected, dtype=dtype, arrange_out=arrange)


@pytest.mark.parametrize("columns", [2, 3, 15, 16, 17, 50])
def test_rows_keep_their_bits_and_stay_within_the_table(columns):
    x = guarded(random_values((9, columns), "uint32").view("f4"))
    result = guarded(np.zeros((3, columns), "f4"))
    ck.take(x, [8, 0, -1], axis=0, out=result, algo="rows")
    assert result.tobytes() == x[[8, 0, -1]].tobytes()


@pytest.mark.parametrize(
    ("shape", "count", "axis"),
    [((500, 64), 3001, 0), ((3, 200_001), 2, 0), ((999,), 70_001, 0), ((37, 3, 50), 1003, 2)],
)
def test_threads_share_out_any_axis(shape, count, axis):
    x, indices = random_values(shape, "f4"), random_indices(count, shape[axis])
    assert_same_bits_on_any_threads(ck.take, x, indices, axis)
    with ck.config(threads=3):
        check(ck.take, x, indices, axis, expected=np.take(x, indices, axis), dtype="f4")


@pytest.mark.parametrize("bad", [20, -21, 2**63 - 1, -(2**63), 2**32])
@pytest.mark.parametrize("place", [0, 13, 18])
def test_an_index_out_of_range_raises_before_anything_is_written(bad, place):
    indices = np.arange(19)
    indices[place] = bad
    line, table = np.ones(20, "f4"), np.ones((20, 5), "f4")
    for op, x, shape in [
        (ck.take, line, (19,)),
        (ck.take, table, (19, 5)),
        (ck.take, ck.pack_linear(table), (19, 5)),
        (ck.take_along_axis, line, (19,)),
    ]:
        for algo in legal_algorithms(op, x, indices, 0):
            written = np.zeros(shape, "f4")
            for out in (None, written):
                with pytest.raises(IndexError, match=f"index {bad} .* axis 0 with size 20"):
                    op(x, indices, 0, out=out, algo=algo)
            assert not written.any()


def test_indices_are_checked_even_if_nothing_would_be_read():
    with pytest.raises(IndexError, match="index 5"):
        ck.take(np.zeros((0, 3), "f4"), [5], axis=1)
    with pytest.raises(IndexError, match="size 0"):
        ck.take(np.zeros(0, "f4"), [0])
    assert ck.take(np.zeros((0, 3), "f4"), [], axis=0).shape == (0, 3)


def test_a_huge_unsigned_index_is_not_a_negative_one():
    for x in (np.ones(3, "f4"), np.ones(3, complex)):
        with pytest.raises(IndexError, match=str(2**64 - 1)):
            ck.take(x, np.array([2**64 - 1], np.uint64))


@pytest.mark.parametrize(
    ("dtype", "result"),
    with_thorough([("f4", "f4"), ("f2", "f4")], [("bfloat16", "f4"), ("f8", "f8")]),
)
def test_rows_of_a_packed_weight(dtype, result):
    for shape in [(203, 37), (70, 1), (1, 5)]:
        weight = random_values(shape, dtype)
        packed, wide = ck.pack_linear(weight), weight.astype(result)
        for indices in (random_indices((3, 50), shape[0]), -1, []):
            expected = np.take(wide, indices, 0)
            check(ck.take, packed, indices, 0, expected=expected, dtype=result, arrange_out=guarded)
        check(ck.take, packed, [0], 1, expected=wide[:, :1], dtype=result)
        with pytest.raises(IndexError):  # the last panel has room for this row
            ck.take(packed, [shape[0]], axis=0)


def test_a_packed_weight_is_not_unpacked():
    packed = ck.pack_linear(np.ones((4000, 100), "f4"))
    ck.take(packed, [7], axis=0)
    tracemalloc.start()
    ck.take(packed, [7], axis=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < packed.nbytes // 100


def test_out_may_overlap_the_table_or_the_indices():
    x = np.arange(40, dtype="f4")
    ck.take(x, np.arange(40)[::-1], out=x)
    assert x.tolist() == list(range(39, -1, -1))
    order = np.roll(np.arange(20), 3)
    expected = order[order]
    assert np.array_equal(ck.take_along_axis(order, order, out=order), expected)


def test_offsets_past_two_to_the_31(tmp_path):
    x = sparse_file(tmp_path / "table", (2**16 + 2, 2**15), "uint16")
    x[-1, -1] = 7
    for table, indices, axis in [(x, np.array([-1]), 0), (x.ravel(), np.full(9, x.size - 1), 0)]:
        check(ck.take, table, indices, axis, expected=np.asarray(table[indices]), dtype="uint16")


@pytest.mark.parametrize(
    "x", [np.array([1j, 2, 3]), np.array(["a", "bc", ""]), np.array([{}, 1, 2])]
)
def test_exotic_dtypes_go_to_numpy(x):
    for op in (ck.take, ck.take_along_axis):
        assert ck.explain(op, x, [2, 0]).algo == "numpy"
        assert op(x, [2, 0]).tolist() == x[[2, 0]].tolist()
    assert ck.take(x, 0) == x[0]


def test_odd_arguments_that_numpy_accepts():
    x = np.arange(6, dtype="f4")
    assert ck.take(x, [True, False]).tolist() == [1, 0]
    assert ck.take(x[3], [0, -1], axis=np.int8(-1)).tolist() == [3, 3]
    assert ck.take(x.reshape((1,) * 63 + (6,)), [4], axis=63).item() == 4
    assert ck.take_along_axis(x.reshape(2, 3).T, [1], axis=None).tolist() == [3]
    assert ck.take(x, np.broadcast_to(2, (3, 9))).tolist() == [[2] * 9] * 3


X = np.ones((2, 3), "f4")


@pytest.mark.parametrize(
    ("op", "arguments", "error", "message"),
    [
        (ck.take, (X, [1.0]), TypeError, "take: indices has dtype float64"),
        (ck.take, (X, "a"), TypeError, "take: indices has dtype"),
        (ck.take, (X, None), TypeError, "take: got objects"),
        (ck.take, (X, [2**70]), OverflowError, "take: got an integer beyond 64 bits"),
        (ck.take, (X, [0], 2), np.exceptions.AxisError, "take: axis 2"),
        (ck.take, (X, [0], 2**70), np.exceptions.AxisError, "take: axis"),
        (ck.take, (X, [0], 1.0), TypeError, "take: axis must be an integer"),
        (ck.take, (X, [0], True), TypeError, "take: axis must be an integer"),
        (ck.take, (np.ma.array(X), [0]), TypeError, "masked"),
        (ck.take_along_axis, (X, [[True]]), IndexError, "indices has dtype bool"),
        (ck.take_along_axis, (X, [0]), ValueError, r"shape \(1,\), expected 2 axes"),
        (ck.take_along_axis, (X, [[0]] * 3), IndexError, "do not broadcast"),
        (ck.take_along_axis, (1.0, 0), np.exceptions.AxisError, "take_along_axis"),
    ],
)
def test_bad_arguments_are_named(op, arguments, error, message):
    ck.take(X, [0], 1)  # a remembered call must not let an equal float or bool through
    with pytest.raises(error, match=message):
        op(*arguments)


def test_a_result_larger_than_the_caches():
    x, indices = guarded(random_values((5, 1003), "f4")), random_indices(4200, 5)
    out = guarded(np.zeros((4200, 1003), "f4"))
    assert np.array_equal(ck.take(x, indices, axis=0, out=out), x[indices])
    indices[-1] = 5
    with pytest.raises(IndexError, match="index 5"):
        ck.take(x, indices, axis=0)


def test_one_threads_bad_index_is_neither_lost_nor_blamed_on_another():
    x, good = random_values(50, "f4"), random_indices(20_000, 50)
    bad = np.append(good[1:], 50)

    def raises(indices):
        try:
            assert np.array_equal(ck.take(x, indices, 0), x[good])
        except IndexError:
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(raises, [good, bad] * 200)) == [False, True] * 200


@pytest.mark.parametrize("columns", [8, 64, 128])
@pytest.mark.parametrize("count", [5, 500])
def test_rows_that_have_code_of_their_own(columns, count):
    x, indices = guarded(random_values((9, columns), "f4")), random_indices(count, 9)
    check(ck.take, x, indices, 0, expected=x[indices], dtype="f4", arrange_out=guarded)


def test_a_trace_shows_the_arguments_as_they_were_given(tmp_path):
    with ck.profile() as profile:
        ck.take(X, np.arange(2))
        ck.take_along_axis(X, np.arange(2), axis=None)
        ck.compress(np.ones(6, bool), X)
    profile.save_trace(tmp_path / "trace")
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert [event["args"]["arguments"]["x"]["shape"] for event in events] == [[2, 3]] * 3
