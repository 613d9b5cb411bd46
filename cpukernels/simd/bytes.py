"""Bytes in vectors: dot products within each 32-bit lane, and small tables.

A "word" is a 32-bit lane that holds four bytes, or two int16, lowest first.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import Value, Vector, call_llvm, emit, llvm_suffix, value_of
from cpukernels.jit.types import llvm_type
from cpukernels.simd.arithmetic import select
from cpukernels.simd.convert import bitcast, cast, like
from cpukernels.simd.shuffle import shuffle

_WIDTH = TARGET.vector_bytes
_VNNI = {"avx512": "avx512vnni", "avx2": "avxvnni"}.get(TARGET.isa) in TARGET.features
_SDOT = "dotprod" in TARGET.features
_MULTIPLY_ADD = {  # by the lanes of the result
    4: ("sse2", "sse2.pmadd.wd"),
    8: ("avx2", "avx2.pmadd.wd"),
    16: ("avx512bw", "avx512.pmaddw.d.512"),
}
# The prefix and suffix of the byte instructions that came with SSSE3, at the native width.
_X86_BYTES = {
    (64, True): ("avx512", ".512"),
    (32, True): ("avx2", ""),
    (16, True): ("ssse3", ".128"),
}.get((_WIDTH, {64: "avx512bw", 32: "avx2", 16: "ssse3"}[_WIDTH] in TARGET.features))

HAS_BYTE_DOT = _VNNI or _SDOT  # whether one instruction does all of `dot_bytes`


def constants(numbers: Sequence[int], element: str) -> Vector:
    """A vector that is known at compile time."""
    llvm = llvm_type(element, len(numbers))([cast(each, element).llvm for each in numbers])
    return value_of(element, len(numbers), llvm)


def join(vectors: Sequence[Vector]) -> Vector:
    """A power of two of vectors, laid end to end."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    return vectors[0]


def truncate(x: Value) -> Value:
    """float32 to int32, toward zero. Unlike `cast`, it gives any value for one out of range."""
    return value_of("int32", x.lanes, emit.builder.fptosi(x.llvm, llvm_type("int32", x.lanes)))


def lookup(table: Sequence[int], indices: Vector) -> Any:
    """`table[i]` for each uint8 `i`, which must be below the table's length of 16."""
    llvm = indices.llvm.type
    if indices.lanes == _WIDTH and (_X86_BYTES or TARGET.is_arm):
        name = "llvm.aarch64.neon.tbl1.v16i8"
        if _X86_BYTES:
            name = f"llvm.x86.{_X86_BYTES[0]}.pshuf.b{_X86_BYTES[1]}"
        entries = constants([*table] * (_WIDTH // 16), "uint8")
        return Value(indices.type, call_llvm(name, llvm, entries.llvm, indices.llvm))
    choices = [like(entry, indices) for entry in table]
    for bit in (1, 2, 4, 8):
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [select((indices & bit) != 0, odd, even) for even, odd in pairs]
    return choices[0]


def dot_pairs(total: Vector, a: Vector, b: Vector) -> Any:
    """`total` plus, in each lane, the dot product of the two int16 in `a` and the two in `b`."""
    a, b = bitcast(a, "int16"), bitcast(b, "int16")
    feature, name = _MULTIPLY_ADD.get(total.lanes, ("", ""))
    if feature in TARGET.features:
        sums = call_llvm(f"llvm.x86.{name}", total.llvm.type, a.llvm, b.llvm)
        return total + Value(total.type, sums)
    products = cast(a, "int32") * cast(b, "int32")
    return total + sum(shuffle(products, products, range(i, a.lanes, 2)) for i in (0, 1))


def byte_bias(largest: int) -> int:
    """What `dot_bytes` subtracts from each unsigned byte: Arm multiplies only signed ones."""
    return 128 if _SDOT and largest > 127 else 0


def dot_bytes(
    total: Vector, unsigned: Sequence[Vector], signed: Sequence[Vector], largest: int = 255
) -> Any:
    """`total` plus, in each lane, the sum of `(u - byte_bias(largest)) * s` over all the words.

    No `u` exceeds `largest`. The sum is exact, until int32 wraps around. The vectors are of the
    native width.
    """
    if _X86_BYTES and not _VNNI:
        return _dot_without_saturating(total, unsigned, signed, largest)
    for u, s in zip(unsigned, signed, strict=True):
        total = _dot_word(total, u ^ byte_bias(largest) * 0x01010101, s)
    return total


def _dot_word(total: Vector, u: Vector, s: Vector) -> Any:
    llvm, operands = total.llvm.type, [bitcast(each, "int8").llvm for each in (u, s)]
    if _VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{8 * _WIDTH}"
    elif _SDOT:
        name = f"llvm.aarch64.neon.sdot.{llvm_suffix(llvm)}.v16i8"
    else:
        u, s = bitcast(u, "uint16"), bitcast(s, "int16")
        return dot_pairs(dot_pairs(total, u & 0xFF, (s << 8) >> 8), u >> 8, s >> 8)
    return Value(total.type, call_llvm(name, llvm, total.llvm, *operands))


def _dot_without_saturating(
    total: Vector,
    unsigned: Sequence[Vector],
    signed: Sequence[Vector],
    largest: int,
    weight: int = 1,
) -> Any:
    """`pmaddubsw` adds two products in int16, which 2 * 255 * 128 would overflow.

    Full bytes are thus taken as two nibbles. Small ones leave room to add several words in int16.
    """
    if largest > 127:
        for shift in (0, 4):
            nibbles = [(u >> shift) & 0x0F0F0F0F for u in unsigned]
            total = _dot_without_saturating(total, nibbles, signed, 15, 1 << shift)
        return total
    name = {64: "avx512.pmaddubs.w.512", 32: "avx2.pmadd.ub.sw", 16: "ssse3.pmadd.ub.sw.128"}
    llvm, pairs = llvm_type("int16", _WIDTH // 2), []
    for words in zip(unsigned, signed, strict=True):
        operands = (bitcast(each, "int8").llvm for each in words)
        sums = call_llvm(f"llvm.x86.{name[_WIDTH]}", llvm, *operands)
        pairs.append(value_of("int16", _WIDTH // 2, sums))
    room = 32767 // (2 * largest * 128)
    for i in range(0, len(pairs), room):
        partial = functools.reduce(operator.add, pairs[i : i + room])
        total = dot_pairs(total, partial, like(weight, partial))
    return total
