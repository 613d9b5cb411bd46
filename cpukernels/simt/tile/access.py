"""Loads, stores and atomics: the elements that a mask lets through, checked against their array."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cpukernels.simt.engine.lanes import Group
from cpukernels.simt.engine.memory import VERBS, Access, Reference, bits
from cpukernels.simt.engine.undefined import Origin, worst
from cpukernels.simt.intrinsics import atomics, threads
from cpukernels.simt.ir.builder import Builder
from cpukernels.simt.ir.registry import Intrinsic
from cpukernels.simt.tile import dtypes
from cpukernels.simt.tile.arguments import SPACING, Region, Regions
from cpukernels.simt.tile.operators import require_mask
from cpukernels.simt.tile.shapes import cast
from cpukernels.simt.tile.tensor import (
    Tensor,
    common_shape,
    converted,
    expand,
    method,
    tensor,
    variable,
)


class TileAccess(Access):
    """A lane appears once for each element. Indices count elements from the argument's start."""

    region: Region

    @property
    def name(self) -> str:
        return self.region.name

    def own_indices(self) -> list[Any]:
        return [(self.address - self.region.start) // self.size]

    def find(self, kind: str, bad: Any, problem: str, severity: str = "error") -> None:
        """Report the elements at these places."""
        batch, reference = self.group.batch, self.reference
        batch.launch.find(
            kind,
            reference.site,
            f"{VERBS[reference.kind]} {self.spell(bad[0])}{problem}",
            batch.first_thread + np.unique(self.lanes[bad]),
            count=len(bad),
            severity=severity,
            array=self.name,
            index=self.index_of(bad[0]),
        )


def _locate(
    reference: Reference, group: Group, pointers: Any, mask: Any, is_unused: bool = False
) -> Iterator[TileAccess]:
    """An access for each array that is touched, without the elements that lie outside it."""
    regions: Regions = group.batch.launch.regions  # type: ignore[attr-defined]
    flat, lanes = pointers.reshape(-1), np.repeat(group.lanes, pointers[0].size)

    def access(number: int, positions: Any) -> TileAccess:
        region = regions[number]
        address = flat[positions] + (region.start - number * SPACING)
        made = TileAccess(reference, group, region.buffer, positions, lanes[positions], address, ())
        made.region = region
        return made

    def only(each: TileAccess, chosen: Any) -> Any:
        return np.arange(flat.size)[each.positions][chosen]

    active = slice(None) if mask.all() else np.flatnonzero(mask)
    if not (touched := flat[active]).size:
        return
    ends = np.array([touched.min(), touched.max()])
    first, last = regions.numbers_of(ends).tolist()
    parts = {first: active}
    if first != last:
        numbers, places = regions.numbers_of(touched), np.arange(flat.size)[active]
        parts = {number: places[numbers == number] for number in np.unique(numbers).tolist()}
    for number, positions in parts.items():
        each, region = access(number, positions), regions[number]
        is_plain = first == last and each.is_aligned and region.gaps is None
        if (
            is_plain
            and not region.excludes(ends + region.start - number * SPACING, each.size).any()
        ):
            yield each
            continue
        outside = dropped = region.excludes(each.address, each.size)
        if region.buffer.is_borrowed:  # a kernel may be given a view for the sake of its address
            dropped = (each.address < 0) | (each.address > region.buffer.nbytes - each.size)
            dropped |= each.address % each.size != 0
        unused = ", for a value that is never used" * is_unused  # Triton removes such a load
        for bad, excuse in ((dropped, unused), (outside & ~dropped, " but in its storage")):
            if bad.any():
                where, severity = f", which is not in {region}", "warning" if excuse else "error"
                each.find("out_of_bounds", np.flatnonzero(bad), where + excuse, severity)
        if not dropped.all():
            yield access(number, only(each, ~dropped)) if dropped.any() else each


def _let_through(args: Any, marks: Any) -> Any:
    """The marks that have an effect on memory: the mask's own, and those that it lets through."""
    return np.maximum(marks[1], worst([marks[0], *marks[2:]]) * args[1])


def _element(pointer: Any) -> dtypes.dtype:
    if not tensor(pointer).dtype.is_ptr():
        raise TypeError(f"expected a pointer or a tile of pointers, got {pointer!r}")
    return pointer.dtype.element_ty


def _operands(b: Builder, pointer: Tensor, mask: Any, *values: Any) -> list[Any]:
    """The pointers, the mask and the values, all in the pointers' shape."""
    allowed = require_mask(tensor(True if mask is None else mask), "a mask")
    operands = (pointer, allowed, *(converted(b, each, _element(pointer)) for each in values))
    return [expand(b, each, pointer.shape).number for each in operands]


def load(b: Builder, pointer: Any, mask: Any, other: Any) -> Tensor:
    kind = _element(pointer)
    if pointer.shape:
        given = (tensor(each) for each in (mask, other) if each is not None)
        pointer = expand(b, pointer, common_shape(pointer, *given))
    # GPUs give 0 there today, and many kernels rely on it, so this is only a warning.
    deed = "loads nothing where the mask is false and no `other` or padding is given"
    origin = Origin("uninitialized", b.site, deed, "warning")
    reference = Reference("load", b.site, "", kind.stored)

    def run(group: Group, pointers: Any, allowed: Any, fill: Any) -> Any:
        values = fill.flatten()
        for each in _locate(reference, group, pointers, allowed, number in step.dead):
            values[each.positions] = each.load(values.size)
        if other is None and mask is not None and not allowed.all():
            group.batch.undefined.produce(origin, values.size, ~allowed.ravel())
        return values.reshape(pointers.shape)

    operands = _operands(b, pointer, mask, 0 if other is None else other)
    number = b.emit(
        *("load", run, operands, variable(kind, pointer.shape)),
        spread=lambda group, args, marks: marks[2] * ~args[1],
        uses=lambda args, marks: _let_through(args, marks[:2]),
    )
    step = b.block.instructions[-1]
    return Tensor(kind, number)


def store(b: Builder, pointer: Any, mask: Any, value: Any) -> None:
    reference = Reference("store", b.site, "", _element(pointer).stored)

    def run(group: Group, pointers: Any, allowed: Any, values: Any) -> None:
        for each in _locate(reference, group, pointers, allowed):
            each.store(values.reshape(-1)[each.positions].astype(reference.dtype))
            _check_repeats(each)

    b.emit("store", run, _operands(b, pointer, mask, value), uses=_let_through)


def _check_repeats(access: TileAccess) -> None:
    """Report a store that hits one place twice.

    On a GPU, different threads hold a tile's elements, so one store can race with itself.
    """
    if (access.address[1:] > access.address[:-1]).all():
        return
    order = np.argsort(access.address, kind="stable")
    place, lane, value = (np.diff(x[order]) for x in (access.address, access.lanes, access.written))
    if len(bad := order[1:][(place == 0) & (lane == 0) & (value != 0)]):
        access.find("race", np.sort(bad), " twice in one store, with different values")


def _atomic(b: Builder, name: str, pointer: Any, mask: Any, sem: Any, *operands: Any) -> Tensor:
    """Programs take their turns in order, and within a tile the elements do."""
    kind, code, block = _element(pointer), getattr(atomics, name.upper()), b.block
    bitwise, narrow = code >= atomics.AND, kind.primitive_bitwidth < 32
    if (narrow and not (kind.itemsize == 2 and name in ("cas", "add" * kind.is_floating()))) or (
        bitwise and not kind.is_int()
    ):
        raise TypeError(f"this atomic does not take a pointer to {kind}")
    if sem not in (None, "acq_rel", "release", "acquire", "relaxed"):
        raise ValueError(f"sem is {sem!r}: expected acq_rel, release, acquire or relaxed")
    reference = Reference("atomic", b.site, "", kind.stored, operation=name)

    def run(group: Group, pointers: Any, allowed: Any, *tiles: Any) -> Any:
        result = np.zeros(pointers.size, kind.held)
        for each in _locate(reference, group, pointers, allowed):
            if name != "exch":
                each.check_set()
            each.unset(clear=True)
            columns = [tile.flatten()[each.positions] for tile in tiles]
            memory = each.elements(each.buffer.data, kind.stored)
            cells, at = np.unique(each.key, return_inverse=True)
            data, (old, new) = memory[cells].astype(kind.held), np.empty((2, len(at)), kind.held)
            atomics.updater(code)(data, at, len(at), code, columns[-1], columns[0], old, new)
            memory[cells], result[each.positions], each.written = data, old, bits(new)
            each.changed = each.written != bits(old)
            each.is_observed = target not in step.dead
            if each.is_observed and not each.changed.any():  # it waits for a lock
                group.batch.launch.polled.add(block.position)
            each.announce()
        return kind.round(result.reshape(pointers.shape))

    if sem not in ("acquire", "relaxed"):
        threads.threadfence.rule(b)
    target = variable(kind, pointer.shape)
    b.emit(f"atomic.{name}", run, _operands(b, pointer, mask, *operands), target, uses=_let_through)
    step = block.instructions[-1]
    return Tensor(kind, target)


def _read_modify_write(name: str) -> Intrinsic:
    def rule(
        b: Builder, pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None
    ) -> Tensor:
        _check_scope(scope)
        return _atomic(b, name.replace("xchg", "exch"), pointer, mask, sem, val)

    return method(rule, f"atomic_{name}")


def _check_scope(scope: Any) -> None:
    if scope not in (None, "gpu", "sys", "cta"):
        raise ValueError(f"scope is {scope!r}: expected gpu, sys or cta")


atomic_add, atomic_max, atomic_min, atomic_and, atomic_or, atomic_xor, atomic_xchg = map(
    _read_modify_write, ("add", "max", "min", "and", "or", "xor", "xchg")
)


@method
def atomic_cas(
    b: Builder, pointer: Any, cmp: Any, val: Any, sem: Any = None, scope: Any = None
) -> Tensor:
    """Store `val` where memory has the bits of `cmp`, and return what was there."""
    _check_scope(scope)
    kind = _element(pointer)
    word = dtypes.get_int_dtype(kind.primitive_bitwidth, kind.is_int_signed())
    words = (cast.rule(b, converted(b, each, kind), word, bitcast=True) for each in (cmp, val))
    found = _atomic(b, "cas", converted(b, pointer, dtypes.pointer_type(word)), None, sem, *words)
    return cast.rule(b, found, kind, bitcast=True)
