import copy
import pickle
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.memory import ARRANGEMENTS, guarded
from cpukernels.testing.quantized import codes_of, spread, values_of
from cpukernels.testing.strategies import arrangements, arrays, random_values, sizes
from tests.ops.quantize.weights import (
    AFFINE,
    BLOCK,
    CODES,
    GGUF,
    assert_same,
    block_size,
    gguf_type,
    random_quantized,
    rearranged,
)
from tests.support.checks import assert_same_bits_on_any_threads, check, run_python

WRITABLE = (*AFFINE, *GGUF, "mxfp4", "mxfp8")


def hard_blocks():
    """Sizes from subnormal to near overflow, ties, constants, zeros, and opposite extremes."""
    x = random_values((6, 400, 32), "f4")
    x[0] *= np.logspace(-44, 4, 400, dtype="f4")[:, None]
    x[1] = np.round(x[1] * 4) / 2
    x[1, :, :2] = [[8, -8], [-16, 16], [127, 1], [-63.5, 0.25]] * 100
    x[2] = x[2, :, :1]
    x[3] = np.abs(x[3]) + 3
    x[4, 0], x[4, 1], x[4, 2, :2] = 0, 1e-45, [127, 0.5 - 2.0**-25]
    return x


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("format", GGUF)
def test_gguf_formats_have_the_bytes_of_the_gguf_package(format):
    x = hard_blocks()
    q, expected = ck.quantize(guarded(x), format), gguf.quantize(x, gguf_type(format))
    assert (q.format, q.shape, q.nbytes, q.scale) == (format, x.shape, expected.nbytes, None)
    # Where the scale's reciprocal overflows, the package casts NaN, with a result left to the CPU.
    defined = np.abs(x).max(-1) > 1e-35
    np.testing.assert_array_equal(q.data[defined], expected[defined])
    np.testing.assert_array_equal(ck.dequantize(q), gguf.dequantize(expected, gguf_type(format)))


@pytest.mark.parametrize(
    ("format", "element"), [("mxfp4", ml_dtypes.float4_e2m1fn), ("mxfp8", ml_dtypes.float8_e4m3fn)]
)
def test_microscaling_follows_the_specification(format, element):
    x, info = hard_blocks(), ml_dtypes.finfo(element)
    x[5] *= 1e37
    largest = np.abs(x).max(-1, keepdims=True).clip(2.0**-149)
    scale = 2.0 ** np.maximum(np.frexp(largest)[1] - info.maxexp, -127)
    elements = np.clip(x / scale, float(info.min), float(info.max)).astype(element)
    q = ck.quantize(x, format)
    np.testing.assert_array_equal(2.0 ** (q.data[..., :1] - 127.0), scale)
    np.testing.assert_array_equal(ck.dequantize(q), elements.astype("f8") * scale)
    nan = ck.Quantized.from_blocks(b"\xff" + bytes(q.data.shape[-1] - 1), format, (32,))
    assert np.isnan(ck.dequantize(nan)).all()


@pytest.mark.parametrize("format", BLOCK)
def test_blocks_dequantize_exactly_from_anywhere_in_memory(format):
    size = block_size(format)
    for shape in [(size,), (0, size), (3, 0), (17, size), (2, 3, 27 * size)]:
        q = random_quantized(shape, format)
        for name in ("before a guard page", "after a guard page", "unaligned", "strided"):
            moved, expected = rearranged(q, ARRANGEMENTS[name]), values_of(q)
            check(ck.dequantize, moved, expected=expected, dtype="f4", arrange_out=guarded)
    for dtype in ("float16", "bfloat16", "float64"):
        assert ck.dequantize(q, dtype).tobytes() == values_of(q).astype(dtype).tobytes()


def expected_codes(x, q):
    dtype, low, high = CODES[q.format]
    scale, zero = (spread(each, q.shape, q.axis, q.block) for each in (q.scale, q.zero_point))
    steps = x.astype(np.float32) / scale
    return np.clip(steps if "fp8" in q.format else np.rint(steps) + zero, low, high).astype(dtype)


@st.composite
def granularities(draw, ndim):
    if not ndim or draw(st.integers(0, 4)) == 0:
        return {}
    return {"axis": draw(st.integers(-ndim, ndim - 1)), "block": draw(st.none() | sizes(1, 70))}


