"""Lowering expressions."""

import ast
import builtins
import enum
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cpukernels.simt.builder import Conflict, constant
from cpukernels.simt.errors import CompileError
from cpukernels.simt.flow import Flow, Names, Path
from cpukernels.simt.program import Compound, Site, describe
from cpukernels.simt.promotion import as_dtype, is_jitable
from cpukernels.simt.registry import Intrinsic, Register, invoke

_NAMES = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv"},
    **{"Mod": "mod", "Pow": "pow", "MatMult": "matmul", "LShift": "lshift", "RShift": "rshift"},
    **{"BitAnd": "and_", "BitOr": "or_", "BitXor": "xor", "Invert": "invert", "Not": "not_"},
    **{"USub": "neg", "UAdd": "pos", "Is": "is_", "IsNot": "is_not"},
    **{"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"},
}
OPERATORS = {getattr(ast, node): getattr(operator, name) for node, name in _NAMES.items()}
# `simt.install()` imports Numba's modules, such as `libdevice`, under the last name.
_LIBRARIES = ("numba.", "numpy", "cpukernels.simt.cuda.")


class UnboundError(CompileError):
    """A local variable is read where nothing has set it."""


@dataclass
class Frame:
    """A function that is being inlined."""

    function: FunctionType
    lines: list[str]
    returns: list[Path] = field(default_factory=list)
    names: Names = field(default_factory=dict)  # as they were at its latest call of another


