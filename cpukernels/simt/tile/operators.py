"""Python's operators and built-in functions. On constexprs alone they are Python's own."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.simt.engine.undefined import of_logic
from cpukernels.simt.ir.builder import Builder, Compound, Rule
from cpukernels.simt.ir.registry import Intrinsic
from cpukernels.simt.tile import dtypes, shapes
from cpukernels.simt.tile.tensor import METHODS, Tensor, converted, elementwise, promoted, tensor

RULES: dict[Any, Rule] = {}


def implements(*functions: Any) -> Callable[[Rule], Rule]:
    """Register `rule(b, function, *args)` for calls with a tensor among the arguments."""

    def lower(rule: Rule, function: Any, b: Builder, *args: Any) -> Any:
        if any(isinstance(each, Compound) for each in args):
            return rule(b, function, *args)
        try:
            return dtypes.unwrap(function(*args))
        except ZeroDivisionError as error:
            raise ValueError(str(error)) from None

    def register(rule: Rule) -> Rule:
        RULES.update({each: functools.partial(lower, rule, each) for each in functions})
        return rule

    return register


def _truncating_divide(x: Any, y: Any) -> Any:
    return (x - np.fmod(x, y)) // y


# As in C, // rounds towards zero and % has the sign of the dividend.
_DIVISIONS: dict[Any, Any] = {operator.floordiv: _truncating_divide, operator.mod: np.fmod}
_ON_INTEGERS = {operator.floordiv, operator.and_, operator.or_, operator.xor}
_ON_INTEGERS |= {operator.lshift, operator.rshift}


@implements(operator.add, operator.sub, operator.mul, operator.mod, *_ON_INTEGERS)
def _arithmetic(b: Builder, function: Any, left: Any, right: Any) -> Tensor:
    if function is operator.add and tensor(right).dtype.is_ptr():
        left, right = right, left
    if function in (operator.add, operator.sub) and tensor(left).dtype.is_ptr():
        return _offset(b, function, left, tensor(right))
    x, y = promoted(b, left, right, divides=function in _DIVISIONS)
    kind, name, run = x.dtype, function.__name__.strip("_"), _DIVISIONS.get(function, function)
    if function in _ON_INTEGERS and not kind.is_int():
        raise TypeError(f"{name} takes integers, not {kind}")
    if kind == dtypes.int1 and name not in ("and", "or", "xor"):  # one bit wraps round
        return elementwise(b, name, lambda p, q: run(np.uint8(p), np.uint8(q)) & 1, kind, x, y)
    if function is operator.rshift and isinstance(left, Tensor):
        view = f"{'i' if left.dtype.is_int_signed() else 'u'}{kind.stored.itemsize}"
        return elementwise(b, name, lambda p, q: p.view(view) >> q.view(view), kind, x, y)
    is_logic = kind == dtypes.int1 and name != "xor"
    spread = functools.partial(of_logic, name == "or") if is_logic else None
    return elementwise(b, name, run, kind, x, y, flops=kind.is_floating(), spread=spread)


def _spelled_out(function: Any) -> Intrinsic:
    return Intrinsic(
        lambda b, x, y, sanitize_overflow=True: b.apply(function, x, y), function.__name__
    )


add, sub, mul = map(_spelled_out, (operator.add, operator.sub, operator.mul))
METHODS["logical_and"] = lambda b, x, other: b.apply(operator.and_, x, other)
METHODS["logical_or"] = lambda b, x, other: b.apply(operator.or_, x, other)


def _offset(b: Builder, function: Any, pointer: Any, count: Tensor) -> Tensor:
    if not count.dtype.is_int():
        raise TypeError(f"only an integer can move a pointer, not {count}")
    size = pointer.dtype.element_ty.stored.itemsize

    def run(address: Any, elements: Any) -> Any:
        return function(address, elements.astype(np.int64) * size)

    return elementwise(b, "offset", run, pointer.dtype, pointer, count)


@implements(operator.truediv)
def _divide(b: Builder, function: Any, left: Any, right: Any) -> Tensor:
    x, y = promoted(b, left, right, divides=True)
    kind = x.dtype if x.dtype.is_floating() else dtypes.float32
    return elementwise(
        b, "div", function, kind, converted(b, x, kind), converted(b, y, kind), flops=1
    )


@implements(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
def _compare(b: Builder, function: Any, left: Any, right: Any) -> Tensor:
    """Compare two values.

    Here a Python number keeps its own type: a float16 is compared with 0.1 in float32.
    """
    if left is None or right is None:
        raise TypeError("a tensor cannot be compared with None: use `is`")
    x, y = tensor(left), tensor(right)
    if x.dtype.is_ptr() or y.dtype.is_ptr():
        x, y = converted(b, x, dtypes.int64), converted(b, y, dtypes.int64)
    x, y = promoted(b, x, y)
    return elementwise(b, function.__name__, function, dtypes.int1, x, y)


@implements(operator.neg)
def _negate(b: Builder, function: Any, x: Tensor) -> Tensor:
    return b.apply(operator.sub, tensor(0, x.dtype), x)


@implements(operator.invert, operator.not_)
def _invert(b: Builder, function: Any, x: Tensor) -> Tensor:
    if function is operator.not_:
        require_mask(x, "the operand of not")
    if not x.dtype.is_int():
        raise TypeError(f"~ takes integers, not {x}")
    return elementwise(b, "invert", np.invert, x.dtype, x)


def require_mask(x: Tensor, what: str) -> Tensor:
    if x.dtype != dtypes.int1:
        raise TypeError(f"{what} must be int1, as a comparison is, not {x}")
    return x


@implements(operator.pow, operator.matmul, operator.pos, operator.setitem, operator.contains)
@implements(int, float, len, slice, tuple, list, dtypes.pointer_type, dtypes.constexpr)
def _refuse(b: Builder, function: Any, *args: Any) -> None:
    raise TypeError(f"{function.__name__} does not take tensors: got {', '.join(map(repr, args))}")


RULES[list] = RULES[tuple]


@implements(operator.is_, operator.is_not, isinstance)
def _identity(b: Builder, function: Any, x: Any, y: Any) -> bool:
    return function(x, y)


@implements(getattr, hasattr)
def _attribute(b: Builder, function: Any, owner: Any, name: str, *default: Any) -> Any:
    try:
        found = owner.attribute(b, name)
    except TypeError:
        if function is getattr and not default:
            raise
        return default[0] if default else False
    return found if function is getattr else True


@implements(operator.getitem)
def _item(b: Builder, function: Any, x: Any, index: Any) -> Tensor:
    items = index if isinstance(index, tuple) else (index,)
    if not isinstance(x, Tensor) or any(each not in (None, slice(None)) for each in items):
        raise TypeError("a tensor can be indexed only with None and :, and a tuple by a constexpr")
    return shapes.expand_dims.rule(b, x, tuple(k for k, each in enumerate(items) if each is None))


def cdiv(x: Any, y: Any) -> Any:
    """x / y rounded up, on the host or in a kernel."""
    return (x + (y - 1)) // y


@implements(cdiv)
def _cdiv(b: Builder, function: Any, x: Any, y: Any) -> Tensor:
    return b.apply(operator.floordiv, b.apply(operator.add, x, b.apply(operator.sub, y, 1)), y)


METHODS["cdiv"] = RULES[cdiv]


def next_power_of_2(n: int) -> int:
    """The smallest power of 2 that is at least n, and 0 for 0."""
    return 1 << (operator.index(n) - 1).bit_length() if n > 0 else 0


implements(next_power_of_2)(_refuse)
