"""The engine's lowering, changed where Triton reads Python differently from Numba.

A constexpr is a plain Python value. Assigning it to a variable, or returning it, makes it a tensor.
Control flow is structured, and a variable keeps its type and shape through branches and loops.
"""

import ast
import dataclasses
import functools
import inspect
import operator
import pdb
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cpukernels.simt.frontend import lowering
from cpukernels.simt.frontend.debugger import emit_stop
from cpukernels.simt.frontend.flow import Path
from cpukernels.simt.frontend.lowering import Lowering, assigned_in
from cpukernels.simt.ir.builder import (
    Builder,
    Compound,
    Conflict,
    Optional,
    describe,
    numbers_in,
    variable_for,
    zip_numbers,
)
from cpukernels.simt.ir.program import Allocation, Const, Number, Program, Site, Var
from cpukernels.simt.ir.registry import Intrinsic, Method, invoke
from cpukernels.simt.tile import dtypes
from cpukernels.simt.tile.arguments import DescriptorType, NamedType, Static
from cpukernels.simt.tile.blocks import make_tensor_descriptor
from cpukernels.simt.tile.checks import device_assert
from cpukernels.simt.tile.maths import where
from cpukernels.simt.tile.operators import RULES, require_mask
from cpukernels.simt.tile.shapes import item
from cpukernels.simt.tile.tensor import Tensor, converted, tensor, whole

_DATA = (int, float, str, tuple, list, dict, np.ndarray, np.generic)
# Their functions are part of the language, so findings and errors name the lines that call them.
_LIBRARY = ("cpukernels.simt.tile.standard", "cpukernels.simt.tile.random")


def constexpr_function(function: Any) -> Any:
    """Let kernels call a Python function on constexprs."""
    function.simt_is_constexpr = True
    return function


class _Aggregate(Compound):
    def attribute(self, b: Builder, name: str) -> Any:
        found = dtypes.unwrap(getattr(self, name))
        if name in vars(self) or not hasattr(found, "fn"):
            return found
        return Method(lambda b, *args, **kwargs: b.call_jitted(found, args, kwargs), self)


def aggregate(cls: type) -> type:
    """Make a class a record of tensors and constexprs, whose `jit` functions are its methods."""
    fields: Any = dataclasses.dataclass(cls, init="__init__" not in vars(cls), eq=False)
    return type(cls.__name__, (fields, _Aggregate), {"__module__": cls.__module__})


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


def _parameter(b: Builder, kind: Any, pointers: list[Var]) -> Any:
    """What a parameter of this type is inside the kernel, in the order of `Arguments.values`."""
    if isinstance(kind, Static):
        return kind.value
    if isinstance(kind, DescriptorType):
        *layout, options = _parameter(b, kind.fields, pointers)
        return make_tensor_descriptor.rule(b, *layout, *options)
    if isinstance(kind, NamedType):
        return kind.kind._make(_parameter(b, kind.fields, pointers))
    if isinstance(kind, tuple):
        return tuple(_parameter(b, each, pointers) for each in kind)
    b.program.parameters.append(number := Var(kind.held))
    if kind.is_ptr():
        b.allocate(number, Allocation("global"))
        pointers.append(number)
    return Tensor(kind, number)


def lower(function: FunctionType, kinds: Sequence[Any]) -> Program:
    """The program for arguments of these types, one for each of the function's parameters."""
    pointers: list[Var] = []

    def arguments(b: Builder) -> list[Any]:
        pointers.clear()
        return [_parameter(b, each, pointers) for each in kinds]

    rules = RULES | {range: loop_range.rule}
    program = lowering.lower(function, arguments, lambda each: TileLowering(each, rules))
    targets = _written_through(program)
    program.written = {k for k, each in enumerate(pointers) if each in targets}
    if any(x.name == "to_pointer" and x.targets[0] in targets for x in program.instructions()):
        program.written.add(None)
    return program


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
    if isinstance(value, tuple) and not isinstance(value, Range):
        return getattr(value, "_make", tuple)(map(_assignable, value))
    return tensor(value) if isinstance(value, int | float) else value


def _unpacked(target: ast.expr, value: Any) -> dict[str, Any]:
    if isinstance(target, ast.Tuple):
        pairs = zip(target.elts, value, strict=True)
        return {name: x for each in pairs for name, x in _unpacked(*each).items()}
    return {ast.unparse(target): value}


