import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing import assert_close
from cpukernels.testing.memory import ARRANGEMENTS, guarded, poisoned
from cpukernels.testing.quantized import values_of
from cpukernels.testing.strategies import (
    arrangements,
    arrays,
    broadcasting_to,
    random_values,
    sizes,
)
from tests.ops.quantize.weights import (
    AFFINE,
    BLOCK,
    assert_same,
    block_size,
    random_quantized,
    rearranged,
)
from tests.support.checks import (
    assert_same_bits_on_any_threads,
    legal_algorithms,
    run_python,
)

QUICK = [("q4_0", {}), ("uint8", {"block": 64})]
OTHERS = [
    *((format, {}) for format in BLOCK if format != "q4_0"),
    *((format, {"axis": 0}) for format in AFFINE),
    ("int8", {}),
    ("int4", {"block": 32}),
    ("fp8_e4m3", {"axis": 0, "block": 5}),
    ("uint8", {"axis": 1}),
    ("int4", {"block": 7}),
]
THOROUGH = pytest.mark.thorough
WEIGHTS = [*QUICK, *(pytest.param(*each, marks=THOROUGH) for each in OTHERS)]


def check_linear(x, q, bias=None, residual=None, activation=None, arrange=guarded):
    """Both algorithms, on the weight where it lies and packed. The two forms give the same bits."""
    dtype, forms = x.dtype.newbyteorder("="), (rearranged(q, guarded), ck.pack_linear(q))
    options = {"residual": residual, "activation": activation}
    for algo in legal_algorithms(ck.linear, x, q):
        result = ck.linear(x, forms[0], bias, algo=algo, **options)
        assert result.dtype == dtype
        assert_close(result, ck.linear, x, q, bias, algo=algo, **options)
        out = arrange(poisoned(result.shape, dtype))
        assert ck.linear(x, forms[1], bias, out=out, algo=algo, **options) is out
        np.testing.assert_array_equal(out, result)


@pytest.mark.parametrize(("format", "granularity"), WEIGHTS)
@settings(max_examples=25)
@given(data=st.data())
def test_both_algorithms_keep_their_bounds(format, granularity, data):
    rows = data.draw(st.tuples(sizes(0, 140)) | st.lists(sizes(0, 5), max_size=3).map(tuple))
    n, size = data.draw(sizes(0, 70)), block_size(format)
    k = data.draw(sizes(0, 140) if size == 1 else sizes(0, 3)) * size
    check_linear(
        data.draw(arrays((*rows, k), "f4")),
        random_quantized((n, k), format, **granularity),
        data.draw(st.none() | arrays((n,), "f4")),
        data.draw(st.none() | broadcasting_to((*rows, n)).flatmap(lambda s: arrays(s, "f4"))),
        data.draw(st.sampled_from([None, "relu"])),
        data.draw(arrangements),
    )


@pytest.mark.parametrize(("format", "granularity"), WEIGHTS)
def test_the_extreme_codes_do_not_saturate(format, granularity):
    """Values of x that 8 bits hold exactly leave `integer_dot` only the error of float32."""
    q = random_quantized((40, 512), format, **granularity)
    if format in AFFINE[:3]:
        q = rearranged(q, lambda data: np.where(data & 1, 0xFF, data & 0x80).astype("u1"))
    x = np.float32([[127], [-127], [127]]) * np.sign(values_of(q)[:3] + 1e-9)
    assert_close(ck.linear(x, q), ck.linear, x, q, algo="float_dot")


@pytest.mark.parametrize(
    "dtype", ["float16", *[pytest.param(x, marks=THOROUGH) for x in ("bfloat16", "float64")]]
)
def test_the_result_has_the_type_of_x(dtype):
    x, bias = random_values((9, 96), dtype), random_values(1100, dtype)
    check_linear(x, random_quantized((1100, 96), "q4_0"), bias)


def test_nan_and_infinity_stay_in_their_rows_and_tiny_values_are_harmless():
    x, q = random_values((7, 64), "f4"), random_quantized((33, 64), "q4_0")
    x[1, 40], x[2, 0], x[3], x[4], x[5] = np.nan, np.inf, 0, 1e-42, 1e35 * x[5]
    for algo in ("integer_dot", "float_dot"):
        result = ck.linear(x, q, algo=algo)
        assert_close(result, ck.linear, x, q, algo=algo)


@pytest.mark.parametrize("format", ["fp8_e4m3", pytest.param("fp8_e5m2", marks=THOROUGH)])
def test_every_fp8_code_has_its_value_at_each_place_in_a_group(format):
    data = np.eye(32, dtype="u1")[:, None] * np.arange(256, dtype="u1")[:, None]
    q = ck.Quantized.from_blocks(data, format, (32 * 256, 32), scale=0.5)
    x = 2 ** np.arange(32, dtype="f4")
    expected = (values_of(q) * x).sum(1)
    for rows in (x[None], np.stack([x, x])):
        np.testing.assert_array_equal(ck.linear(rows, ck.pack_linear(q))[-1], expected)


