"""Arithmetic on vectors, lane by lane. In traced functions it serves scalars too.

A scalar beside a vector takes the vector's element type; two vectors must agree. Integers wrap
around. Floats follow IEEE 754: nothing is reordered or fused unless the kernel asks for it.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import (
    FnValue,
    Span,
    Value,
    Verb,
    call_llvm,
    define_operator,
    emit,
    llvm_suffix,
    traced,
    value_of,
    verb,
)
from cpukernels.simd.convert import cast, like, splat


def unify(*operands: Any) -> list[Value]:
    """The operands in one type: a vector's, else the first float's, else the first value's."""
    values = [each for each in operands if isinstance(each, Value)]
    if not values:
        raise TypeError(f"got only constants {operands}, expected a vector: write simd.splat")
    model = max(values, key=lambda each: (each.lanes is not None, each.kind == "f"))
    for each in operands:
        is_value = isinstance(each, Value)
        is_float = each.kind == "f" if is_value else isinstance(each, float)
        other_vector = is_value and each.lanes and each.type != model.type
        if isinstance(each, Span) or other_vector or (is_float and model.kind != "f"):
            advice = "convert one by simd.cast(v, dtype), and load both with the same lanes="
            raise TypeError(f"cannot combine {each} with {model}: {advice}")
    return [like(each, model) for each in operands]


def lanewise(name: str, *operands: Any) -> Value:
    """Call `llvm.<name>`, whose operands and result have one type."""
    values = unify(*operands)
    llvm = values[0].llvm.type
    result = call_llvm(f"llvm.{name}.{llvm_suffix(llvm)}", llvm, *(each.llvm for each in values))
    return Value(values[0].type, result)


def of_floats(function: Callable[..., Any]) -> Verb:
    """Make a verb of a traced function whose operands are float vectors or scalars."""

    @functools.wraps(function, updated=())
    def checked(*operands: Any, **named: Any) -> Any:
        given = inspect.signature(function).bind(*operands, **named).args
        if not any(isinstance(each, Value) for each in given):
            given = tuple(cast(each, "float64") for each in given)
        values = unify(*given)
        if values[0].kind != "f":
            raise TypeError(f"got {values[0]}, expected floats: write simd.cast(v, np.float32)")
        return function(*values)

    return Verb(checked)


def _flagged(instruction: Any, operand: Value) -> Any:
    if operand.kind == "f":
        instruction.flags.extend(emit.float_flags)
    return instruction


def _instruction(**by_kind: str) -> Callable[[Any, Any], Value]:
    def apply(a: Any, b: Any) -> Value:
        a, b = unify(a, b)
        if a.kind not in by_kind:
            wanted = "floats" if "i" not in by_kind else "numbers" if "f" in by_kind else "integers"
            raise TypeError(f"got {a}, expected {wanted}: write simd.cast(v, dtype)")
        return Value(a.type, _flagged(getattr(emit.builder, by_kind[a.kind])(a.llvm, b.llvm), a))

    return apply


def _comparison(symbol: str) -> Callable[[Any, Any], Value]:
    def apply(a: Any, b: Any) -> Value:
        a, b = unify(a, b)
        builder = emit.builder
        if a.kind == "f":  # NaN compares false, except under !=
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if a.kind == "i" else builder.icmp_unsigned
        return value_of("bool", a.lanes, _flagged(compare(symbol, a.llvm, b.llvm), a))

    return apply


_add = _instruction(f="fadd", i="add", u="add")
_subtract = _instruction(f="fsub", i="sub", u="sub")


def _negate(x: Value) -> Value:
    return Value(x.type, emit.builder.fneg(x.llvm)) if x.kind == "f" else _subtract(0, x)


def _absolute(x: Value) -> Any:
    return lanewise("fabs", x) if x.kind == "f" else select(x < 0, -x, x)


