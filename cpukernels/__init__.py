"""The operators of machine learning as readable Numba loops, behind NumPy-compatible functions.

What `__all__` lists is public and kept for good. So are the documented names of `numpy`, `torch`,
`simd`, `testing` and `simt`; the other submodules are private.
"""

from cpukernels.dispatch.algorithm import Plan
from cpukernels.dispatch.explaining import explain
from cpukernels.dispatch.family import algorithms
from cpukernels.dispatch.profiling import profile
from cpukernels.dispatch.settings import config, get_num_threads
from cpukernels.formats.checkpoint import Weights, load_weights
from cpukernels.formats.quantized import Quantized
from cpukernels.formats.saved import save_weights
from cpukernels.gradients.api import vjp
from cpukernels.nopython.register import register as _register_with_numba
from cpukernels.ops.attention.api import attention, mla_attention, paged_append, paged_attention
from cpukernels.ops.attention.rotary import rope
from cpukernels.ops.contract.api import dot, einsum, tensordot, vecdot
from cpukernels.ops.conv.api import conv1d, conv2d, conv3d, pack_conv
from cpukernels.ops.conv.transposed import conv_transpose1d, conv_transpose2d, conv_transpose3d
from cpukernels.ops.elementwise.api import (
    abs,
    add,
    arccos,
    arcsin,
    arctan,
    arctan2,
    cbrt,
    clip,
    cos,
    cosh,
    divide,
    erf,
    exp,
    exp2,
    expm1,
    geglu,
    gelu,
    hypot,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    masked_fill,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    reciprocal,
    relu,
    sigmoid,
    silu,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    swiglu,
    tan,
    tanh,
    where,
)
from cpukernels.ops.elementwise.fusion import fuse
from cpukernels.ops.elementwise.reductions import (
    all,
    any,
    count_nonzero,
    nanmax,
    nanmean,
    nanmin,
    nanstd,
    nansum,
    nanvar,
)
from cpukernels.ops.image.api import box_blur, gaussian_blur, greyscale
from cpukernels.ops.index.api import (
    compress,
    scatter,
    scatter_along_axis,
    segment_reduce,
    take,
    take_along_axis,
)
from cpukernels.ops.index.histogram import bincount
from cpukernels.ops.matmul.api import linear, matmul
from cpukernels.ops.matmul.weights import Packed, pack_linear
from cpukernels.ops.moe.api import grouped_linear, moe, moe_route
from cpukernels.ops.move.api import concatenate, stack, transpose
from cpukernels.ops.move.pad import pad
from cpukernels.ops.norm.api import (
    batch_norm,
    group_norm,
    layer_norm,
    log_softmax,
    logsumexp,
    rms_norm,
    softmax,
)
from cpukernels.ops.norm.cross_entropy import cross_entropy
from cpukernels.ops.pool.api import (
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from cpukernels.ops.quantize.api import convert, dequantize, quantize
from cpukernels.ops.quantize.calibrate import calibrate
from cpukernels.ops.reduce.api import argmax, argmin, cumsum, max, mean, min, prod, std, sum, var
from cpukernels.ops.resize.api import interpolate
from cpukernels.ops.sort.api import argsort, partition, sample, sort, topk
from cpukernels.ops.sort.quantiles import median, quantile
from cpukernels.ops.sort.search import searchsorted
from cpukernels.runtime.machine import machine
from cpukernels.runtime.pool import set_num_threads
from cpukernels.spelling import shorten_signature as _shorten_signature
from cpukernels.tuning.tune import tune
from cpukernels.tuning.warmup import warmup

__version__ = "0.1.0"

_register_with_numba()

__all__ = [
    "Packed",
    "Plan",
    "Quantized",
    "Weights",
    "abs",
    "adaptive_avg_pool2d",
    "add",
    "algorithms",
    "all",
    "any",
    "arccos",
    "arcsin",
    "arctan",
    "arctan2",
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "bincount",
    "box_blur",
    "calibrate",
    "cbrt",
    "clip",
    "compress",
    "concatenate",
    "config",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "cos",
    "cosh",
    "count_nonzero",
    "cross_entropy",
    "cumsum",
    "dequantize",
    "divide",
    "dot",
    "einsum",
    "erf",
    "exp",
    "exp2",
    "explain",
    "expm1",
    "fuse",
    "gaussian_blur",
    "geglu",
    "gelu",
    "get_num_threads",
    "greyscale",
    "group_norm",
    "grouped_linear",
    "hypot",
    "interpolate",
    "layer_norm",
    "linear",
    "load_weights",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logaddexp",
    "logsumexp",
    "machine",
    "masked_fill",
    "matmul",
    "max",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "maximum",
    "mean",
    "median",
    "min",
    "minimum",
    "mla_attention",
    "moe",
    "moe_route",
    "multiply",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanstd",
    "nansum",
    "nanvar",
    "negative",
    "pack_conv",
    "pack_linear",
    "pad",
    "paged_append",
    "paged_attention",
    "partition",
    "power",
    "prod",
    "profile",
    "quantile",
    "quantize",
    "reciprocal",
    "relu",
    "rms_norm",
    "rope",
    "sample",
    "save_weights",
    "scatter",
    "scatter_along_axis",
    "searchsorted",
    "segment_reduce",
    "set_num_threads",
    "sigmoid",
    "silu",
    "sin",
    "sinh",
    "softmax",
    "sort",
    "sqrt",
    "square",
    "stack",
    "std",
    "subtract",
    "sum",
    "swiglu",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "topk",
    "transpose",
    "tune",
    "var",
    "vecdot",
    "vjp",
    "warmup",
    "where",
]

for _name in __all__:
    _shorten_signature(globals()[_name])
