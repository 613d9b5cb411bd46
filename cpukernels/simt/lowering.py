"""Lowering whole functions. Every call of a device function is inlined."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from cpukernels.simt.builder import Builder, Conflict
from cpukernels.simt.errors import CompileError
from cpukernels.simt.expressions import Frame
from cpukernels.simt.flow import Names, Path
from cpukernels.simt.fusing import contract
from cpukernels.simt.program import Block, Program, Site, describe
from cpukernels.simt.promotion import as_dtype, best_signature
from cpukernels.simt.registry import RULES, Rule
from cpukernels.simt.source import defines, definition
from cpukernels.simt.statements import Statements


def lower(
    function: Any,
    arguments: Callable[[Builder], Sequence[Any]],
    rules: Mapping[Any, Rule] = RULES,
) -> Program:
    """Lower and type a kernel.

    `arguments(builder)` gives a value for each parameter, and lists the variables in them in
    `builder.program.parameters`. Another language passes its own `rules`.
    """
    lowering = Lowering(function, rules)
    lowering.run_body(function, arguments(lowering), {}, {})
    if lowering.unbound:
        raise lowering.unbound[0]
    lowering.program.finish()
    contract(lowering.program)
    lowering.program.finish()
    return lowering.program


@dataclass(eq=False, repr=False)
class _Inner:
    """A function that a kernel defines. It reads the variables around it when it is called."""

    py_func: FunctionType
    home: Frame

    def __repr__(self) -> str:
        return self.py_func.__name__


class Lowering(Statements):
    def __init__(self, function: Any, rules: Mapping[Any, Rule]) -> None:
        super().__init__(function, rules)
        code = function.__code__
        self.frames = []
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
        self.frames.append(frame := Frame(function, lines))
        try:
            if isinstance(node, ast.Lambda):
                self.visit(ast.copy_location(ast.Return(node.body), node))
            else:
                self.statements(node.body)
            if self.reachable:
                self._return(ast.Return())
        finally:
            self.frames.pop()
        return frame.returns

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
