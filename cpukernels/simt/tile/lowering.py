"""The engine's lowering, changed where Triton reads Python differently from Numba.

A constexpr is a plain Python value. Assigning it to a variable, or returning it, makes it a tensor.
Control flow is structured, and a variable keeps its type and shape through branches and loops.
"""

import ast
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cpukernels.simt.frontend.flow import Path
from cpukernels.simt.frontend.lowering import Lowering, assigned_in
from cpukernels.simt.ir.builder import Builder, Conflict, describe, variable_for, zip_numbers
from cpukernels.simt.ir.program import Const, Number, Program, Var
from cpukernels.simt.ir.registry import Intrinsic, Method, invoke
from cpukernels.simt.tile import dtypes
from cpukernels.simt.tile.arguments import parameter
from cpukernels.simt.tile.checks import device_assert
from cpukernels.simt.tile.operators import RULES, require_mask
from cpukernels.simt.tile.tensor import Tensor, converted, tensor, whole

_DATA = (int, float, str, tuple, list, dict, np.ndarray, np.generic)


class Range(NamedTuple):
    start: Any
    stop: Any
    step: Any


@Intrinsic
def loop_range(b: Builder, arg1: Any, arg2: Any = None, step: Any = None, **hints: Any) -> Range:
    """`range`, with hints for Triton's compiler such as `num_stages`, which change no result."""
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    return Range(start, stop, 1 if step is None else step)


@Intrinsic
def static_range(b: Builder, arg1: Any, arg2: Any = None, step: Any = None) -> range:
    """A loop that is unrolled, so that its variable is a constexpr."""
    return range(
        *(whole(x, "a bound of static_range") for x in loop_range.rule(b, arg1, arg2, step))
    )


def lower(function: FunctionType, kinds: Sequence[Any]) -> Program:
    """The program for arguments of these types, one for each of the function's parameters."""
    b, pointers = TileLowering(function, RULES | {range: loop_range.rule}), list[Var]()
    b.run_body(function, [parameter(b, each, pointers) for each in kinds], {}, {})
    b.program.finish()
    targets = _written_through(b.program)
    b.program.written = {k for k, each in enumerate(pointers) if each in targets}
    return b.program


def _written_through(program: Program) -> set[Number]:
    """The values from which the pointers of stores and atomics are computed."""
    steps = list(program.instructions())
    found = {step.args[0] for step in steps if step.touches_memory and step.name != "load"}
    while True:
        count = len(found)
        for step in reversed(steps):
            if not step.touches_memory and found.intersection(step.targets):
                found.update(step.args)
        if len(found) == count:
            return found


def _assignable(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_assignable, value))
    return tensor(value) if isinstance(value, int | float) else value


