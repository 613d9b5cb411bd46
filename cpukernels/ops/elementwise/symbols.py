"""What a fused function gets in place of arrays: symbols, which record what is done to them."""

import functools
import inspect
import sys
from collections.abc import Callable, Container
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cpukernels.ops.elementwise.formula import Node, constant_kind, refined
from cpukernels.ops.elementwise.operations import OPERATIONS, REDUCTIONS, Over
from cpukernels.ops.elementwise.varying import Varying
from cpukernels.ops.elementwise.views import VIEWS, WHOLE
from cpukernels.ops.reduce.problem import plain_axis
from cpukernels.runtime.arrays import Array, as_array, element_of, is_sparse, is_tensor, overrides
from cpukernels.runtime.dtypes import optional_dtype
from cpukernels.runtime.options import flag, real_number, whole_number

MAX_NODES = 4096  # stops a runaway Python loop, which tracing would unroll
_SCIPY_NAMES = {"expit": "sigmoid"}
_OUTSIDE = "do that outside the fused function, and pass the result in as an argument"
_PASS_IT_ON = "pass it to the fused function itself"
_EXACT_POWERS_OF_TEN = 22
_OTHERWISE_IN_PYTORCH = "max", "min", "var", "std", "transpose"

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs", "eq", "lt")
_OPERATOR_METHODS = *(f"__{name}__" for name in _ARITHMETIC), *REDUCTIONS.keys() & dir(np.ndarray)


class Operand(NamedTuple):
    """Stands for an array among the arguments, with all that tracing may know of it."""

    kind: type = np.ndarray
    has_axes: bool | None = True  # None where that depends on a rank, as for `x.sum(0)`

    @property
    def is_tensor(self) -> bool:
        return hasattr(self.kind, "__torch_function__")


operand_of = functools.lru_cache(maxsize=64)(Operand)  # so that they compare by identity


def has_own_arithmetic(x: Any) -> bool:
    """Whether `x * y` may differ from that of its values, as for pandas, sparse and `np.matrix`."""
    if issubclass(type(x), np.ndarray) and overrides(x, *_OPERATOR_METHODS):
        return True
    return is_sparse(x) or (
        not is_tensor(x) and overrides(x, "__array_ufunc__", "__array_function__")
    )


def is_numpys_or_scipys(ufunc: Any) -> bool:
    """Whether it is one of their ufuncs. Another may have any name, and run any code."""
    modules = np, sys.modules.get("scipy.special")
    return type(ufunc) is np.ufunc and any(getattr(x, ufunc.__name__, 0) is ufunc for x in modules)


def _same_bits(x: Array, y: Array) -> bool:
    return (x.shape, x.dtype) == (y.shape, y.dtype) and x.tobytes() == y.tobytes()


class Tape:
    """A formula in the making, with the values that go with it.

    The loop runs after the function has returned, so an array that is no argument is copied as it
    is used, unless its address is among those known to stay `unchanged`.
    """

    def __init__(self, op: str, unchanged: Container[int] = ()) -> None:
        self.op, self.open, self._unchanged = op, True, unchanged
        self.nodes: list[Node] = []
        self.constants: list[Any] = []
        self.captured: list[Array] = []
        self.refusal: Exception | None = None  # it stands even if the function catches it
        self.has_tensors = False  # among the arguments
        self.viewed: set[int] = set()  # the nodes that a view shares its memory with
        self._latest: dict[int, tuple[Array, Symbol]] = {}  # of each captured array, by address

    def refuse(self, what: str, instead: str, error: type[Exception] = TypeError) -> NoReturn:
        self.refusal = error(f"{self.op}: {what} cannot be fused; {instead}")
        raise self.refusal

    def add(self, node: Node, operand: Operand) -> "Symbol":
        if len(self.nodes) == MAX_NODES:
            limit = f"a fused function has at most {MAX_NODES} steps"
            self.refusal = ValueError(f"{self.op}: {limit}; split it")
            raise self.refusal
        self.nodes.append(node)
        return Symbol(self, len(self.nodes) - 1, operand)

    def symbol_of(self, x: Any) -> "Symbol":
        """The symbol that stands for a symbol, a number or an array-like."""
        if type(x) is Symbol:
            if x._tape is not self or not self.open:
                self.refuse("a value from another call", "return it from that call instead")
            return x
        if not (kind := constant_kind(x.sample if type(x) is Varying else x)):
            if type(x) is not np.ndarray and has_own_arithmetic(x):
                self.refuse(f"a {type(x).__name__} that is no argument", "pass it as one")
            x = as_array(x, self.op)
            if x.ndim or not (kind := constant_kind(x[()])):
                return self._capture(x)
            x = x[()]
        self.constants.append(x)
        return self.add(Node("constant", kind=kind), _SCALAR)

    def _capture(self, x: Array) -> "Symbol":
        is_safe, (held, symbol) = id(x) in self._unchanged, self._latest.get(id(x), (x, None))
        if symbol is None or not (is_safe or _same_bits(held, x)):
            distinct = tuple(slice(None if step else 1) for step in x.strides)
            held = x if is_safe else np.broadcast_to(x[(*distinct, ...)].copy("K"), x.shape)
            symbol = self.add(Node("input"), Operand(has_axes=x.ndim > 0))
            self._latest[id(x)] = held, symbol
            self.captured.append(held)
        return symbol


