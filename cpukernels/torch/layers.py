"""The table from ATen's operators to ours. Each function takes arrays, in ATen's order.

The arrays have ATen's order of axes too, but any strides. A convolution gives its channels last in
memory, and what follows keeps the order that it finds.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.fx import Graph

import cpukernels as ck
from cpukernels.torch.interpolation import INTERPOLATE, is_ambiguous
from cpukernels.torch.nodes import (
    FLOATS,
    arguments,
    become,
    by_overload,
    candidates,
    same,
    value,
)
from cpukernels.torch.views import reshape

FURTHER_RESULTS = "its further results are used"
_TO_LAST = {n: (0, *range(2, n), 1) for n in (3, 4, 5)}  # by the number of axes
_TO_FIRST = {n: (0, n - 1, *range(1, n - 1)) for n in (3, 4, 5)}
_CONVOLUTIONS = {3: ck.conv1d, 4: ck.conv2d, 5: ck.conv3d}
_TRANSPOSED = {3: ck.conv_transpose1d, 4: ck.conv_transpose2d, 5: ck.conv_transpose3d}


def linear(x: Any, weight: Any, bias: Any, shape: Any = None, **epilogue: Any) -> Any:
    """A product whose rows, and those of its residual, are arranged in a shape."""
    if "residual" in epilogue:
        epilogue["residual"] = reshape(epilogue["residual"], (*x.shape[:-1], -1))
    y = ck.linear(x, weight, bias, **epilogue)
    return y if shape is None else y.reshape(shape)


def convolution(x: Any, weight: Any, bias: Any, **options: Any) -> Any:
    """It is transposed if it has an `output_padding`."""
    op = (_TRANSPOSED if "output_padding" in options else _CONVOLUTIONS)[x.ndim]
    if "residual" in options:
        options["residual"] = to_last(options["residual"])
    return to_first(op(to_last(x), weight, bias, channels_last=True, **options))


def to_last(x: Any) -> Any:
    """The view whose last axis is the channels."""
    return x.transpose(_TO_LAST[x.ndim])


def to_first(x: Any) -> Any:
    """The opposite of `to_last`."""
    return x.transpose(_TO_FIRST[x.ndim])


def has_channels_last(x: Any) -> bool:
    """Whether they come last in memory."""
    return x.ndim in _TO_LAST and x.strides[1] < x.strides[-1] and x.shape[1] > 1


def _window(op: Any, rank: int, x: Any, *args: Any, **options: Any) -> Any:
    if x.ndim == rank + 1 or not has_channels_last(x):
        return op(x, *args, **options)
    y = op(to_last(x), *args, channels_last=True, **options)
    return tuple(map(to_first, y)) if type(y) is tuple else to_first(y)


def max_pool(rank: int, x: Any, size: Any, *window: Any, **indices: Any) -> Any:
    """With `return_indices`, it gives both of ATen's results."""
    options = dict(zip(("stride", "padding", "dilation", "ceil_mode"), window, strict=True))
    return _window(getattr(ck, f"max_pool{rank}d"), rank, x, size, **options, **indices)


def _avg_pool(op: Any, rank: int, x: Any, size: Any, *window: Any) -> Any:
    names = "stride", "padding", "ceil_mode", "count_include_pad"
    return _window(op, rank, x, size, **dict(zip(names, window, strict=False)))


def _interpolate(x: Any, size: Any, factors: Any, mode: str, corners: Any, antialias: bool) -> Any:
    options = {"scale_factor": factors, "align_corners": bool(corners), "antialias": antialias}
    return _window(ck.interpolate, x.ndim - 2, x, size, mode=mode, **options)


