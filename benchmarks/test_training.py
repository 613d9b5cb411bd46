"""Whole steps of training through `torch.compile`, against eager and Inductor."""

import sys

import numpy as np
import pytest

from cpukernels.bench.measure.case import OURS, Case, everyone_on, measure
from tests.support.checks import run_python

torch = pytest.importorskip("torch")
each_model = pytest.mark.parametrize("name", ["ResNet-18", "GPT", "MLP"])


def steps(name, *ways):
    from benchmarks.models.training import training_step

    torch.compiler.reset()
    return {OURS if how == "cpukernels" else how: training_step(name, how) for how in ways}


@each_model
def test_speed(note, pytestconfig, threads, name):
    with everyone_on(threads):  # Inductor compiles the number of threads in
        contenders = steps(name, "cpukernels", "eager", "inductor")
    case = Case("training", name, lambda _: contenders)
    found = measure(case, contenders, threads, pytestconfig.getoption("rounds"))
    each = ", ".join(f"{key} {1e3 * x.seconds:.0f}" for key, x in found.timings.items())
    note(f"Training {name}, threads={threads}: {found.ratio:.2f} (ms: {each})")


@each_model
def test_losses(note, name):
    ours, eager = (
        [step() for _ in range(20)] for step in steps(name, "cpukernels", "eager").values()
    )
    gap = np.abs(np.subtract(ours, eager)).max() / eager[0]
    note(f"Training {name}: a loss of {eager[0]:.3f} to {eager[-1]:.3f}, ours within {gap:.0e}")
    assert gap < 1e-3


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@each_model
def test_peak_memory(note, name):
    """In new processes, whose `malloc` gives each freed array back to the system."""
    script = "from benchmarks.models.training import peak_bytes; print(peak_bytes(%r, %r))"
    malloc = {
        "MALLOC_MMAP_THRESHOLD_": 65536,
        "MALLOC_MMAP_MAX_": 65536,
        "MALLOC_TRIM_THRESHOLD_": 0,
        "MKL_DISABLE_FAST_MM": 1,  # so that its workspace counts, as ours does
    }
    ours, eager = (
        int(run_python(script % (name, how), **malloc)) for how in ("cpukernels", "eager")
    )
    note(f"Training {name}: a step's peak is {ours / 1e6:.1f} MB, and eager's {eager / 1e6:.1f}")
