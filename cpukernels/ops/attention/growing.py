"""A cache that grows with every token: choices and tunings go by the `bucket` of its length.

Only a launch's table of axes has the length itself, and the cache's strides.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from cpukernels.dispatch.algorithm import Algorithm, P
from cpukernels.dispatch.family import Family, Inputs
from cpukernels.dispatch.signature import Signature
from cpukernels.runtime.arrays import Array, Result, element_of
from cpukernels.runtime.launch import Slot
from cpukernels.simd import size_of

_SHORTEST = 16


def bucket(length: int) -> int:
    """Round a length up to the longest that shares its choices, a power of two."""
    return 1 << (length - 1).bit_length() if length > _SHORTEST else _SHORTEST


class Strided(NamedTuple):
    """An array as a plan knows it, and where the launch finds it."""

    slot: Slot
    element: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    has_contiguous_rows: bool = True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * size_of(self.element)

    def permuted(self, *axes: int | None) -> "Strided":
        """Take the axes in this order. None stands for a new one of length 1."""
        pairs = (
            (1, 0) if axis is None else (self.shape[axis], self.strides[axis]) for axis in axes
        )
        shape, strides = zip(*pairs, strict=True)
        return self._replace(shape=shape, strides=strides)


def argument(position: int, x: Array | Result) -> Strided:
    """Describe one of the operator's arrays, whose dtype has been checked."""
    element, contiguous = element_of(x.dtype) or "", x.strides[-1:] == (x.dtype.itemsize,)
    return Strided(Slot(position), element, x.shape, x.strides, contiguous)


class GrowingFamily(Family[P]):
    """A family whose tunings are keyed by the `bucket` of one length.

    `axes` maps each input's name to the axis that has this length (from the end), or None.
    """

    def __init__(
        self,
        op: str,
        analyse: Callable[..., P],
        *table: Algorithm[P],
        axes: Mapping[str, int | None],
        optional: Container[int] = (),
    ) -> None:
        super().__init__(op, analyse, *table, optional=optional, any_strides=True)
        self._axes = axes

    def shared_signature(self, signature: Signature) -> Signature:
        arguments = dict(signature["arguments"])
        for name, axis in self._axes.items():
            x = arguments.get(name)
            if isinstance(x, dict) and "strides" in x:
                shape, strides = _shared(x["shape"], x["strides"], axis)
                arguments[name] = {**x, "shape": shape, "strides": strides}
        return {**signature, "arguments": arguments}

    def shared_sizes(self, inputs: Inputs) -> Iterator[int]:
        for x, axis in zip(inputs, self._axes.values(), strict=True):
            if x is not None:
                shape, strides = _shared(x.shape, x.strides, axis)
                yield from shape + strides


def _shared(
    shape: Sequence[int], strides: Sequence[int], axis: int | None
) -> tuple[list[int], list[int]]:
    """Put the bucket for the length, and keep only the last of a growing array's strides."""
    extents = list(shape)
    if axis is None or len(shape) < -axis:
        return extents, list(strides)
    extents[axis] = bucket(shape[axis]) if shape[axis] > 1 else shape[axis]
    return extents, [strides[-1]]
