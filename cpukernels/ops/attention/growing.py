"""Dispatch for a cache that grows with every token: one plan serves a whole range of lengths.

Such a plan cannot know the cache's length or strides. It leaves them `Late` in its geometry, a
list of integers that is completed for each call and handed to the launch before the arrays.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, P, Run
from cpukernels.dispatch.family import Family, Inputs
from cpukernels.dispatch.signature import Signature
from cpukernels.runtime.arrays import Array, Result, element_of
from cpukernels.runtime.launch import Launch, Slot
from cpukernels.simd import size_of

GEOMETRY = Slot(0)
_SHORTEST = 16


def bucket(length: int) -> int:
    """Round a length up to the longest that shares its plan, a power of two."""
    return 1 << (length - 1).bit_length() if length > _SHORTEST else _SHORTEST


class Late(NamedTuple):
    """Stands for `getattr(arrays[position], field)[axis]`, among the arrays of each call."""

    position: int
    field: str  # "shape" or "strides"
    axis: int


class Strided(NamedTuple):
    """An array as a plan knows it: where the launch finds it, and strides that may be `Late`."""

    slot: Slot
    element: str
    shape: tuple[int, ...]
    strides: tuple[Any, ...]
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


def argument(position: int, x: Array | Result, *, grows: bool = False) -> Strided:
    """Describe one of the operator's arrays, whose dtype has been checked."""
    late = tuple(Late(position, "strides", axis) for axis in range(len(x.shape)))
    element, contiguous = element_of(x.dtype) or "", x.strides[-1:] == (x.dtype.itemsize,)
    return Strided(Slot(1 + position), element, x.shape, late if grows else x.strides, contiguous)


class Growing:
    """Runs a launch that takes a geometry first on the operator's arrays alone.

    A function of those arrays may stand for a launch that differs from length to length.
    """

    def __init__(self, launch: Run, geometry: Sequence[int | Late]) -> None:
        self._launch = launch
        self._known = np.array([0 if isinstance(x, Late) else x for x in geometry], np.int64)
        self._late = [(place, *x) for place, x in enumerate(geometry) if isinstance(x, Late)]

    def narrowed(self, *arrays: Array | None) -> Run:
        """Complete the geometry. The result serves all arrays with these shapes and strides."""
        words = self._known.copy()
        for place, position, field, axis in self._late:
            words[place] = getattr(arrays[position], field)[axis]
        launch = self._launch if isinstance(self._launch, Launch) else self._launch(*arrays)
        return partial(launch.function, words)  # `launch.on` would encode a program for each length

    def __call__(self, *arrays: Array | None) -> None:
        self.narrowed(*arrays)(*arrays)


class GrowingFamily(Family[P]):
    """A family that remembers a call by the `bucket` of one length.

    `axes` maps each input's name to the axis that has this length (from the end), or None.
    Schedules must depend on the bucket alone, so that no result depends on which call came first.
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
        """Put the bucket for the length, and keep only the last of a growing array's strides."""
        arguments = dict(signature["arguments"])
        for name, axis in self._axes.items():
            x = arguments.get(name)
            if axis and isinstance(x, dict) and len(x.get("strides", ())) >= -axis:
                shape = list(x["shape"])
                shape[axis] = bucket(shape[axis]) if shape[axis] > 1 else shape[axis]
                arguments[name] = {**x, "shape": shape, "strides": x["strides"][-1:]}
        return {**signature, "arguments": arguments}

    def narrowed(self, launch: Run, *arrays: Array | None) -> Run:
        return launch.narrowed(*arrays) if isinstance(launch, Growing) else launch

    def outline(self, inputs: Inputs) -> tuple[Any, ...]:
        """List all that decides whether the arrays are valid, without the length itself."""
        key: list[Any] = []
        length = None
        for x, axis in zip(inputs, self._axes.values(), strict=True):
            if x is None or axis is None or x.ndim < -axis:
                key.append(x is None or (x.dtype, x.shape, x.strides))
            else:
                shape, own = list(x.shape), x.shape[axis]
                length = own if length is None else length
                shape[axis] = bucket(own), own == length, own == 1
                key.append((x.dtype, x.strides[-1] == x.itemsize, *shape))
        return tuple(key)
