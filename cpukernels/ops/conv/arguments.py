"""Checking a call's arrays against each other, and stating it as a `Convolution`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cpukernels.ops.conv.options import pad_pairs, per_axis
from cpukernels.ops.conv.problem import Convolution, Index, Slide, Tensor, index_of
from cpukernels.ops.matmul.activations import check_activation
from cpukernels.runtime.arrays import Array, element_of, result_for, stretched
from cpukernels.runtime.dtypes import common_dtype
from cpukernels.simd import ELEMENTS, cdiv, size_of

_MOST_RESULTS = 2**44  # elements: more than any memory holds


@contextmanager
def naming_shapes(op: str, x: Array, weight: Array) -> Iterator[None]:
    """Add the operator and the shapes to a ValueError."""
    try:
        yield
    except ValueError as error:
        shapes = f"x has shape {x.shape} and weight {weight.shape}"
        raise ValueError(f"{op}: {error} ({shapes})") from None


def split_shape(
    rank: int, x: Array, weight: Array, groups: int, channels_last: bool
) -> tuple[int, tuple[int, ...]]:
    """The channels and the spatial extents of `x`, after the checks that all convolutions share."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(f"x must have {rank + 2} axes, or {rank + 1} without the batch")
    if weight.ndim != rank + 2:
        raise ValueError(f"weight must have {rank + 2} axes")
    if 0 in weight.shape[2:]:
        raise ValueError("the kernel is empty")
    check_groups(weight, groups)
    shape = x.shape[-rank - 1 :]
    return (shape[-1], shape[:-1]) if channels_last else (shape[0], shape[1:])


def check_groups(weight: Array, groups: int) -> None:
    """Raise unless the weight's first axis can be cut into `groups`."""
    per_axis("groups", groups, 1)
    if len(weight) % groups:
        raise ValueError(f"groups={groups} does not divide the weight's first axis")


def forward_slides(
    space: tuple[int, ...], kernel: tuple[int, ...], stride: Any, padding: Any, dilation: Any
) -> list[Slide]:
    """How the kernel moves along each axis."""
    rank = len(space)
    steps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    slides = [Slide(n, 0, *rest) for n, *rest in zip(space, kernel, *steps, strict=True)]
    same = [(cdiv(s.inputs, s.stride) - 1) * s.stride + s.span - s.inputs for s in slides]
    pads = pad_pairs(padding, [max(total, 0) for total in same])
    padded = tuple(n + sum(pair) for n, pair in zip(space, pads, strict=True))
    spans = tuple(each.span for each in slides)
    if any(span > room for span, room in zip(spans, padded, strict=True)):
        raise ValueError(
            f"the kernel spans {spans}, which is larger than the padded input {padded}"
        )
    return [
        each._replace(outputs=(room - each.span) // each.stride + 1, before=before).simplified()
        for each, room, (before, _) in zip(slides, padded, pads, strict=True)
    ]


def tensor(element: str, shape: Any, strides: Any, rank: int, channels_last: bool) -> Tensor:
    """An array on the five axes. One of length 1 gets the stride that it has when contiguous."""
    lengths, steps = [1] * (rank + 2 - len(shape)) + [*shape], [0] * (rank + 2 - len(shape))
    steps += strides
    dense = size_of(element)
    for axis in reversed(range(rank + 2)):
        steps[axis] = dense if lengths[axis] == 1 else steps[axis]
        dense = steps[axis] * lengths[axis]
    channel = rank + 1 if channels_last else 1
    n, *space = (step for axis, step in enumerate(steps) if axis != channel)
    c = size_of(element) if lengths[channel] == 1 else steps[channel]
    return Tensor(element, index_of([n, *[0] * (3 - rank), *space], c))


def _elements(op: str, arrays: dict[str, Array | None]) -> tuple[dict[str, str], Any]:
    """Each argument's element type, and the result's dtype."""
    given = {name: each for name, each in arrays.items() if each is not None}
    dtype = common_dtype(op, **given)
    if ELEMENTS[element_of(dtype) or ""].kind != "f":
        raise TypeError(f"{op}: the result would have dtype {dtype}; convert an argument to float")
    return {name: element_of(each.dtype) or "" for name, each in given.items()}, dtype


def state(
    op: str,
    arrays: tuple[Any, ...],
    slides: list[Slide],
    filters: int,
    groups: int,
    channels_last: bool,
    activation: Any,
    packed: bool,
) -> Convolution:
    """The problem for (x, weight, bias, residual, out), whose result has `filters` channels."""
    x, weight, bias, residual, out = arrays
    elements, dtype = _elements(op, {"x": x, "weight": weight, "bias": bias, "residual": residual})
    rank, element = len(slides), element_of(dtype) or ""
    batch, space = x.shape[: -rank - 1], tuple(each.outputs for each in slides)
    shape = (*batch, *space, filters) if channels_last else (*batch, filters, *space)
    with naming_shapes(op, x, weight):
        if math.prod(max(each, 1) for each in shape) > _MOST_RESULTS:
            raise ValueError(f"a result of shape {shape} is too large")
        if bias is not None and bias.shape != (filters,):
            raise ValueError(f"bias has shape {bias.shape}, expected ({filters},)")
        skip = None if residual is None else stretched("residual", residual, shape)
    result, items = result_for(op, shape, dtype, out), math.prod(batch)
    channel_axis = -1 if channels_last else -rank - 1
    return Convolution(
        (result,),
        (Slide(items, items), *[Slide(1, 1)] * (3 - rank), *slides),
        groups,
        x.shape[channel_axis] // groups,
        filters // groups,
        ELEMENTS[element].register,
        tensor(elements["x"], x.shape, x.strides, rank, channels_last),
        tensor(elements["weight"], weight.shape, weight.strides, rank, False),
        tensor(element, shape, result.strides, rank, channels_last),
        None if bias is None else Tensor(elements["bias"], Index(0, 0, 0, 0, *bias.strides)),
        None if skip is None else tensor(elements["residual"], shape, skip, rank, channels_last),
        activation,
        packed,
        channel_axis,
    )


def analyser(op: str, rank: int) -> Callable[..., Convolution]:
    """The `analyse` function of a convolution over `rank` axes."""

    def analyse(*arguments: Any) -> Convolution:
        arrays, (x, weight) = arguments[:5], arguments[:2]
        stride, padding, dilation, groups, channels_last, activation, packed = arguments[5:]
        check_activation(op, activation)
        with naming_shapes(op, x, weight):
            channels, space = split_shape(rank, x, weight, groups, channels_last)
            if channels != groups * weight.shape[1]:
                expected = f"groups={groups} times the weight's {weight.shape[1]}"
                raise ValueError(f"x has {channels} channels, expected {expected}")
            slides = forward_slides(space, weight.shape[2:], stride, padding, dilation)
        return state(op, arrays, slides, len(weight), groups, channels_last, activation, packed)

    return analyse
