"""`tune`: climb from the default plan to a faster one, and store it if the gain is real.

    1. race the algorithms that the cost model does not rule out
    2. race halved and doubled cache blocks, and the packing switches, for as long as one gains
    3. race other register tiles, each of which must be compiled
    4. race the winner against the default afresh: the best of many noisy timings flatters

Timings are compared only within one race, since the clock speed drifts from one to the next. A
search ends, and stores nothing, when it finds the machine busy.
"""

import contextvars
import copy
import functools
import inspect
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Plan
from cpukernels.dispatch.explaining import explain, plan_and_key
from cpukernels.dispatch.family import family_of, forget_plans, public
from cpukernels.dispatch.layouts import SCHEMA, Layout, default_layout
from cpukernels.dispatch.settings import changed_settings, current_settings
from cpukernels.dispatch.tunings import Tuning, store
from cpukernels.runtime.options import real_number
from cpukernels.simd import TARGET
from cpukernels.tuning.calls import strided_copy
from cpukernels.tuning.timing import Progress, Timing, race, undisturbed

BUDGET = 5.0  # seconds
HOPELESS = 6  # times the least modelled cost: no model errs by so much
_GAIN = 1.03  # less is not worth a departure from the default
_ROUNDS, _FINAL_ROUNDS = 3, 9  # an equal rival wins 8 rounds of 9 once in 50 times
_SWITCHES, _BLOCKS = ("pack_a", "pack_b"), ("kc", "nc", "mc", "key_block", "query_block")


def steered(layout: Layout | None, function: Callable[[], Any]) -> Callable[[], Any]:
    """`function` under a layout, which also overrules any tuning. Entering it costs no time."""
    with changed_settings(chosen_layout=layout or current_settings().layout, logs=()):
        return functools.partial(contextvars.copy_context().run, function)


def _rehearsal(op: Callable[..., Any], args: Any, kwargs: Any) -> "functools.partial[Any]":
    """The call, with a copy of each argument that it may change."""
    bound = inspect.signature(op).bind(*args, **kwargs)
    arguments, in_place = bound.arguments, "out" not in bound.signature.parameters
    for name, x in arguments.items():
        x = x[0] if name == "out" and type(x) is tuple else x
        if name == "rng":
            arguments[name] = copy.deepcopy(x)
        elif hasattr(x, "__array_interface__") or hasattr(x, "__dlpack__"):
            array = np.asarray(x)
            if (in_place or name == "out") and array.flags.writeable:
                arguments[name] = strided_copy(array)
    return functools.partial(op, *bound.args, **{"algo": None} | bound.kwargs)


class Outcome(NamedTuple):
    """What a search found."""

    plan: Plan  # that calls use from now on
    default: Plan
    speedup: float  # in the final race; 1 if the default stays
    tried: int  # rivals of the default
    seconds: float  # of the budget
    file: Path | None
    busy: str | None = None  # the sign of other work that ended the search


