"""`attention`, and the checks of its arguments."""

from typing import Any

from numpy.typing import ArrayLike

from cpukernels.ops.attention.growing import GrowingFamily
from cpukernels.ops.attention.problem import (
    USUAL_SCORING,
    Attention,
    Scoring,
    check_groups,
    dense_problem,
    operand,
    scoring_of,
)
from cpukernels.ops.attention.table import ALGORITHMS
from cpukernels.runtime.arrays import Array, broadcasts_to, element_of, result_for
from cpukernels.runtime.dtypes import common_float


def _check_mask(mask: Array, scores: tuple[int, ...]) -> None:
    if element_of(mask.dtype) not in ("bool", "float16", "bfloat16", "float32", "float64"):
        expected = "expected bool (True attends) or a float that is added to the scores"
        raise TypeError(f"attention: mask has dtype {mask.dtype}, {expected}")
    if not broadcasts_to(mask.shape, scores):
        raise ValueError(
            f"attention: mask has shape {mask.shape}, expected to broadcast to {scores}"
        )


def _analyse(q: Array, k: Array, v: Array, mask: Any, out: Any, *scoring: Any) -> Attention:
    dtype = common_float("attention", q=q, k=k, v=v)
    mismatch = ValueError(
        f"attention: q, k and v have shapes {q.shape}, {k.shape} and {v.shape}, expected "
        "(..., Hq, Lq, D), (..., Hkv, Lk, D) and (..., Hkv, Lk, Dv)"
    )
    rank = max(q.ndim, k.ndim, v.ndim)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1]:
        raise mismatch
    shapes = [(1,) * (max(rank, 3) - x.ndim) + x.shape for x in (q, k, v)]
    extents = [set(axis) - {1} or {1} for axis in zip(*(x[:-3] for x in shapes), strict=True)]
    if shapes[1][-3:-1] != shapes[2][-3:-1] or any(len(each) > 1 for each in extents):
        raise mismatch
    check_groups("attention", shapes[0][-3], shapes[1][-3])
    rows = (*(each.pop() for each in extents), *shapes[0][-3:-1])[1 - rank :]
    if mask is not None:
        _check_mask(mask, (*rows, k.shape[-2]))
    result = result_for("attention", (*rows, v.shape[-1]), dtype, out)
    entries = None if mask is None else operand(mask)
    return dense_problem(result, Scoring(*scoring), *map(operand, (q, k, v)), mask=entries)


ATTENTION = GrowingFamily(
    "attention",
    _analyse,
    *ALGORITHMS,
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
        scoring = USUAL_SCORING[causal]
    else:
        scoring = scoring_of("attention", causal, scale, window, softcap)
    return ATTENTION.run(
        (q, k, v, mask), scoring, out, algo, (q, k, v, mask, causal, scale, window, softcap)
    )
