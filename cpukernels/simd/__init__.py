"""Vectors, spans and the primitives on them.

The IR is generic, so one source serves AVX-512, AVX2, SSE and NEON.
"""

from cpukernels.jit.compiler import inline
from cpukernels.jit.core import CORE
from cpukernels.jit.elements import ELEMENTS, native_lanes, size_of
from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import Span, Value, Vector, traced, when
from cpukernels.simd.arithmetic import cdiv, divide, fma, maximum, minimum, round_up, select, sqrt
from cpukernels.simd.atomics import atomic_add, atomic_load, atomic_store, compare_and_swap, pause
from cpukernels.simd.convert import bitcast, cast, iota, lanes, like, splat
from cpukernels.simd.memory import (
    ALL,
    CACHE_LINE,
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
