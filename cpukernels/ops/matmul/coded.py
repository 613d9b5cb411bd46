"""A product with a quantised weight, as one more strategy for the loops of `nest.py`.

Packing A writes the records that `coded_tile.py` reads, and all of k is one block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.formats.block import Format
from cpukernels.formats.table import FORMATS
from cpukernels.ops.blocks.copy import Conversion, copy_block
from cpukernels.ops.blocks.matrix import Matrix, at
from cpukernels.ops.matmul.coded_tile import MOST_ROWS, CodedTile, multiply_coded
from cpukernels.ops.matmul.coded_weights import LANES, Coding
from cpukernels.ops.matmul.cost import MEMORY_BYTES
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.strategy import Strategy, fitted, schedule
from cpukernels.runtime.arrays import Result
from cpukernels.runtime.machine import machine
from cpukernels.runtime.workspace import ceil_div, round_up
from cpukernels.simd import Span, Vector, cast, load, size_of, stack, traced


class CodedProduct(NamedTuple):
    """A product whose B is the table of a quantised weight."""

    product: Product
    coding: Coding
    exotic: bool = False

    @property
    def results(self) -> tuple[Result, ...]:
        return self.product.results

    @property
    def flops(self) -> int:
        return self.product.flops

    @property
    def bytes(self) -> int:
        return self.product.bytes - self.product.n * self.product.k + self.coding.nbytes


class Method(NamedTuple):
    """A way to multiply x by a group of codes."""

    write_record: Any  # traced: (format, a group of x, where to)
    record_bytes: Callable[[Format], int]  # at most those of the group as float32
    add_group: Any  # see `CodedTile`
    cycles: float  # for each row of x, value of k and vector of the result
    unrolls: bool  # whether a group's code is short enough to repeat for each group of a block


class Recording(NamedTuple):
    """What `write_records` is compiled for. It stands in a strategy's `packers`."""

    format: Format
    write_record: Any
    record: int
    source: str = "float32"

    @property
    def source_size(self) -> int:
        return size_of(self.source)

    def address(self, kinds: Conversion) -> int:
        return write_records.address(self._replace(source=kinds.source))


@traced
def _write(recording: Recording, x: Span, record: Span) -> None:
    group: Vector = cast(load(x, lanes=recording.format.group), "float32")
    recording.write_record(recording.format, group, record)


@copy_block.routine()
def write_records(
    recording: Recording, rows: int, columns: int, source: Matrix, target: Matrix, _: int
) -> None:
    """Only `target`'s address counts. A last, short group is filled with zeros."""
    size, spare = recording.format.group, stack("float32", recording.format.group)
    whole = columns & -size if source.column_stride == recording.source_size else 0
    for i in range(rows):
        record = target.data + i * recording.record
        for p in range(0, whole, size):
            _write(recording, at(source, i, p, recording.source), record)
            record += rows * recording.record
        for p in range(whole, columns, size):
            for j in range(size):
                spare[j] = 0
                if p + j < columns:
                    spare[j] = at(source, i, p + j, recording.source)[0]
            _write(recording, spare, record)
            record += rows * recording.record


def coded_strategy(method: Method, p: Product, coding: Coding, settings: Settings) -> Strategy:
    """The records of a block of rows stay in L2 while all the panels go by."""
    format = FORMATS[coding.format]
    record = method.record_bytes(format)
    height = 1 if p.m == 1 and (method.unrolls or format.groups == 1) else MOST_ROWS
    tile = CodedTile(format, method.add_group, record, *coding[2:], height)
    kc = round_up(max(p.k, 1), format.group)
    mc = min(max(machine().l2 // 2 // (kc // format.group * record), 16), MOST_ROWS)
    packers: Any = {"a": Recording(format, method.write_record, record)}
    s = Strategy(p._replace(k=kc), multiply_coded, tile, mc, kc, p.n, pack_a=True, packers=packers)
    if s.staged:
        s = s._replace(nc=1024)
    return fitted(s, settings)._replace(product=p)


def coded_cycles(method: Method, m: int, coding: Coding) -> float:
    """For one product. The methods rank the same for any m, so that a row's bits never change."""
    n, k = coding.shape[-2:]
    return coding.nbytes / MEMORY_BYTES + (m * k * ceil_div(n, LANES) + 1) * method.cycles


def schedule_coded(method: Method, problem: CodedProduct, settings: Settings) -> Schedule:
    """The schedule of `integer_dot` or `float_dot`."""
    p, coding, _ = problem
    cost = max(p.items, 1) * coded_cycles(method, p.m, coding)
    return schedule(coded_strategy(method, p, coding, settings), cost, settings)
