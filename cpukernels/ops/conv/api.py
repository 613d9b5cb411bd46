"""`conv1d`, `conv2d`, `conv3d` and `pack_conv`: their checks, and the table of algorithms."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.family import Family, public
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import pinned
from cpukernels.loops.window import Padding, PerAxis, WindowAxis, paddings, sizes, window_axis
from cpukernels.ops.conv.depthwise import depthwise, one_channel_a_group
from cpukernels.ops.conv.plan import direct, implicit
from cpukernels.ops.conv.problem import Convolution, Index, Tensor, tensor
from cpukernels.ops.conv.products import im2col, is_a_matrix_product, matrix_fits, pointwise
from cpukernels.ops.conv.rungs import RUNGS
from cpukernels.ops.conv.scalar import scalar
from cpukernels.ops.conv.weights import held_bytes, keeping_forms
from cpukernels.ops.conv.winograd.plan import small_square_kernel, winograd
from cpukernels.ops.matmul.activations import Activation, activation_key, check_activation
from cpukernels.ops.matmul.plan import remembered
from cpukernels.ops.matmul.weights import Packed
from cpukernels.ops.move.contiguous import contiguous
from cpukernels.runtime.arrays import Array, element_of, intake, result_for, stretched
from cpukernels.runtime.dtypes import common_dtype, float_element
from cpukernels.runtime.options import flag, whole_number
from cpukernels.simd import ELEMENTS

_MOST_RESULTS = 2**44  # elements: more than any memory holds


def _row(
    schedule: Callable[[Convolution, Settings], Schedule], **traits: Any
) -> Algorithm[Convolution]:
    """Make a row of the table, which prices the nominal problem and binds the exact one.

    It leaves a sum of no products to `scalar`.
    """

    def propose(p: Convolution, settings: Settings) -> Schedule:
        plan = schedule if p.flops else scalar
        priced = remembered(plan, p, settings)
        if settings.explaining or settings.workspace_limit is not None:  # the workspace counts
            return replace(plan(p, settings), cost=priced.cost, tasks=priced.tasks)
        return replace(priced, bind=lambda threads: plan(p, settings).bind(threads))

    return Algorithm(schedule.__name__, propose, **traits)


CONVOLUTIONS = (  # among equal costs, the first wins
    _row(pointwise, legal=is_a_matrix_product),
    _row(depthwise, legal=one_channel_a_group),
    _row(implicit),
    _row(direct),
    _row(winograd, legal=small_square_kernel, reproducible=False),
    _row(im2col, legal=matrix_fits, reproducible=False),
    _row(scalar, reproducible=False, reference=True),
    *RUNGS,
)


def _analyse(op: str, rank: int, *arguments: Any) -> Convolution:
    arrays, (x, weight) = arguments[:5], arguments[:2]
    stride, padding, dilation, groups, channels_last, *others = arguments[5:]
    check_activation(op, others[0])
    with naming_shapes(op, x, weight):
        channels, space, taps = split_shape(op, rank, x, weight, groups, channels_last)
        if channels != groups * weight.shape[1]:
            expected = f"groups={groups} times the weight's {weight.shape[1]}"
            raise ValueError(f"x has {channels} channels, expected {expected}")
        steps = sizes(op, "stride", stride, rank), sizes(op, "dilation", dilation, rank)
        axes = list(map(window_axis, space, taps, *steps, paddings(op, padding, rank)))
        if any(axis.outputs < 1 for axis in axes):
            padded = tuple(axis.before + axis.inputs + axis.after for axis in axes)
            reason = f"which is larger than the padded input {padded}"
            raise ValueError(f"the kernel spans {tuple(axis.span for axis in axes)}, {reason}")
    axes = [axis.simplified() for axis in axes]
    return state(op, arrays, axes, len(weight), groups, channels_last, *others)


@contextmanager
def naming_shapes(op: str, x: Array, weight: Array) -> Iterator[None]:
    """Add the operator and the shapes to a ValueError."""
    try:
        yield
    except ValueError as error:
        shapes = f"x has shape {x.shape} and weight {weight.shape}"
        raise ValueError(f"{op}: {str(error).removeprefix(f'{op}: ')} ({shapes})") from None


def split_shape(
    op: str, rank: int, x: Array, weight: Array, groups: int, channels_last: bool
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Make the checks that all convolutions share. Give x's channels and space, and the taps."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(f"x must have {rank + 2} axes, or {rank + 1} without the batch")
    if weight.ndim != rank + 2:
        raise ValueError(f"weight must have {rank + 2} axes")
    taps = _fixed(weight.shape)[2:]
    if 0 in taps:
        raise ValueError("the kernel is empty")
    if len(weight) % sizes(op, "groups", groups, 1)[0]:
        raise ValueError(f"groups={groups} does not divide the weight's first axis")
    shape = x.shape[-rank - 1 :]
    return (shape[-1], shape[:-1], taps) if channels_last else (shape[0], shape[1:], taps)


def _fixed(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Pin a weight's or a bias's sizes: only the pixels vary among the calls that share a plan."""
    return tuple(map(pinned, sizes))


