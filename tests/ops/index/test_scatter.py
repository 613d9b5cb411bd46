from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.strategies import arrangements, arrays, broadcasting_to, random_values
from tests.ops.index.indices import (
    indices_into,
    random_indices,
    shapes,
    shapes_along,
    table_shapes,
    with_thorough,
)
from tests.support.checks import legal_algorithms, repeated
from tests.support.memory import read_only, sparse_file

REDUCTIONS = ("sum", "max", "min", "assign")


def updated(target, where, values, reduce):
    """NumPy's answer, with 16-bit floats summed in float32."""
    is_half = target.dtype.name in ("float16", "bfloat16")
    result = target.astype("f4" if is_half else target.dtype.name)
    values = np.broadcast_to(values.astype("f4") if is_half else values, result[where].shape)
    with np.errstate(all="ignore"):
        if reduce == "assign":  # `at` goes in order, which an assignment does not promise
            last = np.full(result.shape, -1)
            np.maximum.at(last, where, np.arange(values.size).reshape(values.shape))
            result[last >= 0] = values.ravel()[last[last >= 0]]
        else:
            {"sum": np.add, "max": np.maximum, "min": np.minimum}[reduce].at(result, where, values)
        return result.astype(target.dtype.name)


def by_slices(target, indices, axis):
    return (*[slice(None)] * (axis % target.ndim), indices)


def by_cells(target, indices, axis):
    where = list(np.indices(target.shape, sparse=True))
    where[axis] = indices
    return tuple(where)


def check_scatter(op, target, indices, values, reduce, axis, arrange=np.copy):
    def scattered(algo):
        result = arrange(target)
        assert op(result, indices, values, reduce=reduce, axis=axis, algo=algo) is None
        return result

    where = (by_slices if op is ck.scatter else by_cells)(target, indices, axis)
    expected = updated(target, where, np.asarray(values), reduce)
    for algo in legal_algorithms(op, arrange(target), indices, values, reduce=reduce, axis=axis):
        assert_within(repeated(partial(scattered, algo)), expected, 0, algo)


TYPES = with_thorough(
    [("float32", "int64", each) for each in REDUCTIONS] + [("float16", "uint8", "sum")],
    [
        (dtype, index_dtype, reduce)
        for dtype, index_dtype in [
            ("float64", "int32"),
            ("bfloat16", "int16"),
            ("int8", "uint64"),
            ("uint64", "int8"),
            ("bool", "uint32"),
        ]
        for reduce in REDUCTIONS
    ],
)


@pytest.mark.parametrize(("dtype", "index_dtype", "reduce"), TYPES)
@given(data=st.data())
def test_every_algorithm_gives_the_bits_of_ufunc_at(dtype, index_dtype, reduce, data):
    shape, axis = data.draw(table_shapes())
    target = data.draw(arrays(shape, dtype, special=True)).astype(dtype)
    arrange = data.draw(st.just(np.copy) | arrangements)
    for op, gather, own in [
        (ck.scatter, np.take, shapes(most=2)),
        (ck.scatter_along_axis, np.take_along_axis, shapes_along(shape, axis)),
    ]:
        indices = data.draw(indices_into(data.draw(own), shape[axis], index_dtype))
        full = np.shape(gather(target, indices, axis))
        values = data.draw(arrays(data.draw(broadcasting_to(full)), dtype, special=True))
        check_scatter(op, target, indices, values, reduce, axis, arrange)


@pytest.mark.parametrize("reduce", ["sum", "assign"])
@pytest.mark.parametrize(
    ("op", "shape", "index_shape", "axis"),
    [
        (ck.scatter, (101, 37), (5003,), 0),
        (ck.scatter, (5, 9001), (30,), 0),
        (ck.scatter, (31, 9, 20), (5, 100), 1),
        (ck.scatter_along_axis, (301, 7), (301, 200), 1),
        (ck.scatter_along_axis, (1, 7), (301, 200), 1),
        (ck.scatter_along_axis, (7, 3001), (30, 3001), 0),
    ],
)
def test_any_number_of_threads_gives_the_same_bits(op, shape, index_shape, axis, reduce):
    target, indices = random_values(shape, "f4"), random_indices(index_shape, shape[axis])
    gather = np.take if op is ck.scatter else np.take_along_axis
    values = random_values(gather(target, indices, axis).shape, "f4", 1)
    for threads in (2, 3, 7):
        with ck.config(threads=threads):
            plan = ck.explain(op, target, indices, values, reduce=reduce, axis=axis)
            assert (plan.threads > 1) == (shape[0] > 1)  # else every line hits the same cells
            check_scatter(op, target, indices, values, reduce, axis)


