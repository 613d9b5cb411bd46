"""The tables of a run of `cpukernels bench`, for the terminal and the page alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from cpukernels.bench.measure.case import OURS, geometric_mean, label
from cpukernels.bench.measure.conditions import pairs
from cpukernels.bench.measure.limits import Limits
from cpukernels.bench.measure.study import Study
from cpukernels.bench.report.regression import Change, key_of
from cpukernels.bench.report.saved import Key
from cpukernels.bench.report.tables import (
    Sheet,
    busy_warning,
    by_group,
    counted,
    duration,
    figure,
    threads_of_race,
    worst_ratio,
)
from cpukernels.tuning.timing import Timing

_BARS = "_.:-=+*#"
_ABOVE_THE_ROOF = (
    " Over 100% of the roofline, a kernel does less than its nominal work: it saves products"
    " (Winograd, int8), or finds repeated reads in a nearer cache."
)


def _times(ratio: float | None) -> str:
    return f"{figure(ratio)}x" if ratio else ""


def rate(study: Study, timing: Timing) -> tuple[float, str]:
    """A speed and its unit, that of what bounds the case."""
    if study.roofline and study.roofline.bound == "memory":
        return study.bytes / timing.seconds / 1e9, "GB/s"
    return study.flops / timing.seconds / 1e9, "GFLOP/s"


def _rate(study: Study, timing: Timing) -> str:
    value, unit = rate(study, timing)
    return f"{figure(value)} {unit}" if value else ""


def peers_of(study: Study) -> dict[str, Timing]:
    """The fastest first."""
    timings = study.measurement.timings
    names = sorted(timings.keys() - {OURS}, key=lambda name: timings[name].seconds)
    return {name: timings[name] for name in names}


def _warning(*studies: Study) -> str:
    return busy_warning(each.measurement.busy for each in studies)


def _speed(study: Study, narrow: bool) -> dict[str, str]:
    roof, peers = study.roofline, peers_of(study)
    what = f"{study.dtype}, {study.measurement.algo}"
    row = {
        "case": label(study.case)
        + " (busy)" * bool(study.measurement.busy)
        + f"\n  {what}" * narrow,
        "dtype, algo": "" if narrow else what,
        "ours": duration(study.ours.seconds),
        "spread": f"{study.ours.spread:.0%}",
        "peers": "\n".join(f"{name} {duration(each.seconds)}" for name, each in peers.items()),
        "ratio": _times(study.measurement.ratio),
        "speed": _rate(study, study.ours),
        "flop/B": figure(roof.intensity) if roof else "",
        "roofline": f"{roof.share:.0%} {roof.bound:<7}" if roof else "",
    }
    if narrow:  # the same figures, on more lines
        row["ours"] += f"\n+-{row['spread']}"
        intensity = f"{row['flop/B']} flop/B" if roof else ""
        row["speed"] = "\n".join((row["speed"], row["roofline"].rstrip(), intensity))
        row |= dict.fromkeys(("spread", "flop/B", "roofline"), "")
    return row


def _details(study: Study) -> dict[str, str]:
    phases = study.phases
    return {
        "case": label(study.case),
        "inputs": ", ".join(map(str, study.operands)),
        "layout": pairs(study.plan.layout, "=") if study.plan else "",
        "compile": duration(phases.compile) + "*" * (not phases.compiled),
        "first\nselection": duration(phases.first_selection),
        "warm\nselection": duration(phases.warm_selection),
        "kernel": duration(phases.kernel),
    }


class Entrant(NamedTuple):
    """One of those that raced on a case."""

    name: str
    timing: Timing
    kind: Literal["rung", "default", "yours", "peer"]

    def __str__(self) -> str:
        return self.name + f" ({self.kind})" * (self.kind != "rung")


def has_ladder(study: Study) -> bool:
    """Whether more than the default and the peers raced."""
    return bool(study.measurement.rungs or study.measurement.kernels)


def ladder_of(study: Study) -> list[Entrant]:
    """Our algorithms, `naive` and then from the slowest up; a user's kernels; and the peers."""
    result = study.measurement
    chosen = study.plan.algo if study.plan else OURS
    rungs = result.rungs or {chosen: study.ours}
    names = sorted(rungs, key=lambda name: (name != "naive", -rungs[name].seconds))
    return [
        *(Entrant(x, rungs[x], "default" if x == chosen else "rung") for x in names),
        *(Entrant(name, timing, "yours") for name, timing in result.kernels.items()),
        *(Entrant(name, timing, "peer") for name, timing in reversed(peers_of(study).items())),
    ]


