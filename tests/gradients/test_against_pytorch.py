"""Each pullback against PyTorch's autograd in float64."""

import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.floats import eps
from tests.gradients.calls import NAMES, apply, assert_near, calls, first, normal

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.thorough


def _activated(y, activation=None, residual=None):
    y = y if residual is None else y + residual
    if activation == "gelu_tanh":
        return F.gelu(y, approximate="tanh")
    return getattr(F, activation)(y) if activation else y


def _each(value, rank):
    return [*value] if isinstance(value, tuple | list) else [value] * rank


def _pads(padding, sizes, spans, strides, transposed=False):
    """A (before, after) pair for each axis."""
    if padding != "same":
        return [_each(x, 2) for x in _each(0 if padding == "valid" else padding, len(sizes))]
    totals = [
        span - (s if transposed else (n - 1) % s + 1)
        for n, span, s in zip(sizes, spans, strides, strict=True)
    ]
    return [(x // 2, x - x // 2) if x > 0 else (0, x * transposed) for x in totals]


def _padded(x, pads, value=0):
    return F.pad(x, [n for pair in pads[::-1] for n in pair], value=value)


def _in_either_order(rank, function):
    """Give `function` a batch with its channels first."""

    def twin(x, *args, channels_last=False, activation=None, residual=None, **kwargs):
        own = rank or x.ndim - 2
        batch = x if x.ndim == own + 2 else x[None]
        y = function(batch.movedim(-1, 1) if channels_last else batch, *args, **kwargs)
        y = y.movedim(1, -1) if channels_last else y
        return _activated(y if x.ndim == own + 2 else y[0], activation, residual)

    return twin


def _convolution(
    name, x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, output_padding=0
):
    rank = x.ndim - 2
    spans = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], _each(dilation, rank), strict=True)]
    pads = _pads(padding, x.shape[2:], spans, _each(stride, rank), "transpose" in name)
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    if "transpose" not in name:
        return getattr(F, name)(_padded(x, pads), weight, bias, **options)
    y = _padded(
        getattr(F, name)(x, weight, **options),
        [(0, n + sum(spans) + 9) for n in _each(stride, rank)],
    )
    whole = [
        (n - 1) * s + span
        for n, s, span in zip(x.shape[2:], _each(stride, rank), spans, strict=True)
    ]
    ends = zip(whole, pads, _each(output_padding, rank), strict=True)
    y = y[:, :, *(slice(before, n - after + more) for n, (before, after), more in ends)]
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _pool(name, x, kernel_size, stride=None, padding=0, return_indices=False, **options):
    """PyTorch pads both sides alike, and only by half of the undilated window."""
    rank = x.ndim - 2
    window = {"kernel_size": kernel_size, "stride": stride, "padding": padding, **options}
    shape = getattr(ck, name)(np.zeros(x.shape), **window).shape
    kernel, dilation = _each(kernel_size, rank), _each(options.get("dilation", 1), rank)
    spans, stride = (
        [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)],
        _each(stride or kernel, rank),
    )
    pads, beyond = _pads(padding, x.shape[2:], spans, stride), [(0, n + 9) for n in spans]
    part = tuple(map(slice, shape))
    if name.startswith("max"):
        whole = _padded(_padded(x, pads, -math.inf), beyond, -math.inf)
        return getattr(F, name)(whole, kernel, stride, dilation=dilation)[part]
    cells = _padded(torch.ones_like(x), pads, options.get("count_include_pad", True))
    sums, counts = (
        getattr(F, name)(_padded(y, beyond), kernel, stride)[part]
        for y in (_padded(x, pads), cells)
    )
    return sums / counts


