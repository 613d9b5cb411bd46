"""A product with a quantised weight, as one more strategy for the loops of `gemm.py`.

Packing A writes the records that `microkernel.py` reads, and all of k is one block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import MEMORY_BYTES
from cpukernels.dispatch.settings import Settings
from cpukernels.formats.block import Format
from cpukernels.formats.table import FORMATS
from cpukernels.jit.compiled import Routine
from cpukernels.loops.copy import Conversion, CopyBlock
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.matmul.pack import load_padded
from cpukernels.ops.matmul.plan import Priced, Strategy, Variant, fitted, schedule
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.quantized.microkernel import MOST_ROWS, QuantizedTile, multiply_quantized
from cpukernels.ops.matmul.quantized.weights import LANES, QuantizedLayout
from cpukernels.runtime.arrays import Result
from cpukernels.runtime.machine import machine
from cpukernels.simd import Vector, cast, cdiv, round_up, traced

ROWS_TOGETHER = 4  # quantised side by side, to share the wait for reductions: 6% for 576 outputs
_FETCHING = 190, 16  # writing a value's record is dear, and unpacking a weight is cheap


class QuantizedProduct(NamedTuple):
    """A product whose B is the table of a quantised weight."""

    product: Product
    layout: QuantizedLayout
    exotic: bool = False

    @property
    def results(self) -> tuple[Result, ...]:
        return self.product.results

    @property
    def flops(self) -> int:
        return self.product.flops

    @property
    def bytes(self) -> int:
        return self.product.bytes - self.product.n * self.product.k + self.layout.nbytes


class Method(NamedTuple):
    """A way to multiply x by a group of codes."""

    write: Routine[CopyBlock]  # x as records; of its target, only the address counts
    record_bytes: Callable[[Format], int]
    add_group: Any  # see `QuantizedTile`
    cycles: float  # for each row of x, value of k and vector of the result
    unrolls: bool  # whether a group's code is short enough to repeat for each group of a block
    spare_bytes: int = 0  # after the records, for each value of x
    rounds: bool = False  # whether x is rounded to 8 bits, outliers aside


class QuantizedActivations(NamedTuple):
    """What `write_records` is compiled for. It stands as a variant's `pack_a`."""

    routine: Routine[CopyBlock]
    format: Format
    fine: bool
    record: int
    together: int  # rows that are quantised at once
    rounds: bool
    source: str = "float32"

    def of(self, kinds: Conversion) -> CopyBlock:
        return self.routine.of(self._replace(source=kinds.source))


@traced
def group_of(how: QuantizedActivations, x: Matrix, i: int, p: int, columns: int) -> Vector:
    """Load the group of row i that starts at column p. A last, short one is filled with zeros."""
    start = at(x, i, p, how.source)
    return cast(load_padded(start, x.column_stride, columns - p, how.format.group), "float32")


def quantized_strategy(
    method: Method, p: Product, layout: QuantizedLayout, settings: Settings
) -> Strategy:
    """The records of a block of rows stay in L2 while all the panels go by."""
    format = FORMATS[layout.format]
    record = method.record_bytes(format)
    height = 1 if p.m == 1 and (method.unrolls or format.groups == 1) else MOST_ROWS
    tile = QuantizedTile(format, method.add_group, record, *layout[2:], height)
    kc = round_up(max(p.k, 1), format.group)
    mc = min(max(machine().l2 // 2 // (kc // format.group * record), 16), MOST_ROWS)
    together = min(height, ROWS_TOGETHER)
    how = QuantizedActivations(method.write, format, layout.fine, record, together, method.rounds)
    variant = Variant(
        "quantized",
        multiply_quantized,
        all_rows=True,
        all_columns=True,
        pack_a=how,
        fetching=_FETCHING,
    )
    s = Strategy(p._replace(k=kc), variant, tile, mc, kc, p.n, pack_a=True)
    s = s._replace(a_row_bytes=kc // format.group * record + kc * method.spare_bytes)
    if s.staged:
        s = s._replace(nc=1024)
    return fitted(s, settings)._replace(product=p)


def quantized_cycles(method: Method, m: int, layout: QuantizedLayout) -> float:
    """Price one product. The methods rank the same for any m, so a row's bits never change."""
    n, k = layout.shape[-2:]
    return layout.nbytes / MEMORY_BYTES + (m * k * cdiv(n, LANES) + 1) * method.cycles


def _propose(p: Product, settings: Settings, method: Method, layout: QuantizedLayout) -> Priced:
    p = p._replace(n=layout.shape[0], k=layout.shape[1])  # which no call can vary
    cost = max(p.items, 1) * quantized_cycles(method, p.m, layout)
    return quantized_strategy(method, p, layout, settings), cost


def schedule_quantized(method: Method, problem: QuantizedProduct, settings: Settings) -> Schedule:
    """Plan `integer_dot` or `float_dot`."""
    return schedule(_propose, problem.product, settings, method, problem.layout)