def _ladder(study: Study) -> Sheet:
    entrants, share = ladder_of(study), study.roofline.share if study.roofline else 0
    first, default = entrants[0], next(x.timing for x in entrants if x.kind == "default")
    rows = [
        {
            "algo": str(x),
            "time": duration(x.timing.seconds),
            "spread": f"{x.timing.spread:.0%}",
            "speed": _rate(study, x.timing),
            "roofline": f"{share * study.ours.over(x.timing):.0%}" if share else "",
            f"over\n{first.name}": _times(first.timing.over(x.timing)) * (first.kind == "rung"),
            "of the\ndefault": f"{figure(100 * default.over(x.timing))}%",
        }
        for x in entrants
    ]
    note = f"Each result of yours is within the error bound of {study.op}."
    note *= bool(study.measurement.kernels)
    if study.measurement.threads > 1:
        note = f"{note} A plain @njit loop uses one thread: compare with --threads 1.".strip()
    return Sheet(f"Ladder of {label(study.case)}", rows, 1, note, _warning(study))


def _soaks(studies: Sequence[Study]) -> Iterator[dict[str, str]]:
    for study in studies:
        if soak := study.soak:
            best = min(each.seconds for each in soak.windows)
            heights = (round(best / each.seconds * (len(_BARS) - 1)) for each in soak.windows)
            clocks = soak.windows[0].mhz, soak.windows[-1].mhz
            yield {
                "case": label(study.case),
                "speed over time": "".join(_BARS[height] for height in heights),
                "at first": duration(soak.ends[0]),
                "at last": duration(soak.ends[1]),
                "slowdown": f"{soak.slowdown:+.0%}",
                "MHz": f"{clocks[0]} to {clocks[1]}" if all(clocks) else "",
                "memory": f"{soak.growth / 2**20:+.1f} MiB",
            }


def _crowds(studies: Sequence[Study]) -> Iterator[dict[str, str]]:
    for study in studies:
        for name, timing in study.crowd.timings.items() if study.crowd else ():
            alone = study.measurement.timings[name].seconds
            yield {
                "case": label(study.case) if name == OURS else "",
                "contender": name,
                "calls/s alone": figure(1 / alone),
                "calls/s together": figure(1 / timing.seconds),
                "gain": _times(alone / timing.seconds),
            }


def _groups(studies: Sequence[Study]) -> Iterator[dict[str, str]]:
    for (group, _), rows in by_group(each.measurement for each in studies).items():
        if len(rows) > 1 and (mean := geometric_mean(rows)):
            ratios = {"geometric mean": _times(mean), "worst": _times(worst_ratio(rows))}
            yield {"group": group, "cases": str(len(rows)), **ratios}


def _changes(studies: Sequence[Study], changes: Mapping[Key, Change]) -> Iterator[dict[str, str]]:
    for study in studies:
        if change := changes.get(key_of(study)):
            yield {
                "case": label(study.case),
                "verdict": change.verdict,
                "before": duration(change.before),
                "now": duration(change.after),
                "change": f"{change.after / change.before - 1:+.0%}",
                "noise": f"{change.noise:.0%}",
            }


def sheets(
    studies: Sequence[Study],
    changes: Mapping[Key, Change] | None = None,
    *,
    details: bool = True,
    groups: bool = True,
    ladders: bool = True,
    narrow: bool = False,
) -> list[Sheet]:
    """The tables that have rows, for each thread count."""
    found = []
    for threads in dict.fromkeys(each.measurement.threads for each in studies):
        some = [each for each in studies if each.measurement.threads == threads]
        on, mean = threads_of_race(threads), geometric_mean(each.measurement for each in some)
        note = f"The ratio is the best peer's time over ours: {_times(mean)} in the geometric mean."
        speeds = [_speed(each, narrow) for each in some]
        note = note if mean else "No installed peer has these operators."
        if any(each.roofline and each.roofline.share > 1.05 for each in some):
            note += _ABOVE_THE_ROOF
        found.append(Sheet(f"Speed on {on}", speeds, 2, note, _warning(*some)))
        found.append(Sheet(f"Ratios by group on {on}", list(_groups(some)) if groups else []))
        note = "* Nothing was compiled: the kernels were on disk, or loaded already."
        note *= not all(each.phases.compiled for each in some)
        found.append(Sheet("Where the time goes", list(map(_details, some)) * details, 3, note))
        found += [_ladder(each) for each in some if ladders and has_ladder(each)]
        found.append(Sheet("Soak", list(_soaks(some)), 2))
        callers = counted(some[0].crowd.callers, "caller") if some[0].crowd else ""
        found.append(Sheet(f"{callers} at once", list(_crowds(some)), 2))
        found.append(Sheet("Against the saved run", list(_changes(some, changes or {})), 2))
    return [each for each in found if each.rows]


def limits_sheet(limits: Sequence[Limits]) -> Sheet:
    """A column for each thread count."""

    def row(title: str, unit: str, rates: list[float]) -> dict[str, str]:
        counts = (counted(each.threads, "thread") for each in limits)
        figures = (f"{figure(each)} {unit:<7}" for each in rates)
        return {"limit": title} | dict(zip(counts, figures, strict=True))

    rows = [
        row(f"FMA peak, {x}", "GFLOP/s", [y.gflops[x] for y in limits]) for x in limits[0].gflops
    ]
    rows += [row(f"read from {x}", "GB/s", [y.gbytes[x] for y in limits]) for x in limits[0].gbytes]
    return Sheet("Measured limits", rows, warning=busy_warning(x.busy for x in limits))
