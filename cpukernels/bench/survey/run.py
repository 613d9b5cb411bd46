"""Racing the random calls, and the tables of the outcome."""

import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Measurement, agree, everyone_on
from cpukernels.bench.measure.peers import contenders_for, tolerance_for
from cpukernels.bench.measure.study import operand_of
from cpukernels.bench.report.tables import Sheet, busy_warning, counted, duration, threads_of_race
from cpukernels.bench.survey.calls import random_call
from cpukernels.tuning.calls import Call
from cpukernels.tuning.timing import race, why_busy

_LEVEL, _CLIFF = 0.9, 0.5  # the ratios that the summary counts from
_QUICK_TURN = 0.002  # seconds
_SHOWN = 40
# These write to an argument, draw at random, or may order ties or lay out bytes as they like.
_NOT_COMPARED = ["scatter", "scatter_along_axis", "paged_append", "sample", "partition", "quantize"]
_VALUES_FIRST = "topk", "moe_route"


class Outcome(NamedTuple):
    """One call's race. It has no `peer` if none is installed, or none gives our result."""

    number: int
    op: str
    call: str
    algo: str
    seconds: float
    peer: str | None
    ratio: float | None
    busy: str | None  # a sign that other work disturbed the race


def _describe(call: Call) -> str:
    def text(x: Any) -> str:
        if not (operand := operand_of(x)):
            return str(x)
        if isinstance(x, np.ndarray) and operand.order != "C":
            operand = operand._replace(
                order=f"strides {':'.join(str(s // x.itemsize) for s in x.strides)}"
            )
        return f"{operand.dtype} {operand}"

    return ", ".join([*map(text, call.args), *(f"{k}={text(x)}" for k, x in call.kwargs.items())])


def race_call(number: int, call: Call, threads: int, rounds: int) -> Outcome:
    """Race a call against each peer that agrees with it. A close race or a loss is run longer."""
    case = Case("survey", _describe(call), partial(contenders_for, call), op=call.op.__name__)
    with everyone_on(threads), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        contenders = dict(case.prepare(threads))
        ours, part = contenders[OURS](), slice(1 if case.op in _VALUES_FIRST else None)
        for name in contenders.keys() - {OURS} if case.op not in _NOT_COMPARED else ():
            results = (x[part] if isinstance(x, tuple) else x for x in (ours, contenders[name]()))
            if not agree(next(results), next(results), tolerance_for(call)):
                del contenders[name]
        timings = race(contenders, rounds=1, threaded=threads > 1, turn=_QUICK_TURN)
        found = Measurement(case, threads, call.plan().algo, timings)
        if found.best_peer and (found.ratio or 0) < 1.5:
            close = {x: contenders[x] for x in timings if timings[x].over(timings[OURS]) < 2}
            timings = race(close, rounds=rounds, threaded=threads > 1, turn=_QUICK_TURN)
            found = Measurement(case, threads, found.algo, timings)
    seconds, busy = timings[OURS].seconds, why_busy(timings, threads, cold=True)
    return Outcome(
        number, case.op, case.name, found.algo, seconds, found.best_peer, found.ratio, busy
    )


def survey(
    ops: Sequence[str], count: int, seed: int, threads: int, rounds: int
) -> Iterator[Outcome]:
    """Take the operators in turn. A call depends on its operator, its turn and the seed."""
    for number in range(count):
        turn, place = divmod(number, len(ops))
        call = random_call(ops[place], seed, turn, *ops[place].encode())
        yield race_call(turn, call, threads, rounds)


def worst_first(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Sort by ratio, with the calls that had no peer last."""
    return sorted(outcomes, key=lambda each: each.ratio or np.inf)


def sheets(outcomes: Sequence[Outcome], threads: int) -> list[Sheet]:
    """Tabulate the worst calls, and the operators that have a call under `_LEVEL`."""
    raced = [(each, each.ratio) for each in worst_first(outcomes) if each.ratio]
    ratios, by_op = [ratio for _, ratio in raced], defaultdict(list)
    for each, ratio in raced:
        by_op[each.op].append(ratio)
    calls = [
        {"operator": x.op, "arguments": x.call, "algo": x.algo, "peer": x.peer or ""}
        | {"ours": duration(x.seconds), "ratio": f"{x.ratio:.2f}" if x.ratio else ""}
        for x in worst_first(outcomes)[:_SHOWN]
    ]
    operators = [
        {"operator": op, "calls": str(len(own)), "worst": f"{own[0]:.2f}"}
        | {"geometric mean": f"{statistics.geometric_mean(own):.2f}"}
        for op, own in by_op.items()
        if own[0] < _LEVEL
    ]
    note = f"{counted(len(outcomes) - len(raced), 'call')} had no peer that gave our result."
    if ratios:
        level = sum(ratio >= _LEVEL for ratio in ratios) / len(ratios)
        note = (
            f"Of {counted(len(ratios), 'call')}, {level:.1%} are at or above {_LEVEL} and "
            f"{sum(ratio < _CLIFF for ratio in ratios)} under {_CLIFF}. The geometric mean is "
            f"{statistics.geometric_mean(ratios):.2f}. {note}"
        )
    title = f"The worst calls on {threads_of_race(threads)}: the best peer's time over ours"
    tables = (
        Sheet(f"Operators with a call under {_LEVEL}", operators),
        Sheet(title, calls, 4, note, busy_warning(each.busy for each in outcomes)),
    )
    return [each for each in tables if each.rows]
