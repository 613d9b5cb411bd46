"""Vectors, spans and the primitives on them: the only code that builds LLVM IR.

The IR is generic, so one source serves AVX-512, AVX2, SSE and NEON.
"""

from cpukernels.simd.arithmetic import fma, maximum, minimum, select, sqrt
from cpukernels.simd.atomics import atomic_add, atomic_load, atomic_store, compare_and_swap, pause
from cpukernels.simd.compiler import inline
from cpukernels.simd.convert import bitcast, cast, iota, lanes, like, splat
from cpukernels.simd.elements import ELEMENTS, native_lanes, size_of
from cpukernels.simd.memory import (
    ALL,
    CACHE_LINE,
    address_of,
    advance,
    first,
    load,
    opaque,
    prefetch,
    settled,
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
from cpukernels.simd.target import TARGET
from cpukernels.simd.tracing import Span, Value, Vector, traced, when
