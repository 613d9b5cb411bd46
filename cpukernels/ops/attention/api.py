"""`attention`, `paged_attention`, `paged_append` and `mla_attention`: their checks and tables."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.symbolic import pinned
from cpukernels.ops.attention.decode import decode, few_queries
from cpukernels.ops.attention.driver import UNBOUNDED, Scoring
from cpukernels.ops.attention.flash import flash
from cpukernels.ops.attention.growing import GrowingFamily, argument, bucket
from cpukernels.ops.attention.mla import Mla, expanded, latent
from cpukernels.ops.attention.naive import NAIVE_MLA, NAIVE_PAGED
from cpukernels.ops.attention.pages import Append, Paging, append
from cpukernels.ops.attention.plan import Attention, PageTable
from cpukernels.ops.attention.rungs import RUNGS
from cpukernels.ops.attention.scalar import scalar
from cpukernels.runtime.arrays import (
    Array,
    as_array,
    as_target,
    broadcasts_to,
    element_of,
    result_for,
)
from cpukernels.runtime.dtypes import common_float
from cpukernels.runtime.options import flag, real_number, whole_between

_SMALLEST, _LARGEST = 2.0**-126, 2.0**126  # of a softcap: it and its reciprocal are normal float32s

ALGORITHMS = (
    Algorithm("flash", flash),
    Algorithm("decode", decode, legal=few_queries, reproducible=False),
)


def _reach(op: str, keys: Any, least: int) -> int:
    return min(whole_between(op, "window", keys, least), UNBOUNDED)


def checked_scoring(op: str, causal: Any, scale: Any, window: Any, softcap: Any) -> tuple[Any, ...]:
    """Check the fields of a `Scoring`. Each call must, since `True == 1 == 1.0` in a key."""
    left = right = UNBOUNDED
    if isinstance(window, tuple | list):
        if len(window) != 2:
            raise ValueError(f"{op}: window must be n or (left, right), got {len(window)} items")
        left, right = (UNBOUNDED if side is None else _reach(op, side, 0) for side in window)
    elif window is not None:
        left, right = _reach(op, window, 1) - 1, 0
    if scale is not None:
        scale = real_number(op, "scale", scale)
    if softcap is not None:
        softcap = real_number(op, "softcap", softcap)
        if not _SMALLEST <= softcap <= _LARGEST:
            raise ValueError(f"{op}: softcap must be from 2**-126 to 2**126, got {softcap}")
    return scale, softcap or 0.0, left, 0 if flag(op, "causal", causal) else right


# By `causal`, without other options: the checks would add 30% to a small call.
_USUAL_SCORING = tuple(
    checked_scoring("attention", causal, None, None, None) for causal in (False, True)
)


def _within(capacity: int, scoring: Scoring) -> Scoring:
    """Cut a window to the most keys that there can be, which keeps sums with it small."""
    return scoring._replace(left=min(scoring.left, capacity))


def _pin(*sizes: int) -> None:
    """Plan for these sizes alone. A model does not vary them, and replay then has little to do."""
    for size in sizes:
        pinned(size)


def _check_groups(op: str, heads: int, kv_heads: int) -> None:
    """Raise unless each key head serves the same number of query heads."""
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"{op}: q has {heads} heads, expected a multiple of the keys' {kv_heads}")


def _check_mask(mask: Array, scores: tuple[int, ...]) -> None:
    if element_of(mask.dtype) not in ("bool", "float16", "bfloat16", "float32", "float64"):
        expected = "expected bool (True attends) or a float that is added to the scores"
        raise TypeError(f"attention: mask has dtype {mask.dtype}, {expected}")
    if not broadcasts_to(mask.shape, scores):
        raise ValueError(
            f"attention: mask has shape {mask.shape}, expected to broadcast to {scores}"
        )


def analyse_dense(q: Array, k: Array, v: Array, mask: Any, out: Any, *options: Any) -> Attention:
    """Check a call of `attention`."""
    dtype = common_float("attention", q=q, k=k, v=v)
    rank = max(q.ndim, k.ndim, v.ndim)
    shapes = [(1,) * (max(rank, 3) - x.ndim) + x.shape for x in (q, k, v)]
    batch = [
        next((n for n in axis if n != 1), 1) for axis in zip(*(x[:-3] for x in shapes), strict=True)
    ]
    if not (
        min(q.ndim, k.ndim, v.ndim) >= 2
        and q.shape[-1] == k.shape[-1]
        and shapes[1][-3:-1] == shapes[2][-3:-1]
        and all(broadcasts_to(x[:-3], tuple(batch)) for x in shapes)
    ):
        raise ValueError(
            f"attention: q, k and v have shapes {q.shape}, {k.shape} and {v.shape}, expected "
            "(..., Hq, Lq, D), (..., Hkv, Lk, D) and (..., Hkv, Lk, Dv)"
        )
    _pin(shapes[0][-3], shapes[1][-3], q.shape[-1], v.shape[-1])
    _check_groups("attention", shapes[0][-3], shapes[1][-3])
    rows, keys = (*batch, *shapes[0][-3:-1])[1 - rank :], k.shape[-2]
    if mask is not None:
        _check_mask(mask, (*rows, keys))
    result, capacity = result_for("attention", (*rows, v.shape[-1]), dtype, out), bucket(keys)
    scoring = _within(capacity, Scoring(*options))
    arrays = argument(0, q), argument(1, k), argument(2, v), argument(4, result)
    entries = None if mask is None else argument(3, mask)
    return Attention((result,), scoring, keys, capacity, *arrays, entries)


ATTENTION = GrowingFamily(
    "attention",
    analyse_dense,
    *ALGORITHMS,
    Algorithm("scalar", scalar, reproducible=False, reference=True),
    *RUNGS,
    axes={"q": None, "k": -2, "v": -2, "mask": -1},
    optional=(3,),
)


@ATTENTION.operator
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`softmax(scale * q @ k.T + mask) @ v` for each head, without ever storing all the scores.

    Parameters
    ----------
    q : array_like
        (..., Hq, Lq, D). Query `i` has position `Lk - Lq + i`: the last lines up with the last key.
    k, v : array_like
        (..., Hkv, Lk, D) and (..., Hkv, Lk, Dv). `Hkv` divides `Hq`, and query head `h` uses key
        head `h // (Hq // Hkv)`. Slices and transposed views of a cache are read in place.
    mask : array_like, optional
        Broadcast to (..., Hq, Lq, Lk). Boolean, where True attends; or floats that are added to
        the scores, where -inf hides a key.
    causal : bool
        Whether to hide the keys after a query's position.
    scale : float, optional
        By default `1 / sqrt(D)`.
    window : int or (int, int), optional
        `n`: at most `n` keys, ending at the query's position. `(left, right)`: that position and
        so many keys on each side of it; None leaves a side open.
    softcap : float, optional
        Scores become `softcap * tanh(score / softcap)`, before the mask applies.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(attention)`, in place of the cheapest.

    Returns
    -------
    ndarray
        (..., Hq, Lq, Dv), of the common float type of `q`, `k` and `v`.

    Notes
    -----
    16-bit floats are computed on as float32. A query that sees no key gives zeros, and what a
    hidden key or value holds, even NaN, has no effect. A weight below 2**-100 of the largest so
    far may become 0. The error does not grow with the number of keys.

    Examples
    --------
    >>> q = k = np.zeros((1, 3, 2))
    >>> v = np.array([[[3.0], [5.0], [10.0]]])
    >>> ck.attention(q, k, v, causal=True).ravel()
    array([3., 4., 6.])
    """
    if scale is None and window is None and softcap is None and type(causal) is bool:
        scoring = _USUAL_SCORING[causal]
    else:
        scoring = checked_scoring("attention", causal, scale, window, softcap)
    return ATTENTION.run(
        (q, k, v, mask), scoring, out, algo, (q, k, v, mask, causal, scale, window, softcap)
    )


