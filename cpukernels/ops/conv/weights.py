"""The forms in which the algorithms read a weight, and the steps that build them.

    rows      contiguous, in the arithmetic's type: a row of k for each filter
    panels    `panels[group, j // nr, i, j % nr]` is item i of the group's filter j

A form of a plain array is a temporary, which the first steps of every launch build. A packed
weight keeps each of its forms from the first call that needs it.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Run
from cpukernels.loops.axes import merge_axes
from cpukernels.loops.copy import Conversion, CopyBlock, convert_block
from cpukernels.loops.matrix import Matrix
from cpukernels.loops.vectors import fold_vectors
from cpukernels.ops.conv.naive import bind_naive
from cpukernels.ops.conv.patch import BoxCopy, View, box_copy, clear, copy_box
from cpukernels.ops.conv.problem import Convolution, Index, Tensor
from cpukernels.runtime.arrays import Array, c_strides
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import STATUS, Launch, arguments, sequence, temporary
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import ALIGNMENT, aligned_empty
from cpukernels.simd import Span, cdiv, inline, load, minimum, reduce_sum, round_up, splat, traced

# An algorithm's steps take these. `with_form` supplies FORM, and only `winograd` has MARKS.
X, WEIGHT, BIAS, RESIDUAL, OUT, FORM, MARKS = arguments(7)


class Form(NamedTuple):
    """A rearranged weight."""

    key: Hashable  # all that it depends on, but for the weight
    nbytes: int
    build: Launch  # on the weight and so many bytes


class PanelParameters(NamedTuple):
    """Sizes for packing contiguous weights."""

    copy: CopyBlock
    groups: int
    filters: int
    k: int
    nr: int
    source_size: int
    target_size: int


@kernel
def _pack_panels(team: Team, p: PanelParameters, weight: Span, panels: Span) -> None:
    count = cdiv(p.filters, p.nr)
    if p.filters % p.nr:
        clear(panels, p.groups * count * p.k * p.nr * p.target_size)
    parallel(team, p.groups * count, _pack_panel, (p, count, weight, panels))


@inline
def _pack_panel(index: int, _: Span, p: PanelParameters, count: int, w: Span, out: Span) -> None:
    first, row = index % count * p.nr, p.nr * p.target_size
    start = w + (index // count * p.filters + first) * p.k * p.source_size
    source = Matrix(start, p.source_size, p.k * p.source_size)
    panel = Matrix(out + index * p.k * row, row, p.target_size)
    p.copy(p.k, minimum(p.filters - first, p.nr), source, panel)


class CopyParameters(NamedTuple):
    """A box, and its strides in both arrays."""

    copy: BoxCopy
    extents: Index
    source: Index
    target: Index


@kernel
def _copy_array(_: Team, p: CopyParameters, source: Span, target: Span) -> None:
    copy_box(p.copy, p.extents, View(source, p.source), View(target, p.target))


@kernel
def _check_finite(
    _: Team, p: tuple[int], status: Span, form: Span, x: Any, w: Any, b: Any, skip: Any, out: Any
) -> None:
    """Fault unless `p[0]` weights are finite. The other arrays are for the fault's handler."""
    status[0] = _has_non_finite(form, p[0])


@traced
def _has_non_finite(x: Span, count: int) -> Any:
    zero = splat(0, x.element)  # times any finite number, it stays zero
    total = fold_vectors(count, zero.lanes, lambda j, live, s: s * load(x, j, live), zero)
    return reduce_sum(total) != 0


def with_form(
    p: Convolution, run: Launch, form: Form | None, threads: int, *, checks: bool = True
) -> Run:
    """Supply FORM to an algorithm's steps. None stands for the weight as it is.

    A weight that is not finite would turn the padding's zeros to NaN. With `checks`, a step looks
    for one, and leaves the call to `naive`, which is compiled only then.
    """
    *call, marks = arguments(6)  # as the caller gives them
    if checks and p.reads_padding and not p.finite:
        detour = functools.cache(lambda: bind_naive(p, threads))
        count = form.nbytes // p.size if form else p.weights
        check = _check_finite.bind((count,), ("int64", p.element, *["uint8"] * 5))
        check = check.raising(lambda *given: detour()(*given[-5:]))
        run = sequence(check.on(STATUS, FORM, *call), run)
    if not form:
        return run.on(*call, WEIGHT, marks)
    if not p.packed:
        built = temporary(form.nbytes)
        return sequence(form.build.on(WEIGHT, built), run.on(*call, built, marks))

    def build(weight: Array) -> Array:
        built = aligned_empty(round_up(form.nbytes, ALIGNMENT))
        form.build(weight, built)
        return built

    # One plan serves all weights of a shape, so only the call can tell whose form is meant.
    function, key = run.function, form.key
    return lambda x, w, bias, residual, out, *more: function(
        x, w, bias, residual, out, kept(w, key, build), *more
    )


