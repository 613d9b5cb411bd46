"""`mla_attention`: multi-head latent attention, where all heads share one compressed cache.

A head's keys are `latent @ w_uk.T` and its values `latent @ w_uv.T`. The products associate either
way, and what is cheaper depends on whether there are few queries or many:

    latent      softmax((q @ w_uk) @ latent.T + q_rope @ k_rope.T) @ latent @ w_uv.T
    expanded    softmax(q @ (latent @ w_uk.T).T + q_rope @ k_rope.T) @ (latent @ w_uv.T)

The projections are calls of `matmul`. NumPy only joins, transposes and rounds arrays between them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.settings import Settings, changed_settings, current_settings
from cpukernels.ops.attention.growing import GrowingFamily
from cpukernels.ops.attention.problem import (
    Attention,
    Operand,
    Scoring,
    dense_problem,
    match_axes,
    operand,
    scoring_of,
)
from cpukernels.ops.attention.table import decode, few_queries, flash, naive
from cpukernels.ops.matmul.api import matmul
from cpukernels.runtime.arrays import Array, Result, result_for
from cpukernels.runtime.dtypes import common_float
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import native_lanes, size_of

_OP = "mla_attention"
_WEIGHT_BYTES = 8  # a cycle


class Latent(NamedTuple):
    """The problem: its attention in both forms, computed into arrays of the arithmetic's type."""

    results: tuple[Result, ...]
    latent: Attention
    expanded: Attention
    weights: int  # the elements of `w_uk` and `w_uv`
    bytes: int
    exotic: bool = False

    @property
    def flops(self) -> int:
        """Of the cheaper form."""
        each = 2 * self.latent.items * self.weights
        latent = self.latent.flops + each * self.latent.queries
        return min(latent, self.expanded.flops + each * self.latent.keys)


def _analyse(
    q: Array,
    q_rope: Array,
    latent: Array,
    k_rope: Array,
    w_uk: Array,
    w_uv: Array,
    out: Any,
    *rest: Any,
) -> Latent:
    given = {
        "q": (q, "B H Lq D"),
        "q_rope": (q_rope, "B H Lq R"),
        "latent": (latent, "B Lk C"),
        "k_rope": (k_rope, "B Lk R"),
        "w_uk": (w_uk, "H D C"),
        "w_uv": (w_uv, "H Dv C"),
    }
    dtype = common_float(_OP, **{name: x for name, (x, _) in given.items()})
    n, scoring = match_axes(_OP, **given), Scoring(*rest)
    if scoring.scale is None:
        scoring = scoring._replace(scale=max(n["D"] + n["R"], 1) ** -0.5)
    rows, wide = q.shape[:-1], np.promote_types(np.float32, f"f{dtype.itemsize}")
    result = result_for(_OP, (*rows, n["Dv"]), dtype, out)

    def form(k: Operand, v: Operand) -> Attention:
        joined = Operand(wide.name, (*rows, k.shape[-1] + n["R"]))
        mixed = result_for(_OP, (*rows, v.shape[-1]), wide)
        return dense_problem(mixed, scoring, joined, k, v, rotary=operand(k_rope[:, None]))

    shared = operand(latent[:, None])
    own = (Operand(wide.name, (n["B"], n["H"], n["Lk"], n[width])) for width in ("D", "Dv"))
    nbytes = sum(x.nbytes for x, _ in given.values()) + math.prod(result.shape) * dtype.itemsize
    return Latent((result,), form(shared, shared), form(*own), w_uk.size + w_uv.size, nbytes)


def _product(a: Array, b: Array, element: str, out: Array | None = None) -> Array:
    """A profile shows this as part of the attention, and not as a call of its own."""
    if current_settings().logs:
        with changed_settings(logs=()):
            return _product(a, b, element, out)
    return matmul(a, b, dtype=element, out=out)


def _in_latent_space(attend: Launch, element: str) -> Launch:
    def launch(
        q: Any, q_rope: Any, latent: Any, k_rope: Any, w_uk: Any, w_uv: Any, out: Any
    ) -> None:
        # The heads come first, so that each head's weights meet all of its queries at once.
        (b, h, length, d), c, r = q.shape, latent.shape[-1], k_rope.shape[-1]
        joined, mixed = (np.empty((h, b, length, width), element) for width in (c + r, c))
        absorbed = joined.reshape(h, b * length, c + r)[..., :c]
        _product(q.swapaxes(0, 1).reshape(h, b * length, d), w_uk, element, absorbed)
        queries, cache = joined.swapaxes(0, 1), latent[:, None]
        queries[..., c:] = q_rope
        attend(queries, cache, cache, k_rope[:, None], mixed.swapaxes(0, 1))
        values = _product(mixed.reshape(h, b * length, c), w_uv.mT, element)
        out[...] = values.reshape(h, b, *out.shape[2:]).swapaxes(0, 1)

    return launch