def _attention(q, k, v, mask=None, causal=False, scale=None, window=None, softcap=None):
    if k.ndim > 2:
        k, v = (x.repeat_interleave(max(q.shape[-3] // x.shape[-3], 1), -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    left, right = (
        window if isinstance(window, tuple) else (window - 1, 0) if window else (None, None)
    )
    distance = (
        torch.arange(k.shape[-2]) - torch.arange(k.shape[-2] - q.shape[-2], k.shape[-2])[:, None]
    )
    seen = (distance >= -(math.inf if left is None else left)) & (
        distance <= (0 if causal else math.inf if right is None else right)
    )
    if mask is not None:
        seen = seen & (mask if mask.dtype is torch.bool else mask > -math.inf)
        scores = scores if mask.dtype is torch.bool else scores + mask
    return (torch.softmax(torch.where(seen, scores, -1e300), -1) * seen) @ v


def _rope(x, positions, base=1e4, interleaved=False, rotary_dim=None, inv_freq=None):
    n = (rotary_dim or x.shape[-1]) // 2
    inv_freq = base ** -(torch.arange(n).double() / n) if inv_freq is None else inv_freq
    own = (
        positions.reshape(len(positions), *[1] * (x.ndim - 3), -1)
        if positions.ndim == 2
        else positions
    )
    angles, y = own[..., None] * inv_freq, x.clone()
    a, b = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    y[..., a] = x[..., a] * angles.cos() - x[..., b] * angles.sin()
    y[..., b] = x[..., b] * angles.cos() + x[..., a] * angles.sin()
    return y


def _axes(x, axis):
    return (
        tuple(range(x.ndim)) if axis is None else tuple(sorted(i % x.ndim for i in _each(axis, 1)))
    )


def _reduction(function):
    def twin(x, axis=None, keepdims=False, ddof=None):
        return function(
            x, _axes(x, axis), keepdim=keepdims, **({} if ddof is None else {"correction": ddof})
        )

    return twin


def _product(x, axes, keepdim):
    for axis in axes[::-1]:
        x = x.prod(axis, keepdim)
    return x


def _norm(centred, x, weight=None, bias=None, eps=None, axis=-1):
    axes = _axes(x, axis)
    last, shape = tuple(range(-len(axes), 0)), [x.shape[i] for i in axes]
    function = partial(F.layer_norm, bias=bias) if centred else F.rms_norm
    eps = (1e-5 if centred else 1e-6) if eps is None else eps
    return function(x.movedim(axes, last), shape, weight, eps=eps).movedim(last, axes)


def _channel_norm(x, mean, var, weight=None, bias=None, eps=1e-5, groups=None):
    def each(y):
        return y.reshape(-1, *[1] * (x.ndim - 2))

    if groups:
        y = _norm(True, x.reshape(len(x), groups, -1), eps=eps).reshape(x.shape)
    elif mean is None:
        y = _norm(True, x, eps=eps, axis=(0, *range(2, x.ndim)))
    else:
        y = (x - each(mean)) / each(var + eps).sqrt()
    return y * (1 if weight is None else each(weight)) + (0 if bias is None else each(bias))


def _places(function, x, indices, axis):
    """Where in the flattened `x` each cell of a gather lies."""
    return torch.as_tensor(function(np.arange(x.numel()).reshape(x.shape), indices.numpy(), axis))


def _scatter(function, default, target, indices, values, reduce, axis="default"):
    places = _places(function, target, indices, default if axis == "default" else axis)
    values, places, y = (
        values.broadcast_to(places.shape).flatten(),
        places.flatten(),
        target.flatten(),
    )
    if reduce == "assign":  # PyTorch would give each of the overwritten values a gradient too
        last = torch.tensor([*{int(x): i for i, x in enumerate(places)}.values()], dtype=int)
        return y.scatter(0, places[last], values[last]).reshape(target.shape)
    return y.scatter_reduce(0, places, values, reduce.replace("m", "am", reduce != "sum")).reshape(
        target.shape
    )


def _segment_reduce(values, ids, count, reduce="sum"):
    places = (ids % count).reshape(-1, *[1] * (values.ndim - 1)).expand(values.shape)
    how = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return values.new_zeros(count, *values.shape[1:]).scatter_reduce(
        0, places, values, how, include_self=False
    )


def _cross_entropy(logits, targets, **options):
    y = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.flatten(), **options)
    return y.reshape(targets.shape) if y.ndim else y


def _interpolate(x, size=None, align_corners=False, antialias=False, mode="nearest", **options):
    """It has antialiasing only for images."""
    corners = None if mode.startswith("nearest") else align_corners
    if antialias and mode in ("linear", "trilinear"):
        return None
    return F.interpolate(x, size, mode=mode, align_corners=corners, antialias=antialias, **options)


TWINS = {
    **{
        x: _in_either_order(int(x[-2]), partial(_convolution, x))
        for x in NAMES
        if x.startswith("conv")
    },
    **{x: _in_either_order(int(x[-2]), partial(_pool, x)) for x in NAMES if x[3:8] == "_pool"},
    **{
        x: _reduction(getattr(torch, x.removeprefix("nan")))
        for x in ("var", "std", "nanvar", "nanstd")
    },
    **{x: _reduction(getattr(torch, x)) for x in ("sum", "mean", "nansum", "nanmean", "logsumexp")},
    **{x: _reduction(getattr(torch, "a" + x[-3:])) for x in ("max", "min", "nanmax", "nanmin")},
    "prod": _reduction(_product),
    "cumsum": lambda x, axis=None: x.flatten().cumsum(0) if axis is None else x.cumsum(axis),
    "softmax": lambda x, axis=-1: TWINS["log_softmax"](x, axis).exp(),
    "log_softmax": lambda x, axis=-1: x - x.logsumexp(_axes(x, axis), True),
    "layer_norm": partial(_norm, True),
    "rms_norm": partial(_norm, False),
    "batch_norm": _in_either_order(0, _channel_norm),
    "group_norm": _in_either_order(
        0, lambda x, n, **more: _channel_norm(x, 0, 0, groups=n, **more)
    ),
    "adaptive_avg_pool2d": _in_either_order(2, F.adaptive_avg_pool2d),
    "interpolate": _in_either_order(0, _interpolate),
    "linear": lambda x, weight, bias=None, **rest: _activated(
        x @ weight.T + (0 if bias is None else bias), **rest
    ),
    "attention": _attention,
    "rope": _rope,
    "cross_entropy": _cross_entropy,
    "take": lambda x, indices, axis=None: x.flatten()[_places(np.take, x, indices, axis)],
    "take_along_axis": lambda x, i, axis=-1: x.flatten()[_places(np.take_along_axis, x, i, axis)],
    "scatter": partial(_scatter, np.take, 0),
    "scatter_along_axis": partial(_scatter, np.take_along_axis, -1),
    "segment_reduce": _segment_reduce,
    "power": torch.pow,
    "cbrt": lambda x: x ** (1 / 3),
    "clip": lambda a, a_min=None, a_max=None: (
        a
        if a_min is None is a_max
        else a.clip(
            *(x if x is None else torch.as_tensor(x, dtype=a.dtype) for x in (a_min, a_max))
        )
    ),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up, approximate="none": F.gelu(gate, approximate=approximate) * up,
    "gelu": F.gelu,
    "silu": F.silu,
}


def _tensor(x):
    if not isinstance(x, np.ndarray):
        return x
    is_float = x.dtype.kind not in "biu"
    return torch.from_numpy(np.array(x, float if is_float else None)).requires_grad_(is_float)


def compare(name, arguments, count, floats, tolerance):
    tensors = {key: _tensor(x) for key, x in arguments.items()}
    expected = apply(
        lambda twin, *a, **k: twin(*a, **k), TWINS.get(name) or getattr(torch, name), tensors, count
    )
    y, pullback = apply(ck.vjp, getattr(ck, name), arguments, count, wrt=floats)
    dy = normal(np.shape(first(y)), first(y).dtype)
    leaves = [tensors[key] for key in floats]
    seed = torch.from_numpy(dy.astype(float))
    theirs = torch.autograd.grad(expected, leaves, seed, allow_unused=True, materialize_grads=True)
    for ours, each in zip(pullback(dy), theirs, strict=True):
        assert_near(ours, each, tolerance, least=1)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=12)
