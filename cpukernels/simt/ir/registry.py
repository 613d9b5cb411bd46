"""What a kernel may call.

A rule runs while lowering. It takes the builder and the call's arguments, emits instructions and
returns the result. It raises TypeError or ValueError to refuse, and lowering adds the source line.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cpukernels.simt.ir.builder import Compound, Rule, describe

# The rules for what exists outside kernels too: `operator.add`, `getattr`, `math.sin`, `range`.
RULES: dict[Any, Rule] = {}


def implements(*functions: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def invoke(rule: Rule, callee: Any, b: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a rule. If the arguments do not fit it, the error names what the kernel called."""
    try:
        return rule(b, *args, **kwargs)
    except TypeError:
        try:
            inspect.signature(rule).bind(b, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{describe(callee)}: {error}") from None
        raise


class Intrinsic:
    """Makes a rule into a function that only kernels can call."""

    def __init__(self, rule: Rule, name: str = "") -> None:
        self.rule, self.__name__, self.__doc__ = rule, name or rule.__name__, rule.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"{self.__name__} can be used only inside a kernel")

    def __repr__(self) -> str:
        return f"<intrinsic {self.__name__}>"


class Register(Intrinsic):
    """An intrinsic that is read rather than called, such as `laneid`."""


@dataclass(frozen=True)
class Method(Compound):
    """A rule with its first argument given."""

    rule: Rule
    owner: Any

    def call(self, b: Any, *args: Any, **kwargs: Any) -> Any:
        return self.rule(b, self.owner, *args, **kwargs)