@pytest.mark.parametrize("format", AFFINE)
@given(data=st.data())
def test_affine_formats_follow_quantize_linear_at_every_granularity(format, data):
    shape = data.draw(st.lists(sizes(0, 40), max_size=3).map(tuple))
    x = data.draw(arrays(shape, data.draw(st.sampled_from(["float32", "bfloat16"]))))
    options = data.draw(granularities(len(shape)))
    fitted = ck.quantize(x, format, **options)
    given = {"scale": fitted.scale * 0.7}  # so that some values are clipped
    if "int" in format:
        given["zero_point"] = random_values(fitted.scale.shape, "u1") % 5
    for algo in ck.algorithms(ck.quantize):
        for extra in ({}, given):
            q = ck.quantize(x, format, algo=algo, **options, **extra)
            assert codes_of(q).tobytes() == expected_codes(x, q).tobytes()
            for key, value in extra.items():
                np.testing.assert_array_equal(getattr(q, key), value)
    arrange = data.draw(arrangements)
    check(
        ck.dequantize,
        rearranged(q, arrange),
        expected=values_of(q),
        dtype="f4",
        arrange_out=arrange,
    )


@pytest.mark.parametrize("format", AFFINE)
@pytest.mark.parametrize(
    ("options", "cells"),
    [
        ({}, lambda x: x.reshape(-1)),
        ({"axis": 0}, lambda x: x),
        ({"axis": 1}, lambda x: x.T),
        ({"block": 50}, lambda x: x.reshape(90, 3, 50)),
        ({"axis": 0, "block": 45}, lambda x: x.reshape(2, 45, 150).swapaxes(1, 2)),
    ],
)
def test_default_scales_just_cover_the_values(format, options, cells):
    x = random_values((90, 150), "f4") + 0.5
    q, top = ck.quantize(x, format, **options), CODES[format][2]
    low, high = cells(x).min(-1).clip(max=0), cells(x).max(-1).clip(min=0)
    width = high - low if format == "uint8" else np.maximum(high, -low)
    np.testing.assert_allclose(q.scale, width / top, rtol=2e-7)
    assert (q.zero_point == (np.rint(-low / q.scale) if format == "uint8" else 0)).all()
    assert codes_of(q).tobytes() == expected_codes(x, q).tobytes()
    np.testing.assert_array_equal(ck.dequantize(q), values_of(q))


def test_ties_round_to_even_before_the_zero_point_is_added():
    q = ck.quantize([0.5, 1.5, 2.5, -0.5, -1.5, 1e30, -1e30], "int8", scale=1, zero_point=1)
    assert q.data.tolist() == [1, 3, 3, 1, -1, 127, -128]
    assert ck.quantize([1, -2, 7], "int4", scale=1).data.tolist() == [0xE1, 0x07]


@pytest.mark.parametrize("format", WRITABLE)
def test_zeros_and_tiny_values_give_no_nan_and_others_are_refused(format):
    x = np.zeros((3, 64), "f4")
    for tiny in (0, 1e-45, 1e-38):
        assert (np.abs(ck.dequantize(ck.quantize(x + np.float32(tiny), format))) <= 2 * tiny).all()
    for bad in (np.nan, np.inf, -np.inf):
        x[2, 37] = bad
        for options in ({}, {"scale": 1.0}) if format in AFFINE else ({},):
            with pytest.raises(ValueError, match="quantize: x must be finite"):
                ck.quantize(x, format, **options)


@pytest.mark.parametrize("format", GGUF)
def test_a_scale_beyond_float16_is_refused(format):
    with pytest.raises(ValueError, match=f"too large for {format}"):
        ck.quantize(np.full(32, 1e7, "f4"), format)


def test_threads_change_no_bit():
    x = random_values((300, 992), "f4")
    for format, options in (("q4_0", {}), ("uint8", {"block": 100}), ("int4", {"axis": 1})):
        with ck.config(threads=1):
            alone = ck.quantize(x, format, **options)
        with ck.config(threads=3):
            assert ck.explain(ck.quantize, x, format, **options).threads == 3
            assert_same(ck.quantize(x, format, **options), alone)
        assert_same_bits_on_any_threads(ck.dequantize, alone)


