"""`jit`, and launching what it returns. Each program is one lane of the engine."""

import contextlib
import dataclasses
import functools
import inspect
import math
import operator
import sys
import textwrap
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from cpukernels.simt.analysis.races import Races
from cpukernels.simt.cuda import settings
from cpukernels.simt.cuda.kernel import heed_findings, no_compiler
from cpukernels.simt.engine.execution import execute
from cpukernels.simt.engine.launch import Launch
from cpukernels.simt.engine.result import Finding, Thread
from cpukernels.simt.frontend.source import definition
from cpukernels.simt.hardware.device import Dim3
from cpukernels.simt.ir.program import Program
from cpukernels.simt.report.report import Report
from cpukernels.simt.tile.arguments import Arguments, Regions, Static, download
from cpukernels.simt.tile.counters import TileCounters, TileReport
from cpukernels.simt.tile.lowering import lower

_BATCH_ELEMENTS = 2**17  # in the largest tile, over the programs that run together
# They steer Triton's compiler, and change nothing that the simulator can see.
_LAUNCH_OPTIONS = {
    *("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "debug", "extern_libs"),
    *("launch_cooperative_grid", "launch_pdl", "sanitize_overflow", "enable_reflect_ftz"),
    *("ptx_version", "ptx_options", "stream"),
}
_JIT_OPTIONS = {
    *(
        "do_not_specialize",
        "do_not_specialize_on_alignment",
        "debug",
        "noinline",
        "version",
        "repr",
    ),
    "launch_metadata",
}
_T = TypeVar("_T")


class Tuning(NamedTuple):
    """What the autotuner tells a launch."""

    findings: list[Finding]  # trials add theirs, and the launch that counts takes them all
    trial: str = ""  # the configuration, if this launch must leave memory as it was


class _Program(Thread):
    def __str__(self) -> str:
        return f"program {self.block}"


class _TileLaunch(Launch):
    def __init__(self, program: Program, grid: Dim3, values: Any, regions: Regions) -> None:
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


class KernelInterface(Generic[_T]):
    """What can be launched: a kernel, or one within `autotune` or `heuristics`."""

    fn: Any
    arg_names: list[str]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Launch on `grid=`, or with `warmup=True` only lower."""
        raise NotImplementedError

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> Any:
        return self.run(*args, grid=grid, warmup=True, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            compiled = self.run(*args, grid=grid, warmup=False, **kwargs)
            # Triton returns it. Under its own name the language does not, to keep prompts quiet.
            return compiled if sys.modules.get("triton") is sys.modules[__package__] else None

        return launch


@dataclasses.dataclass(repr=False)
class CompiledKernel:
    """A kernel with its types and constexprs chosen. It takes all arguments by position."""

    kernel: "JITFunction"
    program: Program
    constants: dict[str, Any]
    options: dict[str, Any]
    n_spills = 0

    def _init_handles(self) -> None:
        """Triton loads the machine code here, and programs call it before they read `n_regs`."""

    def _tile_bytes(self) -> int:
        """Those of the largest tile that is loaded."""
        loads = (step.targets[0] for step in self.program.instructions() if step.name == "load")
        return max((math.prod(each.shape) * each.dtype.itemsize for each in loads), default=4)

    @property
    def n_regs(self) -> int:
        """A rough guess, for programs that size their grid by it: room for two such tiles."""
        return min(16 + self._tile_bytes() // (64 * self.metadata.num_warps), 255)

    @property
    def metadata(self) -> Any:
        """`shared` is a rough guess too: one such tile, up to what every GPU has."""
        options = {"num_warps": 4, "num_stages": 3, "num_ctas": 1} | self.options
        shared = min(self._tile_bytes(), settings.current().device.static_shared_bytes)
        return SimpleNamespace(name=self.name, shared=shared, **options)

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    asm = property(no_compiler)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, stream: Any = None) -> None:
            left = self.kernel.arg_names[len(args) :]
            self.kernel[grid](*args, **{k: x for k, x in self.constants.items() if k in left})

        return launch


class JITFunction(KernelInterface[Any]):
    """A kernel or a device function, lowered once for each choice of types and constexprs."""

    def __init__(self, fn: Any) -> None:
        if not isinstance(fn, FunctionType):
            raise TypeError(f"jit takes a function, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.signature = fn, inspect.signature(fn, follow_wrapped=False)
        self.arg_names = list(self.signature.parameters)
        self.programs: dict[Any, Program] = {}

    @property
    def src(self) -> str:
        node, lines = definition(self.fn)
        return textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno])) + "\n"

    def run(
        self, *args: Any, grid: Any = None, warmup: bool = False, _tuning: Any = None, **kwargs: Any
    ) -> CompiledKernel:
        taken, parameters = Arguments([], []), self.signature.parameters
        options = {k: x for k, x in kwargs.items() if k in _LAUNCH_OPTIONS}
        try:
            if any(each.kind > each.POSITIONAL_OR_KEYWORD for each in parameters.values()):
                raise TypeError("a kernel has no * or ** among its parameters")
            own = {k: x for k, x in kwargs.items() if k in parameters or k not in options}
            (bound := self.signature.bind(*args, **own)).apply_defaults()
            named = dict(bound.arguments)
            kinds = tuple(taken.take(k, x, parameters[k].annotation) for k, x in named.items())
        except TypeError as error:
            raise TypeError(f"{self.fn.__name__}: {error}") from None
        if kinds not in self.programs:
            self.programs[kinds] = lower(self.fn, kinds)
        if not warmup:
            sizes = _sizes(grid(named) if callable(grid) else grid)
            _launch(self.programs[kinds], sizes, taken, _tuning or Tuning([]))
        constants = {k: x.value for k, x in zip(named, kinds, strict=True) if isinstance(x, Static)}
        return CompiledKernel(self, self.programs[kinds], constants, options)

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


def _launch(program: Program, grid: Dim3, taken: Arguments, tuning: Tuning) -> None:
    regions, now = Regions(taken.arrays), settings.current()
    written = [each for number, each in enumerate(regions) if {number, None} & program.written]
    for number, each in enumerate(regions):
        is_written = number in program.written and isinstance(each.array, np.ndarray)
        if is_written and not each.array.flags.writeable:
            raise ValueError(
                f"{program.function.__name__} writes to {each.name}, which is read-only"
            )
    launch = _TileLaunch(program, grid, taken.values, regions)
    with contextlib.ExitStack() as restore:
        if tuning.trial:
            regions.found = lambda region: restore.callback(region.buffer.checkpoint())
            for each in written:
                regions.found(each)
        report = TileReport(**vars(execute(launch, (Races, TileCounters, *now.observers))))
    own, earlier = (
        {(x.kind, x.sites) for x in each} for each in (report.findings, tuning.findings)
    )
    if tuning.trial:
        for finding in (each for each in report.findings if (each.kind, each.sites) not in earlier):
            finding.message += f", in autotune's configuration {tuning.trial}"
            tuning.findings.append(finding)
        return
    for each in written:
        download(each)
    report.findings += (each for each in tuning.findings if (each.kind, each.sites) not in own)
    for reports in now.recorders:
        reports.append(report)
    heed_findings(report)


def _sizes(grid: Any) -> Dim3:
    listed = isinstance(grid, tuple | list) and 1 <= len(grid) <= 3
    if not listed or not all(hasattr(each, "__index__") and each >= 0 for each in grid):
        raise ValueError(f"grid is {grid!r}: expected a tuple of one to three whole numbers")
    x, y, z = (*map(operator.index, grid), 1, 1)[:3]
    return x, y, z


def run(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Report:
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
    if not isinstance(kernel, KernelInterface):
        raise TypeError(f"expected a kernel made by tile.jit, got {type(kernel).__name__}")
    with settings.record() as reports, settings.config(on_finding="ignore"):
        kernel[grid](*args, **kwargs)
    return reports[-1]