def _match_axes(op: str, **arrays: tuple[Array, str]) -> dict[str, int]:
    """Check arrays against axis names, such as "B H L D", and return the length of each name."""
    lengths: dict[str, tuple[int, str]] = {}

    def mismatch(name: str, detail: str = "") -> ValueError:
        x, pattern = arrays[name]
        expected = f"expected ({', '.join(pattern.split())}){detail}"
        return ValueError(f"{op}: {name} has shape {x.shape}, {expected}")

    for name, (x, pattern) in arrays.items():
        axes = pattern.split()
        if x.ndim != len(axes):
            raise mismatch(name)
        for axis, length in zip(axes, x.shape, strict=True):
            expected, source = lengths.setdefault(axis, (length, name))
            if length != expected:
                raise mismatch(name, f" with {axis} = {expected} as in {source}")
    return {axis: length for axis, (length, _) in lengths.items()}


def _check_paging(op: str, page_size: int, **indices: Array) -> None:
    """Check what needs no data. The launch checks the rest."""
    if not page_size:
        raise ValueError(f"{op}: the pages hold 0 tokens, expected at least 1")
    for name, x in indices.items():
        if x.dtype.kind not in "iu":
            raise TypeError(f"{op}: {name} has dtype {x.dtype}, expected an integer")


