"""The vector loop, and the three algorithms that run it.

`vector` runs straight on the operands. `streamed` does too, with stores that bypass the caches.
`buffered` first copies blocks into dense buffers. That serves operands with any strides, transposed
ones a tile at a time, and it joins rows that are too short to fill a vector.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.copy import CopyBlock, bits, convert_block
from cpukernels.loops.interleave import interleaving
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import (
    AHEAD,
    for_wide_vectors,
    outgrows_caches,
    prefetch_range,
    write_vector,
)
from cpukernels.ops.elementwise.driver import MapBlock, read_operands, schedule
from cpukernels.ops.elementwise.plan import Map
from cpukernels.ops.elementwise.program import Program, evaluate, read_constants
from cpukernels.runtime.results import RECYCLED
from cpukernels.simd import (
    ALL,
    TARGET,
    Span,
    Value,
    address_of,
    cdiv,
    load,
    size_of,
    splat,
    traced,
)
from cpukernels.simd.stream import finish_streams, stalls_loads

_LONG_ROW = 4096  # bytes: the ends of a row are stored in the ordinary way
_BLOCK = 1024  # elements: a few buffers of these stay in L1
_TILE = 64, 256  # both sides span several cache lines, and a few such tiles stay in L2
_FEW_VECTORS = 8  # in a row whose ends take longer than the rest
_CYCLES_PER_BLOCK, _CYCLES_PER_ROW = 100, 14


Row = tuple[Value, ...]  # for each input and then each result a span, or a uniform input's value


class VectorLoop(NamedTuple):
    """What is fixed at compile time."""

    program: Program
    uniform: tuple[int, ...] = ()  # the inputs that have one value along a row
    streams: bool = False


@MapBlock.routine()
def map_vectors(loop: VectorLoop, rows: int, columns: int, cells: Span, record: Span) -> None:
    """Run the program along each row."""
    operands, constants = read_operands(loop.program, cells), read_constants(loop.program, record)
    for i in range(rows):
        row = _row(loop, operands, i)
        map_row(loop.program, row, constants, columns, _can_stream(loop, row))
    if loop.streams:
        finish_streams()


@traced
def map_row(program: Program, row: Row, constants: Row, columns: int, streams: Any = None) -> None:
    """Run the program along a row. Each step loads all its vectors before it stores any."""
    inputs = len(row) - len(program.results)

    def step(j: Value, live: Any) -> None:
        lanes = program.wide if live is ALL else program.lanes
        for x in row if streams is None else row[:inputs]:
            if isinstance(x, Span):  # in masked steps too, which are all that short rows have
                prefetch_range(x + j, lanes * size_of(x.element), AHEAD)

        def read(x: Value) -> Any:
            is_span = isinstance(x, Span)
            return load(x, j, live, lanes=lanes) if is_span else splat(x, x.element, lanes)

        results = evaluate(program, [*map(read, row[:inputs])], [*map(read, constants)])
        for span, y in zip(row[inputs:], results, strict=True):
            write_vector(span + j, y, live, streams)

    for_wide_vectors(columns, program.lanes, program.wide, row[-1], step)


@traced
def _row(loop: VectorLoop, operands: tuple[Matrix, ...], i: int) -> Row:
    pairs = zip(operands, loop.program.operands, strict=True)
    spans = (at(matrix, i, 0, element) for matrix, element in pairs)
    return tuple(span[0] if k in loop.uniform else span for k, span in enumerate(spans))


@traced
def _can_stream(loop: VectorLoop, row: Row) -> Any:
    """Whether the result is no input, whose lines have just been read, nor just ahead of one."""
    if not loop.streams:
        return None
    *inputs, result = row
    verdict = address_of(result) != 0
    for span in (x for x in inputs if isinstance(x, Span)):
        verdict &= (address_of(span) != address_of(result)) & ~stalls_loads(result, span)
    return verdict


def strided_operands(p: Map) -> list[int]:
    """The operands that are not contiguous along a row, and not uniform inputs either."""
    steps, inputs = p.axes[-1].strides, p.formula.count_of("input")
    pairs = enumerate(zip(steps, p.itemsizes, strict=True))
    return [k for k, (step, size) in pairs if step != size and (step or k >= inputs)]


def rows_are_contiguous(p: Map) -> str | None:
    """`vector` is legal if no operand is strided along the rows."""
    return "an operand is strided along the innermost axis" if strided_operands(p) else None


def row_cycles(p: Map, columns: int) -> float:
    """The cost of all elements, in rows of this length. A cycle retires two instructions."""
    vectors = cdiv(columns, p.program.lanes)
    return p.size / max(columns, 1) * (_CYCLES_PER_ROW + vectors * p.program.instructions / 2)


def vector(p: Map, settings: Settings, streams: bool = False) -> Schedule:
    """Plan `vector`: no buffers, and one block for each task."""
    uniform = tuple(k for k, step in enumerate(p.axes[-1].strides) if not step)
    routine = map_vectors.of(VectorLoop(p.program, uniform, streams))
    return schedule(p, routine, row_cycles(p, p.axes[-1].extent))


def one_result_in_long_rows(p: Map) -> str | None:
    """`streamed` is legal where `vector` is, for one result in long rows."""
    program, size = p.program, p.itemsizes[-1]
    if len(program.results) > 1 or program.operands[-1] == "bool" or program.wide * size < 16:
        return "it needs one result, of numbers that fill a vector"
    if p.axes[-1].extent * size < _LONG_ROW:
        return f"the result's rows are shorter than {_LONG_ROW} bytes"
    return rows_are_contiguous(p)


def streamed(p: Map, settings: Settings) -> Schedule:
    """Plan `streamed`. Arm's cores notice by themselves when whole lines are being written."""
    plan = vector(p, settings, streams=True)
    # Pages that come fresh from the system have just been zeroed, and so are in the cache.
    nbytes = p.size * p.itemsizes[-1]
    in_use_before = p.results[0].in_out or RECYCLED.start <= nbytes < RECYCLED.stop
    pays = TARGET.is_x86 and in_use_before and outgrows_caches(p.bytes)
    plan.cost *= 0.7 if pays else 1.5
    return plan


