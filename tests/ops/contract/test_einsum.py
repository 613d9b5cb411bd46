import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.floats import eps
from cpukernels.testing.memory import ARRANGEMENTS, guarded
from cpukernels.testing.strategies import arrangements, arrays, random_values
from tests.support.checks import assert_same_bits_on_any_threads, check


def check_like_numpy(op, *args, terms=1000, arrange_out=None, **keywords):
    """Against NumPy in float64, within the bound of a sum of so many terms."""

    def wide(change):
        given = [change(x.astype("f8")) if type(x) is np.ndarray else x for x in args]
        return getattr(np, op.__name__)(*given, **keywords)

    dtype = np.result_type(*(x for x in args if type(x) is np.ndarray)).newbyteorder("=")
    expected, bound = wide(np.positive), terms * eps(dtype) * wide(np.abs)
    keywords |= {"expected": expected, "dtype": dtype, "bound": bound, "arrange_out": arrange_out}
    check(op, *args, **keywords)


@st.composite
def contractions(draw):
    extents = {x: draw(st.sampled_from([0, 1, 2, 2, 3, 3, 5, 9, 17])) for x in "abcde"}
    terms = draw(st.lists(st.text("abcde", max_size=3), min_size=1, max_size=3))
    present = sorted({*"".join(terms)})
    output = draw(st.permutations(present))[: draw(st.integers(0, len(present)))]
    operands = [draw(arrays(tuple(extents[x] for x in term), "float32")) for term in terms]
    summed = math.prod(extents[x] for x in present if x not in output)
    return f"{','.join(terms)}->{''.join(output)}", operands, summed + 3


@pytest.mark.thorough
@settings(max_examples=60)
@given(contractions(), arrangements)
def test_any_contraction(drawn, arrange):
    subscripts, operands, terms = drawn
    check_like_numpy(ck.einsum, subscripts, *operands, terms=terms, arrange_out=arrange)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bqhd,bkhd->bhqk", [(2, 9, 3, 8), (2, 11, 3, 8)]),
        ("abc,cd->bad", [(3, 4, 5), (5, 6)]),
        ("ij,ji", [(9, 70), (70, 9)]),
        ("ij,ij->j", [(21, 70), (21, 70)]),
        ("ij,j->ij", [(3, 70), (70,)]),
        ("bii->b", [(4, 6, 6)]),
        ("ijk->j", [(4, 5, 6)]),
        ("iij->ji", [(4, 4, 3)]),
        ("...ij,...j", [(2, 1, 3, 4), (5, 4)]),
        ("ij,jk,kl,l", [(3, 4), (4, 5), (5, 6), (6,)]),
        ("ij,jk", [(3, 1), (4, 2)]),
        ("ij,jk", [(3, 0), (0, 2)]),
        (",i", [(), (3,)]),
    ],
)
def test_each_kind_of_contraction(subscripts, shapes):
    operands = [guarded(random_values(x, "f4", i)) for i, x in enumerate(shapes)]
    check_like_numpy(ck.einsum, subscripts, *operands, arrange_out=guarded)


def test_complex_operands_among_real_ones():
    a, b = (
        np.arange(6, dtype="f4").reshape(2, 3),
        np.arange(12, dtype="c8").reshape(3, 4) * (1 + 2j),
    )
    for each in (
        ("ij,jk,lk", a, b, b),
        ("ij,lj,jk->lk", a, a, b),
        ("jk->j", b),
        ("jk,jk->kj", b, b),
    ):
        np.testing.assert_array_equal(ck.einsum(*each), np.einsum(*each), strict=True)


def test_attention_needs_no_copy():
    q = np.ones((2, 128, 4, 64), "f4")
    (step,) = ck.explain(ck.einsum, "bqhd,bkhd->bhqk", q, q.copy()).layout["steps"].split()
    assert step.startswith("matmul:")


