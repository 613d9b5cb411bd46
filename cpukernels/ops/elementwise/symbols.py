"""What a fused function gets in place of arrays: symbols, which record what is done to them."""

import functools
import sys
from collections.abc import Callable, Container
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cpukernels.ops.elementwise.formula import Node, constant_kind, refined
from cpukernels.ops.elementwise.operations import OPERATIONS
from cpukernels.runtime.arrays import Array, as_array, element_of, is_sparse, is_tensor, overrides

MAX_NODES = 4096  # stops a runaway Python loop, which tracing would unroll
_SCIPY_NAMES = {"expit": "sigmoid"}
_OUTSIDE = "do that outside the fused function, and pass the result in as an argument"


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs", "eq", "lt")
_OPERATOR_METHODS = tuple(f"__{name}__" for name in _ARITHMETIC)


class Operand(NamedTuple):
    """Stands for an array among the arguments, with all that tracing may know of it."""

    kind: type = np.ndarray
    has_axes: bool = True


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
        if not (kind := constant_kind(x)):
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
ARRAY = operand_of(np.ndarray, True)


def record(op: str, *operands: Any, **keywords: Any) -> "Symbol":
    """The symbol for one of `OPERATIONS`. At least one operand is a symbol."""
    symbol = next(x for x in operands if type(x) is Symbol)
    for name, value in keywords.items():
        if value is not None:
            instead = (
                "pass it to the fused function itself" if name in ("out", "algo") else _OUTSIDE
            )
            symbol._refuse(f"{op} with {name}=", instead)
    op, given = refined(op, operands)
    symbols = [*map(symbol._tape.symbol_of, given)]
    # As in NumPy, a result without axes is a scalar, except that these keep an array one.
    stays_array = op == "where" or (op == "astype" and symbol._operand != _SCALAR)
    operand = ARRAY if any(x._operand.has_axes for x in symbols) else _SCALAR
    operand = _NO_AXES if stays_array and operand is _SCALAR else operand
    return symbol._tape.add(Node(op, tuple(x._index for x in symbols)), operand)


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
}


def _methods(op: str) -> tuple[Callable[..., Any], ...]:
    """An operator's plain, reflected and in-place methods."""

    def in_place(self: "Symbol", other: Any) -> "Symbol":
        if self._operand == _SCALAR:
            return record(op, self, other)
        if self._tape.nodes[self._index].op == "input":
            self._refuse("changing an argument in place", "write x = x + y, and call it with out=x")
        self._index = record("assign", record(op, self, other), self)._index
        return self

    return lambda *both: record(op, *both), lambda self, other: record(op, other, self), in_place


def _refusal(what: str, instead: str) -> Any:
    return lambda self, *args, **keywords: self._refuse(what, instead)


class Symbol:
    """One element of an array whose values, shape and dtype are not known yet."""

    __slots__ = ("_index", "_operand", "_tape")

    def __init__(self, tape: Tape, index: int, operand: Operand) -> None:
        self._tape, self._index, self._operand = tape, index, operand

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class for which `isinstance` answers as it would for the array."""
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

    clip = _clip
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
    __getitem__ = __iter__ = __len__ = _refusal("indexing, len or a loop over an array", _OUTSIDE)
    __matmul__ = __rmatmul__ = _refusal("a matrix product", _OUTSIDE)
    __lshift__ = __rshift__ = __rlshift__ = __rrshift__ = _refusal("a shift", "write * or //")
    __divmod__ = __rdivmod__ = _refusal("divmod", "write // and %")
    __reduce_ex__ = _refusal("copying or pickling an array", _OUTSIDE)
    __array__ = _refusal("a function that is not elementwise, or np.asarray,", _OUTSIDE)


class _NoSuchAttribute(AttributeError, TypeError):
    """A TypeError like every other refusal, and what `__getattr__` has to raise."""
