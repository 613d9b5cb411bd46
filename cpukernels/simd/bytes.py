"""Bytes in vectors: dot products within each 32-bit lane, and small tables.

A "word" is a 32-bit lane that holds four bytes, or two int16, lowest first.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import Span, Value, Vector, call_llvm, emit, value_of
from cpukernels.jit.types import llvm_type
from cpukernels.simd.arithmetic import select
from cpukernels.simd.convert import bitcast, cast, like, splat
from cpukernels.simd.memory import load, view
from cpukernels.simd.shuffle import shuffle

_WIDTH = TARGET.vector_bytes
_VNNI = {"avx512": "avx512vnni", "avx2": "avxvnni"}.get(TARGET.isa) in TARGET.features
_SDOT = "dotprod" in TARGET.features
_SMMLA = "i8mm" in TARGET.features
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
HAS_BFLOAT16_DOT = "avx512bf16" in TARGET.features
Sums = tuple[tuple[Vector, ...], ...]  # a tile in registers: rows of vectors


class _BFloat(ir.Type):
    """LLVM's `bfloat`, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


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
    for i in (0, 1):  # a tile shares these shuffles, which leaves Arm two `smlal`
        x, y = (cast(shuffle(each, each, range(i, a.lanes, 2)), "int32") for each in (a, b))
        total = total + x * y
    return total


def dot_bfloat16(total: Vector, a: Vector, b: Vector) -> Any:
    """`total` plus, in each lane, the products of the two bfloat16 in `a` and the two in `b`.

    It needs `HAS_BFLOAT16_DOT`. The upper pair is added first. Subnormal numbers count as 0.
    """
    pairs = ir.VectorType(_BFloat(), 2 * total.lanes)
    operands = (emit.builder.bitcast(each.llvm, pairs) for each in (a, b))
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return Value(total.type, call_llvm(name, total.llvm.type, total.llvm, *operands))


def byte_bias(largest: int) -> int:
    """What `dot_bytes` subtracts from each unsigned byte: Arm multiplies only signed ones."""
    return 128 if _SDOT and largest > 127 else 0


def dot_bytes(
    total: Vector,
    unsigned: Sequence[Vector],
    signed: Sequence[Vector],
    largest: int = 255,
    table: Sequence[int] = (),
) -> Any:
    """`total` plus, in each lane, the sum of `(u - byte_bias(largest)) * s` over all the words.

    No `u` exceeds `largest`. With a `table`, the unsigned bytes are indices of the `u` in it. The
    sum is exact, until int32 wraps around. The vectors are of the native width.
    """
    if _X86_BYTES and not _VNNI:
        return _dot_without_saturating(total, unsigned, signed, largest, table)
    for u, s in zip(unsigned, signed, strict=True):
        total = _dot_word(total, _biased(u, largest, table), s)
    return total


def dot_tile(
    sums: Sums,
    columns: Sequence[Sequence[Vector]],
    rows: Sequence[Span],
    largest: int = 255,
    table: Sequence[int] = (),
) -> Sums:
    """Apply `dot_bytes` to a tile: `sums[i][v]` meets `columns[v]` and as many words at `rows[i]`.

    The sums go in `as_squares`, and come out so. The number of words is even.
    """
    count = len(columns[0])
    if _has_squares(sums):
        biased = [[_biased(u, largest, table) for u in words] for words in columns]
        for w in range(0, count, 2):
            sums = _dot_squares(sums, [x[w : w + 2] for x in biased], [row + w for row in rows])
        return sums
    # A word at a time, so that neighbouring instructions do not wait for one another.
    for some in [[w] for w in range(count)] if HAS_BYTE_DOT else [list(range(count))]:
        sums = tuple(
            tuple(
                dot_bytes(total, [words[w] for w in some], signed, largest, table)
                for total, words in zip(line, columns, strict=True)
            )
            for line, row in zip(sums, rows, strict=True)
            for signed in [[_in_all_lanes(row, w, count) for w in some]]
        )
    return sums


def _in_all_lanes(row: Span, w: int, count: int) -> Any:
    """Broadcast a word. `sdot` can take it from any lane, so on Arm one load serves several."""
    if not _SDOT:
        return splat(row[w], "int32")
    words = load(row, w & -4, lanes=min(count, 4))
    return shuffle(words, words, [w & 3] * 4)


