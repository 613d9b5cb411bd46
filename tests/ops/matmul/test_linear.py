import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.strategies import (
    FLOATS,
    arrangements,
    arrays,
    broadcasting_to,
    random_values,
    sizes,
)
from tests.support.checks import (
    assert_same_bits_on_any_threads,
    check,
    legal_algorithms,
    value_and_bound,
)


def check_linear(x, weight, bias, residual, activation, dtype, **kwargs):
    kwargs |= {"activation": activation, "residual": residual, "dtype": dtype}
    for form in (weight, ck.pack_linear(weight)):
        check(ck.linear, x, form, bias, **kwargs)


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype"),
    [
        ("float32", "float32"),
        ("float16", "float16"),
        *(
            pytest.param(*pair, marks=pytest.mark.thorough)
            for pair in [
                ("float32", "bfloat16"),
                ("bfloat16",) * 2,
                *(("float64", x) for x in FLOATS),
            ]
        ),
    ],
)
@given(data=st.data())
def test_every_algorithm_agrees_with_a_wider_product(x_dtype, weight_dtype, data):
    rows = data.draw(st.tuples(sizes(0, 70)) | st.lists(sizes(0, 5), max_size=3).map(tuple))
    n, k = data.draw(sizes()), data.draw(sizes())
    check_linear(
        data.draw(arrays((*rows, k), x_dtype, special=True)),
        data.draw(arrays((n, k), weight_dtype, special=True)),
        data.draw(st.none() | arrays((n,), weight_dtype)),
        data.draw(st.none() | broadcasting_to((*rows, n)).flatmap(lambda s: arrays(s, x_dtype))),
        data.draw(st.sampled_from([None, "relu"])),
        x_dtype,
        arrange_out=data.draw(arrangements),
    )


def layer(m, n, k):
    return [random_values(s, "f4", i) for i, s in enumerate([(m, k), (n, k), (n,), (m, n)])]


@pytest.mark.parametrize("size", [(1, 300, 4500), (9, 200, 2100), (300, 130, 1100)])
def test_the_finish_is_applied_once_over_several_blocks_of_k(size):
    check_linear(*layer(*size), "relu", "f4")


def test_out_may_be_the_residual_without_a_copy():
    x, weight, bias, residual = layer(60, 400, 1100)
    expected, bound = value_and_bound(ck.linear, x, weight, bias, residual=residual)
    for form in (weight, ck.pack_linear(weight)):
        for algo in legal_algorithms(ck.linear, x, form):
            out = residual.copy()
            ck.linear(x, form, bias, residual=out, out=out, algo=algo)
            assert_within(out, expected, bound, algo)
    ck.linear(x, form, bias, residual=out, out=out)
    tracemalloc.start()
    ck.linear(x, form, bias, residual=out, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes // 4


def test_out_may_overlap_the_residual_in_another_order():
    x, weight, bias, residual = layer(70, 70, 30)
    expected, bound = value_and_bound(ck.linear, x, weight, bias, residual=residual.T)
    ck.linear(x, weight, bias, residual=residual.T, out=residual)
    assert_within(residual, expected, bound)


def test_bits_do_not_depend_on_threads():
    x, weight, bias, residual = layer(40, 500, 700)
    for form in (weight, ck.pack_linear(weight)):
        assert_same_bits_on_any_threads(ck.linear, x, form, bias, residual=residual)


def test_reproducible_rows_depend_on_neither_batch_nor_strides_nor_algorithm():
    x, weight, bias, _ = layer(70, 130, 700)
    with ck.config(mode="reproducible"):
        whole = ck.linear(x, weight, bias)
        for form in (weight, np.asfortranarray(weight), ck.pack_linear(weight)):
            for rows in (x[:1], x[:5], np.asfortranarray(x[:33])):
                for algo in legal_algorithms(ck.linear, rows, form, bias):
                    result = ck.linear(rows, form, bias, algo=algo)
                    assert result.tobytes() == whole[: len(rows)].tobytes(), algo


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_packed_is_a_copy_that_pickles_as_its_weights(dtype):
    weight = random_values((70, 33), dtype)
    original, packed = weight.copy(), ck.pack_linear(weight)
    weight[:] = 0
    pickled = pickle.dumps(packed)
    assert b"cpukernels.ops" not in pickled
    for each in (packed, pickle.loads(pickled)):
        assert isinstance(each, ck.Packed)
        assert (each.shape, each.dtype) == (original.shape, original.dtype)
        assert np.asarray(each).tobytes() == original.tobytes()


def test_operators_pickle_by_their_public_names():
    for op in (ck.matmul, ck.linear, ck.pack_linear):
        assert b"cpukernels.ops" not in pickle.dumps(op)
        assert pickle.loads(pickle.dumps(op)) is op


X, WEIGHT = np.ones((2, 3), "f4"), np.ones((4, 3), "f4")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": WEIGHT.T}, ValueError, r"x has shape \(2, 3\) and weight \(3, 4\)"),
        ({"weight": WEIGHT[0]}, ValueError, "weight"),
        ({"weight": None}, TypeError, "weight"),
        ({"x": 1.0}, ValueError, "x has shape"),
        ({"x": X.astype(complex)}, TypeError, "x has dtype complex128"),
        ({"x": X.astype(int), "weight": WEIGHT.astype(int)}, TypeError, "matmul"),
        ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\)"),
        ({"residual": np.ones((3, 4))}, ValueError, r"residual has shape \(3, 4\)"),
        ({"activation": "rleu"}, ValueError, "activation.*relu"),
        ({"activation": ["relu"]}, ValueError, "activation"),
        ({"out": np.zeros((2, 5), "f4")}, ValueError, r"out has shape \(2, 5\)"),
        ({"out": np.zeros((2, 4), int)}, TypeError, "out has dtype"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(changes, error, message):
    arguments = {"x": X, "weight": WEIGHT, "out": np.zeros((2, 4), "f4")} | changes
    with pytest.raises(error, match=f"linear: .*{message}"):
        ck.linear(**arguments)
    assert not arguments["out"].any()


def test_pack_linear_names_a_bad_weight():
    with pytest.raises(ValueError, match=r"pack_linear: weight has shape \(3,\)"):
        ck.pack_linear(WEIGHT[0])
    with pytest.raises(TypeError, match="pack_linear: weight has dtype int64"):
        ck.pack_linear([[1, 2]])
