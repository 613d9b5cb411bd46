"""The cost model: a launch's time from its counters, its occupancy and its waves.

It is for ranking variants of one kernel. It knows no caches, and its constants are round numbers
that fit the ladders' times on an H100.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from cpukernels.simt.analysis.patterns import SECTOR, Traffic
from cpukernels.simt.engine.result import Result
from cpukernels.simt.ir.program import BOOKKEEPING
from cpukernels.simt.ir.registers import is_unrolled, space_of

# Cycles of one SM. A store always goes on to L2, and a load may stop at L1.
SECTOR_CYCLES = {"load": 1.0, "store": 4.0}
ATOMIC_CYCLES = 1.0  # for each lane
BLOCK_CYCLES = 160  # to start a block
# Cycles of one warp.
LOAD_LATENCY = 200  # its share of a wait, since a few loads are in flight at once
STEP_LATENCY = 4
# Machine instructions for one of the source. Numba's indices are 64 bits wide and may be negative.
_INSTRUCTIONS = {"global": 12, "shared": 2}
_OTHER_INSTRUCTIONS = 2


@dataclass(frozen=True)
class Cost:
    """`parts` are the microseconds that each resource alone would take. They partly overlap, so
    the time is the root of the sum of their squares."""

    parts: dict[str, float]
    waves: float  # the grid's blocks over those that the device holds at once

    @property
    def microseconds(self) -> float:
        return math.hypot(*self.parts.values())

    @property
    def bound(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)


def traffic_of(result: Result) -> Traffic:
    return result.observed.get("traffic") or Traffic([], 0)


def warps_of(result: Result) -> int:
    return math.prod(result.grid) * -(-math.prod(result.block) // result.device.warp_size)


def memory_bytes(result: Result) -> int:
    """What must cross the memory bus: the sectors touched, but each array at most once each way."""
    touched: Counter[tuple[int, int, bool]] = Counter()
    for pattern in traffic_of(result).patterns:
        if pattern.space == "global":
            key = (pattern.buffer, pattern.nbytes, pattern.reference.kind == "load")
            touched[key] += round(SECTOR * pattern.total(lambda request: request.sectors))
    return sum(min(amount, nbytes) for (_, nbytes, _), amount in touched.items())


class Roofline(NamedTuple):
    """Where a launch stands against the device's limits."""

    intensity: float  # flops for each byte that crosses the memory bus
    peak: float  # GFLOP/s, in the kind of arithmetic that most of its flops are
    bandwidth: float  # GB/s

    @property
    def ridge(self) -> float:
        return self.peak / self.bandwidth


def roofline(result: Result, nbytes: int, tensor_flops: int) -> Roofline | None:
    gpu, flops = result.device, result.counters["flops"]
    rate = gpu.float32_flops
    if 2 * tensor_flops > flops:
        rate = gpu.tensor_flops
    elif 2 * result.counters.get("float64_flops", 0) > flops:
        rate = gpu.float64_flops
    peak = rate * gpu.multiprocessors * gpu.clock_ghz
    return Roofline(flops / nbytes, peak, gpu.memory_gb_per_s) if flops and nbytes else None


def machine_instructions(result: Result) -> float:
    """The warp instructions that the compiled kernel would issue, roughly."""
    program, total = result.program, 0.0
    for block, warps in zip(program.blocks, result.observed["warps"], strict=True):
        for step in block.steps():
            if step.flops:
                total += warps
            elif step.name not in (*BOOKKEEPING, "require") and not is_unrolled(program, step):
                total += warps * _INSTRUCTIONS.get(space_of(program, step), _OTHER_INSTRUCTIONS)
    return total


def estimate(result: Result, *, full: bool = False) -> Cost:
    """The cost of a launch.

    With `full`, it is the launch's share of a grid of such blocks that is large enough to fill
    the device, which lets a small simulation stand for a large launch.
    """
    gpu, counters, blocks = result.device, result.counters, math.prod(result.grid)
    resident = max(result.occupancy.blocks_per_sm, 1)
    waves = blocks / (gpu.multiprocessors * resident)
    busiest = blocks / gpu.multiprocessors if full else -(-blocks // gpu.multiprocessors)
    warps = warps_of(result)
    instructions, tensor = machine_instructions(result), traffic_of(result).tensor_flops
    float64 = counters["float64_flops"]
    cycles = {  # if one SM did everything
        "instructions": instructions / gpu.register_files,
        "arithmetic": (counters["flops"] - float64 - tensor) / gpu.float32_flops
        + float64 / gpu.float64_flops
        + tensor / gpu.tensor_flops,
        "requests": counters["atomics"] * ATOMIC_CYCLES
        + sum(
            counters[f"shared_{way}_wavefronts"] + counters[f"global_{way}_sectors"] * each
            for way, each in SECTOR_CYCLES.items()
        ),
        "blocks": blocks * BLOCK_CYCLES,
    }
    cycles = {name: total * busiest / blocks for name, total in cycles.items()}
    one_warp = (
        counters["global_load_requests"] * LOAD_LATENCY + instructions * STEP_LATENCY
    ) / warps
    cycles["latency"] = one_warp * (waves if full else math.ceil(waves))
    parts = {name: total / gpu.clock_ghz / 1e3 for name, total in cycles.items()}
    return Cost({"memory": memory_bytes(result) / gpu.memory_gb_per_s / 1e3, **parts}, waves)
