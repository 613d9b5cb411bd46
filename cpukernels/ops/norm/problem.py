"""The checks and the statement of the problem that all norms share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpukernels.ops.norm.apply import writer
from cpukernels.ops.norm.formulas import Formula, keep_coefficients
from cpukernels.ops.reduce.problem import DType
from cpukernels.ops.reduce.rows import Axis, Elements, Reader, Rows
from cpukernels.ops.reduce.summary import Summary
from cpukernels.runtime.arrays import Array, Result, element_of
from cpukernels.runtime.dtypes import kind_of
from cpukernels.simd import ELEMENTS


def real_element(op: str, name: str, x: Array | None) -> str:
    """The element type of an operand; empty if it is absent."""
    element = "" if x is None else element_of(x.dtype)
    if x is not None and element is None:
        raise TypeError(f"{op}: {name} has dtype {x.dtype}, expected a real float or integer")
    return element or ""


def float_dtype(op: str, x: Array) -> DType:
    """The dtype of the result: that of `x`, or float64 for integers."""
    real_element(op, "x", x)
    return x.dtype if kind_of(x.dtype) == "f" else np.dtype(np.float64)


def check_eps(op: str, eps: float) -> None:
    """It is added to a variance."""
    if not 0 <= eps < math.inf:
        raise ValueError(f"{op}: eps must be finite and at least 0, got {eps}")


def parameter_strides(
    op: str, name: str, parameter: Array | None, x: Array, axes: Sequence[int]
) -> list[int]:
    """The strides with which a parameter, which has these axes of `x`, reads as all of `x`."""
    if parameter is None:
        return [0] * x.ndim
    real_element(op, name, parameter)
    expected = tuple(x.shape[i] for i in axes)
    if parameter.shape != expected:
        shapes = f"{name} has shape {parameter.shape}, expected {expected}"
        raise ValueError(f"{op}: {shapes} for x of shape {x.shape}")
    steps = dict(zip(axes, parameter.strides, strict=True))
    return [steps.get(i, 0) for i in range(x.ndim)]


def normalisation(
    result: Result,
    kept: tuple[Axis, ...],
    reduced: tuple[Axis, ...],
    operands: tuple[Array, Array | None, Array | None],
    recipe: tuple[type[Summary], Any, Formula],
    **details: Any,
) -> Rows:
    """The problem, given checked operands `(x, weight, bias)` and `(summary, rule, formula)`."""
    x, weight, bias = ("" if each is None else element_of(each.dtype) or "" for each in operands)
    (summary, rule, formula), out = recipe, element_of(result.dtype) or ""
    reader = Reader(summary, ELEMENTS[out].register, rule, keep_coefficients)
    elements = Elements(x, out, weight, bias)
    return Rows((result,), kept, reduced, elements, reader, writer(formula, out), **details)