class _Search:
    """The best candidate so far, and the time that is left."""

    def __init__(self, call: "functools.partial[Any]", budget: float, report: Progress) -> None:
        self._call, self._budget, self._report, self.spent = call, budget, report, 0.0
        layout = default_layout()
        plan = self.plan(Tuning(call.keywords["algo"], layout))
        self.default = self.best = Tuning(plan.algo, layout)
        self._threads = plan.threads
        self.busy: str | None = None
        self._seen, self.tried = {self._identity(self.default)}, 0
        run = self._runner(self.default)
        run()
        start = time.perf_counter()
        run()
        self._seconds = self.spent = time.perf_counter() - start

    def plan(self, candidate: Tuning) -> Plan:
        call = functools.partial(self._call, algo=candidate.algo)
        return steered(candidate.layout, lambda: explain(call.func, *call.args, **call.keywords))()

    def _runner(self, candidate: Tuning) -> Callable[[], Any]:
        return steered(candidate.layout, functools.partial(self._call, algo=candidate.algo))

    def _identity(self, candidate: Tuning) -> str | None:
        """Equal for layouts that differ only where this call does not look. None if illegal."""
        try:
            shown = self.plan(candidate).layout
        except ValueError:
            return None
        order = candidate.layout.get("matmul", "loop_order")  # a plan does not show it
        return repr((candidate.algo, shown, order))

    def _duration(self, contenders: int, rounds: int) -> float:
        """The seconds of a race. A turn takes some 25 ms, and two calls unless they are long."""
        turn = max(0.025, min(2 * self._seconds, 0.2), self._seconds)
        return contenders * (2 * self._seconds + rounds * turn)

    def _race(self, candidates: list[Tuning], rounds: int) -> list[Timing]:
        runners = {str(i): self._runner(each) for i, each in enumerate(candidates)}
        start = time.perf_counter()
        attempt = functools.partial(race, runners, rounds=rounds)
        timings, self.busy = undisturbed(attempt, self._threads)
        self.spent += time.perf_counter() - start
        return list(timings.values())

    def challenge(self, what: str, candidates: Iterable[Tuning], *, free: bool = False) -> bool:
        """Whether one of these takes the lead. Compiling them counts as time unless `free`."""
        rivals: list[Tuning] = []
        for candidate in candidates:
            needed = self._duration(len(rivals) + 2, _ROUNDS) + self._duration(2, _FINAL_ROUNDS)
            if self.busy or self.spent + needed > self._budget:
                break
            identity = self._identity(candidate)
            if identity and identity not in self._seen:
                self._seen.add(identity)
                self._report(what, self.spent / self._budget)
                start = time.perf_counter()
                self._runner(candidate)()
                self.spent += self._seconds if free else time.perf_counter() - start
                rivals.append(candidate)
        if not rivals:
            return False
        self.tried += len(rivals)
        leader, *timings = self._race([self.best, *rivals], _ROUNDS)
        gain, index = max((leader.over(each), i) for i, each in enumerate(timings))
        if gain > math.sqrt(_GAIN):
            self.best = rivals[index]
        return self.best is rivals[index]

    def confirm(self) -> tuple[Timing, Timing] | None:
        """The default's time and the best one's, if that wins beyond the noise."""
        if self.busy or self.best is self.default:
            return None
        self._report("the final race", self.spent / self._budget)
        default, best = self._race([self.default, self.best], _FINAL_ROUNDS)
        losses = sum(x <= y for x, y in zip(default.turns, best.turns, strict=True))
        return (default, best) if losses <= 1 and default.over(best) > _GAIN else None


def legal_costs(plan: Plan) -> dict[str, float]:
    """The modelled cost of each legal algorithm, the least first."""
    costs = {name: cost for name, cost in plan.candidates.items() if not isinstance(cost, str)}
    return {name: costs[name] for name in sorted(costs, key=costs.__getitem__)}


def _algorithms(op: Any, plan: Plan, layout: Layout) -> list[Tuning]:
    apart = {"numpy"} | {each.name for each in family_of(op, "tune").table if each.by_name}
    costs = {name: cost for name, cost in legal_costs(plan).items() if name not in apart}
    return [
        Tuning(x, layout) for x, cost in costs.items() if cost <= HOPELESS * min(costs.values())
    ]


