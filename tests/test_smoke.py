"""One small, ragged case of each family against NumPy: few enough kernels for an emulator."""

import os

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import cpukernels as ck
from cpukernels.jit.target import LEVELS, TARGET
from cpukernels.tuning.assembly import loops_of


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def close(result, expected, tolerance=1e-5):
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.skipif("EXPECTED_LEVEL" not in os.environ, reason="only an emulated CPU is known")
def test_the_system_tells_which_instructions_an_arm_cpu_has():
    assert TARGET.level == LEVELS["aarch64"][os.environ["EXPECTED_LEVEL"]]


def test_matmul():
    a, b = normal(97, 150), normal(150, 83)
    with ck.config(threads=2):
        close(ck.matmul(a, b, algo="packed"), a @ b)
    close(ck.matmul(a, b.astype(np.float16), algo="packed"), a @ b.astype(np.float16))


def test_the_tile_keeps_its_sums_in_registers():
    loop, *_ = loops_of(lambda: ck.matmul(normal(97, 150), normal(150, 83), algo="packed"))
    assert loop.is_tile
    assert loop.vector_bytes == ck.machine().vector_bytes
    assert not loop.spills


def test_elementwise():
    x = normal(5, 37)
    close(
        ck.fuse(lambda x: ck.tanh(x) + ck.exp(x) * ck.sin(x))(x), np.tanh(x) + np.exp(x) * np.sin(x)
    )


def test_reductions():
    x = normal(21, 37)
    close(ck.sum(x, 0), x.sum(0))
    assert (ck.argmax(x, 1) == x.argmax(1)).all()


def test_norms():
    x = normal(5, 137)
    close(ck.softmax(x), softmax(x))
    close(ck.rms_norm(x), x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6))


def test_transpose():
    x = normal(37, 43)
    assert (ck.transpose(x) == x.T).all()


def test_images():
    image = (abs(normal(9, 43, 3)) * 50).astype(np.uint8)
    assert abs(ck.greyscale(image) - image @ [0.299, 0.587, 0.114]).max() < 0.51
    x = normal(1, 2, 8, 22)
    assert (ck.max_pool2d(x, 2) == x.reshape(1, 2, 4, 2, 11, 2).max((3, 5))).all()


def test_attention():
    q, k, v = normal(2, 19, 24), normal(2, 33, 24), normal(2, 33, 10)
    expected = softmax(q @ k.mT / np.sqrt(24)) @ v
    close(ck.attention(q, k, v, algo="flash"), expected)
    close(ck.attention(q[:, :1], k, v, algo="decode"), expected[:, :1])


def test_convolution():
    x, weight = normal(1, 9, 11, 13), normal(21, 9, 3, 3)
    windows = sliding_window_view(x, (3, 3), (2, 3))
    close(ck.conv2d(x, weight), np.einsum("nchwij,ocij->nohw", windows, weight))


def test_sort():
    x = normal(1500)
    assert (ck.sort(x) == np.sort(x)).all()


def test_indexing():
    x = normal(101)
    assert (ck.compress(x > 0, x) == x[x > 0]).all()
    assert (ck.take(x, [5, -1, 5]) == x[[5, -1, 5]]).all()


def test_experts():
    x, weights = normal(7, 20), normal(2, 19, 20)
    expected = np.concatenate([x[:3] @ weights[0].T, x[3:] @ weights[1].T])
    close(ck.grouped_linear(x, weights, [3, 4]), expected)


def test_low_precision():
    for rows, format in (1, "q4_0"), (7, "q4_0"), (7, "q8_0"):
        x, weight = normal(rows, 64), ck.quantize(normal(19, 64), format)
        y = ck.linear(x, ck.pack_linear(weight), algo="integer_dot")
        close(y, x @ ck.dequantize(weight).T, 2e-2)
    weight = ck.quantize(normal(19, 64), "fp8_e4m3", axis=0)
    close(ck.linear(x, weight), x @ ck.dequantize(weight).T)
    a = (30 * normal(9, 40)).astype(np.int8)
    assert (ck.matmul(a, a.T, dtype=np.int32, algo="byte_dot") == a.astype(int) @ a.T).all()
