"""`einsum`, `tensordot`, `dot` and `vecdot`: each labels its axes, and they share the rest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cpukernels.dispatch.algorithm import Algorithm, Run, numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers, hand_over
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.signature import Request
from cpukernels.ops.contract.plan import Contraction, contract, find_path, tensor
from cpukernels.ops.contract.subscripts import Labels, from_sublists, parse, search_of
from cpukernels.ops.matmul.complexes import PARTS
from cpukernels.ops.matmul.symmetric import SMALLEST, start_together
from cpukernels.ops.move.steps import composed, placed
from cpukernels.runtime.arrays import Array, element_of, result_for
from cpukernels.runtime.dtypes import common_dtype, optional_dtype
from cpukernels.runtime.options import checked_axis, whole_number

_MOST_OPERANDS = 63


def _result_dtype(op: str, arrays: Sequence[Array], asked: Any, casting: Any) -> np.dtype[Any]:
    for x in arrays:
        if x.dtype.kind not in "fcO" and not element_of(x.dtype):
            raise TypeError(f"{op}: an operand has dtype {x.dtype}, expected numbers")
        if asked is not None and not np.can_cast(x.dtype, asked, casting):
            raise TypeError(f"{op}: cannot cast an operand of {x.dtype} to dtype={asked}")
    if asked is not None:
        return asked.newbyteorder("=")
    if all(element_of(x.dtype) for x in arrays):
        return common_dtype(op, **{str(i): x for i, x in enumerate(arrays)})
    return np.result_type(*(x.dtype for x in arrays))


def _is_exotic(dtypes: list[np.dtype[Any]], result: np.dtype[Any]) -> bool:
    if not all(element_of(x) or x.name in PARTS for x in (*dtypes, result)):
        return True
    if result.kind != "c":  # nor does a kernel round an operand to 16 bits
        return any(x.itemsize > result.itemsize == 2 for x in dtypes if x.kind == "f")
    return all(x.kind != "c" for x in dtypes) or (len(dtypes) == 1 and dtypes[0] != result)


def _contraction(
    op: str,
    arrays: Sequence[Array],
    out: Array | None,
    labels: tuple[Sequence[Labels], Labels],
    dtype: np.dtype[Any],
    fallback: Callable[..., Any],
    together: bool = False,
    search: Any = "greedy",
) -> Contraction:
    (inputs, output), extents = labels, dict[Any, int]()
    for each, x in zip(inputs, arrays, strict=True):
        own: dict[Any, int] = {}
        for label, n in zip(each, x.shape, strict=True):
            known = extents.get(label, 1)
            if own.setdefault(label, n) != n or (n != 1 and known not in (1, n)):
                shapes = " and ".join(str(x.shape) for x in arrays)
                raise ValueError(
                    f"{op}: in the shapes {shapes}, an axis of {n} meets one of {known}"
                )
            extents[label] = known if n == 1 else n
    if len(output) > 64:
        raise ValueError(f"{op}: the result would have {len(output)} axes, expected at most 64")
    result = result_for(op, tuple(extents[label] for label in output), dtype, out)
    operands = tuple(tensor(inputs[i], placed(i, x)) for i, x in enumerate(arrays))
    target = tensor(output, placed(len(arrays), result))
    path = find_path(operands, target, search) if type(search) is str else search
    exotic = _is_exotic([x.dtype for x in arrays], dtype)
    return Contraction((result,), operands, target, extents, path, together, exotic, fallback)


def _analyse_einsum(*arguments: Any) -> Contraction:
    *arrays, out, subscripts, asked, search, together = arguments
    labels = parse(subscripts, tuple(x.ndim for x in arrays))
    dtype = _result_dtype("einsum", arrays, asked, "safe")
    fallback = partial(np.einsum, subscripts, dtype=dtype, optimize=len(arrays) > 2)
    return _contraction("einsum", arrays, out, labels, dtype, fallback, together, search)


def _analyse_tensordot(
    op: str, a: Array, b: Array, out: Any, axes: Any, together: bool
) -> Contraction:
    if axes is None:  # as `dot` chooses them
        axes = ((-1,), (-min(b.ndim, 2),)) if a.ndim and b.ndim else ((), ())
    elif type(axes) is int:
        if axes > min(a.ndim, b.ndim):
            raise ValueError(f"{op}: axes is {axes}, but a has shape {a.shape} and b {b.shape}")
        axes = range(-axes, 0), range(axes)
    of_a, of_b = ([checked_axis(op, i, x.ndim) for i in axes[j]] for j, x in enumerate((a, b)))
    if len({len(of_a), len(of_b), len(set(of_a)), len(set(of_b))}) > 1:
        raise ValueError(f"{op}: axes is {axes}, expected as many for a as for b, each once")
    if [a.shape[i] for i in of_a] != [b.shape[i] for i in of_b]:
        raise ValueError(f"{op}: a {a.shape} and b {b.shape} differ along axes {of_a} and {of_b}")
    first = tuple(range(a.ndim))
    second = tuple(of_a[of_b.index(i)] if i in of_b else a.ndim + i for i in range(b.ndim))
    labels = (first, second), tuple(i for i in first + second if i not in of_a)
    dtype, fallback = (
        _result_dtype(op, (a, b), None, None),
        partial(np.tensordot, axes=(of_a, of_b)),
    )
    return _contraction(op, (a, b), out, labels, dtype, fallback, together)


def _analyse_vecdot(a: Array, b: Array, out: Any, axis: int, asked: Any) -> Contraction:
    places = [checked_axis("vecdot", axis, x.ndim) for x in (a, b)]
    if a.shape[axis] != b.shape[axis]:
        raise ValueError(f"vecdot: x1 {a.shape} and x2 {b.shape} differ along axis {axis}")
    inputs = [
        (*range(1 - x.ndim, 1 - x.ndim + i), "k", *range(1 - x.ndim + i, 0))
        for x, i in zip((a, b), places, strict=True)
    ]
    labels = inputs, tuple(range(1 - max(a.ndim, b.ndim), 0))
    dtype = _result_dtype("vecdot", (a, b), asked, "same_kind")
    fallback = partial(np.vecdot, axis=axis, dtype=type(dtype))
    p = _contraction("vecdot", (a, b), out, labels, dtype, fallback)
    return p._replace(exotic=p.exotic or a.dtype.kind == "c")  # which is conjugated


def _numpy(p: Contraction) -> Run:
    def run(*arrays: Array) -> None:
        arrays[-1][()] = p.fallback(*arrays[:-1])

    return run


_TABLE = (
    Algorithm("strided", composed(partial(contract, False))),
    Algorithm("merged", composed(partial(contract, True))),
    numpy_fallback(_numpy),
)
EINSUM = Family("einsum", _analyse_einsum, *_TABLE, any_strides=True)
TENSORDOT = Family("tensordot", partial(_analyse_tensordot, "tensordot"), *_TABLE, any_strides=True)
DOT = Family("dot", partial(_analyse_tensordot, "dot"), *_TABLE, any_strides=True)
VECDOT = Family("vecdot", _analyse_vecdot, *_TABLE, any_strides=True)


def _together(a: Any, b: Any) -> bool:
    return type(a) is np.ndarray and a.size >= SMALLEST and a.ndim > 1 and start_together(a, b)


@EINSUM.operator
def einsum(
    subscripts: Any,
    /,
    *operands: ArrayLike,
    out: Array | None = None,
    dtype: DTypeLike | None = None,
    optimize: Any = False,
    algo: str | None = None,
) -> Any:
    """Multiply and sum along labelled axes, as `numpy.einsum`.

    Parameters
    ----------
    subscripts : str
        A letter for each axis, such as "ij,jk->ik". "..." stands for axes that broadcast. NumPy's
        other form, with a list of numbers after each operand, is taken too.
    *operands : array_like
        With any strides.
    out : ndarray, optional
        Where to put the result. It may be strided, and may overlap an operand.
    dtype : dtype, optional
        The type to multiply in, to which each operand must cast safely.
    optimize : bool, {"greedy", "optimal"} or a path of `numpy.einsum_path`
        The order of the products. Operands are always multiplied two at a time, so a bool of
        either value means "greedy".
    algo : str, optional
        One of `algorithms(einsum)`, in place of the cheapest.

    Returns
    -------
    ndarray
        C-contiguous and never a view; a NumPy scalar if it has no axes.

    Notes
    -----
    Each product has the numerics of `matmul`.

    Examples
    --------
    >>> ck.einsum("ij,ij->i", [[1.0, 2.0], [3.0, 4.0]], [[1.0, 1.0], [2.0, 0.0]])
    array([3., 6.])
    """
    given = subscripts, [*operands], dtype, optimize
    if type(subscripts) is not str:
        subscripts, operands = from_sublists((subscripts, *operands))
    if not 0 < len(operands) <= _MOST_OPERANDS:
        raise ValueError(f"einsum: got {len(operands)} operands, expected 1 to {_MOST_OPERANDS}")
    if defers("einsum", operands):
        keywords = {"out": out, "dtype": dtype, "optimize": optimize or None}
        keywords = {name: x for name, x in keywords.items() if x is not None}
        request = Request("einsum", given, out, algo)
        return hand_over(request, np.einsum, (subscripts, *operands), keywords)
    search, together = (
        search_of(optimize, len(operands)),
        len(operands) == 2 and _together(*operands),
    )
    options = subscripts, optional_dtype("einsum", dtype), search, together
    return EINSUM.run(operands, options, out, algo, given)


def _axes(axes: Any) -> Any:
    """A count, or a tuple of axes for each operand."""
    number = partial(whole_number, "tensordot", "axes", expected="a count or two lists of axes")
    if not np.iterable(axes):
        if (count := number(axes)) < 0:
            raise ValueError(f"tensordot: axes must not be a negative count, got {count}")
        return count
    pair = tuple(tuple(map(number, each if np.iterable(each) else [each])) for each in axes)
    if len(pair) != 2:
        raise ValueError(f"tensordot: axes has {len(pair)} entries, expected one for a and for b")
    return pair


@TENSORDOT.operator
def tensordot(
    a: ArrayLike, b: ArrayLike, axes: Any = 2, *, out: Array | None = None, algo: str | None = None
) -> Any:
    """Multiply two arrays and sum along pairs of their axes, as `numpy.tensordot`.

    Parameters
    ----------
    a, b : array_like
        With any strides.
    axes : int or (sequence of int, sequence of int)
        The axes of `a` and those of `b`. A count means the last of `a` and the first of `b`.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(tensordot)`, in place of the cheapest.

    Returns
    -------
    ndarray
        With the other axes of `a`, and then those of `b`. The numerics are those of `matmul`.

    Examples
    --------
    >>> ck.tensordot(np.ones((2, 3, 4)), np.ones((4, 3)), axes=([1, 2], [1, 0]))
    array([12., 12.])
    """
    result = TENSORDOT.run((a, b), (_axes(axes), _together(a, b)), out, algo, (a, b, axes))
    return np.asarray(result) if isinstance(result, np.generic) else result  # as in NumPy


@DOT.operator
def dot(a: ArrayLike, b: ArrayLike, out: Array | None = None, *, algo: str | None = None) -> Any:
    """Sum products along the last axis of `a` and the last but one of `b`, as `numpy.dot`.

    Parameters
    ----------
    a, b : array_like
        With any strides. A vector `b` gives its only axis, and a scalar is only multiplied.
    out : ndarray, optional
        Where to put the result. It may be strided, and may overlap an operand.
    algo : str, optional
        One of `algorithms(dot)`, in place of the cheapest.

    Returns
    -------
    ndarray
        With the other axes of `a`, and then those of `b`. The numerics are those of `matmul`.

    Examples
    --------
    >>> ck.dot([1.0, 2.0], [3.0, 4.0])
    np.float64(11.0)
    """
    return DOT.run((a, b), (None, _together(a, b)), out, algo, (a, b))


@VECDOT.operator
def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    out: Array | None = None,
    *,
    axis: int = -1,
    dtype: DTypeLike | None = None,
    algo: str | None = None,
) -> Any:
    """The dot products of the vectors along an axis, as `numpy.vecdot`.

    Parameters
    ----------
    x1, x2 : array_like
        As long along `axis`. The other axes broadcast. A complex `x1` is conjugated, by NumPy.
    out : ndarray, optional
        Where to put the result.
    axis : int
    dtype : dtype, optional
        The type to multiply in, and of the result.
    algo : str, optional
        One of `algorithms(vecdot)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Without `axis`. The numerics are those of `matmul`.

    Examples
    --------
    >>> ck.vecdot([[3.0, 4.0], [1.0, 0.0]], [3.0, 4.0])
    array([25.,  3.])
    """
    if not type(x1) is type(x2) is np.ndarray and defers("vecdot", (x1, x2)):
        return call_numpy("vecdot", out, algo, (x1, x2, axis, dtype))
    options = whole_number("vecdot", "axis", axis), optional_dtype("vecdot", dtype)
    return VECDOT.run((x1, x2), options, out, algo, (x1, x2, axis, dtype))
