"""Carrying an operator's exception out of a `prange` loop, from whose workers Numba drops it.

A function with `parallel=True` that calls operators is rewritten:

    failure = new_failure()
    for i in prange(n):
        ck.softmax(x[i], _cpukernels_failure=failure)   # after an exception, notes its thread
    raise_failure(failure)
    return ...
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba.core import errors, ir, ir_utils
from numba.core.rewrites import Rewrite, register_rewrite
from numba.extending import register_jitable

from cpukernels.jit.frames import Pending
from cpukernels.jit.operators import FAILURE_KEYWORD, OperatorType


@register_jitable
def _new_failure():  # type: ignore[no-untyped-def]  # noqa: ANN202
    return np.zeros(1, np.int64)


@register_jitable
def _raise_failure(failure):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    if failure[0]:
        raise Pending(failure[0])


def _call(block: Any, target: Any, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """The statements of `target = function(*arguments)`."""
    loc = block.loc
    callee = block.scope.make_temp(loc)
    return [
        ir.Assign(ir.Global(function.__name__, function, loc), callee, loc),
        ir.Assign(ir.Expr.call(callee, list(arguments), (), loc), target, loc),
    ]


class _CarryFailures(Rewrite):
    def __init__(self, state: Any) -> None:
        self._state, self._calls = state, []
        # A function that is being inlined has a state without `lifted`, and may end up in a loop.
        if hasattr(state, "lifted") and state.flags.auto_parallel.enabled:
            blocks = state.func_ir.blocks.values()
            self._calls = [
                x for each in blocks for x in each.find_exprs("call") if self._is_ours(x)
            ]

    def _is_ours(self, call: Any) -> bool:
        with suppress(errors.NumbaError, ValueError):
            callee = self._state.func_ir.infer_constant(call.func)
            is_operator = isinstance(self._state.typingctx.resolve_value_type(callee), OperatorType)
            return is_operator and FAILURE_KEYWORD not in dict(call.kws)
        return False

    def match(self, _function: Any, block: Any, *_types: Any) -> bool:
        self._block = block
        return bool(self._calls)

    def apply(self) -> Any:
        """Change the whole function at once."""
        function = self._state.func_ir
        first = function.blocks[min(function.blocks)]
        failure = first.scope.redefine(FAILURE_KEYWORD, first.loc)
        start = len(function.arg_names)  # the statements that name the arguments come first
        first.body[start:start] = _call(first, failure, _new_failure)
        while self._calls:
            call = self._calls.pop()
            call.kws = [*call.kws, (FAILURE_KEYWORD, failure)]
        for block in function.blocks.values():
            if isinstance(block.terminator, ir.Return):
                unused = block.scope.make_temp(block.loc)
                block.body[-1:-1] = _call(block, unused, _raise_failure, failure)
        function._definitions = ir_utils.build_definitions(function.blocks)
        return self._block


def carry_failures() -> None:
    """Rewrite the functions that are compiled from now on."""
    register_rewrite("before-inference")(_CarryFailures)
