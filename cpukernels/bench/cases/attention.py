"""Attention. Sizes are heads x length x head size."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.bench.measure.torch_peer import latent_algebra
from cpukernels.ops.attention.api import attention, mla_attention, paged_attention
from cpukernels.ops.attention.rotary import rope
from cpukernels.runtime.arrays import Array
from cpukernels.tuning.calls import random_array

PREFILL = ((16, 12, 128, 32), (1, 12, 512, 64), (1, 12, 1024, 64), (1, 8, 4096, 128))
DECODE = ((32, 32, 4096, 128), (32, 8, 4096, 128), (9, 3, 512, 64))  # query heads, key heads, ...
_PAGE = 16


def _random(*shapes: tuple[int, ...]) -> list[Array]:
    return [random_array(shape, np.float32, seed) for seed, shape in enumerate(shapes)]


def _softmax(scores: Array) -> Array:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _in_numpy(q: Array, k: Array, v: Array, causal: bool) -> Array:
    rows = q.reshape(*k.shape[:2], -1, q.shape[-1])
    scores = rows @ k.mT * q.shape[-1] ** -0.5
    seen = np.tri(scores.shape[-1]) > 0 if causal else True
    return (_softmax(np.where(seen, scores, -np.inf)) @ v).reshape(q.shape)


def _with_peer(arrays: list[Array], causal: bool = False) -> Contenders:
    q, k, v = arrays
    ours = partial(attention, q, k, v, causal=causal)
    if not (torch := peer("torch")):
        return {OURS: ours, "numpy": partial(_in_numpy, q, k, v, causal)}
    options = {"is_causal": causal, "enable_gqa": q.shape[1] != k.shape[1]}
    tensors = map(torch.from_numpy, (q, k, v))
    theirs = partial(torch.nn.functional.scaled_dot_product_attention, *tensors, **options)
    return {OURS: ours, "torch": theirs}


def prefill_case(shape: tuple[int, int, int, int], *, causal: bool) -> Case:
    """A case with as many queries as keys."""
    batch, heads, length, depth = shape
    pairs = length * (length + 1) // 2 if causal else length**2
    return Case(
        "attention, causal" if causal else "attention, bidirectional",
        f"{batch} of " * (batch > 1) + f"{heads}x{length}x{depth}",
        lambda _: _with_peer(_random(shape, shape, shape), causal),
        flops=4 * batch * heads * pairs * depth,
        bytes=16 * batch * heads * length * depth,
        limit="fma" if length >= 1024 else None,
    )


def _peaked_case() -> Case:
    """Peaked scores against flat ones. Each head's values are all alike, so the results agree."""
    shape = 1, 12, 1024, 64

    def prepare(_threads: int) -> Contenders:
        q, k, v = _random(shape, shape, (1, 12, 1, 64))
        v = np.repeat(v, 1024, axis=2)
        return {OURS: partial(attention, 20 * q, k, v), "flat scores": partial(attention, q, k, v)}

    return Case("attention, peaked", "12x1024x64", prepare, flops=4 * 12 * 1024**2 * 64)


def decode_case(shape: tuple[int, int, int, int], *, paged: bool) -> Case:
    """One query. Pages lie in a random order, and race our own dense decoding."""
    heads, kv_heads, length, depth = shape

    def prepare(_threads: int) -> Contenders:
        q, k, v = _random((1, heads, 1, depth), *[(1, kv_heads, length, depth)] * 2)
        if not paged:
            return _with_peer([q, k, v])
        order = np.random.default_rng(0).permutation(length // _PAGE)
        ks, vs = (
            x.reshape(kv_heads, -1, _PAGE, depth).swapaxes(0, 1)[order].copy() for x in (k, v)
        )
        ours = partial(paged_attention, q, ks, vs, np.argsort(order)[None], np.array([length]))
        return {OURS: ours, "dense": partial(attention, q, k, v)}

    return Case(
        "attention, paged" if paged else "attention, decode",
        f"{heads} on {kv_heads}x{length}x{depth}",
        prepare,
        flops=4 * heads * length * depth,
        bytes=8 * kv_heads * length * depth,
        limit="read" if heads == kv_heads else None,
        op="paged_attention" if paged else "attention",
    )


def mla_case(heads: int = 16, length: int = 4096) -> Case:
    """A case of decoding, with the widths of DeepSeek-V2."""
    d, r, c = 128, 64, 512

    def prepare(_threads: int) -> Contenders:
        queries, cache = [(1, heads, 1, n) for n in (d, r)], [(1, length, n) for n in (c, r)]
        arrays = _random(*queries, *cache, (heads, d, c), (heads, d, c))
        arrays[4:] = (w * c**-0.5 for w in arrays[4:])
        contenders = {OURS: partial(mla_attention, *arrays)}
        if not (torch := peer("torch")):
            return contenders | {"numpy": partial(latent_algebra, _softmax, *arrays)}
        softmax, tensors = partial(torch.softmax, dim=-1), map(torch.from_numpy, arrays)
        return contenders | {"torch": partial(latent_algebra, softmax, *tensors)}

    flops = 2 * heads * (length * (2 * c + r) + 2 * d * c)
    nbytes = 4 * (length * (c + r) + 2 * heads * d * c)
    return Case("mla_attention, decode", f"{heads}x{length}, C={c}, R={r}", prepare, flops, nbytes)


def _rope_case(length: int) -> Case:
    """A case of `rope`, whose peer has its cosines and sines ready beforehand."""

    def prepare(_threads: int) -> Contenders:
        (x,), positions = _random((1, 32, length, 128)), np.arange(1000, 1000 + length)
        angles = np.tile(positions[:, None] * 1e4 ** -(np.arange(64) / 64), 2)
        xp = peer("torch") or np
        y, cos, sin = (xp.asarray(z.astype("f4")) for z in (x, np.cos(angles), np.sin(angles)))
        return {
            OURS: partial(rope, x, positions),
            xp.__name__: lambda: y * cos + xp.concatenate((-y[..., 64:], y[..., :64]), -1) * sin,
        }

    return Case("rope", f"32x{length}x128", prepare, 3 * 32 * length * 128, 8 * 32 * length * 128)


def cases() -> Iterator[Case]:
    """Every case that has a speed target, and `rope`."""
    for causal in (False, True):
        yield from (prefill_case(shape, causal=causal) for shape in PREFILL)
    yield _peaked_case()
    for paged in (False, True):
        yield from (decode_case(shape, paged=paged) for shape in DECODE)
    yield mla_case()
    yield from map(_rope_case, (1, 512))
