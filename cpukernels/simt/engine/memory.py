"""Buffers, and the accesses of a group of lanes to them, with the checks of bounds and unset bytes.

An address is a buffer's number and a byte offset, so one variable can hold a global array in one
lane and a shared one in the next.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpukernels.simt.engine.buffer import Buffer
from cpukernels.simt.engine.lanes import Group
from cpukernels.simt.engine.undefined import Origin
from cpukernels.simt.ir.program import DType, Site

VERBS = {"load": "reads", "store": "writes", "atomic": "atomically updates"}


def bits(values: Any) -> Any:
    """An int64 for each lane that is equal where the bytes are (for 16 bytes, a hash)."""
    size = values.nbytes // len(values)
    words = np.ascontiguousarray(values).reshape(len(values), -1).view(f"i{min(size, 8)}")
    if size <= 8:
        return words[:, 0].astype(np.int64)
    return words[:, 0] + words[:, 1] * 0x5851F42D4C957F2D


@dataclass(frozen=True, eq=False)
class Reference:
    """A load, a store or an atomic in the source."""

    kind: str
    site: Site
    array: str  # as the source spells it
    dtype: DType
    count: int = 1  # consecutive elements that move as one vector
    operation: str = ""  # of an atomic


@dataclass(eq=False)
class Access:
    """What the lanes of one instruction do to one buffer."""

    reference: Reference
    group: Group
    buffer: Buffer
    positions: Any  # of these lanes in the group: an array, or a slice of everything
    lanes: Any
    address: Any  # int64 byte offsets into the buffer's data
    indices: Sequence[Any]  # over the whole group
    fields: Sequence[Any] = ()  # as `locate` takes them
    written: Any = None  # `bits` of what a store or an atomic leaves
    changed: Any = None  # for each lane, whether that differs from what was there
    is_observed: bool = False  # whether the kernel reads an atomic's result

    def __post_init__(self) -> None:
        self.size = self.reference.dtype.itemsize * self.reference.count  # bytes for each lane
        union = self.size
        if np.count_nonzero(self.address & self.size - 1):  # which is far cheaper than a reduction
            union |= int(np.bitwise_or.reduce(self.address))
        self.grain = union & -union  # the largest power of two in the size and in every address
        self.is_aligned = self.grain == self.size
        # What to index `elements` with.
        self.key = self.address >> self.size.bit_length() - 1 if self.is_aligned else self.address

    @property
    def name(self) -> str:
        """What findings call the array."""
        return self.reference.array

    @property
    def width(self) -> int:
        """Bytes in each hardware access.

        A complex number in global memory moves as two, since only its parts are sure to be aligned.
        """
        halves = self.reference.dtype.kind == "c" and self.reference.count == 1
        return self.size // 2 if halves and self.buffer.space == "global" else self.size

    def elements(self, data: Any, dtype: Any) -> Any:
        """Bytes as elements. If the access is not aligned, one starts at every byte."""
        count, size = self.reference.count, self.size
        if self.is_aligned:
            data = data[:-rest] if (rest := len(data) % size) else data  # if it is borrowed
            return data.view(dtype) if count == 1 else data.view(dtype).reshape(-1, count)
        return np.ndarray(len(data) - size + 1, (dtype, (count,) * (count > 1)), data, 0, 1)

    def own_indices(self) -> list[Any]:
        return [self.own(each).astype(np.int64) for each in self.indices]

    def index_of(self, i: int) -> tuple[int, ...]:
        return tuple(int(each[i]) for each in self.own_indices())

    def spell(self, i: int) -> str:
        """The element that the i-th lane touches."""
        index = ", ".join(map(str, self.index_of(i)))
        return f"{self.name}[{index}]" if index else self.name

    def own(self, value: Any) -> Any:
        """These lanes' part of a value of the group."""
        return value[self.positions] if value.ndim else np.full(len(self.lanes), value)

    def unset(self, clear: bool) -> Any:
        """Which lanes touch a byte that was never written, or None."""
        if self.buffer.unset is None:
            return None
        itemsize = self.reference.dtype.itemsize
        flags = self.elements(self.buffer.unset, f"u{itemsize}" if itemsize < 16 else "c16")
        found = flags[self.key]
        if not np.count_nonzero(found):
            return None
        if clear:
            flags[self.key] = 0
        return found.reshape(len(found), -1).any(axis=1)

    def check_set(self) -> None:
        """Report an atomic on unset bytes. Its result goes straight back to memory."""
        if (unset := self.unset(clear=False)) is not None:
            i, reference = int(unset.argmax()), self.reference
            self.group.batch.launch.find(
                "uninitialized",
                reference.site,
                f"{VERBS[reference.kind]} {self.spell(i)} in {self.buffer.space} memory, "
                "which nothing has written",
                self.group.batch.first_thread + self.lanes[unset],
                array=self.name,
                index=self.index_of(i),
            )

    def load(self, size: int) -> Any:
        """Read these of an instruction's `size` elements. Those never written are undefined."""
        reference = self.reference
        values = self.elements(self.buffer.data, reference.dtype)[self.key]
        if (unset := self.unset(clear=False)) is not None:
            deed = f"reads {{}} in {self.buffer.space} memory, which nothing has written"
            origin = Origin("uninitialized", reference.site, deed, array=self.name)
            positions = np.arange(size)[self.positions][unset]
            index = [each[unset] for each in self.own_indices()]
            self.group.batch.undefined.produce(origin, size, positions, index)
        self.announce()
        return values

    def store(self, values: Any) -> None:
        elements = self.elements(self.buffer.data, self.reference.dtype)
        self.written = bits(values)
        self.changed = bits(elements[self.key]) != self.written
        if (unset := self.unset(clear=True)) is not None:
            self.changed |= unset
        elements[self.key] = values
        self.announce()

    def announce(self) -> None:
        launch = self.group.batch.launch
        if self.changed is not None and np.count_nonzero(self.changed):
            launch.changes += 1
        for observer in launch.observers:
            observer.access(self)


