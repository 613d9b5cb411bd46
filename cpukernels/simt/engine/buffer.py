"""The bytes of one allocation on the simulated GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


class Buffer:
    """One allocation. A shared or local one holds a copy for each block or lane of a batch."""

    is_borrowed = False  # from another library, whose views are not bounds that a kernel must keep

    def __init__(self, space: str, nbytes: int, copies: int = 1, is_set: bool = False) -> None:
        self.space, self.nbytes = space, nbytes
        unit = 16 if space == "local" else 128  # each block's copy starts in bank 0
        self.stride = -(-max(nbytes, 1) // unit) * unit
        self.data = np.zeros(self.stride * copies, np.uint8)
        self.unset: Any = None if is_set else np.ones_like(self.data)  # 1 for a byte never written

    @classmethod
    def holding(cls, space: str, array: Any) -> tuple[Buffer, Any]:
        """A copy of an array, and a NumPy view of the copy."""
        buffer = cls(space, array.nbytes, is_set=True)
        order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        view = np.ndarray(array.shape, array.dtype, buffer.data, order=order)
        view[...] = array
        return buffer, view

    def checkpoint(self) -> Callable[[], None]:
        """A function that puts the bytes back as they are now."""
        data, unset = self.data.copy(), None if self.unset is None else self.unset.copy()

        def restore() -> None:
            self.data[...], self.unset = data, unset

        return restore

    def refresh(self) -> None:
        """Learn what was written behind the simulator's back. Only borrowed memory allows that."""

    def settle(self) -> None:
        """Stop tracking unset bytes if none is left."""
        if self.unset is not None and not self.unset[: self.nbytes].any():
            self.unset = None