def _analyse_paged(
    q: Array, k: Array, v: Array, page_table: Array, lengths: Array, out: Any, *options: Any
) -> Attention:
    op = "paged_attention"
    dtype = common_float(op, q=q, k_pages=k, v_pages=v)
    n = _match_axes(
        op,
        q=(q, "B Hq Lq D"),
        k_pages=(k, "P Hkv page_size D"),
        v_pages=(v, "P Hkv page_size Dv"),
        page_table=(page_table, "B n"),
        lengths=(lengths, "B"),
    )
    _pin(n["Hq"], n["Hkv"], n["D"], n["Dv"], n["page_size"])
    _check_groups(op, n["Hq"], n["Hkv"])
    _check_paging(op, size := n["page_size"], page_table=page_table, lengths=lengths)
    result = result_for(op, (*q.shape[:-1], n["Dv"]), dtype, out)
    width = bucket(n["n"])
    scoring = _within(width * size, Scoring(*options))
    paging = Paging(n["B"], n["P"], size, width, n["Lq"] + scoring.left, 0)
    table = PageTable(paging, argument(3, page_table), argument(4, lengths))
    arrays = argument(0, q), argument(1, k), argument(2, v), argument(5, result)
    return Attention((result,), scoring, n["n"] * size, width * size, *arrays, table=table)


PAGED = GrowingFamily(
    "paged_attention",
    _analyse_paged,
    *ALGORITHMS,
    Algorithm("scalar", scalar, reproducible=False, reference=True),
    NAIVE_PAGED,
    axes={"q": None, "k_pages": None, "v_pages": None, "page_table": -1, "lengths": None},
)


@PAGED.operator
def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    scale: float | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """Causal `attention` over sequences of different lengths, whose keys and values lie in pages.

    Parameters
    ----------
    q : array_like
        (B, Hq, Lq, D): the last `Lq` tokens of each sequence.
    k_pages, v_pages : array_like
        (P, Hkv, page_size, D) and (P, Hkv, page_size, Dv). They are read in place.
    page_table : array_like
        (B, n) integers. Token `t` of sequence `b` lies in page `page_table[b, t // page_size]`.
        Pages may come in any order and be shared. Entries that no query needs, past the
        sequence's length or before its window, may hold anything.
    lengths : array_like
        (B,) integers: the tokens of each sequence, the `Lq` new ones among them.
    scale, window, softcap, out, algo
        As for `attention`.

    Returns
    -------
    ndarray
        (B, Hq, Lq, Dv), with the numerics of `attention`. A sequence of length 0 gives zeros.

    Raises
    ------
    IndexError
        If an entry that is needed is negative, or `P` or more.
    ValueError
        If a length is negative or more than `n * page_size`.

    Examples
    --------
    >>> k_pages = np.zeros((2, 1, 2, 1))
    >>> v_pages = np.array([6.0, np.nan, 1.0, 2.0]).reshape(2, 1, 2, 1)
    >>> ck.paged_attention(np.ones((1, 1, 1, 1)), k_pages, v_pages, [[1, 0, -1]], [3]).ravel()
    array([3.])
    """
    if scale is None and window is None and softcap is None:
        scoring = _USUAL_SCORING[True]
    else:
        scoring = checked_scoring("paged_attention", True, scale, window, softcap)
    inputs = q, k_pages, v_pages, page_table, lengths
    return PAGED.run(inputs, scoring, out, algo, (*inputs, scale, window, softcap))


def _analyse_append(
    k_pages: Array, v_pages: Array, page_table: Array, starts: Array, k: Array, v: Array, _: None
) -> Append:
    common_float("paged_append", k_pages=k_pages, v_pages=v_pages, k=k, v=v)
    n = _match_axes(
        "paged_append",
        k_pages=(k_pages, "P Hkv page_size D"),
        v_pages=(v_pages, "P Hkv page_size Dv"),
        page_table=(page_table, "B n"),
        starts=(starts, "B"),
        k=(k, "B Hkv L D"),
        v=(v, "B Hkv L Dv"),
    )
    _check_paging("paged_append", n["page_size"], page_table=page_table, starts=starts)
    paging = Paging(n["B"], n["P"], n["page_size"], n["n"], 0, n["L"])
    arrays = tuple(map(argument, range(6), (k_pages, v_pages, page_table, starts, k, v)))
    nbytes = k.nbytes + v.nbytes + k.size * k_pages.itemsize + v.size * v_pages.itemsize
    return Append(paging, arrays, nbytes)


