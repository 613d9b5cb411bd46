import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import arrangements, arrays, random_values, sizes
from tests.support.checks import assert_same_bits_on_any_threads, check, legal_algorithms
from tests.support.memory import sparse_file


def random_sparse(lengths, columns, block=None, dtype="f4", index_dtype="i4", seed=0):
    """Rows of these lengths, with unsorted and repeated entries, each array before a guard page."""
    indptr = np.cumsum([0, *lengths])
    indices = np.random.default_rng(seed).integers(0, columns, indptr[-1])
    data, (height, width) = (
        random_values((indptr[-1], *(block or ())), dtype, seed),
        block or (1, 1),
    )
    shape = len(lengths) * height, columns * width
    a = (sp.bsr_array if block else sp.csr_array)((data, indices, indptr), shape=shape)
    a.data, a.indices = guarded(data), guarded(indices.astype(index_dtype))
    a.indptr = guarded(indptr.astype(index_dtype))
    return a


def check_product(a, b, dtype="float32", **kwargs):
    check(ck.matmul, a, b, dtype=dtype, **kwargs)


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("block", "types", "widths"),
    [
        (None, ("float32", "float32", "float32", "i4"), [(), (0,), (3,), (64,), (67,), (100,)]),
        ((16, 3), ("float32", "float32", "float32", "i8"), [(), (32,), (67,)]),
        thorough(None, ("float32", "float32", "float32", "i8"), [(n,) for n in range(2, 140, 9)]),
        thorough(None, ("float64", "float32", "float64", "i4"), [(), (37,)]),
        thorough(None, ("float32", "bfloat16", "float32", "u2"), [(70,)]),
        thorough(None, ("int8", "float16", "float16", "i4"), [(19,)]),
        thorough(None, ("int8", "int8", "int8", "i4"), [(19,)]),
        thorough(None, ("uint64", "uint64", "uint64", "i8"), [(19,)]),
        thorough(None, ("bool", "bool", "bool", "i4"), [(19,)]),
        thorough((16, 16), ("float32", "float32", "float32", "i4"), [(64,), (5,)]),
        thorough((11, 1), ("float64", "float64", "float64", "i4"), [(40,)]),
        thorough((1, 4), ("int32", "int32", "int32", "i4"), [(40,)]),
        thorough((3, 2), ("float32", "float32", "float32", "i4"), [(70,)]),
    ],
)
@given(data=st.data())
def test_every_algorithm_agrees_with_a_wider_product(block, types, widths, data):
    a_dtype, b_dtype, dtype, index_dtype = types
    lengths, columns = (
        data.draw(st.lists(sizes(0, 20), min_size=1, max_size=9)),
        data.draw(sizes(1, 30)),
    )
    a = random_sparse(lengths, columns, block, a_dtype, index_dtype, data.draw(st.integers(0, 99)))
    b = data.draw(arrays((a.shape[1], *data.draw(st.sampled_from(widths))), b_dtype, special=True))
    check_product(a, b, dtype, arrange_out=data.draw(arrangements))


@pytest.mark.parametrize("block", [None, (16, 3)])
def test_rows_of_very_uneven_length_on_any_threads(block):
    a = random_sparse([0, 2500, 0, 0, *[1, 7, 0] * 40, 256, 257, 0], 50, block, index_dtype="i8")
    b = random_values((a.shape[1], 67), "f4")
    assert_same_bits_on_any_threads(ck.matmul, a, b)
    with ck.config(threads=3):
        check_product(a, b)


def test_a_long_row_is_summed_in_pieces():
    row = np.ones((1, 2**16 + 1), "f4")
    row[0, 0] = 2**24
    assert (
        abs(ck.matmul(sp.csr_array(row), np.ones(row.size, "f4"))[0] - row.sum(dtype="f8")) <= 256
    )


def test_only_stored_values_meet_an_infinity():
    a = sp.csr_array((np.array([0, 1], "f4"), [0, 1], [0, 1, 2]), shape=(2, 2))
    check(ck.matmul, a, np.array([np.inf, 2], "f4"), expected=[np.nan, 2], dtype="f4")


def test_reproducible_rows_depend_on_neither_the_other_rows_nor_strides():
    a, b = random_sparse([1500, 9, 30], 40), random_values((40, 67), "f4")
    with ck.config(mode="reproducible"):
        whole = ck.matmul(a, b)
        assert ck.matmul(a[1:2], b).tobytes() == whole[1:2].tobytes()
        assert ck.matmul(a, b[:, 5]).tobytes() == whole[:, 5].tobytes()
        assert ck.matmul(a, np.asfortranarray(b)).tobytes() == whole.tobytes()


DENSE = np.array([[1, 0, 2, 0], [0, 0, 0, 0], [0, 3, 0, 4]], "f4")
B = np.arange(12, dtype="f4").reshape(4, 3)


@pytest.mark.parametrize("format", ["csr", "bsr", "csc", "coo", "lil", "dok", "dia"])
@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
def test_every_format(kind, format):
    check(ck.matmul, kind(DENSE).asformat(format), B, expected=DENSE @ B, dtype="f4")


