"""`streamed`: the vector loop, with stores that bypass the caches.

An ordinary store first reads its cache line from memory. For a result that no cache can keep, that
is a third of all the traffic, and wasted.
"""

from typing import Any

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.elementwise.constants import read_constants
from cpukernels.ops.elementwise.nest import Strategy, map_block, read_operands, schedule
from cpukernels.ops.elementwise.problem import Map
from cpukernels.ops.elementwise.program import Program
from cpukernels.ops.elementwise.vector import (
    Loop,
    Row,
    before_boundary,
    loop_along_rows,
    map_lanes,
    prefetch_row,
    results_at,
    row_cycles,
    row_of,
    rows_are_contiguous,
)
from cpukernels.runtime.machine import machine
from cpukernels.runtime.results import RECYCLED
from cpukernels.simd import ALL, TARGET, Span, address_of, minimum, size_of, store, traced, when
from cpukernels.simd.narrow import narrow
from cpukernels.simd.stream import finish_streams, stalls_loads, stream

_LONG_ROW = 4096  # bytes: the ends of a row are stored in the ordinary way
_LEAST_CACHE = 32 << 20  # for machines that report no shared cache, or a small one


@traced
def _can_stream(row: Row) -> Any:
    """It needs aligned elements, and does not pay in place, where the line has just been read."""
    *inputs, result = row
    verdict = address_of(result) & size_of(result.element) - 1 == 0
    for span in (x for x in inputs if isinstance(x, Span)):
        verdict &= (address_of(span) != address_of(result)) & ~stalls_loads(result, span)
    return verdict


@traced
def _stream_lanes(program: Program, row: Row, constants: Row, j: int, streams: Any) -> None:
    *inputs, span = row
    prefetch_row(inputs, j, program.wide)
    (result,) = results_at(program, row, constants, j, program.wide, ALL)
    with when(streams):
        stream(span, j, result if result.element == span.element else narrow(result, span.element))
    with when(~streams):
        store(span, j, result)


@map_block.routine()
def stream_vectors(loop: Loop, rows: int, columns: int, cells: Span, record: Span) -> None:
    """As `map_vectors`, but the head reaches to a multiple of the main loop's whole step."""
    program = loop.program
    operands, constants = read_operands(program, cells), read_constants(program, record)
    for i in range(rows):
        row = row_of(loop, operands, i)
        start, streams = minimum(before_boundary(row[-1], program.wide), columns), _can_stream(row)
        end = start + ((columns - start) & -program.wide)
        for low, high in ((0, start), (end, columns)):
            for j in range(low, high, program.lanes):
                map_lanes(program, row, constants, j, program.lanes, high - j)
        for j in range(start, end, program.wide):
            _stream_lanes(program, row, constants, j, streams)
    finish_streams()


def one_result_in_long_rows(p: Map) -> str | None:
    """The legality of `streamed`."""
    program, size = p.program, p.itemsizes[-1]
    if len(program.results) > 1 or program.operands[-1] == "bool" or program.wide * size < 16:
        return "it needs one result, of numbers that fill a vector"
    if p.axes[-1][0] * size < _LONG_ROW:
        return f"the result's rows are shorter than {_LONG_ROW} bytes"
    return rows_are_contiguous(p)


def streamed(p: Map, settings: Settings) -> Schedule:
    """Arm's cores notice by themselves when whole lines are being written."""
    plan = schedule(p, Strategy(stream_vectors, loop_along_rows(p), row_cycles(p, p.axes[-1][0])))
    # Pages that come fresh from the system have just been zeroed, and so are in the cache.
    in_use_before = p.results[0].in_out or p.size * p.itemsizes[-1] in RECYCLED
    pays = TARGET.is_x86 and in_use_before and p.bytes > max(machine().l3, _LEAST_CACHE)
    plan.cost *= 0.7 if pays else 1.5
    return plan
