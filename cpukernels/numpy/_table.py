"""The functions of NumPy that an operator stands in for, and for which calls.

Some operators are left out. NumPy's `transpose` is a view, the order that its `partition` leaves is
its own, and its `prod` overflows on the way where ours does not.
"""

from typing import Any

from cpukernels.numpy._rules import (
    INEXACT,
    REALS,
    Rule,
    einsum_in_numpys_order,
    in_any_order,
    in_one_order,
    matrices_or_c_order,
)
from cpukernels.ops.sort.api import argsort

_K = 1 << 10


def _each(names: str, rule: Rule, **changes: Any) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule._replace(**changes))


def _stable_argsort(*args: Any, **keywords: Any) -> Any:
    """NumPy's other kinds order ties in their own way."""
    is_stable = keywords.get("stable") is True or keywords.get("kind") in ("stable", "mergesort")
    return argsort(*args, **keywords) if is_stable else None


_UNARY = Rule(128 * _K, 1, "out", order=in_one_order)
_BINARY = _UNARY._replace(positional=2)
_REDUCTION = Rule(128 * _K, 2, "axis keepdims", order=matrices_or_c_order)
_PRODUCT = Rule(64 * _K, 2, dtypes=REALS | INEXACT, order=in_any_order)
_EXACT = Rule(128 * _K, 2, "axis", REALS, warns=False)

ALIASES = {"amax": "max", "amin": "min"}  # NumPy's second functions for one operator
TABLE = {
    **_each("exp expm1 log log1p sin cos tanh", _UNARY),
    **_each("exp2 log2 log10 tan arcsin arccos arctan sinh cosh cbrt", _UNARY),
    **_each("power arctan2 hypot logaddexp", _BINARY),
    # Memory bounds these, so only threads repay the look at the result.
    **_each("sqrt square reciprocal", _UNARY, least=512 * _K, threads=2),
    **_each("add subtract multiply divide", _BINARY, least=512 * _K, threads=2),
    **_each("abs negative", _UNARY, warns=False),
    **_each("maximum minimum", _BINARY, warns=False),
    **_each("clip", _UNARY, positional=3, keywords="a_min a_max", warns=False),
    **_each("where", _EXACT, positional=3, keywords=""),
    **_each("sum mean", _REDUCTION, dtypes=REALS),
    **_each("var std", _REDUCTION, keywords="axis keepdims ddof"),
    **_each("max min amax amin argmax argmin", _REDUCTION, dtypes=REALS, warns=False),
    **_each("any all count_nonzero", _REDUCTION, warns=False),
    **_each("nansum nanmean nanmin nanmax", _REDUCTION, skips_nan=True),
    **_each("nanvar nanstd", _REDUCTION, keywords="axis keepdims ddof", skips_nan=True),
    "cumsum": Rule(64 * _K, 2, "axis", REALS),
    "median": Rule(16 * _K, 2, "axis keepdims", REALS),
    "quantile": Rule(16 * _K, 3, "q axis keepdims method"),
    "matmul": _PRODUCT._replace(keywords="out", order=matrices_or_c_order),
    "dot": _PRODUCT,
    "vecdot": _PRODUCT._replace(keywords="axis", order=matrices_or_c_order),
    "tensordot": _PRODUCT._replace(positional=3, keywords="axes"),
    "einsum": _PRODUCT._replace(positional=32, keywords="optimize", through=einsum_in_numpys_order),
    "sort": _EXACT._replace(least=16 * _K, keywords="axis kind stable"),
    "argsort": _EXACT._replace(least=4 * _K, keywords="axis kind stable", through=_stable_argsort),
    "searchsorted": Rule(4 * _K, 3, "side", REALS, in_any_order, warns=False),
    "bincount": Rule(32 * _K, 3, "weights minlength", REALS, in_any_order, warns=False),
    **_each("take compress", _EXACT, positional=3, order=in_any_order),
    **_each("take_along_axis", _EXACT, positional=3),
    **_each("concatenate stack", _EXACT, joins=True),
    **_each("pad", _EXACT, positional=3, keywords="pad_width mode constant_values"),
}
