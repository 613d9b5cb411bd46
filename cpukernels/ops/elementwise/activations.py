"""The activations. All but `relu` turn integers into float64."""

from typing import Any, Literal

from numpy import ndarray
from numpy.typing import ArrayLike

from cpukernels.ops.elementwise.engine import Elementwise, on_arrays
from cpukernels.ops.elementwise.ufuncs import unary
from cpukernels.runtime.arrays import Array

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
    return op if approximate == "none" else op + "_tanh"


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
    return SWIGLU.apply("swiglu", (gate, up), out, algo)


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
