"""Running a ladder's rungs side by side."""

from collections import Counter
from dataclasses import dataclass

from cpukernels.simt.analysis import cost
from cpukernels.simt.cuda import settings
from cpukernels.simt.kernels.ladders import Ladder
from cpukernels.simt.report.report import Report


@dataclass(frozen=True)
class Result:
    """What one rung did. Counters and costs are summed over its launches."""

    reports: list[Report]
    is_right: bool
    counters: dict[str, int]
    microseconds: float  # its share of a launch that fills the device
    bound: str


def climb(ladder: Ladder, algo: str, size: int) -> Result:
    args = ladder.example(size)
    with settings.record() as reports:
        result = ladder.function(*args, algo=algo)
    counters: Counter[str] = Counter()
    bounds: dict[str, float] = {}
    for report in reports:
        counters.update(report.counters)
        each = cost.estimate(report, full=True)
        bounds[each.bound] = bounds.get(each.bound, 0) + each.microseconds
    is_right, bound = ladder.is_right(result, *args), max(bounds, key=bounds.__getitem__)
    return Result(reports, is_right, dict(counters), sum(bounds.values()), bound)
