"""The forms in which the algorithms read a weight, and the steps that build them.

Most read panels of `width` filters, in the arithmetic's type:

    panels[group, j // width, i, j % width] is item i of the group's filter j

With a width of 1, that is a contiguous weight.

A form of a plain array is a temporary, which the first steps of every launch build. A packed
weight keeps each of its forms from the first call that needs it.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Hosted, Run
from cpukernels.dispatch.cost import threads_for
from cpukernels.loops.axes import merge_axes
from cpukernels.loops.vectors import fold_vectors
from cpukernels.ops.conv.patch import converting
from cpukernels.ops.conv.problem import Convolution
from cpukernels.ops.conv.scalar import bind_scalar
from cpukernels.ops.move.driver import schedule
from cpukernels.ops.move.plan import ordered_axes
from cpukernels.runtime.arrays import Array, c_strides
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import STATUS, Launch, Slot, arguments, sequence, temporary
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import ALIGNMENT, aligned_empty
from cpukernels.simd import Span, cdiv, load, reduce_sum, round_up, splat, traced

# An algorithm's steps take these. `with_form` supplies FORM, and only `winograd` has MARKS.
X, WEIGHT, BIAS, RESIDUAL, OUT, FORM, MARKS = arguments(7)
_BLOCK = 1024, 4096  # a task's rows and columns: so many that few transposed squares are cut


class Form(NamedTuple):
    """A rearranged weight."""

    key: Hashable  # all that it depends on, but for the weight
    nbytes: int
    build: Launch  # on the weight and so many bytes; it has no steps if the weight will do


class Panels(NamedTuple):
    """The plan of a weight's panels."""

    p: Convolution
    width: int
    across_groups: bool = False  # whether the filters of all groups count as one group's

    @property
    def filters(self) -> int:
        return self.p.filters * (self.p.groups if self.across_groups else 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """Groups, panels, channels, the taps along d, h and w, and filters."""
        p, groups = self.p, 1 if self.across_groups else self.p.groups
        taps = (axis.taps for axis in p.axes[1:])
        return groups, cdiv(self.filters, self.width), p.channels, *taps, self.width

    @property
    def source(self) -> tuple[int, ...]:
        """The weight's own strides along those axes."""
        n, d, h, w, c = self.p.weight.strides
        return self.filters * n, self.width * n, c, d, h, w, n

    @property
    def strides(self) -> tuple[int, int, int]:
        """The panels' strides along k, the filters and the groups."""
        row = self.p.k * self.p.size
        group = row if self.across_groups else round_up(self.filters, self.width) * row
        return self.width * self.p.size, row, group

    @property
    def is_the_weight(self) -> bool:
        """Whether the weight has this form already."""
        if self.width > 1 or self.p.weight.element != self.p.element:
            return False
        return [x.strides for x in merge_axes(self.shape, self.source)] in ([], [(self.p.size,)])

    @property
    def workspace(self) -> int:
        """The bytes of the temporary."""
        return 0 if self.p.packed or self.is_the_weight else math.prod(self.shape) * self.p.size

    def form(self, threads: int) -> Form:
        """Plan the copies of the whole panels, and of the last filters over a panel of zeros."""
        p, (groups, _, *items, width) = self.p, self.shape
        strides = c_strides(self.shape, p.size)

        def copy(panels: int, filters: int, source: tuple[int, ...]) -> Launch:
            """Reversed taps, as in a gradient, are read forwards: that lets squares transpose."""
            shape = groups, panels, *items, filters
            signs = [-1 if stride < 0 else 1 for stride in source]
            both = [tuple(map(operator.mul, signs, each)) for each in (source, strides)]
            last = [(n - 1) * (sign < 0) for n, sign in zip(shape, signs, strict=True)]
            starts = (sum(map(operator.mul, last, each)) for each in (source, strides))
            axes = ordered_axes(shape, *both)
            plan = schedule(converting(p.weight.element, p.element), axes, _BLOCK, 1)
            return plan.launch(threads_for(plan.cost, threads)).on(*map(Slot, (0, 1), starts))

        (weight, target), (whole, rest) = arguments(2), divmod(self.filters, width)
        steps = [copy(whole, width, self.source)] if whole and not self.is_the_weight else []
        if rest:
            zeros, last = np.zeros(width * p.weight.size, np.uint8), target.plus(whole * strides[1])
            steps.append(copy(1, width, (0,) * 6 + (p.weight.size,)).on(zeros, last))
            steps.append(copy(1, rest, self.source).on(weight.plus(whole * self.source[1]), last))
        return Form((p.element, groups, width), groups * strides[0], sequence(*steps))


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


def with_form(p: Convolution, run: Launch, form: Form, threads: int, *, checks: bool = True) -> Run:
    """Supply FORM to an algorithm's steps.

    A weight that is not finite would turn the padding's zeros to NaN. With `checks`, a step looks
    for one, and `scalar`, which is compiled only then, redoes that filter's border. It gets the
    whole call if there is a residual, which the result may have overwritten by then.
    """
    *call, marks = arguments(6)  # as the caller gives them
    if checks and p.reads_padding and not p.finite:
        detour = functools.cache(lambda: bind_scalar(p, threads, mends=not p.residual))
        check = _check_finite.bind((form.nbytes // p.size,), ("int64", p.element, *["uint8"] * 5))
        check = check.raising(lambda *given: detour()(*given[-5:]))
        check = check.on(STATUS, FORM, *call)
        run = sequence(check, run) if p.residual else sequence(run, check)
    if not form.build.steps:
        return run.on(*call, WEIGHT, marks)
    if not p.packed:
        built = temporary(form.nbytes)
        return sequence(form.build.on(WEIGHT, built), run.on(*call, built, marks))
    return Hosted(_with_kept_form, run, (form.key, _built, form.build, form.nbytes))


def _with_kept_form(run: Callable[..., None], form: tuple[Any, ...], *arrays: Any) -> None:
    """One plan serves all weights of a shape, so only the call can tell whose form is meant."""
    run(*arrays[:5], kept(arrays[1], *form), *arrays[5:])


def _built(weight: Array, build: Callable[..., None], nbytes: int) -> Array:
    built = aligned_empty(round_up(nbytes, ALIGNMENT))
    build(weight, built)
    return built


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


def kept(weight: Any, key: Hashable, build: Callable[..., Array], *more: Any) -> Array:
    """Give `build(weight, *more)`, which runs only once for an array from `keeping_forms`."""
    forms = weight.base.forms
    if key not in forms:
        forms[key] = build(weight, *more)
    return forms[key]


def held_bytes(array: Array) -> int:
    """Count an array and all forms that it keeps."""
    return array.nbytes + sum(map(held_bytes, getattr(array.base, "forms", {}).copy().values()))
