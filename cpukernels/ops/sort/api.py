"""The sorts, `partition`, `topk` and `sample`: their checks, and their tables of algorithms."""

import numbers
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Run, numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import current_settings
from cpukernels.ops.move.steps import Placed, Steps, composed, placed, repeated
from cpukernels.ops.reduce.problem import reduction
from cpukernels.ops.reduce.reducers import BY_NAME
from cpukernels.ops.sort.bisection import LANES, bisection
from cpukernels.ops.sort.bitonic import bitonic, fits_the_registers
from cpukernels.ops.sort.driver import by_batches
from cpukernels.ops.sort.naive import NAIVE, NAIVE_SAMPLE
from cpukernels.ops.sort.plan import Filters, Rows, Sampling
from cpukernels.ops.sort.quicksort import quicksort
from cpukernels.ops.sort.radix import radix
from cpukernels.ops.sort.ranks import Ranked, select_ranks
from cpukernels.ops.sort.samplesort import is_long, samplesort
from cpukernels.ops.sort.threshold import select, threshold, with_values
from cpukernels.runtime.arrays import ABSENT, Array, as_array, either, element_of, result_for
from cpukernels.runtime.launch import Slot
from cpukernels.runtime.options import checked_axis, flag, whole_number

_KINDS = ("quicksort", "mergesort", "heapsort", "stable")
_INDEX = np.dtype(np.int64)
_LEAST_SCALE = 2.0**-126  # were it rounded to 0, -inf times it would be NaN


def _analyse_sort(op: str, x: Array, out: Array | None, axis: int, descending: bool) -> Rows:
    tagged = op == "argsort"
    if tagged and not x.ndim:  # as NumPy, whose `sort` refuses the same
        x = x[None]
    axis = checked_axis(op, axis, x.ndim)
    if tagged:
        _check_positions(op, x, axis)
    result = result_for(op, x.shape, np.dtype(np.intp) if tagged else x.dtype, out)
    described = x.shape, x.dtype, x.strides, axis, x.shape[axis]
    return Rows((result,), *described, descending, tagged=tagged)


def _analyse_partition(x: Array, out: Array | None, kth: tuple[int, ...], axis: int) -> Rows:
    axis = checked_axis("partition", axis, x.ndim)
    n, result = x.shape[axis], result_for("partition", x.shape, x.dtype, out)
    if x.size and (outside := [k for k in kth if not -n <= k < n]):
        raise ValueError(f"partition: kth is {outside[0]}, expected {-n} to {n - 1}")
    ranks = tuple(sorted(k + n if k < 0 else k for k in kth))
    return Ranked((result,), x.shape, x.dtype, x.strides, axis, n, ranks=ranks)


def _analyse_topk(op: str, x: Array, _out: None, k: int, axis: int, largest: bool) -> Rows:
    if not element_of(x.dtype):
        raise TypeError(f"{op}: x has dtype {x.dtype}, expected a real float, integer or bool")
    axis = checked_axis(op, axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"{op}: k is {k}, expected 0 to the axis's length of {x.shape[axis]}")
    _check_positions(op, x, axis)
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    results = result_for(op, shape, x.dtype), result_for(op, shape, _INDEX)
    described = x.shape, x.dtype, x.strides, axis, k
    return Rows(results, *described, descending=largest, nan_first=largest, tagged=True)


def _analyse_sample(
    logits: Array, _: Array, out: Any, temperature: float, top_k: int, top_p: float, min_p: float
) -> Sampling:
    if not element_of(logits.dtype):
        raise TypeError(f"sample: logits has dtype {logits.dtype}, expected a real type")
    if not logits.ndim or not logits.shape[-1]:
        raise ValueError(f"sample: logits has shape {logits.shape}, expected (..., tokens >= 1)")
    result = result_for("sample", logits.shape[:-1], _INDEX, out, contiguous=True)
    shape, strides, best, greedy = logits.shape, logits.strides, None, None
    if temperature == 0:
        target, how = out if result.in_out else None, BY_NAME["argmax"]
        greedy = reduction("sample", logits, target, -1, False, _INDEX, *how, ordered=True)
    elif 0 < top_k < shape[-1]:
        best = _analyse_topk("sample", logits, None, top_k, -1, largest=True)
        shape, strides = best.results[0].shape, best.results[0].strides
    filters = Filters(max(1 / (temperature or 1), _LEAST_SCALE), top_p, min_p)
    cells = result_for("sample", (*shape[:-1], 1), _INDEX)
    drawn = Rows((cells,), shape, logits.dtype, strides, len(shape) - 1, 1)
    nbytes = logits.nbytes + 8 * drawn.count
    return Sampling((result,), best, drawn, filters, greedy, 4 * logits.size, nbytes)


