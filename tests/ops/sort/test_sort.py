import tracemalloc
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.ops.sort import quicksort
from cpukernels.ops.sort.keys import Word
from cpukernels.testing.memory import ARRANGEMENTS, guarded, poisoned
from cpukernels.testing.strategies import arrangements, random_values
from tests.ops.sort.inputs import (
    PATTERNS,
    arrays_and_axes,
    assert_same_bits,
    dtypes,
    extremes,
    patterned,
    stable_order,
)
from tests.support.checks import (
    assert_same_bits_on_any_threads,
    legal_algorithms,
    needs_long_double,
    repeated,
)
from tests.support.memory import read_only, sparse_file

BOTH = pytest.mark.parametrize("op", [ck.sort, ck.argsort])


def check_sorts(x, axis=-1, descending=False, arrange_out=None, algos=None):
    def run(op, dtype, algo):
        out = arrange_out and arrange_out(poisoned(x.shape, dtype))
        result = op(x, axis, descending=descending, out=out, algo=algo)
        assert out is None or result is out
        return result

    order = stable_order(x, axis, descending)
    for op, expected in (ck.sort, np.take_along_axis(x, order, axis)), (ck.argsort, order):
        for algo in algos or legal_algorithms(op, x, axis):
            result = repeated(partial(run, op, expected.dtype, algo))
            assert_same_bits(result, expected, f"{op.__name__} by {algo}")


@pytest.mark.parametrize("dtype", dtypes("float32", "float64", "uint8"))
@given(data=st.data())
def test_every_algorithm_gives_the_stable_result(dtype, data):
    x, axis = data.draw(arrays_and_axes(dtype))
    check_sorts(x, axis, data.draw(st.booleans()), data.draw(st.none() | arrangements))


@pytest.mark.parametrize("dtype", dtypes("float32", "float64", "uint8"))
def test_long_rows_of_every_pattern(dtype):
    for i, pattern in enumerate(PATTERNS):
        x = guarded(patterned(40_001 + i, dtype, pattern, i))
        check_sorts(x, arrange_out=guarded)
        check_sorts(x, descending=True, algos=["samplesort"])


@pytest.mark.parametrize("dtype", dtypes("float16", "bfloat16", "int32", "uint64", "bool"))
def test_the_ends_of_each_range(dtype):
    x = np.random.default_rng(0).choice(extremes(dtype), 600)
    for descending in (False, True):
        check_sorts(x, descending=descending, algos=["quicksort"])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_zeros_and_nans_keep_their_bits_and_order_as_in_numpy(dtype):
    x = patterned((7, 500), dtype, "extremes")
    assert_same_bits(ck.sort(x), np.sort(x, stable=True))
    assert_same_bits(ck.argsort(x), np.argsort(x, stable=True))
    x = np.array([-np.nan, 0.0, 1.0, -0.0, np.nan, -1.0], dtype)
    assert ck.argsort(x).tolist() == [5, 1, 3, 2, 0, 4]
    assert ck.argsort(x, descending=True).tolist() == [2, 1, 3, 5, 0, 4]


def test_every_length_up_to_two_blocks():
    for n in range(520):
        check_sorts(guarded(random_values(n, "f4", n)), algos=["quicksort"], arrange_out=guarded)


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_long_rows_in_any_arrangement(name):
    arrange = ARRANGEMENTS[name]
    for pattern in ("extremes", "sorted extremes"):
        x = arrange(patterned((2, 17_000), "f8", pattern))
        check_sorts(x, algos=["samplesort"], arrange_out=arrange)


def test_a_break_in_the_order_at_the_edge_of_a_piece_is_seen():
    x = np.arange(1 << 15, dtype=np.float32)
    edge = x.size // ck.explain(ck.sort, x, algo="samplesort").layout["pieces"]
    for drop in (0, 1, 1.5):  # none, a tie and a descent
        y = np.concatenate([x[:edge], x[edge:] - drop])
        for descending in (False, True):
            check_sorts(y, descending=descending, algos=["samplesort"])


def test_more_few_values_than_are_counted_at_a_time():
    x = np.random.default_rng(0).choice(random_values(21, "f4"), 1 << 20)
    assert_same_bits(ck.sort(x, algo="samplesort"), np.sort(x))


def test_merge_sort_takes_over_from_bad_pivots(monkeypatch):
    shallow = quicksort.Limits(Word("int32"), depth=2)
    monkeypatch.setattr(quicksort, "Limits", lambda _: shallow)
    x = random_values(9_999, "f4")
    with ck.config(workspace_limit=1 << 31):  # so that no other test meets this plan
        assert_same_bits(ck.sort(x, algo="quicksort"), np.sort(x))


@pytest.mark.parametrize("pattern", ["sorted", "reversed", "constant", "organ pipe"])
def test_inputs_on_which_a_quadratic_sort_would_never_end(pattern):
    x = patterned(1 << 21, "uint8" if pattern == "constant" else "int32", pattern).astype("f4")
    for algo in ("quicksort", "samplesort"):
        assert np.array_equal(ck.sort(x, algo=algo), np.sort(x))


@BOTH
@pytest.mark.parametrize("shape", [(70_001,), (3, 40_000), (3000, 50)])
def test_bits_do_not_depend_on_threads(op, shape):
    assert_same_bits_on_any_threads(op, patterned(shape, "f8", "extremes"))


