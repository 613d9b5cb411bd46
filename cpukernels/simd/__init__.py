"""Explicit vectors for any `@numba.njit` function. One source serves AVX-512, AVX2, SSE and NEON.

What `__all__` lists is public, and takes NumPy's arrays. The library's own kernels give the same
verbs spans, and use the other names here too.

Examples
--------
>>> @njit
... def dot(a, b):
...     total = simd.splat(0, a.dtype)
...     for i in range(0, a.size, simd.lanes(a)):
...         total = simd.fma(simd.load(a, i, a.size - i), simd.load(b, i, a.size - i), total)
...     return simd.reduce_sum(total)
>>> dot(np.arange(21.0), np.ones(21))
210.0
"""

from typing import TYPE_CHECKING, Any

from cpukernels.jit.compiler import inline
from cpukernels.jit.core import CORE
from cpukernels.jit.elements import ELEMENTS, native_lanes, size_of
from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import Span, Value, Vector, traced, unrolled, when
from cpukernels.simd import maths
from cpukernels.simd.arithmetic import (
    cdiv,
    divide,
    fma,
    maximum,
    minimum,
    of_floats,
    round_up,
    select,
    sqrt,
)
from cpukernels.simd.arrays import CACHE_LINE, aligned_empty, as_bits
from cpukernels.simd.atomics import atomic_add, atomic_load, atomic_store, compare_and_swap, pause
from cpukernels.simd.convert import bitcast, cast, iota, lanes, like, splat
from cpukernels.simd.gather import gather
from cpukernels.simd.memory import (
    ALL,
    address_of,
    advance,
    first,
    load,
    pin_to_register,
    prefetch,
    scheduling_barrier,
    span_at,
    stack,
    store,
    view,
)
from cpukernels.simd.shuffle import (
    halves,
    reduce_max,
    reduce_min,
    reduce_sum,
    reduce_sums,
    shuffle,
    transpose,
)

__all__ = [
    "aligned_empty",
    "as_bits",
    "cast",
    "fma",
    "gather",
    "iota",
    "lanes",
    "load",
    "maximum",
    "minimum",
    "prefetch",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "select",
    "shuffle",
    "splat",
    "sqrt",
    "store",
    "unrolled",
]
# Each elementary function that holds for all arguments is a verb too.
_MATHS = [name for name in maths.__all__ if name != "exp_of_nonpositive"]
globals().update({name: of_floats(getattr(maths, name)) for name in _MATHS})
__all__ += _MATHS

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
