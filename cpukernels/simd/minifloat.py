"""Floats of 8 bits and fewer, which are stored as codes and computed on as float32."""

import math
import struct
from typing import Any, NamedTuple

from llvmlite import ir

from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import Value, call_llvm, traced
from cpukernels.simd.arithmetic import select
from cpukernels.simd.convert import bitcast, cast
from cpukernels.simd.memory import load, pin_to_register, stack, store, view
from cpukernels.simd.shuffle import shuffle

_INFINITY, _NAN = 0x7F800000, 0x7FC00000  # as float32


class Minifloat(NamedTuple):
    """A format. `largest`, `nan` and `infinity` are codes, without the sign."""

    fraction_bits: int
    bias: int
    largest: int
    nan: int
    infinity: int = 0  # none: what overflows becomes NaN
    signed: bool = True

    @property
    def has_negative_zero(self) -> bool:
        """The "fnuz" formats spend its code on their only NaN."""
        return self.signed and self.nan != 0x80

    @property
    def limit(self) -> float:
        """The largest finite value."""
        exponent, fraction = divmod(self.largest, 1 << self.fraction_bits)
        return math.ldexp(1 + fraction / (1 << self.fraction_bits), exponent - self.bias)


E4M3 = Minifloat(3, 7, largest=0x7E, nan=0x7F)
E5M2 = Minifloat(2, 15, largest=0x7B, nan=0x7E, infinity=0x7C)
E8M0 = Minifloat(0, 127, largest=0xFE, nan=0xFF, signed=False)  # powers of two; there is no 0

# Under their names in `ml_dtypes`.
FLOAT8 = {
    "float8_e4m3fn": E4M3,
    "float8_e5m2": E5M2,
    "float8_e8m0fnu": E8M0,
    "float8_e3m4": Minifloat(4, 3, largest=0x6F, nan=0x78, infinity=0x70),
    "float8_e4m3": Minifloat(3, 7, largest=0x77, nan=0x7C, infinity=0x78),
    "float8_e4m3fnuz": Minifloat(3, 8, largest=0x7F, nan=0x80),
    "float8_e4m3b11fnuz": Minifloat(3, 11, largest=0x7F, nan=0x80),
    "float8_e5m2fnuz": Minifloat(2, 16, largest=0x7F, nan=0x80),
    "float8_e5m3fnu": Minifloat(3, 15, largest=0xFE, nan=0xFF, signed=False),
}


@traced
def nearest_code(size: Value, kind: Minifloat) -> Any:
    """The int32 code nearest to a float32 that has no sign, ties to even. It may overflow."""
    bits, dropped = bitcast(size, "int32"), 23 - kind.fraction_bits
    if kind == E8M0:  # with no fraction, nothing is even: ties go up
        return select(size < 1.5 * 2.0**-127, 0, (bits + (1 << 22)) >> 23)
    rounding = (1 << dropped - 1) - 1 + ((bits >> dropped) & 1)
    normal = (bits - ((127 - kind.bias) << 23) + rounding) >> dropped
    # Floats of this size lie as far apart as the format's subnormals do: the addition rounds.
    subnormal = bitcast(size + 2.0 ** (dropped + 1 - kind.bias), "int32") & 0xFF
    return select(size < 2.0 ** (1 - kind.bias), subnormal, normal)


@traced
def narrow_float8(x: Value, kind: Minifloat) -> Any:
    """The uint8 codes of float32 values."""
    code = nearest_code(abs(x), kind)
    code = select(code > kind.largest, kind.infinity or kind.nan, code)
    if not kind.signed:
        return cast(select(x > 0 if kind == E8M0 else x >= 0, code, kind.nan), "uint8")
    code, sign = select(x != x, kind.nan, code), (bitcast(x, "int32") >> 24) & 0x80
    return cast(code | (sign if kind.has_negative_zero else select(code == 0, 0, sign)), "uint8")


