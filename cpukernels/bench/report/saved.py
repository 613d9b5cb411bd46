"""A run as JSON. Later releases must read what this writes: add keys, and change none."""

import datetime
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cpukernels.bench.measure.case import OURS, geometric_mean
from cpukernels.bench.measure.conditions import conditions
from cpukernels.bench.measure.study import Options, Study
from cpukernels.bench.report.tables import by_group, worst_ratio
from cpukernels.runtime.pool import check_threads
from cpukernels.tuning.timing import Timing

FORMAT, VERSION = "cpukernels.bench", 1
_LARGEST = 256 << 20  # bytes; the whole table takes about two megabytes

Key = tuple[str, str, int]  # a case's group and name, and the threads


class Failure(NamedTuple):
    """A case that could not be measured."""

    group: str
    name: str
    threads: int
    error: str


def _timings(timings: Any) -> dict[str, Any]:
    return {
        name: {"seconds": each.seconds, "spread": each.spread, "turns": each.turns}
        for name, each in timings.items()
    }


def as_text(content: dict[str, Any]) -> str:
    """A `document` as JSON. A layout may hold NumPy's numbers."""
    return json.dumps(content, indent=1, default=lambda x: getattr(x, "item", x.__str__)())


def _record(study: Study) -> dict[str, Any]:
    result, case, seconds = study.measurement, study.case, study.ours.seconds
    record = {
        "group": case.group,
        "name": case.name,
        "threads": result.threads,
        "op": study.op,
        "operands": [each._asdict() for each in study.operands],
        "dtype": study.dtype,
        "algo": result.algo,
        "layout": study.plan.layout if study.plan else {},
        "times": _timings(result.timings),
        "best_peer": result.best_peer,
        "ratio": result.ratio,
        "flops": study.flops,
        "bytes": study.bytes,
        "gflops": study.flops / seconds / 1e9,
        "gbytes": study.bytes / seconds / 1e9,
        "limit": case.limit,
        "share_of_limit": result.share,
        "roofline": study.roofline and study.roofline._asdict(),
        "phases": study.phases._asdict(),
        "busy": result.busy,
    }
    if result.rungs:
        record["ladder"] = _timings(result.rungs)
    if result.kernels:
        record["with"] = _timings(result.kernels)
    if soak := study.soak:
        windows = [each._asdict() for each in soak.windows]
        record["soak"] = {"slowdown": soak.slowdown, "growth": soak.growth, "windows": windows}
    if crowd := study.crowd:
        record["concurrent"] = {"callers": crowd.callers, "times": _timings(crowd.timings)}
    return record


def document(
    studies: Sequence[Study], failures: Sequence[Failure], options: Options
) -> dict[str, Any]:
    """What `--json` prints and `--save` writes."""
    groups = [
        {"group": group, "threads": threads, "cases": len(rows)}
        | {"geometric_mean": geometric_mean(rows), "worst": worst_ratio(rows)}
        for (group, threads), rows in by_group(each.measurement for each in studies).items()
    ]
    return {
        "format": FORMAT,
        "version": VERSION,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        **conditions(),
        "options": options._asdict(),
        "groups": groups,
        "cases": list(map(_record, studies)),
        "failures": [each._asdict() for each in failures],
    }


class Figures(NamedTuple):
    """What a comparison needs of one case."""

    timing: Timing
    share: float | None  # of the roofline


class Baseline(NamedTuple):
    """A saved run."""

    cases: dict[Key, Figures]
    cold: bool
    conditions: dict[str, Any]  # flat: "machine.cpu", "versions.numpy"
    busy: bool

    @property
    def names(self) -> set[tuple[str, str]]:
        return {key[:2] for key in self.cases}


def _positive(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"expected a positive number, got {value!r}")
    return float(value)


def _baseline(content: Any) -> Baseline:
    cases = {}
    for case in content["cases"]:
        first, *rest = map(_positive, case["times"][OURS]["turns"])
        share = _positive(case["roofline"]["share"]) if case["roofline"] else None
        if not (isinstance(case["group"], str) and isinstance(case["name"], str)):
            raise ValueError("a case's group and name must be text")
        key = case["group"], case["name"], check_threads(case["threads"], "threads")
        cases[key] = Figures(Timing([first, *rest]), share)
    cold, busy = bool(content["options"]["cold"]), bool(content.get("busy"))
    return Baseline(cases, cold, flat_conditions(content), busy)


def flat_conditions(content: dict[str, Any]) -> dict[str, Any]:
    """The machine, the versions and the environment of a `document`."""
    parts = "machine", "versions", "environment"
    return {f"{part}.{key}": value for part in parts for key, value in content[part].items()}


def load(path: Path) -> Baseline:
    """A file that this release or an earlier one saved."""
    with path.expanduser().open("rb") as file:
        raw = file.read(_LARGEST)
    try:
        content = json.loads(raw)  # also in UTF-16, as PowerShell redirects it
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by `cpukernels bench --save`")
    if (version := content.get("version")) != VERSION:
        raise ValueError(f"{path} has version {version!r}, and this release reads up to {VERSION}")
    try:
        return _baseline(content)
    except KeyError as error:
        raise ValueError(f"{path} is damaged: {error} is missing") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
