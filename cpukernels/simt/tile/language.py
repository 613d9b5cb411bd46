"""What a tile kernel may call: the counterpart of `triton.language`."""

# ruff: noqa: F401

import sys as _sys
import typing as _typing
from builtins import slice, tuple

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
)
from cpukernels.simt.tile.blocks import (
    advance,
    load,
    load_tensor_descriptor,
    make_block_ptr,
    make_tensor_descriptor,
    store,
    store_tensor_descriptor,
    tensor_descriptor,
)
from cpukernels.simt.tile.checks import (
    assume,
    condition,
    debug_barrier,
    device_assert,
    device_print,
    max_constancy,
    max_contiguous,
    multiple_of,
    static_assert,
    static_print,
)
from cpukernels.simt.tile.combining import (
    associative_scan,
    bitonic_merge,
    flip,
    gather,
    histogram,
    map_elementwise,
    reduce,
    reduce_or,
    sort,
    topk,
    xor_sum,
)
from cpukernels.simt.tile.dtypes import (
    bfloat16,
    block_type,
    const,
    dtype,
    float8e4b8,
    float8e4b15,
    float8e4nv,
    float8e5,
    float8e5b16,
    float16,
    float32,
    float64,
    get_int_dtype,
    int1,
    int8,
    int16,
    int32,
    int64,
    pi32_t,
    pointer_type,
    uint8,
    uint16,
    uint32,
    uint64,
)
from cpukernels.simt.tile.host import target_info
from cpukernels.simt.tile.libdevice import extra
from cpukernels.simt.tile.lowering import aggregate as _aggregate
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
    cumprod,
    cumsum,
    div_rn,
    dot,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    maximum,
    minimum,
    rsqrt,
    sin,
    sqrt,
    sqrt_rn,
    sum,
    umulhi,
    where,
)
from cpukernels.simt.tile.maths import reduce_max as max
from cpukernels.simt.tile.maths import reduce_min as min
from cpukernels.simt.tile.operators import add, cdiv, mul, sub
from cpukernels.simt.tile.random import (
    pair_uniform_to_normal,
    philox,
    philox_impl,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    uint_to_uniform_float,
)
from cpukernels.simt.tile.shapes import (
    arange,
    broadcast,
    broadcast_to,
    cast,
    cat,
    expand_dims,
    full,
    item,
    join,
    num_programs,
    permute,
    program_id,
    ravel,
    reshape,
    split,
    squeeze,
    to_tensor,
    trans,
    unsqueeze,
    view,
    zeros,
    zeros_like,
)
from cpukernels.simt.tile.standard import (
    atomic_load,
    atomic_store,
    dot_scaled,
    expect_zero,
    interleave,
    sigmoid,
    softmax,
    swizzle2d,
)
from cpukernels.simt.tile.tensor import MAX_ELEMENTS as TRITON_MAX_TENSOR_NUMEL
from cpukernels.simt.tile.tensor import Tensor as tensor

if _typing.TYPE_CHECKING:  # a parameter with this annotation is whatever was passed
    constexpr: _typing.TypeAlias = _typing.Any
else:
    from cpukernels.simt.tile.dtypes import constexpr

core = standard = random = _sys.modules[
    __name__
]  # in Triton, the modules that these names are from


def __getattr__(name: str) -> object:
    raise AttributeError(f"the simulator's tile language does not offer tl.{name}")