class TileLowering(Lowering):
    per_element = False  # whether the tiles stand for scalars, of which each may take its own path

    def site_of(self, node: ast.stmt | ast.expr) -> Site:
        if self.frames[-1].function.__module__ in _LIBRARY:
            return self.site
        return super().site_of(node)._replace(arguments=())  # a pointer knows its argument

    def freeze(self, value: Any) -> Any:
        return value

    def _name(self, node: ast.Name) -> Any:
        value = super()._name(node)
        if isinstance(value, Optional):
            raise TypeError(f"{node.id} is None on one path only")
        if node.id not in self.names and isinstance(value, _DATA):
            raise TypeError(f"the global {node.id} must be made with tl.constexpr(...)")
        return dtypes.unwrap(value)

    def _list(self, node: ast.List) -> tuple[Any, ...]:
        return self._items(node.elts)

    def _listcomp(self, node: ast.ListComp) -> tuple[Any, ...]:
        [clause], outer, results = node.generators, self.names, []
        if not isinstance(items := self.visit(clause.iter), tuple | range) or isinstance(
            items, Range
        ):
            raise TypeError("a comprehension takes a tuple")
        for each in items:
            self.names = outer | _unpacked(clause.target, each)
            if all(map(self.visit, clause.ifs)):
                results.append(self.visit(node.elt))
        self.names = outer
        return tuple(results)

    def bind(self, target: ast.expr, value: Any) -> None:
        super().bind(target, _assignable(value))

    def _annassign(self, node: ast.AnnAssign) -> None:
        if node.value and self.visit(node.annotation) is dtypes.constexpr:
            super().bind(node.target, self.visit(node.value))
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
        if callee is breakpoint or callee is pdb.set_trace:
            return emit_stop(self, "breakpoint")
        if isinstance(callee, type) and (
            hasattr(callee, "_fields") or issubclass(callee, Compound)
        ):
            return callee(*args, **kwargs)
        is_static = isinstance(callee, BuiltinFunctionType | functools.partial | type)
        is_static |= inspect.ismethod(callee) or callee is dtypes.get_int_dtype
        if hasattr(callee, "simt_is_constexpr") or (
            is_static and not numbers_in((*args, *kwargs.values()))
        ):
            result = dtypes.unwrap(callee(*args, **kwargs))
            return tuple(result) if isinstance(result, list) else result
        self.call = node
        return self.call_jitted(callee, args, kwargs)

    def call_jitted(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not hasattr(callee, "fn"):
            hint = ": decorate it with @jit" if isinstance(callee, FunctionType) else ""
            raise TypeError(f"{describe(callee)} cannot be called in a tile kernel{hint}")
        while not isinstance(callee, FunctionType):
            callee = callee.fn
        outer, self.loops = self.loops, []
        result = self.inline(SimpleNamespace(py_func=callee), args, kwargs)
        self.loops = outer
        return result

    def on_each_element(self, callee: Any, args: Sequence[Any]) -> Any:
        """Call a function of scalars on tiles."""
        outer, self.per_element = self.per_element, True
        result = self.call_jitted(callee, args, {})
        self.per_element = outer
        return result

    def body(self, nodes: Sequence[ast.stmt]) -> None:
        if not self.per_element:
            return super().body(nodes)
        self.names = {"$result": self._result_of(nodes)}
        self.frames[-1].returns += self.leave()

    def _result_of(self, nodes: Sequence[ast.stmt]) -> Any:
        """What these statements return, by taking both sides of each `if` and choosing after."""
        for k, node in enumerate(nodes):
            if isinstance(node, ast.Return):
                return _assignable(node.value and self.visit(node.value))
            if isinstance(node, ast.If):
                sides = ([*side, *nodes[k + 1 :]] for side in (node.body, node.orelse))
                return self._chosen(node.test, self._result_of, *sides)
            self.visit(node)
        return None

    def _chosen(self, test: ast.expr, evaluate: Callable[[Any], Any], yes: Any, no: Any) -> Any:
        if not isinstance(holds := self.visit(test), Tensor):
            return evaluate(yes if holds else no)
        names, first = dict(self.names), evaluate(yes)
        self.names = names
        choose = functools.partial(where.rule, self, holds)
        second = evaluate(no)
        return (
            tuple(map(choose, first, second)) if isinstance(first, tuple) else choose(first, second)
        )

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
        if max(value.shape, default=1) > 1:
            raise TypeError(f"a condition must be a scalar, not {value}: use tl.where or a mask")
        return self.fork(
            converted(self, item.rule(self, value) if value.shape else value, dtypes.int1).number
        )

    def _ifexp(self, node: ast.IfExp) -> Any:
        if self.per_element:
            return self._chosen(node.test, self.visit, node.body, node.orelse)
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