_SCALAR, _NO_AXES = Operand(np.generic, False), Operand(np.ndarray, False)
_ARRAY_OR_SCALAR = Operand(np.ndarray, None)
ARRAY = operand_of(np.ndarray, True)


def _refuse_keywords(symbol: "Symbol", op: str, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is not None:
            ours = name in ("out", "algo")
            symbol._refuse(f"{op} with {name}=", _PASS_IT_ON if ours else _OUTSIDE)


def record(op: str, *operands: Any, detail: tuple[Any, ...] = (), **keywords: Any) -> "Symbol":
    """The symbol for one of `OPERATIONS`. At least one operand is a symbol."""
    symbol = next(x for x in operands if type(x) is Symbol)
    _refuse_keywords(symbol, op, keywords)
    op, given = refined(op, operands)
    symbols = [*map(symbol._tape.symbol_of, given)]
    # As in NumPy, a result without axes is a scalar, except that these keep an array one.
    stays_array = op == "where" or (op == "astype" and symbol._operand != _SCALAR)
    ranks = {x._operand.has_axes for x in symbols}
    operand = ARRAY if True in ranks else _ARRAY_OR_SCALAR if None in ranks else _SCALAR
    operand = _NO_AXES if stays_array and operand is _SCALAR else operand
    return symbol._tape.add(Node(op, tuple(x._index for x in symbols), detail=detail), operand)


def _reshaping(op: str, x: "Symbol", operand: Operand, *detail: Any) -> "Symbol":
    """The symbol for a view or a reduction."""
    if op in _OTHERWISE_IN_PYTORCH and x._tape.has_tensors:
        x._refuse(f"{op} beside a tensor, whose method differs from NumPy's,", "pass x.numpy()")
    result = record(op, x, detail=detail)
    result._operand = operand
    if op in VIEWS:
        x._tape.viewed |= {x._index, result._index}
    return result


def over(
    op: str, axis: Any = None, dtype: Any = None, keepdims: Any = False, ddof: Any = 0
) -> Over:
    """Check the options of a reduction."""
    keep, lost = flag(op, "keepdims", keepdims), real_number(op, "ddof", ddof)
    asked = optional_dtype(op, dtype)
    return Over(
        plain_axis(op, axis), keep, asked if asked is None else asked.newbyteorder("="), lost
    )


def _reduction(op: str) -> Callable[..., "Symbol"]:
    """NumPy's function of this name, which also serves as the method."""
    names = [*inspect.signature(getattr(np, op)).parameters][1:]

    def reduce(a: "Symbol", *args: Any, **keywords: Any) -> "Symbol":
        given = dict(zip(names[: len(args)], args, strict=True), **keywords)
        ours = {x: given.pop(x) for x in ("axis", "dtype", "keepdims", "ddof") if x in given}
        if not ours.keys() <= {*names}:
            raise TypeError(f"{op} takes only {', '.join(names)}, got {', '.join(ours)}")
        _refuse_keywords(a, op, given)
        how = over(op, **ours)
        operand = _SCALAR if how.axis is None and not how.keepdims else _ARRAY_OR_SCALAR
        return _reshaping(op, a, ARRAY if how.keepdims and a._operand.has_axes else operand, how)

    return reduce


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    _refuse_keywords(x, "norm", {"ord": ord})
    return np.sqrt(np.sum(np.square(abs(x * 1.0)), axis, keepdims=keepdims))


def _index_by(a: "Symbol", index: Any) -> "Symbol":
    def whole(x: Any) -> int | None:
        if x is not None and (type(x) is bool or not issubclass(type(x), int | np.integer)):
            a._refuse("indexing by anything but integers, slices, None and ...", _OUTSIDE)
        return x if x is None else int(x)

    def plain(x: Any) -> Any:
        if type(x) is not slice:
            return x if x is ... else whole(x)
        if whole(x.step) == 0:
            raise ValueError("slice step cannot be zero")
        return tuple(map(whole, (x.start, x.stop, x.step)))

    items = [*map(plain, index if type(index) is tuple else (index,))]
    if items.count(...) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    has_axes = any(x is None or type(x) is tuple for x in items)
    return _reshaping("index", a, ARRAY if has_axes else _ARRAY_OR_SCALAR, *items)


def _integers(op: str, name: str, given: tuple[Any, ...]) -> tuple[int, ...]:
    """Integers that came one by one, or as one sequence."""
    given = given[0] if len(given) == 1 and type(given[0]) in (tuple, list) else given
    return tuple(whole_number(op, name, each, "integers") for each in given)


def _transpose(a: "Symbol", *axes: Any) -> "Symbol":
    order = None if not axes or axes[0] is None else _integers("transpose", "axes", axes)
    return _reshaping("transpose", a, a._operand, order)


def _swap_axes(a: "Symbol", axis1: Any, axis2: Any) -> "Symbol":
    return _reshaping("swapaxes", a, ARRAY, *_integers("swapaxes", "the axes", (axis1, axis2)))


def _reshape(a: "Symbol", *shape: Any, order: Any = "C", **keywords: Any) -> "Symbol":
    _refuse_keywords(a, "reshape", keywords | ({} if order == "C" else {"order": order}))
    extents = _integers("reshape", "shape", shape)
    return _reshaping("reshape", a, ARRAY if extents else _ARRAY_OR_SCALAR, extents)


def _ravel(a: "Symbol", order: Any = "C") -> "Symbol":
    return _reshape(a, -1, order=order)


def _expand_dims(a: "Symbol", axis: Any) -> "Symbol":
    if not issubclass(type(axis), int | np.integer) or abs(axis) > 64:
        a._refuse("expand_dims with anything but one axis", "index with None")
    items = [*[WHOLE] * axis, None] if axis >= 0 else [..., None, *[WHOLE] * (-axis - 1)]
    return _reshaping("index", a, ARRAY, *items)


def _round(a: "Symbol", decimals: Any = 0, out: Any = None) -> "Symbol":
    places = whole_number("round", "decimals", decimals)
    if abs(places) > _EXACT_POWERS_OF_TEN:
        a._refuse(f"rounding to {places} decimals", _OUTSIDE)
    op = "round" if places >= 0 else "round to tens"
    return record(op, a, 10.0 ** abs(places), detail=(places,), out=out)


def _nan_to_num(
    x: "Symbol", copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> "Symbol":
    _refuse_keywords(x, "nan_to_num", {} if copy is True else {"copy": copy or False})
    high = record("largest", x) if posinf is None else posinf
    return record("nan_to_num", x, nan, high, -record("largest", x) if neginf is None else neginf)


def clip_step(x: Any, low: Any, high: Any) -> tuple[str, tuple[Any, ...]]:
    """The operation and operands for bounds that may be None."""
    if low is None:
        return ("copy", (x,)) if high is None else ("clip above", (x, high))
    return ("clip below", (x, low)) if high is None else ("clip", (x, low, high))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **keywords: Any) -> Any:
    op, operands = clip_step(a, keywords.pop("min", a_min), keywords.pop("max", a_max))
    return record(op, *operands, out=out, **keywords)


def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        condition._refuse("np.where without both choices", "write ck.where(condition, a, b)")
    return record("where", condition, *choices)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, *rest: Any, **keywords: Any) -> Any:
    return record(
        "astype", fill_value, a, dtype=dtype, **keywords, **({"order": rest} if rest else {})
    )


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.zeros_like: lambda a, *rest, **keywords: _full_like(a, 0, *rest, **keywords),
    np.ones_like: lambda a, *rest, **keywords: _full_like(a, 1, *rest, **keywords),
    np.full_like: _full_like,
    np.nan_to_num: _nan_to_num,
    **dict.fromkeys((np.round, np.around), _round),
    **{getattr(np, name): _reduction(name) for name in REDUCTIONS},
    np.amax: _reduction("max"),
    np.amin: _reduction("min"),
    np.linalg.norm: _norm,
    np.transpose: lambda a, axes=None: _transpose(a, axes),
    np.swapaxes: _swap_axes,
    np.reshape: lambda a, shape, order="C", **keywords: _reshape(a, shape, order=order, **keywords),
    np.ravel: _ravel,
    np.expand_dims: _expand_dims,
}


