"""Attention, its caches, and `rope`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cpukernels.runtime.arrays import Array
from cpukernels.testing.bounds import Bound, Bounds, Expected, exactly
from cpukernels.testing.floats import dense, double, finite, magnitude, wide
from cpukernels.testing.operators.products import result_dtype

if TYPE_CHECKING:
    from cpukernels.testing.strategies import Draw

_SCORES = 1 << 20  # that are held at once
_RUN = 1024  # keys in one running sum


def window_of(queries: int, keys: int, causal: bool = False, window: Any = None) -> Array:
    """Which keys each query sees."""
    key, position = np.arange(keys), np.arange(keys - queries, keys)[:, None]
    left, right = (None, None) if window is None else window if np.ndim(window) else (window - 1, 0)
    left, right = (queries + keys if n is None else min(n, queries + keys) for n in (left, right))
    return (key >= position - left) & (key <= position + (0 if causal else right))


def _size(x: Array) -> Array:
    """Magnitudes. An infinity stays, and takes what it touches out of the bound's range."""
    return np.where(np.isnan(x), 0, np.abs(x))


def _is_alike(sizes: Array) -> Array:
    return sizes.max(-1, initial=0) <= 2 * sizes.min(-1, initial=np.inf)


def _head(
    bounds: Bounds, arrays: list[Array], bias: Array, softcap: Any
) -> tuple[Array, Array, Array]:
    """Some scaled queries of one head: the result, and its `Bound`. A bias of -inf hides a key."""
    q, *cache = arrays
    used = (bias != -np.inf).any(0)
    (k, v, k_size, v_size), bias = (x[used] for x in cache), bias[:, used]
    seen, scores = bias != -np.inf, q @ k.T
    scores = np.where(
        seen, (softcap * np.tanh(scores / softcap) if softcap else scores) + bias, bias
    )
    weights = np.exp(scores - scores.max(1, keepdims=True, initial=np.finfo(q.dtype).min))
    weights /= np.where(seen.any(1), weights.sum(1), 1)[:, None]
    runs = (slice(start, start + _RUN) for start in range(0, len(v) or 1, _RUN))
    y = np.sum([weights[:, run] @ finite(v[run]) for run in runs], 0)
    if np.isnan(v).any():
        y[seen.astype(float) @ np.isnan(v) > 0] = np.nan

    terms = (_size(q) + bounds.tiny / bounds.eps) @ k_size.T
    terms[np.outer(_is_alike(_size(q)), _is_alike(k_size))] *= max(1, q.shape[1] / 16)
    s = np.where(seen, terms + _size(bias), 0).max(1, keepdims=True, initial=0)
    largest_q = _size(q).max(1, keepdims=True, initial=0)
    return y, *bounds.attention(s, v_size.max(0, initial=0), largest_q, len(v))


def _attend(
    dtype: Any,
    q: Array,
    cache: list[Array],
    *,
    causal: bool,
    scale: Any,
    mask: Any = None,
    window: Any = None,
    softcap: Any = None,
) -> Expected:
    """`cache` holds the keys and the values, and then the sizes that their errors grow with."""
    rank, (queries, depth), keys = (
        max(x.ndim for x in (q, *cache)),
        q.shape[-2:],
        cache[0].shape[-2],
    )
    q, *cache = (x[None] if x.ndim == 2 else x for x in (q, *cache))
    batch = np.broadcast_shapes(*(x.shape[:-3] for x in (q, *cache)))
    q, *cache = (np.broadcast_to(x, (*batch, *x.shape[-3:])) for x in (q, *cache))
    scale = 1 / np.sqrt(wide(max(depth, 1), dtype)) if scale is None else scale
    mask = np.broadcast_to(True if mask is None else dense(mask), (*q.shape[:-1], keys))
    seen, step = window_of(queries, keys, causal, window), _SCORES // max(keys, 1) + 1
    y = np.zeros((*q.shape[:-1], cache[1].shape[-1]), wide(0, dtype).dtype)
    error, in_range = np.zeros_like(y), np.ones(y.shape, bool)
    for *item, head in np.ndindex(q.shape[:-2]):
        shared = *item, head * cache[0].shape[-3] // q.shape[-3]
        arrays = [x[shared].astype(y.dtype) for x in cache]
        arrays += [] if len(arrays) == 4 else map(_size, arrays[:2])
        for start in range(0, queries, step):
            rows = *item, head, slice(start, start + step)
            bias = np.where(mask[rows], 0, -np.inf) if mask.dtype == bool else double(mask[rows])
            bias, scaled = np.where(seen[rows[-1]], bias, -np.inf), scale * wide(q[rows], dtype)
            y[rows], error[rows], in_range[rows] = _head(
                Bounds(dtype), [scaled, *arrays], bias, softcap
            )
    y, error, in_range = (x[0] if rank == 2 else x for x in (y, error, in_range))
    return Expected(y, dtype, Bound(error, in_range))


