"""The Numba type of a weight that is passed to `@njit` code, which only hands it to operators."""

import functools
from collections.abc import Callable
from typing import Any

from numba.core import cgutils, errors, types
from numba.core.datamodel import models
from numba.core.typing.typeof import Purpose, typeof_impl
from numba.extending import NativeValue, box, make_attribute_wrapper, register_model, unbox

from cpukernels.jit.frames import Kind


class WeightType(types.Type):
    """A reference to a Python object, with its shape and a serial number that no other gets."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        super().__init__(f"{kind.value}({kind.dtype}, {kind.ndim}d)")


@register_model(WeightType)
class _WeightModel(models.StructModel):
    def __init__(self, manager: Any, weight: WeightType) -> None:
        members = {
            "meminfo": types.MemInfoPointer(types.voidptr),  # which owns the reference
            "address": types.int64,
            "serial": types.int64,
            "shape": types.UniTuple(types.int64, weight.kind.ndim),
        }
        super().__init__(manager, weight, list(members.items()))


make_attribute_wrapper(WeightType, "shape", "shape")


def call_python(python: Any, module: str, function: str, argument: Any) -> Any:
    """Emit a call, with the GIL, of a function that gives an int. After an exception, it is 0."""
    builder = python.builder
    result = cgutils.alloca_once_value(builder, python.longlong(0))
    imported = python.import_module(python.context.insert_const_string(builder.module, module))
    with builder.if_then(cgutils.is_not_null(builder, imported)):
        number = python.call_method(imported, function, [argument])
        with builder.if_then(cgutils.is_not_null(builder, number)):
            builder.store(python.long_as_longlong(number), result)
        python.decref(number)
    python.decref(imported)
    return builder.load(result)


@unbox(WeightType)
def _unbox(weight: WeightType, x: Any, c: Any) -> Any:
    made = cgutils.create_struct_proxy(weight)(c.context, c.builder)
    made.serial = call_python(c.pyapi, "cpukernels.nopython.weights", "serial_of", x)
    with c.builder.if_then(cgutils.is_not_null(c.builder, made.serial)):
        made.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(x, x)
        made.address = c.builder.ptrtoint(x, made.serial.type)
        shape = c.pyapi.object_getattr_string(x, "shape")
        made.shape = c.unbox(types.UniTuple(types.int64, weight.kind.ndim), shape).value
        c.pyapi.decref(shape)
    return NativeValue(made._getvalue(), is_error=cgutils.is_null(c.builder, made.serial))


@box(WeightType)
def _box(weight: WeightType, value: Any, c: Any) -> Any:
    x = c.builder.inttoptr(c.context.make_helper(c.builder, weight, value).address, c.pyapi.pyobj)
    c.pyapi.incref(x)
    c.context.nrt.decref(c.builder, weight, value)
    return x


def define_weight(cls: type, describe: Callable[[Any], Kind]) -> None:
    """Let instances of a class be arguments of `@njit` functions."""
    type_for = functools.cache(WeightType)

    @typeof_impl.register(cls)
    def typeof(x: Any, context: Any) -> WeightType:
        if context.purpose == Purpose.constant:
            raise errors.TypingError(f"a {cls.__name__} cannot be a global here; pass it in")
        return type_for(describe(x))
