"""What a tile kernel may call: the counterpart of `triton.language`."""

# ruff: noqa: F401

import typing as _typing

from cpukernels.simt.tile import maths as math
from cpukernels.simt.tile.access import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
    load,
    store,
)
from cpukernels.simt.tile.checks import (
    assume,
    debug_barrier,
    device_assert,
    device_print,
    max_constancy,
    max_contiguous,
    multiple_of,
    static_assert,
    static_print,
)
from cpukernels.simt.tile.dtypes import (
    bfloat16,
    dtype,
    float16,
    float32,
    float64,
    int1,
    int8,
    int16,
    int32,
    int64,
    pointer_type,
    uint8,
    uint16,
    uint32,
    uint64,
)
from cpukernels.simt.tile.lowering import loop_range as range
from cpukernels.simt.tile.lowering import static_range
from cpukernels.simt.tile.maths import (
    PropagateNan,
    abs,
    argmax,
    argmin,
    ceil,
    clamp,
    cos,
    cumsum,
    dot,
    erf,
    exp,
    exp2,
    floor,
    fma,
    log,
    log2,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    sqrt_rn,
    sum,
    where,
)
from cpukernels.simt.tile.maths import reduce_max as max
from cpukernels.simt.tile.maths import reduce_min as min
from cpukernels.simt.tile.operators import cdiv
from cpukernels.simt.tile.shapes import (
    arange,
    broadcast,
    broadcast_to,
    cast,
    expand_dims,
    full,
    join,
    num_programs,
    permute,
    program_id,
    ravel,
    reshape,
    split,
    trans,
    zeros,
    zeros_like,
)

if _typing.TYPE_CHECKING:  # a parameter with this annotation is whatever was passed
    constexpr: _typing.TypeAlias = _typing.Any
else:
    from cpukernels.simt.tile.dtypes import constexpr


def __getattr__(name: str) -> object:
    raise AttributeError(f"the simulator's tile language does not offer tl.{name}")
