"""The one model of the machine: a nominal core with two FMA units and two load ports.

Costs are its cycles. They rank algorithms, and predict time only roughly.
"""

import math
import operator

from cpukernels.runtime.machine import machine

FMAS = 2  # a cycle, each on a whole vector
FMA_LATENCY = 4
INSTRUCTIONS = 3  # a cycle
L2_BYTES = 32  # a cycle
UNALIGNED_L2_BYTES = 26  # a cycle, where vectors straddle cache lines
MEMORY_BYTES = 5  # a cycle, from beyond L2
CALL = 60  # of a routine, with the set-up of its loops
BRIEF = 4000  # less work than this does not repay releasing the GIL
CYCLES_PER_THREAD = 20_000  # less work than this does not repay sharing it with another core


def tile_step(rows: int, vectors: int, extra: float = 0) -> float:
    """One rank-1 update of a register tile, with `extra` instructions beside its loads and FMAs."""
    instructions = rows * vectors + rows + vectors + extra + 2
    return max(rows * vectors / FMAS, instructions / INSTRUCTIONS, FMA_LATENCY)


def fetch_cycles(nbytes: float, footprint: float) -> float:
    """Reading some bytes of data that takes `footprint` bytes in all."""
    return nbytes / (MEMORY_BYTES if footprint > machine().l2 // 2 else L2_BYTES)


def threads_for(cycles: float, most: int) -> int:
    """Give the number of threads that so much work repays: at least 1, and up to `most`."""
    if most <= 1 or cycles < 2 * CYCLES_PER_THREAD:
        return 1
    return most if cycles >= most * CYCLES_PER_THREAD else math.floor(cycles / CYCLES_PER_THREAD)


def coarse(n: int) -> int:
    """Round up to 12, 16, 24, 32, 48 and so on. Up to 8, a count stays as it is.

    A choice that is made for coarse sizes serves all the sizes that round alike. It is then no part
    of the recording that `symbolic.py` makes, which gets short and has few branches.
    """
    if n <= 8:
        return operator.index(n)
    power = 1 << (n - 1).bit_length()
    return power if n > 3 * power // 4 else 3 * power // 4


def rounded(n: int) -> int:
    """Round up to 20, 24, 28, 32, 40 and so on: half the steps of `coarse`."""
    if n <= 16:
        return operator.index(n)
    step = 1 << (n - 1).bit_length() - 3
    return operator.index((n + (step - 1)) // step) * step
