"""Planning grouped products: which of matmul's strategies a batch takes, and the launches."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import coarse
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Operand, operand
from cpukernels.loops.staging import Arena, Staged
from cpukernels.loops.tasks import even_block, task_count
from cpukernels.ops.index.driver import bind_check
from cpukernels.ops.index.plan import Bounds
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.ops.matmul.blocking import depth
from cpukernels.ops.matmul.packed import pack_blocks, prepacked
from cpukernels.ops.matmul.plan import (
    Strategy,
    best,
    cycles,
    describe,
    fitted,
    gemm_parameters,
    lookahead_pace,
    remembered,
)
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.quantized.float_dot import FLOAT_DOT
from cpukernels.ops.matmul.quantized.integer_dot import integer_dot
from cpukernels.ops.matmul.quantized.plan import quantized_cycles, quantized_strategy
from cpukernels.ops.matmul.quantized.weights import QuantizedLayout
from cpukernels.ops.matmul.scalar import scalar_cycles, scalar_strategy
from cpukernels.ops.matmul.skinny import thin_strategies
from cpukernels.ops.matmul.streams import STREAMS, in_streams
from cpukernels.ops.moe.experts import Gating, MoeParameters, Slab, run_experts
from cpukernels.ops.moe.grouped import (
    MOST_ROWS,
    BatchGemm,
    GroupedGemm,
    LinearParameters,
    SizesParameters,
    WeightStrides,
    batches_bytes,
    find_starts,
    multiply_groups,
    run_gemm,
)
from cpukernels.ops.move.contiguous import Contiguous, copied_bytes, through_copies
from cpukernels.runtime.arrays import Array, Result
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.launch import STATUS, Launch, arguments, sequence, temporary
from cpukernels.runtime.machine import machine
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import cdiv, size_of

_FEW_ROWS = 16  # with more, packing a weight is repaid
_STREAMING = 1.25  # the measured speed of several streams over one
_UNEVEN = 3  # times the usual number of tasks, since batches differ in height
_SLAB_BYTES = 192 << 20  # within what a thread keeps between calls
_SLAB_PAIRS = 1 << 14  # one thread sorts these before the others tire of waiting


class Stack(NamedTuple):
    """The weights of all groups, without their data. Each is n by k, and `b` is its transpose."""

    groups: int
    n: int
    k: int
    b: Operand
    panel: int  # `nr`, if they are packed
    group_stride: int | None  # None for a list
    layout: QuantizedLayout | None = None  # if they are quantized

    @property
    def strides(self) -> WeightStrides:
        return WeightStrides(*self.b[1:], self.group_stride or 0, self.group_stride is None)

    @property
    def weight_bytes(self) -> int:
        return self.layout.nbytes if self.layout else self.n * self.k * self.b.size


class GroupedProduct(NamedTuple):
    """Rows times a stack of weights, with all that the shapes tell of the groups' sizes."""

    rows: int  # in all
    tallest: int  # what one group can be expected not to exceed
    stack: Stack
    element: str  # of the arithmetic
    x_element: str  # as the caller gave it

    @property
    def nominal(self) -> "GroupedProduct":
        """The product that is planned in place of all those with about as many rows."""
        return self._replace(rows=coarse(self.rows), tallest=coarse(self.tallest))

    @property
    def active(self) -> int:
        """The most groups that can have rows."""
        return max(min(self.rows, self.stack.groups), 1)

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.stack.n * self.stack.k

    def batch(self, m: int) -> Product:
        """State the product of a batch of m rows, for matmul to plan."""
        n, k, size = self.stack.n, self.stack.k, size_of(self.element)
        a, c = (operand(self.element, m, width, width * size, size) for width in (k, n))
        return Product((), m, n, k, self.element, a, self.stack.b, c, panel=self.stack.panel)


@dataclass
class Choice:
    """A strategy for batches of up to `few_rows`, and one for taller ones."""

    product: GroupedProduct
    few: Strategy
    many: Strategy
    few_rows: int = 0
    cycles: Callable[[Strategy], float] = cycles  # prices one batch

    @cached_property
    def cost(self) -> float:
        """The cycles that it takes if all groups are of one size."""
        p = self.product
        m = min(max(cdiv(p.rows, p.active), 1), MOST_ROWS)
        s = self._at_height(self.few if m <= self.few_rows else self.many, m)
        return cdiv(p.rows, m) * self.cycles(s) / (_STREAMING if s.variant is STREAMS else 1)

    @cached_property
    def tallest(self) -> tuple[Strategy, Strategy]:
        """Give each strategy for the tallest batch that it may meet."""
        m = min(self.product.rows, MOST_ROWS)
        return self._at_height(self.few, min(m, self.few_rows)), self._at_height(self.many, m)

    @cached_property
    def workspace(self) -> int:
        """The bytes that a thread needs for packing."""
        return max(gemm_parameters(s)[1] for s in self.tallest)

    @cached_property
    def layout(self) -> dict[str, object]:
        few = describe(self.few)["kernel"] if self.few_rows else "none"
        return describe(self.many) | {"mc": MOST_ROWS, "few_rows": self.few_rows, "few": few}

    def parameters(self, threads: int) -> GroupedGemm:
        """State it for the kernel."""
        stack, (few, many) = self.product.stack, map(_batch_gemm, self.tallest)
        tasks = task_count(threads) * (_UNEVEN if threads > 1 else 1)
        ways = self.few_rows, few, many
        return GroupedGemm(stack.n, stack.k, stack.strides, *ways, self.many.tile.nr, tasks)

    def _at_height(self, s: Strategy, m: int) -> Strategy:
        return s._replace(product=self.product.batch(m), mc=MOST_ROWS)


