"""`pack_conv`, and the forms in which the algorithms read a weight.

A form of a plain array is built at every call. A form of a `Packed` is built once, on first use.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.family import public
from cpukernels.loops.copy import Conversion, convert_block, copy_block
from cpukernels.loops.matrix import Matrix
from cpukernels.ops.conv.arguments import check_groups
from cpukernels.ops.conv.options import whole
from cpukernels.ops.conv.problem import Convolution
from cpukernels.ops.matmul.weights import Packed
from cpukernels.runtime.arrays import Array, intake, merge_axes
from cpukernels.runtime.dtypes import float_element
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import aligned_empty
from cpukernels.simd import Span, cdiv, inline, minimum

Form = Callable[[Array], Any]

# Dispatch hands a launch only plain arrays, so a packed weight's forms are found by its `id`.
_FORMS: dict[int, dict[Hashable, Any]] = {}


def keep_forms(weight: Array) -> Array:
    """Make an array read-only, and keep the forms that are built of it for as long as it lives."""
    weight.flags.writeable = False
    _FORMS[id(weight)] = {}
    weakref.finalize(weight, _FORMS.pop, id(weight), None)
    return weight


def remembered(key: Hashable, build: Form, packed: bool) -> Form:
    """`build`, run only once for each packed weight. `key` holds all else that it depends on."""

    def form(weight: Array) -> Any:
        forms = _FORMS[id(weight)]
        if key not in forms:
            forms[key] = build(weight)
        return forms[key]

    return form if packed else build


def _held_bytes(array: Array) -> int:
    forms = _FORMS.get(id(array), {}).copy().values()
    return array.nbytes + sum(_held_bytes(each) for each in forms if isinstance(each, np.ndarray))


class PackedConv(Packed):
    """A copy of a weight, with the forms that calls have needed so far."""

    def __init__(self, weight: Array, groups: int) -> None:
        self.weight, self.groups = keep_forms(weight), groups
        self.shape, self.dtype = weight.shape, weight.dtype

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return _held_bytes(self.weight)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("Packed: its weights cannot be viewed without a copy")
        return np.array(self.weight, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(pack_conv, groups=self.groups), (self.weight,)

    def _outline(self) -> dict[str, Any]:
        return super()._outline() | {"groups": self.groups}


def unpacked(op: str, weight: Any, groups: Any) -> tuple[Any, Any, bool]:
    """The weight as an array, the number of groups, and whether the weight is packed."""
    if not isinstance(weight, PackedConv):
        return weight, groups, False
    if whole(op, "groups", groups, 0) not in (1, weight.groups):
        raise ValueError(f"{op}: groups={groups}, but the weight is packed for {weight.groups}")
    return weight.weight, weight.groups, True


@public
def pack_conv(weight: ArrayLike | Packed, *, groups: int = 1) -> Packed:
    """Keep a weight, so that a convolution need not rearrange it at every call.

    Each algorithm's form of it is built by the first call that needs it.

    Parameters
    ----------
    weight : array_like
        (out_channels, in_channels / groups, *kernel), of a float type. For `conv_transpose2d`,
        (in_channels, out_channels / groups, *kernel).
    groups : int
        It is remembered: calls need not repeat it.

    Examples
    --------
    >>> weight = ck.pack_conv(np.ones((2, 1, 3), np.float32), groups=2)
    >>> ck.conv1d(np.ones((1, 2, 4), np.float32), weight)
    array([[[3., 3.],
            [3., 3.]]], dtype=float32)
    """
    if isinstance(weight, PackedConv):
        unpacked("pack_conv", weight, groups)
        return weight
    array, groups = intake(weight, "pack_conv"), whole("pack_conv", "groups", groups, 0)
    float_element("pack_conv", "weight", array)
    try:
        if array.ndim not in (3, 4, 5):
            raise ValueError("weight must have 3, 4 or 5 axes")
        check_groups(array, groups)
    except ValueError as error:
        raise ValueError(f"pack_conv: {error} (weight has shape {array.shape})") from None
    return PackedConv(array.copy(), groups)


def with_form(p: Convolution, run: Launch, form: Form) -> Launch:
    """`run`, given this form of the weight, and a bias that the tile can load."""
    converts = p.bias and (p.bias.element != p.element or p.bias.strides.c != p.size)

    def launch(x: Array, weight: Array, bias: Any, *rest: Any) -> None:
        run(x, form(weight), np.array(bias, p.element) if converts else bias, *rest)

    return launch


def _is_contiguous(p: Convolution) -> bool:
    _, *kernel_extents = (each.taps for each in p.slides)
    n, *kernel_strides, c = p.weight.strides
    axes = zip(
        (p.groups * p.filters, p.channels, *kernel_extents), (n, c, *kernel_strides), strict=True
    )
    return merge_axes(*zip(*axes, strict=True)) in ([], [(p.weights, p.weight.size)])


def rows(p: Convolution) -> Form:
    """Contiguous, in the arithmetic's type: a row of k for each filter."""
    if p.weight.element == p.element:
        return np.ascontiguousarray
    return remembered(("rows", p.element), lambda w: np.array(w, p.element, order="C"), p.packed)


