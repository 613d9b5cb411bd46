"""Choosing a block's shape: run each candidate, and rank them by the cost model."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cpukernels.simt.analysis.cost import Cost
from cpukernels.simt.cuda import settings
from cpukernels.simt.cuda.arguments import InOut
from cpukernels.simt.cuda.arrays import as_cuda_array, is_cuda_array
from cpukernels.simt.cuda.borrowing import is_tensor
from cpukernels.simt.cuda.kernel import run
from cpukernels.simt.hardware.device import DeviceLike, find_device
from cpukernels.simt.hardware.occupancy import Occupancy, occupancy
from cpukernels.simt.report.report import Report

Shape = int | tuple[int, ...]
_BLOCKS: dict[int, Sequence[Shape]] = {
    1: (32, 64, 128, 256, 512, 1024),
    2: ((32, 1), (8, 8), (32, 4), (16, 16), (32, 8), (8, 32), (128, 2), (32, 32)),
    3: ((32, 1, 1), (4, 4, 4), (32, 2, 2), (32, 4, 2), (16, 4, 4), (8, 8, 8), (32, 8, 4)),
}


@dataclass(frozen=True)
class Candidate:
    block: Shape
    grid: Shape
    cost: Cost
    occupancy: Occupancy
    report: Report = field(repr=False)


@dataclass(frozen=True, repr=False)
class Ranking:
    """`candidates`, best first, and the blocks that were `rejected`, each with the reason."""

    candidates: list[Candidate]
    rejected: dict[Shape, str]

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    def __repr__(self) -> str:
        rows = [f"{'block':<14}{'model, us':>10}{'occupancy':>11}{'waves':>8}  bound by"]
        rows += (
            f"{each.block!s:<14}{each.cost.microseconds:>10.2f}{each.occupancy.fraction:>11.0%}"
            f"{each.cost.waves:>8.2f}  {each.cost.bound}"
            for each in self.candidates
        )
        rows += (f"{block!s:<14}rejected: {reason}" for block, reason in self.rejected.items())
        return "\n".join(rows)


def _shape(name: str, given: Any) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not 1 <= len(sizes) <= 3 or not all(hasattr(n, "__index__") and n >= 1 for n in sizes):
        raise ValueError(f"autotune: {name} is {given!r}, expected one to three positive integers")
    return tuple(map(operator.index, sizes))


def _covering(threads: tuple[int, ...]) -> Callable[[Shape], Shape]:
    def grid(block: Shape) -> Shape:
        sizes = (*_shape("a block", block), 1, 1)
        if math.prod(sizes[len(threads) :]) > 1:
            raise ValueError(f"the block has more axes than the threads {threads}")
        counts = tuple(-(-n // size) for n, size in zip(threads, sizes, strict=False))
        return counts if len(counts) > 1 else counts[0]

    return grid


def _scratch(arg: Any, buffers: dict[int, Any]) -> Any:
    """An argument that a launch may spoil. A device array is used as it is, and restored."""
    if isinstance(arg, tuple):
        return getattr(arg, "_make", tuple)([_scratch(each, buffers) for each in arg])
    if isinstance(arg, InOut):
        return replace(arg, value=_scratch(arg.value, buffers))
    if is_tensor(arg) or is_cuda_array(arg):
        buffer = as_cuda_array(arg).gpu_data[0]
        buffers[id(buffer)] = buffer.checkpoint()
    return arg.copy("K") if isinstance(arg, np.ndarray | np.void) else arg


def _trial(kernel: Any, grid: Shape, block: Shape, args: tuple[Any, ...], **options: Any) -> Report:
    buffers: dict[int, Any] = {}
    try:
        return run(kernel, grid, block, *_scratch(args, buffers), **options)
    finally:
        for restore in buffers.values():
            restore()


def autotune(
    kernel: Any,
    threads: Shape | Callable[[Any], Shape],
    *args: Any,
    blocks: Iterable[Shape] | None = None,
    shared_bytes: int | Callable[[Any], int] = 0,
    registers: int | None = None,
    device: DeviceLike | None = None,
) -> Ranking:
    """Rank block shapes for a kernel by the cost model. The arguments are left as they were.

    Parameters
    ----------
    kernel : function made by `cuda.jit`
    threads : int, tuple or function
        The threads that the grid must cover, x first; or a function from a block to its grid.
    *args
        The kernel's, at the size that matters: a small grid leaves most of the device idle.
    blocks : iterable, optional
        The candidates. The default has as many axes as `threads`, and 32 to 1024 threads.
    shared_bytes : int or function
        Dynamic shared memory, or a function from a block to it.
    registers : int, optional
        The real count for each thread, in place of the estimate.
    device : str or path, optional

    Returns
    -------
    Ranking
        `best`, and `candidates`, each with `block`, `grid`, `cost`, `occupancy` and `report`.
        A block that the device refuses, or that has an error, is in `rejected` instead.

    Raises
    ------
    ValueError
        If all are rejected.

    Examples
    --------
    >>> from cpukernels import simt
    >>> from cpukernels.simt import cuda
    >>> @cuda.jit
    ... def clear(out):
    ...     x, y = cuda.grid(2)
    ...     out[y, x] = 0
    >>> out = np.ones((256, 256), np.float32)
    >>> simt.autotune(clear, (256, 256), out, blocks=[(1, 256), (32, 8)]).best.block
    (32, 8)
    """
    gpu = find_device(settings.current().device if device is None else device)
    grid_of = threads if callable(threads) else _covering(_shape("threads", threads))
    if blocks is None:
        blocks = _BLOCKS[1 if callable(threads) else len(_shape("threads", threads))]
    if not isinstance(blocks, Iterable) or not (shapes := [_shape("a block", x) for x in blocks]):
        raise ValueError(f"autotune: blocks is {blocks!r}, expected a list of at least one")
    if registers is not None:
        occupancy(1, registers, 0, gpu)  # refuses a bad count before anything runs
    ranking = Ranking([], {})
    for block in dict.fromkeys(shape if len(shape) > 1 else shape[0] for shape in shapes):
        try:
            grid = grid_of(block)
            nbytes = shared_bytes(block) if callable(shared_bytes) else shared_bytes
            report = _trial(kernel, grid, block, args, shared_bytes=nbytes, device=gpu)
        except ValueError as error:
            ranking.rejected[block] = str(error)
            continue
        report.known_registers = registers
        if report.errors:
            ranking.rejected[block] = f"{report.errors[0].kind} on line {report.errors[0].line}"
        elif not report.occupancy.blocks_per_sm:
            ranking.rejected[block] = f"it does not fit an SM's {report.occupancy.limiter}"
        else:
            ranking.candidates.append(Candidate(block, grid, report.cost, report.occupancy, report))
    if not ranking.candidates:
        reasons = "; ".join(f"{block}: {why}" for block, why in ranking.rejected.items())
        raise ValueError(f"autotune: every block was rejected. {reasons}")
    ranking.candidates.sort(key=lambda each: each.cost.microseconds)
    return ranking
