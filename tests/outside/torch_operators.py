"""The entries of PyTorch's `op_db` in our terms: its signatures, with arrays for tensors."""

import numpy as np

import cpukernels as ck
from tests.outside.verdicts import require

_REDUCE = {None: "assign", "add": "sum", "sum": "sum", "amax": "max", "amin": "min"}


def _axes(dim):
    """In PyTorch, no axes means all."""
    return (tuple(dim) or None) if isinstance(dim, list | tuple) else dim


def _scaled(op):
    return lambda a, b, alpha=1: op(a, b if alpha == 1 else ck.multiply(b, alpha))


def _reduction(op):
    return lambda x, dim=None, keepdim=False, **rest: op(x, _axes(dim), keepdims=keepdim, **rest)


def _extreme(op, position):
    return lambda x, dim, keepdim=False: tuple(f(x, dim, keepdims=keepdim) for f in (op, position))


def _spread(op):
    def spread(x, dim=None, unbiased=True, keepdim=False, correction=None):
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        ddof = int(unbiased) if correction is None else correction
        return op(x, _axes(dim), ddof=ddof, keepdims=keepdim)

    return spread


def _softmax(op):
    return lambda x, dim, dtype=None: op(x if dtype is None else x.astype(dtype), dim)


def _norm(op, default_eps):
    def normalise(x, shape, *rest, eps=None):
        require(shape and x.shape[-len(shape) :] == tuple(shape), "`normalized_shape`")
        require(eps is None or eps >= 0, "a negative `eps`")
        affine = rest[: 1 if op is ck.rms_norm else 2]
        return op(x, *affine, eps=eps or default_eps, axis=tuple(range(-len(shape), 0)))

    return normalise


def _batch_norm(x, mean, var, weight, bias, training=False, momentum=None, eps=1e-5):
    require(eps >= 0, "a negative `eps`")
    require(x.ndim > 1, "a batch without a channel axis")
    if training:
        others = (0, *range(2, x.ndim))
        mean, var = ck.mean(x, others), ck.var(x, others)
    return ck.batch_norm(x, mean, var, weight, bias, eps=eps)


def _group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    require(eps >= 0, "a negative `eps`")
    return ck.group_norm(x, groups, weight, bias, eps=eps)


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False):
    require(not dropout_p, "dropout")
    if is_causal:  # PyTorch aligns the first query with the first key
        attn_mask = np.tri(q.shape[-2], k.shape[-2], dtype=bool)
    return ck.attention(q, k, v, mask=attn_mask)


def _sort(x, dim=-1, descending=False, stable=False):
    return tuple(op(x, dim, descending=descending) for op in (ck.sort, ck.argsort))


def _window(x, index, dim):
    """PyTorch lets an index be shorter than `x` on the other axes."""
    if x.ndim != index.ndim:
        return x
    ends = [None if axis in (dim, dim + x.ndim) else n for axis, n in enumerate(index.shape)]
    return x[(*map(slice, ends), ...)]


def _gather(x, dim, index, **out):
    require(index.size or index.ndim == x.ndim, "an empty index of another rank")
    return ck.take_along_axis(_window(x, index, dim), index, dim, **out)


def _updated(op, target, view, index, values, dim, reduce, include_self):
    require(reduce in _REDUCE, "a scatter that multiplies or averages")
    if not include_self:  # start from 0, or from any of the values
        op(view, index, 0 if reduce == "sum" else values, reduce="assign", axis=dim)
    op(view, index, values, reduce=_REDUCE[reduce], axis=dim)
    return target


def _scatter(x, dim, index, src, reduce=None, include_self=True):
    x = x.copy()
    if np.ndim(src) == index.ndim > 0:
        src = src[(*map(slice, index.shape), ...)]
    view = _window(x, index, dim)
    return _updated(ck.scatter_along_axis, x, view, index, src, dim, reduce, include_self)


def _index_update(x, dim, index, src, reduce=None, include_self=True, alpha=1):
    x, src = x.copy(), src if alpha == 1 else ck.multiply(src, alpha)
    return _updated(ck.scatter, x, x, index, src, dim, reduce, include_self)


def _masked_select(x, mask, **out):
    x, mask = np.broadcast_arrays(x, mask)
    return ck.compress(mask.ravel(), x, **out)


def _cat(arrays, dim=0, **out):
    ranks = {np.ndim(x) for x in arrays}
    legacy = len(ranks) > 1 and any(np.shape(x) == (0,) for x in arrays)
    require(not legacy, "an empty array of another rank")
    return ck.concatenate(arrays, dim, **out)