def attention(q: Any, k: Any, v: Any, **options: Any) -> Expected:
    return _attend(result_dtype(q, k, v), dense(q), [dense(k), dense(v)], **options)


def mla_attention(
    q: Any, q_rope: Any, latent: Any, k_rope: Any, w_uk: Any, w_uv: Any, **options: Any
) -> Expected:
    """Attention to each head's own keys and values."""
    dtype = result_dtype(q, q_rope, latent, k_rope, w_uk, w_uv)

    def expanded(latent: Array, k_rope: Array, *weights: Array) -> list[Array]:
        k, v = (latent[:, None] @ weight.mT for weight in weights)
        rotary = np.broadcast_to(k_rope[:, None], (*k.shape[:-1], k_rope.shape[-1]))
        return [np.concatenate((k, rotary), -1), v]

    parts = [wide(x, dtype) for x in (latent, k_rope, w_uk, w_uv)]
    cache = expanded(*parts) + expanded(*map(_size, parts))
    return _attend(dtype, np.concatenate((double(q), double(q_rope)), -1), cache, **options)


def _slots(pages: Array, table: Array, tokens: Array) -> tuple[Any, ...]:
    """Where a sequence's tokens lie. An entry that no query sees may hold anything."""
    entry, slot = np.divmod(tokens, pages.shape[2])
    return table[entry].astype(np.int64).clip(0, len(pages) - 1), slice(None), slot


def paged_attention(
    q: Any, k_pages: Any, v_pages: Any, page_table: Any, lengths: Any, **options: Any
) -> Expected:
    dtype, q, pages = result_dtype(q, k_pages, v_pages), dense(q), [dense(k_pages), dense(v_pages)]
    y = wide(np.zeros((*q.shape[:-1], pages[1].shape[-1])), dtype)
    error, in_range = np.zeros_like(y), np.ones(y.shape, bool)
    for i, (table, n) in enumerate(zip(dense(page_table), dense(lengths).tolist(), strict=True)):
        cache = [x[_slots(x, table, np.arange(n))].swapaxes(0, 1) for x in pages]
        y[i], _, (error[i], in_range[i]) = _attend(dtype, q[i], cache, causal=True, **options)
    return Expected(y, dtype, Bound(error, in_range))


def paged_append(
    k_pages: Any, v_pages: Any, page_table: Any, starts: Any, k: Any, v: Any
) -> tuple[Expected, ...]:
    """Both arrays of pages after the call."""
    caches = dense(k_pages).copy(), dense(v_pages).copy()
    for pages, new in zip(caches, (dense(k), dense(v)), strict=True):
        for table, start, x in zip(dense(page_table), dense(starts).tolist(), new, strict=True):
            pages[_slots(pages, table, start + np.arange(x.shape[1]))] = x.swapaxes(0, 1)
    return tuple(map(exactly, caches))


