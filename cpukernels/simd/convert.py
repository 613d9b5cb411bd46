"""Making vectors, and changing their element type."""

from typing import Any

from llvmlite import ir

from cpukernels.jit.elements import ELEMENTS, native_lanes, size_of
from cpukernels.jit.tracing import Value, Vector, call_llvm, emit, llvm_suffix, traced, value_of
from cpukernels.jit.types import llvm_type


def constant(number: float, element: str) -> Value:
    """A scalar. An integer wraps around into the element's range."""
    kind, size, _ = ELEMENTS[element]
    if kind == "f":
        number = float(number)
    else:
        number = int(bool(number)) if kind == "b" else int(number) % (1 << 8 * size)
    return value_of(element, None, ir.Constant(llvm_type(element), number))


@traced
def cast(x: Any, element: str) -> Value:
    """Convert a scalar or each lane, as `astype` does.

    A float beyond an integer type's range saturates, and NaN gives 0.
    """
    if not isinstance(x, Value):
        return constant(x, element)
    if x.element == element:
        return x
    builder, target, kind = emit.builder, llvm_type(element, x.lanes), ELEMENTS[element].kind
    grows = x.kind == "b" or size_of(element) > size_of(x.element)
    if kind == "b":
        return x != 0
    if kind == "f" and x.kind == "f":
        llvm = (builder.fpext if grows else builder.fptrunc)(x.llvm, target)
    elif kind == "f":
        llvm = (builder.sitofp if x.kind == "i" else builder.uitofp)(x.llvm, target)
    elif x.kind == "f":
        name = f"llvm.fpto{'s' if kind == 'i' else 'u'}i.sat"
        llvm = call_llvm(f"{name}.{llvm_suffix(target)}.{llvm_suffix(x.llvm.type)}", target, x.llvm)
    elif grows:
        llvm = (builder.sext if x.kind == "i" else builder.zext)(x.llvm, target)
    else:
        llvm = builder.trunc(x.llvm, target)
    return value_of(element, x.lanes, llvm)


@traced
def bitcast(x: Value, element: str) -> Value:
    """The same bits as another type. A vector's lane count changes with the element's size."""
    lanes = x.lanes and x.lanes * size_of(x.element) // size_of(element)
    return value_of(element, lanes, emit.builder.bitcast(x.llvm, llvm_type(element, lanes)))


@traced
def splat(x: Any, element: str, lanes: int | None = None) -> Vector:
    """A scalar in every lane. `lanes` defaults to a full register."""
    count, element = lanes or native_lanes(element), ELEMENTS[element].register
    blank = ir.Constant(llvm_type(element, count), ir.Undefined)
    first = emit.builder.insert_element(blank, cast(x, element).llvm, llvm_type("int32")(0))
    everywhere = ir.Constant(llvm_type("int32", count), None)
    return value_of(element, count, emit.builder.shuffle_vector(first, blank, everywhere))


@traced
def like(x: Any, model: Value) -> Value:
    """A scalar or vector, with the element type and lanes of `model`."""
    if model.lanes is None or (isinstance(x, Value) and x.lanes):
        return cast(x, model.element)
    return splat(x, model.element, model.lanes)


@traced
def iota(element: str, lanes: int | None = None) -> Vector:
    """0, 1, 2, ... across the lanes."""
    count = lanes or native_lanes(element)
    numbers = [constant(i, element).llvm for i in range(count)]
    return value_of(element, count, ir.Constant(llvm_type(element, count), numbers))


@traced
def lanes(x: Value | str) -> int:
    """The length of a vector; for a span or an element's name, of the vector that a load gives."""
    return native_lanes(x) if isinstance(x, str) else x.lanes or native_lanes(x.element)
