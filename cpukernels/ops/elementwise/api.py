"""The elementwise operators.

Integers wrap around, and no floating-point warning is given. The elementary functions' error bounds
hold for float32 and float64 alike. All activations but `relu` turn integers into float64.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from cpukernels.ops.elementwise.formula import refined
from cpukernels.ops.elementwise.symbols import clip_step
from cpukernels.ops.elementwise.table import Elementwise, on_arrays
from cpukernels.runtime.arrays import Array

F = TypeVar("F", bound=Callable[..., Any])

_SECTIONS = """Parameters
----------
{operands}
out : ndarray, optional
    Where to put the result. It may be an argument, at no cost.
algo : str, optional
    One of `algorithms({name})`, in place of the cheapest.

Returns
-------
ndarray or scalar
    Of the arguments' shape, with the dtype that NumPy's promotion gives.

Examples
"""


class Unary(Protocol):
    """An operator on one array."""

    def __call__(
        self, x: ArrayLike, out: Array | None = None, *, algo: str | None = None
    ) -> Any: ...


class Binary(Protocol):
    """An operator on two arrays or scalars."""

    def __call__(
        self, x1: ArrayLike, x2: ArrayLike, /, out: Array | None = None, *, algo: str | None = None
    ) -> Any: ...


def _publish(family: Elementwise, function: F, operands: str, doc: str) -> F:
    summary, example = inspect.cleandoc(doc).split(">>>", 1)
    sections = _SECTIONS.format(operands=operands, name=family.op)
    function.__doc__ = f"{summary}{sections}--------\n>>>{example}\n"
    function.__name__ = function.__qualname__ = family.op
    return family.operator(function)


def unary(name: str, doc: str, op: str = "") -> Unary:
    """The operator for one of `OPERATIONS`. `doc` says what it does, and ends with an example."""
    family, op = Elementwise(name), op or name
    plain = on_arrays(op, 1)

    def function(x: ArrayLike, out: Array | None = None, *, algo: str | None = None) -> Any:
        if type(x) is ndarray:
            run = family.run  # Python 3.11 is slow to call an attribute that is no method
            return run((None, x), plain, out, algo, (x,))
        return family.apply(op, (x,), out, algo, (x,))

    return _publish(family, function, "x : array_like\n    Of any shape.", doc)


def binary(name: str, doc: str) -> Binary:
    """The operator for one of `OPERATIONS` with two operands; see `unary`."""
    family, plain = Elementwise(name), on_arrays(name, 2)

    def function(
        x1: ArrayLike, x2: ArrayLike, /, out: Array | None = None, *, algo: str | None = None
    ) -> Any:
        if type(x1) is ndarray and type(x2) is ndarray:
            run = family.run
            return run((None, x1, x2), plain, out, algo, (x1, x2))
        both = x1, x2
        return family.apply(
            refined(name, both)[0] if name == "power" else name, both, out, algo, both
        )

    operands = (
        "x1, x2 : array_like\n    Broadcast together. A Python scalar takes the other's dtype."
    )
    return _publish(family, function, operands, doc)


add = binary(
    "add",
    """`x1 + x2`, correctly rounded.

    >>> ck.add(np.float32([1, 2]), 0.5)
    array([1.5, 2.5], dtype=float32)
    """,
)
subtract = binary(
    "subtract",
    """`x1 - x2`, correctly rounded.

    >>> ck.subtract([[10], [20]], [1, 2])
    array([[ 9,  8],
           [19, 18]])
    """,
)
multiply = binary(
    "multiply",
    """`x1 * x2`, correctly rounded.

    >>> ck.multiply([1.5, 2.0], 2)
    array([3., 4.])
    """,
)
divide = binary(
    "divide",
    """`x1 / x2`, correctly rounded. Integers give float64.

    >>> ck.divide([1, 3], [2, 0])
    array([0.5, inf])
    """,
)
power = binary(
    "power",
    """`x1 ** x2`, within 4 ULP, and exact if the result is a float.

    An integer to a negative integer power raises `ValueError`.

    >>> ck.power([2.0, 10.0], [-1, 5])
    array([5.e-01, 1.e+05])
    """,
)
negative = unary(
    "negative",
    """`-x`.

    >>> ck.negative([1, -2])
    array([-1,  2])
    """,
)
abs = unary(
    "abs",
    """The absolute value.

    >>> ck.abs([-1.5, 2.0])
    array([1.5, 2. ])
    """,
    op="absolute",
)


sqrt = unary(
    "sqrt",
    """The square root, correctly rounded; NaN below 0.

    >>> ck.sqrt([4.0, 2.25])
    array([2. , 1.5])
    """,
)
exp = unary(
    "exp",
    """`e**x`, within 4 ULP. Subnormal results are kept.

    >>> ck.exp([0.0, 1.0, -np.inf])
    array([1.        , 2.71828183, 0.        ])
    """,
)
expm1 = unary(
    "expm1",
    """`e**x - 1`, within 4 ULP, also near 0.

    >>> ck.expm1([1e-20])
    array([1.e-20])
    """,
)
log = unary(
    "log",
    """The natural logarithm, within 4 ULP; `-inf` at 0 and NaN below.

    >>> ck.log([1.0, 2.0, 0.0])
    array([0.        , 0.69314718,       -inf])
    """,
)
log1p = unary(
    "log1p",
    """`log(1 + x)`, within 4 ULP, also near 0.

    >>> ck.log1p([1e-20])
    array([1.e-20])
    """,
)
sin = unary(
    "sin",
    """The sine of an angle in radians, within 4 ULP however large the angle is.

    >>> ck.sin([0.0, 1e22])
    array([ 0.        , -0.85220085])
    """,
)
cos = unary(
    "cos",
    """The cosine of an angle in radians, within 4 ULP however large the angle is.

    >>> ck.cos([0.0, np.pi])
    array([ 1., -1.])
    """,
)
tanh = unary(
    "tanh",
    """The hyperbolic tangent, within 4 ULP.

    >>> ck.tanh([0.5, -np.inf])
    array([ 0.46211716, -1.        ])
    """,
)
square = unary(
    "square",
    """`x * x`, correctly rounded.

    >>> ck.square([-3, 4])
    array([ 9, 16])
    """,
)
reciprocal = unary(
    "reciprocal",
    """`1 / x`, correctly rounded. An integer other than 1 and -1 gives 0.

    >>> ck.reciprocal([4.0, 0.0])
    array([0.25,  inf])
    """,
)
cbrt = unary(
    "cbrt",
    """The cube root, within 4 ULP, and exact for a cube.

    >>> ck.cbrt([-27.0, 0.125])
    array([-3. ,  0.5])
    """,
)
hypot = binary(
    "hypot",
    """`sqrt(x1**2 + x2**2)`, within 4 ULP. Only the result can overflow, not the squares.

    >>> ck.hypot([3.0, 3e300], [4.0, 4e300])
    array([5.e+000, 5.e+300])
    """,
)
exp2 = unary(
    "exp2",
    """`2**x`, within 4 ULP, and exact for a whole `x`.

    >>> ck.exp2([-1.0, 3.0])
    array([0.5, 8. ])
    """,
)
log2 = unary(
    "log2",
    """The logarithm to base 2, within 4 ULP, and exact for its powers.

    >>> ck.log2([0.5, 8.0])
    array([-1.,  3.])
    """,
)
log10 = unary(
    "log10",
    """The logarithm to base 10, within 4 ULP, and exact for 1, 10, 100 and so on.

    >>> ck.log10([1000.0, 0.0])
    array([  3., -inf])
    """,
)
logaddexp = binary(
    "logaddexp",
    """`log(exp(x1) + exp(x2))`, without overflow.

    The error is within 4 ULP of the result or, where they cancel, of the larger argument.

    >>> ck.logaddexp([0.0, 1000.0], 0.0)
    array([6.93147181e-01, 1.00000000e+03])
    """,
)
tan = unary(
    "tan",
    """The tangent of an angle in radians, within 4 ULP however large the angle is.

    >>> ck.tan([0.0, 1.0])
    array([0.        , 1.55740772])
    """,
)
arcsin = unary(
    "arcsin",
    """The inverse sine in radians, within 4 ULP; NaN outside -1 to 1.

    >>> ck.arcsin([1.0, 2.0])
    array([1.57079633,        nan])
    """,
)
arccos = unary(
    "arccos",
    """The inverse cosine in radians, within 4 ULP; NaN outside -1 to 1.

    >>> ck.arccos([1.0, -1.0])
    array([0.        , 3.14159265])
    """,
)
arctan = unary(
    "arctan",
    """The inverse tangent in radians, within 4 ULP.

    >>> ck.arctan([1.0, np.inf])
    array([0.78539816, 1.57079633])
    """,
)
arctan2 = binary(
    "arctan2",
    """The angle of the point `(x2, x1)`, within 4 ULP, with the special cases of C's `atan2`.

    >>> ck.arctan2([1.0, -0.0], -1.0)
    array([ 2.35619449, -3.14159265])
    """,
)
sinh = unary(
    "sinh",
    """The hyperbolic sine, within 4 ULP.

    >>> ck.sinh([0.0, -1.0])
    array([ 0.        , -1.17520119])
    """,
)
cosh = unary(
    "cosh",
    """The hyperbolic cosine, within 4 ULP.

    >>> ck.cosh([0.0, -1.0])
    array([1.        , 1.54308063])
    """,
)
erf = unary(
    "erf",
    """The error function, within 4 ULP. Integers give float64.

    >>> ck.erf([0.5, np.inf])
    array([0.52049988, 1.        ])
    """,
)


relu = unary(
    "relu",
    """`max(x, 0)`. NaN stays NaN.

    >>> ck.relu([-1.0, 2.0, np.nan])
    array([ 0.,  2., nan])
    """,
)
sigmoid = unary(
    "sigmoid",
    """`1 / (1 + exp(-x))`, within 4 ULP. Integers give float64.

    >>> ck.sigmoid([0.0, -1000.0, 1000.0])
    array([0.5, 0. , 1. ])
    """,
)
silu = unary(
    "silu",
    """`x * sigmoid(x)`, within 4 ULP. Integers give float64.

    >>> ck.silu([1.0, 1000.0])
    array([7.31058579e-01, 1.00000000e+03])
    """,
)

GELU, SWIGLU, GEGLU = Elementwise("gelu"), Elementwise("swiglu"), Elementwise("geglu")
_SWIGLU_OF_ARRAYS = on_arrays("swiglu", 2)


def _variant(op: str, approximate: Any) -> str:
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f"{op}: approximate must be 'none' or 'tanh', got {approximate!r}")
    return op if approximate == "none" else sys.intern(op + "_tanh")


@GELU.operator
def gelu(
    x: ArrayLike,
    approximate: Literal["none", "tanh"] = "none",
    *,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """`x * Phi(x)`, where Phi is the standard normal distribution function.

    Parameters
    ----------
    x : array_like
        Of any shape. Integers give float64.
    approximate : {"none", "tanh"}
        With "tanh", `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`.
    out : ndarray, optional
        Where to put the result. It may be `x`, at no cost.
    algo : str, optional
        One of `algorithms(gelu)`, in place of the cheapest.

    Returns
    -------
    ndarray or scalar
        Of the shape of `x`. Each form is within 4 ULP, also far into the negative tail.

    Examples
    --------
    >>> ck.gelu([-1.0, 1.0])
    array([-0.15865525,  0.84134475])
    """
    return GELU.apply(_variant("gelu", approximate), (x,), out, algo, (x, approximate))


@SWIGLU.operator
def swiglu(
    gate: ArrayLike, up: ArrayLike, *, out: Array | None = None, algo: str | None = None
) -> Any:
    """`silu(gate) * up`, in one pass.

    Parameters
    ----------
    gate, up : array_like
        Broadcast together. The two halves of one array need no copy.
    out : ndarray, optional
        Where to put the result. It may be an argument, at no cost.
    algo : str, optional
        One of `algorithms(swiglu)`, in place of the cheapest.

    Returns
    -------
    ndarray or scalar
        Of the arguments' common shape and type, with one rounding more than `silu`.

    Examples
    --------
    >>> ck.swiglu([0.0, 1.0], [5.0, 2.0])
    array([0.        , 1.46211716])
    """
    if type(gate) is ndarray and type(up) is ndarray:
        return SWIGLU.run((None, gate, up), _SWIGLU_OF_ARRAYS, out, algo, (gate, up))
    return SWIGLU.apply("swiglu", (gate, up), out, algo, (gate, up))


@GEGLU.operator
def geglu(
    gate: ArrayLike,
    up: ArrayLike,
    approximate: Literal["none", "tanh"] = "none",
    *,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """`gelu(gate, approximate) * up`, in one pass.

    Parameters
    ----------
    gate, up : array_like
        Broadcast together. The two halves of one array need no copy.
    approximate : {"none", "tanh"}
        As for `gelu`.
    out : ndarray, optional
        Where to put the result. It may be an argument, at no cost.
    algo : str, optional
        One of `algorithms(geglu)`, in place of the cheapest.

    Returns
    -------
    ndarray or scalar
        Of the arguments' common shape and type, with one rounding more than `gelu`.

    Examples
    --------
    >>> ck.geglu([0.0, 1.0], [5.0, 2.0])
    array([0.        , 1.68268949])
    """
    return GEGLU.apply(
        _variant("geglu", approximate), (gate, up), out, algo, (gate, up, approximate)
    )


maximum = binary(
    "maximum",
    """The larger of each pair; NaN if either is NaN.

    >>> ck.maximum([1.0, 5.0, np.nan], 2)
    array([ 2.,  5., nan])
    """,
)
minimum = binary(
    "minimum",
    """The smaller of each pair; NaN if either is NaN.

    >>> ck.minimum([1.0, 5.0, np.nan], 2)
    array([ 1.,  2., nan])
    """,
)

CLIP, WHERE, MASKED_FILL = Elementwise("clip"), Elementwise("where"), Elementwise("masked_fill")


@CLIP.operator
def clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    out: Array | None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    algo: str | None = None,
) -> Any:
    """`minimum(maximum(a, a_min), a_max)`.

    Parameters
    ----------
    a : array_like
        Of any shape.
    a_min, a_max : array_like, optional
        Broadcast with `a`. None leaves that side open.
    out : ndarray, optional
        Where to put the result. It may be an argument, at no cost.
    min, max : array_like, optional
        Other names for the bounds.
    algo : str, optional
        One of `algorithms(clip)`, in place of the cheapest.

    Returns
    -------
    ndarray or scalar
        Of the arguments' common shape and type; NaN where any of them is NaN.

    Examples
    --------
    >>> ck.clip([-5, 3, 9], 0, 6)
    array([0, 3, 6])
    """
    if min is None and max is None:
        return CLIP.apply(*clip_step(a, a_min, a_max), out, algo, (a, a_min, a_max, min, max))
    if a_min is not None or a_max is not None:
        raise ValueError("clip: pass either a_min and a_max, or min and max, not both kinds")
    return CLIP.apply(*clip_step(a, min, max), out, algo, (a, a_min, a_max, min, max))


@WHERE.operator
def where(
    condition: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    /,
    *,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """`x` where `condition` holds, and else `y`.

    Parameters
    ----------
    condition, x, y : array_like
        Broadcast together. Any value but 0 counts as true.
    out : ndarray, optional
        Where to put the result. It may be an argument, at no cost.
    algo : str, optional
        One of `algorithms(where)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of the common type of `x` and `y`. A NaN that is not chosen has no effect.

    Examples
    --------
    >>> ck.where([True, False], [1.0, np.nan], 0)
    array([1., 0.])
    """
    operands = condition, x, y
    result = WHERE.apply("where", operands, out, algo, operands)
    is_scalar = type(result) is not ndarray and issubclass(type(result), np.generic)
    return np.asarray(result) if is_scalar else result  # as in NumPy


@MASKED_FILL.operator
def masked_fill(
    x: ArrayLike,
    mask: ArrayLike,
    value: ArrayLike,
    *,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """A copy of `x` with `value` wherever `mask` is true.

    Parameters
    ----------
    x : array_like
        Of any shape.
    mask : array_like of bool
        Broadcast with `x`.
    value : scalar or array_like
        Converted to the dtype of `x`, as by `x[mask] = value`.
    out : ndarray, optional
        Where to put the result. `out=x` fills in place.
    algo : str, optional
        One of `algorithms(masked_fill)`, in place of the cheapest.

    Returns
    -------
    ndarray or scalar
        Of the arguments' common shape, and the dtype of `x`.

    Examples
    --------
    >>> ck.masked_fill(np.float32([1, 2]), [False, True], -np.inf)
    array([  1., -inf], dtype=float32)
    """
    return MASKED_FILL.apply("masked_fill", (x, mask, value), out, algo, (x, mask, value))
