"""`explain`: running an operator only as far as its plan."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from cpukernels.dispatch.algorithm import Explained, Plan
from cpukernels.dispatch.family import Inputs, family_of
from cpukernels.dispatch.settings import changed_settings
from cpukernels.dispatch.tunings import Key
from cpukernels.jit.interrupts import uninterrupted


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """The `Plan` for `op(*args, **kwargs)`. Nothing is compiled, run or written.

    Examples
    --------
    >>> plan = ck.explain(ck.matmul, np.ones((1, 512)), np.ones((512, 512)))
    >>> plan.algo, plan.flops
    ('gemv', 524288)
    """
    return plan_and_key("explain", op, args, kwargs)[0]


def plan_and_key(
    caller: str, op: Callable[..., Any], args: Inputs, kwargs: Mapping[str, Any]
) -> tuple[Plan, Key | None]:
    """A call's plan, and the key under which a tuning for it is stored."""
    # Apart, since an operator that a signal's handler calls meanwhile must run.
    return uninterrupted(_stop_at_plan, family_of(op, caller).op, partial(op, *args, **kwargs))


def _stop_at_plan(name: str, call: Callable[[], Any]) -> tuple[Plan, Key | None]:
    try:
        with changed_settings(explaining=True):
            call()
    except Explained as explained:
        return explained.args[0], explained.args[1]
    raise AssertionError(f"{name} ran without asking for a plan")
