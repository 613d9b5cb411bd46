"""ATen's views, on arrays. A `clone` is one too, since nothing in the graph is changed in place."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import cpukernels as ck
from cpukernels.torch.nodes import by_overload


def reshape(x: Any, shape: Sequence[int]) -> Any:
    """What is a view in PyTorch may need a copy here, where the strides are others."""
    if x.flags.c_contiguous:
        return x.reshape(shape)
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        return ck.transpose(x, tuple(range(x.ndim))).reshape(shape)


def _expand(x: Any, sizes: tuple[int, ...], _implicit: bool) -> Any:
    shape = tuple(x.shape[i] if n < 0 else n for i, n in enumerate(sizes, -len(sizes)))
    return x if shape == x.shape else np.broadcast_to(x, shape)


def _along(x: Any, axis: int, index: Any) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (index, ...)]


def _squeeze(x: Any, axes: Any = None) -> Any:
    named = range(x.ndim) if axes is None else axes if isinstance(axes, tuple) else (axes,)
    return x.squeeze(tuple(i for i in named if x.ndim and x.shape[i] == 1))


def _split_at(x: Any, edges: Sequence[int], axis: int) -> list[Any]:
    return [_along(x, axis, slice(*pair)) for pair in itertools.pairwise(edges)]


VIEWS: dict[Any, Callable[..., Any]] = by_overload(
    {
        "view _unsafe_view": reshape,
        "alias detach clone": lambda x, *_: x,
        "t": lambda x: x.T,
        "transpose.int": lambda x, a, b: x.swapaxes(a, b) if x.ndim else x,
        "permute": lambda x, axes: x.transpose(axes),
        "expand": _expand,
        "unsqueeze": lambda x, axis: x[(slice(None),) * (axis % (x.ndim + 1)) + (None,)],
        "squeeze squeeze.dim squeeze.dims": _squeeze,
        "slice.Tensor": lambda x, axis, *ends: _along(x, axis, slice(*ends)),
        "select.int": _along,
        "unbind.int": lambda x, axis: [_along(x, axis, i) for i in range(x.shape[axis])],
        "split.Tensor": lambda x, n, axis: _split_at(x, range(0, x.shape[axis] + n, n), axis),
        "split_with_sizes": lambda x, sizes, axis: _split_at(
            x, [0, *itertools.accumulate(sizes)], axis
        ),
    }
)
VIEWS[operator.getitem] = operator.getitem