def _plus(a: Any, b: Any) -> Value:
    return a.moved(b) if isinstance(a, Span) else _add(a, b)


def _minus(a: Any, b: Any) -> Value:
    return a.moved(-b) if isinstance(a, Span) else _subtract(a, b)


for _operator, _function in {
    operator.add: _plus,
    operator.sub: _minus,
    operator.mul: _instruction(f="fmul", i="mul", u="mul"),
    operator.truediv: _instruction(f="fdiv"),
    operator.and_: _instruction(i="and_", u="and_", b="and_"),
    operator.or_: _instruction(i="or_", u="or_", b="or_"),
    operator.xor: _instruction(i="xor", u="xor", b="xor"),
    operator.lshift: _instruction(i="shl", u="shl"),
    operator.rshift: _instruction(i="ashr", u="lshr"),
    operator.lt: _comparison("<"),
    operator.le: _comparison("<="),
    operator.gt: _comparison(">"),
    operator.ge: _comparison(">="),
    operator.eq: _comparison("=="),
    operator.ne: _comparison("!="),
    operator.neg: _negate,
    operator.invert: lambda x: x ^ -1,
    abs: _absolute,
}.items():
    define_operator(_operator, _function)  # type: ignore[arg-type]


@functools.partial(Verb, on_numbers=True)
def select(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the mask or scalar `condition` holds, else `b`. Beside an address, None is null."""
    if not isinstance(condition, Value):
        return a if condition else b
    if condition.kind != "b":
        raise TypeError(f"condition is {condition}, expected a comparison, such as v != 0")
    if b is None:
        b = Value(a.type, a.llvm.type(None))
    elif not isinstance(a, Span | FnValue):
        if not (isinstance(a, Value) or isinstance(b, Value)):
            a = cast(a, "float64" if float in (type(a), type(b)) else "int64")
        a, b = unify(a, b)
        if condition.lanes and not a.lanes:
            a, b = (splat(each, a.element, condition.lanes) for each in (a, b))
    if condition.lanes not in (None, a.lanes):
        raise TypeError(f"cannot choose {a} by {condition}: load both with the same lanes=")
    return type(a)(a.type, emit.builder.select(condition.llvm, a.llvm, b.llvm))


@verb
def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once if the CPU can. Without FMA, emulating it is four times slower."""
    a, b, c = unify(a, b, c)
    return lanewise("fma", a, b, c) if a.kind == "f" and TARGET.has_fma else a * b + c


@functools.partial(Verb, on_numbers=True)
def maximum(a: Any, b: Any) -> Any:
    """The larger of two; NaN if either is NaN."""
    return select((a > b) | _is_nan(a), a, b)


@functools.partial(Verb, on_numbers=True)
def minimum(a: Any, b: Any) -> Any:
    """The smaller of two; NaN if either is NaN."""
    return select((a < b) | _is_nan(a), a, b)


def _is_nan(x: Any) -> Any:
    return x != x


@of_floats
def sqrt(x: Value) -> Value:
    """The square root, correctly rounded."""
    return lanewise("sqrt", x)


@traced
def divide(n: Any, divisor: Any) -> tuple[Any, Any]:
    """`divmod` of an index or a count, which is not negative. That spares Python's corrections."""
    n, divisor = cast(n, "int64"), cast(divisor, "int64")
    quotient = Value(n.type, emit.builder.udiv(n.llvm, divisor.llvm))
    return quotient, n - quotient * divisor


@traced
def cdiv(n: Any, divisor: Any) -> Any:
    """`n / divisor`, rounded up. In a kernel, `n` must not be negative."""
    if not (isinstance(n, Value) or isinstance(divisor, Value)):
        return -(-n // divisor)
    return divide(cast(n, "int64") + divisor - 1, divisor)[0]


@traced
def round_up(n: Any, multiple: Any) -> Any:
    """The least multiple of `multiple` that is at least `n`."""
    return cdiv(n, multiple) * multiple
