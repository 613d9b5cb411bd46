"""`paged_attention`: the algorithms of `attention`, on keys that a page table locates."""

from typing import Any

from numpy.typing import ArrayLike

from cpukernels.ops.attention.growing import GrowingFamily, bucket
from cpukernels.ops.attention.pages import check_paging
from cpukernels.ops.attention.problem import (
    USUAL_SCORING,
    Attention,
    Scoring,
    check_groups,
    dense_problem,
    match_axes,
    operand,
    scoring_of,
)
from cpukernels.ops.attention.table import ALGORITHMS
from cpukernels.runtime.arrays import Array, result_for
from cpukernels.runtime.dtypes import common_float

_OP = "paged_attention"


def _analyse(
    q: Array, k: Array, v: Array, page_table: Array, lengths: Array, out: Any, *scoring: Any
) -> Attention:
    dtype = common_float(_OP, q=q, k_pages=k, v_pages=v)
    n = match_axes(
        _OP,
        q=(q, "B Hq Lq D"),
        k_pages=(k, "P Hkv page_size D"),
        v_pages=(v, "P Hkv page_size Dv"),
        page_table=(page_table, "B n"),
        lengths=(lengths, "B"),
    )
    check_groups(_OP, n["Hq"], n["Hkv"])
    check_paging(_OP, size := n["page_size"], page_table=page_table, lengths=lengths)
    result = result_for(_OP, (*q.shape[:-1], n["Dv"]), dtype, out)
    problem = dense_problem(result, Scoring(*scoring), *map(operand, (q, k, v)), page_size=size)
    return problem._replace(keys=n["n"] * size, capacity=bucket(n["n"]) * size)


PAGED = GrowingFamily(
    _OP,
    _analyse,
    *ALGORITHMS,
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
    usual = scale is None and window is None and softcap is None
    scoring = USUAL_SCORING[True] if usual else scoring_of(_OP, True, scale, window, softcap)
    return PAGED.run(
        (q, k_pages, v_pages, page_table, lengths),
        scoring,
        out,
        algo,
        (q, k_pages, v_pages, page_table, lengths, scale, window, softcap),
    )
