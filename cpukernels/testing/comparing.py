"""`reference` and `assert_close`."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.dispatch.signature import defaults_of
from cpukernels.runtime.arrays import ABSENT, Array
from cpukernels.testing.bounds import Expected
from cpukernels.testing.floats import dense, eps, finfo, finite, is_float, rounding_error
from cpukernels.testing.table import ROWS, operator_name


def expected_of(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Expected, ...]:
    """Each result of a call, with its whole bound: that includes the rounding to 16 bits."""
    name = operator_name(op)
    try:
        call = inspect.signature(op).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    call.apply_defaults()
    given, definition = call.arguments, ROWS[name].reference
    if "x" not in defaults_of(name) and (alias := given.pop("x", ABSENT)) is not ABSENT:
        given[next(key for key, value in given.items() if value is ABSENT)] = alias
    if "algo" not in inspect.signature(definition).parameters:
        given.pop("algo", None)
    out = given.pop("out", None)
    with (
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
    ):
        found = definition(*call.args, **call.kwargs)
        return tuple(_stored(x, out) for x in ((found,) if isinstance(found, Expected) else found))


def _stored(expected: Expected, out: Any) -> Expected:
    """Add the last rounding, to a 16-bit dtype or to that of a narrower `out`."""
    value, dtype, bound = expected
    if not is_float(dtype):
        return expected
    stages = [dtype] * (dtype.itemsize < 4)
    if out is not None and is_float(narrow := dense(out).dtype) and eps(narrow) > eps(dtype):
        stages.append(dtype := narrow)
    error = bound.error
    for stage in stages:
        error = np.where(error > 0, error + rounding_error(abs(finite(value)) + error, stage), 0)
    return Expected(np.asarray(value), dtype, bound._replace(error=error))


def _widened(x: Any) -> Array:
    x = np.asarray(x)
    return x.astype(np.float64) if is_float(x.dtype) and x.itemsize < 8 else x


@np.errstate(all="ignore")
def assert_within(
    result: Any, expected: Any, bound: Any = 0, label: str = "", excused: Any = False
) -> None:
    """NaN and infinity stand exactly where expected, and all else is within `bound` of it."""
    __tracebackhide__ = True
    result, expected = _widened(result), _widened(expected)
    if result.shape != expected.shape:
        raise AssertionError(f"{label}: the shape is {result.shape}, expected {expected.shape}")
    both_nan = (result != result) & (expected != expected)
    wrong = (result != expected) & ~both_nan & ~np.asarray(excused)
    if not wrong.any():
        return
    common = np.result_type(result, expected, np.float64)
    error = np.abs(result.astype(common, copy=False) - expected.astype(common, copy=False))
    wrong &= ~((error <= bound) & (np.asarray(bound) > 0) & np.isfinite(expected))
    if not wrong.any():
        return
    places, bounds = np.argwhere(wrong), np.broadcast_to(bound, wrong.shape)[wrong]
    ratios = error[wrong] / bounds
    worst = np.argmax(ratios if bounds.any() else error[wrong])  # NaN counts as the largest
    at = tuple(places[worst].tolist())
    text = f"got {result[at]}, expected {expected[at]}"
    if np.isfinite(error[at]):
        times = f"{ratios[worst]:.3g} times the bound of {bounds[worst]:.3g}"
        text += f": off by {error[at]:.3g}, {times if bounds[worst] else 'where it must be exact'}"
    if result.ndim:
        box = ", ".join(f"{a}:{b + 1}" for a, b in zip(places.min(0), places.max(0), strict=True))
        count = f"{len(places)} of {wrong.size} values are wrong, all within [{box}]"
        text = f"{count}.\nAt {list(at)}, {text}"
    raise AssertionError(f"{label}: {text}")


@np.errstate(all="ignore")
def assert_expected(result: Any, expected: tuple[Expected, ...], label: str) -> None:
    """Compare a call's result, or each of its results, with `expected_of` it."""
    __tracebackhide__ = True
    parts = result if len(expected) > 1 else (result,)
    if result is None or not isinstance(parts, tuple | list) or len(parts) != len(expected):
        wanted = f"{len(expected)} arrays" if len(expected) > 1 else "an array"
        raise AssertionError(f"{label}: the result is a {type(result).__name__}, expected {wanted}")
    for i, (part, (value, dtype, (error, in_range))) in enumerate(
        zip(parts, expected, strict=True)
    ):
        part, excused = dense(part), ~np.asarray(in_range)
        if is_float(dtype) and part.shape == value.shape:
            rounded, got = (_widened(x.astype(dtype)) for x in (value, part))
            largest = float(finfo(dtype).max)
            may_overflow = (error > 0) & (abs(finite(_widened(value))) + error >= largest)
            excused = excused | (got == rounded) | (np.isnan(got) & np.isnan(rounded))
            excused = excused | (may_overflow & ~np.isfinite(got))
        assert_within(part, value, error, label + f"[{i}]" * (len(parts) > 1), excused)


def reference(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `op(*args, **kwargs)` computes, by NumPy in float64 and with no kernel of ours.

    Parameters
    ----------
    op : an operator, such as `cpukernels.matmul`
    *args, **kwargs
        Its arguments, which must be valid. Nothing is written to them.

    Returns
    -------
    ndarray, or a tuple of them if the operator gives one
        Floats are float64, and integers keep their type. For an operator that works in place, this
        is what it would leave in its target.

    Examples
    --------
    >>> from cpukernels import testing
    >>> testing.reference(ck.sum, np.float32([[2**24, 1]]), axis=1)
    array([16777217.])
    """
    values = (each.value for each in expected_of(op, *args, **kwargs))
    with np.errstate(over="ignore"):
        parts = [np.array(x, np.float64 if is_float(x.dtype) else None)[()] for x in values]
    return tuple(parts) if len(parts) > 1 else parts[0]


def assert_close(result: Any, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Raise unless `result` is within the documented bound of `op(*args, **kwargs)`.

    NaN and infinity must stand where the reference has them. The bound is that for the dtype which
    the operator would give, whatever the dtype of `result`. Values whose inputs are outside the
    bound's range are not compared.

    Parameters
    ----------
    result : array_like, or a tuple of them if the operator gives one
    op : an operator, such as `cpukernels.matmul`
    *args, **kwargs
        Its arguments, as they were before the call.

    Raises
    ------
    AssertionError
        It says how many values are wrong and where, and by how much the worst is.

    Examples
    --------
    >>> from cpukernels import testing
    >>> a = np.ones((2, 3), np.float32)
    >>> testing.assert_close(a @ a.T, ck.matmul, a, a.T)
    >>> testing.assert_close([[3, 3], [3, 2]], ck.matmul, a, a.T)
    Traceback (most recent call last):
    AssertionError: matmul: 1 of 4 values are wrong, all within [1:2, 1:2].
    At [1, 1], got 2, expected 3.0: off by 1, 9.32e+05 times the bound of 1.07e-06
    """
    __tracebackhide__ = True
    assert_expected(result, expected_of(op, *args, **kwargs), operator_name(op))