@traced
def widen_float8(codes: Value, kind: Minifloat) -> Any:
    """The float32 values of uint8 codes."""
    code = cast(codes, "int32")
    size = code & 0x7F if kind.signed else code
    normal = (size << 23 - kind.fraction_bits) + ((127 - kind.bias) << 23)
    if kind == E8M0:
        bits = select(size == 0, 1 << 22, normal)
    else:
        subnormal = cast(size, "float32") * 2.0 ** (1 - kind.bias - kind.fraction_bits)
        bits = select(size < 1 << kind.fraction_bits, bitcast(subnormal, "int32"), normal)
    bits = select(code == kind.nan if kind.nan == 0x80 else size > kind.largest, _NAN, bits)
    if kind.infinity:
        bits = select(size == kind.infinity, _INFINITY, bits)
    return bitcast(bits | ((code & 0x80) << 24) if kind.signed else bits, "float32")


def word_unit(kind: Minifloat) -> float:
    """What `widen_float8_words` counts in. E4M3's bits make a float16 that is 256 times smaller."""
    return 256.0 if kind == E4M3 else 1.0


def _zip_bytes(low: Value, high: Value) -> list[Value]:
    """Pair bytes as uint16, by two shuffles: the first eight pairs of every sixteen, the others."""
    count = low.lanes
    picks = [i // 16 * 16 + i % 16 // 2 + i % 2 * count for i in range(count)]
    return [bitcast(shuffle(low, high, [i + start for i in picks]), "uint16") for start in (0, 8)]


def _look_up(table: bytes, codes: Value) -> Any:
    """`table[codes & 127]` for 64 bytes, with AVX-512 VBMI."""
    name, llvm = "llvm.x86.avx512.permvar.qi.512", codes.llvm.type
    halves = (ir.Constant(llvm, list(table[start : start + 64])) for start in (0, 64))
    low, high = (Value(codes.type, call_llvm(name, llvm, half, codes.llvm)) for half in halves)
    return select((codes & 64) != 0, high, low)


def _through_tables(codes: Value) -> list[Any]:
    """Widen by tables. Each E4M3 value is a bfloat16, whose two bytes are looked up."""
    sizes = [math.ldexp(c % 8 + 8 * (c > 7), max(c // 8, 1) - 18) for c in range(127)] + [math.nan]
    floats = struct.pack("<128f", *sizes)
    codes = shuffle(codes, codes, [i // 16 * 16 + i % 8 * 2 + i // 8 % 2 for i in range(64)])
    low, high = _look_up(floats[2::4], codes), _look_up(floats[3::4], codes) | (codes & 0x80)
    even, odd = (bitcast(each, "uint32") for each in _zip_bytes(low, high))  # bytes 0, 2 and 1, 3
    tops = even << 16, odd << 16, even & 0xFFFF0000, odd & 0xFFFF0000
    return [bitcast(each, "float32") for each in tops]


def _as_float16(top: Value, kind: Minifloat) -> Any:
    """Make float16 from uint16 whose high byte is the code.

    For E5M2, that is its float16 already.
    """
    if kind == E5M2:
        return top
    # The shift also puts the sign in the top bit of the exponent, which must be 0 except in NaN.
    # Only NaN's seven ones carry into that bit when 1 is added.
    half = bitcast(bitcast(top, "int16") >> 1, "uint16")
    return half ^ ((half + 0x80) & 0x4000)


def _through_float16(word: Value, kind: Minifloat) -> list[Any]:
    """Widen by way of memory, from where x86 widens half a vector without a shuffle."""
    count, pairs = word.lanes, bitcast(word, "uint16")
    pairs = shuffle(pairs, pairs, [*range(0, 2 * count, 2), *range(1, 2 * count, 2)])
    room = stack("uint16", 4 * count)
    for i, top in enumerate((pairs << 8, pairs & 0xFF00)):  # bytes 0, 2 and then 1, 3
        store(room, 2 * i * count, _as_float16(top, kind))
    floats = view(pin_to_register(room), "float16")
    return [load(floats, i * count, lanes=count) for i in (0, 2, 1, 3)]


@traced
def widen_float8_words(word: Value, kind: Minifloat) -> Any:
    """Vector i has byte i of each uint32 as float32, over `word_unit`. For E4M3 and E5M2."""
    if kind == E4M3 and word.lanes == 16 and "avx512vbmi" in TARGET.features:
        return _through_tables(bitcast(word, "uint8"))
    if TARGET.converts_float16:
        return _through_float16(word, kind)
    return [widen_float8((word >> 8 * i) & 0xFF, kind) * (1 / word_unit(kind)) for i in range(4)]
