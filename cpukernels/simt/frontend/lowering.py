"""Lowering a function's syntax tree to typed instructions. Device functions are inlined."""

import ast
import builtins
import enum
import inspect
import operator
import pdb
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cpukernels.simt.frontend.contraction import contract
from cpukernels.simt.frontend.debugger import emit_stop
from cpukernels.simt.frontend.errors import CompileError
from cpukernels.simt.frontend.flow import Flow, Loop, Names, Path
from cpukernels.simt.frontend.source import defines, definition
from cpukernels.simt.ir.builder import (
    Builder,
    Compound,
    Conflict,
    Rule,
    constant,
    describe,
    known,
    numbers_in,
    shown,
)
from cpukernels.simt.ir.program import Block, Number, Program, Site
from cpukernels.simt.ir.promotion import as_dtype, best_signature, is_jitable, may_be_jitted
from cpukernels.simt.ir.registry import RULES, Intrinsic, Register, invoke

_NAMES = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv"},
    **{"Mod": "mod", "Pow": "pow", "MatMult": "matmul", "LShift": "lshift", "RShift": "rshift"},
    **{"BitAnd": "and_", "BitOr": "or_", "BitXor": "xor", "Invert": "invert", "Not": "not_"},
    **{"USub": "neg", "UAdd": "pos", "Is": "is_", "IsNot": "is_not"},
    **{"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"},
}
OPERATORS = {getattr(ast, node): getattr(operator, name) for node, name in _NAMES.items()}
_LIBRARIES = ("numba.", "numpy")


class UnboundError(CompileError):
    """A local variable is read where nothing has set it."""


@dataclass
class Frame:
    """A function that is being inlined."""

    function: FunctionType
    lines: list[str]
    returns: list[Path] = field(default_factory=list)
    names: Names = field(default_factory=dict)  # as they were at its latest call of another
    caller: Site | None = None
    arguments: tuple[tuple[str, str], ...] = ()  # see `Site`


@dataclass(frozen=True)
class Formatted(Compound):
    """An f-string with run-time values in it."""

    template: str  # for `str.format`
    values: tuple[Any, ...]

    def shown(self, group: Any, position: int) -> str:
        return self.template.format(*shown(self.values, group, position))


def _is_from_a_library(function: FunctionType) -> bool:
    """Whether its body is not meant for kernels. Those of `numba.cuda.random` are."""
    module = str(function.__module__)
    return module.startswith(_LIBRARIES) and not module.endswith(".cuda.random")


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


def lower(
    function: Any,
    arguments: Callable[[Builder], Sequence[Any]],
    language: "Callable[[Any], Lowering] | None" = None,
) -> Program:
    """Lower and type a kernel.

    `arguments(builder)` gives a value for each parameter, and lists the variables in them in
    `builder.program.parameters`. Another language passes its own kind of `Lowering`.
    """
    for stops in (False, True):  # only a kernel with a breakpoint can stop at every line
        lowering = (language or Lowering)(function)
        lowering.stops = stops
        lowering.run_body(function, arguments(lowering), {}, {})
        if all(step.name != "breakpoint" for step in lowering.program.instructions()):
            break
    if lowering.unbound:
        raise lowering.unbound[0]
    lowering.program.finish()
    if language is None:
        contract(lowering.program)
        lowering.program.finish()
    return lowering.program


def result_of(function: Any, arguments: Callable[[Builder], Sequence[Any]]) -> Any:
    """What a device function returns, as a value of the kernel that would call it."""
    lowering = Lowering(function.py_func)
    lowering.frames.append(Frame(lower, []))  # type: ignore[arg-type]
    return lowering.inline(function, arguments(lowering), {})


@dataclass(eq=False, repr=False)
class _Inner:
    """A function that a kernel defines. It reads the variables around it when it is called."""

    py_func: FunctionType
    home: Frame

    def __repr__(self) -> str:
        return self.py_func.__name__


