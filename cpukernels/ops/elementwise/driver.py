"""The loops around every elementwise routine: outer axes, blocks, threads and buffers.

They see only bytes, and so are compiled once for all formulas and dtypes.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.jit.compiled import Fn, load_record, records, store_record
from cpukernels.loops.axes import Axis, axes_table, line_of, locate, matrices
from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.staging import Arena, Staged, in_buffer, stage
from cpukernels.loops.tasks import (
    Tiling,
    block_count,
    block_of,
    parallel_range,
    task_count,
    tiling_of,
)
from cpukernels.ops.elementwise.plan import MAX_OPERANDS, Map
from cpukernels.ops.elementwise.program import NEGATIVE_POWER, Program, signed_exponents
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import ADDRESSES, STATUS, Launch, arguments, sequence
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    Span,
    address_of,
    cdiv,
    inline,
    minimum,
    round_up,
    span_at,
    stack,
    traced,
    view,
)

_MATRIX_WORDS = 3 * MAX_OPERANDS
_LEAST_TASK = 4096  # elements
_BYTES_PER_CYCLE = 16  # from L2 or L3


class MapBlock(Fn):
    """Runs a program over a block. `operands` holds a `Matrix` for each input and result."""

    def __call__(self, rows: int, columns: int, operands: Span, constants: Span) -> None: ...


@traced
def read_operands(program: Program, operands: Span) -> tuple[Matrix, ...]:
    """Load the inputs and results of a `MapBlock`."""
    return tuple(load_record(operands, k, Matrix) for k in range(len(program.operands)))


class MapParameters(NamedTuple):
    """How to cut the operands into blocks.

    Each operand has an address, a `Staged` and a table of axes of its own.
    """

    routine: MapBlock
    inputs: int
    operands: int
    table_words: int  # from one operand's axes to the next one's
    block_rows: int
    block_columns: int
    flat: int  # whether all operands are dense once buffered, so that a block is one long row
    whole: int = 0  # whether the operands are one block, which is used where it lies


@kernel
def map_blocks(
    team: Team, p: MapParameters, axes: Span, staged: Span, addresses: Span, constants: Span
) -> None:
    """Run the routine on every block of the operands."""
    if p.whole:  # the general way would be a tenth of a small call
        blocks = stack("int64", _MATRIX_WORDS)
        for k in range(p.operands):
            store_record(blocks, k, matrices(axes + k * p.table_words, (span_at(addresses[k]),))[0])
        p.routine(line_of(axes, 1)[0], line_of(axes, 0)[0], view(blocks, "uint8"), constants)
        return
    tiling = tiling_of(axes, p.block_rows, p.block_columns)
    parallel_range(
        team, block_count(tiling), _task, (p, tiling, axes, staged, addresses, constants)
    )


@inline
def _task(
    start: int,
    stop: int,
    workspace: Span,
    p: MapParameters,
    tiling: Tiling,
    axes: Span,
    staged: Span,
    addresses: Span,
    constants: Span,
) -> None:
    places, blocks = stack("int64", _MATRIX_WORDS), stack("int64", _MATRIX_WORDS)
    shape = 0, 0  # of the block before
    for block in range(start, stop):
        item, i, j, rows, columns = block_of(tiling, block)
        for k in range(p.operands):
            how, own_axes = load_record(staged, k, Staged), axes + k * p.table_words
            (whole,) = locate(own_axes, 2, item, matrices(own_axes, (span_at(addresses[k]),)))
            own = corner(whole, i, j)
            # A broadcast input's block may still be in its buffer, to a gain of 3 to 9 times.
            is_new = shape != (rows, columns) or address_of(own.data) != places[3 * k]
            if how.copy and k < p.inputs and is_new:
                how.copy(rows, columns, own, in_buffer(how.buffer, workspace))
            store_record(places, k, own)
            store_record(blocks, k, stage(how, own, workspace))
        shape = rows, columns
        height, width = (1, rows * columns) if p.flat else shape
        p.routine(height, width, view(blocks, "uint8"), constants)
        for k in range(p.inputs, p.operands):
            copy = load_record(staged, k, Staged).copy
            if copy:
                buffer, own = load_record(blocks, k, Matrix), load_record(places, k, Matrix)
                copy(rows, columns, buffer, own)


@MapBlock.routine()
def find_negative(element: str, rows: int, columns: int, operands: Span, status: Span) -> None:
    """Put a negative integer of the one operand, if it has any, in the status word."""
    x, least = load_record(operands, 0, Matrix), 0
    for i in range(rows):
        for j in range(columns):
            least = minimum(least, at(x, i, j, element)[0])
    if least < 0:
        view(status, "int64")[0] = least


def _bind(
    p: Map,
    parameters: MapParameters,
    first: int,
    staged: list[Staged],
    threads: int,
    workspace: Workspace,
) -> Launch:
    """Make the launch for the operands from `first` on. Its first argument holds the constants."""
    operands = range(first, first + len(staged))
    axes = [axes_table([Axis(n, (s[k],)) for n, s in p.axes]) for k in operands]
    parameters = parameters._replace(table_words=len(axes[0]))
    launch = map_blocks.bind(parameters, ("int64", "int64", "int64", "uint8"), threads, workspace)
    return launch.on(sum(axes, ()), records(staged), ADDRESSES.plus(8 * (1 + first)), *arguments(1))


def _exponent_checks(p: Map) -> list[Launch]:
    """The steps that refuse, as NumPy does, to raise an integer to a negative power."""

    def refuse(least: int, *_: Any) -> None:
        raise ValueError(f"{p.op}: {NEGATIVE_POWER}, got {least}")

    places, checks = p.program.places_of("input"), []
    for k in (places.index(each) for each in signed_exponents(p.program) if each in places):
        rows, columns = (max(axis.extent, 1) for axis in p.axes[-2:])
        parameters = MapParameters(
            find_negative.of(p.program.operands[k]), 1, 1, 0, rows, columns, False
        )
        checks.append(
            _bind(p, parameters, k, [Staged()], 1, Workspace()).on(STATUS).raising(refuse)
        )
    return checks


def schedule(
    p: Map,
    routine: MapBlock,
    cycles: float,
    copies: Mapping[int, CopyBlock] | None = None,
    block: tuple[int, int] | None = None,
    flat: bool = False,
) -> Schedule:
    """Run a routine on blocks of this shape, with these operands' copies to or from buffers.

    By default a block is a task's share: no element depends on another, so the threads may decide.
    """
    arena, staged = Arena(), [Staged()] * len(p.itemsizes)
    for k, copy in (copies or {}).items():
        assert block is not None
        buffer = arena.buffer(*block, p.itemsizes[k], dense=True)
        staged[k] = Staged(copy=copy, buffer=buffer)
    workspace = Workspace(per_thread=arena.nbytes)

    def bind(threads: int) -> Launch:
        share = round_up(max(cdiv(p.size, task_count(threads)), 1), _LEAST_TASK)
        height, width = block or (max(share // max(p.axes[-1].extent, 1), 1), share)
        counts = p.formula.count_of("input"), len(staged)
        whole = threads == 1 and len(p.axes) == 2 and not block
        parameters = MapParameters(routine, *counts, 0, height, width, flat, whole)
        return sequence(*_exponent_checks(p), _bind(p, parameters, 0, staged, threads, workspace))

    layout: dict[str, Any] = {"axes": tuple(axis.extent for axis in p.axes)}
    if block:
        layout["block"] = block
    if p.formula.steps > 1:
        layout |= {"steps": p.formula.steps, "bytes_saved": max(p.unfused_bytes - p.bytes, 0)}
    cost = cycles + p.bytes / _BYTES_PER_CYCLE
    return Schedule(cost, bind, workspace, cdiv(p.size, _LEAST_TASK), layout)
