"""The algorithms of the grouped products: which of the matmul's strategies a batch takes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.copy import Conversion, CopyBlock
from cpukernels.loops.matrix import operand
from cpukernels.loops.tasks import even_block
from cpukernels.ops.matmul.blocking import depth
from cpukernels.ops.matmul.ladder import NAIVE, Loops
from cpukernels.ops.matmul.packed import pack_blocks, prepacked
from cpukernels.ops.matmul.plan import Strategy, best, cycles, describe, fitted, gemm_parameters
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.quantized.float_dot import FLOAT_DOT
from cpukernels.ops.matmul.quantized.integer_dot import codes_are_integers, integer_dot
from cpukernels.ops.matmul.quantized.plan import Method, quantized_cycles, quantized_strategy
from cpukernels.ops.matmul.skinny import thin_strategies
from cpukernels.ops.matmul.streams import STREAMS
from cpukernels.ops.moe.groups import MOST_ROWS, Form, Layer
from cpukernels.ops.moe.stack import Stack
from cpukernels.runtime.machine import machine
from cpukernels.simd import CACHE_LINE, cdiv, size_of

_FEW_ROWS = 16  # with more, packing a weight is repaid
_NAIVE_CALL = 2000  # so that a tie never goes to it
_STREAMING = 1.25  # the measured speed of several streams over one
_ENDLESS = 1 << 62


class Load(NamedTuple):
    """What the shapes tell of the groups' sizes."""

    rows: int  # in all
    tallest: int  # what one group can be expected not to exceed
    stack: Stack
    element: str  # of the arithmetic
    x_element: str  # as the caller gave it

    @property
    def active(self) -> int:
        return max(min(self.rows, self.stack.groups), 1)

    @property
    def typical(self) -> int:
        """Rows in a batch."""
        return min(max(cdiv(self.rows, self.active), 1), MOST_ROWS)

    def product(self, m: int) -> Product:
        n, k, size = self.stack.n, self.stack.k, size_of(self.element)
        a, c = (operand(self.element, m, width, width * size, size) for width in (k, n))
        return Product((), m, n, k, self.element, a, self.stack.b, c, panel=self.stack.panel)


class Choice(NamedTuple):
    """A strategy for batches of up to `few_rows`, and one for taller ones."""

    load: Load
    few: Strategy
    many: Strategy
    few_rows: int = 0
    method: Method | None = None  # for a quantised weight

    @property
    def cost(self) -> float:
        load = self.load
        typical = self.few if load.typical <= self.few_rows else self.many
        batches = cdiv(load.rows, load.typical)
        if self.method and load.stack.coding:
            return batches * quantized_cycles(self.method, load.typical, load.stack.coding)
        p = load.product(load.typical)
        if typical.variant is NAIVE:
            return batches * (2 * p.flops + p.bytes + _NAIVE_CALL)
        speed = _STREAMING if typical.variant is STREAMS else 1
        return batches * cycles(typical._replace(product=p, mc=MOST_ROWS)) / speed

    @property
    def workspace(self) -> int:
        """For a thread's copy of a block of the weight or, if that is quantised, of a batch."""
        if self.method:
            return min(self.load.rows, MOST_ROWS) * self.many.a_row_bytes
        cells = max(s.pack_b * s.kc * s.nc for s in (self.few, self.many))
        return cells * size_of(self.load.element)

    @property
    def cells(self) -> int:
        """The most of C that one call of `multiply_columns` writes."""
        tallest = min(self.load.rows, MOST_ROWS)
        return max(min(self.few_rows, tallest) * self.few.nc, tallest * self.many.nc)

    @property
    def layout(self) -> dict[str, object]:
        few = describe(self.few)["kernel"] if self.few_rows else "none"
        return describe(self.many) | {"mc": MOST_ROWS, "few_rows": self.few_rows, "few": few}

    def layer(self) -> Layer:
        """This compiles the routines."""
        stack = self.load.stack
        place = stack.group_stride or 0, stack.group_stride is None
        forms = _form(self.few), _form(self.many)
        return Layer(stack.n, stack.k, *stack.b[1:], *place, self.few_rows, forms)


def _form(s: Strategy) -> Form:
    p, b = s.product, s.product.b
    record = s.variant.pack_a.of(Conversion(p.element, p.element)) if s.pack_a else CopyBlock()
    step, runs = s.nc * b.size * s.reads_ahead, (_ENDLESS, 0)
    width, stride = (s.nc, b.row_stride) if b.has_contiguous_rows else (s.kc, b.column_stride)
    if not p.panel and width * b.size != stride:  # a run that starts within a line touches one more
        step += cdiv(step * CACHE_LINE, width * b.size)
        runs = width * b.size + CACHE_LINE, stride
    g, _ = gemm_parameters(s._replace(pack_a=False, mc=MOST_ROWS))
    return Form(g, record, s.tile.mr, s.tile.nr, s.nc, step, runs)


