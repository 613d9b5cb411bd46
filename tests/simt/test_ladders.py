"""Every rung is right on ragged sizes, has no finding (which would raise), and buys something."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cpukernels import simt
from cpukernels.simt import cuda, kernels
from cpukernels.simt.kernels.climbing import climb
from cpukernels.simt.kernels.ladders import LADDERS
from cpukernels.testing.strategies import arrays, random_values, sizes

H100 = json.loads(Path(__file__).with_name("ladders-h100.json").read_text())
few = settings(max_examples=settings().max_examples // 5)
devices = st.sampled_from(["h100", "mi250"])


def every_rung(name, device, *args, **options):
    for algo in LADDERS[name].rungs:
        with simt.config(device=device):
            result = getattr(kernels, name)(*args, algo=algo, **options)
        yield algo, result


def as_seen_by(algo, *operands):
    return [x.astype("f2" if algo == "wmma" else "f4").astype("f8") for x in operands]


@few
@given(st.data(), devices, sizes(), sizes(high=20), sizes())
def test_gemm(data, device, m, k, n):
    a, b = data.draw(arrays((m, k), "f4")), data.draw(arrays((k, n), "f4"))
    for algo, result in every_rung("gemm", device, a, b):
        assert_allclose(result, np.matmul(*as_seen_by(algo, a, b)), atol=1e-5, err_msg=algo)


def check_convolution(device, x, weight, padding):
    space = x.ndim - 2
    for algo, result in every_rung(f"conv{space}d", device, x, weight, padding=padding):
        images, filters = as_seen_by(algo, x, weight)
        images = np.pad(images, [(0, 0)] * 2 + [(padding, padding)] * space)
        expected = [[scipy.signal.correlate(i, f, "valid")[0] for f in filters] for i in images]
        assert_allclose(result, expected, atol=5e-5, err_msg=algo)


@few
@given(st.data(), devices, st.sampled_from([2, 3]), st.integers(0, 2))
def test_convolutions(data, device, space, padding):
    n, c, k = (data.draw(st.integers(1, high)) for high in (2, 2, 18 if space == 2 else 5))
    taps = [data.draw(st.integers(1, 3)) for _ in range(space)]
    lengths = [data.draw(sizes(3, high)) for high in (6, 34, 34)[-space:]]
    x, weight = (data.draw(arrays(shape, "f4")) for shape in ((n, c, *lengths), (k, c, *taps)))
    check_convolution(device, x, weight, padding)


@pytest.mark.parametrize("shapes", [((35, 41), (11, 11)), ((6, 11, 35), (5, 5, 5))])
def test_the_largest_filters_fit_the_patch(shapes):
    check_convolution("h100", *(random_values((1, 1, *each), "f4") for each in shapes), 1)


@few
@given(st.data(), devices, sizes(), sizes())
def test_transpose(data, device, rows, cols):
    x = data.draw(arrays((rows, cols), "f4", special=True))
    for algo, result in every_rung("transpose", device, x):
        assert_array_equal(result, x.T, algo)


@given(st.data(), devices, sizes(1, 260) | st.integers(1000, 3000))
def test_reductions_and_activations(data, device, n):
    x, up = (data.draw(arrays((n,), "f4", special=True)) for _ in range(2))
    name = data.draw(st.sampled_from(["sum", "max", "relu", "sigmoid", "swiglu"]))
    with np.errstate(invalid="ignore"):
        sigmoid = scipy.special.expit(x.astype("f8"))
        expected = {
            "sum": x.sum(dtype="f8"),
            "max": x.max(),
            "relu": np.maximum(x, 0),
            "sigmoid": sigmoid,
            "swiglu": x * sigmoid * up,
        }[name]
    for algo, result in every_rung(name, device, *((x, up) if name == "swiglu" else (x,))):
        assert_allclose(result, expected, 1e-6, 1e-7 * n * (name == "sum"), err_msg=algo)


@few
@given(st.data(), devices, sizes(), sizes(1, 140))
def test_softmax(data, device, rows, cols):
    x = data.draw(arrays((rows, cols), "f4")) * 10 + 500
    for algo, result in every_rung("softmax", device, x):
        assert_allclose(
            result, scipy.special.softmax(x.astype("f8"), -1), 2e-5, 1e-37, err_msg=algo
        )


@few
@given(st.data(), devices, sizes(high=40), sizes(high=70), st.sampled_from([0, 1, 3, 8]))
def test_images(data, device, rows, cols, radius):
    rgb, x = data.draw(arrays((rows, cols, 3), "u1")), data.draw(arrays((rows, cols), "f4"))
    for algo, result in every_rung("greyscale", device, rgb):
        assert_allclose(result, rgb @ [0.299, 0.587, 0.114], atol=0.51, err_msg=algo)
    expected = scipy.ndimage.uniform_filter(x.astype("f8"), 2 * radius + 1, mode="nearest")
    for algo, result in every_rung("blur", device, x, radius):
        assert_allclose(result, expected, atol=1e-5, err_msg=algo)


@few
@given(st.data(), devices, sizes(high=600), st.sampled_from(["u1", "i2", "f2", "i4", "f4"]))
def test_sort(data, device, n, dtype):
    x = data.draw(arrays((n,), dtype, special=True))
    for algo, result in every_rung("sort", device, x):
        assert_array_equal(result, np.sort(x), algo, strict=True)


@pytest.mark.parametrize(
    "x",
    [
        np.array([1.5, -np.nan, -np.inf, np.nan, -2, np.inf, 0], ">f8"),
        np.array([2**63 - 1, -(2**63), 0, -1]),
        np.array([2**64 - 1, 2**63, 0, 5], np.uint64),
        np.array([True, False, True]),
    ],
)
def test_sort_of_extremes(x):
    for algo, result in every_rung("sort", "h100", x):
        assert_array_equal(result, np.sort(x), algo)


def test_the_scan_carries_from_one_piece_to_the_next():
    counts = np.random.default_rng(0).integers(0, 256, (2, 700), np.int32)
    sums, totals = counts.copy(), np.empty(2, np.int32)
    kernels.sorting.scan[2, 256](sums, totals)
    assert_array_equal(sums, counts.cumsum(1) - counts)
    assert_array_equal(totals, counts.sum(1))


@functools.cache
def climbed(label):
    name, algo = label.split()
    return climb(LADDERS[name], algo, LADDERS[name].size)


# A rung, the one above it, a counter, and the most that is left of it.
GAINS = [
    ("gemm", "naive", "shared", "global_load_requests", 1 / 16),
    ("gemm", "shared", "registers", "shared_load_wavefronts", 1 / 4),
    ("gemm", "registers", "warp_tiled", "shared_load_wavefronts", 3 / 8),
    ("gemm", "warp_tiled", "wmma", "shared_load_wavefronts", 1 / 4),
    ("conv2d", "naive", "shared", "global_load_sectors", 1 / 6),
    ("conv2d", "shared", "coalesced", "global_load_sectors", 1 / 3),
    ("conv2d", "shared", "coalesced", "global_store_sectors", 1 / 8),
    ("conv2d", "coalesced", "wmma", "global_load_requests", 1 / 16),
    ("conv3d", "naive", "shared", "global_load_sectors", 0.36),
    ("conv3d", "shared", "registers", "shared_load_requests", 1 / 4),
    ("transpose", "naive", "shared", "global_store_sectors", 1 / 8),
    ("transpose", "shared", "padded", "shared_load_conflicts", 0),
    ("transpose", "shared", "swizzled", "shared_load_conflicts", 0),
    *(
        gain
        for name in ("sum", "max")
        for gain in (
            (name, "naive", "branchless", "divergent_branches", 0),
            (name, "branchless", "shuffle", "barriers", 1 / 4),
            (name, "shuffle", "vector", "global_load_requests", 1 / 4),
        )
    ),
    *(
        gain
        for name in ("relu", "sigmoid", "swiglu")
        for gain in (
            (name, "naive", "coalesced", "global_load_sectors", 1 / 8),
            (name, "coalesced", "vector", "global_store_requests", 1 / 4),
        )
    ),
    ("softmax", "naive", "shared", "global_load_sectors", 1 / 8),
    ("softmax", "shared", "shuffle", "barriers", 0),
    ("greyscale", "naive", "tiled", "global_load_sectors", 1 / 3),
    ("blur", "naive", "tiled", "global_load_requests", 1 / 8),
    ("sort", "bitonic", "radix", "global_load_sectors", 1 / 4),
]


@pytest.mark.parametrize(("name", "lower", "upper", "counter", "share"), GAINS)
def test_what_a_rung_buys(name, lower, upper, counter, share):
    before, after = (climbed(f"{name} {algo}") for algo in (lower, upper))
    assert before.is_right
    assert after.is_right
    assert before.counters[counter] > 0
    assert after.counters[counter] <= share * before.counters[counter]
    assert before.counters["float64_flops"] == after.counters["float64_flops"] == 0


def test_swizzling_needs_no_more_memory():
    labels = ("transpose shared", "transpose padded", "transpose swizzled")
    assert [climbed(x).reports[0].block_shared_bytes for x in labels] == [4096, 4224, 4096]


def test_every_rung_but_wmma_was_right_on_the_gpu():
    rungs = {f"{name} {algo}" for name, x in LADDERS.items() for algo in x.rungs if algo != "wmma"}
    assert {label for label, rung in H100["rungs"].items() if rung["right"]} == rungs


# The compiler merges shared loads, and drops a load whose value is always multiplied by 0.
COMPILED_AWAY = {"gemm shared": "shared_load", "sort radix": "global_load"}


@pytest.mark.parametrize("label", H100["rungs"])
def test_requests_and_sectors_are_the_gpu_s(label):
    recorded, counters = H100["rungs"][label]["counters"], climbed(label).counters
    names = [
        name
        for name in recorded
        if name.endswith(("requests", "sectors", "load_wavefronts", "load_conflicts"))
        and not name.startswith(COMPILED_AWAY.get(label, " "))
    ]
    assert {name: counters[name] for name in names} == {name: recorded[name] for name in names}


def test_the_model_ranks_rungs_as_the_gpu_does():
    times = {label: H100["microseconds"][label] for label in H100["rungs"]}
    pairs = [
        (fast, slow)
        for fast in times
        for slow in times
        if fast.split()[0] == slow.split()[0] and 1.1 * times[fast] <= times[slow]
    ]
    wrong = [(a, b) for a, b in pairs if climbed(a).microseconds >= climbed(b).microseconds]
    assert (len(pairs), wrong) == (42, [("sum branchless", "sum shuffle")])


def test_the_stated_error_of_registers_on_the_rungs():
    real = np.array([rung["registers"] for rung in H100["rungs"].values()])
    estimates = [max(each.registers for each in climbed(x).reports) for x in H100["rungs"]]
    errors = abs(estimates - real)
    assert (round(100 * np.mean(errors / real)), errors.max()) == (15, 24)


ONES = np.ones((1, 1, 4, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kernels.relu([1], algo="fast"), ValueError, "naive, coalesced, vector"),
        (lambda: kernels.relu([1j]), TypeError, "complex"),
        (lambda: kernels.sum(np.ma.array([1])), TypeError, "masked"),
        (lambda: kernels.max([]), ValueError, "at least one"),
        (lambda: kernels.softmax(1), ValueError, "one axis"),
        (lambda: kernels.transpose([1]), ValueError, "2 axes"),
        (lambda: kernels.gemm([[1, 2]], [[1]]), ValueError, "2 columns"),
        (lambda: kernels.conv2d(ONES, np.ones((1, 2, 1, 1))), ValueError, "2 channels"),
        (lambda: kernels.conv2d(ONES, np.ones((1, 1, 5, 1))), ValueError, "no more than"),
        (lambda: kernels.conv2d(ONES, np.ones((1, 1, 12, 1)), padding=9), ValueError, "11 taps"),
        (lambda: kernels.conv2d(ONES, ONES, padding=1.0), TypeError, "integer"),
        (lambda: kernels.blur([[1]], 9), ValueError, "0 to 8"),
        (lambda: kernels.greyscale(np.ones((2, 3))), TypeError, "uint8"),
        (lambda: kernels.greyscale(np.ones((2, 4), "u1")), ValueError, "3"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_quad_must_be_aligned_whole_and_float32():
    @cuda.jit
    def move(x, out, i):
        kernels.store4(out, 0, kernels.load4(x, i))

    x, out = np.arange(10, dtype="f4"), np.zeros(4, "f4")
    move[1, 1](x, out, 4)
    assert out.tolist() == [4, 5, 6, 7]
    for i in (2, 8):
        assert [each.kind for each in simt.run(move, 1, 1, x, out, i).findings] == ["out_of_bounds"]
    with pytest.raises(TypeError, match="float32"):
        move[1, 1](x.astype("f8"), out, 0)
    with pytest.raises(ValueError, match="contiguous"):
        move[1, 1](cuda.to_device(x)[::2], out, 0)