def test_a_16_bit_sum_is_rounded_once():
    target = np.zeros((3, 20), "float16")
    ck.scatter(target, np.ones(4096, "uint8"), np.ones((4096, 20), "float16"), reduce="sum")
    assert target[:, 0].tolist() == [0, 4096, 0]


@pytest.mark.parametrize("values", [0.1, 3, [[0.1] * 9] * 3, np.arange(9)])
def test_values_of_another_type_are_added_as_numpy_adds_them(values):
    check_scatter(ck.scatter, random_values((4, 9), "f4"), np.array([1, 1, 3]), values, "sum", 0)


@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_an_index_out_of_range_raises_before_anything_is_written(bad):
    for op, shape in [(ck.scatter, (30,)), (ck.scatter_along_axis, (30, 1))]:
        for place in (3, 29):
            indices = np.zeros(shape, int)
            indices[place] = bad
            for target in (np.zeros((4, 20), "f4"), np.zeros((4, 20), complex)):
                with pytest.raises(IndexError, match=f"index {bad} .* axis 0 with size 4"):
                    op(target, indices, np.ones((30, 20), "f4"), reduce="sum", axis=0)
                assert not target.any()


def test_values_and_indices_may_overlap_the_target():
    x = np.arange(8, dtype="f4")
    ck.scatter(x, np.arange(1, 8), x[:-1], reduce="sum")
    assert x.tolist() == [0, 1, 3, 5, 7, 9, 11, 13]
    order = np.array([1, 2, 0])
    ck.scatter(order, order, [100, 200, 300], reduce="assign")
    assert order.tolist() == [300, 100, 200]


def test_a_memmap_past_two_to_the_31_is_updated_in_place(tmp_path):
    target = sparse_file(tmp_path / "target", (2**16 + 2, 2**15), "uint8")
    ck.scatter(target, [-1, -1], np.ones((2, 2**15), "uint8"), reduce="sum")
    assert target[-1].tolist() == [2] * 2**15


def test_no_axis_counts_through_the_whole_target():
    target = np.zeros((2, 3), "f4")
    ck.scatter_along_axis(target, [4], 7.0, reduce="assign", axis=None)
    assert target.tolist() == [[0, 0, 0], [0, 7, 0]]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_exotic_dtypes_go_to_numpy(reduce):
    target, values = random_values((3, 4), "longdouble"), random_values((3, 2), "longdouble", 1)
    check_scatter(ck.scatter, target, np.array([1, 1]), values, reduce, 1)
    check_scatter(ck.scatter_along_axis, target, random_indices((3, 2), 4), values, reduce, 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": [0.0] * 3}, TypeError, "target must be an array to update, got list"),
        ({"target": None}, TypeError, "target must be an array"),
        ({"target": read_only(np.zeros(3))}, ValueError, "target is read-only"),
        (
            {"target": np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,))},
            ValueError,
            "itself",
        ),
        ({"target": np.zeros(3, int)}, TypeError, "values has dtype float64"),
        ({"target": np.zeros(())}, np.exceptions.AxisError, "axis 0"),
        ({"target": np.zeros((3, 2)).T, "axis": None}, ValueError, "C-contiguous"),
        ({"indices": [0.0, 1.0]}, IndexError, "indices has dtype float64"),
        ({"indices": [True, False]}, IndexError, "indices has dtype bool"),
        ({"values": [1.0] * 3}, ValueError, r"values has shape \(3,\).*\(2,\)"),
        ({"values": 1j}, TypeError, "values has dtype complex128"),
        ({"values": None}, TypeError, "values has dtype object"),
        ({"reduce": "add"}, ValueError, "reduce must be one of.*sum"),
        ({"reduce": ["sum"]}, ValueError, "reduce must be one of"),
        ({"axis": 0.0}, TypeError, "axis must be an integer"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(changes, error, message):
    arguments = {"target": np.zeros(3, "f4"), "indices": [0, 1], "values": 1.0, "reduce": "sum"}
    arguments |= changes
    with pytest.raises(error, match=f"scatter: .*{message}"):
        ck.scatter(**arguments)
    assert not np.any(arguments["target"])


@pytest.mark.parametrize("op", [ck.scatter, ck.scatter_along_axis])
def test_an_impossible_allocation_raises_before_anything_is_written(op):
    cells = np.zeros(4, "float16")
    vast = np.lib.stride_tricks.as_strided(cells, (2**58,), (2,))  # only cell 0 is named
    with pytest.raises(MemoryError):  # the float32 shadow
        op(vast, np.broadcast_to(0, 2**55), np.float16(1), reduce="sum")
    with pytest.raises(MemoryError):  # the converted values
        op(cells, np.broadcast_to(0, 2**58), np.broadcast_to(1.0, 2**58), reduce="max")
    assert not cells.any()
