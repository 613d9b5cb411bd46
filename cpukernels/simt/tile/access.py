"""Loads, stores and atomics: the elements that a mask lets through, checked against their array."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from cpukernels.simt.engine.lanes import Group
from cpukernels.simt.engine.memory import VERBS, Access, Reference, bits
from cpukernels.simt.intrinsics import atomics, threads
from cpukernels.simt.ir.builder import Builder
from cpukernels.simt.ir.registry import Intrinsic
from cpukernels.simt.tile import dtypes
from cpukernels.simt.tile.arguments import SPACING, Region
from cpukernels.simt.tile.operators import require_mask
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
    """A lane appears once for each element. `indices` count elements from the argument's start."""

    def index_of(self, i: int) -> tuple[int, ...]:
        return (int(self.indices[0][i]),)

    def find(self, kind: str, bad: Any, problem: str) -> None:
        """Report the elements at these places."""
        batch, reference = self.group.batch, self.reference
        batch.launch.find(
            kind,
            reference.site,
            f"{VERBS[reference.kind]} {self.spell(bad[0])}{problem}",
            batch.first_thread + np.unique(self.lanes[bad]),
            count=len(bad),
            array=reference.array,
            index=self.index_of(bad[0]),
        )


def _locate(reference: Reference, group: Group, pointers: Any, mask: Any) -> Iterator[TileAccess]:
    """An access for each array that is touched, without the elements that lie outside it."""
    regions: list[Region] = group.batch.launch.regions  # type: ignore[attr-defined]
    size, flat = reference.dtype.itemsize, pointers.reshape(-1)

    def access(number: int, positions: Any) -> TileAccess:
        region, offsets = regions[number], flat[positions] - number * SPACING
        named = dataclasses.replace(reference, array=region.name)
        lanes = group.lanes[positions // pointers[0].size]
        address, indices = region.start + offsets, [offsets // size]
        return TileAccess(named, group, region.buffer, positions, lanes, address, indices)

    active = np.flatnonzero(mask)
    numbers = np.clip((flat[active] + SPACING // 2) // SPACING, 0, len(regions) - 1)
    for number in np.flatnonzero(np.bincount(numbers)).tolist():
        each, region = access(number, active[numbers == number]), regions[number]
        if (outside := region.excludes(each.address, size)).any():
            each.find("out_of_bounds", np.flatnonzero(outside), f", which is not in {region}")
            each = access(number, each.positions[~outside])
        if len(each.lanes):
            yield each


def _element(pointer: Any) -> dtypes.dtype:
    if not tensor(pointer).dtype.is_ptr():
        raise TypeError(f"expected a pointer or a tile of pointers, got {pointer!r}")
    return pointer.dtype.element_ty


def _operands(b: Builder, pointer: Tensor, mask: Any, *values: Any) -> list[Any]:
    """The pointers, the mask and the values, all in the pointers' shape."""
    allowed = require_mask(tensor(True if mask is None else mask), "a mask")
    operands = (pointer, allowed, *(converted(b, each, _element(pointer)) for each in values))
    return [expand(b, each, pointer.shape).number for each in operands]


@Intrinsic
def load(
    b: Builder,
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    *,
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> Tensor:
    """Elements that the mask leaves out are `other`. Without one, they are 0."""
    kind = _element(pointer)
    if mask is None and other is not None:
        raise ValueError("other needs a mask")
    if pointer.shape:
        given = (tensor(each) for each in (mask, other) if each is not None)
        pointer = expand(b, pointer, common_shape(pointer, *given))
    reference = Reference("load", b.site, "", kind.stored)

    def run(group: Group, pointers: Any, allowed: Any, fill: Any) -> Any:
        values = fill.flatten()
        for each in _locate(reference, group, pointers, allowed):
            values[each.positions] = each.load()
        return values.reshape(pointers.shape)

    operands = _operands(b, pointer, mask, 0 if other is None else other)
    return Tensor(kind, b.emit("load", run, operands, variable(kind, pointer.shape)))


@method
def store(
    b: Builder,
    pointer: Any,
    value: Any,
    mask: Any = None,
    *,
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    """The value is converted to the type that the pointer points to."""
    reference = Reference("store", b.site, "", _element(pointer).stored)

    def run(group: Group, pointers: Any, allowed: Any, values: Any) -> None:
        for each in _locate(reference, group, pointers, allowed):
            each.store(values.reshape(-1)[each.positions].astype(reference.dtype))
            _check_repeats(each)

    b.emit("store", run, _operands(b, pointer, mask, value))


def _check_repeats(access: TileAccess) -> None:
    """Report a store that hits one place twice.

    On a GPU, different threads hold a tile's elements, so one store can race with itself.
    """
    order = np.argsort(access.address, kind="stable")
    place, lane, value = (np.diff(x[order]) for x in (access.address, access.lanes, access.written))
    if len(bad := order[1:][(place == 0) & (lane == 0) & (value != 0)]):
        access.find("race", np.sort(bad), " twice in one store, with different values")


def _atomic(b: Builder, name: str, pointer: Any, mask: Any, sem: Any, *operands: Any) -> Tensor:
    """Programs take their turns in order, and within a tile the elements do."""
    kind, code, block = _element(pointer), getattr(atomics, name.upper()), b.block
    bitwise, narrow = code >= atomics.AND, kind.primitive_bitwidth < 32
    if (narrow and not (kind.is_floating() and name == "add")) or (bitwise and not kind.is_int()):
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
            columns = [tile.reshape(-1)[each.positions] for tile in tiles]
            memory = each.elements(each.buffer.data, kind.stored)
            cells, at = np.unique(each.key, return_inverse=True)
            data, (old, new) = memory[cells].astype(kind.held), np.empty((2, len(at)), kind.held)
            atomics.updater(code)(data, at, len(at), code, columns[-1], columns[0], old, new)
            memory[cells], result[each.positions], each.written = data, old, bits(new)
            each.changed = each.written != bits(old)
            if not each.changed.any() and target not in step.dead:  # it waits for a lock
                group.batch.launch.polled.add(block.position)
            each.announce()
        return kind.round(result.reshape(pointers.shape))

    if sem not in ("acquire", "relaxed"):
        threads.threadfence.rule(b)
    target = variable(kind, pointer.shape)
    b.emit(f"atomic.{name}", run, _operands(b, pointer, mask, *operands), target)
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
    if scope not in (None, "gpu", "sys"):
        raise ValueError(f"scope={scope!r} is not supported: expected gpu or sys")


atomic_add, atomic_max, atomic_min, atomic_and, atomic_or, atomic_xor, atomic_xchg = map(
    _read_modify_write, ("add", "max", "min", "and", "or", "xor", "xchg")
)


@method
def atomic_cas(
    b: Builder, pointer: Any, cmp: Any, val: Any, sem: Any = None, scope: Any = None
) -> Tensor:
    """Store `val` where memory has the bits of `cmp`, and return what was there."""
    _check_scope(scope)
    if not _element(pointer).is_int():
        raise TypeError(f"atomic_cas is supported only on integers, not on {_element(pointer)}")
    return _atomic(b, "cas", pointer, None, sem, cmp, val)
