"""`explain`: running an operator only as far as its plan."""

from collections.abc import Callable, Mapping
from typing import Any

from cpukernels.dispatch.algorithm import Explained, Plan
from cpukernels.dispatch.family import Inputs, family_of
from cpukernels.dispatch.settings import changed_settings
from cpukernels.dispatch.tunings import Key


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
    family = family_of(op, caller)
    try:
        with changed_settings(explaining=True):
            op(*args, **kwargs)
    except Explained as explained:
        return explained.args[0], explained.args[1]
    raise AssertionError(f"{family.op} ran without asking for a plan")
