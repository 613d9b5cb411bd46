"""Loads from scattered addresses."""

from typing import Any

from llvmlite import ir

from cpukernels.jit.elements import size_of
from cpukernels.jit.tracing import (
    Span,
    Vector,
    call_llvm,
    emit,
    llvm_suffix,
    traced,
    value_of,
    verb,
)
from cpukernels.jit.types import BYTE_POINTER, DATA_OFFSET, llvm_type
from cpukernels.simd.arrays import row_at
from cpukernels.simd.convert import as_vector, cast
from cpukernels.simd.memory import decode, span_at, stored_as, view


@verb
def gather(x: Any, indices: Vector) -> Vector:
    """Lane i is `x[indices[i]]`, for a contiguous 1-D array and integers that are not negative.

    Where the target has no such instruction, or a slow one, LLVM loads the lanes one by one.
    From a span, the indices count bytes, as NumPy's strides do.

    Examples
    --------
    >>> njit(lambda x: simd.gather(x, simd.iota(np.int32) & 1)[3])(np.array([5.0, 7.0]))
    7.0
    """
    if as_vector(indices).kind not in "iu":
        raise TypeError(f"indices are {indices}, expected integers: write simd.cast(v, np.int32)")
    if not isinstance(x, Span):
        row, places = row_at(x, 0), cast(indices, "int64")
        row.check(lambda: places, lambda: True)
        x, indices = row.start, places * size_of(x.element)
    return decode(_gather(view(x, stored_as(x.element)), indices), x.element)


def _gather(span: Span, offsets: Vector) -> Vector:
    count, llvm = offsets.lanes, llvm_type(span.element, offsets.lanes)
    pointers = emit.builder.gep(
        span.llvm, [cast(offsets, "int64").llvm], source_etype=llvm_type("uint8")
    )
    pointers.type = ir.VectorType(BYTE_POINTER, count)  # llvmlite expects a scalar offset
    alignment, every = llvm_type("int32")(1), ir.Constant(llvm_type("bool", count), [1] * count)
    name = f"llvm.masked.gather.{llvm_suffix(llvm)}.v{count}p0"
    loaded = call_llvm(name, llvm, pointers, alignment, every, ir.Constant(llvm, None))
    return value_of(span.element, count, loaded)


@traced
def data_of_item(objects: Span, index: int) -> Span:
    """The bytes of the ndarray that is item `index` of a contiguous array of Python objects.

    As when a span is unboxed, only `PyArrayObject.data` is read. Asking Python for an array's
    address takes a microsecond, which a list of a hundred weights would pay at every call.
    """
    field = span_at(view(objects, "int64")[index] + DATA_OFFSET, "int64")
    return span_at(field[0])
