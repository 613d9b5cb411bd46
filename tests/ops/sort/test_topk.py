from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.ops.sort import quicksort
from cpukernels.ops.sort.keys import Word
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import random_values
from tests.ops.sort.inputs import (
    PATTERNS,
    arrays_and_axes,
    assert_same_bits,
    dtypes,
    patterned,
    stable_order,
)
from tests.support.checks import assert_same_bits_on_any_threads, legal_algorithms, repeated


def check_topk(x, k, axis=-1, largest=True, algos=None):
    expected = stable_order(x, axis, largest, nan_first=largest).take(range(k), axis)
    for algo in algos or legal_algorithms(ck.topk, x, k, axis):
        values, indices = repeated(partial(ck.topk, x, k, axis, largest=largest, algo=algo))
        assert_same_bits(indices, expected, algo)
        assert_same_bits(values, np.take_along_axis(x, expected, axis), algo)


@pytest.mark.parametrize("dtype", dtypes("float32", "float64", "uint8"))
@given(data=st.data())
def test_every_algorithm_gives_the_start_of_the_stable_order(dtype, data):
    x, axis = data.draw(arrays_and_axes(dtype))
    n = x.shape[axis]
    k = data.draw(st.integers(min(n, 1), min(n, 9)) | st.integers(0, n))
    check_topk(x, k, axis, data.draw(st.booleans()))


@pytest.mark.parametrize("dtype", dtypes("float32", "int64"))
@pytest.mark.parametrize("threads", [1, 3])
def test_long_rows_of_every_pattern(dtype, threads):
    with ck.config(threads=threads):
        for i, pattern in enumerate(PATTERNS):
            x = guarded(patterned(100_001 + i, dtype, pattern, i))
            check_topk(x, 50, largest=i % 2 == 0, algos=["threshold"])
            check_topk(x[::-1], 700, largest=i % 2 == 1, algos=["threshold", "select"])


def test_nan_is_the_largest_and_the_lowest_index_wins_a_tie():
    x = np.array([0.0, -np.nan, np.inf, -0.0, np.nan, 0.0], "f4")
    assert ck.topk(x, 5)[1].tolist() == [1, 4, 2, 0, 3]
    assert ck.topk(x, 5, largest=False)[1].tolist() == [0, 3, 5, 2, 1]


@pytest.mark.parametrize("shape", [(200_001,), (3, 70_000), (3000, 30)])
def test_bits_do_not_depend_on_threads(shape):
    assert_same_bits_on_any_threads(ck.topk, patterned(shape, "f4", "few values"), 20)


def test_a_small_k_needs_little_workspace_and_a_large_one_is_selected():
    x = random_values(1_000_000, "f4")
    with ck.config(threads=1):
        plan = ck.explain(ck.topk, x, 50)
    assert plan.algo == "threshold"
    assert plan.workspace < x.nbytes // 20
    check_topk(x, 400_000, algos=[None, "select"])


@pytest.mark.thorough
def test_values_agree_with_pytorch():
    import torch

    x = patterned((9, 3000), "f4", "extremes")
    for largest in (True, False):
        theirs = torch.topk(torch.from_numpy(x), 700, largest=largest).values
        np.testing.assert_array_equal(ck.topk(x, 700, largest=largest)[0], theirs)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": 4}, ValueError, "k is 4, expected 0 to .* 3"),
        ({"k": -1}, ValueError, "k is -1"),
        ({"k": 1 << 70}, ValueError, "k is"),
        ({"k": 1.0}, TypeError, "k must be an integer"),
        ({"k": True}, TypeError, "k must be an integer"),
        ({"axis": None}, TypeError, "axis must be an integer"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"largest": None}, TypeError, "largest"),
        ({"x": 1.0}, np.exceptions.AxisError, "axis -1"),
        ({"x": np.ones(3, complex)}, TypeError, "x has dtype complex128"),
        ({"x": np.broadcast_to(0.0, 1 << 33)}, ValueError, r"at most 2\*\*32"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=f"topk: .*{message}"):
        ck.topk(**{"x": np.ones((2, 3), "f4"), "k": 1} | changes)


def test_merge_sort_takes_over_a_selection_with_bad_pivots(monkeypatch):
    shallow = quicksort.Limits(Word("int64"), depth=2)
    monkeypatch.setattr(quicksort, "Limits", lambda _: shallow)
    with ck.config(workspace_limit=1 << 31):  # so that no other test meets these plans
        for k in (1, 3_000, 9_998):
            check_topk(random_values(9_999, "f4"), k, algos=["select"])
