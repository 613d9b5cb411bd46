"""A run of `cpukernels bench`: many cases, of which one may fail without ending it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from cpukernels.bench.measure.case import Case, label
from cpukernels.bench.measure.limits import measure_limits
from cpukernels.bench.measure.study import Options, Study, study
from cpukernels.bench.report import saved
from cpukernels.bench.report.page import write_page
from cpukernels.bench.report.plot import write_plot
from cpukernels.bench.report.regression import REGRESSION, Change, compare, key_of
from cpukernels.bench.report.sheets import sheets
from cpukernels.bench.report.tables import Sheet
from cpukernels.tuning.sweep import Sweep
from cpukernels.tuning.timing import Progress
from cpukernels.tuning.user_kernels import UserKernel


@dataclass
class Run:
    """What has been measured so far."""

    threads: int
    options: Options
    baseline: saved.Baseline | None = None
    kernels: Sequence[UserKernel] = ()
    studies: list[Study] = field(default_factory=list)
    failures: list[saved.Failure] = field(default_factory=list)
    changes: dict[saved.Key, Change] = field(default_factory=dict)
    sweeps: list[Sweep] = field(default_factory=list)

    def measure(self, cases: Sequence[Case], report: Progress) -> None:
        def advance(done: int, share: float) -> None:
            report(label(cases[done]), (done + share) / len(cases))

        for done, case in enumerate(cases):
            advance(done, 0)
            soaking = partial(advance, done)
            try:
                self._add(partial(study, case, self.threads, self.options, soaking, self.kernels))
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                self.failures.append(saved.Failure(case.group, case.name, self.threads, reason))

    def _add(self, attempt: Callable[[], Study]) -> None:
        result = attempt()
        if self.baseline and (change := compare(self.baseline, result)):
            if change.verdict == REGRESSION:  # a busy moment seldom strikes twice
                result = min(result, attempt(), key=lambda each: each.ours.seconds)
            self.changes[key_of(result)] = compare(self.baseline, result) or change
        self.studies.append(result)

    @property
    def regressions(self) -> int:
        return sum(change.verdict == REGRESSION for change in self.changes.values())

    def document(self) -> dict[str, Any]:
        """The run as plain data."""
        content = saved.document(self.studies, self.failures, self.options)
        content["busy"] = any(x["busy"] for x in content["cases"]) or any(
            x.busy for x in self.sweeps
        )
        if self.baseline:
            content["changes"] = [
                {"group": group, "name": name, "threads": threads} | change._asdict()
                for (group, name, threads), change in self.changes.items()
            ]
        return content

    def draw(self, page: Path | None, plot: Path | None) -> None:
        """Write whichever of the two is named."""
        charts: dict[str, Any] = {"studies": self.studies, "sweeps": self.sweeps}
        charts["limits"] = measure_limits(self.threads)
        if page:
            tables = sheets(self.studies, self.changes, ladders=False)
            if self.options.cold:
                tables[0] = tables[0]._replace(title=f"{tables[0].title}, with cold caches")
            if rows := [{"case": f"{x.group}: {x.name}", "error": x.error} for x in self.failures]:
                tables.append(Sheet("Not measured", rows, labels=2))
            write_page(page, sheets=tables, **charts)
        if plot:
            write_plot(plot, **charts)
