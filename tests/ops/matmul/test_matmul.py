import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.ops.matmul.rungs import RUNGS
from cpukernels.testing import assert_close
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.memory import ARRANGEMENTS
from cpukernels.testing.strategies import (
    FLOATS,
    INTEGERS,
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
    needs_long_double,
    value_and_bound,
)
from tests.support.memory import read_only, sparse_file

thorough = pytest.mark.thorough


def check_matmul(a, b, **kwargs):
    dtype = (np.zeros(1, a.dtype) @ np.zeros(1, b.dtype)).dtype
    check(ck.matmul, a, b, dtype=dtype, **kwargs)


@st.composite
def operands(draw, a_dtype, b_dtype, special=False):
    batch = tuple(draw(st.lists(st.integers(0, 3) | st.integers(2, 3), max_size=3)))
    m, n, k = (draw(sizes(0, 34 if batch else 130)) for _ in "mnk")
    a_shape = draw(st.sampled_from([(*draw(broadcasting_to(batch)), m, k)] * 4 + [(k,)]))
    b_shape = draw(st.sampled_from([(*draw(broadcasting_to(batch)), k, n)] * 4 + [(k,)]))
    a = draw(arrays(a_shape, a_dtype, special=special))
    return read_only(a), read_only(draw(arrays(b_shape, b_dtype, special=special)))


SWEEPS = [(2, "f8"), (4, "f4"), (1, "f2"), (2, "i4"), (1, "i1")]
QUICK = ["float32", "int32"]


@pytest.mark.parametrize(
    "dtype",
    [x if x in QUICK else pytest.param(x, marks=thorough) for x in (*FLOATS, *INTEGERS, "bool")],
)
@given(data=st.data())
def test_every_algorithm_agrees_with_a_wider_product(dtype, data):
    a, b = data.draw(operands(dtype, dtype, special=True))
    check_matmul(a, b, arrange_out=data.draw(arrangements))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "dtypes",
    [
        ("bfloat16", "bfloat16"),
        ("bool", "bool"),
        ("int8", "uint8"),
        ("int64", "float32"),
        *(
            pytest.param(pair, marks=thorough)
            for pair in itertools.permutations((*FLOATS, "int8", "uint32", "int64", "bool"), 2)
        ),
    ],
    ids="@".join,
)
def test_types_promote_as_in_numpy(dtypes):
    a, b = random_values((35, 40), dtypes[0]), random_values((40, 67), dtypes[1], 1)
    result = ck.matmul(a, b)
    assert result.dtype == (a @ b).dtype
    assert_close(result, ck.matmul, a, b)