@pytest.mark.parametrize("format", ["q5_1", "uint8", "int4", "fp8_e4m3"])
def test_quantized_pickles_by_its_public_name_and_cannot_be_changed(format):
    q = random_quantized((5, 64), format, block=32)
    assert b"cpukernels.formats" not in pickle.dumps(q)
    assert_same(pickle.loads(pickle.dumps(q)), q)
    assert_same(copy.deepcopy(q), q)
    assert not q.data.flags.writeable
    with pytest.raises(AttributeError, match="shape cannot be set"):
        q.shape = (500, 64)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"format": "int3"}, ValueError, "format must be one of int8, .*'int3'"),
        ({"format": ["int8"]}, ValueError, "format must be"),
        ({"format": "q4_k", "x": np.ones(256)}, ValueError, "q4_k can only be read"),
        ({"format": "q8_0", "x": np.ones(33)}, ValueError, r"blocks of 32 .* shape \(33,\)"),
        ({"format": "q8_0", "axis": 0}, ValueError, "got axis=0"),
        ({"format": "q8_0", "scale": 1.0}, ValueError, "takes no scale"),
        ({"x": np.ones(3, complex)}, TypeError, "x has dtype complex128"),
        ({"x": None}, TypeError, "x has dtype object"),
        ({"x": [1e300]}, ValueError, "finite as float32"),
        ({"axis": 2}, ValueError, "axis 2 is out of bounds"),
        ({"axis": 1.0}, TypeError, "axis must be an integer"),
        ({"block": True}, TypeError, "block must be an integer"),
        ({"block": 0}, ValueError, "block must be from 1"),
        ({"block": 10**30}, ValueError, "block must be from 1"),
        ({"scale": 0}, ValueError, "scale must be finite and not 0"),
        ({"scale": 1e39}, ValueError, "scale must be finite"),
        ({"scale": "1"}, TypeError, "scale has dtype"),
        ({"scale": [1, 2], "axis": 1}, ValueError, r"scale has shape \(2,\), .* needs \(32,\)"),
        ({"zero_point": 1}, ValueError, "needs a scale"),
        ({"scale": 1, "zero_point": 128}, ValueError, "from -128 to 127"),
        ({"scale": 1, "zero_point": 0.5}, ValueError, "whole number"),
        ({"format": "fp8_e5m2", "scale": 1, "zero_point": 1}, ValueError, "must be 0"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=f"quantize: .*{message}"):
        ck.quantize(**{"x": np.ones((2, 32), "f4"), "format": "int8"} | changes)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((bytes(35), "q8_0", (32,)), ValueError, "data has 35 bytes, .* needs 34"),
        ((np.zeros(34), "q8_0", (32,)), TypeError, "data has dtype float64"),
        ((bytes(34), "q8_0", (-1, -32)), ValueError, "no array has the shape"),
        ((bytes(34), "q8_0", (32.0,)), TypeError, "shape must be a tuple of integers"),
        ((bytes(32), "int8", (32,)), ValueError, "needs a scale"),
    ],
)
def test_from_blocks_refuses_data_that_does_not_fit(arguments, error, message):
    with pytest.raises(error, match=f"Quantized.from_blocks: .*{message}"):
        ck.Quantized.from_blocks(*arguments)


def test_dequantize_names_bad_arguments():
    with pytest.raises(TypeError, match="dequantize: q must be a Quantized, got ndarray"):
        ck.dequantize(np.ones(3))
    with pytest.raises(TypeError, match="dequantize: dtype is int32"):
        ck.dequantize(ck.quantize([1.0], "int8"), np.int32)


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="other systems promise any amount of memory")
def test_an_impossible_allocation_raises_memory_error_and_nothing_is_written(tmp_path):
    """The codes are mapped, and their values, or int4's bytes, exceed a limit on the heap."""
    printed = run_python(f"""
        import resource, psutil, cpukernels as ck
        from tests.support.memory import sparse_file
        limit = psutil.Process().memory_info().data + (1 << 30)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        data = sparse_file({str(tmp_path / "codes")!r}, 9 << 28, "u1")
        out = sparse_file({str(tmp_path / "out")!r}, 9 << 29, "f2")
        out[0] = 7
        blocks = ck.Quantized.from_blocks(data, "q4_0", 1 << 32)
        nibbles = ck.Quantized.from_blocks(data, "int4", out.shape, scale=1)
        for q, given in ((blocks, None), (nibbles, None), (nibbles, out)):
            try:
                ck.dequantize(q, "f2", out=given)
            except MemoryError:
                print(out[0])
    """)
    assert printed.split() == ["7.0"] * 3
