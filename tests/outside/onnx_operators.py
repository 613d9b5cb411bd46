"""ONNX's operators in our terms. Inputs come by position, and attributes by name."""

import functools

import numpy as np

import cpukernels as ck
from tests.outside.verdicts import require

_CONVERTED = {"float32", "float16", "bfloat16"}
_SCATTERS = {"none": "assign", "add": "sum", "max": "max", "min": "min"}


def _divide(a, b):
    require(a.dtype.kind == "f", "integer division")
    return ck.divide(a, b)


def _folded(op):
    return lambda *arrays: functools.reduce(op, arrays[1:] or arrays, arrays[0])


def _swish(x, up=None, alpha=1.0):
    gate = x if alpha == 1 else ck.multiply(x, alpha)
    return ck.divide(ck.silu(gate) if up is None else ck.swiglu(gate, up), alpha)


def _cast(x, to, saturate=1, round_mode=None):
    from onnx.helper import tensor_dtype_to_np_dtype

    dtype = tensor_dtype_to_np_dtype(to)
    for name in (x.dtype.name, dtype.name):
        known = name in _CONVERTED or name.startswith(("float8_e4", "float8_e5"))
        require(known, "a type that `convert` does not take")
    return ck.convert(x, dtype, saturate=bool(saturate) and dtype.itemsize == 1)


def _reduction(op):
    def reduce(x, axes=None, keepdims=1, noop_with_empty_axes=0):
        named = () if axes is None else tuple(axes)
        require(x.size or op not in (ck.max, ck.min), "an extreme of nothing")
        return op(x, named or (() if noop_with_empty_axes else None), keepdims=keepdims)

    return reduce


def _position(op):
    def find(x, axis=0, keepdims=1, select_last_index=0):
        if select_last_index:
            return x.shape[axis] - 1 - op(np.flip(x, axis), axis, keepdims=keepdims)
        return op(x, axis, keepdims=keepdims)

    return find


def _cumsum(x, axis, exclusive=0, reverse=0):
    require(not exclusive, "an exclusive sum")
    turned = (lambda y: np.flip(y, int(axis))) if reverse else np.asarray
    return turned(ck.cumsum(turned(x), int(axis), x.dtype))


def _norm(op):
    def normalise(x, *affine, axis=-1, epsilon=1e-5):
        return op(x, *affine, eps=epsilon, axis=tuple(range(axis % x.ndim, x.ndim)))

    return normalise


def _group_norm(x, weight, bias, num_groups=None, epsilon=1e-5):
    return ck.group_norm(x, num_groups or x.shape[1], weight, bias, eps=epsilon)


def _batch_norm(x, weight, bias, mean, var, epsilon=1e-5, training_mode=0):
    require(not training_mode, "training")
    return ck.batch_norm(x, mean, var, weight, bias, eps=epsilon)


def _gemm(a, b, c=None, alpha=1.0, beta=1.0, transA=0, transB=0):
    a, weight = a.mT if transA and a.ndim > 1 else a, b if transB else b.T
    shape = (*a.shape[:-1], len(weight))
    residual = np.broadcast_to(ck.multiply(c, beta), shape) if beta and c is not None else None
    return ck.linear(ck.multiply(a, alpha), weight, residual=residual)


def _integer_product(a, b, a_zero, b_zero):
    """(a - a_zero) @ (b - b_zero), multiplied out so that the operands stay bytes."""
    a0, b0 = np.broadcast_to(a_zero, a.shape), np.broadcast_to(b_zero, b.shape)
    product = functools.partial(ck.matmul, dtype=np.int32)
    return product(a, b) - product(a0, b) - product(a, b0) + product(a0, b0)


