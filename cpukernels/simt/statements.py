"""Lowering statements."""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

from cpukernels.simt.builder import constant, known
from cpukernels.simt.expressions import OPERATORS, Expressions, UnboundError
from cpukernels.simt.flow import Loop, Path
from cpukernels.simt.program import Compound, Number, describe


class Statements(Expressions):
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
            if isinstance(value, Compound):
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


def assigned_in(loop: ast.stmt) -> list[str]:
    names = (each for each in ast.walk(loop) if isinstance(each, ast.Name))
    return [each.id for each in names if isinstance(each.ctx, ast.Store)]
