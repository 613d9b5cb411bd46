from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.exceptions import AxisError

import cpukernels as ck
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import FLOATS, INTEGERS, arrangements, random_values, sizes
from tests.ops.move.exact import check_bits, random_bits
from tests.support.checks import assert_same_bits_on_any_threads, legal_algorithms
from tests.support.memory import sparse_file


def check_concatenate(arrays, axis, arrange_out=guarded):
    expected = np.concatenate(arrays, axis)
    return check_bits(ck.concatenate, arrays, axis, expected=expected, arrange_out=arrange_out)


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16", "S3"])
@given(data=st.data())
def test_every_algorithm_keeps_every_bit(dtype, data):
    before, after = (data.draw(st.lists(st.integers(1, 9), max_size=2)) for _ in range(2))
    lengths = data.draw(st.lists(sizes(0, 70), min_size=1, max_size=4))
    arrays = [random_bits((*before, n, *after), dtype, i) for i, n in enumerate(lengths)]
    axis = data.draw(st.sampled_from([len(before), -1 - len(after), None]))
    assert "rows" in check_concatenate([guarded(x) for x in arrays], axis)
    check_concatenate([data.draw(arrangements)(x) for x in arrays], axis, data.draw(arrangements))


def test_runs_of_every_length_and_many_arrays():
    check_concatenate([guarded(random_bits((3, n), "u1", n)) for n in range(200)], 1)


def test_a_slice_of_a_cache_is_joined_in_one_pass():
    cache, new = random_bits((2, 4, 50, 8), "f4"), random_bits((2, 4, 1, 8), "f4")
    assert "rows" in check_concatenate((cache[:, :, :20], new), 2)


QUICK = [("float32", "int8"), ("bool", "float16"), ("uint64", "int32"), ("bfloat16", "float32")]
PAIRS = combinations(("bool", *INTEGERS, "float16", *FLOATS[:2]), 2)


@pytest.mark.parametrize(
    "dtypes", [*QUICK, *(pytest.param(pair, marks=pytest.mark.thorough) for pair in PAIRS)]
)
def test_mixed_dtypes_are_promoted_on_the_kernels(dtypes):
    arrays = [guarded(random_values((5, 37), dtype)) for dtype in dtypes]
    assert "pieces" in check_concatenate(arrays, 1)
    check_concatenate([x.T for x in arrays], None)


@pytest.mark.parametrize(
    "dtypes", [("O", "O"), ("O", "f4"), ("U2", "U5"), ("U1", "i4"), ("F", "d")]
)
def test_objects_and_exotic_promotions_go_to_numpy(dtypes):
    arrays = [np.arange(3).astype(dtype) for dtype in dtypes]
    assert legal_algorithms(ck.concatenate, arrays) == ["numpy"]
    np.testing.assert_array_equal(ck.concatenate(arrays), np.concatenate(arrays), strict=True)


def test_arrays_may_be_an_array_lists_scalars_or_empty():
    check_concatenate(random_bits((3, 4, 5), "f4"), 1)
    check_concatenate([[1, 2], range(3)], 0)
    check_concatenate([1.0, np.ones((2, 2))], None)
    check_concatenate([np.ones((0, 3)), np.ones((0, 2))], 1, np.copy)
    check_concatenate([np.ones((1,) * 64)] * 2, 63, np.copy)


def test_out_may_overlap_the_inputs():
    x = np.arange(100)
    assert ck.concatenate([x[30:], x[:30]], out=x).tolist() == [*range(30, 100), *range(30)]


@pytest.mark.parametrize("axis", [0, 1])
def test_bits_do_not_depend_on_threads(axis):
    arrays = [random_bits((601, 499), "f4", seed) for seed in range(3)]
    assert_same_bits_on_any_threads(ck.concatenate, arrays, axis)
    check_concatenate(arrays, axis)


