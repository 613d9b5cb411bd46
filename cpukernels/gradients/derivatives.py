"""The derivative of each step that a formula can take, as a function on `fuse`'s symbols.

Each takes the gradient `g` of the step's value, that value `y`, and the step's arguments. It gives
the gradient of each argument, or None. Where a derivative does not exist, it is PyTorch's choice.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.ops.elementwise.api import clip, gelu, sigmoid, where
from cpukernels.ops.elementwise.symbols import record

_ROOT_8_OVER_PI, _CUBIC = math.sqrt(8 / math.pi), 0.044715


def sigmoid_slope(x: Any) -> Any:
    """The lower of the two tails has all its digits, where `y * (1 - y)` would cancel."""
    tail = sigmoid(-abs(x))
    return tail * (1 - tail)


def silu_slope(x: Any) -> Any:
    """It is clipped where it has reached its limits, which infinity would turn to NaN."""
    s = sigmoid(x)
    return s + s * (1 - s) * clip(x, -1000, 1000)


def gelu_slope(x: Any, approximate: str = "none") -> Any:
    """The tanh form is `x * sigmoid(c * (x + 0.044715 x**3))`."""
    if approximate == "none":
        return record("gelu slope", x)
    x = clip(x, -30, 30)
    s = sigmoid(x * (_ROOT_8_OVER_PI + x * x * (_ROOT_8_OVER_PI * _CUBIC)))
    return s + s * (1 - s) * x * (_ROOT_8_OVER_PI + x * x * (3 * _ROOT_8_OVER_PI * _CUBIC))


def _larger(g: Any, a: Any, b: Any) -> Any:
    """A tie is shared."""
    share = where(a == b, g * 0.5, g)
    return where(a < b, 0, share), where(a > b, 0, share)


def _either(g: Any, is_first: Any) -> Any:
    return where(is_first, g, 0), where(is_first, 0, g)


def _clip(g: Any, _: Any, x: Any, low: Any, high: Any) -> Any:
    below, above = (x < low) & (low < high), (x > high) | (high < low)
    return where((x >= low) & (x <= high), g, 0), where(below, g, 0), where(above, g, 0)


def _power(g: Any, y: Any, x: Any, n: Any) -> Any:
    return where(n == 0, 0, g * n * x ** (n - 1)), where((x == 0) & (n >= 0), 0, g * y * np.log(x))


def _angle(g: Any, _: Any, a: Any, b: Any) -> Any:
    radius = np.hypot(a, b)
    return g * (b / radius) / radius, -g * (a / radius) / radius


def _gated(g: Any, gate: Any, up: Any, approximate: Any) -> Any:
    return g * up * gelu_slope(gate, approximate), g * gelu(gate, approximate)


def _nan_to_num(g: Any, _: Any, x: Any, *__: Any) -> Any:
    cases = np.isfinite(x), x != x, x == math.inf, x == -math.inf
    return tuple(where(each, g, 0) for each in cases)


# Of one argument, or with none for the others, which only lend their dtype or are constants.
_OF_THE_FIRST: dict[str, Callable[..., Any]] = {
    "positive,copy,astype,assign,like,power 1": lambda g, y, x: g,
    "negative": lambda g, y, x: -g,
    "square,power 2": lambda g, y, x: g * (2 * x),
    "power 3": lambda g, y, x: g * (3 * x * x),
    "power 4": lambda g, y, x: g * (4 * x * x * x),
    "sqrt,power 1/2": lambda g, y, x: g / (2 * y),
    "reciprocal,power -1": lambda g, y, x: -g * y * y,
    "cbrt": lambda g, y, x: g / (3 * y * y),
    "absolute,fabs": lambda g, y, x: g * np.sign(x),
    "exp": lambda g, y, x: g * y,
    "expm1": lambda g, y, x: g * np.exp(x),
    "exp2": lambda g, y, x: g * y * math.log(2),
    "log": lambda g, y, x: g / x,
    "log1p": lambda g, y, x: g / (1 + x),
    "log2": lambda g, y, x: g / x * (1 / math.log(2)),
    "log10": lambda g, y, x: g / x * (1 / math.log(10)),
    "sin": lambda g, y, x: g * np.cos(x),
    "cos": lambda g, y, x: -g * np.sin(x),
    "tan": lambda g, y, x: g * (1 + y * y),
    "arcsin": lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)),
    "arccos": lambda g, y, x: -g / np.sqrt((1 - x) * (1 + x)),
    "arctan": lambda g, y, x: g / (1 + x * x),
    "sinh": lambda g, y, x: g * np.cosh(x),
    "cosh": lambda g, y, x: g * np.sinh(x),
    "tanh": lambda g, y, x: g * (4 * sigmoid_slope(2 * x)),
    "arcsinh": lambda g, y, x: g / np.hypot(x, 1),
    "arccosh": lambda g, y, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arctanh": lambda g, y, x: g / ((1 - x) * (1 + x)),
    "radians,deg2rad": lambda g, y, x: np.radians(g),
    "degrees,rad2deg": lambda g, y, x: np.degrees(g),
    "erf": lambda g, y, x: g * (2 / math.sqrt(math.pi)) * np.exp(-(x * x)),
    "relu": lambda g, y, x: where(x <= 0, 0, g),
    "sigmoid": lambda g, y, x: g * sigmoid_slope(x),
    "silu": lambda g, y, x: g * silu_slope(x),
    "gelu": lambda g, y, x: g * gelu_slope(x),
    "gelu_tanh": lambda g, y, x: g * gelu_slope(x, "tanh"),
}
DERIVATIVES: dict[str, Callable[..., Any]] = {
    **{
        name: lambda g, y, x, *_, rule=rule: (rule(g, y, x),)
        for names, rule in _OF_THE_FIRST.items()
        for name in names.split(",")
    },
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -g * (y / b)),
    "remainder": lambda g, y, a, b: (g, -g * (a // b)),
    "power": _power,
    "maximum": lambda g, y, a, b: _larger(g, a, b),
    "minimum": lambda g, y, a, b: _larger(g, b, a),
    "fmax": lambda g, y, a, b: _either(g, (a >= b) | (b != b)),
    "fmin": lambda g, y, a, b: _either(g, (a <= b) | (b != b)),
    "copysign": lambda g, y, a, b: (g * np.sign(a) * np.sign(y),),
    "hypot": lambda g, y, a, b: (g * (a / y), g * (b / y)),
    "arctan2": _angle,
    "logaddexp": lambda g, y, a, b: (g * sigmoid(a - b), g * sigmoid(b - a)),
    "where": lambda g, y, condition, a, b: (None, *_either(g, condition)),
    "masked_fill": lambda g, y, x, mask, value: (where(mask, 0, g), None, where(mask, g, 0)),
    "clip": _clip,
    "clip below": lambda g, y, x, low: (where(x >= low, g, 0), where(x < low, g, 0)),
    "clip above": lambda g, y, x, high: (where(x <= high, g, 0), where(x > high, g, 0)),
    "nan_to_num": _nan_to_num,
    "swiglu": lambda g, y, x, up: (g * up * silu_slope(x), g * (clip(x, -1000, None) * sigmoid(x))),
    "geglu": lambda g, y, gate, up: _gated(g, gate, up, "none"),
    "geglu_tanh": lambda g, y, gate, up: _gated(g, gate, up, "tanh"),
}
# These give floats, but are constant between their jumps.
FLAT = {
    "floor",
    "ceil",
    "trunc",
    "rint",
    "round",
    "round to tens",
    "sign",
    "floor_divide",
    "largest",
}


def _product(g: Any, _: Any, x: Any, over: Any, __: Any) -> Any:
    """Where a factor is 0, that one alone has a gradient."""
    zeros, others = over(np.sum, x == 0), over(np.prod, where(x == 0, 1, x))
    return g * where(zeros == 0, others / x, where((zeros == 1) & (x == 0), others, 0))


def _shared(g: Any, wins: Any, over: Any) -> Any:
    """Ties share the gradient evenly, as in `torch.amax`."""
    return where(wins, g / over(np.sum, where(wins, record("like", 1, g), 0)), 0)


def _deviations(x: Any, over: Any, mean: Any) -> Any:
    """The second mean takes out the rounding of the first."""
    rough = x - over(mean, x)
    return rough - over(mean, rough)


def _variance(g: Any, x: Any, over: Any, divisor: Any, mean: Any = np.mean) -> Any:
    return _deviations(x, over, mean) * (2 * g / divisor)


def _halved(g: Any, y: Any) -> Any:
    """From a deviation's gradient to its variance's."""
    return where(y == 0, 0, g / (2 * y))


def _without_nan(rule: Callable[..., Any]) -> Callable[..., Any]:
    """The count that it is given is `-ddof`, to which the numbers of a row are added."""

    def skipping(g: Any, y: Any, x: Any, over: Any, count: Any) -> Any:
        numbers = record("like", over(np.sum, x == x) + count, g)
        return where(x == x, rule(g, y, x, over, numbers), 0)

    return skipping


# Here g and y have kept their axes, `over(np.sum, x)` reduces those, and n is a row's length less
# `ddof`. Each gives the gradient of x.
REDUCTION_DERIVATIVES: dict[str, Callable[..., Any]] = {
    "sum": lambda g, y, x, over, n: record("like", g, x),
    "mean": lambda g, y, x, over, n: record("like", g / n, x),
    "prod": _product,
    "var": lambda g, y, x, over, n: _variance(g, x, over, n),
    "std": lambda g, y, x, over, n: _variance(_halved(g, y), x, over, n),
    **dict.fromkeys(("max", "min"), lambda g, y, x, over, n: _shared(g, (x == y) | (x != x), over)),
    **dict.fromkeys(("nanmax", "nanmin"), lambda g, y, x, over, n: _shared(g, x == y, over)),
    "nansum": lambda g, y, x, over, n: where(x == x, g, 0),
    "nanmean": _without_nan(lambda g, y, x, over, n: g / n),
    "nanvar": _without_nan(lambda g, y, x, over, n: _variance(g, x, over, n, np.nanmean)),
    "nanstd": _without_nan(
        lambda g, y, x, over, n: _variance(_halved(g, y), x, over, n, np.nanmean)
    ),
}