def buffered(p: Map, settings: Settings) -> Schedule:
    """Plan `buffered`. Only the operands that need it are copied."""
    (rows, row_steps), (columns, steps) = p.axes[-2:]
    sizes, copied = p.itemsizes, strided_operands(p)
    uniform = [k for k, step in enumerate(steps) if not step and k not in copied]
    dense = [k for k, x in enumerate(sizes) if (row_steps[k], steps[k]) == (columns * x, x)]
    # Longer rows are joined only if that moves nothing, as for a bias that stays in its buffer.
    is_free = all(k in dense or not step for k, step in enumerate(row_steps))
    flat = rows > 1 and columns < p.program.lanes * (_FEW_VECTORS if is_free else 1)
    if flat:
        uniform = [k for k in uniform if not row_steps[k]]
        copied = [k for k in range(len(sizes)) if k not in uniform + dense]
    transposed = any(0 < abs(row_steps[k]) < abs(steps[k]) for k in copied)
    tall = min(rows, _TILE[0]) if transposed else 1
    width = max(min(columns, max(_TILE[1], _BLOCK // tall) if transposed else _BLOCK), 1)
    height = min(rows, max(_BLOCK // width, tall))
    by_rows = 0.1 + 12 / width  # cycles to copy an element with masked vectors; alone, it takes 1.5
    moving = [k for k in copied if row_steps[k] or width < columns or rows == 1]
    per_element = sum(min(by_rows, 2) if steps[k] == sizes[k] else 1.5 for k in moving)
    overhead = _CYCLES_PER_BLOCK * (1 + p.size / (height * width))
    cycles = row_cycles(p, height * width if flat else width) + p.size * per_element + overhead
    loop = VectorLoop(p.program, tuple(uniform))
    copies = {k: _copy_of(p, k) for k in copied}
    return schedule(p, map_vectors.of(loop), cycles, copies, (height, width), flat)


def _copy_of(p: Map, k: int) -> CopyBlock:
    """Choose an operand's copy. A few channels that lie the other way round are shuffled."""
    (rows, row_steps), (columns, steps), size = *p.axes[-2:], p.itemsizes[k]
    is_input, shuffle = k < p.formula.count_of("input"), CopyBlock()
    if columns >= _TILE[1]:
        shuffle = interleaving(size, rows, (row_steps[k], steps[k]), splits=is_input, flips=False)
    elif rows >= _TILE[1] and row_steps[k] == size:  # it is the buffer that interleaves
        strides = size, columns * size
        shuffle = interleaving(size, columns, strides, splits=not is_input, flips=True)
    return shuffle or convert_block.of(bits(size))
