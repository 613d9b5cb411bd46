"""Complex operands, and a matrix times its own transpose."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.floats import eps
from cpukernels.testing.memory import ARRANGEMENTS, guarded
from cpukernels.testing.strategies import arrangements, random_values, sizes
from tests.support.checks import assert_same_bits_on_any_threads, legal_algorithms


def values(shape, dtype, seed=0):
    parts = random_values((2, *shape), "f8", seed)
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def assert_product(result, a, b):
    exact, size = a.astype("c16") @ b.astype("c16"), abs(a).astype("f8") @ abs(b)
    assert (result.dtype, result.shape) == (np.result_type(a, b), exact.shape)
    assert (abs(result - exact) <= 3 * a.shape[-1] * eps(result.real.dtype) * size).all()


def check_complex(a, b, arrange):
    for algo in legal_algorithms(ck.matmul, a, b):
        assert algo in ("panels", "expanded", "planar", "numpy")
        assert_product(result := ck.matmul(a, b, algo=algo), a, b)
        out = arrange(np.full_like(result, np.nan))
        assert_product(ck.matmul(a, b, out=out, algo=algo), a, b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7, 19), (19, 21)),
        ((19,), (19,)),
        ((9, 601), (601, 70)),
        ((2, 1, 3, 5), (4, 5, 1)),
        ((3, 0), (0, 2)),
    ],
)
@pytest.mark.parametrize("dtypes", [("c8", "c8"), ("c8", "f4")])
def test_complex_products(a, b, dtypes):
    check_complex(guarded(values(a, dtypes[0])), guarded(values(b, dtypes[1], 1)), guarded)


def test_numpy_multiplies_complex_operands_only_by_name():
    a = values((3, 3), "c8")
    assert ck.explain(ck.matmul, a, a).algo != "numpy"
    assert (ck.matmul(a, a, algo="numpy") == a @ a).all()


@pytest.mark.thorough
@settings(max_examples=25)
@given(sizes(0, 40), sizes(0, 40), sizes(0, 40), st.tuples(*[arrangements] * 3), st.booleans())
def test_complex_products_with_any_strides(m, n, k, arrange, mixed):
    a, b = values((m, k), "c16" if mixed else "c8"), values((k, n), "c8", 1)
    check_complex(arrange[0](a), arrange[1](b), arrange[2])


@pytest.mark.parametrize("shape", [(70, 131), (1100, 300), (5000, 67), (2, 2100)])
def test_a_matrix_times_its_transpose(shape):
    x = guarded(values(shape, "f4"))
    for a, b in [(x.T, x), (x, x.T)][: 1 + (shape[0] < 100)]:
        result = ck.matmul(a, b, algo="symmetric")
        assert_product(result, a, b)
        assert (result == result.T).all()
        for place in ("Fortran, before a guard page", "padded"):
            out = ARRANGEMENTS[place](np.full_like(result, np.nan))
            assert (ck.matmul(a, b, out=out, algo="symmetric") == result).all()


def test_the_triangle_is_the_same_for_any_threads():
    x = values((4500, 200), "f4")
    with ck.config(threads=1):
        expected = ck.matmul(x.T, x, algo="symmetric")
    for threads in (2, 7):
        with ck.config(threads=threads):
            assert (ck.matmul(x.T, x, algo="symmetric") == expected).all()
    z = values((90, 90), "c8")
    assert_same_bits_on_any_threads(ck.matmul, z, z)


def test_only_the_same_memory_is_symmetric():
    both = values((2, 100, 100), "f4")
    assert "symmetric" in legal_algorithms(ck.matmul, both[0].T, both[0])
    for a, b in ((both[0].T, both[1]), (both[0], both[0]), (both[0].T, both[0].copy())):
        assert "symmetric" not in legal_algorithms(ck.matmul, a, b)
        assert_product(ck.matmul(a, b), a, b)