class TileLowering(Lowering):
    def freeze(self, value: Any) -> Any:
        return value

    def _name(self, node: ast.Name) -> Any:
        value = super()._name(node)
        if node.id not in self.names and isinstance(value, _DATA):
            raise TypeError(f"the global {node.id} must be made with tl.constexpr(...)")
        return dtypes.unwrap(value)

    def _list(self, node: ast.List) -> tuple[Any, ...]:
        return self._items(node.elts)

    def bind(self, target: ast.expr, value: Any) -> None:
        super().bind(target, _assignable(value))

    def _annassign(self, node: ast.AnnAssign) -> None:
        if node.value and self.visit(node.annotation) is dtypes.constexpr:
            if isinstance(value := self.visit(node.value), Tensor):
                raise TypeError(f"{value} is not a constexpr")
            super().bind(node.target, value)
        else:
            super()._annassign(node)

    def _call(self, node: ast.Call) -> Any:
        callee, args = self.visit(node.func), self._items(node.args)
        kwargs = {each.arg or "**": self.visit(each.value) for each in node.keywords}
        if isinstance(callee, Intrinsic):
            return invoke(callee.rule, callee, self, args, kwargs)
        if isinstance(callee, Method):
            return callee.call(self, *args, **kwargs)
        if isinstance(callee, Hashable) and callee in self.rules:
            return invoke(self.rules[callee], callee, self, args, kwargs)
        if isinstance(getattr(callee, "__self__", None), dtypes.dtype):
            return callee(*args, **kwargs)
        if not isinstance(getattr(callee, "fn", None), FunctionType):
            hint = ": decorate it with @jit" if isinstance(callee, FunctionType) else ""
            raise TypeError(f"{describe(callee)} cannot be called in a tile kernel{hint}")
        outer, self.loops = self.loops, []
        result = self.inline(SimpleNamespace(py_func=callee.fn), args, kwargs)
        self.loops = outer
        return result

    def _return(self, node: ast.Return) -> None:
        if self.loops:
            raise TypeError("Triton has no return inside a loop")
        super()._return(node)
        names = self.frames[-1].returns[-1].names
        names["$result"] = _assignable(names["$result"])

    def _refuse(self, node: Any) -> Any:
        raise TypeError(f"Triton does not support Python's {type(node).__name__}")

    _break = _continue = _raise = _namedexpr = _delete = _functiondef = _lambda = _refuse

    def _assert(self, node: ast.Assert) -> None:
        device_assert.rule(self, self.visit(node.test), self.visit(node.msg) if node.msg else "")

    def _compare(self, node: ast.Compare, start: int = 0, left: Any = None) -> Any:
        if len(node.ops) > 1 or isinstance(node.ops[0], ast.In | ast.NotIn):
            raise TypeError("Triton has neither chained comparisons nor `in`: use & and |")
        return super()._compare(node)

    def _boolop(self, node: ast.BoolOp, start: int = 0) -> Any:
        """Lower `and` or `or`. Only a constexpr cuts the evaluation short."""
        is_and, masks = isinstance(node.op, ast.And), []
        for operand in node.values:
            if isinstance(value := self.visit(operand), Tensor):
                masks.append(require_mask(value, "an operand of `and` or `or`"))
            elif bool(value) != is_and:
                return value
        combine = functools.partial(self.apply, operator.and_ if is_and else operator.or_)
        return functools.reduce(combine, masks) if masks else value

    def branch(self, node: ast.expr) -> tuple[list[Path], list[Path]]:
        if not isinstance(value := self.visit(node), Tensor):
            return self.fork(Const(np.bool_(bool(value))))
        if value.shape:
            raise TypeError(f"a condition must be a scalar, not {value}: use tl.where or a mask")
        return self.fork(converted(self, value, dtypes.int1).number)

    def _ifexp(self, node: ast.IfExp) -> Any:
        yes, no = self.branch(node.test)
        wrap = _assignable if yes and no else self.freeze
        return self._either(
            (yes, lambda: wrap(self.visit(node.body))), (no, lambda: wrap(self.visit(node.orelse)))
        )

    def resume(self, paths: Sequence[Path]) -> None:
        unset = {
            name: Conflict("only one side of an if sets it") for x in paths for name in x.names
        }
        super().resume([Path(path.block, unset | path.names) for path in paths])

    def statements(self, nodes: Sequence[ast.stmt]) -> None:
        """Lower some statements.

        No later statement of a loop can define a name for an earlier one.
        """
        for node in nodes:
            if self.reachable:
                self.visit(node)

    def _loop(self, node: ast.For | ast.While, test: Callable[[], Any], *counters: str) -> None:
        """What a loop defines ends with it. What it changes must keep its type."""
        if node.orelse:
            raise TypeError("Triton has no else after a loop")
        before = {k: self.names[k] for k in (*assigned_in(node), *counters) if k in self.names}

        def trip() -> list[Path]:
            finished = test()
            self.statements(node.body)
            for name, old in before.items():
                if not isinstance(old, Conflict) and not isinstance(self.names[name], Conflict):
                    try:
                        zip_numbers(variable_for, old, self.names[name])
                    except TypeError:
                        change = f"from {old!r} to {self.names[name]!r}"
                        raise TypeError(f"this loop changes the type of {name} {change}") from None
            return finished

        self.loop(type(node).__name__.lower(), before, trip)

    def _while(self, node: ast.While) -> None:
        def test() -> list[Path]:
            going, finished = self.branch(node.test)
            if not finished:
                raise TypeError("this loop can never end: its condition is a constexpr")
            self.resume(going)
            return finished

        self._loop(node, test)

    def _for(self, node: ast.For) -> None:
        bounds = self.visit(node.iter)
        if not isinstance(bounds, Range | range) or not isinstance(node.target, ast.Name):
            raise TypeError("a for loop takes one name, and range, tl.range or tl.static_range")
        if isinstance(bounds, Range):
            self._count(node, node.target.id, bounds)
            return
        for index in bounds:
            self.names[node.target.id] = index
            self.statements(node.body)
        if node.orelse:
            raise TypeError("Triton has no else after a loop")

    def _count(self, node: ast.For, name: str, bounds: Range) -> None:
        given = [tensor(each) for each in bounds]
        if any(each.shape or not each.dtype.is_int() for each in given) or bounds.step == 0:
            raise TypeError(f"range takes integer scalars and a step that is not 0, not {given}")
        kind = functools.reduce(dtypes.promote, (each.dtype for each in given))
        # The counter has 64 bits, so that the step after the last cannot wrap round.
        start, stop, step = (converted(self, each, dtypes.int64) for each in given)
        continues = (
            operator.lt if isinstance(bounds.step, Tensor) or bounds.step > 0 else operator.gt
        )
        if isinstance(bounds.step, Tensor):
            positive = self.apply(operator.gt, step, 0)
            device_assert.rule(self, positive, "a step that is not a constexpr must be positive")
        counter = f"$counter{len(self.loops)}"
        self.names[counter], self.names[name] = start, Conflict("its loop has ended")

        def test() -> list[Path]:
            index = self.names[counter]
            going, finished = self.fork(self.apply(continues, index, stop).number)
            self.resume(going)
            self.names[name] = converted(self, index, kind)
            self.names[counter] = self.apply(operator.add, index, step)
            return finished

        self._loop(node, test, counter)
        del self.names[counter]