@pytest.mark.thorough
@pytest.mark.parametrize("order", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(
    "size",
    [
        (2100, 70, 530),
        (70, 1100, 1030),
        (43, 1040, 700),
        (3, 700, 4200),
        (700, 3, 600),
        (1, 1, 9000),
    ],
)
def test_shapes_that_span_several_blocks(size, order):
    m, n, k = size
    a = np.asarray(random_values((m, k), "f4"), order=order[0])
    b = np.asarray(random_values((k, n), "f4", 1), order=order[1])
    check_matmul(a, b, arrange_out=ARRANGEMENTS["strided"])


@pytest.mark.parametrize(
    ("m", "dtype"),
    [(1, "f4"), (3, "f4"), *(pytest.param(m, x, marks=thorough) for m, x in SWEEPS)],
)
def test_sweeps_over_a_few_rows(m, dtype):
    for n, k in ((131, 128), (544, 150)):
        a, b = random_values((m, k), dtype), random_values((k, n), dtype, 1)
        assert ck.explain(ck.matmul, a, b, algo="skinny").layout["kernel"] == "sweep"
        results = []
        for how in ("before a guard page", "unaligned"):
            results.append(ck.matmul(np.asfortranarray(a), ARRANGEMENTS[how](b), algo="skinny"))
            assert_close(results[-1], ck.matmul, a, b)
        assert results[0].tobytes() == results[1].tobytes()


@pytest.mark.parametrize("m", range(5, 11))
def test_several_rows_by_a_matrix_beyond_l2(m):
    """Zen sweeps these with a tile whose last rows may be missing."""
    k = ck.machine().l2 // 4000 + 130
    a, b = random_values((m, k), "f4"), random_values((k, 1003), "f4", 1)
    out = ARRANGEMENTS["before a guard page"](np.empty((m, 1003), "f4"))
    assert_close(ck.matmul(a, b, out=out, algo="skinny"), ck.matmul, a, b)


@pytest.mark.parametrize("counts", [(1, 0, 0), (1, 3, 0, 2), (7, 4, 5, 1)])
def test_a_sweep_serves_groups_of_any_height(counts):
    x = random_values((sum(counts), 160), "f4")
    weight = random_values((len(counts), 160, 300), "f4", 1).mT
    assert_close(ck.grouped_linear(x, weight, counts), ck.grouped_linear, x, weight, counts)


def test_a_sweep_finishes_as_the_tile_does():
    x, weight = random_values((1, 160), "f4"), random_values((160, 300), "f4", 1).T
    bias, residual = random_values((300,), "f4", 2), random_values((1, 300), "f4", 3)
    assert ck.explain(ck.linear, x, weight, algo="gemv").layout["kernel"] == "sweep"
    for offset in (None, bias):
        exact = x.astype("f8") @ weight.T + residual + (0 if offset is None else offset)
        out = residual.copy()
        ck.linear(x, weight, offset, activation="relu", residual=out, out=out, algo="gemv")
        assert_within(out, np.maximum(exact, 0), 160 * 2**-23 * (abs(x) @ abs(weight.T) + 1))


def test_batches_of_tiny_products_at_every_size():
    for m, n, k in itertools.product((1, 4, 5, 9), (1, 3, 8, 9, 16, 32), (0, 1, 7)):
        a, b = random_values((2, 3, m, k), "f4"), random_values((3, k, n), "f4", 1)
        assert not k or "batched" in legal_algorithms(ck.matmul, a, b)  # empty batches fold
        check_matmul(*map(ARRANGEMENTS["before a guard page"], (a, b)))


@pytest.mark.parametrize(("m", "n", "k"), [(5000, 5000, 16), (64, 100_000, 64), (5000, 5000, 5000)])
def test_a_16_bit_result_is_summed_in_a_small_workspace(m, n, k):
    a, b = (np.broadcast_to(np.ones(k, "f2"), (rows, k)) for rows in (m, n))
    for algo in set(legal_algorithms(ck.matmul, a, b.T)) - {each.name for each in RUNGS}:
        with ck.config(threads=1):
            assert ck.explain(ck.matmul, a, b.T, algo=algo).workspace < 4.5 * 2**20, algo


@pytest.mark.thorough
@pytest.mark.parametrize("side", "mnk")
@pytest.mark.parametrize("algo", [None, "packed", "split_k"])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_nominal_plan_serves_every_size_that_rounds_to_it(side, algo, threads):
    """Small integers make each sum exact. A strided result is summed in the workspace."""
    values = np.random.default_rng(0).integers(-4, 5, 1 << 17).astype("f4")
    for size in (*range(2, 132), *range(500, 1100, 37)):
        m, n, k = ({"m": 37, "n": 50, "k": 90} | {side: size}).values()
        a, b = values[: m * k].reshape(m, k), values[-k * n :].reshape(k, n)
        wide = np.zeros((m + 1, 2 * n), "f4")
        with ck.config(threads=threads):
            assert np.array_equal(ck.matmul(a, b, algo=algo), a @ b)
            ck.matmul(a, b, wide[:m, ::2], algo=algo)
        assert np.array_equal(wide[:m, ::2], a @ b)
        assert np.count_nonzero(wide) == np.count_nonzero(a @ b)


def test_broadcast_operands():
    row, column = random_values((1, 40), "f4"), random_values((40, 1), "f4", 1)
    check_matmul(np.broadcast_to(row, (30, 40)), np.broadcast_to(column, (40, 70)))
    check_matmul(np.broadcast_to(column, (2, 40, 40)), np.broadcast_to(row, (2, 40, 40)))


def test_zero_times_infinity_is_nan_and_stays_in_its_column():
    a, b = np.zeros((7, 19), "f4"), np.ones((19, 67), "f4")
    b[18, 66] = np.inf
    expected = np.zeros((7, 67))
    expected[:, 66] = np.nan
    for matrix in (b, np.asfortranarray(b)):
        check(ck.matmul, a, matrix, expected=expected, dtype="f4")


def test_subnormals_are_kept():
    a = np.full((3, 5), 2.0**-140, "f4")
    check(
        ck.matmul, a, np.ones((5, 20), "f4"), expected=np.full((3, 20), 5 * 2.0**-140), dtype="f4"
    )


def test_float16_is_summed_in_float32_and_rounded_once():
    a = np.ones((2, 5000), "f2")  # a float16 sum would stop at 2048
    a[1, 0] = 60000
    a[1, 1:3] = 60000, -60000  # and this would overflow on the way
    check(ck.matmul, a, np.ones(5000, "f2"), expected=np.float16([5000, 64997]), dtype="f2")


def test_a_long_sum_does_not_stall():
    ones = np.ones(2**25, "f4")
    check(ck.matmul, ones, ones, expected=2.0**25, bound=2.0**25 * 1e-3, dtype="f4")


def test_dtype_keeps_int8_products_exact():
    a, b = np.full((5, 300), -128, np.int8), np.full((300, 70), 255, np.uint8)
    result = ck.matmul(a, b, dtype=np.int32)
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result, np.full((5, 70), -128 * 255 * 300))


