import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.strategies import arrangements, arrays
from tests.support.checks import check

SHAPES = st.lists(st.sampled_from([1, 2, 3, 20]), min_size=1, max_size=3).map(tuple)
WIDTHS = st.sampled_from([0, 1, 2, 7, 25])


@settings(max_examples=40)
@given(st.data(), SHAPES, st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"]))
def test_pad(data, shape, mode):
    x, widths = (
        data.draw(arrays(shape, "float32")),
        [data.draw(st.tuples(WIDTHS, WIDTHS)) for _ in shape],
    )
    more = {"constant_values": np.arange(2 * x.ndim).reshape(-1, 2)} if mode == "constant" else {}
    # An axis at a time from indices, since NumPy before 2.1 loses the period of a wide padding.
    expected = np.pad(x, widths, **more)
    if mode != "constant":
        expected = x[
            np.ix_(*(sources(n, *pair, mode) for n, pair in zip(shape, widths, strict=True)))
        ]
    arrange = data.draw(arrangements)
    check(ck.pad, x, widths, mode, **more, expected=expected, dtype="f4", arrange_out=arrange)


def sources(n, before, after, mode):
    places, up = np.arange(-before, n + after), [*range(n)]
    period = {"wrap": up, "symmetric": up + up[::-1], "reflect": up + up[-2:0:-1]}.get(mode)
    return np.take(period, places, mode="wrap") if period else places.clip(0, n - 1)


@pytest.mark.parametrize(
    ("width", "keywords"),
    [
        (2, {"constant_values": (1.5, 7)}),
        ([[1], [2]], {"mode": "empty"}),
        ((1, 2), {"mode": "mean", "stat_length": 2}),
        (1, {"mode": "linear_ramp", "end_values": (3, 9)}),
        (1, {"mode": "reflect", "reflect_type": "odd"}),
        (1, {"mode": "symmetric", "reflect_type": "even"}),
    ],
)
def test_numpys_other_options(width, keywords):
    x = np.arange(12, dtype="i4").reshape(3, 4)
    result, expected = ck.pad(x, width, **keywords), np.pad(x, width, **keywords)
    middle = np.s_[1:-1, 2:-2] if keywords.get("mode") == "empty" else ...
    np.testing.assert_array_equal(result[middle], expected[middle], strict=True)


def test_pad_of_nothing():
    assert ck.pad(np.empty((0, 1), "f4"), {0: (1, 2)}).tolist() == [[0]] * 3
    assert ck.pad(np.float32(3), 2) == 3
    with pytest.raises(ValueError, match="pad: axis 0 is empty"):
        ck.pad(np.empty(0), 1, "edge")


@settings(max_examples=20)
@given(st.data(), SHAPES, st.sampled_from([1, 3]))
def test_stack(data, shape, count):
    pieces = [data.draw(arrays(shape, "float32")) for _ in range(count)]
    axis, arrange = data.draw(st.integers(-len(shape) - 1, len(shape))), data.draw(arrangements)
    check(ck.stack, pieces, axis, expected=np.stack(pieces, axis), dtype="f4", arrange_out=arrange)


@pytest.mark.parametrize("axis", [0, -1])
def test_many_arrays_and_unlike_ones(axis):
    pieces = [*np.arange(600, dtype="f4").reshape(100, 2, 3)]
    for _ in range(2):
        assert (ck.stack(pieces, axis) == np.stack(pieces, axis)).all()
    with pytest.raises(ValueError, match=r"stack: arrays\[100\] has shape \(1, 3\)"):
        ck.stack([*pieces, pieces[0][:1]], axis)
    assert ck.stack([1, "a"]).tolist() == ["1", "a"]