def _check_positions(op: str, x: Array, axis: int) -> None:
    """Refuse an axis that is too long for tags."""
    if x.shape[axis] > 1 << 32 and x.size:
        raise ValueError(f"{op}: the axis has {x.shape[axis]:,} elements, expected at most 2**32")


def _numpy_order(x: Array, axis: int, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, axis, stable=True)
    backwards = np.argsort(np.flip(x, axis), axis, stable=True)
    order = x.shape[axis] - 1 - np.flip(backwards, axis)
    nan = np.take_along_axis(x != x, order, axis)
    return np.take_along_axis(order, np.argsort(nan, axis, stable=True), axis)


def _numpy(p: Rows) -> Run:
    def run(x: Array, out: Array) -> None:
        order = _numpy_order(x.reshape(p.shape), p.axis, p.descending)
        out[...] = order if p.tagged else np.take_along_axis(x, order, p.axis)

    return run


def _giving_values(finding: Algorithm[Rows]) -> Algorithm[Rows]:
    """Make an algorithm of `topk` from one that finds the positions."""
    return replace(finding, schedule=lambda p, given: with_values(p, finding.schedule(p, given)))


def _copy(p: Rows, steps: Steps) -> None:
    """A row of one element is sorted already."""
    x = Placed(Slot(0), zip(p.shape, p.strides, strict=True), p.dtype)
    steps.copy(repeated(0, p.shape, _INDEX) if p.tagged else x, placed(1, p.results[-1]))


_COPY = Algorithm(
    "copy", composed(_copy), lambda p: None if p.n == p.kept == 1 else "a row is not one element"
)
_BITONIC = Algorithm("bitonic", by_batches(bitonic), fits_the_registers)
_QUICKSORT = Algorithm("quicksort", by_batches(quicksort))
_SAMPLESORT = Algorithm("samplesort", samplesort, is_long)
_RADIX = Algorithm("radix", by_batches(radix))
_SELECT, _THRESHOLD = Algorithm("select", select), Algorithm("threshold", threshold)

_SORTS = _COPY, _BITONIC, _QUICKSORT, _SAMPLESORT, _RADIX, NAIVE, numpy_fallback(_numpy)
SORT = Family("sort", partial(_analyse_sort, "sort"), *_SORTS, any_strides=True)
ARGSORT = Family("argsort", partial(_analyse_sort, "argsort"), *_SORTS, any_strides=True)
_PARTITIONS: Any = Algorithm("select", select_ranks), *_SORTS  # a sorted row is partitioned
PARTITION = Family("partition", _analyse_partition, *_PARTITIONS, any_strides=True)
TOPK = Family(
    "topk",
    partial(_analyse_topk, "topk"),
    *map(_giving_values, (_COPY, _SELECT, _BITONIC, _QUICKSORT, _SAMPLESORT, _THRESHOLD)),
    NAIVE,
    any_strides=True,
)
SAMPLE = Family(
    "sample",
    _analyse_sample,
    Algorithm("bisection", partial(bisection, LANES)),
    Algorithm("scalar", partial(bisection, 1), reproducible=False, reference=True),
    NAIVE_SAMPLE,
    any_strides=True,
)