def _embedding(weight, index, max_norm=None, **for_gradients):
    require(max_norm is None, "`max_norm`")
    return ck.take(weight, index, 0)


def _index_select(x, dim, index, **out):
    require(x.ndim, "an axis of a 0-d array")
    return ck.take(x, index, dim, **out)


def _clamp(x, min=None, max=None):
    """In NumPy, int32 bounds would make float32 float64."""
    return ck.clip(x, *(bound if bound is None else bound.astype(x.dtype) for bound in (min, max)))


def _take_along_dim(x, index, dim=None):
    return ck.take_along_axis(x, index.ravel() if dim is None else index, dim)


def _pad(x, pads, mode="constant", value=None):
    """PyTorch counts the axes from the last, and cuts where a width is negative."""
    pairs = [(0, 0)] * (x.ndim - len(pads) // 2) + [*zip(pads[-2::-2], pads[::-2], strict=True)]
    modes = {"replicate": "edge", "circular": "wrap"}
    filler = {"constant_values": value or 0} if mode == "constant" else {}
    require(x.ndim, "a 0-d array")
    require(mode != "circular" or min(pads) >= 0, "wrapping what is cut")
    y = ck.pad(x, np.maximum(pairs, 0), modes.get(mode, mode), **filler)
    return y[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)]


_ALIKE = "abs cos erf exp expm1 log log1p masked_fill matmul maximum minimum sigmoid sin sqrt tanh"
_FUNCTIONAL = {
    **{name: getattr(ck, name) for name in ("relu", "silu", "gelu", "linear")},
    "layer_norm": _norm(ck.layer_norm, 1e-5),
    "rms_norm": _norm(ck.rms_norm, 2**-52),  # the default of the float64 reference
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "embedding": _embedding,
    **{f"pad.{mode}": _pad for mode in ("constant", "reflect", "replicate", "circular")},
    "scaled_dot_product_attention": _attention,
}
OPERATORS = {
    **{name: getattr(ck, name) for name in _ALIKE.split()},
    **{f"nn.functional.{name}": op for name, op in _FUNCTIONAL.items()},
    "add": _scaled(ck.add),
    "sub": _scaled(ck.subtract),
    "mul": ck.multiply,
    "div.no_rounding_mode": ck.divide,
    "true_divide": ck.divide,
    "neg": ck.negative,
    "pow": ck.power,
    "max.binary": ck.maximum,
    "min.binary": ck.minimum,
    "clamp": _clamp,
    "clamp_min": ck.clip,
    "clamp_max": lambda x, high: ck.clip(x, None, high),
    "where": lambda x, condition, y: ck.where(condition, x, y),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), ck.matmul),
    **{
        x: _reduction(getattr(ck, x))
        for x in ["sum", "prod", "mean", "argmax", "argmin", "logsumexp"]
    },
    **dict.fromkeys(("amax", "max.reduction_no_dim"), _reduction(ck.max)),
    **dict.fromkeys(("amin", "min.reduction_no_dim"), _reduction(ck.min)),
    "max.reduction_with_dim": _extreme(ck.max, ck.argmax),
    "min.reduction_with_dim": _extreme(ck.min, ck.argmin),
    **dict.fromkeys(("var", "var.unbiased"), _spread(ck.var)),
    **dict.fromkeys(("std", "std.unbiased"), _spread(ck.std)),
    "cumsum": lambda x, dim, dtype=None: ck.cumsum(x, dim, dtype).reshape(x.shape),
    **dict.fromkeys(("softmax", "softmax.with_dtype"), _softmax(ck.softmax)),
    **dict.fromkeys(("log_softmax", "log_softmax.with_dtype"), _softmax(ck.log_softmax)),
    "sort": _sort,
    "argsort": lambda *args, **kwargs: _sort(*args, **kwargs)[1],
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: ck.topk(x, k, dim, largest=largest),
    "take": ck.take,
    "take_along_dim": _take_along_dim,
    "index_select": _index_select,
    "gather": _gather,
    "masked_select": _masked_select,
    **{f"scatter{x}": _scatter for x in ("", "_reduce.sum", "_reduce.amax", "_reduce.amin")},
    "scatter_add": lambda *args: _scatter(*args, "sum"),
    **{f"index_{x}": _index_update for x in ("copy", "reduce.amax", "reduce.amin")},
    "index_add": lambda *args, alpha=1: _index_update(*args, "sum", alpha=alpha),
    "cat": _cat,
    "permute": ck.transpose,
}