def _has_squares(sums: Sums) -> bool:
    return _SMMLA and len(sums) % 2 == 0


def as_squares(sums: Sums) -> Sums:
    """Rearrange a tile for `dot_tile`, or back. Arm's `smmla` keeps 2 by 2 sums in a vector."""
    if not _has_squares(sums):
        return sums
    return tuple(
        tuple(shuffle(a, b, picks) for a, b in zip(upper, lower, strict=True))
        for upper, lower in zip(sums[::2], sums[1::2], strict=True)
        for picks in ((0, 1, 4, 5), (2, 3, 6, 7))
    )


def _dot_squares(sums: Sums, columns: Sequence[Sequence[Vector]], rows: Sequence[Span]) -> Sums:
    """One instruction multiplies two rows of eight bytes by two columns."""
    halves = [[shuffle(*x, picks) for x in columns] for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    pairs = [
        join([load(view(row, "int64"), lanes=1) for row in rows[i : i + 2]])
        for i in range(0, len(rows), 2)
    ]
    return tuple(
        tuple(
            _on_bytes("llvm.aarch64.neon.smmla.v4i32.v16i8", total, pairs[i // 2], column)
            for total, column in zip(line, halves[i % 2], strict=True)
        )
        for i, line in enumerate(sums)
    )


def lookup_words(table: Sequence[int], word: Vector) -> Any:
    """`lookup` for the bytes of words. An empty table leaves them as they are."""
    return bitcast(lookup(table, bitcast(word, "uint8")), word.element) if table else word


def _biased(word: Vector, largest: int, table: Sequence[int]) -> Any:
    bias = byte_bias(largest)
    return lookup_words([x ^ bias for x in table], word) if table else word ^ bias * 0x01010101


def _on_bytes(name: str, total: Vector, a: Vector, b: Vector) -> Any:
    operands = (bitcast(each, "int8").llvm for each in (a, b))
    return Value(total.type, call_llvm(name, total.llvm.type, total.llvm, *operands))


def _dot_word(total: Vector, u: Vector, s: Vector) -> Any:
    if _VNNI:
        return _on_bytes(f"llvm.x86.avx512.vpdpbusd.{8 * _WIDTH}", total, u, s)
    if _SDOT:
        return _on_bytes("llvm.aarch64.neon.sdot.v4i32.v16i8", total, u, s)
    u, s = bitcast(u, "uint16"), bitcast(s, "int16")
    return dot_pairs(dot_pairs(total, u & 0xFF, (s << 8) >> 8), u >> 8, s >> 8)


def _dot_without_saturating(
    total: Vector,
    unsigned: Sequence[Vector],
    signed: Sequence[Vector],
    largest: int,
    table: Sequence[int],
    weight: int = 1,
) -> Any:
    """`pmaddubsw` adds two products in int16, which 2 * 255 * 128 would overflow.

    Full bytes are thus taken as two nibbles. Small ones leave room to add several words in int16.
    """
    if largest > 127:
        for shift in (0, 4):
            entries = [x >> shift & 15 for x in table]
            nibbles = unsigned if table else [(u >> shift) & 0x0F0F0F0F for u in unsigned]
            total = _dot_without_saturating(total, nibbles, signed, 15, entries, 1 << shift)
        return total
    name = {64: "avx512.pmaddubs.w.512", 32: "avx2.pmadd.ub.sw", 16: "ssse3.pmadd.ub.sw.128"}
    llvm, pairs = llvm_type("int16", _WIDTH // 2), []
    for u, s in zip(unsigned, signed, strict=True):
        operands = (bitcast(each, "int8").llvm for each in (lookup_words(table, u), s))
        sums = call_llvm(f"llvm.x86.{name[_WIDTH]}", llvm, *operands)
        pairs.append(value_of("int16", _WIDTH // 2, sums))
    room = 32767 // (2 * largest * 128)
    for i in range(0, len(pairs), room):
        partial = functools.reduce(operator.add, pairs[i : i + room])
        total = dot_pairs(total, partial, like(weight, partial))
    return total
