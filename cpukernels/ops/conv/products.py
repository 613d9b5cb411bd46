"""`pointwise` and `im2col`: convolutions that `matmul` computes, as pixels by k by filters.

A kernel of one tap is a matrix product as it stands. For any other, `im2col` writes out every
pixel's inputs as one matrix, which is as many times larger than the input as the kernel has taps.
It shows what `implicit` gains by never building that matrix.
"""

from dataclasses import replace
from typing import NamedTuple

from cpukernels.dispatch.algorithm import IllegalError, Run, Schedule, choose
from cpukernels.dispatch.cost import CALL
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import merge_axes
from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Operand, operand
from cpukernels.ops.conv.patch import (
    CopyBox,
    Patch,
    clear,
    converting,
    copy_box,
    gather,
    patch_axis,
)
from cpukernels.ops.conv.problem import Convolution, Index, Tensor, View, index_of, strides_of
from cpukernels.ops.conv.weights import BIAS, FORM, OUT, RESIDUAL, Panels, X, with_form
from cpukernels.ops.matmul.pack import panel_strides
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.table import PRODUCTS
from cpukernels.runtime.arrays import c_strides
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, sequence, temporary
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, inline, native_lanes

_LARGEST_MATRIX = 4 << 30  # bytes
_GROUP_CYCLES = 30_000  # for the steps of a group, which start with cold caches and idle threads


class UnfoldParameters(NamedTuple):
    """The im2col matrix of one group, as a patch that has a run for each tap."""

    copy_box: CopyBox
    convert: CopyBlock
    patch: Patch
    x: Index
    box: Index  # all pixels of one channel
    channels: int
    padded: int


@kernel
def unfold(team: Team, p: UnfoldParameters, x: Span, matrix: Span) -> None:
    """Write `matrix[c][tap][pixel]`."""
    if p.padded:
        clear(matrix, p.patch.nbytes)
    parallel(team, p.channels, _unfold_channel, (p, View(x, p.x), matrix))


@inline
def _unfold_channel(c: int, _: Span, p: UnfoldParameters, x: View, matrix: Span) -> None:
    target = matrix + c * p.patch.strides.c
    gather(p.copy_box, p.convert, p.patch, x, Index(0, 0, 0, 0, c), p.box, target)


def matrix_fits(p: Convolution) -> str | None:
    """`im2col` is legal if its matrix takes at most 4 GiB."""
    return "its matrix would pass 4 GiB" if p.pixels * p.k * p.size > _LARGEST_MATRIX else None


def im2col(p: Convolution, settings: Settings) -> Schedule:
    """Unfold and multiply one group after another."""
    row, cells = p.pixels * p.size, c_strides(p.space, p.size)
    axes = tuple(patch_axis(axis, axis.taps, axis.stride) for axis in p.axes)
    patch = Patch(axes, index_of(cells, p.taps * row), row, p.k * row)
    rows, b = Panels(p, 1), operand(p.element, p.k, p.filters, p.size, p.k * p.size)
    inner = _multiply(_product(p, Tensor(p.element, index_of(cells, row)), b), settings)

    def bind(threads: int) -> Run:
        copy, box = (copy_box.of(), converting(p.x.element, p.element)), index_of(p.space, 1)
        parameters = UnfoldParameters(*copy, patch, p.x.strides, box, p.channels, p.reads_padding)
        fill, multiply = unfold.bind(parameters, ("uint8", "uint8"), threads), inner.launch(threads)
        matrix, steps = temporary(patch.nbytes), list[Launch]()
        others = (BIAS, p.bias), (RESIDUAL, p.residual), (OUT, p.out)
        for group in range(p.groups):
            first = group * p.filters
            parts = (slot.plus(first * x.strides.c) if x else None for slot, x in others)
            steps.append(fill.on(X.plus(group * p.channels * p.x.strides.c), matrix))
            steps.append(multiply.on(matrix, FORM.plus(first * p.k * p.size), *parts))
        return with_form(p, sequence(*steps), rows.form(threads), threads)

    per_thread, shared = inner.workspace
    workspace = Workspace(per_thread, shared + patch.nbytes + rows.workspace)
    cost = p.groups * (1.5 * inner.cost + patch.nbytes + 2 * CALL * p.k + _GROUP_CYCLES)
    return Schedule(cost, bind, workspace, inner.tasks, inner.layout)


def is_a_matrix_product(p: Convolution) -> str | None:
    """`pointwise` is legal for one tap, one group and no padding."""
    if p.taps > 1:
        return "the kernel has more than one tap"
    if p.reads_padding or any(axis.before for axis in p.axes):
        return "it has padding"
    return None if p.groups == 1 else "it has groups"


def pointwise(p: Convolution, settings: Settings) -> Schedule:
    """Multiply `x` where it lies. A stride is a longer step from row to row.

    With the channels last, the weight is the B of the product, and a packed one keeps B's panels.
    """
    steps = (stride * axis.stride for stride, axis in zip(p.x.strides, p.axes, strict=False))
    x = Tensor(p.x.element, index_of(steps, p.x.strides.c))
    if p.packed and p.channels_last:
        nr = settings.layout.get("matmul", "nr_vectors") * native_lanes(p.element)
        b = Operand(p.element, *panel_strides(p.k, nr, p.size))
        product = _product(p, x, b)._replace(panel=nr)
        inner = _multiply(product, settings)

        def bind(threads: int) -> Run:
            run = inner.launch(threads).on(X, FORM, BIAS, RESIDUAL, OUT)
            return with_form(p, run, Panels(p, nr).form(threads), threads)

        schedule = replace(inner, bind=bind)
    else:
        b = operand(p.weight.element, p.k, p.filters, p.weight.strides.c, p.weight.strides.n)
        product = _product(p, x, b)
        schedule = _multiply(product, settings)
    # Where the two estimates come close, the matmul, which copies less, is the quicker. That ends
    # where strides cut it into a small product for each row of pixels.
    is_cut = product.items > p.space[0]
    return replace(schedule, cost=(1.5 if is_cut else 0.85) * schedule.cost)


def _product(p: Convolution, x: Tensor, b: Operand) -> Product:
    """State one group's product. `x` has a pixel for each of the output's, and k channels."""
    strides = x.strides[:4], (0,) * 4, p.out.strides[:4], strides_of(p.residual)[:4]
    *batch, rows = merge_axes(p.space, *strides, least=1)
    m, (a_step, _, c_step, skip_step) = rows
    a = operand(x.element, m, p.k, a_step, x.strides.c)
    c = operand(p.out.element, m, p.filters, c_step, p.out.strides.c)
    bias, skip = p.bias and Operand(p.bias.element, 0, p.bias.strides.c), p.residual
    residual = skip and operand(skip.element, m, p.filters, skip_step, skip.strides.c)
    sizes = m, p.filters, p.k, p.element
    return Product(p.results, *sizes, a, b, c, tuple(batch), bias, residual, p.activation)


def _multiply(product: Product, settings: Settings) -> Schedule:
    """Let dispatch choose among the matmul's fast algorithms."""
    table = [each for each in PRODUCTS if not each.reference]
    try:
        _, schedule = choose("matmul", table, product, settings, None, 1)
    except IllegalError:  # none meets the limit, which dispatch will say of the convolution
        unlimited = replace(settings, workspace_limit=None)
        _, schedule = choose("matmul", table, product, unlimited, None, 1)
    # It is priced at its sizes rounded up, and the other convolutions at their own.
    return replace(schedule, cost=schedule.cost * (product.flops + 1) / (product.nominal.flops + 1))