def state(
    op: str,
    arrays: tuple[Any, ...],
    axes: Sequence[WindowAxis],
    filters: int,
    groups: int,
    channels_last: bool,
    activation: Any,
    packed: bool,
    finite: bool,
) -> Convolution:
    """State the problem for (x, weight, bias, residual, out), with `filters` output channels."""
    x, weight, bias, residual, out = arrays
    given = {"x": x, "weight": weight, "bias": bias, "residual": residual}
    dtype = common_dtype(op, **{name: each for name, each in given.items() if each is not None})

    def element(array: Any) -> str:
        return element_of(array.dtype) or ""

    if ELEMENTS[element_of(dtype) or ""].kind != "f":
        raise TypeError(f"{op}: the result would have dtype {dtype}; convert an argument to float")
    rank, space = len(axes), tuple(axis.outputs for axis in axes)
    batch, channel_axis = x.shape[: -rank - 1], -1 if channels_last else -rank - 1
    shape = (*batch, *space, filters) if channels_last else (*batch, filters, *space)
    with naming_shapes(op, x, weight):
        if math.prod(max(each, 1) for each in shape) > _MOST_RESULTS:
            raise ValueError(f"a result of shape {shape} is too large")
        if bias is not None and bias.shape != (filters,):
            raise ValueError(f"bias has shape {bias.shape}, expected ({filters},)")
        skip = None if residual is None else stretched("residual", residual, shape)
    result, items = result_for(op, shape, dtype, out), math.prod(batch)
    arithmetic = ELEMENTS[element(result)].register
    return Convolution(
        (result,),
        (WindowAxis(items, items), *[WindowAxis(1, 1)] * (3 - rank), *axes),
        groups,
        x.shape[channel_axis] // groups,
        filters // groups,
        arithmetic,
        tensor(element(x), x.shape, x.strides, rank, channels_last),
        tensor(element(weight), _fixed(weight.shape), _fixed(weight.strides), rank, False),
        tensor(element(result), shape, result.strides, rank, channels_last),
        None if bias is None else Tensor(element(bias), Index(0, 0, 0, 0, *_fixed(bias.strides))),
        None if skip is None else tensor(element(residual), shape, skip, rank, channels_last),
        (None, None, contiguous(bias, arithmetic)),
        activation,
        packed,
        finite,
        channel_axis,
    )


def frozen(op: str, name: str, value: Any, depth: int) -> Any:
    """Turn an option into ints and tuples, so that neither 1.0 nor True is remembered as 1.

    Every call pays for this, so the values are checked only when a call is first planned.
    """
    if type(value) is int:
        return value
    if isinstance(value, np.ndarray) and value.size <= 6:
        value = value.tolist()
    if depth and isinstance(value, tuple | list):
        if len(value) > 3:
            raise ValueError(f"{op}: {name} has {len(value)} items, expected one for each axis")
        return tuple([frozen(op, name, each, depth - 1) for each in value])
    return whole_number(op, name, value, "made of integers")