def with_plain_bias(p: Convolution, run: Launch) -> Launch:
    """Give the steps a bias that the tile can load: contiguous, in the arithmetic's type."""
    if not p.bias or (p.bias.element == p.element and p.bias.strides.c == p.size):
        return run
    count = p.groups * p.filters
    plain, convert = temporary(count * p.size), _dense(p, p.bias, Index(1, 1, 1, 1, count))
    return sequence(convert.on(BIAS, plain), run.on(X, WEIGHT, plain, RESIDUAL, OUT, FORM, MARKS))


def _dense(p: Convolution, source: Tensor, box: Index) -> Launch:
    """Convert a box to a contiguous array of the arithmetic's type, with the axes n, c, d, h, w."""
    n, c, d, h, w = c_strides((box.n, box.c, box.d, box.h, box.w), p.size)
    copy = box_copy(source.element, p.element)
    parameters = CopyParameters(copy, box, source.strides, Index(n, d, h, w, c))
    return _copy_array.bind(parameters, ("uint8", "uint8"))


def _extents(p: Convolution) -> Index:
    return Index(p.groups * p.filters, p.axes[1].taps, p.axes[2].taps, p.axes[3].taps, p.channels)


def _is_contiguous(p: Convolution) -> bool:
    shape, strides = ((x.n, x.c, x.d, x.h, x.w) for x in (_extents(p), p.weight.strides))
    return [axis.strides for axis in merge_axes(shape, strides)] in ([], [(p.weight.size,)])


def rows(p: Convolution) -> Form | None:
    """Make the form `rows`, unless the weight has it already."""
    if p.weight.element == p.element and _is_contiguous(p):
        return None
    return Form(("rows", p.element), p.weights * p.size, _dense(p, p.weight, _extents(p)))


def rows_bytes(p: Convolution) -> int:
    """Count the temporaries of `rows`."""
    ready = p.packed or (p.weight.element == p.element and _is_contiguous(p))
    return 0 if ready else p.weights * p.size


def panels(p: Convolution, nr: int, threads: int) -> Form:
    """Make the form `panels`. A strided weight goes through `rows`."""
    source = p.weight if _is_contiguous(p) else p.weight._replace(element=p.element)
    copy = convert_block.of(Conversion(source.element, p.element))
    parameters = PanelParameters(copy, p.groups, p.filters, p.k, nr, source.size, p.size)
    pack = _pack_panels.bind(parameters, ("uint8", "uint8"), threads)
    key, nbytes = ("panels", p.element, p.groups, nr), _panels_size(p, nr)
    return derived(None if _is_contiguous(p) else rows(p), Form(key, nbytes, pack))


def derived(first: Form | None, second: Form) -> Form:
    """Build the second form from the first, in place of the weight."""
    if not first:
        return second
    (weight, target), between = arguments(2), temporary(first.nbytes)
    steps = first.build.on(weight, between), second.build.on(between, target)
    return second._replace(build=sequence(*steps))


def _panels_size(p: Convolution, nr: int) -> int:
    return p.groups * round_up(p.filters, nr) * p.k * p.size


def panels_bytes(p: Convolution, nr: int) -> int:
    """Count the temporaries of `panels`."""
    return 0 if p.packed else _panels_size(p, nr) + (not _is_contiguous(p)) * p.weights * p.size


def packing_cycles(p: Convolution, nbytes: int) -> float:
    """Estimate building a form of this size: a transpose, and a trip to memory and back."""
    each_weight = 1.2 if p.weights * p.weight.size > machine().l2 else 0.5
    return 9000 + p.weights * each_weight + nbytes / 8 if nbytes else 0


class _Owner(np.ndarray[Any, Any]):
    """A packed weight's memory and its forms. It is the `base` of the array that launches get."""

    forms: dict[Hashable, Array]


def keeping_forms(weight: Array) -> Array:
    """Copy a weight to a read-only array that keeps its forms for as long as it lives."""
    owner = _Owner(weight.shape, weight.dtype)
    owner[...], owner.forms, owner.flags.writeable = weight, {}, False
    return owner.view(np.ndarray)


def kept(weight: Any, key: Hashable, build: Callable[[Array], Array]) -> Array:
    """Give `build(weight)`, which runs only once for an array from `keeping_forms`."""
    forms = weight.base.forms
    if key not in forms:
        forms[key] = build(weight)
    return forms[key]


def held_bytes(array: Array) -> int:
    """Count an array and all forms that it keeps."""
    return array.nbytes + sum(map(held_bytes, getattr(array.base, "forms", {}).copy().values()))