def _neighbours(best: Tuning, shown: Mapping[str, Any], key: str) -> Iterator[Tuning]:
    """A key is tried in each section that has it: only the plan tells which one a call reads."""
    now = shown[key]
    values = [not now] if key in _SWITCHES else [max(now // 2, 1), min(2 * now, 1 << 20)]
    for section in (name for name in SCHEMA if key in SCHEMA[name]):
        yield from (Tuning(best.algo, best.layout.changed(section, **{key: x})) for x in values)


def _tiles(best: Tuning, shown: Mapping[str, Any]) -> Iterator[Tuning]:
    """Propose other register tiles.

    Beside the sums, registers hold a row of B and a broadcast. Each row needs a pointer too.
    """
    usual = best.layout.get("matmul", "nr_vectors")
    for vectors in (usual - 1, usual + 1):
        mr = min((TARGET.registers - 1 - vectors) // max(vectors, 1), 8)
        if 2 <= vectors <= 8 and mr * vectors >= 8:  # fewer sums would wait for one another
            yield Tuning(best.algo, best.layout.changed("matmul", mr=mr, nr_vectors=vectors))
    if "pack_b" in shown:
        yield Tuning(best.algo, best.layout.changed("matmul", loop_order="jr_ir"))


def search(
    op: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    budget: float = BUDGET,
    report: Progress = lambda doing, share: None,
) -> Outcome:
    """Tune one call, and store the winner or drop an earlier one."""
    if (budget := real_number("tune", "budget", budget)) <= 0:
        raise ValueError(f"tune: budget must be a positive number of seconds, got {budget:g}")
    default, key = steered(default_layout(), lambda: plan_and_key("tune", op, args, kwargs))()
    if key is None:
        why = "NumPy runs this call" if default.algo == "numpy" else "a fused function has no name"
        raise TypeError(f"tune: {why}, so there is nothing lasting to store a tuning under")
    if current_settings().reproducible:
        return Outcome(explain(op, *args, **kwargs), default, 1.0, 0, 0.0, None)

    s = _Search(_rehearsal(op, args, kwargs), budget, report)
    if kwargs.get("algo") is None:
        s.challenge("algorithms", _algorithms(op, default, s.best.layout), free=True)
    if given := current_settings().chosen_layout:
        s.challenge("the given layout", [Tuning(s.best.algo, given)], free=True)
    for name in (*_SWITCHES, *_BLOCKS):
        while name in (shown := s.plan(s.best).layout):
            if not s.challenge(name, _neighbours(s.best, shown, name), free=True):
                break
    s.challenge("register tiles", _tiles(s.best, s.plan(s.best).layout))

    file, speedup = None, 1.0
    if (final := s.confirm()) and not s.busy:
        speedup, (before, after) = final[0].over(final[1]), (each.seconds for each in final)
        times = {"seconds": float(f"{after:.3g}"), "default_seconds": float(f"{before:.3g}")}
        file = store().keep(key, s.best, {"default_algo": default.algo, **times})
    elif s.tried and not s.busy:
        store().drop(key)
    forget_plans(default.op)
    return Outcome(explain(op, *args, **kwargs), default, speedup, s.tried, s.spent, file, s.busy)


@public
def tune(op: Callable[..., Any], /, *args: Any, budget: float = BUDGET, **kwargs: Any) -> Plan:
    """Time algorithms and layouts for `op(*args, **kwargs)`, and store the winner.

    From then on, in this process and in those that start later, it serves each call with the same
    shapes, strides, dtypes, keywords, thread count and workspace limit on this CPU. A winner is
    kept only if it beats the default beyond the noise. No argument is changed.

    Parameters
    ----------
    op : function
        An operator, such as `matmul`.
    budget : float
        Seconds to search for. Compiling the algorithms on their first use comes on top.

    Returns
    -------
    Plan
        What such a call now does. `tuned` is False if the default stays.

    Warns
    -----
    RuntimeWarning
        If other programs disturbed the timings. Nothing is then stored or dropped.

    Notes
    -----
    A tuning may change the last bits of a result. `config(mode="reproducible")` ignores tunings,
    and `tune` does nothing under it. They lie in `CPUKERNELS_TUNING_DIR`, or else in the user's
    data folder.

    Examples
    --------
    >>> a = np.ones((40, 50), np.float32)
    >>> ck.tune(ck.matmul, a, a.T, budget=0.1).algo in ck.algorithms(ck.matmul)
    True
    """
    found = search(op, args, kwargs, budget)
    if found.busy:
        message = f"tune: nothing was stored, as the machine is busy: {found.busy}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return found.plan