def test_a_chain_takes_the_cheap_order_unless_it_is_given_another():
    a, v = np.ones((300, 300), "f4"), np.ones(300, "f4")
    assert ck.explain(ck.einsum, "ij,jk,k", a, a, v).flops == 4 * 300**2
    path = ["einsum_path", (0, 1), (0, 1)]
    assert ck.explain(ck.einsum, "ij,jk,k", a, a, v, optimize=path).flops > 300**3
    assert (ck.einsum("ij,jk,k", a, a, v, optimize=path) == 300**2).all()


def test_sublists():
    a, b = np.arange(6, dtype="f4").reshape(2, 3), np.ones((3, 4), "f4")
    for each in ([a, [0, 1], b, [1, 2]], [a, [30, 1], b, [1, ...], [..., 30]]):
        np.testing.assert_array_equal(ck.einsum(*each), np.einsum(*each), strict=True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "dtypes", ["i1 i1", "? ?", "f2 f2", "i4 f4", "c8 c8", "f4 c16", "g g", "O O"]
)
def test_dtypes_are_numpys(dtypes):
    first, second = dtypes.split()
    whole = np.arange(24).reshape(2, 3, 4) % 5
    a, b = (whole * (1 + 1j * ("c" in x)) for x in (first, second))
    a, b = (x.astype(to) if "c" in to else whole.astype(to) for x, to in ((a, first), (b, second)))
    for subscripts in ("ijk,ijl->kl", "ijk,ijk->i", "ijk,lmn->kn"):
        expected = np.einsum(subscripts, a, b)
        np.testing.assert_array_equal(ck.einsum(subscripts, a, b), expected, strict=True)


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij", "for 1 operands, got 2"),
        ("i,jk", "do not fit the 2 axes"),
        ("ij,jk->ii", "each once"),
        ("ij,jk->z", "each once"),
        ("i1,jk", "expected letters"),
        ("...,...->", "do not fit"),
        ("ii,jk", "an axis of 3 meets one of 2"),
        ("ij,ik", "an axis of 3 meets one of 2"),
    ],
)
def test_wrong_subscripts(subscripts, message):
    with pytest.raises(ValueError, match=f"einsum: .*{message}"):
        ck.einsum(subscripts, np.ones((2, 3)), np.ones((3, 4)))


@pytest.mark.parametrize(
    "shapes", [((), (3,)), ((5,), (5,)), ((2, 3, 5), (5,)), ((5,), (4, 5, 2)), ((2, 5), (3, 5, 4))]
)
def test_dot(shapes):
    check_like_numpy(ck.dot, *(random_values(x, "f4", 1) for x in shapes), arrange_out=guarded)


@pytest.mark.parametrize("axes", [0, 1, (1, 2), ([0, -1], [1, 0])])
def test_tensordot(axes):
    a, b = random_values((3, 4, 5), "f4"), random_values((5, 3, 4), "f4", 1)
    check_like_numpy(ck.tensordot, a, b, axes=axes)
    assert type(ck.tensordot(a, a, 3)) is np.ndarray


@pytest.mark.parametrize("axis", [0, -1, -2])
def test_vecdot(axis):
    a, b = random_values((40, 1, 40, 40), "f4"), random_values((40, 40, 40), "f4", 1)
    check_like_numpy(ck.vecdot, a, b, axis=axis)
    assert ck.vecdot([1j], [1j]) == 1


@pytest.mark.parametrize(("shape", "axis"), [((300_001,), 0), ((20_001, 19), 0), ((3, 70_001), 1)])
def test_long_sums_are_sliced_alike_for_any_threads(shape, axis):
    a, b = (guarded(random_values(shape, "f4", seed)) for seed in (0, 1))
    check_like_numpy(ck.vecdot, a, b, axis=axis, terms=20)
    assert_same_bits_on_any_threads(ck.vecdot, a, b, axis=axis)


def test_an_infinity_meets_no_padding():
    x = np.full((3, 21), np.inf, "f4")
    for y in (x, np.broadcast_to(x[0, 0], x.shape), ARRANGEMENTS["reversed"](x)):
        assert (ck.vecdot(x, y) == np.inf).all()
