"""`triton.testing`. Its times are the simulator's, and say nothing about a GPU's."""

import csv
import dataclasses
import importlib
import io
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cpukernels.files import write_atomically
from cpukernels.simt.cuda import settings
from cpukernels.simt.cuda.borrowing import is_tensor
from cpukernels.simt.engine.observer import Observer


def do_bench(
    fn: Callable[[], Any],
    warmup: int = 25,
    rep: int = 100,
    grad_to_none: Any = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The milliseconds of one call, which is all that is made."""
    if return_mode not in ("min", "max", "mean", "median", "all"):
        raise ValueError(f"return_mode is {return_mode!r}: expected min, max, mean, median or all")
    for each in grad_to_none or ():
        each.grad = None
    start = time.perf_counter()
    fn()
    taken = 1e3 * (time.perf_counter() - start)
    if quantiles is not None:
        return [taken] * len(quantiles) if len(quantiles) > 1 else taken
    return [taken] if return_mode == "all" else taken


def do_bench_cudagraph(fn: Callable[[], Any], rep: int = 20, *args: Any, **kwargs: Any) -> Any:
    return do_bench(fn, 0, rep, *args, **kwargs)


def assert_close(x: Any, y: Any, atol: Any = None, rtol: Any = None, err_msg: str = "") -> None:
    """A tolerance may be a function of the dtype. The defaults are 0.01 and 0."""
    absolute, relative = (each(x.dtype) if callable(each) else each for each in (atol, rtol))
    x, y = (each.detach().cpu().double().numpy() if is_tensor(each) else each for each in (x, y))
    absolute = 1e-2 if absolute is None else absolute
    np.testing.assert_allclose(x, y, relative or 0, absolute, err_msg=err_msg)


def get_dram_gbps(device: Any = None) -> float:
    return settings.current().device.memory_gb_per_s


@dataclasses.dataclass
class Benchmark:
    """A sweep for `perf_report`: a row for each of `x_vals`, and a column for each `line_vals`."""

    x_names: list[str]
    x_vals: list[Any]
    line_arg: str
    line_vals: list[Any]
    line_names: list[str]
    plot_name: str
    args: dict[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Any = None


class _OutOfTimeError(BaseException):
    """Ends a sweep. It is no `Exception`, so that the program's own handlers let it pass."""


@dataclasses.dataclass
class Mark:
    """A function with its sweeps.

    They are sized for a GPU and could take days here, so they end after `benchmark_seconds`.
    """

    fn: Callable[..., Any]
    benchmarks: Benchmark | list[Benchmark]

    def _rows(
        self, bench: Benchmark, deadline: float, extra: dict[str, Any]
    ) -> Iterator[list[Any]]:
        class Deadline(Observer):
            def visit(self, group: Any, block: Any) -> None:
                if time.process_time() >= deadline:
                    raise _OutOfTimeError

        def measure(**given: Any) -> float:
            if time.process_time() >= deadline:
                return math.nan
            try:
                with settings.using(dataclasses.replace(settings.current(), observers=(Deadline,))):
                    result = self.fn(**given, **bench.args, **extra)
            except _OutOfTimeError:
                return math.nan
            return result[0] if isinstance(result, tuple | list) else result

        for x in bench.x_vals:
            xs = list(x) if isinstance(x, tuple | list) else [x] * len(bench.x_names)
            point = dict(zip(bench.x_names, xs, strict=True))
            yield [*xs, *(measure(**point, **{bench.line_arg: y}) for y in bench.line_vals)]

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str = "",
        return_df: bool = False,
        diff_col: bool = False,
        save_precision: int = 6,
        **extra: Any,
    ) -> Any:
        """Run the sweeps. A point that there was no time for is NaN, and no plot is drawn."""
        seconds, frames = settings.current().benchmark_seconds, []
        deadline = time.process_time() + seconds
        benches = [self.benchmarks] if isinstance(self.benchmarks, Benchmark) else self.benchmarks
        for bench in benches:
            names, rows = (
                [*bench.x_names, *bench.line_names],
                list(self._rows(bench, deadline, extra)),
            )
            done = [row for row in rows if all(x == x for x in row)]
            if print_data or len(done) < len(rows):
                print(
                    f"{bench.plot_name}: {len(done)} of {len(rows)} rows, by the simulator's clock"
                )
            for row in [names, *done] if print_data and done else ():
                print(*(f"{x:>14.6g}" if isinstance(x, float) else f"{x!s:>14}" for x in row))
            if save_path:
                Path(save_path).mkdir(parents=True, exist_ok=True)
                csv.writer(text := io.StringIO()).writerows([names, *rows])
                write_atomically(
                    Path(save_path, f"{bench.plot_name}.csv"), text.getvalue().encode()
                )
            if return_df:
                frames.append(importlib.import_module("pandas").DataFrame(rows, columns=names))
        if time.process_time() >= deadline:
            print(f"The simulator ends sweeps after {seconds:g} s: see benchmark_seconds.")
        if return_df:
            return frames if benches is self.benchmarks else frames[0]
        return None


def perf_report(benchmarks: Benchmark | list[Benchmark]) -> Callable[[Callable[..., Any]], Mark]:
    return lambda fn: Mark(fn, benchmarks)