def rope(
    x: Any, positions: Any, base: float, interleaved: bool, rotary_dim: Any, inv_freq: Any
) -> Expected:
    dtype, positions = dense(x).dtype, double(positions)
    y = wide(x, dtype).copy()
    n = y.shape[-1] if rotary_dim is None else rotary_dim
    frequencies = base ** (-np.arange(0, n, 2) / n) if inv_freq is None else double(inv_freq)
    angles = wide(positions[..., None] * frequencies, dtype)
    if positions.ndim == 2:
        angles = angles.reshape(len(angles), *[1] * (y.ndim - 3), *angles.shape[1:])
    halves = (np.s_[0:n:2], np.s_[1:n:2]) if interleaved else (np.s_[: n // 2], np.s_[n // 2 : n])
    a, b, cos, sin = y[..., halves[0]], y[..., halves[1]], np.cos(angles), np.sin(angles)
    bound = Bounds(dtype).rope(np.hypot(magnitude(a), magnitude(b)), angles)
    error, in_range = np.zeros_like(y), np.ones(y.shape, bool)
    for half, turned in zip(halves, (a * cos - b * sin, a * sin + b * cos), strict=True):
        y[..., half], (error[..., half], in_range[..., half]) = turned, bound
    return Expected(y, dtype, Bound(error, in_range))


_NAN = (np.nan, 0.0)  # the special values: an infinity is outside the bound's range


def _draw_heads(d: Draw) -> tuple[int, int, int, int]:
    """The heads of the queries and of the keys, and the depths of the keys and of the values."""
    heads, depth = d.few(2, 1), d.side(70, 1)
    if not d.broadcast:
        return heads, heads, depth, depth
    return heads * d.few(4, 1), heads, depth, d.side(70, 1)


def _draw_scores(d: Draw) -> None:
    d.option("scale", 1.0, -0.3)
    d.option("softcap", 2.0)
    d.option("window", lambda: d.side(least=1), more=[None, lambda: (d.side(), d.few(9))])


def draw_attention(d: Draw) -> tuple[Any, ...]:
    batch, (heads, kv_heads, depth, value_depth) = d.batch(d.ndim - 3), _draw_heads(d)
    queries, keys = d.pick(lambda: d.few(5), lambda: d.side(70)), d.side(260)
    scores = (*batch, heads, queries, keys)[-d.ndim :]

    def mask(additive: bool = False) -> Array:
        shape = d.beside(scores)
        seen = ~d.tame(shape, bool)
        return (
            np.where(seen, d.tame(shape), -np.inf).astype(d.dtype) if additive else np.array(seen)
        )

    _draw_scores(d)
    d.flag("causal")
    d.option("mask", mask, more=[lambda: mask(additive=True)] * d.broadcast)
    shapes = (heads, queries, depth), (kv_heads, keys, depth), (kv_heads, keys, value_depth)
    return tuple(d.array((*batch, *shape)[-d.ndim :], _NAN) for shape in shapes)


def draw_mla_attention(d: Draw) -> tuple[Any, ...]:
    d.flag("causal")
    d.option("scale", 0.3)
    b, h, queries, keys = d.few(2), d.few(4), d.few(17), d.side(200)
    depth, rotary, latent, out = (d.few(40) for _ in range(4))
    shapes = (b, h, queries, depth), (b, h, queries, rotary), (b, keys, latent), (b, keys, rotary)
    return tuple(map(d.tame, (*shapes, (h, depth, latent), (h, out, latent))))


def draw_paged(d: Draw) -> tuple[Any, ...]:
    """A call of `paged_attention` or of `paged_append`."""
    items, new, (heads, kv_heads, *depths) = d.few(3, 1), d.few(17, 1), _draw_heads(d)
    size, starts = d.pick(16, 1, 3), np.array([d.side() for _ in range(items)])
    width = (starts.max() + new) // size + 1
    table = np.random.default_rng(d.integer(0, 99)).permutation(items * width).reshape(items, -1)
    pages = [d.array((table.size, kv_heads, size, depth), _NAN) for depth in depths]
    if "starts" in d.defaults:
        return *pages, table, starts, *(d.array((items, kv_heads, new, n)) for n in depths)
    _draw_scores(d)
    return d.array((items, heads, new, depths[0]), _NAN), *pages, table, starts + new


def draw_rope(d: Draw) -> tuple[Any, ...]:
    d.option("base", 10000.0, 500000.0)
    d.flag("interleaved")
    turned = d.option("rotary_dim", lambda: 2 * d.few(20, 1))
    depth = turned + d.few(20) if turned else 2 * d.side(40, 1)
    d.option("inv_freq", lambda: d.tame(((turned or depth) // 2,), np.float64))
    length = d.side(40)
    return d.array((*d.batch(d.ndim - 2), length, depth)), d.indices((length,), 2_000_000)
