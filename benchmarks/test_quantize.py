import numpy as np
import pytest

import cpukernels as ck
from cpukernels.tuning.calls import random_array

ROUNDS = {"rounds": 9, "warmup_rounds": 1}
WEIGHT = random_array((1536, 576), np.float32)


@pytest.mark.parametrize("algo", ck.algorithms(ck.convert))
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_each_algorithm_of_convert(benchmark, dtype, algo):
    benchmark.group = "each algorithm of convert"
    result = benchmark.pedantic(ck.convert, (WEIGHT, dtype), {"algo": algo}, **ROUNDS)
    assert result.tobytes() == WEIGHT.astype(dtype).tobytes()


@pytest.mark.parametrize("algo", ck.algorithms(ck.quantize))
@pytest.mark.parametrize("format", ["int8", "q8_0", "q4_0"])
@pytest.mark.parametrize("op", [ck.quantize, ck.dequantize], ids=lambda op: op.__name__)
def test_each_algorithm_of_quantize_and_dequantize(benchmark, op, format, algo):
    benchmark.group = f"each algorithm of {op.__name__}"
    arguments = (WEIGHT, format) if op is ck.quantize else (ck.quantize(WEIGHT, format),)
    result = benchmark.pedantic(op, arguments, {"algo": algo}, **ROUNDS)
    values = ck.dequantize(result) if op is ck.quantize else result
    np.testing.assert_allclose(values, WEIGHT, atol=np.abs(WEIGHT).max() / 8)


@pytest.mark.parametrize("algo", ["integer_dot", "float_dot"])
@pytest.mark.parametrize("rows", [1, 4, 128])
def test_each_algorithm_of_a_quantised_linear(benchmark, rows, algo):
    x, q = random_array((rows, 576), np.float32, 1), ck.quantize(WEIGHT, "q4_0")
    benchmark.group = f"linear, q4_0, {rows} rows"
    result = benchmark.pedantic(ck.linear, (x, ck.pack_linear(q)), {"algo": algo}, **ROUNDS)
    np.testing.assert_allclose(result, x @ ck.dequantize(q).T, atol=np.abs(result).max() / 50)


@pytest.mark.parametrize("algo", ["integer_dot", "float_dot"])
def test_each_algorithm_of_a_quantised_moe(benchmark, algo):
    x, q = (
        random_array((32, 256), np.float32),
        ck.quantize(random_array((8, 256, 256), "f4"), "q4_0"),
    )
    routed = x, *ck.moe_route(x[:, :8], 2)
    benchmark.group = "moe, q4_0"
    result = benchmark.pedantic(ck.moe, (*routed, q, q, q), {"algo": algo}, **ROUNDS)
    expected = ck.moe(*routed, *[ck.dequantize(q)] * 3)
    np.testing.assert_allclose(result, expected, atol=np.abs(result).max() / 20)


@pytest.mark.parametrize("algo", ["byte_dot", "packed"])
def test_each_algorithm_of_int8_matmul(benchmark, algo):
    a, b = (random_array((512, 512), np.int8, seed) for seed in (0, 1))
    benchmark.group = "matmul, int8 into int32"
    result = benchmark.pedantic(ck.matmul, (a, b), {"dtype": np.int32, "algo": algo}, **ROUNDS)
    np.testing.assert_array_equal(result, a.astype(np.float64) @ b)