def test_dtype_rounds_the_operands_first():
    a, b = np.array([[1 + 2.0**-12, -1]]), np.array([[4096.0], [4096.0]])
    assert ck.matmul(a, b, dtype="f2") == np.matmul(a, b, dtype="f2") == 0
    assert ck.matmul(a, b, dtype="f4") == 1
    rounded = ck.matmul(a, b, dtype="bfloat16")
    assert (rounded.dtype, rounded) == ("bfloat16", 0)


@pytest.mark.parametrize(
    "dtype",
    [object, *(pytest.param(x, marks=needs_long_double) for x in (np.clongdouble, np.longdouble))],
)
def test_exotic_dtypes_go_to_numpy(dtype):
    a = np.arange(6).reshape(2, 3).astype(dtype)
    assert ck.explain(ck.matmul, a, a.T).algo == "numpy"
    result = ck.matmul(a, a.T)
    assert result.dtype == dtype
    np.testing.assert_array_equal(result, [[5, 14], [14, 50]])
    assert ck.matmul(a[0], a[1]) == 14


def test_array_likes_give_plain_arrays(tmp_path):
    mapped = sparse_file(tmp_path / "a", (2, 2), "f8")
    mapped[:] = [[1, 2], [3, 4]]
    for a in ([[1.0, 2.0], [3.0, 4.0]], mapped, memoryview(mapped)):
        check(ck.matmul, a, (1.0, 1.0), expected=[3, 7], dtype="f8")
    with pytest.raises(TypeError, match="masked"):
        ck.matmul(np.ma.masked_array(mapped), mapped)


def test_out_may_overlap_an_operand():
    block = random_values((80, 70), "f4")
    for a, out in ((block[:70], block[:70]), (block[:70], block[3:73]), (block[:70].T, block[:70])):
        expected, bound = value_and_bound(ck.matmul, a, a)
        assert ck.matmul(a, a, out=out) is out
        assert_within(out, expected, bound)


ONES = np.ones((2, 2))