def rows_bytes(p: Convolution) -> int:
    """What `rows` allocates at every call."""
    ready = p.packed or (p.weight.element == p.element and _is_contiguous(p))
    return 0 if ready else p.weights * p.size


class _Packing(NamedTuple):
    copy: int
    groups: int
    filters: int
    k: int
    nr: int
    source_size: int
    target_size: int


@inline
def _pack_panel(index: int, _: Span, job: _Packing, count: int, weight: Span, out: Span) -> None:
    first, row = index % count * job.nr, job.nr * job.target_size
    start = weight + (index // count * job.filters + first) * job.k * job.source_size
    source = Matrix(start, job.source_size, job.k * job.source_size)
    panel = Matrix(out + index * job.k * row, row, job.target_size)
    copy_block(job.copy, job.k, minimum(job.filters - first, job.nr), source, panel, 0)


@kernel
def _pack_panels(team: Team, job: _Packing, weight: Span, out: Span) -> None:
    count = (job.filters + job.nr - 1) // job.nr
    parallel(team, job.groups * count, _pack_panel, (job, count, weight, out))


def _panels_size(p: Convolution, nr: int) -> int:
    return p.groups * cdiv(p.filters, nr) * p.k * nr * p.size


def pack_panels(p: Convolution, nr: int, threads: int) -> Form:
    """`panels[group, j // nr, i, j % nr]` is item i of the group's filter j."""
    copy = convert_block.address(Conversion(p.weight.element, p.element))
    job = _Packing(copy, p.groups, p.filters, p.k, nr, p.weight.size, p.size)
    launch, nbytes = _pack_panels.bind(job, ("uint8", "uint8"), threads), _panels_size(p, nr)

    def build(weight: Array) -> Array:
        out = aligned_empty(nbytes)
        if p.filters % nr:
            out.fill(0)
        launch(np.ascontiguousarray(weight), out)
        return out

    return build


def panels(p: Convolution, nr: int, threads: int) -> Form:
    """`pack_panels`, remembered."""
    return remembered(("panels", p.element, p.groups, nr), pack_panels(p, nr, threads), p.packed)


def panels_bytes(p: Convolution, nr: int) -> int:
    """What `panels` allocates at every call."""
    if p.packed:
        return 0
    return _panels_size(p, nr) + (0 if _is_contiguous(p) else p.weights * p.weight.size)


def packing_cycles(p: Convolution, nbytes: int) -> float:
    """The cost of building a form of this size: a transpose, and a trip to memory and back."""
    each_weight = 1.2 if p.weights * p.weight.size > machine().l2 else 0.5
    return 9000 + p.weights * each_weight + nbytes / 8 if nbytes else 0
