"""The one model of the machine: a nominal core with two FMA units and two load ports.

Costs are its cycles. They rank algorithms, and predict time only roughly.
"""

from cpukernels.runtime.machine import machine

FMAS = 2  # a cycle, each on a whole vector
FMA_LATENCY = 4
INSTRUCTIONS = 3  # a cycle
L2_BYTES = 32  # a cycle
UNALIGNED_L2_BYTES = 26  # a cycle, where vectors straddle cache lines
MEMORY_BYTES = 5  # a cycle, from beyond L2
CALL = 60  # of a routine, with the set-up of its loops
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
    return max(min(most, int(cycles // CYCLES_PER_THREAD)), 1)