def _methods(op: str) -> tuple[Callable[..., Any], ...]:
    """An operator's plain, reflected and in-place methods."""

    def in_place(self: "Symbol", other: Any) -> "Symbol":
        if self._operand == _SCALAR:
            return record(op, self, other)
        if self._tape.nodes[self._index].op == "input":
            self._refuse("changing an argument in place", "write x = x + y, and call it with out=x")
        if self._index in self._tape.viewed:
            self._refuse("changing a view, or what it shows, in place", "write x = x + y")
        self._index = record("assign", record(op, self, other), self)._index
        return self

    return lambda *both: record(op, *both), lambda self, other: record(op, other, self), in_place


def _refusal(what: str, instead: str) -> Any:
    return lambda self, *args, **keywords: self._refuse(what, instead)


class Symbol:
    """An array whose values, shape and dtype are not known yet."""

    __slots__ = ("_index", "_operand", "_tape")

    def __init__(self, tape: Tape, index: int, operand: Operand) -> None:
        self._tape, self._index, self._operand = tape, index, operand

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class for which `isinstance` answers as it would for the array."""
        if self._operand.has_axes is None:
            self._refuse("asking the class of what may be an array or a scalar", _OUTSIDE)
        return self._operand.kind

    def __repr__(self) -> str:
        return f"<an array within the fused function {self._tape.op}>"

    def _refuse(self, what: str, instead: str, error: type[Exception] = TypeError) -> NoReturn:
        self._tape.refuse(what, instead, error)

    def astype(self, dtype: Any, *rest: Any, **keywords: Any) -> "Symbol":
        if rest or keywords:
            self._refuse("astype with options", "write x.astype(dtype)")
        if not element_of(np.dtype(dtype)):
            self._refuse(f"astype({np.dtype(dtype)})", _OUTSIDE)
        return record("astype", self, np.dtype(dtype).type(0))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        op = _SCIPY_NAMES.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__":
            self._refuse(f"{op}.{method}", _OUTSIDE)
        if not is_numpys_or_scipys(ufunc):
            self._refuse(f"a ufunc {op} that is not NumPy's or SciPy's", _OUTSIDE)
        if op not in OPERATIONS or "out" in keywords:
            instead = "use the value that it returns" if op in OPERATIONS else _OUTSIDE
            self._refuse(f"{op} with out=" if op in OPERATIONS else op, instead)
        return record(op, *operands, **keywords)

    def __array_function__(self, function: Any, _: Any, args: Any, keywords: Any) -> Any:
        if function not in FUNCTIONS:
            self._refuse(f"np.{function.__name__}", _OUTSIDE)
        return FUNCTIONS[function](*args, **keywords)

    def __getattr__(self, name: str) -> NoReturn:
        if not hasattr(self._operand.kind, name):
            raise AttributeError(name)
        self._refuse(f"an array's .{name}", _OUTSIDE, _NoSuchAttribute)

    clip, round, reshape, ravel, transpose = _clip, _round, _reshape, _ravel, _transpose
    swapaxes, T, mT = _swap_axes, property(_transpose), property(lambda a: _swap_axes(a, -1, -2))
    sum, prod, mean, var, std = map(_reduction, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_reduction, ("max", "min", "argmax", "argmin"))
    any, all, __getitem__ = _reduction("any"), _reduction("all"), _index_by
    __add__, __radd__, __iadd__ = _methods("add")
    __sub__, __rsub__, __isub__ = _methods("subtract")
    __mul__, __rmul__, __imul__ = _methods("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _methods("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _methods("floor_divide")
    __mod__, __rmod__, __imod__ = _methods("remainder")
    __pow__, __rpow__, __ipow__ = _methods("power")
    __and__, __rand__, __iand__ = _methods("bitwise_and")
    __or__, __ror__, __ior__ = _methods("bitwise_or")
    __xor__, __rxor__, __ixor__ = _methods("bitwise_xor")
    __lt__, __le__ = _methods("less")[0], _methods("less_equal")[0]
    __gt__, __ge__ = _methods("greater")[0], _methods("greater_equal")[0]
    __eq__, __ne__ = _methods("equal")[0], _methods("not_equal")[0]
    __neg__, __pos__ = _methods("negative")[0], _methods("positive")[0]
    __abs__, __invert__ = _methods("absolute")[0], _methods("invert")[0]

    __bool__ = _refusal(
        "an array's truth value (in if, while, and, or, not, max or min)",
        "write ck.where(condition, a, b), the operators & | ~, or ck.maximum and ck.minimum",
    )
    __float__ = __int__ = __index__ = __complex__ = __round__ = _refusal(
        "turning an array into a Python number, as math.exp or float do,",
        "write ck.exp(x), np.rint(x) or x.astype(dtype)",
    )
    __setitem__ = _refusal("assigning to an index", "write x = ck.where(mask, value, x)")
    __iter__ = __len__ = _refusal("len or a loop over an array", _OUTSIDE)
    __matmul__ = __rmatmul__ = _refusal("a matrix product", _OUTSIDE)
    __lshift__ = __rshift__ = __rlshift__ = __rrshift__ = _refusal("a shift", "write * or //")
    __divmod__ = __rdivmod__ = _refusal("divmod", "write // and %")
    __reduce_ex__ = _refusal("copying or pickling an array", _OUTSIDE)
    __array__ = _refusal("np.asarray, or a function that calls it,", _OUTSIDE)


class _NoSuchAttribute(AttributeError, TypeError):
    """A TypeError like every other refusal, and what `__getattr__` has to raise."""
