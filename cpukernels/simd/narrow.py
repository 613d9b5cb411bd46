"""The 16-bit floats, which are stored as bits and computed on as float32."""

from typing import Any

from llvmlite import ir

from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import Value, emit, traced, value_of
from cpukernels.jit.types import llvm_type
from cpukernels.simd.arithmetic import select
from cpukernels.simd.convert import bitcast, cast

_EXPONENT = 0x7F800000  # of a float32
_REBIAS = (127 - 15) << 23  # from float16's exponent bias to float32's


def _half(lanes: int | None) -> Any:
    return ir.HalfType() if lanes is None else ir.VectorType(ir.HalfType(), lanes)


@traced
def widen(bits: Value, element: str) -> Any:
    """The float32 that the uint16 `bits` of a float16 or bfloat16 stand for."""
    if element == "bfloat16":
        return bitcast(cast(bits, "uint32") << 16, "float32")
    if not TARGET.converts_float16:  # LLVM would call a routine that is not linked
        return widen_float16_with_integers(bits)
    half = emit.builder.bitcast(bits.llvm, _half(bits.lanes))
    single = emit.builder.fpext(half, llvm_type("float32", bits.lanes))
    return value_of("float32", bits.lanes, single)


@traced
def narrow(x: Value, element: str) -> Any:
    """The uint16 bits of the float16 or bfloat16 nearest to a float32, ties to even."""
    if element == "bfloat16":
        bits = bitcast(x, "uint32")
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return cast(select(x != x, bits | 0x400000, rounded) >> 16, "uint16")
    if not TARGET.converts_float16:
        return narrow_float16_with_integers(x)
    half = emit.builder.fptrunc(x.llvm, _half(x.lanes))
    return value_of("uint16", x.lanes, emit.builder.bitcast(half, llvm_type("uint16", x.lanes)))


@traced
def widen_float16_with_integers(bits: Value) -> Any:
    """`widen` for a CPU that has no instruction for it."""
    wide = cast(bits, "int32")
    sign, magnitude = (wide & 0x8000) << 16, wide & 0x7FFF
    normal = select(magnitude >= 0x7C00, (magnitude << 13) | _EXPONENT, (magnitude << 13) + _REBIAS)
    subnormal = bitcast(cast(magnitude, "float32") * 2.0**-24, "int32")
    return bitcast(select(magnitude < 0x400, subnormal, normal) | sign, "float32")


@traced
def narrow_float16_with_integers(x: Value) -> Any:
    """`narrow` for a CPU that has no instruction for it."""
    size = abs(x)
    bits, sign = bitcast(size, "int32"), (bitcast(x, "int32") >> 16) & 0x8000
    normal = (bits - _REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Floats from 0.5 to 1 lie 2**-24 apart, as float16's subnormals do: the addition rounds.
    subnormal = bitcast(size + 0.5, "int32") & 0x7FF
    finite = select(size < 2.0**-14, subnormal, normal)
    return cast(
        select(size < 65520.0, finite, (cast(x != x, "int32") << 9) | 0x7C00) | sign, "uint16"
    )