def _grouped_product(x, weights, groups, bias=None, transB=0):
    order, weights = np.argsort(groups, axis=None), weights if transB else weights.mT
    sizes = np.bincount(groups.ravel(), minlength=len(weights))
    rows = ck.grouped_linear(x[order // max(groups.shape[1], 1)], weights, sizes, bias)
    return rows[np.argsort(order)].reshape(*groups.shape, weights.shape[1])


def _window(x, kernel, strides=None, pads=None, auto_pad="NOTSET", dilations=None):
    rank = x.ndim - 2
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    padding = "same" if auto_pad == "SAME_UPPER" else [*zip(pads[:rank], pads[rank:], strict=True)]
    if auto_pad == "SAME_LOWER":
        sides = zip(x.shape[2:], kernel, strides, dilations or [1] * rank, strict=True)
        totals = [max((n - 1) // s * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in sides]
        padding = [(total - total // 2, total // 2) for total in totals]
    return {"stride": strides, "padding": padding} | ({"dilation": dilations} if dilations else {})


def _conv(x, weight, bias=None, kernel_shape=None, group=1, **window):
    op = getattr(ck, f"conv{x.ndim - 2}d")
    return op(x, weight, bias, groups=group, **_window(x, weight.shape[2:], **window))


def _conv_transpose(
    x, weight, bias=None, kernel_shape=None, group=1, output_padding=0, output_shape=None, **window
):
    op = getattr(ck, f"conv_transpose{x.ndim - 2}d")
    options = _window(x, weight.shape[2:], **window) | {"groups": group}
    if output_shape:
        output_padding = np.subtract(output_shape, op(x, weight, **options).shape[2:])
    return op(x, weight, bias, output_padding=output_padding, **options)


def _pool(kind, x, kernel_shape, ceil_mode=0, storage_order=0, count_include_pad=None, **window):
    op = getattr(ck, f"{kind}_pool{x.ndim - 2}d")
    require(x.dtype.kind == "f", "pooling of integers")
    options = _window(x, kernel_shape, **window)
    if kind == "avg":
        require(max(options.pop("dilation", [1])) == 1, "a dilated average")
        options["count_include_pad"] = bool(count_include_pad)
    if options["padding"] != "same":
        halves = np.array(kernel_shape)[:, None] // 2
        require((options["padding"] <= halves).all(), "padding of over half a window")
    if kind == "avg":
        return op(x, kernel_shape, ceil_mode=bool(ceil_mode), **options)
    y, indices = op(x, kernel_shape, ceil_mode=bool(ceil_mode), return_indices=True, **options)
    np.testing.assert_array_equal(op(x, kernel_shape, ceil_mode=bool(ceil_mode), **options), y)
    space = x.shape[2:]  # ONNX counts through the items and channels too
    indices = np.ravel_multi_index(
        np.unravel_index(indices, space), space, order="CF"[storage_order]
    )
    images = np.arange(0, x.size, np.prod(space)).reshape(*x.shape[:2], *[1] * len(space))
    return y, images + indices


def _resize(x, roi=None, scales=None, sizes=None, mode="nearest", antialias=0, axes=None, **how):
    given = dict(zip(axes or range(x.ndim), scales if sizes is None else sizes, strict=True))
    space = [given.get(axis, x.shape[axis] if scales is None else 1) for axis in range(2, x.ndim)]
    places = how.pop("coordinate_transformation_mode", "half_pixel")
    require(how.pop("keep_aspect_ratio_policy", "stretch") == "stretch", "an aspect ratio to keep")
    if mode == "nearest":
        modes = {
            ("asymmetric", "floor"): mode,
            ("half_pixel", "round_prefer_ceil"): "nearest-exact",
        }
        mode = modes.get((places, how.pop("nearest_mode", "round_prefer_floor")))
        require(mode, "another rule for the nearest cell")
        options = {}
    else:
        require(places in ("half_pixel", "align_corners"), "other places for the outputs")
        mode, options = f"bi{mode}", {"align_corners": places == "align_corners"}
        is_whole = sizes is not None or not (np.multiply(space, x.shape[2:]) % 1).any()
        require(is_whole or places == "half_pixel", "corners at a fractional size")
    require(not how and not antialias, "another filter, or another rule at the edges")
    return ck.interpolate(
        x, mode=mode, **options, **{"size" if scales is None else "scale_factor": space}
    )


def _pad(x, pads, value=0, axes=None, mode="constant"):
    require(min(pads) >= 0, "negative padding")
    widths = dict(zip(range(x.ndim) if axes is None else axes, pads.reshape(2, -1).T, strict=True))
    return ck.pad(x, widths, mode, **({"constant_values": value} if mode == "constant" else {}))


def _scatter(x, indices, updates, axis=0, reduction="none"):
    require(reduction in _SCATTERS, "a scatter that multiplies or averages")
    result = x.copy()
    window = [slice(n) for n in indices.shape]
    window[axis] = slice(None)
    ck.scatter_along_axis(
        result[tuple(window)], indices, updates, reduce=_SCATTERS[reduction], axis=axis
    )
    return result


def _gather_elements(x, indices, axis=0):
    window = [slice(n) for n in indices.shape]
    window[axis] = slice(None)
    return ck.take_along_axis(x[tuple(window)], indices, axis)


_ALIKE = "Abs Add Clip Cos Erf Exp Expm1 Gelu GeGLU Log Log1p MatMul Relu Sigmoid Sin Softmax Sqrt"
OPERATORS = {
    **{name: getattr(ck, name.lower()) for name in (*_ALIKE.split(), "Tanh", "Where")},
    "Sub": ck.subtract,
    "Mul": ck.multiply,
    "Div": _divide,
    "Neg": ck.negative,
    "Pow": lambda x, y: ck.power(x, y).astype(x.dtype),
    "Max": _folded(ck.maximum),
    "Min": _folded(ck.minimum),
    "Swish": _swish,
    "SwiGLU": _swish,
    "Cast": _cast,
    **{f"Reduce{x}": _reduction(getattr(ck, x.lower())) for x in ("Sum", "Prod", "Mean", "Max")},
    "ReduceMin": _reduction(ck.min),
    "ReduceLogSumExp": _reduction(ck.logsumexp),
    "GlobalAveragePool": lambda x: ck.mean(x, tuple(range(2, x.ndim)), keepdims=True),
    "GlobalMaxPool": lambda x: ck.max(x, tuple(range(2, x.ndim)), keepdims=True),
    "ArgMax": _position(ck.argmax),
    "ArgMin": _position(ck.argmin),
    "CumSum": _cumsum,
    "LogSoftmax": ck.log_softmax,
    "LayerNormalization": _norm(ck.layer_norm),
    "RMSNormalization": _norm(ck.rms_norm),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "BatchNormalization": _batch_norm,
    "Gemm": _gemm,
    "MatMulInteger": _integer_product,
    "GroupedMatMul": _grouped_product,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": functools.partial(_pool, "max"),
    "AveragePool": functools.partial(_pool, "avg"),
    "Resize": _resize,
    "Pad": _pad,
    "Gather": lambda x, indices, axis=0: ck.take(x, indices, axis),
    "GatherElements": _gather_elements,
    "Scatter": _scatter,
    "ScatterElements": _scatter,
    "Compress": lambda x, condition, axis=None: ck.compress(condition, x, axis),
    "TopK": lambda x, k, axis=-1, largest=1, sorted=1: ck.topk(x, k[0], axis, largest=largest),
    "Transpose": lambda x, perm=None: ck.transpose(x, perm),
    "Concat": lambda *arrays, axis: ck.concatenate(arrays, axis),
}
