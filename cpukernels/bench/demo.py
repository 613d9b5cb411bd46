"""`make run`: a few products and a ragged workload, checked against NumPy and timed beside it."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from cpukernels.bench.cases.matmul import product_case
from cpukernels.bench.measure.case import OURS, Case, measure
from cpukernels.bench.ragged import ragged_case
from cpukernels.bench.report.tables import tables
from cpukernels.dispatch.settings import get_num_threads
from cpukernels.jit.compiled import compile_listeners
from cpukernels.runtime.machine import machine

_SHAPES = (
    (128, 128, 128),
    (512, 512, 512),
    (1024, 1024, 1024),
    (127, 131, 137),
    (128, 2304, 768),
    (1, 3072, 768),
    (8, 3072, 768),
    (100000, 16, 64),
)


def _cases() -> list[Case]:
    group = "matmul float32 (M x N x K)"
    cases = [product_case(group, "float32", size, with_torch=False) for size in _SHAPES]
    cases.append(product_case(group, "float32", (8, 8, 8), batch=1000, with_torch=False))
    cases.append(product_case("matmul float16", "float16", (256, 256, 256), with_torch=False))
    return [*cases, *(ragged_case(op, with_torch=False) for op in ("matmul", "softmax", "add"))]


def main() -> None:
    """A result that differs from NumPy's ends the run with an error."""
    console, threads, measurements = Console(), get_num_threads(), []
    console.print(str(machine()), highlight=False)
    console.print("Kernels are compiled on first use, and then kept on disk.")
    columns = SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True) as progress:
        cases = _cases()
        bar = progress.add_task("", total=len(cases))

        def announce(name: str) -> None:
            progress.update(bar, description=f"compiling {name}")
            if not console.is_terminal:
                console.print(f"compiling {name}")

        compile_listeners.append(announce)
        prepared = [(case, case.prepare(threads)) for case in cases]
        for _, contenders in prepared:
            contenders[OURS]()
            progress.advance(bar)
        compile_listeners.remove(announce)

    # The display's own thread would disturb the timings, so it is redrawn only between cases.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("", total=len(cases))
        for case, contenders in prepared:
            progress.update(bar, description=f"timing {case.name}", refresh=True)
            measurements.append(measure(case, contenders, threads, rounds=5))
            progress.advance(bar)
    console.print("", *tables(measurements))
    console.print("Every result agrees with NumPy's. The ratio is its time over ours.")


if __name__ == "__main__":
    main()
