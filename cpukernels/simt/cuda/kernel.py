"""`cuda.jit`, and the ways to launch what it returns."""

import functools
import inspect
import itertools
import math
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, overload

from numba.core import types

from cpukernels.simt.analysis.counters import Counters
from cpukernels.simt.analysis.patterns import Patterns
from cpukernels.simt.analysis.races import Races
from cpukernels.simt.cuda import settings
from cpukernels.simt.cuda.arguments import Arguments, declared_type, numba_type_of, parameter
from cpukernels.simt.cuda.interpreter import Interpreter
from cpukernels.simt.engine.execution import execute
from cpukernels.simt.engine.launch import Launch
from cpukernels.simt.frontend.lowering import lower, result_of
from cpukernels.simt.hardware.device import DeviceLike, Dim3, find_device
from cpukernels.simt.hardware.occupancy import resident_blocks
from cpukernels.simt.ir.builder import Builder
from cpukernels.simt.ir.program import Number, Program
from cpukernels.simt.ir.promotion import numba_type, parse_signature
from cpukernels.simt.ir.registers import estimate_registers
from cpukernels.simt.report.report import KernelError, KernelWarning, Report

_OBSERVERS = Counters, Races, Patterns
# They steer Numba's compiler. But for a launch's bounds, the simulator sees nothing of that.
_IGNORED_OPTIONS = {
    *("inline", "forceinline", "debug", "opt", "lineinfo", "cache", "fastmath", "lto"),
    *("max_registers", "launch_bounds", "boundscheck", "nopython", "abi", "abi_info"),
}