@SORT.operator
def sort(
    a: ArrayLike = ABSENT,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    x: ArrayLike = ABSENT,
    descending: bool = False,
    stable: bool | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """A sorted copy, as `numpy.sort` with `stable=True`.

    Parameters
    ----------
    a : array_like
        Of any shape and strides.
    axis : int or None
        The axis to sort along. None sorts the flattened array.
    descending : bool
        Whether the largest comes first. Ties keep their order, and NaN stays last.
    kind, stable : optional
        Accepted as in NumPy. The result is the stable one whatever they say.
    out : ndarray, optional
        Where to put the result. It may be strided, and may be `a`.
    x : array_like, optional
        Another name for `a`.
    algo : str, optional
        One of `algorithms(sort)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of the shape and dtype of `a`.

    Notes
    -----
    Every element keeps its bits. `-0.0` ties with `0.0`, and NaN of either sign comes last.

    Examples
    --------
    >>> ck.sort([2.0, np.nan, 0.0, -0.0, -1.0])
    array([-1.,  0., -0.,  2., nan])
    """
    return _run(SORT, a, x, (axis, kind, descending, stable), out, algo)


@ARGSORT.operator
def argsort(
    a: ArrayLike = ABSENT,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    x: ArrayLike = ABSENT,
    descending: bool = False,
    stable: bool | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """The indices that sort an array, as `numpy.argsort` with `stable=True`.

    Parameters
    ----------
    a : array_like
        Of any shape and strides, with at most 2**32 elements along `axis`.
    axis : int or None
        The axis to sort along. None sorts the flattened array.
    descending : bool
        Whether the largest comes first. Ties keep their order, and NaN stays last.
    kind, stable : optional
        Accepted as in NumPy. The result is the stable one whatever they say.
    out : ndarray, optional
        Where to put the result. It may be strided.
    x : array_like, optional
        Another name for `a`.
    algo : str, optional
        One of `algorithms(argsort)`, in place of the cheapest.

    Returns
    -------
    ndarray
        int64, of the shape of `a`.

    Notes
    -----
    Equal elements come in the order of their indices. `-0.0` ties with `0.0`, and all NaNs tie.

    Examples
    --------
    >>> ck.argsort([3, 1, 3, 2], descending=True)
    array([0, 2, 3, 1])
    """
    return _run(ARGSORT, a, x, (axis, kind, descending, stable), out, algo)


def _run(family: Family[Rows], a: Any, x: Any, options: Any, out: Any, algo: Any) -> Array:
    op, (axis, kind, descending, stable) = family.op, options
    if kind is not None or stable is not None:
        _check_kind(op, kind, stable)
    x = a if x is ABSENT else either(op, "a", a, x)
    arguments = x, axis, kind, descending, stable
    if axis is None:
        if defers(op, (x,)):
            return call_numpy(op, out, algo, arguments)
        x, axis = as_array(x, op).reshape(-1), 0
    if type(axis) is not int or type(descending) is not bool:
        descending = descending is not None and flag(op, "descending", descending)
        axis = whole_number(op, "axis", axis)
    return family.run((x,), (axis, descending), out, algo, arguments)


def _check_kind(op: str, kind: Any, stable: Any) -> None:
    """Check `stable`, or `kind` as NumPy does, by its first letter in either case."""
    if kind is None:
        flag(op, "stable", stable)
        return
    if stable is not None:
        raise ValueError(f"{op}: kind and stable cannot both be given")
    expected = f"{op}: kind must be one of {', '.join(map(repr, _KINDS))}, got {kind!r}"
    if not isinstance(kind, str):
        raise TypeError(expected)
    if kind[:1].lower() not in [each[0] for each in _KINDS]:
        raise ValueError(expected)


@PARTITION.operator
def partition(
    a: ArrayLike,
    kth: int | Sequence[int],
    axis: int | None = -1,
    kind: str = "introselect",
    *,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """A copy with some elements where a sort would put them, as `numpy.partition`.

    Parameters
    ----------
    a : array_like
        Of any shape and strides.
    kth : int or sequence of int
        The places. No greater element comes before one of them, and no lesser one after it.
    axis : int or None
        None takes the flattened array.
    kind : "introselect"
        Accepted as in NumPy.
    out : ndarray, optional
        Where to put the result. It may be strided, and may be `a`.
    algo : str, optional
        One of `algorithms(partition)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of the shape and dtype of `a`. The order between the places depends on the algorithm.

    Examples
    --------
    >>> ck.partition([7, 1, 9, 3, 5], 2)[2]
    np.int64(5)
    """
    given = a, kth, axis, kind
    if type(a) is not np.ndarray and defers("partition", (a,)):
        return call_numpy("partition", out, algo, given)
    if not isinstance(kind, str) or kind != "introselect":
        raise ValueError(f"partition: kind must be 'introselect', got {kind!r}")
    places: Any = (kth,)
    if type(kth) is not int:
        places = kth if isinstance(kth, list | tuple | range) or np.ndim(kth) == 1 else places
        places = tuple(whole_number("partition", "kth", k) for k in places)
    if axis is None:
        a, axis = as_array(a, "partition").reshape(-1), 0
    return PARTITION.run((a,), (places, whole_number("partition", "axis", axis)), out, algo, given)


@TOPK.operator
def topk(
    x: ArrayLike, k: int, axis: int = -1, *, largest: bool = True, algo: str | None = None
) -> tuple[Array, Array]:
    """The k largest or smallest elements along an axis and their indices, the best first.

    Parameters
    ----------
    x : array_like
        Floats, integers or bools of any strides, with at most 2**32 elements along `axis`.
    k : int
        From 0 to the length of the axis.
    axis : int
    largest : bool
        False gives the smallest.
    algo : str, optional
        One of `algorithms(topk)`, in place of the cheapest.

    Returns
    -------
    values, indices : ndarray
        Of the shape of `x` with `k` along `axis`; of the dtype of `x`, and int64.

    Notes
    -----
    NaN counts as the largest value, and `-0.0` ties with `0.0`. The lower index wins a tie.

    Examples
    --------
    >>> ck.topk([3.0, 9.0, 3.0, 1.0], 2)
    (array([9., 3.]), array([1, 0]))
    """
    k, axis = whole_number("topk", "k", k), whole_number("topk", "axis", axis)
    return TOPK.run(
        (x,), (k, axis, flag("topk", "largest", largest)), None, algo, (x, k, axis, largest)
    )


@SAMPLE.operator
def sample(
    logits: ArrayLike,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    rng: Any = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """Draw one index for each row from `softmax(logits / temperature)`, after some filters.

    Parameters
    ----------
    logits : array_like
        (..., tokens). A token at `-inf` is never drawn; those at `+inf` share all probability.
    temperature : float
        0 gives the argmax.
    top_k : int, optional
        Keep only so many of the best tokens.
    top_p : float, optional
        Of those, keep the fewest best whose share of the probability reaches `top_p`.
    min_p : float, optional
        Of those, keep the ones that are at least `min_p` times as probable as the best.
    rng : Generator, int or None
        Anything that `numpy.random.default_rng` takes. Each row uses one `rng.random()`.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(sample)`, in place of the cheapest.

    Returns
    -------
    ndarray
        int64, (...); a NumPy scalar for one row.

    Notes
    -----
    The best token is always kept, and the lower index wins a tie. Unless `temperature` is 0, a row
    with a NaN or with nothing but `-inf` raises `ValueError`. Weights are float32 (float64 for
    float64 and integer logits), and are summed in float64.

    Examples
    --------
    >>> ck.sample([[0.0, 9.0, 1.0], [5.0, -np.inf, 0.0]], top_p=0.9, rng=0)
    array([1, 0])
    """
    if top_k is not None and (top_k := whole_number("sample", "top_k", top_k)) < 1:
        raise ValueError(f"sample: top_k must be at least 1, or None, got {top_k}")
    options = (
        _number("temperature", temperature, 1e300, "a number from 0 to 1e300"),
        top_k or 0,
        1.0 if top_p is None else _number("top_p", top_p, 1, "a number from 0 to 1"),
        0.0 if min_p is None else _number("min_p", min_p, 1, "a number from 0 to 1"),
    )
    logits = as_array(logits, "sample")
    uniforms = np.zeros(logits.shape[:-1])
    if options[0] or rng is not None:  # seeding a generator takes longer than a greedy choice
        generator = _generator(rng)
        if not current_settings().explaining:
            generator.random(out=uniforms)
    return SAMPLE.run(
        (logits, uniforms), options, out, algo, (logits, temperature, top_k, top_p, min_p)
    )


def _number(name: str, value: Any, most: float, expected: str) -> float:
    message = "sample: {} must be {}, got {!r}"
    if type(value) is not float and (type(value) is bool or not isinstance(value, numbers.Real)):
        raise TypeError(message.format(name, expected, value))
    if not 0 <= (value if isinstance(value, int) else float(value)) <= most:
        raise ValueError(message.format(name, expected, value))
    return float(value)


def _generator(rng: Any) -> "np.random.Generator":
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"sample: rng must be a Generator or a seed, got {rng!r}") from error