def _batch_gemm(s: Strategy) -> BatchGemm:
    """Take the packing of A out of `gemm`, which would repeat it for every few columns."""
    g, _ = gemm_parameters(s)
    return BatchGemm(g.a, g._replace(a=Staged()), run_gemm.of(), s.nc, lookahead_pace(s, 1, s.nc))


# The algorithms

Chooser = Callable[[GroupedProduct, Settings], Choice]


def adaptive(p: GroupedProduct, settings: Settings) -> Choice:
    """Pack nothing for a batch of a few rows, which is bound by memory.

    Panels are left out if no batch is expected to need them, since they take seconds to compile.
    """
    few = _thin(p, settings)
    if few is None:
        return packed(p, settings)
    return Choice(p, few, few if p.tallest <= _FEW_ROWS else _panels(p, settings), _FEW_ROWS)


def packed(p: GroupedProduct, settings: Settings) -> Choice:
    """Run the register tile on panels, for every batch."""
    panels = _panels(p, settings)
    return Choice(p, panels, panels)


def scalar(p: GroupedProduct, settings: Settings) -> Choice:
    """Run the textbook's three loops for each batch."""
    loops = fitted(scalar_strategy(p.batch(1))._replace(nc=64), settings)
    return Choice(p, loops, loops, cycles=scalar_cycles)


def quantized(integers: bool, p: GroupedProduct, settings: Settings) -> Choice:
    """Run one micro-kernel for all batches. A float weight among quantized ones is `adaptive`."""
    if not (layout := p.stack.layout):
        return adaptive(p, settings)
    method = integer_dot(p.x_element) if integers else FLOAT_DOT
    s = quantized_strategy(method, p.batch(1 if p.tallest <= 1 else MOST_ROWS), layout, settings)
    few, many = s._replace(nc=1024), s._replace(nc=128)
    return Choice(p, few, many, _FEW_ROWS, lambda x: quantized_cycles(method, x.product.m, layout))


