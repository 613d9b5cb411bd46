"""The bits of a float, and the small steps that the elementary functions share."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from llvmlite import ir

from cpukernels.jit.elements import native_lanes
from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import Value, call_llvm, emit
from cpukernels.jit.types import llvm_type
from cpukernels.simd.arithmetic import fma, lanewise, select
from cpukernels.simd.convert import bitcast, like, splat
from cpukernels.simd.shuffle import halves, shuffle

_USUAL_ROUNDING = 4  # tells an AVX-512 instruction to use the thread's mode


class Format(NamedTuple):
    """An IEEE 754 binary format."""

    fraction_bits: int
    bias: int  # of the exponent
    integer: str  # the element of the same size

    @property
    def rounder(self) -> float:
        """Adding this rounds a float to a whole number, which then stands in the low bits."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {"float32": Format(23, 127, "int32"), "float64": Format(52, 1023, "int64")}


def format_of(x: Value) -> Format:
    """The format of a vector's lanes, or of a scalar."""
    return _FORMATS[x.element]


def by_precision(x: Value, for_float32: Any, for_float64: Any) -> Any:
    """The constant that suits `x`."""
    return for_float32 if x.element == "float32" else for_float64


def bits_of(x: Value) -> Any:
    """A float's bits, as a signed integer."""
    return bitcast(x, format_of(x).integer)


def split_constant(exact: Fraction, *bits: int) -> tuple[float, ...]:
    """Floats that add up to `exact`: one with each number of significant bits, and the rest."""
    parts = []
    for count in bits:
        unit = Fraction(2) ** (math.frexp(exact)[1] - count)
        parts.append(round(exact / unit) * unit)
        exact -= parts[-1]
    return tuple(map(float, (*parts, exact)))


def at_least(x: Value, low: float) -> Any:
    """`x`, raised to `low`. NaN stays, and x86 needs one instruction."""
    return select(x < low, low, x)


def at_most(x: Value, high: float) -> Any:
    """`x`, lowered to `high`. NaN stays."""
    return select(x > high, high, x)


def copysign(size: Any, sign: Any) -> Value:
    """The magnitude of one with the sign of the other."""
    return lanewise("copysign", size, sign)


def horner(x: Value, terms: Sequence[float]) -> Any:
    """`terms[0] + terms[1] x + ...`, as one chain of FMAs."""
    total = like(terms[-1], x)
    for term in terms[-2::-1]:
        total = fma(total, x, term)
    return total


def polynomial(x: Value, table: Mapping[str, Sequence[float]]) -> Any:
    """One of `coefficients`, in the precision of `x`."""
    return horner(x, table[x.element])


def odd_polynomial(x: Value, square: Value, table: Mapping[str, Sequence[float]]) -> Any:
    """`x + x**3 p(x**2)`, given the square."""
    return fma(x * square, polynomial(square, table), x)


def _split(x: Value) -> tuple[Any, Any]:
    """Two floats that add up to `x`, so short that products of such parts are exact."""
    spread = x * (2.0 ** (format_of(x).fraction_bits // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high


def cancelling_fma(a: Value, b: Any, c: Any) -> Any:
    """`a * b + c` where `c` nearly cancels the product, whose low bits thus matter.

    Without FMA, Dekker's method finds what rounding the product has lost.
    """
    if TARGET.has_fma:
        return fma(a, b, c)
    product, (a1, a2), (b1, b2) = a * b, _split(a), _split(like(b, a))
    return (product + c) + (a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2)


def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """`a + b` rounded, and exactly what the rounding lost."""
    total = a + b
    b_kept = total - a
    return total, (a - (total - b_kept)) + (b - b_kept)


def two_product(a: Value, b: Any) -> tuple[Any, Any]:
    """`a * b` rounded, and exactly what the rounding lost."""
    product = a * b
    return product, cancelling_fma(a, b, -product)


def to_whole(x: Value, how: str = "rint") -> Any:
    """Round by "floor", "ceil", "trunc" or "rint", whatever the size. An integer stays."""
    if x.kind != "f":
        return x
    if not TARGET.is_x86 or TARGET.vector_bytes > 16 or "sse4.1" in TARGET.features:
        return lanewise(how, x)
    # There is no instruction, and LLVM would call the C library for each lane.
    size, whole_from = abs(x), 2.0 ** format_of(x).fraction_bits
    whole = select(size < whole_from, (size + whole_from) - whole_from, size)
    if how == "trunc":
        whole = select(whole > size, whole - 1, whole)
    elif how != "rint":
        whole = copysign(whole, x)
        wrong, step = (whole > x, -1) if how == "floor" else (whole < x, 1)
        whole = select(wrong, whole + step, whole)
    return copysign(whole, x)


def rarely(mask: Value, compute: Callable[[], Value], usual: Value) -> Value:
    """`select(mask, compute(), usual)`, which skips `compute` if no lane needs it."""
    builder, bits = emit.builder, ir.IntType(mask.lanes or 1)
    any_lane = builder.icmp_unsigned("!=", builder.bitcast(mask.llvm, bits), bits(0))
    before = builder.block
    with builder.if_then(any_lane, likely=False):
        patched, inside = select(mask, compute(), usual), builder.block
    merged = builder.phi(usual.llvm.type)
    merged.add_incoming(usual.llvm, before)
    merged.add_incoming(patched.llvm, inside)
    return Value(usual.type, merged)


def fills_avx512_registers(x: Value) -> bool:
    """Whether `avx512` can take this value."""
    lanes = x.lanes or 0
    return TARGET.isa == "avx512" and lanes >= native_lanes(x.element) and lanes.bit_count() == 1


def avx512(
    name: str, *operands: Value, live: Any = None, dead: float = 0, mode: Any = None
) -> Value:
    """An AVX-512 instruction that generic IR cannot express, on one register at a time.

    Lanes outside the mask `live` are not computed, and give `dead`.
    """
    x = operands[0]
    live = splat(True, "bool", x.lanes) if live is None else live
    if x.lanes > native_lanes(x.element):
        parts = zip(*map(halves, (live, *operands)), strict=True)
        low, high = (avx512(name, *rest, live=mask, dead=dead, mode=mode) for mask, *rest in parts)
        return shuffle(low, high, range(x.lanes))
    int32, mask = llvm_type("int32"), emit.builder.bitcast(live.llvm, ir.IntType(x.lanes))
    arguments = [each.llvm for each in operands] + ([] if mode is None else [int32(mode)])
    arguments += [like(dead, x).llvm, mask, int32(_USUAL_ROUNDING)]
    name = f"llvm.x86.avx512.mask.{name}.{by_precision(x, 'ps', 'pd')}.512"
    return Value(x.type, call_llvm(name, x.llvm.type, *arguments))
