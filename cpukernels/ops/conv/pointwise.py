"""`pointwise`: a kernel of one tap is a plain matrix product, of pixels by channels by filters."""

import math
from dataclasses import replace

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import merge_axes
from cpukernels.loops.matrix import Operand, operand
from cpukernels.ops.conv import weights
from cpukernels.ops.conv.problem import Convolution, Index, Tensor, index_of
from cpukernels.ops.matmul.product import RESIDUAL, A, C, Product
from cpukernels.ops.matmul.table import PRODUCTS
from cpukernels.runtime.launch import Launch
from cpukernels.simd import native_lanes

_ABSENT = Tensor("", Index(0, 0, 0, 0, 0))


def is_a_matrix_product(p: Convolution) -> str | None:
    """The legality of `pointwise`."""
    if p.taps > 1:
        return "the kernel has more than one tap"
    if any(each.before or each.reads_padding for each in p.slides):
        return "it has padding"
    return None if p.groups == 1 else "it has groups"


def product_of(p: Convolution, x: Tensor, b: Operand) -> Product:
    """One group's product. `x` has a pixel for each of the output's, and k channels."""
    residual = p.residual or _ABSENT
    strides = x.strides[:4], (0,) * 4, p.out.strides[:4], residual.strides[:4]
    *batch, rows = merge_axes(p.space, *strides, least=1)
    m, n = rows.extent, p.filters
    return Product(
        p.results,
        m,
        n,
        p.k,
        p.element,
        operand(x.element, m, p.k, rows.strides[A], x.strides.c),
        b,
        operand(p.out.element, m, n, rows.strides[C], p.out.strides.c),
        tuple(batch),
        p.bias and Operand(p.bias.element, 0, p.bias.strides.c),
        p.residual and operand(residual.element, m, n, rows.strides[RESIDUAL], residual.strides.c),
        p.activation,
    )


def _ranking(settings: Settings, schedule: Schedule) -> tuple[bool, float]:
    limit = math.inf if settings.workspace_limit is None else settings.workspace_limit
    return schedule.workspace.total(1) > limit, schedule.cost


def multiply(product: Product, settings: Settings) -> Schedule:
    """The cheapest of the matmul's algorithms."""
    usable = (each for each in PRODUCTS if each.reproducible or not settings.reproducible)
    schedules = (
        each.schedule(product, settings)
        for each in usable
        if not (each.reference or each.legal(product))
    )
    return min(schedules, key=lambda each: _ranking(settings, each))


def _with_panels(p: Convolution, x: Tensor, settings: Settings) -> Schedule:
    nr = settings.layout.get("matmul", "nr_vectors") * native_lanes(p.element)
    product = product_of(p, x, Operand(p.element, nr * p.size, p.k * p.size))
    inner = multiply(product._replace(panel=nr), settings)

    def bind(threads: int) -> Launch:
        run, form = inner.bind(threads), weights.panels(p, nr, threads)
        return lambda x, weight, bias, residual, out: run(x, form(weight), bias, residual, out)

    return Schedule(inner.cost, bind, inner.workspace, inner.tasks, inner.layout)


def pointwise(p: Convolution, settings: Settings) -> Schedule:
    """A stride is just a longer step from one row of the product to the next."""
    steps = (stride * each.stride for stride, each in zip(p.x.strides, p.slides, strict=False))
    x = Tensor(p.x.element, index_of(steps, p.x.strides.c))
    b = operand(p.weight.element, p.k, p.filters, p.weight.strides.c, p.weight.strides.n)
    ways = [multiply(product_of(p, x, b), settings)]
    if p.packed:
        ways.append(_with_panels(p, x, settings))
    schedule = min(ways, key=lambda each: _ranking(settings, each))
    # Where the two cost models come close, the matmul, which copies less, is the quicker.
    return replace(schedule, cost=0.85 * schedule.cost)
