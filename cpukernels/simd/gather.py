"""Loads from scattered addresses."""

from llvmlite import ir

from cpukernels.jit.tracing import Span, Vector, call_llvm, emit, llvm_suffix, traced, value_of
from cpukernels.jit.types import BYTE_POINTER, DATA_OFFSET, llvm_type
from cpukernels.simd.convert import cast
from cpukernels.simd.memory import span_at, view


@traced
def gather(span: Span, offsets: Vector) -> Vector:
    """Lane i is the element `offsets[i]` bytes from `span`: an integer, float32 or float64.

    Where the target has no such instruction, or a slow one, LLVM loads the lanes one by one.
    """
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
