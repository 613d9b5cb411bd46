"""Each operator as a PyTorch user would write it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cpukernels.runtime.arrays import Array

Contender = Callable[[], Any]

_NAMES = {"max": "amax", "min": "amin", "power": "pow", "dot": "matmul"}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "ddof": "correction", "axes": "dims"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "rms_norm": {"eps": 1e-6},
    **{name: {"dim": -1} for name in ("softmax", "log_softmax")},
    **{name: {"correction": 0} for name in ("var", "std")},
    **{name: {"stable": True} for name in ("sort", "argsort")},
}


def tensors(torch: Any, x: Any) -> Any:
    """View an array, or each of a list, as a tensor. Anything else stays."""
    if isinstance(x, list) and isinstance(x[0], np.ndarray):
        return [tensors(torch, each) for each in x]
    if not isinstance(x, np.ndarray):
        return x
    x = x.copy() if _is_reversed(x) else x
    if x.dtype.name == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def _is_reversed(x: Any) -> bool:
    if isinstance(x, list):
        return any(map(_is_reversed, x))
    return isinstance(x, np.ndarray) and min(x.strides, default=0) < 0


def _layer(torch: Any, name: str, x: Any, rest: list[Any], keywords: dict[str, Any]) -> Contender:
    """PyTorch takes the channels last as a view, and so wants its weights."""
    function = getattr(torch.nn.functional, name)
    if not keywords.pop("channels_last", False):
        return _padded_alike(torch, function, x, rest, keywords)
    if name.startswith("conv"):
        rest[0] = rest[0].movedim(1, -1).contiguous().movedim(-1, 1)
    layer = _padded_alike(torch, function, x.movedim(-1, 1), rest, keywords)
    return lambda: layer().movedim(1, -1)


def _padded_alike(
    torch: Any, function: Any, x: Any, rest: list[Any], keywords: dict[str, Any]
) -> Contender:
    """PyTorch refuses "same" with a stride. It gets its input padded beforehand, for free."""
    rank = x.ndim - 2
    strides, gaps = (np.broadcast_to(keywords.get(key, 1), rank) for key in ("stride", "dilation"))
    if keywords.get("padding") == "same" and strides.max() > 1:
        sides, reach = np.array(x.shape[2:]), gaps * (np.array(rest[0].shape[2:]) - 1)
        totals = np.maximum((sides - 1) // strides * strides + reach + 1 - sides, 0).tolist()
        pads = [each for total in reversed(totals) for each in (total // 2, total - total // 2)]
        x, keywords = torch.nn.functional.pad(x, pads), keywords | {"padding": 0}
    return partial(function, x, *rest, **keywords)


def _attention(torch: Any, q: Any, k: Any, v: Any, causal: bool = False, **more: Any) -> Contender:
    queries, keys = q.shape[-2], k.shape[-2]
    if causal and queries > 1:  # PyTorch lines up the first query
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        more |= {"is_causal": True} if queries == keys else {"attn_mask": mask}
    attend = torch.nn.functional.scaled_dot_product_attention
    return partial(attend, q, k, v, enable_gqa=q.shape[1] != k.shape[1], **more)


def _paged_attention(torch: Any, q: Any, k: Any, v: Any, table: Any, lengths: Any) -> Any:
    """Gather the pages. All sequences are as long as the first."""
    k, v = (x[table].transpose(1, 2).flatten(2, 3)[:, :, : lengths[0]] for x in (k, v))
    return _attention(torch, q, k, v)()


def latent_algebra(softmax: Any, *arrays: Any) -> Any:
    """Compute MLA on arrays or tensors, with all heads as the rows of each large product."""
    q, q_rope, latent, k_rope, w_uk, w_uv = arrays
    scale, rows = (q.shape[-1] + q_rope.shape[-1]) ** -0.5, (len(q), q.shape[1] * q.shape[2], -1)
    scores = ((q @ w_uk).reshape(rows) * scale) @ latent.mT
    scores += (q_rope.reshape(rows) * scale) @ k_rope.mT
    return (softmax(scores) @ latent).reshape(*q.shape[:3], -1) @ w_uv.mT


def _mla_attention(torch: Any, *arrays: Any, causal: bool = True) -> Any:
    if causal and arrays[0].shape[2] > 1:
        raise NotImplementedError
    return latent_algebra(partial(torch.softmax, dim=-1), *arrays)


def _rope(torch: Any, x: Any, positions: Any) -> Contender:
    """Like most models, it has its table of angles ready."""
    half = x.shape[-1] // 2
    angles = positions[:, None] * 10000.0 ** (-torch.arange(half, dtype=torch.float64) / half)
    cos, sin = (torch.cat([each, each], -1).to(x.dtype) for each in (angles.cos(), angles.sin()))
    return lambda: x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def moe_in_torch(torch: Any, x: Any, gates: Any, experts: Any, *weights: Any) -> Any:
    """Sort the pairs of token and expert once, and run only the experts that have tokens."""
    linear, silu = torch.nn.functional.linear, torch.nn.functional.silu
    k, gates, out = experts.shape[-1], gates.ravel(), torch.zeros_like(x)
    groups = experts.ravel().argsort().split(experts.ravel().bincount().tolist())
    for e, pairs in enumerate(groups):
        if len(pairs):
            tokens, (w_gate, w_up, w_down) = pairs // k, (each[e] for each in weights)
            rows = x.index_select(0, tokens)
            hidden = silu(linear(rows, w_gate), inplace=True).mul_(linear(rows, w_up))
            out.index_add_(0, tokens, linear(hidden, w_down).mul_(gates[pairs, None]))
    return out


def _sample(torch: Any, logits: Any, temperature: float = 1.0, top_k: int | None = None) -> Any:
    if temperature == 0:
        return logits.argmax(-1)
    if top_k is None:
        return torch.multinomial((logits / temperature).softmax(-1), 1)[..., 0]
    best = logits.topk(top_k)
    return best.indices.gather(-1, _sample(torch, best.values, temperature)[..., None])[..., 0]


_COMPOSED: dict[str, Any] = {
    "paged_attention": _paged_attention,
    "mla_attention": _mla_attention,
    "moe": moe_in_torch,
    "sample": _sample,
}


def _contender(torch: Any, name: str, args: list[Any], keywords: dict[str, Any]) -> Contender:
    functional, (x, *rest) = torch.nn.functional, args
    match name:
        case _ if (name.startswith("conv") and name != "convert") or "pool" in name:
            return _layer(torch, name, x, rest, keywords)
        case "interpolate":
            return _layer(torch, name, x, rest, keywords)
        case "attention":
            return _attention(torch, *args, **keywords)
        case "rope":
            return _rope(torch, *args, **keywords)
        case _ if name in _COMPOSED:
            return partial(_COMPOSED[name], torch, *args, **keywords)
        case "grouped_linear":
            (weights, sizes) = rest
            sizes = sizes.tolist()
            return lambda: torch.cat(list(map(functional.linear, x.split(sizes), weights)))
        case "moe_route":
            return lambda: ((best := x.topk(*rest)).values.softmax(-1), best.indices)
        case "layer_norm" | "rms_norm":
            return partial(getattr(functional, name), x, x.shape[-1:], *rest, **keywords)
        case "swiglu" | "geglu":
            activation = partial(
                functional.silu if name == "swiglu" else functional.gelu, **keywords
            )
            return lambda: activation(x).mul_(rest[0])
        case "transpose":
            view = x.permute(keywords.get("dims", tuple(reversed(range(x.ndim)))))
            return partial(view.clone, memory_format=torch.contiguous_format)
        case "sort":
            return lambda: torch.sort(x, **keywords).values
        case "convert":
            return partial(x.to, getattr(torch, rest[0]))
        case "take":
            return partial(x.index_select, keywords["dim"], *rest)
        case "take_along_axis":
            return partial(x.gather, keywords["dim"], *rest)
        case "scatter" | "scatter_along_axis" if keywords["reduce"] == "sum":
            add = x.index_add_ if name == "scatter" else x.scatter_add_
            return partial(add, keywords["dim"], *rest)
        case "segment_reduce":
            return lambda: x.new_zeros(rest[1], *x.shape[1:]).index_add_(0, rest[0], x)
    home = next(each for each in (functional, torch, torch.linalg) if hasattr(each, name))
    return partial(getattr(home, name), *args, **keywords)


def in_torch(torch: Any, name: str, arrays: list[Array], given: dict[str, Any]) -> Contender:
    """Tensors have no negative strides, so the copy of a reversed array counts in the time."""
    keywords = _DEFAULTS.get(name, {}) | {_KEYWORDS.get(k, k): x for k, x in given.items()}

    def make() -> Contender:
        args = [tensors(torch, each) for each in arrays]
        return _contender(torch, _NAMES.get(name, name), args, dict(keywords))

    return (lambda: make()()) if _is_reversed(arrays) else make()
