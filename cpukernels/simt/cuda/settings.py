"""What applies to the launches inside a `with` block, in this thread or task."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cpukernels.runtime.options import whole_between
from cpukernels.simt.hardware.device import DEVICES, Device, DeviceLike, find_device
from cpukernels.simt.report.report import Report


@dataclass(frozen=True)
class Settings:
    device: Device = DEVICES["h100"]
    step_limit: int = 2**17
    on_finding: str = "raise"
    benchmark_seconds: float = 10.0
    recorders: tuple[list[Report], ...] = ()
    observers: tuple[Any, ...] = ()  # of each launch, beside the usual ones


_settings = contextvars.ContextVar("simt", default=Settings())  # noqa: B039 (it is frozen)
current = _settings.get


@contextlib.contextmanager
def using(settings: Settings) -> Iterator[None]:
    token = _settings.set(settings)
    try:
        yield
    finally:
        _settings.reset(token)


def config(
    *,
    device: DeviceLike | None = None,
    step_limit: int | None = None,
    on_finding: str | None = None,
    benchmark_seconds: float | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Change how kernels run inside a `with` block.

    Parameters
    ----------
    device : str or path
        The GPU to simulate. The default is "h100".
    step_limit : int
        The trips that a `while` loop may make without any thread leaving it, before it is reported
        as endless. The default is 131,072.
    on_finding : {"raise", "warn", "ignore"}
        What `kernel[grid, block](...)` does about findings. The default is to raise `KernelError`
        for an error, and to warn of a warning.
    benchmark_seconds : float
        How long a sweep of `triton.testing.perf_report` may take. The default is 10.
    """
    settings = current()
    if device is not None:
        settings = replace(settings, device=find_device(device))
    if step_limit is not None:
        settings = replace(
            settings, step_limit=whole_between("config", "step_limit", step_limit, 1)
        )
    if on_finding is not None:
        if on_finding not in ("raise", "warn", "ignore"):
            raise ValueError(f"on_finding is {on_finding!r}: expected raise, warn or ignore")
        settings = replace(settings, on_finding=on_finding)
    if benchmark_seconds is not None:
        if not isinstance(benchmark_seconds, int | float) or not benchmark_seconds >= 0:
            raise ValueError(f"benchmark_seconds is {benchmark_seconds!r}: expected 0 or more")
        settings = replace(settings, benchmark_seconds=benchmark_seconds)
    return using(settings)


@contextlib.contextmanager
def record() -> Iterator[list[Report]]:
    """Collect a `Report` of every launch inside a `with` block, also of one that raises."""
    reports: list[Report] = []
    with using(replace(current(), recorders=(*current().recorders, reports))):
        yield reports
