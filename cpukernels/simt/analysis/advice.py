"""What to change in a kernel. Each rule reads a report, and prices its advice by the cost model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from cpukernels.simt.analysis import cost
from cpukernels.simt.analysis.patterns import BANKS, SECTOR, WORD, Pattern, Request
from cpukernels.simt.engine.result import Result
from cpukernels.simt.hardware.occupancy import occupancy

_WASTE = 1.5  # times the fewest sectors; a misaligned warp's five for four is not worth a word
_DIVERGENT = 0.25  # splits for each warp of the grid; fewer are those at an array's edge
_IDLE = 0.1  # of all lanes
_BUSY = 8  # global accesses of each thread, from which more blocks could share the work


@dataclass(frozen=True)
class Advice:
    kind: str  # docs/simulator-tuning.md lists them
    line: int | None
    message: str
    cycles: float = 0.0  # what it costs, summed over the SMs
    request: Request | None = field(default=None, repr=False, compare=False)  # one that shows it

    def __str__(self) -> str:
        where = f"line {self.line}: " if self.line else ""
        return f"{where}{self.kind.replace('_', ' ')}: {self.message}"


def advise(result: Result) -> list[Advice]:
    """Worst first. The roofline, which is no fault, comes last."""
    rules = (
        _uncoalesced,
        _bank_conflicts,
        _divergence,
        _partial_warps,
        _occupancy,
        _small_grid,
        _float64,
    )
    merged: dict[tuple[int | None, str], Advice] = {}  # a device function may be inlined many times
    for each in (each for rule in rules for each in rule(result)):
        earlier = merged.get((each.line, each.message))
        merged[each.line, each.message] = replace(
            each, cycles=each.cycles + (earlier.cycles if earlier else 0)
        )
    return [*sorted(merged.values(), key=lambda each: -each.cycles), *_roofline(result)]


def _patterns(result: Result, space: str) -> list[Pattern]:
    patterns = cost.traffic_of(result).patterns
    return [each for each in patterns if each.space == space and each.reference.kind != "atomic"]


def _uncoalesced(result: Result) -> Iterator[Advice]:
    for pattern in _patterns(result, "global"):
        sectors = pattern.total(lambda each: each.sectors)
        fewest = pattern.total(lambda each: each.fewest_sectors)
        if sectors <= _WASTE * fewest:
            continue
        request, reference = pattern.worst, pattern.reference
        elements = abs(request.stride or 0) / pattern.width
        if elements > 1:
            apart = f"are {abs(request.stride or 0)} bytes apart (stride {elements:.12g})"
            remedy = "Let threadIdx.x run along the last axis, or go by way of shared memory."
        else:
            apart = "leave gaps between short runs" if elements == 1 else "are scattered"
            remedy = "Give a warp one run of memory: a block as wide as a warp, or sorted indices."
        message = (
            f"in the {reference.kind} of `{reference.array}` the lanes {apart}, so a request "
            f"touches {request.sectors} sectors where {request.fewest_sectors} would do. {remedy}"
        )
        cycles = (sectors - fewest) * cost.SECTOR_CYCLES[reference.kind]
        yield Advice("uncoalesced", pattern.line, message, cycles, request)


def _bank_conflicts(result: Result) -> Iterator[Advice]:
    patterns = _patterns(result, "shared")
    unexplained = {
        (line, way): counters[f"shared_{way}_conflicts"]
        for line, counters in result.lines.items()
        for way in ("load", "store")
    }
    for pattern in patterns:
        request, reference = pattern.worst, pattern.reference
        wavefronts, conflicts = request.wavefronts
        if conflicts:
            unexplained.pop((pattern.line, reference.kind), None)
            ways = -(-wavefronts // (wavefronts - conflicts))
            remedy = _padding(pattern, [each for each in patterns if each.buffer == pattern.buffer])
            message = (
                f"a {ways}-way conflict in the {reference.kind} of `{reference.array}`. {remedy}"
            )
            cycles = pattern.total(pattern.excess)
            yield Advice("bank_conflict", pattern.line, message, cycles, request)
    for (line, way), conflicts in unexplained.items():
        if conflicts:
            message = f"a few {way}s need several words from one bank: {conflicts:,} conflicts."
            yield Advice("bank_conflict", line, message, conflicts)


def _padding(pattern: Pattern, same_array: list[Pattern]) -> str:
    """Replay the sampled requests with longer rows, for the least padding that does the most."""
    name, itemsize = pattern.reference.array, pattern.reference.dtype.itemsize
    row = pattern.row_bytes if pattern.row_bytes > itemsize else BANKS * WORD
    unit = max(each.width for each in same_array)  # wide accesses must stay aligned

    def conflicts(patterns: list[Pattern], pad: int) -> float:
        def padded(request: Request) -> int:
            moved = request.address + request.address // row * pad
            return replace(request, address=moved).wavefronts[1]

        return sum(each.total(padded) for each in patterns)

    pad = min(range(0, BANKS * WORD, unit), key=lambda pad: conflicts(same_array, pad))
    left, spare, length = conflicts([pattern], pad), pad // itemsize, row // itemsize
    if left >= conflicts([pattern], 0):
        return "No padding helps: give neighbouring lanes neighbouring words."
    effect = "lessens" if left else "removes"
    if row == pattern.row_bytes:
        return (
            f"Padding each row by {spare}, from {length} to {length + spare} elements, {effect} it."
        )
    shift = f"i // {length}" + f" * {spare}" * (spare > 1)
    return f"Padding, with {name}[i + {shift}] for {name}[i] everywhere, {effect} it."


def _lanes_in_use(result: Result) -> float:
    """The active share of the lanes that the blocks have."""
    threads, warp = math.prod(result.block), result.device.warp_size
    lanes = result.counters["instructions"] * threads / -(-threads // warp)
    return result.counters["active_lanes"] / lanes if lanes else 1.0


def _issue_cycles(result: Result) -> float:
    return cost.machine_instructions(result) / result.device.register_files


def _divergence(result: Result) -> Iterator[Advice]:
    idle = 1 - _lanes_in_use(result)
    for line, counters in result.lines.items() if idle > _IDLE else ():
        if (divergent := counters["divergent_branches"]) > _DIVERGENT * cost.warps_of(result):
            message = (
                f"the lanes of a warp disagree in {divergent:,} of this line's branches, and over "
                f"the kernel {idle:.0%} of lanes are idle. Let whole warps take the same side."
            )
            share = divergent / result.counters["divergent_branches"]
            yield Advice("divergence", line, message, _issue_cycles(result) * idle * share)


def _partial_warps(result: Result) -> Iterator[Advice]:
    threads, warp = math.prod(result.block), result.device.warp_size
    if (idle := -threads % warp / (threads + -threads % warp)) > _IDLE:
        message = (
            f"a block of {threads} threads leaves {idle:.0%} of its warps' lanes empty. "
            f"Use a multiple of {warp}."
        )
        yield Advice("partial_warp", None, message, _issue_cycles(result) * idle)


def _occupancy(result: Result) -> Iterator[Advice]:
    now, gpu, threads = result.occupancy, result.device, math.prod(result.block)
    if now.fraction > 0.5:
        return
    registers, shared = result.registers, result.block_shared_bytes

    def most(name: str, high: int, step: int) -> int:
        """The most of one resource that lets one more block in."""
        for amount in range(high // step * step, 0, -step):
            trial = occupancy(threads, *((amount, 0) if name == "registers" else (0, amount)), gpu)
            if trial.limits[name] > now.blocks_per_sm:
                return amount
        return 0

    if now.limiter == "registers":
        remedy = (
            f"At {most('registers', registers, 1)} registers for each thread, in place of "
            f"{'an estimated ' * (result.known_registers is None)}{registers}, another block fits: "
            "keep fewer values, or set max_registers."
        )
    elif now.limiter == "shared":
        remedy = (
            f"At {most('shared', shared, gpu.shared_unit):,} bytes of shared memory, in place of "
            f"{shared:,}, another block fits. So would more threads on the same memory."
        )
    else:
        remedy = f"An SM holds only {gpu.blocks_per_sm} blocks: make them larger."
        remedy = remedy if now.limiter == "blocks" else "Choose a block size that divides an SM's."
    if not now.blocks_per_sm:
        remedy = f"The GPU would refuse this launch. {remedy}"
    waiting = cost.estimate(result, full=True).parts["latency"] * gpu.clock_ghz * 1e3
    cycles = waiting * gpu.multiprocessors * (1 - now.fraction)
    yield Advice("occupancy", None, f"{now}. {remedy}", cycles)


def _idle_sms(result: Result) -> str:
    """What to say of a grid that leaves most SMs idle, or nothing."""
    blocks, sms = math.prod(result.grid), result.device.multiprocessors
    if 2 * blocks >= sms:
        return ""
    return f"grid of {blocks} block{'s' * (blocks > 1)} leaves {sms - blocks} of the {sms} SMs idle"


def _small_grid(result: Result) -> Iterator[Advice]:
    counters, gpu = result.counters, result.device
    requests = counters["global_load_requests"] + counters["global_store_requests"]
    each = requests / cost.warps_of(result) + counters["atomics"] / math.prod(
        (*result.grid, *result.block)
    )
    if (idle := _idle_sms(result)) and each >= _BUSY:
        message = (
            f"a {idle}, while each thread makes about {each:,.0f} global accesses. "
            "Spread the work over more blocks."
        )
        lost = cost.estimate(result).microseconds - cost.estimate(result, full=True).microseconds
        yield Advice(
            "small_grid", None, message, lost * 1e3 * gpu.clock_ghz * math.prod(result.grid)
        )


def _float64(result: Result) -> Iterator[Advice]:
    """Float64 is taken to be meant where the kernel reads some, and widens no float32."""
    gpu, wide = result.device, (np.float64, np.complex128)
    reads_some = any(
        each.reference.kind == "load" and each.reference.dtype in wide
        for each in _patterns(result, "global")
    )
    widening = {
        step.site.anchor
        for step in result.program.instructions()
        if step.name == "cast"
        and step.args[0].dtype.char in "efF"
        and step.targets[0].dtype in wide
    }
    for line, counters in result.lines.items():
        if (flops := counters["float64_flops"]) and (line in widening or not reads_some):
            message = (
                f"{flops:,} operations are float64, at 1/{gpu.float32_flops / gpu.float64_flops:g} "
                "of float32's speed and in twice the registers. A Python float or an integer "
                "widens a float32, and `/` on integers gives float64: write float32(0.5) for 0.5."
            )
            cycles = flops / gpu.float64_flops - flops / gpu.float32_flops
            yield Advice("float64", line, message, cycles)


def _roofline(result: Result) -> Iterator[Advice]:
    counters, nbytes = result.counters, cost.memory_bytes(result)
    if not (roof := cost.roofline(result, nbytes, cost.traffic_of(result).tensor_flops)):
        return
    intensity, peak, ridge = roof.intensity, roof.peak, roof.ridge
    asked = SECTOR * (counters["global_load_sectors"] + counters["global_store_sectors"])
    if intensity < ridge:
        verdict = f"memory holds it to {intensity / ridge:.1%} of {peak / 1e3:.3g} TFLOP/s"
    else:
        verdict = f"memory allows the full {peak / 1e3:.3g} TFLOP/s"
    message = f"{intensity:.3g} flops for each byte, and the ridge is at {ridge:.3g}: {verdict}."
    if asked > 2 * nbytes:
        message += (
            f" Its requests move {asked / nbytes:.0f} times those bytes, so it leans on the caches:"
            " reuse data in shared memory or registers."
        )
    if idle := _idle_sms(result):
        message += f" Its {idle}."
    yield Advice("roofline", None, message)
