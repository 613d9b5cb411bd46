"""Compiled code that holds the GIL and handles Python objects, as a C extension would.

It is for the path that every call takes. Between two large kernels the interpreter has left the
caches, and a line of Python then costs several times what it does in a loop.

An object is its address. Fields are read from the structures that CPython's headers and NumPy's
`ndarraytypes.h` declare; NumPy keeps its layout for all of version 2. Where
`offsets_hold` finds another layout, each builtin gives way to its twin in Python.

Without a GIL, another thread may free what a list or a dictionary holds at any moment. So only a
tuple's items are read in place.
"""

import ctypes
import functools
import operator
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.jit.compiled import CFunction
from cpukernels.runtime.cached import cached_property
from cpukernels.simd import TARGET, Span, address_of, cast, select, span_at, traced, when
from cpukernels.simd.calls import call_c

_HEADER = object.__basicsize__ // 8  # words; the last is the object's type
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_HEADER, _HEADER + 7)
_WRITEABLE = 0x400
_FASTCALL = 0x80
_RETURN, _NEW_FROM_DESCR = 76, 94  # in the table of `__multiarray_api.h`
_ITEMS, _CHARACTERS = tuple.__basicsize__, bytes.__basicsize__ - 1  # bytes from the object


@functools.cache
def offsets_hold() -> bool:
    """Whether known objects have their fields where this module reads them."""

    def field(x: Any, word: int, kind: Any = ctypes.c_size_t) -> int:
        return kind.from_address(id(x) + 8 * word).value

    array = np.zeros((5, 7), ">f4")[1:, ::2]
    dtype, pair, text = array.dtype, (array, None), b"eight by"
    axes = field(array, _SHAPE)
    description = ctypes.string_at(id(dtype) + 8 * (_HEADER + 1), 3)
    return (
        all(field(x, _HEADER - 1) == id(type(x)) for x in (array, pair, text))
        and all(field(x, _HEADER) == len(x) for x in (pair, text))
        and field(0.3, _HEADER, ctypes.c_double) == 0.3
        and field(pair, _ITEMS // 8) == id(array)
        and ctypes.string_at(id(text) + _CHARACTERS, len(text)) == text
        and field(array, _DATA) == array.ctypes.data
        and field(array, _RANK, ctypes.c_int) == array.ndim
        and field(array, _DTYPE) == id(dtype)
        and description == (dtype.kind + dtype.char + dtype.byteorder).encode()
        and field(array, _FLAGS, ctypes.c_int) == array.flags.num
        and array.flags.num & _WRITEABLE != 0
        and field(array, _STRIDES) == axes + 8 * array.ndim  # so `axes` is safe to follow
        and tuple((ctypes.c_int64 * 4).from_address(axes)) == array.shape + array.strides
    )


@traced
def _field(x: int, word: int, element: str = "int64") -> Any:
    return span_at(x + 8 * word, element)[0]


@traced
def type_of(x: int) -> int:
    """`type(x)`."""
    return _field(x, _HEADER - 1)


@traced
def length_of(x: int) -> int:
    """`len(x)`, for a tuple or a `bytes`."""
    return _field(x, _HEADER)


@traced
def items_of(a_tuple: int) -> Span:
    """The objects in a tuple. The references are the tuple's."""
    return span_at(a_tuple + _ITEMS, "int64")


@traced
def words_of(some_bytes: int) -> Span:
    """The contents of a `bytes`."""
    return span_at(some_bytes + _CHARACTERS, "int64")


@traced
def float_of(x: int) -> float:
    """The value of a `float`."""
    return _field(x, _HEADER, "float64")


@traced
def data_of(array: int, none: int) -> int:
    """The address of an array's first element, or 0 if `array` is the object `none`."""
    present = cast(array != none, "int64")
    return present * _field(array, present * _DATA)


@traced
def axes_of(array: int) -> tuple[int, Span, Span]:
    """An array's rank, shape and strides."""
    shape, strides = (span_at(_field(array, word), "int64") for word in (_SHAPE, _STRIDES))
    return _field(array, _RANK, "int32"), shape, strides


@traced
def dtype_word(array: int) -> int:
    """The kind, character, byte order and number of an array's dtype."""
    return _field(_field(array, _DTYPE), _HEADER + 1)


@traced
def is_writeable(array: int) -> Any:
    """`array.flags.writeable`."""
    return _field(array, _FLAGS, "int32") & _WRITEABLE != 0


@traced
def retain(x: int) -> int:
    """One more reference to `x`. 0 is allowed."""
    call_c("Py_IncRef", x)
    return x


@traced
def release(x: int) -> None:
    """Give up a reference. 0 is allowed."""
    call_c("Py_DecRef", x)


@traced
def new_tuple(*references: int) -> int:
    """Make a tuple, which takes the references over.

    Like each of them, it is 0 if memory ran out.
    """
    made = call_c("PyTuple_New", len(references))
    complete: Any = functools.reduce(operator.and_, (each != 0 for each in (made, *references)))
    with when(complete):
        for i, each in enumerate(references):
            items_of(made)[i] = each
    with when(~complete):
        for each in (made, *references):
            release(each)
    return select(complete, made, 0)


@traced
def new_bytes(words: Span, count: int) -> int:
    """A `bytes` of so many words, or 0 if memory ran out."""
    return call_c("PyBytes_FromStringAndSize", address_of(words), 8 * count)


@traced
def call_object(function: int, arguments: int = 0, count: int = 0) -> int:
    """A new reference to the result, or 0 after an exception. `arguments` is a C array."""
    return call_c("PyObject_Vectorcall", function, arguments, count, 0)


@functools.cache
def numpy_api() -> bytes:
    """The addresses that `new_array` needs: the type, and two functions of NumPy's C interface."""
    get = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    capsule = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
    table = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return struct.pack("3q", id(np.ndarray), table[_NEW_FROM_DESCR], table[_RETURN])


@traced
def new_array(api: Span, dtype: int, rank: int, shape: Span, strides: int) -> int:
    """An unset array, or 0 after an exception. `strides` is an address, or 0 for C order."""
    return call_c(api[1], api[0], retain(dtype), rank, address_of(shape), strides, 0, 0, 0)


@traced
def array_or_scalar(api: Span, array: int) -> int:
    """Trade the reference to an array without axes for its element. Any other stays."""
    return call_c(api[2], array)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class Builtin(CFunction):
    """A function `(state, arguments, count)` that returns a new reference, or 0 to raise.

    `arguments` is the address of a C array of `count` objects. Its twin is a Python function
    `(state, *arguments)` that does the same.
    """

    _twin: Callable[..., Any]

    def twin(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate the twin."""
        self._twin = function
        return function

    @cached_property
    def _definition(self) -> _MethodDef:
        name, address = self.function.__name__.encode(), self.load(int, int, int)[1]
        definition = _MethodDef(name, address, _FASTCALL)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # a builtin reads it as it dies
        return definition

    def bind(self, *state: Any) -> Callable[..., Any]:
        """A builtin for Python, whose `state` is this tuple."""
        if TARGET.compiles_only or not offsets_hold():
            return functools.partial(self._twin, state)
        return _new_builtin(self._definition, state, None)
