"""`Packed` and `Quantized` inside `@njit`.

A weight never changes, so a call's key has only its serial number, and the entry the addresses of
its arrays. No later weight gets that number, so an entry cannot be found once its weight has died.
"""

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from cpukernels.formats.quantized import Quantized
from cpukernels.jit.frames import Kind
from cpukernels.ops.matmul.weights import Packed, PackedQuantized, pack_linear
from cpukernels.runtime.arrays import Array

_serials = itertools.count(1)
_living: dict[int, tuple[int, dict[int, Array]]] = {}  # a serial number, and what `keep` was given


def _record_of(weight: Packed | Quantized) -> tuple[int, dict[int, Array]]:
    owner = weight.data if isinstance(weight, Quantized) else weight  # which takes a weak reference
    if id(owner) not in _living:
        _living.setdefault(id(owner), (next(_serials), {}))
        weakref.finalize(owner, _living.pop, id(owner), None)
    return _living[id(owner)]


def serial_of(weight: Packed | Quantized) -> int:
    """A weight's number, above 0. Cached `@njit` code calls this by its name."""
    return _record_of(weight)[0]


def keep(weight: Packed | Quantized, arrays: Iterable[Array]) -> None:
    """Keep arrays alive for as long as a weight is, and no longer."""
    _record_of(weight)[1].update((id(each), each) for each in arrays)


def kind_of_weight(weight: Packed | Quantized) -> Kind:
    """All that the type of a result may depend on. Formats and shapes share compiled code."""
    if isinstance(weight, Quantized | PackedQuantized):
        return Kind("weight", np.dtype(np.float32), len(weight.shape), value="Quantized")
    return Kind("weight", weight.dtype, len(weight.shape), value="Packed")


def weight_like(kind: Kind, shape: tuple[int, ...]) -> Any:
    """A stand-in, with which results have the types that they have with any weight of its kind."""
    if kind.value == "Quantized":
        return Quantized.from_blocks(np.zeros(shape, np.int8), "int8", shape, scale=1.0)
    array = np.zeros(shape, kind.dtype)
    return pack_linear(array) if kind.ndim == 2 else array
