"""The norms in long double, each with a bound on our error."""

import numpy as np

from tests.ops.reduce.drawing import wide, work_dtype, work_eps
from tests.support.checks import rounding_error


def with_bound(expected, size, dtype):
    """`size` is the error of the arithmetic, in units of eps."""
    bound = work_eps(dtype) * size + rounding_error(expected, dtype)
    return {"expected": expected, "bound": np.nan_to_num(bound), "dtype": dtype}


def standardised(x, axis, eps, *, centred=True):
    """The result, and its error in units of eps."""
    exact = wide(x)
    if centred:
        for _ in range(2):  # the second time takes out the rounding of the first mean
            exact = exact - exact.mean(axis, keepdims=True)
    y = exact / np.sqrt((exact * exact).mean(axis, keepdims=True) + eps)
    return y, 20 * abs(y) + 4 * centred


def affine(y, error, weight, bias, dtype):
    weight, bias = wide(1 if weight is None else weight), wide(0 if bias is None else bias)
    return with_bound(y * weight + bias, error * abs(weight) + abs(bias), dtype)


def softmax_family(name, x, axis, dtype):
    exact = wide(x)
    peak = exact.max(axis, keepdims=True, initial=-np.inf)
    shifted = exact - peak
    total = np.exp(shifted).sum(axis, keepdims=True)
    if name == "softmax":
        weights = np.exp(shifted) / total
        size = np.nan_to_num(weights * (20 + abs(shifted)))
        return with_bound(weights, size + np.finfo(work_dtype(dtype)).smallest_normal, dtype)
    if name == "log_softmax":
        return with_bound(shifted - np.log(total), 20 + abs(shifted) + np.log(total), dtype)
    expected = np.where(np.isfinite(peak), peak + np.log(total), peak).squeeze(axis)
    return with_bound(expected, 20 + abs(expected), dtype)
