"""Aligned memory for kernels to work in."""

import struct
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 128  # a cache line on Apple's cores, and the pair that Intel's fetch together
KEPT_BYTES = 256 << 20  # anything larger goes back to the system after the call


class Workspace(NamedTuple):
    """Bytes that a call needs beyond its operands and result."""

    per_thread: int = 0
    shared: int = 0

    def total(self, threads: int) -> int:
        return self.shared + threads * self.per_thread


def aligned_empty(nbytes: int, alignment: int = ALIGNMENT) -> NDArray[np.uint8]:
    """Unset bytes that start at a multiple of `alignment`."""
    block = np.empty(nbytes + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + nbytes]


class Block(NamedTuple):
    """Aligned bytes for a kernel call."""

    array: NDArray[np.uint8]
    extent: bytes  # its address and size, for the launcher


def _block(nbytes: int) -> Block:
    array = aligned_empty(nbytes)
    return Block(array, struct.pack("2q", array.ctypes.data, nbytes))


class _PerThread(threading.local):
    """Each calling thread's own block, kept so that its pages stay mapped and warm."""

    block = _block(0)


per_thread = _PerThread()


def borrow(nbytes: int) -> Block:
    """Lend at least so many bytes, for this thread's next kernel call."""
    block = per_thread.block
    if nbytes > block.array.nbytes:
        block = _block(nbytes)
        if nbytes <= KEPT_BYTES:
            per_thread.block = block
    return block
