"""`naive`: one element at a time, with any strides, to show what the rest buys."""

from typing import Any

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import at
from cpukernels.ops.elementwise.constants import read_constants
from cpukernels.ops.elementwise.nest import (
    Strategy,
    map_block,
    read_operands,
    schedule,
)
from cpukernels.ops.elementwise.problem import Map
from cpukernels.ops.elementwise.program import Program, evaluate
from cpukernels.simd import Span, traced

_CALL = 1000  # so that a tie never goes to this


@traced
def _map_one(program: Program, operands: Any, constants: Any, i: int, j: int) -> None:
    cells = [at(x, i, j, element) for x, element in zip(operands, program.operands, strict=True)]
    inputs = len(cells) - len(program.results)
    results = evaluate(program, [cell[0] for cell in cells[:inputs]], constants)
    for cell, result in zip(cells[inputs:], results, strict=True):
        cell[0] = result


@map_block.routine()
def map_scalars(program: Program, rows: int, columns: int, cells: Span, record: Span) -> None:
    """The same arithmetic as the vector loop's, and so the same bits."""
    operands, constants = read_operands(program, cells), read_constants(program, record)
    for i in range(rows):
        for j in range(columns):
            _map_one(program, operands, constants, i, j)


def naive(p: Map, settings: Settings) -> Schedule:
    """It needs no workspace."""
    cycles = _CALL + p.size * (4 * len(p.itemsizes) + p.program.instructions)
    return schedule(p, Strategy(map_scalars, p.program, cycles))
