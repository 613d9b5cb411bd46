"""Sorting, top-k and sampling."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Composite, Contenders, peer
from cpukernels.ops.sort.api import argsort, sample, sort, topk
from cpukernels.runtime.arrays import Array
from cpukernels.tuning.calls import random_array

MILLION, VOCABULARY = 1_000_000, 50257


def distinct(n: int, dtype: str) -> Array:
    """Normal floats or integers of any size, without ties for an unstable peer to reorder."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        values = rng.standard_normal(n + n // 2).astype(dtype)
    else:
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, n + n // 2, dtype)
    return rng.permutation(np.unique(values))[:n]


PATTERNS: dict[str, Callable[[Array], Array]] = {
    "random": lambda x: x,
    "sorted": np.sort,
    "reversed": lambda x: np.sort(x)[::-1].copy(),
    "few-valued": lambda x: np.random.default_rng(1).choice(x[:8], x.size),
}


def _long_row(
    group: str, dtype: str, pattern: str, contenders: Callable[[Array], Contenders]
) -> Case:
    def prepare(_threads: int) -> Contenders:
        return contenders(PATTERNS[pattern](distinct(MILLION, dtype)))

    group += ", patterns" * (pattern != "random")
    nbytes = 2 * MILLION * np.dtype(dtype).itemsize
    return Case(group, f"1M {dtype}, {pattern}", prepare, bytes=nbytes, tolerance=0)


def _sorts(x: Array) -> Contenders:
    return {OURS: partial(sort, x), "numpy": partial(np.sort, x)}


def _stable_argsorts(x: Array) -> Contenders:
    contenders = {OURS: partial(argsort, x), "numpy": partial(np.argsort, x, stable=True)}
    if torch := peer("torch"):
        contenders["torch"] = partial(torch.argsort, torch.from_numpy(x), stable=True)
    return contenders


def _unstable_argsorts(x: Array) -> Contenders:
    return {OURS: partial(argsort, x), "numpy": partial(np.argsort, x)}


def _short_rows(n: int, dtype: str) -> Case:
    def prepare(_threads: int) -> Contenders:
        return _sorts((1e6 * random_array((100_000, n), "float64")).astype(dtype))

    nbytes = 2 * 100_000 * n * np.dtype(dtype).itemsize
    return Case("sort, short rows", f"100000x{n} {dtype}", prepare, bytes=nbytes, tolerance=0)


def _numpy_topk(x: Array, k: int) -> tuple[Array, Array]:
    indices = np.argpartition(x, -k)[..., -k:]
    values = np.take_along_axis(x, indices, -1)
    order = np.argsort(-values)
    return np.take_along_axis(values, order, -1), np.take_along_axis(indices, order, -1)


def _top_50(shape: tuple[int, ...]) -> Case:
    def prepare(_threads: int) -> Contenders:
        x = distinct(int(np.prod(shape)), "float32").reshape(shape)
        contenders = {OURS: partial(topk, x, 50), "numpy": partial(_numpy_topk, x, 50)}
        if torch := peer("torch"):
            contenders["torch"] = partial(torch.topk, torch.from_numpy(x), 50)
        return contenders

    name, nbytes = "50 of " + "x".join(map(str, shape)), 4 * int(np.prod(shape))
    return Case("topk", name, prepare, bytes=nbytes, tolerance=0, limit="read")


def _numpy_nucleus(logits: Array, top_p: float) -> tuple[Array, Array]:
    order = np.argsort(-logits)
    cumulative = np.cumsum(np.exp(logits[order] - logits[order[0]]))
    kept = np.searchsorted(cumulative, top_p * cumulative[-1]) + 1
    return order[:kept], cumulative[:kept]


def _top_p(name: str, spread: float) -> Case:
    """The two draw in different orders, so each tells whether its token lies in the nucleus."""

    def prepare(_threads: int) -> Contenders:
        logits, rng = spread * random_array((VOCABULARY,), "float32"), np.random.default_rng(0)
        inside = np.isin(np.arange(VOCABULARY), _numpy_nucleus(logits, 0.9)[0])

        def theirs() -> Any:
            tokens, cumulative = _numpy_nucleus(logits, 0.9)
            return inside[tokens[np.searchsorted(cumulative, rng.random() * cumulative[-1])]]

        draw = partial(sample, logits, top_p=0.9, rng=rng)
        return {OURS: Composite(lambda **more: inside[draw(**more)], draw), "numpy": theirs}

    return Case("sample", f"top_p=0.9 of {VOCABULARY}, {name}", prepare, bytes=4 * VOCABULARY)


def cases() -> Iterator[Case]:
    """Every case that has a speed target."""
    for pattern in PATTERNS:
        for dtype in ("float32", "int32", "float64"):
            yield _long_row("sort", dtype, pattern, _sorts)
        for dtype in ("float32", "int64"):
            yield _long_row("argsort against stable", dtype, pattern, _stable_argsorts)
            if pattern != "few-valued":  # an unstable result could not be checked against ours
                yield _long_row("argsort against unstable", dtype, pattern, _unstable_argsorts)
    for dtype in ("float32", "int32", "float64"):
        yield from (_short_rows(n, dtype) for n in (16, 64))
    yield from map(_top_50, [(MILLION,), (32, VOCABULARY)])
    yield from (_top_p("flat", 1), _top_p("peaked", 4))
