"""Multi-head latent attention, where all heads share one compressed cache.

A head's keys are `latent @ w_uk.T` and its values `latent @ w_uv.T`. The products associate either
way, and what is cheaper depends on whether there are few queries or many:

    latent      softmax((q @ w_uk) @ latent.T + q_rope @ k_rope.T) @ latent @ w_uv.T
    expanded    softmax(q @ (latent @ w_uk.T).T + q_rope @ k_rope.T) @ (latent @ w_uv.T)

Either is one launch: two matrix products and an attention, with two temporaries between them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule, choose
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import value_of
from cpukernels.loops.matrix import operand
from cpukernels.ops.attention.decode import decode, few_queries
from cpukernels.ops.attention.flash import flash
from cpukernels.ops.attention.growing import Strided
from cpukernels.ops.attention.plan import CYCLES_PER_BYTE, Attention
from cpukernels.ops.matmul.product import Product, batch_axes
from cpukernels.ops.matmul.table import PRODUCTS
from cpukernels.runtime.arrays import Result, c_strides
from cpukernels.runtime.launch import Launch, sequence, temporary
from cpukernels.runtime.pool import pool
from cpukernels.simd import native_lanes, size_of


class Mla(NamedTuple):
    """The problem. `given` has the operator's own arrays, with the latent cache as `k` and `v`."""

    results: tuple[Result, ...]
    given: Attention
    w_uk: Strided
    w_uv: Strided
    bytes: int
    exotic: bool = False

    @property
    def weights(self) -> int:
        """The elements of `w_uk` and `w_uv`."""
        heads, depth, latent_depth = self.w_uk.shape
        return heads * (depth + self.w_uv.shape[1]) * latent_depth

    def in_latent_space(self) -> Attention:
        """State the attention whose queries and results are temporaries as wide as the cache."""
        a = self.given
        items, heads, queries, _ = a.q.shape
        shape = heads, items, queries, a.k.shape[-1]  # each head's weights meet all of its rows
        q, out = (_temporary(a.element, shape).permuted(1, 0, 2, 3) for _ in range(2))
        return a._replace(q=q, out=out)

    def with_own_keys(self) -> Attention:
        """State the attention whose keys and values are temporaries, with a head for each."""
        a = self.given
        k, v = (_temporary(a.element, (*x.shape[:2], a.capacity, x.shape[3])) for x in (a.q, a.out))
        return a._replace(k=k, v=v)

    @property
    def flops(self) -> int:
        """The arithmetic of the cheaper form."""
        each = 2 * self.given.items * self.weights
        latent = self.in_latent_space().flops + each * self.given.queries
        return min(value_of(latent), value_of(self.with_own_keys().flops + each * self.given.keys))


def _fastest(p: Attention, settings: Settings, *, one_tile: bool = False) -> Schedule:
    ways = [flash(p, settings, one_tile=one_tile)]
    if not (settings.reproducible or few_queries(p)):
        ways.append(decode(p, settings))
    return min(ways, key=lambda each: each.cost)


def latent(p: Mla, settings: Settings, attend: Callable[..., Schedule] = _fastest) -> Schedule:
    """Plan `latent`: take the queries into the latent space, and the results out of it."""
    a = p.in_latent_space()
    core = attend(a, settings)
    order = (1, 0, 2, 3) if a.queries >= a.items else (1, 2, 0, 3)  # the longer axis as the rows

    def projection(x: Strided, weights: Strided, y: Strided) -> tuple[Strided, ...]:
        return x.permuted(*order), weights, y.permuted(*order)

    def bind(threads: int) -> Launch:
        queries = projection(p.given.q, p.w_uk.permuted(0, None, 1, 2), a.q)
        results = projection(a.out, p.w_uv.permuted(0, None, 2, 1), p.given.out)
        into, back = _products((queries, results), a.element, settings)
        return sequence(into, core.launch(threads), back)

    return _with_products(p, replace(core, bind=bind), a.queries, a.q, a.out)


def expanded(p: Mla, settings: Settings) -> Schedule:
    """Plan `expanded`: form each head's keys and values."""
    a = p.with_own_keys()
    core = _fastest(a, settings, one_tile=True)  # with few queries, the products take the time

    def bind(threads: int) -> Launch:
        each = [(p.given.k, w.permuted(0, 2, 1), x) for w, x in ((p.w_uk, a.k), (p.w_uv, a.v))]
        return sequence(*_products(each, a.element, settings), core.launch(threads))

    return _with_products(p, replace(core, bind=bind), a.typical_keys, a.k, a.v)


def _temporary(element: str, shape: tuple[int, ...]) -> Strided:
    strides = c_strides(shape, size_of(element))
    return Strided(temporary(shape[0] * strides[0]), element, shape, strides)


def _products(
    operands: Iterable[tuple[Strided, ...]], element: str, settings: Settings
) -> Iterator[Launch]:
    """Make the steps of each `c = a @ b`, with the cheapest of matmul's algorithms."""
    threads = settings.threads or pool.threads
    for a, b, c in operands:
        (m, k), n = a.shape[-2:], b.shape[-1]
        shapes = zip((a, b, c), ((m, k), (k, n), (m, n)), strict=True)
        x, y, z = (operand(each.element, *shape, *each.strides[-2:]) for each, shape in shapes)
        outer = ((each.shape[:-2], each.strides[:-2]) for each in (a, b, c))
        p = Product((), m, n, k, element, x, y, z, batch_axes(c.shape[:-2], *outer, ((), ())))
        plan, schedule = choose("matmul", PRODUCTS, p.folded(), settings, None, threads)
        yield schedule.launch(plan.threads).on(a.slot, b.slot, None, None, c.slot)


def _with_products(p: Mla, core: Schedule, rows: int, *temporaries: Strided) -> Schedule:
    """Add to an attention the cost of projecting `rows` tokens a sequence, and the temporaries."""
    element = p.given.element
    multiplying = p.given.items * rows / (1.5 * native_lanes(element))
    cost = core.cost + p.weights * (multiplying + size_of(element) * CYCLES_PER_BYTE)
    shared = core.workspace.shared + sum(each.nbytes for each in temporaries)
    return replace(core, cost=cost, workspace=core.workspace._replace(shared=shared))