@pytest.mark.parametrize("rows", [0, slice(None), slice(0)])
@pytest.mark.parametrize("b", [B, B[:, 0], np.stack([B, -B]), np.ones((0, 4, 3), "f4")])
def test_shapes_follow_numpy(rows, b):
    expected = DENSE[rows] @ b
    check(
        ck.matmul, sp.csr_array(DENSE[rows]), b, expected=expected, dtype="f4", arrange_out=guarded
    )


def test_an_empty_inner_dimension_gives_zeros():
    a, b = sp.csr_array((2, 0), dtype="f4"), np.ones((0, 3), "f4")
    check(ck.matmul, a, b, expected=np.zeros((2, 3)), dtype="f4", arrange_out=guarded)


def test_dtype_keeps_int8_products_exact_and_complex_goes_to_scipy():
    a, b = sp.csr_array(np.full((1, 4), 127, np.int8)), np.full(4, -128, np.int8)
    assert ck.matmul(a, b, dtype=np.int32).tolist() == [-65024]
    assert ck.explain(ck.matmul, sp.csr_array(DENSE * 1j), B).algo == "numpy"
    np.testing.assert_array_equal(ck.matmul(sp.csr_array(DENSE * 1j), B), DENSE * 1j @ B)


def test_out_may_be_b():
    a, b = sp.csr_array(np.eye(4, dtype="f4")[::-1]), B.copy()
    assert np.array_equal(ck.matmul(a, b, out=b), B[::-1])


def test_offsets_past_two_to_the_31(tmp_path):
    b = sparse_file(tmp_path / "b", (2**25 + 1, 64), "f4")
    b[-1] = 3
    a = sp.csr_array((np.array([2], "f4"), [2**25], [0, 1]), shape=(1, len(b)))
    check(ck.matmul, a, b, expected=np.full((1, 64), 6), dtype="f4")


def test_dispatch_knows_the_sparse_algorithms():
    a, blocks = sp.csr_array(DENSE), sp.bsr_array(DENSE, blocksize=(3, 2))
    assert legal_algorithms(ck.matmul, a, B) == ["csr", "scalar", "naive"]
    assert ck.explain(ck.matmul, blocks, B).algo == "bsr"
    for operand in (a, DENSE):
        assert {*ck.explain(ck.matmul, operand, B).candidates} == {*ck.algorithms(ck.matmul)}
    with ck.profile() as profile:
        ck.matmul(a, B)
    assert [(call.op, call.algo) for call in profile.calls] == [("matmul", "csr")]
    with pytest.raises(ValueError, match=r"a is not sparse; legal: .*direct"):
        ck.matmul(DENSE, B, algo="csr")
    with pytest.raises(ValueError, match="a is sparse; legal: csr, scalar, naive"):
        ck.matmul(a, B, algo="packed")


@pytest.mark.parametrize(
    ("format", "name", "array", "message"),
    [
        ("csr", "indices", [0, 2, 1, 4], "a.indices holds 4"),
        ("csr", "indices", [0, -1, 1, 3], "a.indices holds -1"),
        ("csr", "indices", [0, 2, 1, 2**40], "a.indices holds"),
        ("csr", "indices", [0, 2, 1], "do not fit"),
        ("csr", "indices", [0.0, 2.0, 1.0, 3.0], "expected integers"),
        ("csr", "indptr", [0, 2, 2, 5], "a.indptr is corrupt"),
        ("csr", "indptr", [0, 99, 2, 4], "a.indptr is corrupt"),
        ("csr", "indptr", [-1, 2, 2, 4], "a.indptr is corrupt"),
        ("csr", "indptr", [0, 2, 4], "do not fit"),
        ("csr", "data", np.ones(3, "f4"), "do not fit"),
        ("bsr", "indices", [0, 2], "a.indices holds 2, expected 0 to 1"),
        ("bsr", "data", np.ones((2, 2, 2), "f4"), "do not fit"),
        ("csc", "indices", [0, 2, 0, 10**9], "a.indices holds"),
        ("csc", "indptr", [0, 1, 10**9, 3, 4], "a.indptr is corrupt"),
        ("coo", "row", [0, 0, 2, 10**9], "a.row holds"),
    ],
)
def test_a_corrupt_array_raises_and_nothing_is_written(format, name, array, message):
    a = (
        sp.bsr_array(DENSE, blocksize=(3, 2))
        if format == "bsr"
        else sp.csr_array(DENSE).asformat(format)
    )
    algos, written = legal_algorithms(ck.matmul, a, B), np.zeros((3, 3), "f4")
    setattr(a, name, guarded(np.array(array)))
    for arguments in [{"algo": algo, "out": out} for algo in algos for out in (None, written)]:
        with pytest.raises(ValueError, match=f"matmul: .*{message}"):
            ck.matmul(a, guarded(B), **arguments)
    with pytest.raises(ValueError, match=message):
        ck.matmul(a, B * 1j)
    assert not written.any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": B.T}, ValueError, r"a \(3, 4\) has 4 columns but b has shape \(3, 4\)"),
        ({"b": 1.0}, ValueError, r"b has shape \(\)"),
        ({"b": sp.csr_array(B)}, TypeError, "b must be dense"),
        ({"dtype": np.int32}, TypeError, "cannot be cast to int32"),
        ({"dtype": "flaot32"}, TypeError, "dtype must be a data type"),
        ({"out": np.zeros(3, "f4")}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=f"matmul: .*{message}"):
        ck.matmul(**{"a": sp.csr_array(DENSE), "b": B} | changes)
