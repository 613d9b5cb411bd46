import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing import assert_close
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.floats import eps
from cpukernels.testing.strategies import arrangements, arrays, random_values, sizes
from tests.support.checks import assert_same_bits_on_any_threads, check


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("f8", "f2", "bfloat16"))],
)
@given(data=st.data())
def test_every_algorithm_agrees_with_the_definition(dtype, data):
    draw = data.draw
    lead, length = draw(st.lists(st.integers(0, 3), max_size=3)), draw(sizes(0, 40))
    pairs, rest = draw(sizes(1, 40)), draw(st.just(0) | sizes(0, 40))
    x = draw(arrays((*lead, length, 2 * pairs + rest), dtype))
    shape = draw(st.sampled_from([(length,), *[(n, length) for n in (*lead[:1], 1) if lead]]))
    positions = np.random.default_rng(0).integers(-10, 2_000_000, shape)
    positions = draw(arrangements)(positions.astype(draw(st.sampled_from(["i8", "i4", "f4"]))))
    options = {
        "base": draw(st.sampled_from([1e4, 500000])),
        "interleaved": draw(st.booleans()),
        "rotary_dim": 2 * pairs if rest else None,
        "inv_freq": draw(st.none() | arrays((pairs,), "f8")),
    }
    check(ck.rope, x, positions, dtype=dtype, arrange_out=draw(arrangements), **options)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_frequencies_and_positions_of_other_types(dtype):
    x, positions = random_values((2, 3, 40, 36), "f4"), np.arange(80).reshape(2, 40).astype(dtype)
    inv_freq = (7 * random_values((36,), "f4")).astype(dtype)[::2]
    check(ck.rope, x, positions, inv_freq=inv_freq, dtype="float32")


def test_position_one_million():
    turned = ck.rope(np.float32([[0, 1, 0, 0]]), [1_000_000], base=1e5)
    angle = 1e6 / 1e5**0.5
    assert_within(turned, [[0, np.cos(angle), 0, np.sin(angle)]], eps("f4"))


@pytest.mark.parametrize("interleaved", [False, True])
def test_in_place_and_on_any_threads(interleaved):
    x, positions = random_values((2, 150, 40, 36), "f4"), np.arange(40)
    assert_same_bits_on_any_threads(ck.rope, x, positions, interleaved=interleaved)
    before = x.copy()
    assert ck.rope(x, positions, interleaved=interleaved, out=x) is x
    assert_close(x, ck.rope, before, positions, interleaved=interleaved)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((2, 3, 4), int)}, TypeError, "x has dtype int64"),
        ({"x": np.ones(4)}, ValueError, "x has shape"),
        ({"x": np.ones((2, 3, 5))}, ValueError, "is 5, expected an even number"),
        ({"positions": 1}, ValueError, r"positions has shape \(\), expected \(3,\) or \(2, 3\)"),
        ({"positions": np.ones((3, 3))}, ValueError, "positions has shape"),
        ({"positions": None}, TypeError, "positions has dtype object"),
        ({"rotary_dim": 6}, ValueError, "at most x's 4 columns"),
        ({"rotary_dim": 3}, ValueError, "expected an even number"),
        ({"rotary_dim": 0}, ValueError, "rotary_dim must be at least 2"),
        ({"rotary_dim": 2.0}, TypeError, "rotary_dim must be an integer"),
        ({"inv_freq": [1.0]}, ValueError, "inv_freq has shape"),
        ({"inv_freq": [1j, 1j]}, TypeError, "inv_freq has dtype complex128"),
        ({"base": 0}, ValueError, "base must be positive"),
        ({"base": -1.0}, ValueError, "base must be positive"),
        ({"base": np.inf}, ValueError, "base must be finite"),
        ({"base": np.nan}, ValueError, "base must be finite"),
        ({"base": None}, TypeError, "base must be a real number"),
        ({"interleaved": "yes"}, TypeError, "interleaved must be True or False"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"rope: .*{message}"):
        ck.rope(**{"x": np.ones((2, 3, 4)), "positions": [0, 1, 2]} | changes)