@given(data=st.data())
def test_float32(name, data):
    fixed = {"antialias": False} if name == "interpolate" else {}
    compare(name, *data.draw(calls(name, "float32", max_side=40, **fixed)), 300 * eps("float32"))


@pytest.mark.parametrize("name", ["attention", "layer_norm", "linear", "gelu", "cross_entropy"])
@settings(max_examples=3)
@given(data=st.data())
def test_16_bits(name, data):
    compare(name, *data.draw(calls(name, "bfloat16", max_side=40)), 4 * eps("bfloat16"))


@pytest.mark.parametrize("name", ["attention", "conv2d", "conv1d", "layer_norm", "cross_entropy"])
@settings(max_examples=10)
@given(data=st.data())
def test_several_blocks(name, data):
    side = {"attention": 400, "conv2d": 70, "conv1d": 300}.get(name, 5000)
    limits = {"min_side": side // 4, "max_side": side, "ndim": 2 if side > 400 else None}
    compare(name, *data.draw(calls(name, "float32", **limits)), 300 * eps("float32"))


@pytest.mark.parametrize(
    "name",
    [
        "max",
        "min",
        "maximum",
        "minimum",
        "relu",
        "abs",
        "prod",
        "clip",
        "max_pool2d",
        "scatter",
        "std",
    ],
)
@settings(max_examples=10)
@given(data=st.data())
def test_ties_and_zeros(name, data):
    arguments, count, floats = data.draw(calls(name, "float32", max_side=9))
    for seed, key in enumerate(floats):
        arguments[key][...] = np.sign(normal(arguments[key].shape, seed=seed).round())
    compare(name, arguments, count, floats, 300 * eps("float32"))
