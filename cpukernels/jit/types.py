"""The Numba types of kernels: vectors, spans, addresses of routines and compile-time constants."""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import models
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant, lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr, signature
from numba.extending import NativeValue, box, register_model, unbox

from cpukernels.jit.elements import ELEMENTS

BYTE_POINTER = ir.IntType(8).as_pointer()
VOID = ir.VoidType()


def _data_offset() -> int:
    probe = np.empty(2)[1:]
    words = (ctypes.c_size_t * (np.ndarray.__basicsize__ // 8)).from_address(id(probe))
    return 8 * list(words).index(probe.ctypes.data)


DATA_OFFSET = _data_offset()  # bytes from an ndarray to its field `PyArrayObject.data`


def llvm_type(element: str, lanes: int | None = None) -> Any:
    """The LLVM type of a vector in registers or, without `lanes`, of a scalar."""
    kind, size, _ = ELEMENTS[element]
    if kind == "f":
        scalar = {4: ir.FloatType(), 8: ir.DoubleType()}[size]
    else:
        scalar = ir.IntType(1 if kind == "b" else 8 * size)
    return scalar if lanes is None else ir.VectorType(scalar, lanes)


class VectorType(types.Type):
    """`lanes` elements in a register. LLVM splits one that is wider than the machine's."""

    def __init__(self, element: str, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")

    def unify(self, context: Any, other: Any) -> None:
        if isinstance(other, types.Number):
            advice = f"start it as simd.splat(0, np.{self.element})"
            raise TypingError(f"a variable holds both a number and a {self}: {advice}")


class SpanType(types.Type):
    """A pointer to elements. Rank, strides, alignment and writability are no part of the type."""

    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Span[{element}]")


class StaticType(types.Type):
    """A Python value known at compile time. It takes no space; its `repr` identifies it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Static[{value!r}]")


class FnType(types.Callable):
    """The address of a routine that has these parameters, or 0. `kind` is a subclass of `Fn`."""

    def __init__(self, kind: type, parameters: tuple[Any, ...]) -> None:
        self.kind, self.parameters = kind, parameters
        super().__init__(f"Fn[{kind.__module__}.{kind.__qualname__}]")

    def get_call_type(self, context: Any, args: Any, keywords: Any) -> Any:
        return signature(types.none, *self.parameters, recvr=self)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, call: Any) -> type:
        return FnType


def constant_type(value: Any) -> Any:
    """The type that carries a compile-time value into a kernel."""
    if value is None:
        return types.none
    return types.literal(value) if isinstance(value, int) else StaticType(value)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, llvm_type(vector.element, vector.lanes))


@register_model(SpanType)
class _SpanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, span: SpanType) -> None:
        super().__init__(manager, span, BYTE_POINTER)


@register_model(FnType)
class _FnModel(models.PrimitiveModel):
    def __init__(self, manager: Any, fn: FnType) -> None:
        super().__init__(manager, fn, llvm_type("int64"))


@register_model(StaticType)
class _StaticModel(models.StructModel):
    def __init__(self, manager: Any, static: StaticType) -> None:
        super().__init__(manager, static, [])


@lower_constant(StaticType)
@lower_constant(FnType)
def _null_constant(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """Lower a constant as zeros.

    A static value takes no space. No address may be compiled in, so a constant `Fn` is null.
    """
    return context.get_constant_null(kind)


@infer_getattr
class _StaticAttributes(AttributeTemplate):
    key = StaticType

    def generic_resolve(self, static: StaticType, name: str) -> Any:
        return constant_type(getattr(static.value, name))


@lower_getattr_generic(StaticType)
def _static_attribute(context: Any, builder: Any, static: StaticType, _: Any, name: str) -> Any:
    value = getattr(static.value, name)
    return context.get_constant_generic(builder, constant_type(value), value)


@box(VectorType)
def _box_vector(vector: VectorType, _: Any, c: Any) -> Any:
    """Raise only when Python calls: an `@njit` helper may well return a vector to another."""
    advice = "simd.store it in an array, or return simd.reduce_sum(v) or a lane v[i]"
    c.pyapi.err_set_string("PyExc_TypeError", f"a {vector} cannot go to Python: {advice}")
    return c.pyapi.get_null_object()


@unbox(SpanType)
def _unbox_span(span: SpanType, array: Any, c: Any) -> Any:
    """Read only `PyArrayObject.data`. None gives null."""
    builder = c.builder
    address = cgutils.alloca_once_value(builder, ir.Constant(BYTE_POINTER, None))
    with builder.if_then(builder.icmp_unsigned("!=", array, c.pyapi.borrow_none())):
        field = cgutils.pointer_add(builder, array, DATA_OFFSET, address.type)
        builder.store(builder.load(field), address)
    return NativeValue(builder.load(address))
