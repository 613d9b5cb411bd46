"""Dispatch for a cache that grows with every token: one plan serves a whole range of lengths."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

from cpukernels.dispatch.algorithm import Algorithm, P
from cpukernels.dispatch.family import Family, Inputs
from cpukernels.dispatch.signature import Signature
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import Launch

_SHORTEST = 16


def bucket(length: int) -> int:
    """The longest length that shares this one's plan: a power of two."""
    return 1 << (length - 1).bit_length() if length > _SHORTEST else _SHORTEST


@dataclass(frozen=True)
class Narrowing:
    """A launch in two steps, so that a repeated call can skip the first.

    `narrowed` reads the arrays' shapes and strides, and gives a launch for all that are like them.
    """

    narrowed: Callable[..., Launch]

    def __call__(self, *arrays: Array | None) -> None:
        self.narrowed(*arrays)(*arrays)


class GrowingFamily(Family[P]):
    """A family that remembers a call by the `bucket` of one length.

    `axes` maps each input's name to the axis that has this length (from the end), or None.
    Schedules must depend on the bucket alone, so that no result depends on which call came first.
    Launches read the true length, and the strides, from the arrays that they are given.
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
        """With the bucket for the length, and of a growing array's strides only the last."""
        arguments = dict(signature["arguments"])
        for name, axis in self._axes.items():
            x = arguments.get(name)
            if axis and isinstance(x, dict) and len(x.get("strides", ())) >= -axis:
                shape = list(x["shape"])
                shape[axis] = bucket(shape[axis]) if shape[axis] > 1 else shape[axis]
                arguments[name] = {**x, "shape": shape, "strides": x["strides"][-1:]}
        return {**signature, "arguments": arguments}

    def narrowed(self, launch: Launch, *arrays: Array | None) -> Launch:
        return launch.narrowed(*arrays) if isinstance(launch, Narrowing) else launch

    def outline(self, inputs: Inputs) -> tuple[Any, ...]:
        """All that decides whether the arrays are valid, without the length itself."""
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
