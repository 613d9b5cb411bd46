"""Masks as numbers, and packing the lanes that a mask selects.

AVX-512 has an instruction that packs. Elsewhere the mask's bits pick a row from a table of
permutations, and a vector too long for a table is packed half by half.
"""

import functools

from llvmlite import ir

from cpukernels.jit.elements import size_of
from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import (
    Span,
    Value,
    Vector,
    call_llvm,
    emit,
    llvm_suffix,
    traced,
    value_of,
)
from cpukernels.jit.types import BYTE_POINTER, SpanType, llvm_type
from cpukernels.simd.convert import bitcast, cast, iota, splat
from cpukernels.simd.memory import load, stack, store
from cpukernels.simd.shuffle import halves, shuffle

_INT64 = llvm_type("int64")
_TABLE_LANES = 8  # 256 rows; 16 lanes would take 65,536


@traced
def mask_bits(mask: Vector) -> Value:
    """An int64 whose bit i is lane i of a mask of at most 64 lanes."""
    bits = emit.builder.bitcast(mask.llvm, ir.IntType(mask.lanes))
    return value_of("int64", None, emit.builder.zext(bits, _INT64))


@traced
def count_true(mask: Vector) -> Value:
    """How many lanes hold."""
    return value_of("int64", None, call_llvm("llvm.ctpop.i64", _INT64, mask_bits(mask).llvm))


@traced
def any_true(mask: Vector) -> Value:
    """Whether a lane holds."""
    return mask_bits(mask) != 0


@traced
def lowest_bit(bits: int) -> Value:
    """The position of the lowest set bit of an int64; 64 if there is none."""
    arguments = cast(bits, "int64").llvm, llvm_type("bool")(0)
    return value_of("int64", None, call_llvm("llvm.cttz.i64", _INT64, *arguments))


@traced
def bit_length(bits: int) -> Value:
    """How many bits a 64-bit integer takes, read as unsigned."""
    arguments = cast(bits, "int64").llvm, llvm_type("bool")(0)
    return 64 - value_of("int64", None, call_llvm("llvm.ctlz.i64", _INT64, *arguments))


@functools.cache
def _orders(lanes: int, parts: int) -> tuple[tuple[int, ...], ...]:
    """For each mask, its lanes and then the others, where a lane is moved as `parts` pieces."""
    orders = (sorted(range(lanes), key=lambda i: ~bits >> i & 1) for bits in range(1 << lanes))
    return tuple(tuple(i * parts + j for i in order for j in range(parts)) for order in orders)


def _table(name: str, content: bytes, element: str) -> Span:
    table = emit.context.insert_const_bytes(emit.builder.module, content, name)
    return Span(SpanType(element), emit.builder.bitcast(table, BYTE_POINTER))


def _permute_words(x: Vector, bits: Value) -> Vector:
    """Permute a vector as 8 words of 32 bits.

    A row is 8 nibbles, and AVX2 ignores the bits above a lane's own.
    """
    orders = _orders(x.lanes, 8 // x.lanes)
    rows = (sum(source << 4 * i for i, source in enumerate(order)) for order in orders)
    table = _table(
        f"nibbles{x.lanes}", b"".join(row.to_bytes(4, "little") for row in rows), "uint32"
    )
    words, order = bitcast(x, "uint32"), splat(table[bits], "uint32", 8) >> iota("uint32", 8) * 4
    moved = call_llvm("llvm.x86.avx2.permd", words.llvm.type, words.llvm, order.llvm)
    return bitcast(value_of("uint32", 8, moved), x.element)


def _permute_bytes(x: Vector, bits: Value, instruction: str) -> Vector:
    """Permute a vector as at most 16 bytes. A row names the source of each."""
    size, source = size_of(x.element), bitcast(x, "uint8")
    content = b"".join(bytes(order).ljust(16, b"\0") for order in _orders(x.lanes, size))
    order = load(_table(f"bytes{x.lanes}x{size}", content, "uint8"), bits * 16, lanes=16)
    whole = shuffle(source, source, [i % source.lanes for i in range(16)])
    moved = value_of("uint8", 16, call_llvm(instruction, whole.llvm.type, whole.llvm, order.llvm))
    return bitcast(shuffle(moved, moved, range(source.lanes)), x.element)


def _by_table(x: Vector, mask: Vector) -> Vector | None:
    """`compress` in one permutation, if the target has one for this vector."""
    nbytes, bits = x.lanes * size_of(x.element), mask_bits(mask)
    if x.lanes > _TABLE_LANES:
        return None
    if nbytes == 32 and TARGET.isa in ("avx2", "avx512"):
        return _permute_words(x, bits)
    if nbytes <= 16 and TARGET.is_arm:
        return _permute_bytes(x, bits, "llvm.aarch64.neon.tbl1.v16i8")
    if nbytes <= 16 and "ssse3" in TARGET.features:
        return _permute_bytes(x, bits, "llvm.x86.ssse3.pshuf.b.128")
    return None


def _by_instruction(x: Vector, mask: Vector) -> Vector | None:
    size = size_of(x.element)
    needed = {"avx512f", "avx512vl"} | ({"avx512vbmi2"} if size < 4 else set())
    if x.lanes * size not in (16, 32, 64) or not needed <= TARGET.features:
        return None
    # The spare lanes keep `x`: zeroing them has a false dependency on AMD's cores.
    name = f"llvm.experimental.vector.compress.{llvm_suffix(x.llvm.type)}"
    return Value(x.type, call_llvm(name, x.llvm.type, x.llvm, mask.llvm, x.llvm))


def _in_registers(x: Vector, mask: Vector) -> Vector | None:
    packed = x if x.lanes == 1 else _by_instruction(x, mask)
    return _by_table(x, mask) if packed is None else packed


@traced
def store_packed(span: Span, index: int, x: Vector, mask: Vector) -> Value:
    """Write the selected lanes side by side from `span + index`, and return their number.

    The rest of a whole vector from there may be overwritten with other lanes of `x`. That is much
    faster than `store_selected` on a target without masked stores.
    """
    packed = _in_registers(x, mask)
    if packed is None:
        for part, selected in zip(halves(x), halves(mask), strict=True):
            index = index + store_packed(span, index, part, selected)
    else:
        store(span, index, packed)
    return count_true(mask)


@traced
def compress(x: Vector, mask: Vector) -> Vector:
    """The selected lanes at the front, in their order. The other lanes are unspecified.

    Here and below, the number of lanes is a power of two, and the element is not bool.
    """
    packed = _in_registers(x, mask)
    if packed is not None:
        return packed
    room = stack(x.element, x.lanes)
    store(room, 0, x)  # so that no lane is undefined
    store_packed(room, 0, x, mask)
    return load(room, lanes=x.lanes)


@traced
def store_selected(span: Span, index: int, x: Vector, mask: Vector) -> Value:
    """Store the selected lanes side by side, and touch nothing after them."""
    count = count_true(mask)
    store(span, index, compress(x, mask), count)
    return count