def widths_of(pads: tuple[int, ...], rank: int) -> list[tuple[int, int]]:
    """A (before, after) pair for each axis. PyTorch counts the axes from the last."""
    return [(0, 0)] * (rank - len(pads) // 2) + [*zip(pads[-2::-2], pads[::-2], strict=True)]


def _pad(mode: str, x: Any, pads: tuple[int, ...], *filler: Any) -> Any:
    widths = widths_of(pads, x.ndim)
    pad = partial(ck.pad, mode=mode, constant_values=filler[0] if filler else None)
    if not has_channels_last(x):
        return pad(x, widths)
    return to_first(pad(to_last(x), [widths[i] for i in _TO_LAST[x.ndim]]))


def _cat(arrays: Any, axis: int) -> Any:
    if not all(map(has_channels_last, arrays)):
        return ck.concatenate(arrays, axis)
    rank = arrays[0].ndim
    return to_first(ck.concatenate([*map(to_last, arrays)], _TO_LAST[rank].index(axis % rank)))


def attention(q: Any, k: Any, v: Any, _dropout: float, causal: bool, mask: Any, scale: Any) -> Any:
    """PyTorch aligns the first query with the first key. The heads of a row lie together."""
    (items, heads, rows, _), window = q.shape, None
    if causal and rows != k.shape[2]:
        k, v, mask = k[:, :, :rows], v[:, :, :rows], None if mask is None else mask[..., :rows]
        causal, window = False, (None, rows - k.shape[2])
    out = np.empty((items, rows, heads, v.shape[3]), q.dtype).swapaxes(1, 2)
    return ck.attention(q, k, v, mask=mask, causal=causal, scale=scale, window=window, out=out)


def _from_zero(indices: Any) -> Any:
    """We would count a negative index from the end."""
    if (least := ck.min(indices)) < 0:
        raise IndexError(f"index {least} is out of range")
    return indices


def _gather(x: Any, axis: int, indices: Any, _sparse: bool) -> Any:
    """The indices may be shorter than `x` on the other axes."""
    part = (slice(None if i == axis % x.ndim else n) for i, n in enumerate(indices.shape))
    return ck.take_along_axis(x[*part], _from_zero(indices), axis)


def layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    """The shape is that of the last axes."""
    axis = tuple(range(-len(shape), 0)) if len(shape) > 1 else -1
    return ck.layer_norm(x, weight, bias, eps=eps, axis=axis)


def _floats(x: Any, *_: Any) -> str | None:
    if x.dtype not in FLOATS:
        return f"it works on {x.dtype}"
    return None if x.ndim else "its input has no axes"


def _unless(is_refused: Callable[..., Any], reason: str) -> Callable[..., str | None]:
    return lambda *args: _floats(*args) or (reason if is_refused(*args) else None)


def are_natural(*numbers: Any) -> bool:
    """Whether all are fixed numbers from 0 up."""
    return all(isinstance(n, int | float) and n >= 0 for n in numbers)


def _one_index(_x: Any, indices: Any) -> str | None:
    is_one = all(x is None for x in indices[:-1]) and indices[-1].dtype.itemsize > 1
    return None if is_one else "it has several indices, or a mask"


def _have_axes(x: Any, _axis: int, indices: Any, *_: Any) -> str | None:
    return None if x.ndim and indices.ndim else "an input has no axes"


def _one_dtype(tensors: Any, _axis: int) -> str | None:
    return None if len({x.dtype for x in tensors}) == 1 else "its inputs differ in dtype"


class Row(NamedTuple):
    """How to compute an operator's result or, if it has several, the first ones."""

    name: str
    functions: tuple[Callable[..., Any], ...]
    refusal: Callable[..., str | None]  # takes fake tensors, and gives the reason if there is one
    together: bool = False  # whether one function gives a tuple of all results


def _row(name: str, *functions: Callable[..., Any], refusal: Any = _floats) -> Row:
    return Row(name, functions, refusal)


def _pools(rank: int) -> dict[str, Row]:
    largest, mean = f"max_pool{rank}d", f"avg_pool{rank}d"
    return {
        f"{largest}_with_indices": _row(largest, partial(max_pool, rank)),
        mean: _row(
            mean,
            partial(_avg_pool, getattr(ck, mean), rank),
            refusal=_unless(lambda *args: args[-1] is not None, "it overrides the divisor"),
        ),
    }


def _along(op: Any) -> Callable[..., Any]:
    return lambda x, axis, keep: op(x, axis, keepdims=keep)


_EPS = _unless(lambda *args: not are_natural(args[-1]), "eps is negative, or varies")
_PADS = _unless(lambda _, pads, *__: not are_natural(*pads), "a width is negative, or varies")
LAYERS: dict[Any, Row] = by_overload(
    {
        "bmm mv dot": _row("matmul", lambda a, b: ck.matmul(a, b, dtype=a.dtype)),
        "_scaled_dot_product_flash_attention_for_cpu": _row(
            "attention",
            attention,
            refusal=_unless(
                lambda q, k, v, dropout, *_: dropout or not same(q.shape[0], k.shape[0]),
                "it has dropout, or its batch broadcasts",
            ),
        ),
        "native_layer_norm": _row("layer_norm", layer_norm, refusal=_EPS),
        "native_group_norm": _row(
            "group_norm",
            lambda x, weight, bias, *rest: ck.group_norm(x, rest[-2], weight, bias, eps=rest[-1]),
            refusal=_EPS,
        ),
        "_softmax": _row("softmax", lambda x, axis, _: ck.softmax(x, axis)),
        "_log_softmax": _row("log_softmax", lambda x, axis, _: ck.log_softmax(x, axis)),
        "logsumexp": _row(
            "logsumexp", lambda x, axes, keep: _along(ck.logsumexp)(x, axes or None, keep)
        ),
        "cumsum": _row(
            "cumsum",
            lambda x, axis, _: ck.cumsum(x, axis),
            refusal=_unless(lambda x, _, dtype: dtype not in (None, x.dtype), "it converts"),
        ),
        "argmax": _row("argmax", _along(ck.argmax)),
        "argmin": _row("argmin", _along(ck.argmin)),
        "max.dim": _row("max", _along(ck.max), _along(ck.argmax)),
        "min.dim": _row("min", _along(ck.min), _along(ck.argmin)),
        **_pools(2),
        **_pools(3),
        "_adaptive_avg_pool2d": _row(
            "adaptive_avg_pool2d", partial(_window, ck.adaptive_avg_pool2d, 2)
        ),
        "constant_pad_nd": _row("pad", partial(_pad, "constant"), refusal=_PADS),
        "reflection_pad1d reflection_pad2d reflection_pad3d": _row(
            "pad", partial(_pad, "reflect"), refusal=_PADS
        ),
        "cat": _row("concatenate", _cat, refusal=_one_dtype),
        "embedding": _row(
            "take", lambda table, indices, *_: ck.take(table, _from_zero(indices), 0)
        ),
        "index_select": _row(
            "take",
            lambda x, axis, indices: ck.take(x, _from_zero(indices), axis),
            refusal=_have_axes,
        ),
        "index.Tensor _unsafe_index.Tensor": _row(
            "take", lambda x, indices: ck.take(x, indices[-1], len(indices) - 1), refusal=_one_index
        ),
        "gather": _row("take_along_axis", _gather, refusal=_have_axes),
    }
)
LAYERS[INTERPOLATE] = _row(
    "interpolate",
    _interpolate,
    refusal=_unless(
        lambda _, __, factors, *___: is_ambiguous(factors),
        "a factor lies between 1 and 3, and is not 2",
    ),
)


def look_up(table: dict[Any, Row], graph: Graph) -> None:
    """Make each node that is in a table ours, unless its row refuses."""
    for node in candidates(graph, table):
        (name, functions, refusal, together), args = table[node.target], arguments(node)
        parts = {x: x.args[1] for x in node.users if x.target is operator.getitem} or {node: 0}
        if max(parts.values()) >= len(functions) and not together:
            node.meta["left"] = FURTHER_RESULTS
        elif reason := refusal(*value(args)):
            node.meta["left"] = reason
        elif together:
            become(node, name, functions[0], *args)
            for part in parts:
                part.meta["ours"] = name
        else:
            for part, index in parts.items():
                become(part, name, functions[index], *args)