APPEND = Family("paged_append", _analyse_append, Algorithm("copy", append), any_strides=True)


def _ready(new: Array, pages: Array, other_pages: Array) -> tuple[Array, Array]:
    """Give new rows that no write can reach, and pages in this machine's byte order."""
    if not pages.dtype.isnative and new.dtype.kind not in "biuc":
        native = pages.dtype.newbyteorder()
        return new.astype(pages.dtype).view(native), pages.view(native)
    shares = np.may_share_memory(new, pages) or np.may_share_memory(new, other_pages)
    return new.copy() if shares else new, pages


@APPEND.operator
def paged_append(
    k_pages: Array,
    v_pages: Array,
    page_table: ArrayLike,
    starts: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    algo: str | None = None,
) -> None:
    """Write new keys and values into the pages that `paged_attention` reads, in place.

    Parameters
    ----------
    k_pages, v_pages : ndarray
        (P, Hkv, page_size, D) and (P, Hkv, page_size, Dv), of any float types.
    page_table : array_like
        (B, n) integers, as for `paged_attention`. Only the new tokens' entries are read.
    starts : array_like
        (B,) integers: the position of each sequence's first new token.
    k, v : array_like
        (B, Hkv, L, D) and (B, Hkv, L, Dv). They are rounded to the pages' types. If two sequences
        name the same slot of a page, the later one's token stays.
    algo : str, optional
        One of `algorithms(paged_append)`.

    Raises
    ------
    IndexError
        If an entry that is needed is negative, or `P` or more. Nothing is written then.
    ValueError
        If a start is negative, or the new tokens pass the table's end. Nor is anything then.

    Examples
    --------
    >>> k_pages, v_pages = np.zeros((2, 2, 1, 2, 1))
    >>> new = np.array([7.0, 8.0]).reshape(1, 1, 2, 1)
    >>> ck.paged_append(k_pages, v_pages, [[1, 0]], [1], new, -new)
    >>> k_pages.ravel()
    array([8., 0., 0., 7.])
    """
    op = "paged_append"
    keys, values = as_target(k_pages, op, "k_pages"), as_target(v_pages, op, "v_pages")
    k, keys = _ready(as_array(k, op), keys, values)
    v, values = _ready(as_array(v, op), values, keys)
    given = k_pages, v_pages, page_table, starts, k, v
    APPEND.run((keys, values, page_table, starts, k, v), (), None, algo, given)


def _analyse_mla(*arguments: Any) -> Mla:
    op, (q, q_rope, cache, k_rope, w_uk, w_uv, out, *options) = "mla_attention", arguments
    given = {
        "q": (q, "B H Lq D"),
        "q_rope": (q_rope, "B H Lq R"),
        "latent": (cache, "B Lk C"),
        "k_rope": (k_rope, "B Lk R"),
        "w_uk": (w_uk, "H D C"),
        "w_uv": (w_uv, "H Dv C"),
    }
    dtype = common_float(op, **{name: x for name, (x, _) in given.items()})
    n = _match_axes(op, **given)
    _pin(n["H"], n["D"], n["R"], n["C"], n["Dv"])
    capacity = bucket(n["Lk"])
    scoring = _within(capacity, Scoring(*options))
    if scoring.scale is None:
        scoring = scoring._replace(scale=max(n["D"] + n["R"], 1) ** -0.5)
    result = result_for(op, (*q.shape[:-1], n["Dv"]), dtype, out)
    shared, k_rotary = (argument(i, arguments[i]).permuted(0, None, 1, 2) for i in (2, 3))
    arrays = argument(0, q), shared, shared, argument(6, result)
    core = Attention((), scoring, n["Lk"], capacity, *arrays, None, argument(1, q_rope), k_rotary)
    nbytes = sum(x.nbytes for x, _ in given.values()) + core.out.nbytes
    return Mla((result,), core, argument(4, w_uk), argument(5, w_uv), nbytes)


MLA = GrowingFamily(
    "mla_attention",
    _analyse_mla,
    Algorithm("latent", latent),
    Algorithm("expanded", expanded, reproducible=False),
    Algorithm("scalar", partial(latent, attend=scalar), reproducible=False, reference=True),
    NAIVE_MLA,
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
    scoring = checked_scoring("mla_attention", causal, scale, None, None)
    inputs = q, q_rope, latent, k_rope, w_uk, w_uv
    return MLA.run(inputs, scoring, out, algo, (*inputs, causal, scale))
