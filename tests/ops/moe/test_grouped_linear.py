import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.strategies import arrangements, arrays, random_values, sizes
from tests.ops.moe.forms import FORMS, ODD_FORMS
from tests.support.checks import assert_same_bits_on_any_threads, check, legal_algorithms


def check_grouped(x, weights, counts, bias=None, activation=None, form=np.asarray, **kwargs):
    kwargs = {"dtype": "float32", "activation": activation} | kwargs
    check(ck.grouped_linear, x, form(weights), counts, bias, **kwargs)


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype"),
    [
        ("float32", "float32"),
        *(
            pytest.param(*pair, marks=pytest.mark.thorough)
            for pair in [("float32", "bfloat16"), ("float16",) * 2, ("float64", "float32")]
        ),
    ],
)
@given(data=st.data())
def test_every_algorithm_agrees_with_a_wider_product(x_dtype, weight_dtype, data):
    counts = data.draw(st.lists(sizes(0, 40), min_size=1, max_size=4))
    n, k = data.draw(sizes()), data.draw(sizes())
    biases = arrays((len(counts), n), weight_dtype) | arrays((n,), weight_dtype)
    check_grouped(
        data.draw(arrays((sum(counts), k), x_dtype, special=True)),
        data.draw(arrays((len(counts), n, k), weight_dtype, special=True)).astype(weight_dtype),
        counts,
        data.draw(st.none() | biases),
        data.draw(st.sampled_from([None, "relu"])),
        data.draw(st.sampled_from(list(FORMS.values()))),
        dtype=x_dtype,
        arrange_out=data.draw(arrangements),
    )


def layer(counts, n, k):
    shapes = (sum(counts), k), (len(counts), n, k), (len(counts), n)
    x, weights, bias = (random_values(shape, "f4", i) for i, shape in enumerate(shapes))
    return x, weights, np.array(counts, np.uint16), bias


@pytest.mark.parametrize("form", ODD_FORMS)
def test_weights_in_any_arrangement(form):
    check_grouped(*layer([3, 0, 40], 70, 50), form=ODD_FORMS[form])


@pytest.mark.parametrize("form", FORMS)
def test_a_crowded_group_and_several_blocks_of_k_on_any_threads(form):
    x, weights, counts, bias = layer([2, 0, 401, 17], 130, 1100)
    assert_same_bits_on_any_threads(ck.grouped_linear, x, FORMS[form](weights), counts, bias)
    with ck.config(threads=3):
        check_grouped(x, weights, counts, bias, "relu", FORMS[form])


def test_reproducible_rows_have_the_bits_of_linear():
    x, weights, counts, bias = layer([1, 30], 70, 600)
    with ck.config(mode="reproducible"):
        parts = zip((x[:1], x[1:]), weights, bias, strict=True)
        expected = np.concatenate([ck.linear(*each, activation="gelu") for each in parts])
        for form in FORMS.values():
            arguments = x, form(weights), counts, bias
            for algo in legal_algorithms(ck.grouped_linear, *arguments):
                result = ck.grouped_linear(*arguments, activation="gelu", algo=algo)
                assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("form", FORMS)
def test_weights_are_not_copied(form):
    x, weights, counts, _ = layer([1, 1, 1], 300, 300)
    given = FORMS[form](weights)
    ck.grouped_linear(x, given, counts)
    tracemalloc.start()
    ck.grouped_linear(x, given, counts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights[0].nbytes // 10


def test_strided_and_narrow_arguments_are_copied_within_the_launch():
    x, weights, counts, bias = layer([3, 0, 20], 40, 30)
    backwards = counts[::-1].copy()[::-1]
    check_grouped(np.asfortranarray(x), weights, backwards, bias.astype("f2")[:, ::-1])
    plain, strided = (
        ck.explain(ck.grouped_linear, each, weights, counts) for each in (x, np.asfortranarray(x))
    )
    assert strided.workspace - plain.workspace == x.nbytes


def test_out_may_be_a_listed_weight():
    x, weights, counts, _ = layer([20, 20], 40, 40)
    expected, listed = ck.grouped_linear(x, weights, counts), [each.copy() for each in weights]
    assert np.array_equal(ck.grouped_linear(x, listed, counts, out=listed[1]), expected)


@pytest.mark.parametrize(("rows", "n", "k"), [(2**50, 4, 3), (2, 2**50, 3), (2, 4, 2**50)])
def test_an_impossible_allocation_raises_memory_error_and_nothing_is_written(rows, n, k):
    """The result, or the contiguous copy of x, is larger than any address space."""
    x, weights = (np.broadcast_to(np.float32(1), shape) for shape in ((rows, k), (2, n, k)))
    out = np.zeros((rows, n), "f4") if rows * n < 100 else None
    with pytest.raises(MemoryError):
        ck.grouped_linear(x, weights, [rows - 1, 1], out=out)
    assert out is None or not out.any()


WEIGHTS = np.ones((2, 4, 3), "f4")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"group_sizes": [2, 2]}, ValueError, "adds up to 4, but x has 5 rows"),
        ({"group_sizes": [6, -1]}, ValueError, "holds -1"),
        ({"group_sizes": np.array([2**64 - 1, 6], "u8")}, ValueError, "adds up to"),
        ({"group_sizes": [5]}, ValueError, r"group_sizes has shape \(1,\), expected \(2,\)"),
        ({"group_sizes": [2.0, 3.0]}, TypeError, "group_sizes has dtype float64"),
        ({"x": np.ones((5, 4), "f4")}, ValueError, r"x has shape \(5, 4\), expected \(rows, 3\)"),
        ({"x": np.ones((5, 3), complex)}, TypeError, "x has dtype complex128"),
        ({"weights": WEIGHTS[0]}, ValueError, r"weights has shape \(4, 3\)"),
        ({"weights": []}, ValueError, "weights is empty"),
        ({"weights": [WEIGHTS[0], WEIGHTS[0, 1:]]}, ValueError, r"mixes \(3, 3\).* and \(4, 3\)"),
        ({"weights": [WEIGHTS[0], None]}, ValueError, "mixes"),
        ({"weights": [np.ma.array(WEIGHTS[0])] * 2}, TypeError, "masked"),
        ({"weights": WEIGHTS.astype(int)}, TypeError, "weights has dtype int64"),
        ({"bias": np.ones((4, 2))}, ValueError, r"bias has shape \(4, 2\)"),
        ({"activation": "rleu"}, ValueError, "activation"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(changes, error, message):
    arguments = {"x": np.ones((5, 3), "f4"), "weights": WEIGHTS, "group_sizes": [2, 3]} | changes
    out = np.zeros((5, 4), "f4")
    with pytest.raises(error, match=f"grouped_linear: .*{message}"):
        ck.grouped_linear(**arguments, out=out)
    assert not out.any()
