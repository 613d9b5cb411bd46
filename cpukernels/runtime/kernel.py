"""`@kernel`: compiled loops that Python launches, with threads and workspace."""

from collections.abc import Callable, Iterable
from typing import Any, overload

from cpukernels.jit.compiled import Compiled, freeze
from cpukernels.runtime.launch import MOST_SLOTS, Launch, Step, arguments
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace

_NO_WORKSPACE = Workspace()


class Kernel(Compiled):
    """A function `(team, parameters, *spans)`, compiled by Numba in nopython mode.

    `parameters` is a named tuple of ints, floats, `Static`s, `Fn`s and tuples of these.
    """

    caller = "launcher"

    def bind(
        self,
        parameters: tuple[Any, ...],
        elements: Iterable[str],
        threads: int = 1,
        workspace: Workspace = _NO_WORKSPACE,
    ) -> Launch:
        """Compile the kernel and its routines. The launch takes an array for each element type."""
        (outline, frozen), spans = freeze(parameters), tuple(elements)
        assert len(spans) <= MOST_SLOTS
        entry = self._use(None, Team, outline, *spans)
        return Launch(Step(entry, frozen, tuple(arguments(len(spans))), threads, workspace))


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(*, fastmath: Iterable[str]) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(function: Any = None, /, *, fastmath: Iterable[str] = ()) -> Any:
    """Declare a `Kernel`, with the LLVM `fastmath` flags that it names and no more."""
    return Kernel(function) if function else lambda each: Kernel(each, fastmath)
