"""The same values, arranged in memory in every way that users bring."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.runtime.arrays import Array
from cpukernels.testing.floats import is_float

Arrangement = Callable[[Array], Array]


def poisoned(shape: Any, dtype: Any) -> Array:
    """An array whose contents would show in any result that used them."""
    return np.full(shape, 1 if np.dtype(dtype).kind in "biu" else np.nan, dtype)


def _filled(view: Array, values: Array) -> Array:
    view[...] = values
    return view


def _room(shape: Any, x: Array) -> Array:
    """Memory to put `x` in. A read of a float between or beside its elements gives NaN."""
    return (poisoned if is_float(x.dtype) else np.zeros)(shape, x.dtype)


def _sliced(x: Array, room: Array, along_each_axis: slice) -> Array:
    index: Any = (*[along_each_axis] * x.ndim, ...)
    return _filled(room[index], x)


def contiguous(x: Array) -> Array:
    """A copy in C order, with a margin of a few vectors on each side."""
    return _filled(_room(x.size + 128, x)[64:-64].reshape(x.shape), x)


def strided(x: Array) -> Array:
    """A copy that is contiguous along no axis."""
    return _sliced(x, _room([2 * n + 1 for n in x.shape], x), slice(1, None, 2))


def _forbid(pages: Array) -> None:
    where = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.nbytes)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_uint32())
        assert ctypes.WinDLL("kernel32").VirtualProtect(*where, no_access, before)
    else:
        assert ctypes.CDLL(None).mprotect(*where, 0) == 0


def guarded(x: Array, *, at_start: bool = False) -> Array:
    """A copy that ends (or starts) at a page on which any access crashes."""
    page = mmap.PAGESIZE
    room = -(-x.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        _forbid(block[offset : offset + page])
    start = page if at_start else page + room - x.nbytes
    return _filled(block[start : start + x.nbytes].view(x.dtype).reshape(x.shape), x)


def _unaligned(x: Array) -> Array:
    return _filled(np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape), x)


def _record_field(x: Array) -> Array:
    return _filled(np.zeros(x.shape, [("flag", np.uint8), ("x", x.dtype)])["x"], x)


def _other_byte_order(x: Array) -> Array:
    return x.astype(x.dtype.newbyteorder()) if x.dtype.kind in "fiu" else x.copy()


_VIEWS: dict[str, Arrangement] = {
    "last axes swapped": lambda x: x.mT.copy().mT if x.ndim > 1 else x.copy(),
    "padded": lambda x: _sliced(x, _room([n + 3 for n in x.shape], x), slice(1, -2)),
    "strided": strided,
    "reversed": lambda x: _sliced(x, _room(x.shape, x), slice(None, None, -1)),
}
# For users' functions: Numba takes all of these, and a small overrun does not crash.
ORDINARY: tuple[Arrangement, ...] = (contiguous, lambda x: contiguous(x.T).T, *_VIEWS.values())
ARRANGEMENTS: dict[str, Arrangement] = {
    "before a guard page": guarded,
    "after a guard page": lambda x: guarded(x, at_start=True),
    "Fortran, before a guard page": lambda x: guarded(x.T).T,
    **_VIEWS,
    "unaligned": _unaligned,
    "record field": _record_field,
    "other byte order": _other_byte_order,
}