@pytest.mark.parametrize(
    ("a", "b", "out"),
    [
        (ONES, ONES, np.empty((3, 2, 2))),
        (ONES[None], ONES, np.empty((2, 2))),
        (ONES[0], ONES, np.empty((3, 2))),
        (ONES[0], ONES[0], np.empty(())),
        (ONES, ONES, np.empty((2, 2), "f2")),
        (ONES, ONES, np.empty((2, 2), complex)),
        (ONES.astype("f4"), ONES.astype("f4"), np.empty((2, 2), "bfloat16")),
        (ONES.astype("i1") * 100, ONES.astype("i1"), np.empty((2, 2), "i8")),
    ],
)
def test_out_takes_what_numpys_takes(a, b, out):
    expected = np.matmul(a, b, out=out.copy())
    assert ck.matmul(a, b, out=(out,)) is out
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("a", "b", "keywords"),
    [
        (np.ones((2, 3)), ONES, {}),
        (np.ones((2, 2, 2)), np.ones((3, 2, 2)), {}),
        (2.0, ONES, {}),
        (None, ONES, {}),
        (ONES, None, {}),
        ([[1, 2], [3]], ONES, {}),
        (ONES.astype("U1"), ONES, {}),
        (ONES.astype("m8[s]"), ONES, {}),
        (ONES, ONES, {"dtype": int}),
        (ONES.astype(complex), ONES, {"dtype": "f2"}),
        (ONES, ONES, {"dtype": "no such type"}),
        (ONES, ONES, {"out": np.zeros((2, 3))}),
        (ONES[:1], ONES, {"out": np.zeros((2, 2))}),
        (ONES, ONES, {"out": np.zeros(2)}),
        (ONES, ONES, {"out": np.zeros((2, 2), int)}),
        (ONES, ONES, {"out": read_only(np.zeros((2, 2)))}),
        (ONES, ONES, {"out": [[0.0, 0.0], [0.0, 0.0]]}),
    ],
)
def test_bad_arguments_raise_what_numpy_raises_and_write_nothing(a, b, keywords):
    keywords = {"out": np.zeros((2, 2))} | keywords
    with pytest.raises((TypeError, ValueError)) as numpys:
        np.matmul(a, b, **keywords)
    for _ in range(2):  # the second call may find a remembered plan
        with pytest.raises(numpys.type):
            ck.matmul(a, b, **keywords)
    assert not np.any(keywords["out"])


@pytest.mark.parametrize(
    "shapes",
    [
        ((200, 600), (600, 300)),
        ((3, 600), (600, 900)),
        ((900, 600), (600,)),
        ((8, 40000), (40000, 9)),
        ((2000, 7, 5), (2000, 5, 6)),
    ],
)
def test_bits_do_not_depend_on_threads(shapes):
    a, b = (random_values(shape, "f4", seed) for seed, shape in enumerate(shapes))
    assert_same_bits_on_any_threads(ck.matmul, a, b)


def test_bits_do_not_depend_on_addresses():
    a, b = random_values((5, 300), "f4"), random_values((300, 70), "f4", 1)
    moved = [ARRANGEMENTS["unaligned"](each) for each in (a, b)]
    for algo in legal_algorithms(ck.matmul, a, b):
        assert ck.matmul(a, b, algo=algo).tobytes() == ck.matmul(*moved, algo=algo).tobytes()


def test_offsets_past_two_to_the_31(tmp_path):
    huge = sparse_file(tmp_path / "huge", (3, 2**30 + 8), "f4")
    a = huge[:, :20]
    a[:] = random_values(a.shape, "f4")
    check_matmul(a, a.T)
    check_matmul(a.T, a)
    ck.matmul(np.eye(3, dtype="f4"), a, out=huge[:, -20:])
    np.testing.assert_array_equal(huge[:, -20:], a)


@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("f2", "f2"), ("f2", "f4")], ids="@".join)
def test_memory_is_the_result_and_the_panels(dtypes):
    a, b = np.ones((1500, 3000), dtypes[0]).T[::-1], np.ones((1500, 4000), dtypes[1])[:, ::2]
    plan = ck.explain(ck.matmul, a, b)
    ck.matmul(a, b)  # compiling takes memory too
    tracemalloc.start()
    result = ck.matmul(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.nbytes + 100_000
    assert plan.workspace < plan.threads * (5 << 20)
    vast = np.broadcast_to(a[0, 0], (10**6, 10**6))
    assert ck.explain(ck.matmul, vast, vast).workspace < ck.get_num_threads() * (5 << 20)
