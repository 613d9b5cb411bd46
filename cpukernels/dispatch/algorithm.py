"""Algorithms, what they propose for a problem, and the choice among them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from cpukernels.dispatch.cost import threads_for
from cpukernels.dispatch.settings import Settings
from cpukernels.runtime.arrays import Result
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.workspace import Workspace


class Problem(Protocol):
    """A call's checked arguments, without the data. Each family has its own kind."""

    @property
    def results(self) -> tuple[Result, ...]: ...
    @property
    def exotic(self) -> bool:
        """Whether it has a dtype that only NumPy knows."""

    @property
    def flops(self) -> int: ...
    @property
    def bytes(self) -> int:
        """The least traffic: each operand and result once."""


class Hosted:
    """Python around launches, which runs as `function(*parts, *arrays)`.

    A part is a constant, a number, a launch, another `Hosted`, or a tuple of those. The launches
    arrive as functions. Whatever follows from the shapes has to be a part, since a recorded plan
    can fill in no other number: so `function` is no closure.
    """

    def __init__(self, function: Callable[..., Any], *parts: Any) -> None:
        assert function.__closure__ is None
        self.function, self.parts = function, parts


P = TypeVar("P", bound=Problem)
# What runs a call. A plain function, such as NumPy's, is planned anew for each shape.
Run = Launch | Hosted | Callable[..., Any]


@dataclass
class Schedule:
    """How an algorithm would run a problem. Making one compiles nothing.

    `bind(threads)` gives a launch on the inputs and then the results. It may cut the work by
    the number of threads only in ways that change no bit of the result.
    """

    cost: float
    bind: Callable[[int], Run]
    workspace: Workspace = field(default_factory=Workspace)
    tasks: int = 1  # the most threads that the work can be shared among
    layout: Mapping[str, Any] = field(default_factory=dict)

    def launch(self, threads: int) -> Launch:
        """`bind`, for a schedule that is to be a step of another's launch."""
        launch = self.bind(threads)
        assert isinstance(launch, Launch)
        return launch


def always(problem: Any) -> None:
    """The predicate of an algorithm that is always legal."""


@dataclass(frozen=True)
class Algorithm(Generic[P]):
    """One row of a family's table."""

    name: str
    schedule: Callable[[P, Settings], Schedule]
    legal: Callable[[P], str | None] = always  # gives the reason if it is not
    reproducible: bool = True  # whether it keeps the order of summation that the mode fixes
    reference: bool = False  # whether it is for teaching and testing, and so the last resort
    by_name: bool = False  # whether it runs only if `algo` names it, as a rung of a ladder does


def numpy_fallback(bind: Callable[[P], Run], also: type | tuple[()] = ()) -> Algorithm[P]:
    """The algorithm `numpy`: legal for exotic dtypes, for which nothing else is.

    For a problem of the class `also`, it is the last resort.
    """

    def legal(problem: P) -> str | None:
        return (
            None if problem.exotic or isinstance(problem, also) else "it is only for exotic dtypes"
        )

    def schedule(problem: P, settings: Settings) -> Schedule:
        return Schedule(problem.flops, lambda _: bind(problem))

    return Algorithm("numpy", schedule, legal, reference=True)


@dataclass(frozen=True)
class Plan:
    """What a call would do; see `explain`.

    Attributes
    ----------
    op, algo : str
        The operator, and the algorithm that would run.
    layout : dict
        The register tile, cache blocks and packing that it would use.
    candidates : dict
        For each algorithm, its estimated cost in cycles of one core, or why it is illegal.
    flops, bytes : int
        The arithmetic, and the bytes of the operands and the result.
    workspace : int
        Bytes needed beyond those, over all threads.
    threads : int
        How many would share the work.
    tuned : bool
        Whether the choice comes from stored timings rather than the cost model.
    """

    op: str
    algo: str
    layout: dict[str, Any]
    candidates: dict[str, float | str]
    flops: int
    bytes: int
    workspace: int
    threads: int
    tuned: bool = False

    def __repr__(self) -> str:
        layout = ", ".join(f"{key}={value}" for key, value in self.layout.items())
        lines = [
            f"{self.op}: {self.algo} on {self.threads} thread{'s' * (self.threads > 1)}",
            f"  layout      {layout or 'none'}",
            f"  work        {self.flops:,} flops, {self.bytes:,} bytes",
            f"  workspace   {self.workspace:,} bytes",
            "  candidates  (estimated cycles on one core)",
        ]
        for name, cost in self.candidates.items():
            verdict = f"illegal: {cost}" if isinstance(cost, str) else f"{cost:,.0f}"
            lines.append(f"  {'*' if name == self.algo else ' '} {name:<12}{verdict}")
        return "\n".join(lines)