def _panels(load: Load, settings: Settings) -> Strategy:
    """One panel at a time meets the whole batch. L2 holds it, its source and the next source."""
    p = load.product(MOST_ROWS)
    s = prepacked(p, settings)[0] if p.panel else pack_blocks(p, settings)
    if not p.panel:
        most = min(machine().l2 // 8 // (s.tile.nr * size_of(p.element)), 512)
        s = s._replace(kc=depth(p, settings, most), nc=s.tile.nr, reads_ahead=True)
    return fitted(s._replace(pack_a=False), settings)


def packed(load: Load, settings: Settings) -> Choice:
    """The register tile on panels, for every batch."""
    panels = _panels(load, settings)
    return Choice(load, panels, panels)


def _thin(load: Load, settings: Settings) -> Strategy | None:
    """The best way to read the weight only once, where it lies, if its strides allow any."""
    p = load.product(1 if load.tallest <= 1 else 4)
    if p.panel and not settings.reproducible:
        s = _panels(load, settings)
        tile = s.tile._replace(mr=1 if p.m == 1 else s.tile.mr, clamped=True)
        return s._replace(variant=STREAMS, tile=tile, reads_ahead=False)
    upright = [s for s in thin_strategies(p, settings) if not s.product.swapped and not s.pack_a]
    if not upright:
        return None
    s, _ = best(upright, settings)
    return s if p.panel else s._replace(nc=even_block(p.n, 1024, s.tile.nr))


def adaptive(load: Load, settings: Settings) -> Choice:
    """A batch of a few rows is bound by memory, so nothing is packed for it.

    Panels are left out if no batch is expected to need them, since they take seconds to compile.
    """
    few = _thin(load, settings)
    if few is None:
        return packed(load, settings)
    many = few if load.tallest <= _FEW_ROWS else _panels(load, settings)
    return Choice(load, few, many, _FEW_ROWS)


def naive(load: Load, settings: Settings) -> Choice:
    """The textbook's three loops, for each group."""
    p = load.product(1)
    loops = fitted(Strategy(p, NAIVE, Loops(p.element, p.b.element), 1, 4096, 64), settings)
    return Choice(load, loops, loops)


def coded(method: Method, load: Load, settings: Settings) -> Choice:
    """One routine serves all batches. A float weight among quantised ones is `adaptive`."""
    if not load.stack.coding:
        return adaptive(load, settings)
    p = load.product(1 if load.tallest <= 1 else MOST_ROWS)
    s = quantized_strategy(method, p, load.stack.coding, settings)
    return Choice(load, s._replace(nc=1024), s._replace(nc=128), _FEW_ROWS, method)


def coded_as_integers(load: Load, settings: Settings) -> Choice:
    """`coded`, by the `integer_dot` that suits x."""
    return coded(integer_dot(load.x_element), load, settings)


Chooser = Callable[[Load, Settings], Choice]


def grouped_algorithms(schedule: Callable[..., Schedule]) -> tuple[Algorithm[Any], ...]:
    """The table that `grouped_linear` and `moe` share."""

    def weights_are_floats(p: Any) -> str | None:
        return "the weights are quantised" if any(x.stack.coding for x in p.loads) else None

    def weights_are_not_packed(p: Any) -> str | None:
        is_packed = any(each.stack.panel for each in p.loads)
        return weights_are_floats(p) or ("the weights are packed" if is_packed else None)

    def weights_are_quantised(p: Any) -> str | None:
        return None if weights_are_floats(p) else "the weights are not quantised"

    def all_codes_are_integers(p: Any) -> str | None:
        reasons = (codes_are_integers(x.stack.coding) for x in p.loads if x.stack.coding)
        return weights_are_quantised(p) or next(filter(None, reasons), None)

    return (
        Algorithm("adaptive", partial(schedule, adaptive), weights_are_floats),
        Algorithm("packed", partial(schedule, packed), weights_are_floats),
        Algorithm("integer_dot", partial(schedule, coded_as_integers), all_codes_are_integers),
        Algorithm("float_dot", partial(schedule, partial(coded, FLOAT_DOT)), weights_are_quantised),
        Algorithm("naive", partial(schedule, naive), weights_are_not_packed, reproducible=False),
    )
