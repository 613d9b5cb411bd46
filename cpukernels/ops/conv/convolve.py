"""`conv1d`, `conv2d` and `conv3d`, and their algorithms. Among equal costs, the first wins."""

from typing import Any

from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.dispatch.family import Family
from cpukernels.ops.conv.arguments import analyser
from cpukernels.ops.conv.depthwise import depthwise, one_channel_a_group
from cpukernels.ops.conv.direct import direct
from cpukernels.ops.conv.im2col import im2col, matrix_fits
from cpukernels.ops.conv.implicit import implicit
from cpukernels.ops.conv.options import Padding, PerAxis, frozen
from cpukernels.ops.conv.padding import guarded
from cpukernels.ops.conv.plain import blocked, naive
from cpukernels.ops.conv.pointwise import is_a_matrix_product, pointwise
from cpukernels.ops.conv.problem import Convolution
from cpukernels.ops.conv.weights import unpacked
from cpukernels.ops.conv.winograd.winograd import small_square_kernel, winograd
from cpukernels.ops.matmul.activations import Activation, activation_key
from cpukernels.ops.matmul.weights import Packed
from cpukernels.runtime.arrays import Array

CONVOLUTIONS = (
    Algorithm("pointwise", guarded(pointwise), legal=is_a_matrix_product),
    Algorithm("depthwise", guarded(depthwise), legal=one_channel_a_group),
    Algorithm("implicit", guarded(implicit)),
    Algorithm("direct", guarded(direct)),
    Algorithm(
        "winograd",
        guarded(winograd, checks_weights=True),
        legal=small_square_kernel,
        reproducible=False,
    ),
    Algorithm("im2col", guarded(im2col), legal=matrix_fits, reproducible=False),
    Algorithm("blocked", guarded(blocked), reproducible=False),
    Algorithm("naive", naive, reproducible=False),
)


def _family(rank: int) -> Family[Convolution]:
    op, roles = f"conv{rank}d", {"optional": (2, 3), "in_place": (3,)}
    return Family(op, analyser(op, rank), *CONVOLUTIONS, **roles, any_strides=True)


CONV1D, CONV2D, CONV3D = map(_family, (1, 2, 3))


def _run(family: Family[Convolution], arguments: tuple[Any, ...], out: Any, algo: Any) -> Array:
    x, weight, bias, stride, padding, dilation, groups, channels_last, activation, residual = (
        arguments
    )
    weight, groups, packed = unpacked(family.op, weight, groups)
    options = frozen(family.op, stride, padding, dilation, groups, channels_last)
    options = *options, activation_key(activation), packed
    return family.run((x, weight, bias, residual), options, out, algo, arguments)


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
    arguments = (
        x,
        weight,
        bias,
        stride,
        padding,
        dilation,
        groups,
        channels_last,
        activation,
        residual,
    )
    return _run(CONV1D, arguments, out, algo)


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
    arguments = (
        x,
        weight,
        bias,
        stride,
        padding,
        dilation,
        groups,
        channels_last,
        activation,
        residual,
    )
    return _run(CONV2D, arguments, out, algo)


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
    arguments = (
        x,
        weight,
        bias,
        stride,
        padding,
        dilation,
        groups,
        channels_last,
        activation,
        residual,
    )
    return _run(CONV3D, arguments, out, algo)