@pytest.mark.parametrize("format", ["fp8_e4m3", pytest.param("mxfp8", marks=THOROUGH)])
@pytest.mark.parametrize("size", [1e-42, 1e-36, 1e-30, 1e30, 1e36, 3e38])
def test_e4m3_keeps_its_bound_for_tiny_and_huge_x(format, size):
    rng = np.random.default_rng(0)
    x = (rng.uniform(0.5, 1, (2, 64)) * size).astype("f4")
    q = ck.quantize(rng.uniform(0, 0.01, (33, 64)).astype("f4"), format)
    assert_close(ck.linear(x, ck.pack_linear(q)), ck.linear, x, q, algo="float_dot")


@pytest.mark.parametrize(("format", "granularity"), WEIGHTS)
def test_a_single_row_has_the_bits_that_it_has_in_a_batch(format, granularity):
    x, q = random_values((5, 512), "f4"), random_quantized((64, 512), format, **granularity)
    forms = [rearranged(q, ARRANGEMENTS[f"{side} a guard page"]) for side in ("before", "after")]
    for algo in legal_algorithms(ck.linear, x, q):
        expected = ck.linear(x, q, algo=algo)[3]
        for weight in (*forms, ck.pack_linear(q)):
            assert ck.linear(x[3], weight, algo=algo).tobytes() == expected.tobytes()


def test_bits_depend_on_neither_threads_nor_batch_nor_strides():
    x, q = random_values((150, 512), "f4"), random_quantized((300, 512), "q4_0")
    assert_same_bits_on_any_threads(ck.linear, x, q)
    whole = ck.linear(x, q)
    with ck.config(mode="reproducible", workspace_limit=20_000):
        for rows in (x, x[:1], x[:5], ARRANGEMENTS["strided"](x[:33])):
            assert ck.linear(rows, q).tobytes() == whole[: len(rows)].tobytes()


@pytest.mark.thorough
@pytest.mark.skipif(ck.machine().isa != "avx512", reason="it compares AVX-512 with AVX2")
def test_bits_do_not_depend_on_the_vector_width():
    script = """
        import numpy as np, cpukernels as ck
        x = np.random.default_rng(0).standard_normal((45, 256), np.float32)
        x[:, ::19] *= 9
        for format, algo in (("q8_0", "integer_dot"), ("q8_0", "float_dot"), ("mxfp8", None)):
            print(ck.linear(x[:5], ck.quantize(x, format), algo=algo).tobytes().hex())
    """
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi2"}
    assert run_python(script) == run_python(script, **avx2)


def test_an_activation_and_a_residual_that_is_out():
    x, q, out = (
        random_values((6, 64), "f4"),
        random_quantized((70, 64), "q4_0"),
        random_values((6, 70), "f4"),
    )
    expected = ck.silu(ck.linear(x, q) + out)
    ck.linear(x, q, residual=out, out=out, activation="silu")
    np.testing.assert_array_equal(out, expected)


def test_the_weight_is_never_expanded():
    x, q = random_values((8, 2048), "f4"), random_quantized((2048, 2048), "q4_0")
    for algo in ("integer_dot", "float_dot"):
        ck.linear(x, q, algo=algo)
        tracemalloc.start()
        ck.linear(x, q, algo=algo)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak + ck.explain(ck.linear, x, q, algo=algo).workspace < q.nbytes // 4
    assert ck.pack_linear(q).nbytes == q.nbytes


@pytest.mark.parametrize(("format", "granularity"), WEIGHTS)
def test_packed_pickles_and_saves_as_its_quantized(format, granularity, tmp_path):
    q = random_quantized((37, 45 if format in AFFINE else 512), format, **granularity)
    pickled = pickle.dumps(ck.pack_linear(q))
    assert b"cpukernels.ops" not in pickled
    packed = pickle.loads(pickled)
    np.testing.assert_array_equal(np.asarray(packed), values_of(q))
    ck.save_weights(tmp_path / "w.safetensors", {"w": packed})
    assert_same(ck.load_weights(tmp_path)["w"], q)


def test_bad_arguments_are_named():
    x, q = np.ones((2, 32), "f4"), random_quantized((4, 32), "fp8_e5m2")
    with pytest.raises(ValueError, match=r"linear: x has shape \(2, 31\) and weight \(4, 32\)"):
        ck.linear(x[:, 1:], q)
    with pytest.raises(ValueError, match=r"not integers; legal: float_dot"):
        ck.linear(x, q, algo="integer_dot")
    with pytest.raises(ValueError, match="the weight is quantised"):
        ck.linear(x, q, algo="packed")
    for op in (ck.pack_linear, lambda weight: ck.linear(x, weight)):
        with pytest.raises(ValueError, match=r"linear: weight has shape \(32,\)"):
            op(random_quantized((32,), "q8_0"))
