import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import arrangements, arrays, random_values
from tests.ops.index.indices import table_shapes, with_thorough
from tests.support.checks import assert_same_bits_on_any_threads, check
from tests.support.memory import read_only


def random_mask(length, density, seed=0):
    return np.random.default_rng(seed).random(length) < density


@pytest.mark.parametrize(
    "dtype", with_thorough(["float32"], [("float64",), ("bfloat16",), ("int8",), ("bool",)])
)
@given(data=st.data())
def test_every_algorithm_agrees_with_numpy(dtype, data):
    shape, axis = data.draw(table_shapes())
    x, axis = (
        data.draw(arrays(shape, dtype, special=True)),
        data.draw(st.sampled_from([axis, None])),
    )
    length = max((x.size if axis is None else shape[axis]) - data.draw(st.integers(0, 2)), 0)
    mask = data.draw(arrangements)(random_mask(length, data.draw(st.sampled_from([0.5, 1, 0.05]))))
    expected, arrange = np.compress(mask, x, axis), data.draw(arrangements)
    check(ck.compress, mask, x, axis, expected=expected, dtype=dtype, arrange_out=arrange)


@pytest.mark.parametrize("density", [0, 0.01, 0.5, 0.99, 1])
def test_long_lines_of_any_density_on_any_threads(density):
    mask, x = guarded(random_mask(200_003, density)), guarded(random_values(200_003, "f4"))
    check(ck.compress, mask, x, expected=x[mask], dtype="f4")
    assert_same_bits_on_any_threads(ck.compress, mask, x)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("kept", [0, 1, 2, 41])
def test_one_plan_serves_any_number_kept(axis, kept):
    x, mask = random_values((50, 50, 50), "f4"), np.arange(50) >= 50 - kept
    with ck.config(threads=3):
        check(ck.compress, mask, x, axis, expected=np.compress(mask, x, axis), dtype="f4")


def test_conditions_that_numpy_accepts():
    x = np.arange(4, dtype="f4")
    assert ck.compress([0.5, np.nan, 0, -1], x).tolist() == [0, 1, 3]
    assert ck.compress([0, 1, 0, 0, 0, 0], x).tolist() == [1]
    assert ck.compress([], x).shape == (0,)
    assert ck.compress([True], x[2], axis=0).tolist() == [2]
    assert ck.compress([1, 0, 1, 0], x[:, None], axis=0, algo="stream").tolist() == [[0], [2]]
    any_bytes = np.arange(200, dtype=np.uint8).view(bool)
    assert ck.compress(any_bytes, np.arange(200, dtype="f4")).tolist() == list(range(1, 200))
    assert ck.compress([0, 1], np.array(["a", "bc"])).tolist() == ["bc"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"condition": [[True]]}, ValueError, r"condition has shape \(1, 1\)"),
        ({"condition": True}, ValueError, r"condition has shape \(\)"),
        ({"condition": [1, 0, 0, 0, 1]}, IndexError, "index 4 is out of bounds .* size 3"),
        ({"axis": 1}, np.exceptions.AxisError, "axis 1"),
        ({"axis": "0"}, TypeError, "axis must be an integer"),
        ({"out": np.zeros(3, "f4")}, ValueError, r"out has shape \(3,\), expected \(2,\)"),
        ({"out": np.zeros(2, int)}, TypeError, "out has dtype"),
        ({"out": read_only(np.zeros(2, "f4"))}, ValueError, "out is read-only"),
        ({"out": [0, 0]}, TypeError, "out must be an ndarray"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=f"compress: .*{message}"):
        ck.compress(**{"condition": [1, 0, 1], "x": np.ones(3, "f4")} | changes)
