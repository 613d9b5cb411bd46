"""Taking arrays in, and deciding where a result goes."""

import functools
import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpukernels.simd import ELEMENTS

Array = NDArray[Any]


class _Absent:
    def __repr__(self) -> str:
        return "<required>"


ABSENT: Any = _Absent()  # the default of an argument that is required, but has two names


@functools.lru_cache(maxsize=256)
def element_of(dtype: np.dtype[Any]) -> str | None:
    """The kernels' name for a dtype, or None for an exotic one.

    It goes by the name, since importing `ml_dtypes` can take over a second. Dtypes that compare
    equal share a name, as caches need: where `long double` is `double`, it is float64.
    """
    return dtype.name if dtype.name in ELEMENTS else None


def is_tensor(x: Any) -> bool:
    """Whether it is PyTorch's, which it cannot be unless that has been imported."""
    return issubclass(type(x), getattr(sys.modules.get("torch"), "Tensor", ()))


def is_sparse(x: Any) -> bool:
    """Whether it is a sparse array or matrix of SciPy's. SciPy is never imported for this."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(x)


def overrides(x: Any, *methods: str) -> bool:
    """Whether its class has one of these methods, other than that of `ndarray`."""
    for name in methods:
        usual = getattr(np.ndarray, name, ABSENT)
        if getattr(type(x), name, usual) is not usual:
            return True
    return False


def either(op: str, name: str, value: Any, x: Any) -> Any:
    """The argument that NumPy calls `name`, given as `x`."""
    if value is not ABSENT:
        raise TypeError(f"{op}: got both {name} and x, which are two names for one argument")
    return x


def as_array(x: Any, op: str) -> Array:
    """`np.asarray`, for any tensor too. It refuses what that would unmask, or take for a scalar."""
    if type(x) is np.ndarray:
        return x
    if is_tensor(x):
        return _view_of_tensor(x, op)
    if issubclass(type(x), np.ndarray) and isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{op}: masked arrays are not supported; pass x.filled(value)")
    if is_sparse(x):
        raise TypeError(f"{op}: got a sparse {type(x).__name__}, expected dense; pass x.toarray()")
    if x is ABSENT:
        raise TypeError(f"{op}: a required argument is missing")
    return np.asarray(x)


def _view_of_tensor(x: Any, op: str) -> Array:
    """`Tensor.numpy` lacks the floats of `ml_dtypes`, so those cross as integers."""
    torch, name = sys.modules["torch"], str(x.dtype).removeprefix("torch.")
    if x.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{op}: got a Tensor that requires grad, which is lost; pass x.detach()")
    try:
        if not name.startswith(("bfloat", "float8")):
            return x.numpy()
        import ml_dtypes

        bits = x.view(torch.int16 if name == "bfloat16" else torch.int8)
        return bits.numpy().view(getattr(ml_dtypes, name))
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{op}: got a Tensor that is no plain array in memory: {error}") from None


def as_out(out: Any, op: str) -> Array:
    """A plain array on the memory of `out`."""
    if not (isinstance(out, np.ndarray) or is_tensor(out)):
        raise TypeError(f"{op}: out must be an ndarray or a tensor, got {type(out).__name__}")
    return as_array(out, op)


def as_target(x: Any, op: str, name: str) -> Array:
    """A writeable array on the memory of an argument that is updated in place."""
    array = as_array(x, op)
    if not (array is x or isinstance(x, np.ndarray) or is_tensor(x) or _is_view_of(array, x)):
        kind = type(x).__name__
        reason = f"since {name} is a {kind}, NumPy has to copy it"
        raise TypeError(f"{op}: {name} must be an array to update, got {kind}: {reason}")
    if not array.flags.writeable:
        raise ValueError(f"{op}: {name} is read-only")
    return array


def _is_view_of(array: Array, x: Any) -> bool:
    """Whether `array` is on the memory of `x`.

    An object may ignore `copy=False`, but then gives other memory the second time.
    """
    try:
        return same_view(array, np.asarray(x, copy=False))
    except ValueError:
        return False


def has_whole_strides(x: Array) -> bool:
    """Whether each stride is a multiple of the item size. A packed record's field may not be."""
    size = x.itemsize or 1
    return all(stride % size == 0 for stride in x.strides)


def intake(x: Any, op: str, *, any_strides: bool = False) -> Array:
    """A plain array that kernels can read. Only the other byte order or odd strides cost a copy."""
    array = as_array(x, op)
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array if any_strides or has_whole_strides(array) else array.copy()


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """The strides of a C-contiguous array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def overlaps_itself(x: Array) -> bool:
    """Whether two indices may name the same bytes, as after `as_strided`."""
    reach = x.itemsize
    for stride, extent in sorted(zip(map(abs, x.strides), x.shape, strict=True)):
        if extent > 1 and stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


def same_view(x: Array, y: Array) -> bool:
    """Whether both name the same bytes by the same indices."""
    return x is y or x.__array_interface__ == y.__array_interface__


class Result(NamedTuple):
    """An array that a kernel will write: the caller's `out` if `in_out`, and else a new one."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    in_out: bool = False


def result_for(
    op: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    out: Array | None = None,
    *,
    contiguous: bool = False,
) -> Result:
    """Check `out`, and write straight into it if possible.

    A kernel that can only write a C-contiguous result says so with `contiguous`.
    """
    if out is not None:
        if out.shape != shape:
            raise ValueError(f"{op}: out has shape {out.shape}, expected {shape}")
        if not np.can_cast(dtype, out.dtype, "same_kind"):
            raise TypeError(f"{op}: out has dtype {out.dtype}, which cannot hold a {dtype} result")
        usable = has_whole_strides(out) and not overlaps_itself(out)
        if out.dtype == dtype and (out.flags.c_contiguous if contiguous else usable):
            return Result(shape, dtype, out.strides, in_out=True)
    return Result(shape, dtype, c_strides(shape, dtype.itemsize))


def result_like(
    shape: tuple[int, ...], dtype: np.dtype[Any], inputs: Iterable[tuple[int, ...]]
) -> Result:
    """A new result that, as in NumPy, has the order in memory that the inputs' strides agree on."""
    long = [axis for axis, extent in enumerate(shape) if extent > 1]
    orders = {by_stride(long, x) for x in inputs if all(x[axis] for axis in long)}
    strides = list(c_strides(shape, dtype.itemsize))
    if len(orders) == 1 and 0 not in shape:
        (order,) = orders
        dense = c_strides(tuple(shape[axis] for axis in order), dtype.itemsize)
        for axis, stride in zip(order, dense, strict=True):
            strides[axis] = stride
    return Result(shape, dtype, tuple(strides))


def by_stride(axes: Iterable[int], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The axes from the outermost in memory to the innermost."""
    return tuple(sorted(axes, key=lambda axis: -abs(strides[axis])))


def broadcast_strides(
    shape: tuple[int, ...], strides: tuple[int, ...], rank: int
) -> tuple[int, ...]:
    """The strides with which an array reads as one of a higher rank that it broadcasts to."""
    own = (0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True))
    return (0,) * (rank - len(shape)) + tuple(own)


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `numpy.broadcast_to` would allow it."""
    tails = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(own in (1, wanted) for own, wanted in tails)


def stretched(name: str, x: Array, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of the argument `x` when it is broadcast to `shape`."""
    if not broadcasts_to(x.shape, shape):
        raise ValueError(f"{name} has shape {x.shape}, which does not broadcast to {shape}")
    return broadcast_strides(x.shape, x.strides, len(shape))
