"""A launch's result with its cost, its advice and its listing, and the error that carries it."""

import os
from typing import Any

from cpukernels.simt.analysis.advice import Advice, advise
from cpukernels.simt.analysis.cost import Cost, estimate
from cpukernels.simt.engine.result import Result
from cpukernels.simt.report.listing import as_text
from cpukernels.simt.report.page import fragment, save


class Report(Result):
    """The result of a launch.

    Attributes
    ----------
    counters : dict
        Name to total.
    lines : dict
        Line number to the counters of that line. A device function from another file counts
        at the line that calls it.
    findings : list of Finding
        Errors first. `errors` has only those.
    advice : list
        What to change, worst first. Each has `kind`, `line` and `message`.
    registers : int
        An estimate for each thread, unless `known_registers` is set to the compiler's count.
    occupancy : Occupancy
    cost : Cost
        The cost model's `microseconds`, `parts`, `bound` and `waves`.
    """

    def __repr__(self) -> str:
        name = self.program.function.__name__
        return f"<Report of {name}[{self.grid}, {self.block}]: {len(self.findings)} findings>"

    @property
    def cost(self) -> Cost:
        return estimate(self)

    @property
    def advice(self) -> list[Advice]:
        return advise(self)

    def __str__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return fragment(self)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs nothing else, with pictures of which lane touches what."""
        save(path, self.program.function.__name__, {"": self})


class KernelError(RuntimeError):
    """A launch had errors. They and its warnings are in `findings`, and the rest is in `report`."""

    def __init__(self, report: Report) -> None:
        super().__init__("\n".join(map(str, report.findings)))
        self.report, self.findings = report, report.findings

    def __reduce__(self) -> tuple[Any, ...]:
        return RuntimeError, self.args  # a report holds functions, which do not pickle


class KernelWarning(RuntimeWarning):
    """A launch had only warnings, or had errors under `config(on_finding="warn")`."""
