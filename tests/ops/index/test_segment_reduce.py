import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.floats import eps, rounding_error
from cpukernels.testing.strategies import arrangements, arrays, random_values, sizes
from tests.ops.index.indices import indices_into, random_indices, shapes, with_thorough
from tests.support.checks import assert_same_bits_on_any_threads, check, legal_algorithms

REDUCTIONS = ("sum", "mean", "max", "min")


def reference(values, ids, count, reduce):
    """The expected result, its bound and its dtype: one NumPy reduction for each segment."""
    dtype, kind = np.dtype(values.dtype.name), values.dtype.kind
    groups = [values[ids.astype(int) % count == segment] for segment in range(count)]
    if reduce in ("max", "min"):
        ends = {"b": (False, True), "f": (-np.inf, np.inf), "V": (-np.inf, np.inf)}.get(kind)
        ends = ends or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fold, start = getattr(np, reduce), ends[reduce == "min"]
        wide = [each.astype("f8" if kind in "fV" else dtype) for each in groups]
        return np.array([fold(each, 0, initial=start) for each in wide]), 0, dtype
    if reduce == "sum" and kind in "biu":
        dtype = np.dtype("i8") if kind == "b" else dtype
        return np.array([each.sum(0, dtype.type) for each in groups]), 0, dtype
    dtype = np.dtype("f8") if kind in "biu" else dtype
    wide = [
        each.astype("f8" if kind == "V" else values.dtype).astype(np.longdouble) for each in groups
    ]
    with np.errstate(all="ignore"):
        divisors = [np.float64(len(each) if reduce == "mean" else 1) for each in wide]
        exact = np.array([each.sum(0) / n for each, n in zip(wide, divisors, strict=True)])
        size = np.array([(len(each) + 1) * np.abs(each).sum(0) for each in wide])
        return exact, eps("f8") * size + 1.001 * rounding_error(exact, dtype), dtype


@pytest.mark.parametrize(
    ("dtype", "index_dtype", "reduce"),
    with_thorough(
        [("float32", "int64", each) for each in ("sum", "mean", "max")]
        + [("int8", "uint8", "min")],
        [
            (dtype, "int32", reduce)
            for dtype in ("float64", "float16", "bfloat16", "uint64", "bool")
            for reduce in REDUCTIONS
        ],
    ),
)
@given(data=st.data())
def test_every_algorithm_agrees_with_numpy_on_each_segment(dtype, index_dtype, reduce, data):
    n, count = data.draw(sizes(0, 70)), data.draw(sizes(1, 12))
    values = data.draw(arrays((n, *data.draw(shapes(most=2))), dtype, special=True))
    ids = data.draw(indices_into((n,), count, index_dtype))
    expected, bound, result = reference(values, ids, count, reduce)
    arguments = {"expected": expected, "bound": bound, "arrange_out": data.draw(arrangements)}
    check(ck.segment_reduce, values, ids, count, reduce=reduce, dtype=result, **arguments)


def test_a_long_sum_loses_nothing():
    values = np.ones((4097, 2), "f4")
    values[0] = 2**24
    check(ck.segment_reduce, values, np.zeros(4097, int), 1, expected=[[16781312] * 2], dtype="f4")
    ones, ids = np.broadcast_to(np.float32(1), 2**25), np.broadcast_to(0, 2**25)
    assert ck.segment_reduce(ones, ids, 1, reduce="mean").tolist() == [1]


@pytest.mark.parametrize(("reduce", "empty"), [("sum", 0), ("mean", np.nan), ("max", -np.inf)])
def test_empty_segments(reduce, empty):
    arguments = {"reduce": reduce, "dtype": "f4"}
    check(
        ck.segment_reduce,
        np.ones((0, 3), "f4"),
        [],
        2,
        expected=np.full((2, 3), empty),
        **arguments,
    )
    check(ck.segment_reduce, np.ones((0, 3), "f4"), [], 0, expected=np.ones((0, 3)), **arguments)


@pytest.mark.parametrize(("width", "crowded"), [(37, 0), (16, 0.9)])
def test_bits_depend_on_neither_threads_nor_algorithm(width, crowded):
    values, ids = random_values((6001, width), "f4"), random_indices(6001, 301)
    ids[: int(crowded * len(ids))] = 7
    assert_same_bits_on_any_threads(ck.segment_reduce, values, ids, 301, reduce="mean")
    algos = legal_algorithms(ck.segment_reduce, values, ids, 301)
    assert len(algos) == 4
    assert len({ck.segment_reduce(values, ids, 301, algo=each).tobytes() for each in algos}) == 1


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"segment_ids": [0, 2]}, IndexError, "index 2 is out of bounds"),
        ({"segment_ids": [0, -3], "algo": "buckets"}, IndexError, "index -3 is out of bounds"),
        ({"segment_ids": [0]}, ValueError, r"values has shape \(2, 3\) and segment_ids \(1,\)"),
        ({"segment_ids": [0.0, 1.0]}, IndexError, "segment_ids has dtype float64"),
        ({"values": 1.0, "segment_ids": 0}, ValueError, r"values has shape \(\)"),
        ({"values": np.ones((2, 3), complex)}, TypeError, "values has dtype complex128"),
        ({"num_segments": -1}, ValueError, "num_segments"),
        ({"num_segments": 2**70}, ValueError, "num_segments"),
        ({"num_segments": 2.0}, TypeError, "num_segments must be an integer"),
        ({"num_segments": 3}, ValueError, r"out has shape \(2, 3\)"),
        ({"reduce": "prod"}, ValueError, "reduce must be one of"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(changes, error, message):
    out = np.full((2, 3), 7, "f4")
    arguments = {"values": np.ones((2, 3), "f4"), "segment_ids": [0, 1], "num_segments": 2}
    with pytest.raises(error, match=f"segment_reduce: .*{message}"):
        ck.segment_reduce(**arguments | {"reduce": "max"} | changes, out=out)
    assert (out == 7).all()


def test_an_impossible_allocation_raises():
    values, ids = np.ones((2, 4), "f4"), np.arange(2)
    for algo in legal_algorithms(ck.segment_reduce, values, ids, 2**55):
        with pytest.raises(MemoryError):
            ck.segment_reduce(values, ids, 2**55, algo=algo)
