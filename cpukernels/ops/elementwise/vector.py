"""`vector`: one loop of whole vectors along each row, straight on the operands."""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.elementwise.constants import read_constants
from cpukernels.ops.elementwise.nest import Strategy, map_block, read_operands, schedule
from cpukernels.ops.elementwise.problem import Map
from cpukernels.ops.elementwise.program import Program, evaluate
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    Span,
    Value,
    address_of,
    advance,
    cdiv,
    load,
    prefetch,
    size_of,
    splat,
    store,
    traced,
)

_WORTH_ALIGNING = 8  # trips of the main loop
_AHEAD = 2048  # bytes; the hardware's own prefetcher stops at each page, and lags behind stores

Row = tuple[Value, ...]  # for each input and then each result a span, or a uniform input's value


class Loop(NamedTuple):
    """What is fixed at compile time."""

    program: Program
    uniform: tuple[int, ...] = ()  # the inputs that have one value along a row


@traced
def row_of(loop: Loop, operands: tuple[Matrix, ...], i: int) -> Row:
    """Row i of a block."""
    pairs = zip(operands, loop.program.operands, strict=True)
    spans = (at(matrix, i, 0, element) for matrix, element in pairs)
    return tuple(span[0] if k in loop.uniform else span for k, span in enumerate(spans))


@traced
def before_boundary(span: Span, lanes: int) -> Any:
    """The elements before the first whose address is a multiple of a vector's size."""
    size = size_of(span.element)
    return (-address_of(span) & lanes * size - 1) >> size.bit_length() - 1


@traced
def prefetch_row(row: Row, j: int, lanes: int) -> None:
    """Ask for a vector's worth of each span, well ahead of column j."""
    for span in (x for x in row if isinstance(x, Span)):
        for offset in range(0, lanes * size_of(span.element), CACHE_LINE):
            prefetch(advance(span + j, _AHEAD + offset))


def results_at(program: Program, row: Row, constants: Row, j: Any, lanes: int, live: Any) -> Any:
    """For traced functions: each result's vector at column j."""

    def read(x: Value) -> Any:
        return load(x, j, live, lanes=lanes) if isinstance(x, Span) else splat(x, x.element, lanes)

    inputs = row[: -len(program.results)]
    return evaluate(program, [read(x) for x in inputs], [read(x) for x in constants])


@traced
def map_lanes(program: Program, row: Row, constants: Row, j: int, lanes: int, live: Any) -> None:
    """Compute one vector at column j. All is loaded before anything is stored."""
    results = results_at(program, row, constants, j, lanes, live)
    for span, result in zip(row[-len(results) :], results, strict=True):
        store(span, j, result, live)


@map_block.routine()
def map_vectors(loop: Loop, rows: int, columns: int, cells: Span, record: Span) -> None:
    """A masked head keeps the stores from straddling cache lines; a masked tail takes the rest."""
    program = loop.program
    lanes, wide = program.lanes, program.wide
    operands, constants = read_operands(program, cells), read_constants(program, record)
    for i in range(rows):
        row = row_of(loop, operands, i)
        start = before_boundary(row[-1], program.lanes) if columns >= _WORTH_ALIGNING * wide else 0
        end = start + ((columns - start) & -wide)
        j = 0 if start else end
        while j < columns:  # head and tail share their code
            live = start if j < start else columns - j
            map_lanes(program, row, constants, j, program.lanes, live)
            j = end if j < start else j + lanes
        for j in range(start, end, wide):
            prefetch_row(row, j, program.wide)
            map_lanes(program, row, constants, j, program.wide, ALL)


def strided_operands(p: Map) -> list[int]:
    """Those that are not contiguous along a row, and not uniform inputs either."""
    steps, inputs = p.axes[-1][1:], p.formula.count_of("input")
    pairs = enumerate(zip(steps, p.itemsizes, strict=True))
    return [k for k, (step, size) in pairs if step != size and (step or k >= inputs)]


def rows_are_contiguous(p: Map) -> str | None:
    """The legality of `vector`."""
    return "an operand is strided along the innermost axis" if strided_operands(p) else None


def row_cycles(p: Map, columns: int) -> float:
    """For all elements, in rows of this length. A core retires two vector instructions a cycle."""
    vectors = cdiv(columns, p.program.lanes)
    return p.size / max(columns, 1) * (8 + vectors * p.program.instructions / 2)


def loop_along_rows(p: Map) -> Loop:
    """For operands that are read where they are."""
    return Loop(p.program, tuple(k for k, step in enumerate(p.axes[-1][1:]) if not step))


def vector(p: Map, settings: Settings) -> Schedule:
    """No buffers, and one block for each task."""
    return schedule(p, Strategy(map_vectors, loop_along_rows(p), row_cycles(p, p.axes[-1][0])))