def _panels(product: GroupedProduct, settings: Settings) -> Strategy:
    """Let one panel at a time meet the whole batch. L2 holds it, its source and the next source."""
    p = product.batch(MOST_ROWS)
    s = prepacked(p, settings)[0] if p.panel else pack_blocks(p, settings)
    if not p.panel:
        most = min(machine().l2 // 8 // (s.tile.nr * size_of(p.element)), 512)
        s = s._replace(kc=depth(p, settings, most), nc=s.tile.nr, reads_ahead=True)
    return fitted(s._replace(pack_a=False), settings)


def _thin(product: GroupedProduct, settings: Settings) -> Strategy | None:
    """Find the best way to read the weight only once, where it lies, if its strides allow any."""
    p = product.batch(1 if product.tallest <= 1 else 4)
    if p.panel and not settings.reproducible:
        s = _panels(product, settings)
        return in_streams(s, 1 if p.m == 1 else s.tile.mr)
    upright = [s for s in thin_strategies(p, settings) if not s.product.swapped and not s.pack_a]
    if not upright:
        return None
    s, _ = best(upright, settings)
    return s if p.panel else s._replace(nc=even_block(p.n, 1024, s.tile.nr))


# The two operators


class GroupedLinear(NamedTuple):
    """A call of `grouped_linear`."""

    results: tuple[Result, ...]
    products: tuple[GroupedProduct]
    copies: tuple[Contiguous | None, ...]  # of x, the bias and the result
    sizes: Operand  # `group_sizes`, as a column
    bias_strides: tuple[int, int]
    activation: Any
    exotic: bool = False

    @property
    def flops(self) -> int:
        return self.products[0].flops

    @property
    def bytes(self) -> int:
        (p,) = self.products
        rows = p.rows * (p.stack.n + p.stack.k) * size_of(p.element)
        return p.active * p.stack.weight_bytes + rows


def check_sizes(group_sizes: Array, rows: int) -> None:
    """Raise unless they are counts that add up. A kernel finds out sooner whether they are."""
    sizes, name = group_sizes.tolist(), "grouped_linear: group_sizes"
    if min(sizes, default=0) < 0:
        raise ValueError(f"{name} holds {min(sizes)}, expected counts of rows")
    if sum(sizes) != rows:
        raise ValueError(f"{name} adds up to {sum(sizes)}, but x has {rows} rows")


def schedule_linear(choose: Chooser, p: GroupedLinear, settings: Settings) -> Schedule:
    """Plan `grouped_linear`: a step that checks the sizes, and then the products."""
    choice = remembered(choose, p.products[0], settings)
    rows, _, stack, element, _ = p.products[0]
    workspace = Workspace(choice.workspace, batches_bytes(rows, stack.groups))

    def refuse(_status: int, group_sizes: Array, *_: Any) -> None:
        check_sizes(group_sizes, rows)
        raise ValueError("grouped_linear: group_sizes changed during the call")

    def bind(threads: int) -> Launch:
        x, array, ids, sizes, bias, out = arguments(6)
        weights, starts = ids if stack.strides.listed else array, temporary(8 * (stack.groups + 1))
        counts = SizesParameters(stack.groups, p.sizes.row_stride, rows)
        check = find_starts.bind(counts, (p.sizes.element, "int64", "int64")).raising(refuse)
        product = choice.parameters(threads), stack.groups, size_of(element), p.bias_strides
        parameters = LinearParameters(*product, *activation_code(p.activation, element))
        run = multiply_groups.bind(parameters, (*["uint8"] * 4, "int64"), threads, workspace)
        run = through_copies(run, p.copies, threads)
        return sequence(check.on(sizes, starts, STATUS), run.on(x, bias, out, weights, starts))

    total = Workspace(workspace.per_thread, workspace.shared + copied_bytes(p.copies))
    return Schedule(choice.cost, bind, total, choice.product.active * stack.n, choice.layout)


class Mixture(NamedTuple):
    """A call of `moe`."""

    results: tuple[Result, ...]
    products: tuple[GroupedProduct, ...]  # by `w_gate`, `w_up` and `w_down`
    copies: tuple[Contiguous | None, ...]  # of x, the gates, the experts and the result
    tokens: int
    top: int  # experts for each token
    bounds: Bounds
    stages: int
    exotic: bool = False

    @property
    def flops(self) -> int:
        return sum(each.flops for each in self.products)

    @property
    def bytes(self) -> int:
        _, up, down = self.products
        rows = self.tokens * (up.stack.k + down.stack.n) * self.results[0].dtype.itemsize
        return sum(each.active * each.stack.weight_bytes for each in self.products) + rows


def _slab(p: Mixture, tokens: int) -> tuple[Slab, int]:
    """Lay out the shared workspace for a slab of so many tokens, and count its bytes."""
    (_, up, down), arena = p.products, Arena()
    pairs, groups, size = tokens * p.top, up.stack.groups, size_of(up.element)
    lists = 8 * (groups + 2), 8 * pairs, 8 * pairs, batches_bytes(pairs, groups)
    starts, order, places, batches = (arena.take(each) // 8 for each in lists)
    rows = arena.buffer(pairs, max(up.stack.k, down.stack.n), size)
    hidden = arena.buffer(pairs, up.stack.n, size)
    return Slab(starts, order, places, batches, rows, hidden), arena.nbytes


def schedule_moe(choose: Chooser, p: Mixture, settings: Settings) -> Schedule:
    """Plan `moe`. The weights are read once a slab, so a slab may grow to a sixth of their size."""
    up, down = (remembered(choose, each, settings) for each in p.products[1:])
    stack, element, arena = up.product.stack, up.product.element, Arena()
    arena.take(up.workspace)
    gate_bytes = max(s.product.m * s.nc for s in up.tallest) * size_of(element)
    gating = Gating(p.products[0].stack.strides, arena.take(gate_bytes))
    private, copies = max(arena.nbytes, down.workspace), copied_bytes(p.copies)

    limit = math.inf if settings.workspace_limit is None else settings.workspace_limit
    room = min(max(_SLAB_BYTES, stack.groups * stack.weight_bytes // 2), limit - private - copies)
    tokens, most_pairs = max(p.tokens, 1), max(_SLAB_PAIRS, MOST_ROWS * stack.groups)
    while tokens > 1 and (_slab(p, tokens)[1] > room or tokens * p.top > most_pairs):
        tokens = cdiv(tokens, 2)
    slab, shared = _slab(p, tokens)

    def bind(threads: int) -> Launch:
        x, gates, experts, *given, out = arguments(10)  # an array and ids for each stack
        weights = (given[2 * i + each.stack.strides.listed] for i, each in enumerate(p.products))
        products = gating, up.parameters(threads), down.parameters(threads)
        parameters = MoeParameters(p.stages, p.tokens, tokens, p.top, stack.groups, slab, *products)
        elements = "uint8", element, "int64", element, "uint8", "uint8", "uint8"
        run = run_experts.bind(parameters, elements, threads, Workspace(private, shared))
        run = through_copies(run, p.copies, threads).on(x, gates, experts, out, *weights)
        return sequence(bind_check(p.bounds, 1).on(experts), run)

    cost, workspace = 2 * up.cost + down.cost, Workspace(private, shared + copies)
    return Schedule(
        cost, bind, workspace, up.product.active * stack.n, up.layout | {"slab": tokens}
    )