class IllegalError(ValueError):
    """The algorithm that was asked for, or every one, is illegal for a call."""


class Explained(Exception):
    """Carries a plan and its tuning's key out of the operator, in place of running it."""


def _propose(algorithm: Algorithm[P], problem: P, settings: Settings) -> Schedule | str:
    if problem.exotic and algorithm.name != "numpy":
        return "no kernel takes this dtype"
    if settings.reproducible and not algorithm.reproducible:
        return "mode='reproducible' fixes another order of summation"
    if reason := algorithm.legal(problem):
        return reason
    schedule = algorithm.schedule(problem, settings)
    need, limit = schedule.workspace.total(threads=1), settings.workspace_limit
    if limit is not None and need > limit:
        return f"it needs {need:,} bytes of workspace, and workspace_limit is {limit:,}"
    return schedule


def choose(
    op: str,
    table: Sequence[Algorithm[P]],
    problem: P,
    settings: Settings,
    algo: Any,
    threads: int,
) -> tuple[Plan, Schedule]:
    """The cheapest legal algorithm, or `algo`. The number of threads has no say in it."""
    proposals = {each.name: _propose(each, problem, settings) for each in table}
    legal = {name: each for name, each in proposals.items() if isinstance(each, Schedule)}
    references = {each.name for each in table if each.reference}
    defaults = [each.name for each in table if each.name in legal and not each.by_name]
    if algo is None and not defaults:
        reasons = "; ".join(f"{name}: {x}" for name, x in proposals.items() if name not in legal)
        raise IllegalError(f"{op}: no algorithm is legal for these arguments ({reasons})")
    if algo is None:
        algo = min(defaults, key=lambda name: (name in references, legal[name].cost))
    elif not isinstance(algo, str) or algo not in legal:
        known = isinstance(algo, str) and algo in proposals
        reason = f"is illegal here: {proposals[algo]}" if known else "is unknown"
        raise IllegalError(f"{op}: algo={algo!r} {reason}; legal: {', '.join(legal) or 'none'}")
    schedule = legal[algo]
    workspace = schedule.workspace
    threads = threads_for(schedule.cost, min(threads, schedule.tasks))
    if settings.workspace_limit is not None and workspace.per_thread:
        threads = min(
            threads, (settings.workspace_limit - workspace.shared) // workspace.per_thread
        )
    costs = {name: x if isinstance(x, str) else 1.0 * x.cost for name, x in proposals.items()}
    work = problem.flops, problem.bytes, workspace.total(threads)
    return Plan(op, algo, dict(schedule.layout), costs, *work, threads), schedule


def refusing(table: Iterable[Algorithm[Any]], reason: str) -> tuple[Algorithm[Any], ...]:
    """The same names, all illegal: for an operator whose arguments decide between two tables."""
    return tuple(replace(each, legal=lambda _: reason, reproducible=True) for each in table)


def only_for(kind: type, reason: str, *table: Algorithm[Any]) -> list[Algorithm[Any]]:
    """The same rows, for a table that also meets problems of another kind."""

    def legal(own: Callable[[Any], str | None], problem: Any) -> str | None:
        return own(problem) if type(problem) is kind else reason

    return [replace(each, legal=partial(legal, each.legal)) for each in table]


def function_of(run: Any, *, brief: bool = False) -> Any:
    """Give the quickest way to call a `Run` from Python. For `brief`, see `launcher`."""
    if isinstance(run, Launch):
        return run.builtin(brief=True) if brief else run.function
    if isinstance(run, Hosted):
        return partial(run.function, *function_of(run.parts))
    return tuple(map(function_of, run)) if type(run) is tuple else run