def unpack(op: str, weight: Any, options: tuple[Any, ...], extra: Any) -> tuple[Any, Any]:
    """Give the weight as an array, and a hashable key: `options`, `extra`, `packed`, `finite`."""
    stride, padding, dilation, groups, channels_last = options
    groups = groups if type(groups) is int else frozen(op, "groups", groups, 0)
    finite = packed = isinstance(weight, PackedConv)
    if packed:
        if groups not in (1, weight.groups):
            raise ValueError(f"{op}: groups={groups}, but the weight is packed for {weight.groups}")
        weight, groups, finite = weight.weight, weight.groups, weight.finite
    stride = stride if type(stride) is int else frozen(op, "stride", stride, 1)
    padding = padding if isinstance(padding, str) else frozen(op, "padding", padding, 2)
    dilation = dilation if type(dilation) is int else frozen(op, "dilation", dilation, 1)
    channels_last = flag(op, "channels_last", channels_last)
    return weight, (stride, padding, dilation, groups, channels_last, extra, packed, finite)


def _family(rank: int) -> Family[Convolution]:
    op, roles = f"conv{rank}d", {"optional": (2, 3), "in_place": (3,)}
    analyse = functools.partial(_analyse, op, rank)
    return Family(op, analyse, *CONVOLUTIONS, **roles, any_strides=True)


CONV1D, CONV2D, CONV3D = map(_family, (1, 2, 3))


def _run(family: Family[Convolution], *arguments: Any) -> Array:
    x, weight, bias, options, activation, residual, out, algo = arguments
    array, key = unpack(family.op, weight, options, activation_key(activation))
    given = x, weight, bias, *options, activation, residual
    return family.run((x, array, bias, residual), key, out, algo, given)