def no_compiler(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError("the simulator runs a kernel's source, and makes no machine code")


class Kernel:
    """A kernel or a device function. It is lowered once for each combination of argument types."""

    _specialty: tuple[Any, ...] | None = None  # the types that `specialize` has chosen

    def __init__(self, function: Any, signatures: Sequence[Any] = (), **options: Any) -> None:
        function = getattr(function, "py_func", function)
        if not isinstance(function, FunctionType):
            raise TypeError(f"cuda.jit takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.py_func, self.targetoptions = function, options
        self.declared = [parse_signature(each) for each in signatures]
        self._programs: dict[Any, Program] = {}
        self._signature = inspect.signature(function, follow_wrapped=False)
        for kinds, result in [] if options.get("device") else self.declared:
            if result not in (None, types.void):
                raise TypeError("CUDA kernel must have void return type.")
            self._program(tuple(map(declared_type, kinds)), settings.current().device.warp_size)

    def _program(self, kinds: tuple[Any, ...], warp_size: int) -> Program:
        def arguments(b: Builder) -> list[Any]:
            b.program.warp_size = warp_size
            return [parameter(b, each) for each in kinds]

        if (kinds, warp_size) not in self._programs:
            self._programs[kinds, warp_size] = lower(self.py_func, arguments)
        return self._programs[kinds, warp_size]

    def _lowered(self, signature: Sequence[Any]) -> Program:
        return self._program(
            tuple(map(declared_type, signature)), settings.current().device.warp_size
        )

    @property
    def signatures(self) -> list[tuple[Any, ...]]:
        declared = [tuple(kinds) for kinds, _ in self.declared]
        return declared or [tuple(map(numba_type_of, kinds)) for kinds, _ in self._programs]

    @property
    def overloads(self) -> dict[Any, Any]:
        """For each signature, what `vectorize` and cooperative launches ask of it."""

        def most_blocks(kinds: Sequence[Any], blockdim: Any, dynsmemsize: int = 0) -> int:
            shared = self._lowered(kinds).bytes_in("shared") + dynsmemsize
            threads = math.prod(_dim3("blockdim", blockdim))
            return resident_blocks(threads, shared, settings.current().device)

        def result(kinds: Sequence[Any], declared: Any) -> Any:
            if declared is not None or not self.targetoptions.get("device"):
                return declared or types.void
            value = result_of(self, lambda b: [parameter(b, declared_type(x)) for x in kinds])
            return numba_type(value.dtype) if isinstance(value, Number) else types.void

        return {
            tuple(kinds): SimpleNamespace(
                signature=SimpleNamespace(args=kinds, return_type=result(kinds, declared)),
                max_cooperative_grid_blocks=functools.partial(most_blocks, kinds),
            )
            for kinds, declared in self.declared or [(each, None) for each in self.signatures]
        }

    def _resource(self, measure: Callable[[Program], int], signature: Any = None) -> Any:
        """A figure for one signature, for the specialised one, or a dictionary of it for all."""
        if signature is not None:
            return measure(self._lowered(parse_signature(signature)[0]))
        if self._specialty is not None:
            return measure(self._program(self._specialty, settings.current().device.warp_size))
        return {each: measure(self._lowered(each)) for each in self.signatures}

    get_regs_per_thread = functools.partialmethod(_resource, estimate_registers)
    get_shared_mem_per_block = functools.partialmethod(_resource, lambda x: x.bytes_in("shared"))
    get_local_mem_per_thread = functools.partialmethod(_resource, lambda x: x.bytes_in("local"))
    get_const_mem_size = functools.partialmethod(_resource, lambda x: x.bytes_in("constant"))

    def get_max_threads_per_block(self, signature: Any = None) -> Any:
        return self._resource(lambda program: self._most_threads(), signature)

    def _most_threads(self) -> int:
        bounds = (
            self.targetoptions.get("launch_bounds") or settings.current().device.threads_per_block
        )
        return bounds[0] if isinstance(bounds, tuple) else bounds

    @property
    def specialized(self) -> bool:
        return self._specialty is not None

    def _arguments(self, args: Sequence[Any]) -> Arguments:
        name = self.py_func.__name__
        try:
            self._signature.bind(*args)
            if not self.declared:
                return Arguments(args, None)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        fitting, reason = [], ""
        for kinds, _ in self.declared:
            try:
                fitting.append(Arguments(args, kinds))
            except TypeError as error:
                reason = str(error)
        if not fitting:
            raise TypeError(f"No matching definition of {name} for these arguments: {reason}")
        natural = Arguments(args, None).types if len(fitting) > 1 else ()
        return max(fitting, key=lambda each: sum(map(operator.eq, each.types, natural)))

    def __getitem__(self, configuration: Any) -> Callable[..., None]:
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ValueError("must specify at least the griddim and blockdim")
        return self.configure(*configuration)

    def configure(
        self, griddim: Any, blockdim: Any, stream: Any = 0, sharedmem: int = 0
    ) -> Callable[..., None]:
        grid, block = _dim3("griddim", griddim), _dim3("blockdim", blockdim)

        def launch(*args: Any) -> None:
            heed_findings(run(self, grid, block, *args, shared_bytes=sharedmem))

        return launch

    def forall(
        self, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0
    ) -> Callable[..., None]:
        """A launch of at least `ntasks` threads, in blocks of `tpb` or else 256."""
        if ntasks < 0:
            raise ValueError(f"Can't create ForAll with negative task count: {ntasks}")
        if ntasks == 0:
            return lambda *args: None
        return self.configure(-(-ntasks // (tpb or 256)), tpb or 256, stream, sharedmem)

    def specialize(self, *args: Any) -> "Kernel":
        """Lower the kernel for these arguments now."""
        special = object.__new__(Kernel)
        vars(special).update(vars(self), _specialty=(kinds := self._arguments(args).types))
        self._program(kinds, settings.current().device.warp_size)
        return special

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        name = self.py_func.__name__
        if self.targetoptions.get("device"):
            raise ValueError(f"{name} is a device function: only a kernel can call it")
        raise ValueError(
            f"Kernel launch configuration was not specified. Use {name}[grid, block](arguments)"
        )

    inspect_asm = inspect_llvm = inspect_sass = inspect_types = no_compiler

    def __reduce__(self) -> str:
        return self.py_func.__qualname__

    def __repr__(self) -> str:
        return f"<simulated kernel {self.py_func.__qualname__}>"


@overload
def jit(func_or_sig: Callable[..., Any], device: bool = False, **options: Any) -> Any: ...
@overload
def jit(func_or_sig: Any = None, device: bool = False, **options: Any) -> Callable[[Any], Any]: ...
def jit(func_or_sig: Any = None, device: bool = False, **options: Any) -> Any:
    """Make a kernel or a device function, as `numba.cuda.jit` does."""
    for name, value in options.items():
        if name not in _IGNORED_OPTIONS and value:
            raise NotImplementedError(f"the simulator does not support cuda.jit({name}=...)")
    if isinstance(func_or_sig, FunctionType) or hasattr(func_or_sig, "py_func"):
        return Kernel(func_or_sig, device=device, **options)
    given = [] if func_or_sig is None else [func_or_sig]
    signatures = func_or_sig if isinstance(func_or_sig, list) else given
    return lambda function: Kernel(function, signatures, device=device, **options)


def _dim3(name: str, sizes: Any) -> Dim3:
    items = list(sizes) if isinstance(sizes, tuple | list) else [sizes]
    if not 1 <= len(items) <= 3:
        raise ValueError(f"{name} must be a sequence of 1, 2 or 3 integers, got {items!r}")
    if not all(hasattr(each, "__index__") for each in items):
        raise _NotIntegersError(f"{name} must be a sequence of integers, got {items!r}")
    x, y, z = (*map(operator.index, items), 1, 1)[:3]
    return x, y, z


class _NotIntegersError(TypeError, ValueError):
    """Sizes that are no integers.

    Numba raises TypeError here, and any illegal configuration is a ValueError.
    """


def run(
    kernel: Any,
    grid: Any,
    block: Any,
    *args: Any,
    shared_bytes: int = 0,
    device: DeviceLike | None = None,
) -> Report:
    """Launch a kernel, and report its counters and its bugs instead of raising them.

    Parameters
    ----------
    kernel : function made by `cuda.jit`
    grid, block : int or tuple of up to three
    *args
        Host arrays are copied to the device and back.
    shared_bytes : int
        Dynamic shared memory for each block.
    device : str or path
        "h100", unless `config` has chosen another.

    Raises
    ------
    ValueError
        If the device would refuse the launch.

    Examples
    --------
    >>> from cpukernels import simt
    >>> from cpukernels.simt import cuda
    >>> @cuda.jit
    ... def every_other(out):
    ...     out[2 * cuda.grid(1)] = 1
    >>> simt.run(every_other, 1, 32, np.zeros(64, np.float32)).counters["global_store_sectors"]
    8
    """
    now = settings.current()
    chosen = find_device(now.device if device is None else device)
    if not isinstance(kernel, Kernel):
        kernel = Kernel(kernel)
    if kernel.targetoptions.get("device"):
        raise ValueError(f"{kernel.py_func.__name__} is a device function, and cannot be launched")
    grid, block = _dim3("griddim", grid), _dim3("blockdim", block)
    if not hasattr(shared_bytes, "__index__") or shared_bytes < 0:
        raise ValueError(f"shared_bytes is {shared_bytes!r}: expected a whole number from 0")
    if kernel.targetoptions.get("launch_bounds") and math.prod(block) > kernel._most_threads():
        raise ValueError(f"block is {block}: launch_bounds allows {kernel._most_threads()} threads")
    arguments = kernel._arguments(args)
    program = kernel._program(arguments.types, chosen.warp_size)
    launch = Launch(
        *(program, grid, block, arguments.values, arguments.buffers),
        shared_bytes=operator.index(shared_bytes),
        device=chosen,
        step_limit=now.step_limit,
        interpreter=Interpreter,
    )
    report = Report(**vars(execute(launch, (*_OBSERVERS, *now.observers))))
    arguments.copy_back(program.written)
    for reports in now.recorders:
        reports.append(report)
    return report


def heed_findings(report: Report) -> None:
    """Raise or warn after a plain launch. A warning names the line that launched."""
    on_finding = settings.current().on_finding
    if report.errors and on_finding == "raise":
        raise KernelError(report)
    if report.findings and on_finding != "ignore":
        modules = (
            x.f_globals.get("__name__", "") for x, _ in traceback.walk_stack(sys._getframe())
        )
        ours = itertools.takewhile(lambda name: name.startswith("cpukernels.simt."), modules)
        warnings.warn(str(KernelError(report)), KernelWarning, stacklevel=1 + len(list(ours)))