@BOTH
def test_one_long_row_is_shared_among_threads(op):
    with ck.config(threads=4):
        assert ck.explain(op, np.empty(max(ck.machine().l2 // 2, 1_000_000), "f4")).threads == 4


@BOTH
def test_the_stated_workspace_is_all_that_is_used_and_grows_linearly(op):
    with ck.config(threads=1):
        x, larger = random_values(400_000, "f8"), np.empty(4_000_000)
        workspace = ck.explain(op, x).workspace
        assert ck.explain(op, larger).workspace < 11 * workspace < 11 * 3 * x.nbytes
        op(x)
        tracemalloc.start()
        op(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes + workspace


@pytest.mark.parametrize(("op", "theirs"), [(ck.sort, np.sort), (ck.argsort, np.argsort)])
def test_numpy_conventions(op, theirs):
    x = random_values((5, 6), "f4")
    for given_x in (x.tolist(), read_only(x), np.broadcast_to(x[:1, :1], (4, 7)), x[None] * 1):
        for axis in (None, 0, np.int64(-1)):
            assert_same_bits(op(given_x, axis), theirs(given_x, axis, stable=True))
    for options in ({"kind": "stable"}, {"kind": "Quick"}, {"stable": False}, {"descending": None}):
        assert_same_bits(op(x, **options), theirs(x, stable=True))
    deep = x.reshape(5, *[1] * 62, 6)
    assert_same_bits(op(deep, 0).reshape(5, 6), theirs(x, 0, stable=True))
    assert op(np.empty((0, 1 << 40), "f4")).shape == (0, 1 << 40)


def test_no_axes_are_treated_as_in_numpy():
    assert_same_bits(ck.argsort(np.float32(3)), np.argsort(np.float32(3)))
    assert ck.sort(np.float32(3), None).tolist() == [3]
    with pytest.raises(np.exceptions.AxisError):
        ck.sort(np.float32(3))


def test_out_may_be_the_input_or_overlap_it():
    x = patterned((40, 40), "f4", "extremes")
    expected = np.sort(x, stable=True)
    for view in (lambda y: y, np.transpose, np.flip):
        y = x.copy()
        assert_same_bits(ck.sort(y, out=view(y)), expected)


@pytest.mark.parametrize(
    "x",
    [
        np.array([2j, np.nan, 1, 2j, 0]),
        pytest.param(np.array([2, np.nan, 3, 2, 1], np.longdouble), marks=needs_long_double),
        np.array(["b", "c", "ab", "b"]),
        np.array([2, 1 << 70, 2.0, -1], object),
        np.array(["2001", "NaT", "1999", "2001", "2002"], "M8[Y]"),
    ],
    ids=lambda x: x.dtype.name,
)
def test_exotic_dtypes_go_to_numpy(x):
    assert ck.explain(ck.sort, x).algo == "numpy"
    np.testing.assert_array_equal(ck.sort(x), np.sort(x), strict=True)
    np.testing.assert_array_equal(ck.argsort(x), np.argsort(x, stable=True))
    numbers = sorted(np.flatnonzero(x == x), key=lambda i: x[i], reverse=True)
    assert ck.argsort(x, descending=True).tolist() == [*numbers, *np.flatnonzero(x != x)]


def test_offsets_past_two_to_the_31(tmp_path):
    x = sparse_file(tmp_path / "x", (3, 1 << 31), np.uint8)[:, -2:]
    x[:] = [[9, 1], [5, 7], [2, 0]]
    assert ck.sort(x).tolist() == [[1, 9], [5, 7], [0, 2]]
    assert ck.argsort(x, 0).tolist() == [[2, 2], [1, 0], [0, 1]]
    assert ck.topk(x, 1, 0)[0].tolist() == [[9, 7]]


@BOTH
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"axis": -(1 << 70)}, np.exceptions.AxisError, "axis"),
        ({"axis": 1.0}, TypeError, "axis must be an integer"),
        ({"axis": True}, TypeError, "axis must be an integer"),
        ({"axis": (0, 1)}, TypeError, "axis must be an integer"),
        ({"descending": "no"}, TypeError, "descending"),
        ({"kind": "bogus"}, ValueError, "kind"),
        ({"kind": 3}, TypeError, "kind"),
        ({"kind": "stable", "stable": True}, ValueError, "kind and stable"),
        ({"algo": "bitonic"}, ValueError, "does not fit the registers"),
        ({"algo": "samplesort"}, ValueError, "too short"),
        ({"x": np.ones((3, 2))}, ValueError, "out has shape"),
        ({"x": np.ma.ones((2, 300))}, TypeError, "masked"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(op, changes, error, message):
    arguments = {"x": np.ones((2, 300), "u1"), "out": np.zeros((2, 300), "i8")} | changes
    op(np.ones((2, 300), "u1"), 1, out=arguments["out"].copy())  # a plan that 1.0 must not find
    with pytest.raises(error, match=f"{op.__name__}: .*{message}"):
        op(**arguments)
    assert not arguments["out"].any()


def test_an_axis_too_long_for_tags_is_refused():
    with pytest.raises(ValueError, match=r"argsort: .* at most 2\*\*32"):
        ck.argsort(np.broadcast_to(np.float32(0), (1 << 32) + 1))