@CONV1D.operator
def conv1d(
    x: ArrayLike,
    weight: ArrayLike | Packed,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """Convolution along one axis. The keywords and the numerics are those of `conv2d`.

    Parameters
    ----------
    x : array_like
        (N, C, L), or (N, L, C) with `channels_last`. N may be left out.
    weight : array_like or Packed
        (out_channels, C / groups, K).
    bias : array_like, optional
        (out_channels,).

    Returns
    -------
    ndarray
        (N, out_channels, L_out), or with the channels last.

    Examples
    --------
    A causal filter pads only before the signal:

    >>> ck.conv1d([[1.0, 2.0, 4.0]], [[[-1.0, 1.0]]], padding=[(1, 0)])
    array([[1., 1., 2.]])
    """
    options = stride, padding, dilation, groups, channels_last
    return _run(CONV1D, x, weight, bias, options, activation, residual, out, algo)


@CONV2D.operator
def conv2d(
    x: ArrayLike,
    weight: ArrayLike | Packed,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`activation(convolution + bias + residual)` over two axes, in one pass over the result.

    As in PyTorch, the kernel is not flipped.

    Parameters
    ----------
    x : array_like
        (N, C, H, W), or (N, H, W, C) with `channels_last`. N may be left out.
    weight : array_like or Packed
        (out_channels, C / groups, KH, KW) in either order of `x`. For a weight that is used
        often, see `pack_conv`.
    bias : array_like, optional
        (out_channels,).
    stride, dilation : int, or one for each axis
    padding : int, one int or (before, after) pair for each axis, "valid" or "same"
        "same" gives `ceil(n / stride)` outputs, and puts an odd cell at the end.
    groups : int
        Each group of output channels reads only its own group of input channels.
    channels_last : bool
    activation : str or function, optional
        As for `linear`.
    residual : array_like, optional
        Broadcast to the result's shape.
    out : ndarray, optional
        Where to put the result. It may be `residual` itself.
    algo : str, optional
        One of `algorithms(conv2d)`, in place of the cheapest.

    Returns
    -------
    ndarray
        (N, out_channels, H_out, W_out), or with the channels last; of the arguments' common type.

    Notes
    -----
    A sum of k products errs by at most `(k + 2) * (eps * conv2d(abs(x), abs(weight)) + tiny)`, with
    `tiny` the smallest subnormal. "winograd", the usual choice for 3 by 3 kernels, has larger
    factors (see the manual); `config(mode="reproducible")` rules it out. Small integers sum
    exactly. float16 and bfloat16 are summed in float32 and rounded once. NaN, infinity and
    outliers reach only the outputs that read them.

    Examples
    --------
    >>> ck.conv2d(np.ones((1, 1, 2, 3)), np.ones((1, 1, 3, 3)), padding="same")
    array([[[[4., 6., 4.],
             [4., 6., 4.]]]])
    """
    options = stride, padding, dilation, groups, channels_last
    return _run(CONV2D, x, weight, bias, options, activation, residual, out, algo)


@CONV3D.operator
def conv3d(
    x: ArrayLike,
    weight: ArrayLike | Packed,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """Convolution over three axes. The keywords and the numerics are those of `conv2d`.

    Parameters
    ----------
    x : array_like
        (N, C, D, H, W), or (N, D, H, W, C) with `channels_last`. N may be left out.
    weight : array_like or Packed
        (out_channels, C / groups, KD, KH, KW).
    bias : array_like, optional
        (out_channels,).

    Returns
    -------
    ndarray
        (N, out_channels, D_out, H_out, W_out), or with the channels last.

    Examples
    --------
    >>> ck.conv3d(np.ones((1, 2, 8, 8, 8)), np.ones((5, 2, 2, 2, 2)), stride=2).shape
    (1, 5, 4, 4, 4)
    """
    options = stride, padding, dilation, groups, channels_last
    return _run(CONV3D, x, weight, bias, options, activation, residual, out, algo)


class PackedConv(Packed):
    """A copy of a weight, with the forms that calls have needed so far."""

    def __init__(self, weight: Array, groups: int) -> None:
        self.weight, self.groups = keeping_forms(weight), groups
        self.shape, self.dtype = weight.shape, weight.dtype
        self.finite = bool(np.isfinite(weight).all())

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return held_bytes(self.weight)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("Packed: its weights cannot be viewed without a copy")
        return np.array(self.weight, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(pack_conv, groups=self.groups), (self.weight,)

    def _outline(self) -> dict[str, Any]:
        return super()._outline() | {"groups": self.groups}


@public
def pack_conv(weight: ArrayLike | Packed, *, groups: int = 1) -> Packed:
    """Keep a weight, so that a convolution need not rearrange it at every call.

    Each algorithm's form of it is built by the first call that needs it.

    Parameters
    ----------
    weight : array_like
        (out_channels, in_channels / groups, *kernel), of a float type. For a transposed
        convolution, (in_channels, out_channels / groups, *kernel).
    groups : int
        It is remembered: calls need not repeat it.

    Examples
    --------
    >>> weight = ck.pack_conv(np.ones((2, 1, 3), np.float32), groups=2)
    >>> ck.conv1d(np.ones((1, 2, 4), np.float32), weight)
    array([[[3., 3.],
            [3., 3.]]], dtype=float32)
    """
    op, groups = "pack_conv", frozen("pack_conv", "groups", groups, 0)
    if isinstance(weight, PackedConv):
        unpack(op, weight, (1, 0, 1, groups, False), None)  # which checks `groups`
        return weight
    array = intake(weight, op)
    float_element(op, "weight", array)
    shape = f"(weight has shape {array.shape})"
    if array.ndim not in (3, 4, 5):
        raise ValueError(f"{op}: weight must have 3, 4 or 5 axes {shape}")
    if len(array) % sizes(op, "groups", groups, 1)[0]:
        raise ValueError(f"{op}: groups={groups} does not divide the weight's first axis {shape}")
    return PackedConv(array, groups)