def test_offsets_past_2_to_the_31(tmp_path):
    x = sparse_file(tmp_path / "x", (3, 2**31), "u1")[:, :100]
    x[:] = random_bits(x.shape, "u1")
    check_concatenate([x, x], 1)


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"arrays": []}, ValueError, "at least one"),
        ({"arrays": iter([X])}, TypeError, "sequence"),
        ({"arrays": {0: X}}, TypeError, "sequence"),
        ({"arrays": None}, TypeError, "sequence"),
        ({"arrays": [1, 2]}, ValueError, "no axes"),
        ({"arrays": [X, None]}, ValueError, r"arrays\[1\] has shape \(\)"),
        ({"arrays": [X, X.T]}, ValueError, r"arrays\[1\] has shape \(3, 2\) and .* \(2, 3\)"),
        ({"arrays": [X, X[:, 0]]}, ValueError, r"arrays\[1\] has shape \(2,\)"),
        ({"arrays": [X, X.astype("M8[s]")]}, TypeError, "float64, datetime64"),
        ({"arrays": [X, np.ma.array(X)]}, TypeError, "masked"),
        ({"axis": 2}, AxisError, "axis 2"),
        ({"axis": 1.0}, TypeError, "integer"),
        ({"axis": True}, TypeError, "integer"),
        ({"out": np.zeros((4, 3))}, ValueError, "out has shape"),
        ({"out": np.zeros((2, 6), int)}, TypeError, "out has dtype"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(changes, error, message):
    good = {"arrays": [X, X], "axis": 1}
    ck.concatenate(**good, out=np.zeros((2, 6)))
    arguments = good | {"out": np.zeros((2, 6))} | changes
    with pytest.raises(error, match=f"concatenate: .*{message}"):
        ck.concatenate(**arguments)
    assert not arguments["out"].any()


def ragged(count, axis=0, dtype="f4"):
    shapes = (
        [3 + i % 7 * (1 - i % 2 * 2) // 2 if k == axis else 3 for k in range(3)]
        for i in range(count)
    )
    return [guarded(random_bits(tuple(shape), dtype, i)) for i, shape in enumerate(shapes)]


@pytest.fixture
def unplanned(monkeypatch):
    """Makes any call that reaches the family fail."""
    ck.concatenate([X, X])
    monkeypatch.setattr("cpukernels.ops.move.api._analyse_concatenate", None)
    monkeypatch.setattr(ck.concatenate._family, "run", None)


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
@pytest.mark.parametrize("axis", [0, 1, -1, None])
@pytest.mark.parametrize("count", [1, 6, 300])
def test_ragged_arrays_need_no_plan(count, axis, dtype, unplanned):
    arrays = ragged(count, (axis or 0) % 3, dtype)
    arrays = [x[::-1] for x in arrays] if axis == 1 else arrays
    expected = np.concatenate(arrays, axis)
    out = guarded(np.zeros(expected.shape, dtype))
    assert ck.concatenate(arrays, axis, out) is out
    for result in (out, ck.concatenate(arrays, axis)):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert result.tobytes() == expected.tobytes()


def test_a_large_ragged_result_is_shared_among_threads(unplanned):
    arrays = [np.full(n * 2000, n, "f4") for n in range(100)]
    with ck.config(threads=3):
        np.testing.assert_array_equal(ck.concatenate(arrays), np.concatenate(arrays), strict=True)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.astype("f8"),
        lambda x: x.astype(">f4"),
        lambda x: x[:, ::-1],
        lambda x: np.repeat(x, 2, 0)[::2],
        np.ndarray.tolist,
    ],
)
def test_one_unusual_array_among_many_is_noticed(spoil):
    arrays = [np.arange(3 * n, dtype="f4").reshape(n, 3) for n in range(70)]
    ck.concatenate(arrays)
    arrays[-1] = spoil(arrays[-1])
    np.testing.assert_array_equal(ck.concatenate(arrays), np.concatenate(arrays), strict=True)


def test_many_arrays_are_checked_explained_and_profiled():
    arrays = ragged(70)
    out = ck.concatenate(arrays)
    assert ck.explain(ck.concatenate, arrays).algo == "rows"
    with ck.profile() as p:
        ck.concatenate(arrays)
    assert len(p.calls) == 1
    with pytest.raises(ValueError, match=r"arrays\[70\] has shape \(2, 3, 4\)"):
        ck.concatenate([*arrays, np.ones((2, 3, 4), "f4")])
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ck.concatenate(arrays, out=out)