class Lowering(Flow):
    """Walks the syntax tree and emits instructions. `visit` finds a method by its node's name."""

    stops = False  # whether the debugger can stop before each statement

    def __init__(self, function: Any, rules: Mapping[Any, Rule] = RULES) -> None:
        super().__init__(function, rules)
        code = function.__code__
        self.frames: list[Frame] = []
        self.call: ast.Call | None = None  # the one whose callee is about to be lowered
        self.site = Site(code.co_filename, code.co_firstlineno, code.co_name, code.co_firstlineno)

    def run_body(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], around: Names
    ) -> list[Path]:
        """Lower a function's body, and return the paths that leave it.

        `around` has the variables of the function that it is defined in, if that is lowered too.
        """
        try:
            node, lines = definition(function)
            bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise CompileError.at(self.site, f"{function.__name__}: {error}") from None
        bound.apply_defaults()
        self.names = {
            name: around[name] for name in function.__code__.co_freevars if name in around
        }
        self.names |= {name: self.freeze(value) for name, value in bound.arguments.items()}
        frame = Frame(function, lines)
        if self.frames and self.call:
            texts = zip(bound.signature.parameters, map(ast.unparse, self.call.args), strict=False)
            keywords = ((str(each.arg), ast.unparse(each.value)) for each in self.call.keywords)
            frame.caller, frame.arguments = self.site, (*texts, *keywords)
        self.frames.append(frame)
        try:
            if isinstance(node, ast.Lambda):
                self.visit(ast.copy_location(ast.Return(node.body), node))
            else:
                self.body(node.body)
            if self.reachable:
                self._return(ast.Return())
        finally:
            self.frames.pop()
        return frame.returns

    def body(self, nodes: Sequence[ast.stmt]) -> None:
        """Lower all of a function's statements."""
        self.statements(nodes)

    def inline(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if any(frame.function is function.py_func for frame in self.frames):
            raise TypeError(f"{function.py_func.__name__} calls itself: recursion is not supported")
        result_type = None
        if declared := _declared(function, args):
            args, result_type = list(map(self._as_declared, args, declared[0])), declared[1]
        caller, pending = self.names, len(self.unbound)
        self.frames[-1].names, around = caller, {}
        if isinstance(function, _Inner):
            if not any(frame is function.home for frame in self.frames):
                raise TypeError(f"{function} is called after the function around it has returned")
            around = function.home.names
        self.resume(self.run_body(function.py_func, args, kwargs, around))
        if not self.reachable:
            if len(self.unbound) > pending:
                raise self.unbound[pending]
            self.start(Block())  # it always raises, so no lane gets here
            self.names, self.reachable = {"$result": None}, True
        result, self.names = self.names["$result"], dict(caller)
        if isinstance(result, Conflict):
            raise TypeError(f"the results of {function.py_func.__name__}: {result.reason}")
        return self._as_declared(result, result_type)

    def _lambda(self, node: ast.Lambda | ast.FunctionDef) -> _Inner:
        outer = self.frames[-1].function
        codes = (each for each in outer.__code__.co_consts if isinstance(each, CodeType))
        code = next((each for each in codes if defines(node, each)), None)
        if code is None or getattr(node, "decorator_list", None) or node.args.kwonlyargs:
            raise TypeError("an inner function must have no decorator or keyword-only parameter")
        cells = dict(zip(outer.__code__.co_freevars, outer.__closure__ or (), strict=True))
        closure = tuple(cells.get(name, CellType()) for name in code.co_freevars)
        defaults = self._items(node.args.defaults)
        return _Inner(
            FunctionType(code, outer.__globals__, None, defaults, closure), self.frames[-1]
        )

    def _functiondef(self, node: ast.FunctionDef) -> None:
        self.names[node.name] = self._lambda(node)

    def _as_declared(self, value: Any, numba_type: Any) -> Any:
        if isinstance(value, tuple) and hasattr(numba_type, "types"):
            items = map(self._as_declared, value, numba_type.types)
            return getattr(value, "_make", tuple)(items)
        dtype = as_dtype(numba_type)
        return value if dtype is None or dtype.names else self.cast(value, dtype)

    # Statements

    def retract(self, blocks: int) -> None:
        returns = self.frames[-1].returns
        returns[:] = [path for path in returns if path.block.position < blocks]

    def statements(self, nodes: Sequence[ast.stmt]) -> None:
        for node in nodes:
            if self.reachable:
                names, loops = self.names, len(self.loops)
                try:
                    self.visit(node)
                except UnboundError as error:
                    self.unbound.append(error)
                    self.names, self.reachable = names, False
                    del self.loops[loops:]

    def _expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def _pass(self, node: ast.stmt) -> None:
        pass

    _global = _pass

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        """Take `import pdb`, for the sake of `pdb.set_trace()`."""
        for alias in node.names:
            module, name = getattr(node, "module", alias.name), alias.asname or alias.name
            if module != "pdb":
                raise TypeError(f"a kernel cannot import {module}")
            self.names[name] = pdb if isinstance(node, ast.Import) else getattr(pdb, alias.name)

    _importfrom = _import

    def _delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if not isinstance(target, ast.Name):
                raise TypeError("only a variable can be deleted in a kernel")

    def _assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self.bind(target, value)

    def _annassign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.bind(node.target, self.visit(node.value))

    def _place(self, node: ast.expr) -> tuple[Callable[[], Any], Callable[[Any], None]]:
        """How to read and to write an item or an attribute, whose parts are evaluated once."""
        if not isinstance(node, ast.Subscript | ast.Attribute):
            raise TypeError(f"cannot assign to {ast.unparse(node)} in a kernel")
        owner = self.visit(node.value)
        key = self.visit(node.slice) if isinstance(node, ast.Subscript) else node.attr

        def access(function: Any, *value: Any) -> Any:
            self.subject = ast.unparse(node.value)
            return self.apply(function, owner, key, *value)

        return lambda: access(operator.getitem), lambda value: access(operator.setitem, value)

    def bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            code = self.frames[-1].function.__code__
            if target.id not in code.co_varnames + code.co_cellvars:
                raise TypeError(f"{target.id} is not local: a kernel cannot assign to it")
            self.names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            if isinstance(value := self.present(value), Compound):
                indices = map(constant, range(len(target.elts)))
                value = tuple(self.apply(operator.getitem, value, each) for each in indices)
            if not isinstance(value, tuple) or len(value) != len(target.elts):
                raise TypeError(f"cannot unpack {describe(value)} into {len(target.elts)} names")
            for each, item in zip(target.elts, value, strict=True):
                self.bind(each, item)
        else:
            self._place(target)[1](value)

    def _augassign(self, node: ast.AugAssign) -> None:
        function = OPERATORS[type(node.op)]
        if isinstance(node.target, ast.Name):
            old = self.visit(node.target)
            self.bind(node.target, self.apply(function, old, self.visit(node.value)))
        else:
            read, write = self._place(node.target)
            write(self.apply(function, read(), self.visit(node.value)))

    def _if(self, node: ast.If) -> None:
        ends = []
        for paths, body in zip(self.branch(node.test), (node.body, node.orelse), strict=True):
            if body:
                self.resume(paths)
                self.statements(body)
                paths = self.leave()
            ends += paths
        self.resume(ends)

    def _while(self, node: ast.While) -> None:
        def trip() -> list[Path]:
            going, finished = self.branch(node.test)
            self.resume(going)
            self.statements(node.body)
            return finished

        self._after_loop(node, self.loop("while", assigned_in(node), trip))

    def _for(self, node: ast.For) -> None:
        listed = node.iter
        sequence = self._items(listed.elts) if isinstance(listed, ast.List) else self.visit(listed)

        def body(index: Number) -> None:
            self.subject = ast.unparse(node.iter)
            self.bind(node.target, self.apply(operator.getitem, sequence, index))
            self.statements(node.body)

        self._after_loop(node, self.repeat(self.apply(len, sequence), body, *assigned_in(node)))

    def _after_loop(self, node: ast.For | ast.While, loop: Loop) -> None:
        self.statements(node.orelse)
        self.resume(self.leave() + loop.breaks)

    def _break(self, node: ast.Break) -> None:
        self.loops[-1].breaks += self.leave()

    def _continue(self, node: ast.Continue) -> None:
        self.loops[-1].continues += self.leave()

    def _return(self, node: ast.Return) -> None:
        result = self.visit(node.value) if node.value else None
        if len(self.frames) == 1 and result is not None:
            raise TypeError(f"a kernel must return nothing, not {describe(result)}")
        self.names = {"$result": result}
        self.frames[-1].returns += self.leave()

    def _assert(self, node: ast.Assert) -> None:
        holds, fails = self.branch(node.test)
        self.resume(fails)
        if self.reachable:
            self._fail(AssertionError, [self.visit(node.msg)] if node.msg else [])
        self.resume(holds)

    def _raise(self, node: ast.Raise) -> None:
        call = node.exc if isinstance(node.exc, ast.Call) else None
        kind = node.exc and self.visit(call.func if call else node.exc)
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise TypeError("a kernel can raise only an exception class or a call of one")
        self._fail(kind, self._items(call.args) if call else [])

    def _fail(self, kind: type[BaseException], args: Sequence[Any]) -> None:
        site, values = self.site, known(tuple(args), "an exception's argument")

        def fail(group: Any) -> None:
            error = kind(*values)
            error.add_note(f"{site.file}:{site.line}, in {group.thread(0)}\n    {site.text}")
            raise error

        self.emit("raise", fail, [])
        self.leave()

    # Expressions

    def visit(self, node: ast.stmt | ast.expr, *args: Any) -> Any:
        """Lower a node, and give any refusal its source line."""
        outer = self.site
        site = self.site = self.site_of(node)
        try:
            if self.stops and isinstance(node, ast.stmt) and site is not outer:
                emit_stop(self, "line")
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

    def site_of(self, node: ast.stmt | ast.expr) -> Site:
        frame = self.frames[-1]
        file, text = frame.function.__code__.co_filename, frame.lines[node.lineno - 1].strip()
        is_home = file == self.program.function.__code__.co_filename
        anchor = node.lineno if is_home else self.site.anchor
        return Site(file, node.lineno, text, anchor, frame.caller, frame.arguments)

    def freeze(self, value: Any) -> Any:
        """A Python object, as it is now, as a value of the kernel."""
        if isinstance(value, enum.Enum):
            return self.freeze(value.value)
        if isinstance(value, int | float | complex | np.number | np.bool_):
            return constant(value)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.freeze, value))
        if isinstance(value, np.ndarray) or hasattr(type(value), "__cuda_array_interface__"):
            return self.apply(np.ndarray, value)
        if isinstance(value, Register):
            return value.rule(self)
        if isinstance(value, ModuleType) and value.__name__ == "numba.cuda":
            return sys.modules["cpukernels.simt.cuda"]
        return value

    def _constant(self, node: ast.Constant) -> Any:
        return self.freeze(node.value)

    def _joinedstr(self, node: ast.JoinedStr) -> Any:
        template, values = "", []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                spec = known(self.visit(part.format_spec), "a format") if part.format_spec else ""
                # NumPy formats a float32 as the float64 of equal value, which has more digits.
                conversion = chr(part.conversion) if part.conversion > 0 else "" if spec else "s"
                template += f"{{{'!' * bool(conversion)}{conversion}:{spec}}}"
                values.append(self.visit(part.value))
            else:
                template += self.visit(part).replace("{", "{{").replace("}", "}}")
        if numbers_in(tuple(values)):
            return Formatted(template, tuple(values))
        return template.format(*values)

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
        self.call = node
        if callee is breakpoint or callee is pdb.set_trace:
            return emit_stop(self, "breakpoint")
        if not hasattr(callee, "py_func") and callee is not print:
            args = tuple(map(self.present, args))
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
        if isinstance(callee, FunctionType) and not _is_from_a_library(callee):
            if may_be_jitted(callee) or is_jitable(callee):
                return self.inline(SimpleNamespace(py_func=callee), args, kwargs)
            raise TypeError(f"{callee.__name__} needs @cuda.jit or @njit to be called in a kernel")
        raise TypeError(f"{describe(callee)} is not supported in a kernel")


def _declared(function: Any, args: Sequence[Any]) -> tuple[Sequence[Any], Any] | None:
    """The signature to call a function by, if it was given any: its arguments and its result."""
    options = getattr(function, "declared", None)
    if options is None and not getattr(function, "_can_compile", True):
        options = [(each.args, each.return_type) for each in function.nopython_signatures]
    options = [each for each in options or () if len(each[0]) == len(args)]
    if len(options) < 2:
        return options[0] if options else None

    def numbers(kinds: Sequence[Any]) -> list[Any]:
        """The dtype of each number, and of each array's elements."""
        found = (as_dtype(getattr(each, "dtype", each)) for each in kinds)
        return [each for each in found if each is not None]

    cases = [" ".join(each.name for each in numbers(kinds)) for kinds, _ in options]
    best = best_signature(",".join(f"bool {case}" for case in cases), *numbers(args))
    if best is None:
        raise TypeError(f"no signature of {function.py_func.__name__} takes {describe(args)}")
    return options[cases.index(" ".join(each.name for each in best[1:]))]


def assigned_in(loop: ast.stmt) -> list[str]:
    names = (each for each in ast.walk(loop) if isinstance(each, ast.Name))
    return [each.id for each in names if isinstance(each.ctx, ast.Store)]