class Expressions(Flow):
    """`visit` finds each method by the name of its node."""

    frames: list[Frame]

    def inline(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def visit(self, node: ast.stmt | ast.expr, *args: Any) -> Any:
        """Lower a node, and give any refusal its source line."""
        frame, outer = self.frames[-1], self.site
        file = frame.function.__code__.co_filename
        anchor = node.lineno if file == self.program.function.__code__.co_filename else outer.anchor
        site = self.site = Site(file, node.lineno, frame.lines[node.lineno - 1].strip(), anchor)
        try:
            method = getattr(self, f"_{type(node).__name__.lower()}", None)
            if method is None:
                raise TypeError(f"Python's {type(node).__name__} is not supported in a kernel")
            return method(node, *args)
        except CompileError:
            raise
        except (TypeError, ValueError, AttributeError, LookupError, OverflowError) as error:
            raise CompileError.at(site, str(error)) from error
        finally:
            self.site = outer

    def freeze(self, value: Any) -> Any:
        """A Python object, as it is now, as a value of the kernel."""
        if isinstance(value, enum.Enum):
            return self.freeze(value.value)
        if isinstance(value, int | float | complex | np.number | np.bool_):
            return constant(value)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.freeze, value))
        if isinstance(value, np.ndarray):
            return self.apply(np.ndarray, value)
        if isinstance(value, Register):
            return value.rule(self)
        if isinstance(value, ModuleType) and value.__name__ == "numba.cuda":
            return sys.modules["cpukernels.simt.cuda"]
        return value

    def _constant(self, node: ast.Constant) -> Any:
        return self.freeze(node.value)

    def _name(self, node: ast.Name) -> Any:
        name, function = node.id, self.frames[-1].function
        code = function.__code__
        if name in self.names:
            if isinstance(value := self.names[name], Conflict):
                raise TypeError(f"{name} has no one type here: {value.reason}")
            return value
        if name in code.co_varnames or name in code.co_cellvars:
            raise UnboundError.at(self.site, f"{name} is read before it is set")
        if function.__closure__ and name in code.co_freevars:
            try:
                value = function.__closure__[code.co_freevars.index(name)].cell_contents
            except ValueError:
                raise UnboundError.at(self.site, f"{name} is read before it is set") from None
            return self.freeze(value)
        for table in (function.__globals__, vars(builtins)):
            if name in table:
                return self.freeze(table[name])
        raise TypeError(f"name {name!r} is not defined")

    def _attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        self.subject = ast.unparse(node)
        return self.freeze(self.apply(getattr, owner, node.attr))

    def _subscript(self, node: ast.Subscript) -> Any:
        owner, index = self.visit(node.value), self.visit(node.slice)
        self.subject = ast.unparse(node.value)
        return self.apply(operator.getitem, owner, index)

    def _slice(self, node: ast.Slice) -> Any:
        parts = (node.lower, node.upper, node.step)
        return self.apply(slice, *(each and self.visit(each) for each in parts))

    def _tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return self._items(node.elts)

    def _items(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.apply(tuple, self.visit(node.value))
            else:
                items.append(self.visit(node))
        return tuple(items)

    def _unaryop(self, node: ast.UnaryOp) -> Any:
        if (folded := _literal(node)) is not None:
            return self.freeze(folded)
        return self.apply(OPERATORS[type(node.op)], self.visit(node.operand))

    def _binop(self, node: ast.BinOp) -> Any:
        if (folded := _literal(node)) is not None:
            return self.freeze(folded)
        return self.apply(OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def branch(self, node: ast.expr) -> tuple[list[Path], list[Path]]:
        """The paths on which an expression is true, and false."""
        if not isinstance(node, ast.BoolOp):
            return self.fork(self.apply(bool, self.visit(node)))
        decided: list[Path] = []
        is_and = isinstance(node.op, ast.And)
        going = self.leave()
        for operand in node.values:
            if going:
                self.resume(going)
                going, stopped = self.branch(operand)[:: 1 if is_and else -1]
                decided += stopped
        return (going, decided) if is_and else (decided, going)

    def _either(self, *sides: tuple[list[Path], Callable[[], Any]]) -> Any:
        """The value of whichever side a lane takes."""
        ends = []
        for paths, evaluate in sides:
            if paths:
                self.resume(paths)
                value = evaluate()
                self.names["$value"] = value
                ends += self.leave()
        self.resume(ends)
        if isinstance(value := self.names.pop("$value"), Conflict):
            raise TypeError(value.reason)
        return value

    def _ifexp(self, node: ast.IfExp) -> Any:
        yes, no = self.branch(node.test)
        return self._either(
            (yes, lambda: self.visit(node.body)), (no, lambda: self.visit(node.orelse))
        )

    def _boolop(self, node: ast.BoolOp, start: int = 0) -> Any:
        value = self.visit(node.values[start])
        if start == len(node.values) - 1:
            return value
        is_and = isinstance(node.op, ast.And)
        going, stopped = self.fork(self.apply(bool, value))[:: 1 if is_and else -1]
        return self._either(
            (going, lambda: self._boolop(node, start + 1)), (stopped, lambda: value)
        )

    def _compare(self, node: ast.Compare, start: int = 0, left: Any = None) -> Any:
        left = left if start else self.visit(node.left)
        kind, other = type(node.ops[start]), node.comparators[start]
        if kind in (ast.In, ast.NotIn):
            listed = isinstance(other, ast.List | ast.Set)
            right = self._items(other.elts) if listed else self.visit(other)  # type: ignore[attr-defined]
            result = self.apply(operator.contains, right, left)
            result = result if kind is ast.In else self.apply(operator.not_, result)
        else:
            right = self.visit(other)
            result = self.apply(OPERATORS[kind], left, right)
        if start == len(node.ops) - 1:
            return result
        yes, no = self.fork(self.apply(bool, result))
        return self._either(
            (yes, lambda: self._compare(node, start + 1, right)), (no, lambda: result)
        )

    def _namedexpr(self, node: ast.NamedExpr) -> Any:
        value = self.visit(node.value)
        self.names[node.target.id] = value
        return value

    def _call(self, node: ast.Call) -> Any:
        callee, args = self.visit(node.func), self._items(node.args)
        if any(each.arg is None for each in node.keywords):
            raise TypeError("** is not supported in a call in a kernel")
        kwargs = {str(each.arg): self.visit(each.value) for each in node.keywords}
        self.occurrence = (self.frames[-1].function, node)
        self.subject = ast.unparse(node.args[0]) if node.args else ""
        if isinstance(callee, Intrinsic):
            return invoke(callee.rule, callee, self, args, kwargs)
        if isinstance(callee, Compound):
            return callee.call(self, *args, **kwargs)
        if isinstance(callee, Hashable) and callee in self.rules:
            return invoke(self.rules[callee], callee, self, args, kwargs)
        if (dtype := as_dtype(callee)) is not None and len(args) == 1:
            return self.cast(args[0], dtype)
        if isinstance(callee, type) and hasattr(callee, "_fields"):
            return callee(*args, **kwargs)
        if hasattr(callee, "py_func"):
            return self.inline(callee, args, kwargs)
        if isinstance(callee, FunctionType) and not str(callee.__module__).startswith(_LIBRARIES):
            if is_jitable(callee):
                return self.inline(SimpleNamespace(py_func=callee), args, kwargs)
            raise TypeError(f"{callee.__name__} needs @cuda.jit or @njit to be called in a kernel")
        raise TypeError(f"{describe(callee)} is not supported in a kernel")


def _literal(node: ast.expr) -> Any:
    """The number that Python folds an expression to before Numba sees it, or None.

    Thus `2**64 - 1` and `10**-3` mean what they say.
    """
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, int | float | complex) else None
    if not isinstance(node, ast.BinOp | ast.UnaryOp):
        return None
    parts = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.operand,)
    operands = [_literal(each) for each in parts]
    if None in operands or (isinstance(node.op, ast.Pow | ast.LShift) and abs(operands[1]) > 128):
        return None
    try:
        return OPERATORS[type(node.op)](*operands)
    except ArithmeticError:
        return None
