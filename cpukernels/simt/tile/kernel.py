"""`jit`, and launching what it returns. Each program is one lane of the engine."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from cpukernels.simt.analysis.races import Races
from cpukernels.simt.cuda import settings
from cpukernels.simt.cuda.kernel import heed_findings
from cpukernels.simt.engine.execution import execute
from cpukernels.simt.engine.launch import Launch
from cpukernels.simt.engine.result import Thread
from cpukernels.simt.hardware.device import Dim3
from cpukernels.simt.ir.program import Program
from cpukernels.simt.report.report import Report
from cpukernels.simt.tile.arguments import Arguments, Region, download, upload
from cpukernels.simt.tile.counters import TileCounters, TileReport
from cpukernels.simt.tile.lowering import lower

_BATCH_ELEMENTS = 2**17  # in the largest tile, over the programs that run together
# They steer Triton's compiler, and change nothing that the simulator can see.
_LAUNCH_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "debug"}
_JIT_OPTIONS = {"do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline"}
Heuristics = Mapping[str, Callable[[dict[str, Any]], Any]]


class _Program(Thread):
    def __str__(self) -> str:
        return f"program {self.block}"


class _TileLaunch(Launch):
    def __init__(self, program: Program, grid: Dim3, values: Any, regions: list[Region]) -> None:
        now, (x, y, z) = settings.current(), grid
        super().__init__(
            *(program, (x or 1, y or 1, z or 1), (1, 1, 1), values, [r.buffer for r in regions]),
            shared_bytes=0,
            device=now.device,
            step_limit=now.step_limit,
        )
        self.grid, self.blocks, self.regions = grid, math.prod(grid), regions  # it may be empty
        sizes = [math.prod(each.shape) for step in program.instructions() for each in step.targets]
        self.batch_blocks = max(1, _BATCH_ELEMENTS // max(sizes, default=1))

    def thread(self, number: int) -> Thread:
        return _Program(*super().thread(number))


class JITFunction:
    """A kernel or a device function, lowered once for each choice of types and constexprs."""

    def __init__(self, fn: Any, derived: Sequence[Heuristics] = ()) -> None:
        if not isinstance(fn, FunctionType):
            raise TypeError(f"jit takes a function, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.derived = fn, derived
        self.signature = inspect.signature(fn, follow_wrapped=False)
        if any(x.kind > x.POSITIONAL_OR_KEYWORD for x in self.signature.parameters.values()):
            raise TypeError(f"{fn.__name__}: a tile kernel has no * or ** among its parameters")
        self.programs: dict[Any, Program] = {}

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every parameter's value, in order."""
        names = self.signature.parameters
        for table in self.derived:
            for name, derive in table.items():
                kwargs = kwargs | {name: derive(dict(zip(names, args, strict=False)) | kwargs)}
        own = {k: v for k, v in kwargs.items() if k in names or k not in _LAUNCH_OPTIONS}
        bound = self.signature.bind(*args, **own)
        bound.apply_defaults()
        return dict(bound.arguments)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            heed_findings(run(self, grid, *args, **kwargs))

        return launch

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"outside a kernel, launch it as {self.fn.__name__}[grid](arguments)")

    def __reduce__(self) -> str:
        return self.fn.__qualname__

    def __repr__(self) -> str:
        return f"<tile kernel {self.fn.__qualname__}>"


def jit(fn: Any = None, **options: Any) -> Any:
    """Make a kernel or a device function, as `triton.jit` does."""
    if unknown := options.keys() - _JIT_OPTIONS:
        raise TypeError(f"the simulator does not support jit({min(unknown)}=...)")
    return JITFunction if fn is None else JITFunction(fn)


def heuristics(values: Heuristics) -> Callable[[JITFunction], JITFunction]:
    """Compute some arguments from the others, each by a function of a dictionary of them."""
    return lambda kernel: JITFunction(kernel.fn, [values, *kernel.derived])


@dataclass
class Config:
    """One choice of constexprs for `autotune`."""

    kwargs: dict[str, Any]
    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None


def autotune(configs: Sequence[Config], key: Any, **options: Any) -> Any:
    """Always the first configuration: the simulator has no times to compare."""
    if unknown := options.keys() - {"reset_to_zero", "restore_value", "warmup", "rep"}:
        raise TypeError(f"the simulator does not support autotune({min(unknown)}=...)")
    first = configs[0].kwargs if configs else {}
    return heuristics({name: functools.partial(_given, value) for name, value in first.items()})


def _given(value: Any, arguments: Any) -> Any:
    return value


def _sizes(grid: Any) -> Dim3:
    listed = isinstance(grid, tuple | list) and 1 <= len(grid) <= 3
    if not listed or not all(hasattr(each, "__index__") and each >= 0 for each in grid):
        raise ValueError(f"grid is {grid!r}: expected a tuple of one to three whole numbers")
    x, y, z = (*map(operator.index, grid), 1, 1)[:3]
    return x, y, z


def run(kernel: JITFunction, grid: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Launch a tile kernel, and report its counters and its bugs instead of raising them.

    Parameters
    ----------
    kernel : function made by `jit`
    grid : tuple of up to three sizes, or a function from a dictionary of the arguments to one
    *args, **kwargs
        An array is passed as a pointer to its first element, and is changed in place.

    Examples
    --------
    >>> from cpukernels.simt import tile
    >>> @tile.jit
    ... def every_other(out, N: tile.constexpr):
    ...     tile.store(out + 2 * tile.arange(0, N), 1.0)
    >>> tile.run(every_other, (1,), np.zeros(64, np.float32), N=32).counters["global_store_sectors"]
    8
    """
    if not isinstance(kernel, JITFunction):
        raise TypeError(f"expected a kernel made by tile.jit, got {type(kernel).__name__}")
    taken, parameters = Arguments([], []), kernel.signature.parameters
    try:
        named = kernel.bind(args, kwargs)
        kinds = tuple(taken.take(k, v, parameters[k].annotation) for k, v in named.items())
    except TypeError as error:
        raise TypeError(f"{kernel.fn.__name__}: {error}") from None
    sizes = _sizes(grid(named) if callable(grid) else grid)
    if kinds not in kernel.programs:
        kernel.programs[kinds] = lower(kernel.fn, kinds)
    program, regions = kernel.programs[kinds], upload(taken.arrays)
    written = [each for number, each in enumerate(regions) if number in program.written]
    for each in written:
        if isinstance(each.array, np.ndarray) and not each.array.flags.writeable:
            raise ValueError(f"{kernel.fn.__name__} writes to {each.name}, which is read-only")
    launch = _TileLaunch(program, sizes, taken.values, regions)
    report = TileReport(**vars(execute(launch, (Races, TileCounters))))
    for each in written:
        download(each)
    for reports in settings.current().recorders:
        reports.append(report)
    return report
