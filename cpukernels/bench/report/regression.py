"""Whether a case has become slower than in a saved run."""

from typing import NamedTuple

from cpukernels.bench.measure.study import Study
from cpukernels.bench.report.saved import Baseline, Figures, Key

_LEAST_NOISE = 0.10  # two processes differ by this much, through where their pages happen to lie
REGRESSION = "regression"


class Change(NamedTuple):
    """One case, then and now."""

    before: float  # seconds
    after: float
    noise: float  # a share of the time
    verdict: str


def judge(old: Figures, new: Figures) -> Change:
    """A change counts if it exceeds the noise, and each slower turn misses the faster median.

    It is put down to the machine if the share of the roofline, whose limits raced too, has held.
    """
    noise = max(_LEAST_NOISE, old.timing.spread + new.timing.spread)
    before, after = old.timing.seconds, new.timing.seconds
    faster, slower = (old, new) if after > before else (new, old)
    beyond = slower.timing.seconds > (1 + noise) * faster.timing.seconds
    if not beyond or min(slower.timing.turns) <= faster.timing.seconds:
        verdict = "within noise"
    elif faster.share and slower.share and faster.share <= (1 + noise) * slower.share:
        verdict = "the machine is " + ("slower" if after > before else "faster")
    else:
        verdict = REGRESSION if after > before else "faster"
    return Change(before, after, noise, verdict)


def key_of(study: Study) -> Key:
    """Where a saved run has this case."""
    return study.case.group, study.case.name, study.measurement.threads


def compare(baseline: Baseline, study: Study) -> Change | None:
    """Compare a case with the saved run. None if that lacks it."""
    old = baseline.cases.get(key_of(study))
    share = study.roofline.share if study.roofline else None
    return judge(old, Figures(study.ours, share)) if old else None
