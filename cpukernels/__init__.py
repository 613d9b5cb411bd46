"""The operators of machine learning as readable Numba loops, behind NumPy-compatible functions.

What `__all__` lists is public and kept for good. The submodules are private.
"""

from cpukernels.dispatch.algorithm import Plan
from cpukernels.dispatch.explaining import explain
from cpukernels.dispatch.family import algorithms
from cpukernels.dispatch.profiling import profile
from cpukernels.dispatch.settings import config, get_num_threads
from cpukernels.formats.checkpoint import Weights, load_weights
from cpukernels.formats.quantized import Quantized
from cpukernels.formats.saved import save_weights
from cpukernels.nopython.register import register as _register_with_numba
from cpukernels.ops.attention.api import attention, mla_attention, paged_append, paged_attention
from cpukernels.ops.attention.rotary import rope
from cpukernels.ops.conv.api import conv1d, conv2d, conv3d, pack_conv
from cpukernels.ops.conv.transposed import conv_transpose2d
from cpukernels.ops.elementwise.api import (
    abs,
    add,
    clip,
    cos,
    divide,
    erf,
    exp,
    expm1,
    geglu,
    gelu,
    log,
    log1p,
    masked_fill,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    relu,
    sigmoid,
    silu,
    sin,
    sqrt,
    subtract,
    swiglu,
    tanh,
    where,
)
from cpukernels.ops.elementwise.fusion import fuse
from cpukernels.ops.image.api import box_blur, gaussian_blur, greyscale
from cpukernels.ops.index.api import (
    compress,
    scatter,
    scatter_along_axis,
    segment_reduce,
    take,
    take_along_axis,
)
from cpukernels.ops.matmul.api import linear, matmul
from cpukernels.ops.matmul.weights import Packed, pack_linear
from cpukernels.ops.moe.api import grouped_linear, moe, moe_route
from cpukernels.ops.move.api import concatenate, transpose
from cpukernels.ops.norm.api import (
    batch_norm,
    group_norm,
    layer_norm,
    log_softmax,
    logsumexp,
    rms_norm,
    softmax,
)
from cpukernels.ops.pool.api import avg_pool2d, max_pool2d
from cpukernels.ops.quantize.api import convert, dequantize, quantize
from cpukernels.ops.quantize.calibrate import calibrate
from cpukernels.ops.reduce.api import argmax, argmin, cumsum, max, mean, min, prod, std, sum, var
from cpukernels.ops.sort.api import argsort, sample, sort, topk
from cpukernels.runtime.machine import machine
from cpukernels.runtime.pool import set_num_threads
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
    "add",
    "algorithms",
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "avg_pool2d",
    "batch_norm",
    "box_blur",
    "calibrate",
    "clip",
    "compress",
    "concatenate",
    "config",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "convert",
    "cos",
    "cumsum",
    "dequantize",
    "divide",
    "erf",
    "exp",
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
    "layer_norm",
    "linear",
    "load_weights",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "machine",
    "masked_fill",
    "matmul",
    "max",
    "max_pool2d",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mla_attention",
    "moe",
    "moe_route",
    "multiply",
    "negative",
    "pack_conv",
    "pack_linear",
    "paged_append",
    "paged_attention",
    "power",
    "prod",
    "profile",
    "quantize",
    "relu",
    "rms_norm",
    "rope",
    "sample",
    "save_weights",
    "scatter",
    "scatter_along_axis",
    "segment_reduce",
    "set_num_threads",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "sort",
    "sqrt",
    "std",
    "subtract",
    "sum",
    "swiglu",
    "take",
    "take_along_axis",
    "tanh",
    "topk",
    "transpose",
    "tune",
    "var",
    "warmup",
    "where",
]
