"""One row for each operator: its reference, how to draw its calls, and their ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.signature import OPERATORS
from cpukernels.testing.operators import (
    attention,
    contractions,
    elementwise,
    indexing,
    products,
    reductions,
    resizing,
    windows,
)


class Row(NamedTuple):
    """What the tests know of an operator."""

    # Takes all of its arguments but `out`, and `algo` only if it has that parameter. It gives an
    # `Expected`, or a tuple of them.
    reference: Callable[..., Any]
    draw: Callable[..., tuple[Any, ...]]  # from a `Draw` to the required positional arguments
    ranks: tuple[int, ...] = 1, 2, 3  # of the main array, in the order in which `check` tries them
    dtypes: tuple[str, ...] = ("float32", "float64")


def _ufunc(function: np.ufunc, **accuracy: bool) -> Row:
    draw = elementwise.draw_unary if function.nin == 1 else elementwise.draw_binary
    return Row(partial(elementwise.ufunc, function, **accuracy), draw)


def _special(name: str) -> Row:
    return Row(partial(elementwise.special, name), elementwise.draw_unary)


def _along_axes(reference: Callable[..., Any], what: Any, **limits: Any) -> Row:
    return Row(partial(reference, what), partial(reductions.draw_reduction, **limits))


def _convolution(rank: int) -> Row:
    return Row(
        windows.convolution, partial(windows.draw_convolution, rank=rank), (rank + 2, rank + 1)
    )


def _pool(rank: int) -> Row:
    return Row(
        partial(windows.pool, rank), partial(windows.draw_pool, rank=rank), (rank + 2, rank + 1)
    )


_ARITHMETIC = "add subtract multiply divide sqrt negative abs maximum minimum square reciprocal"
_FUNCTIONS = """power exp exp2 expm1 log log2 log10 log1p logaddexp sin cos tan arcsin arccos arctan
    arctan2 sinh cosh tanh hypot cbrt"""
ROWS: dict[str, Row] = {
    **{x: _ufunc(getattr(np, x), correctly_rounded=True) for x in _ARITHMETIC.split()},
    **{x: _ufunc(getattr(np, x)) for x in _FUNCTIONS.split()},
    "erf": _special("erf"),
    "sigmoid": _special("sigmoid"),
    "silu": _special("silu"),
    "gelu": _special("gelu"),
    "swiglu": Row(partial(elementwise.gated, "silu"), elementwise.draw_binary),
    "geglu": Row(partial(elementwise.gated, "gelu"), elementwise.draw_binary),
    "relu": Row(elementwise.relu, elementwise.draw_unary),
    "clip": Row(elementwise.clip, elementwise.draw_clip),
    "where": Row(elementwise.where, elementwise.draw_where),
    "masked_fill": Row(elementwise.masked_fill, elementwise.draw_masked_fill),
    "convert": Row(elementwise.convert, elementwise.draw_convert, dtypes=("float32",)),
    "dequantize": Row(elementwise.convert, elementwise.draw_dequantize, dtypes=("float32",)),
    "sum": _along_axes(reductions.reduction, "sum"),
    "mean": _along_axes(reductions.reduction, "mean"),
    "var": _along_axes(reductions.reduction, "var"),
    "std": _along_axes(reductions.reduction, "std"),
    "prod": _along_axes(reductions.reduction, "prod"),
    "cumsum": _along_axes(reductions.reduction, "cumsum", several=False),
    "max": _along_axes(reductions.selection, np.max, least=1),
    "min": _along_axes(reductions.selection, np.min, least=1),
    "argmax": _along_axes(reductions.selection, np.argmax, least=1, several=False),
    "argmin": _along_axes(reductions.selection, np.argmin, least=1, several=False),
    **{
        x: _along_axes(reductions.skipping_nan, x)
        for x in ("nansum", "nanmean", "nanvar", "nanstd")
    },
    **{x.__name__: _along_axes(reductions.selection, x, least=1) for x in (np.nanmax, np.nanmin)},
    **{
        x.__name__: _along_axes(reductions.selection, x) for x in (np.any, np.all, np.count_nonzero)
    },
    "median": Row(reductions.median, partial(reductions.draw_reduction, least=1)),
    "quantile": Row(reductions.quantile, reductions.draw_quantile),
    "softmax": _along_axes(reductions.softmax, "softmax"),
    "log_softmax": _along_axes(reductions.softmax, "log_softmax"),
    "logsumexp": _along_axes(reductions.softmax, "logsumexp"),
    "cross_entropy": Row(reductions.cross_entropy, reductions.draw_cross_entropy, (2, 3, 1)),
    "layer_norm": Row(reductions.layer_norm, reductions.draw_layer_norm),
    "rms_norm": Row(partial(reductions.layer_norm, centred=False), reductions.draw_layer_norm),
    "group_norm": Row(reductions.group_norm, reductions.draw_group_norm, (4, 3, 2)),
    "batch_norm": Row(reductions.batch_norm, reductions.draw_batch_norm, (4, 3, 2)),
    "matmul": Row(products.matmul, products.draw_matmul, (2, 3, 4, 1)),
    "dot": Row(contractions.dot, products.draw_matmul, (2, 3, 1)),
    "vecdot": Row(contractions.vecdot, contractions.draw_vecdot),
    "tensordot": Row(contractions.tensordot, contractions.draw_tensordot, (2, 3)),
    "einsum": Row(contractions.einsum, contractions.draw_einsum, (2,)),
    "linear": Row(products.linear, products.draw_linear, (2, 3, 1)),
    "grouped_linear": Row(products.grouped_linear, products.draw_grouped_linear, (2,)),
    "moe": Row(products.moe, products.draw_moe, (2, 3, 1)),
    "moe_route": Row(products.moe_route, products.draw_moe_route),
    "conv1d": _convolution(1),
    "conv2d": _convolution(2),
    "conv3d": _convolution(3),
    **{f"conv_transpose{rank}d": _convolution(rank) for rank in (1, 2, 3)},
    **{f"{kind}_pool{rank}d": _pool(rank) for kind in ("max", "avg") for rank in (1, 2, 3)},
    "adaptive_avg_pool2d": Row(resizing.adaptive_pool, resizing.draw_adaptive_pool, (4, 3)),
    "interpolate": Row(resizing.interpolate, resizing.draw_interpolate, (4, 3, 5)),
    "gaussian_blur": Row(windows.gaussian_blur, windows.draw_blur, (2, 3)),
    "box_blur": Row(windows.box_blur, windows.draw_blur, (2, 3)),
    "greyscale": Row(windows.greyscale, windows.draw_greyscale, (3, 2, 4)),
    "attention": Row(attention.attention, attention.draw_attention, (2, 3, 4)),
    "mla_attention": Row(attention.mla_attention, attention.draw_mla_attention, (4,)),
    "paged_attention": Row(attention.paged_attention, attention.draw_paged, (4,)),
    "paged_append": Row(attention.paged_append, attention.draw_paged, (4,)),
    "rope": Row(attention.rope, attention.draw_rope, (2, 3, 4)),
    "sort": Row(indexing.sort, indexing.draw_sort),
    "argsort": Row(indexing.argsort, indexing.draw_sort),
    "topk": Row(indexing.topk, indexing.draw_topk),
    "take": Row(indexing.take, indexing.draw_take),
    "take_along_axis": Row(indexing.take_along_axis, partial(indexing.draw_take, along=True)),
    "compress": Row(indexing.compress, indexing.draw_compress),
    "scatter": Row(partial(indexing.scatter, np.take), indexing.draw_scatter),
    "scatter_along_axis": Row(
        partial(indexing.scatter, np.take_along_axis), partial(indexing.draw_scatter, along=True)
    ),
    "segment_reduce": Row(indexing.segment_reduce, indexing.draw_segment_reduce),
    "transpose": Row(indexing.transpose, indexing.draw_transpose, (2, 3, 4)),
    "concatenate": Row(partial(indexing.join, np.concatenate), indexing.draw_concatenate),
    "stack": Row(partial(indexing.join, np.stack), indexing.draw_stack),
    "pad": Row(indexing.pad, indexing.draw_pad),
    "searchsorted": Row(indexing.searchsorted, indexing.draw_searchsorted),
    "bincount": Row(indexing.bincount, indexing.draw_bincount, (1,)),
}
WITHOUT_REFERENCE = {
    "partition": "the order on either side of kth is free",
    "sample": "its result is random",
    "quantize": "its result is codes; compare their bytes, or check dequantize",
}


def operator_name(op: Any) -> str:
    """The name of an operator that has a row."""
    name = next((name for name, each in OPERATORS.items() if each is op), None)
    if name is None:
        got = getattr(op, "__name__", op)
        raise TypeError(f"testing: expected an operator such as cpukernels.matmul, got {got!r}")
    if name not in ROWS:
        reason = WITHOUT_REFERENCE.get(name, "none has been written")
        raise TypeError(f"testing: {name} has no reference: {reason}")
    return name