def _with_own_keys(attend: Launch, element: str) -> Launch:
    def launch(
        q: Any, q_rope: Any, latent: Any, k_rope: Any, w_uk: Any, w_uv: Any, out: Any
    ) -> None:
        k, v = (_product(latent[:, None], w.mT, element) for w in (w_uk, w_uv))
        joined = np.concatenate((q, q_rope), -1, dtype=element, casting="unsafe")
        values = out if out.dtype == element else np.empty(out.shape, element)
        attend(joined, k, v, k_rope[:, None], values)
        if values is not out:
            out[...] = values

    return launch


def _around(
    p: Latent, core: Schedule, wrap: Callable[[Launch, str], Launch], rows: int, *arrays: Operand
) -> Schedule:
    """Add to an attention the projections of `rows` tokens a sequence, and temporary arrays."""
    element = p.latent.element
    multiplying = p.latent.items * rows / (1.5 * native_lanes(element))
    cost = core.cost + p.weights * (multiplying + size_of(element) / _WEIGHT_BYTES)
    held = sum(math.prod(each.shape) for each in arrays) * size_of(element)
    workspace = Workspace(core.workspace.per_thread, core.workspace.shared + held)
    return replace(
        core, cost=cost, bind=lambda threads: wrap(core.bind(threads), element), workspace=workspace
    )


def _fastest(p: Attention, settings: Settings, *, one_tile: bool = False) -> Schedule:
    ways = [flash(p, settings, one_tile=one_tile)]
    if not (settings.reproducible or few_queries(p)):
        ways.append(decode(p, settings))
    return min(ways, key=lambda each: each.cost)


def _latent(p: Latent, settings: Settings, kernel: Any = _fastest) -> Schedule:
    a = p.latent
    return _around(p, kernel(a, settings), _in_latent_space, a.queries, a.q, a.out, p.expanded.out)


def _expanded(p: Latent, settings: Settings) -> Schedule:
    """Where a padded panel would count, with few queries, the projections take most of the time."""
    a, core = p.expanded, _fastest(p.expanded, settings, one_tile=True)
    longest = (Operand(a.element, (a.items, a.heads, a.capacity, x.shape[-1])) for x in (a.k, a.v))
    return _around(p, core, _with_own_keys, a.typical_keys, a.q, a.out, *longest)


MLA = GrowingFamily(
    _OP,
    _analyse,
    Algorithm("latent", _latent),
    Algorithm("expanded", _expanded, reproducible=False),
    Algorithm("naive", lambda p, settings: _latent(p, settings, naive), reproducible=False),
    axes={"q": None, "q_rope": None, "latent": -2, "k_rope": -2, "w_uk": None, "w_uv": None},
)


@MLA.operator
def mla_attention(
    q: ArrayLike,
    q_rope: ArrayLike,
    latent: ArrayLike,
    k_rope: ArrayLike,
    w_uk: ArrayLike,
    w_uv: ArrayLike,
    *,
    causal: bool = True,
    scale: float | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """Multi-head latent attention: `attention` on keys and values that one cache compresses.

    Head `h` has the queries `[q, q_rope]`, the keys `[latent @ w_uk[h].T, k_rope]` and the values
    `latent @ w_uv[h].T`. With few queries, those keys and values are never formed.

    Parameters
    ----------
    q, q_rope : array_like
        (B, H, Lq, D) and (B, H, Lq, R). `q_rope` has been rotated already.
    latent, k_rope : array_like
        (B, Lk, C) and (B, Lk, R). Slices of a cache are read in place.
    w_uk, w_uv : array_like
        (H, D, C) and (H, Dv, C).
    causal : bool
        Whether to hide later keys. The last query lines up with the last key.
    scale : float, optional
        By default `1 / sqrt(D + R)`.
    out, algo
        As for `attention`.

    Returns
    -------
    ndarray
        (B, H, Lq, Dv), of the arguments' common float type. 16-bit floats are computed on as
        float32, and rounded once.

    Examples
    --------
    >>> q = q_rope = np.zeros((1, 1, 1, 2))
    >>> latent, k_rope = np.array([[[1.0], [3.0]]]), np.zeros((1, 2, 2))
    >>> ck.mla_attention(q, q_rope, latent, k_rope, np.ones((1, 2, 1)), [[[1.0], [10.0]]]).ravel()
    array([ 2., 20.])
    """
    scoring = scoring_of(_OP, causal, scale, None, None)
    return MLA.run(
        (q, q_rope, latent, k_rope, w_uk, w_uv),
        scoring,
        out,
        algo,
        (q, q_rope, latent, k_rope, w_uk, w_uv, causal, scale),
    )
