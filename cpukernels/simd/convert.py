"""Making vectors, and changing their element type."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir

from cpukernels.jit.elements import ELEMENTS, element_named, native_lanes, size_of
from cpukernels.jit.tracing import (
    Value,
    Vector,
    call_llvm,
    emit,
    llvm_suffix,
    traced,
    unrolled,
    value_of,
    verb,
)
from cpukernels.jit.types import llvm_type


def constant(number: float, element: str) -> Value:
    """A scalar. An integer wraps around into the element's range."""
    kind, size, _ = ELEMENTS[element]
    if kind == "f":
        number = float(number)
    else:
        number = int(bool(number)) if kind == "b" else int(number) % (1 << 8 * size)
    return value_of(element, None, ir.Constant(llvm_type(element), number))


def lane_count(lanes: Any, element: str) -> int:
    """Check the argument `lanes`, which is a full register if it is not given."""
    count = 0 if lanes is None else operator.index(lanes)
    if count < 0:
        raise TypeError(f"lanes is {count}, expected a positive constant")
    return count or native_lanes(element)


def as_vector(x: Any) -> Vector:
    """Check an argument that must be a vector."""
    if not (isinstance(x, Value) and x.lanes):
        raise TypeError(f"got {x}, expected a vector: make one by simd.load or simd.splat")
    return x


@verb
def cast(x: Any, dtype: Any) -> Any:
    """Convert a scalar or each lane, as `astype` does. The number of lanes stays.

    A float beyond an integer type's range saturates, and NaN gives 0. float16 and bfloat16 stand
    for float32, as which they are loaded.
    """
    element = ELEMENTS[element_named(dtype)].register
    if not isinstance(x, Value):
        return constant(x, element)
    if x.kind and x.element == element:  # what is no number has no kind, and raises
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


@verb
def splat(x: Any, dtype: Any, lanes: int | None = None) -> Vector:
    """A scalar in every lane. `lanes` defaults to a full register."""
    if isinstance(x, Value) and x.lanes:
        raise TypeError(f"got {x}, expected a scalar, such as the lane v[0]")
    element = ELEMENTS[element_named(dtype)].register
    count = lane_count(lanes, element)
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


@verb
def iota(dtype: Any, lanes: int | None = None) -> Vector:
    """0, 1, 2, ... across the lanes."""
    element = ELEMENTS[element_named(dtype)].register
    count = lane_count(lanes, element)
    numbers = [constant(i, element).llvm for i in range(count)]
    return value_of(element, count, ir.Constant(llvm_type(element, count), numbers))


@unrolled
def lanes(x: Any) -> int:
    """The length of a vector; for an array or a dtype, of the vector that a load gives.

    It is a constant of the machine, and so is also known to plain Python.
    """
    if isinstance(x, Value):
        return x.lanes or native_lanes(element_named(x.element))
    return native_lanes(element_named(x.dtype if isinstance(x, np.ndarray) else x))
