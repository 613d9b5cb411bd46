"""`pack_linear`: a weight laid out once in the panels that the tile reads."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.family import public
from cpukernels.dispatch.settings import current_settings
from cpukernels.dispatch.signature import outline
from cpukernels.formats.pickles import checked_state, versioned
from cpukernels.formats.quantized import Quantized, assemble, grid_of, weight_outline
from cpukernels.loops.copy import Conversion, bits
from cpukernels.loops.staging import Buffer, Staged, in_place
from cpukernels.ops.matmul.pack import copy_panels, pack_b, panel_strides
from cpukernels.ops.matmul.quantized.weights import check_matrix, pack_codes, tabulate, unpack_codes
from cpukernels.ops.quantize.api import dequantize
from cpukernels.runtime.arrays import Array, intake
from cpukernels.runtime.dtypes import float_element
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import aligned_empty
from cpukernels.simd import Span, cdiv, native_lanes


class Packed:
    """A weight in the form that its operator reads fastest. It is a copy, and never changes.

    It pickles as its logical weights, and is packed anew for the machine that loads it.
    `numpy.asarray` gives those weights back, in float32 if they are quantised.

    Attributes
    ----------
    shape : tuple of int
        Of the weight that was packed.
    dtype : numpy.dtype
    nbytes : int
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int

    def __init__(self) -> None:
        raise TypeError("Packed: make one with pack_linear")

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"

    def _outline(self) -> dict[str, Any]:
        """What traces and tunings keep of it."""
        return {"type": "Packed", "dtype": self.dtype.name, "shape": list(self.shape)}

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return *self.__reduce__(), versioned()

    def __setstate__(self, state: dict[str, Any]) -> None:
        checked_state("Packed", state)


class PackedLinear(Packed):
    """`panels[j // nr, p, j % nr]` is `weight[j, p]`. A panel holds all of k, so any kc suits."""

    def __init__(self, panels: Array, shape: tuple[int, ...]) -> None:
        self.panels, self.shape = panels, shape
        self.dtype, self.nbytes = panels.dtype, panels.nbytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("Packed: its weights cannot be viewed without a copy")
        count, k, nr = self.panels.shape
        rows = self.panels.transpose(0, 2, 1).reshape(count * nr, k)
        return np.array(rows[: self.shape[0]], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return pack_linear, (np.asarray(self),)


class PackedQuantized(Packed):
    """The bytes of a `Quantized`, with those of neighbouring rows interleaved."""

    def __init__(self, q: Quantized) -> None:
        self.panels, self.grid, self.scales = pack_codes(q), grid_of(q), q._operands[1:]
        self.table, self.layout = tabulate(q.format, self.grid, (self.panels, *self.scales), True)
        self.shape, self.dtype = q.shape, np.dtype(np.float32)
        self.nbytes = self.panels.nbytes + q.nbytes - q.data.nbytes

    def quantized(self) -> Quantized:
        """The weight that was packed."""
        codes = unpack_codes(self.panels, self.layout, np.arange(self.shape[0], dtype=np.int64))
        return assemble(codes, self.layout.format, self.grid, *self.scales)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("Packed: its weights cannot be viewed without a copy")
        return np.asarray(dequantize(self.quantized()), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return pack_linear, (self.quantized(),)

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, format={self.layout.format!r})"

    def _outline(self) -> dict[str, Any]:
        return weight_outline("Packed", self.layout.format, *self.grid)


class _Packing(NamedTuple):
    k: int
    n: int
    how: Staged


@kernel
def _pack(_: Team, p: _Packing, weight: Span, panels: Span) -> None:
    pack_b(p.how, p.k, p.n, in_place(p.how, weight), panels)


@public
def pack_linear(weight: ArrayLike | Quantized | Packed) -> Packed:
    """Pack a weight once, so that `linear` need not at every call.

    Parameters
    ----------
    weight : array_like or Quantized
        (out_features, in_features), of a float type or a quantised format, which it keeps.

    Examples
    --------
    >>> weight = ck.pack_linear(np.ones((3, 2), np.float32))
    >>> ck.linear(np.ones(2, np.float32), weight)
    array([2., 2., 2.], dtype=float32)
    """
    if isinstance(weight, PackedLinear | PackedQuantized):
        return weight
    if isinstance(weight, Quantized):
        check_matrix("pack_linear", "weight", weight.shape)
        return PackedQuantized(weight)
    array = intake(weight, "pack_linear", any_strides=True)
    element, size = float_element("pack_linear", "weight", array), array.itemsize
    check_matrix("pack_linear", "weight", array.shape)
    n, k = array.shape
    nr = current_settings().layout.get("matmul", "nr_vectors") * native_lanes(element)
    count = cdiv(n, nr)
    panels = aligned_empty(count * k * nr * size).view(array.dtype).reshape(count, k, nr)
    copy = copy_panels.of(bits(2) if size == 2 else Conversion(element, element))
    how = Staged(array.strides[1], array.strides[0], copy, Buffer(0, *panel_strides(k, nr, size)))
    _pack.bind(_Packing(k, n, how), ("uint8", "uint8"))(array, panels)
    panels.flags.writeable = False
    return PackedLinear(panels, array.shape)


outline.register(Packed, lambda x: x._outline())
