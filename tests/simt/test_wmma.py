import numpy as np
import pytest
from numba import float32

from cpukernels import simt
from cpukernels.simt import cuda, wmma
from cpukernels.testing.strategies import random_values

A, B = (random_values((32, 32), "f2", seed) for seed in (1, 2))


@cuda.jit
def accumulate(a, b, c):
    row, col = 16 * cuda.threadIdx.y, 16 * cuda.blockIdx.x
    total = wmma.load(c, row, col)
    for k in range(0, a.shape[1], 16):
        total = wmma.mma(wmma.load(a, row, k), wmma.load(b, k, col), total)
    wmma.store(c, row, col, total)


@pytest.mark.parametrize(("device", "lanes"), [("h100", 32), ("mi250", 64)])
def test_products_accumulate_in_float32(device, lanes):
    c = random_values((32, 32), "f4")
    expected = A.astype("f8") @ B + c
    report = simt.run(accumulate, 2, (lanes, 2), A, B, c, device=device)
    assert not report.findings
    assert report.counters["flops"] == 2 * 32**3
    np.testing.assert_allclose(c, expected, atol=2e-6)


@cuda.jit
def load_at(a, row, col, step):
    wmma.load(a, row + step * cuda.threadIdx.x, col)


@pytest.mark.parametrize(
    ("threads", "place", "kind", "message"),
    [
        (16, (0, 0, 0), "mask", "without the rest of its warp"),
        (32, (0, 0, -1), "mask", "another tile"),
        (32, (17, 0, 0), "out_of_bounds", "outside axis 0"),
        (32, (0, 24, 0), "out_of_bounds", "outside axis 1"),
        (32, (0, 4, 0), "out_of_bounds", "not aligned"),
    ],
)
def test_misuse_is_a_finding(threads, place, kind, message):
    [finding] = simt.run(load_at, 1, threads, A, *place).findings
    assert finding.kind == kind
    assert message in finding.message


def test_a_missing_barrier_is_a_race():
    @cuda.jit
    def racy(out):
        tile = cuda.shared.array((16, 16), float32)
        if cuda.threadIdx.y == 0:
            wmma.store(tile, 0, 0, wmma.fill(1))
        else:
            wmma.store(out, 0, 0, wmma.load(tile, 0, 0))

    report = simt.run(racy, 1, (32, 2), np.zeros((16, 16), "f4"))
    assert "race" in {each.kind for each in report.findings}


def test_wrong_types_are_refused_with_the_line():
    wide, c = A.astype("f4"), np.zeros((32, 32), "f4")
    for args, message in [
        ((wide, B, c), "first argument must be a fragment of float16, not one of float32"),
        ((A, B, A), "third argument must be a fragment of float32"),
        ((A, B, c.astype("f8")), "float16 and float32, not float64"),
        ((A, B, c[0]), "two dimensions"),
    ]:
        with pytest.raises(simt.CompileError, match=rf"test_wmma.py:\d+: .*{message}"):
            accumulate[2, (32, 2)](*args)
    with pytest.raises(ValueError, match="contiguous rows"):
        accumulate[2, (32, 2)](A, np.asfortranarray(B), c)
