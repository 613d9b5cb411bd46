"""`scalar`: one element at a time, with any strides, to show what the rest buys."""

from typing import Any

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import at
from cpukernels.ops.elementwise.driver import MapBlock, read_operands, schedule
from cpukernels.ops.elementwise.plan import Map
from cpukernels.ops.elementwise.program import Program, evaluate, read_constants
from cpukernels.simd import Span, traced


@MapBlock.routine()
def map_scalars(program: Program, rows: int, columns: int, cells: Span, record: Span) -> None:
    """Run the program on each element. The arithmetic, and so each bit, is the vector loop's."""
    operands, constants = read_operands(program, cells), read_constants(program, record)
    for i in range(rows):
        for j in range(columns):
            _map_one(program, operands, constants, i, j)


@traced
def _map_one(program: Program, operands: Any, constants: Any, i: int, j: int) -> None:
    cells = [at(x, i, j, element) for x, element in zip(operands, program.operands, strict=True)]
    inputs = len(cells) - len(program.results)
    results = evaluate(program, [cell[0] for cell in cells[:inputs]], constants)
    for cell, result in zip(cells[inputs:], results, strict=True):
        cell[0] = result


def scalar(p: Map, settings: Settings) -> Schedule:
    """Plan `scalar`, which needs no workspace."""
    cycles = p.size * (4 * len(p.itemsizes) + p.program.instructions)
    return schedule(p, map_scalars.of(p.program), cycles)