def locate(reference: Reference, group: Group, fields: Sequence[Any]) -> Iterator[Access]:
    """Resolve indices to addresses, and drop the lanes that are out of bounds.

    The fields are a buffer's number, an offset, the two numbers of `Array.stray`, and then the
    indices, the shape and the strides.
    """
    number, address, stray_index, stray_extent = fields[:4]
    ndim = (len(fields) - 4) // 3
    indices, shape, strides = (fields[4 + k * ndim : 4 + (k + 1) * ndim] for k in range(3))
    outside: Any = None
    if stray_extent.ndim or stray_extent >= 0:
        outside = group.spread(stray_extent >= 0)
        if outside.any():
            i = int(outside.argmax())
            index, extent = (int(group.spread(x)[i]) for x in (stray_index, stray_extent))
            detail = f"{reference.array}, a view at index {index} of an axis of length {extent}"
            _report(reference, group, outside, detail, (index,))
    steps: list[Any] = []
    forwards = group.batch.launch.forwards
    for axis, (index, extent, stride) in enumerate(zip(indices, shape, strides, strict=True)):
        end = extent - (reference.count - 1) if reference.count > 1 and axis == ndim - 1 else extent
        signed = index.dtype.kind != "u"
        if index.dtype.itemsize < 8 or not signed:
            index = index.astype(np.int64)
        if index.ndim and not extent.ndim:  # a negative index is huge when taken as unsigned
            is_inside = not np.count_nonzero(index.view(np.uint64) >= max(int(end), 0))
        else:
            is_inside = not extent.ndim and 0 <= index < end
        if not is_inside:
            if signed:
                index = from_the_end((reference, axis), group, index, extent)
            bad = group.spread((index < 0) | (index >= end))
            if np.count_nonzero(bad):
                i = int(bad.argmax())
                at, sizes = (tuple(int(group.spread(x)[i]) for x in y) for y in (indices, shape))
                detail = f"{reference.array}{list(at)}, outside axis {axis} of the shape {sizes}"
                _report(reference, group, bad, detail, at)
                outside = bad if outside is None else outside | bad
        else:
            forwards.add((reference, axis))
        if index.ndim or stride.ndim:
            steps.append(index * stride)
        else:  # what all lanes share is summed first, as a scalar
            address = address + index * stride
    address = group.spread(sum(steps, address))
    if (
        reference.count > 1
        and (bad := address % (reference.count * reference.dtype.itemsize)).any()
    ):
        detail = f"a vector of {reference.array} at an address that is not aligned to its size"
        _report(reference, group, bad != 0, detail, None)
        outside = (bad != 0) | (False if outside is None else outside)
    for each in np.unique(number) if number.ndim else (number,):
        chosen = number == each if number.ndim else None
        if outside is not None:
            chosen = ~outside if chosen is None else chosen & ~outside
        positions = slice(None) if chosen is None else chosen.nonzero()[0]
        buffer, lanes, own = group.batch.buffers[each], group.lanes[positions], address[positions]
        if buffer.space == "shared":
            own = own + group.shared_bases(buffer.stride)[positions]
        elif buffer.space == "local":
            own = own + group.local_bases(buffer.stride)[positions]
        elif buffer.space == "constant" and reference.kind != "load" and len(lanes):
            site = reference.site
            raise TypeError(f"{site.file}:{site.line}: {reference.array} is a constant array")
        if len(lanes):
            yield Access(reference, group, buffer, positions, lanes, own, indices, fields)


def from_the_end(place: tuple[Reference, int], group: Group, index: Any, extent: Any) -> Any:
    """Wrap a negative index round, and note which way this place in the source counts.

    A place that counts from the start, and also reaches -1 but no further, is reported at the end.
    """
    launch, (reference, axis), negative = group.batch.launch, place, index < 0
    if np.count_nonzero(negative) < negative.size:
        launch.forwards.add(place)
    if not np.count_nonzero(negative):
        return index
    if np.count_nonzero(index < -1):  # this is no slip by one
        launch.backwards[place] = None
    elif place not in launch.backwards:
        launch.backwards[place] = functools.partial(
            launch.find,
            "negative_index",
            reference.site,
            f"computes the index -1 for axis {axis} of {reference.array}, which counts from "
            "the end, though elsewhere this index counts from the start",
            group.batch.first_thread + group.lanes[group.spread(negative)],
            severity="warning",
            array=reference.array,
            index=(-1,),
        )
    return np.where(negative, index + extent, index)[()]


def _report(reference: Reference, group: Group, bad: Any, detail: str, index: Any) -> None:
    group.batch.launch.find(
        "out_of_bounds",
        reference.site,
        f"{VERBS[reference.kind]} {detail}",
        group.batch.first_thread + group.lanes[bad],
        array=reference.array,
        index=index,
    )


def gather(reference: Reference, group: Group, parts: list[tuple[Access, Any]]) -> Any:
    """One value for the group from those of its accesses. A lane out of bounds gets 0."""
    if len(parts) == 1 and len(parts[0][1]) == group.size:
        return parts[0][1]
    values = np.zeros((group.size, *(reference.count,) * (reference.count > 1)), reference.dtype)
    for access, part in parts:
        values[access.positions] = part
    return values
