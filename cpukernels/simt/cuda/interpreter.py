"""A compiled interpreter for the stretches of a kernel that touch only a thread's own values.

In a small launch NumPy's overhead is all the cost, and a divergent branch multiplies it. This loop
runs blocks of plain arithmetic and local arrays in the engine's own order, and counts as it does.
It finds no bugs: at anything unusual it gives up, and the engine runs the stretch from its start.

Registers are rows of one table with a column for each lane: int64, or float64 for floats.
"""

import functools
import math
from typing import Any

import numpy as np

from cpukernels.simd import TARGET, Span, fma, inline
from cpukernels.simt.engine.lanes import Batch, Group
from cpukernels.simt.engine.native import native
from cpukernels.simt.ir.program import Block, Const, Instruction, Number, Program

MOST_LANES = 1024  # beyond this, NumPy is as fast
_MOST_LOCAL_BYTES = 2**20  # of a batch, which are copied for each stretch
_TYPES = tuple(map(np.dtype, ("?", "i4", "u4", "i8", "f4", "f8")))
BOOL, INT32, UINT32, INT64, FLOAT32, FLOAT64 = range(6)
_ON_ANY = ("move", "cast", "select", "load", "store", "lt", "le", "eq", "gt", "ge", "ne")
_ON_NUMBERS = ("add", "sub", "mul", "neg", "abs", "min", "max")
_ON_INTEGERS = ("floordiv", "mod", "len", "next", "and", "or", "xor", "not")
_NAMES = (*_ON_ANY, *_ON_NUMBERS, *_ON_INTEGERS, "truediv", "sqrt", "fma")
MOVE, CAST, SELECT, LOAD, STORE, LT, LE, EQ, GT, GE, NE = range(11)
ADD, SUB, MUL, NEG, ABS, MIN, MAX, FLOORDIV, MOD, LEN, NEXT, AND, OR, XOR, NOT = range(11, 26)
TRUEDIV, SQRT, FMA = range(26, 29)
# A step is its code, its operands' type, its result's type and row, three details, and its length.
# Its operands' rows follow. A block is its first step and its end, its condition's row or -1, its
# two successors, and whether it ends a `while` loop's trip.
_STEP, _BLOCK = 8, 6


@inline
def _compare(code: int, x: Any, y: Any) -> bool:
    if code <= EQ:
        return x < y if code == LT else x <= y if code == LE else x == y
    return x > y if code == GT else x >= y if code == GE else x != y


@inline
def _arithmetic(code: int, x: Any, y: Any) -> Any:
    if code <= MUL:
        return x + y if code == ADD else x - y if code == SUB else x * y
    if code <= ABS:
        return -x if code == NEG else abs(x)
    return y if x != x or (y < x if code == MIN else y > x) else x


@inline
def _on_integers(code: int, x: int, y: int, z: int) -> int:
    if code <= MOD:
        return x // y if code == FLOORDIV else x % y
    if code <= NEXT:
        return x + y * z if code == NEXT else max((y - x + z - (1 if z > 0 else -1)) // z, 0)
    return x & y if code == AND else x | y if code == OR else x ^ y if code == XOR else 1 - x


@inline
def _access(steps: Span, at: int, lane: int, width: int, registers: Any, memory: Any) -> bool:
    """Load or store an element of a local array, unless it is out of bounds or unset."""
    (ints, reals), (unset, int32s, int64s, float32s, float64s) = registers, memory
    kind, rows, rank = steps[at + 2], at + _STEP, steps[at + 6]
    address = steps[at + 4] + lane * steps[at + 5] + ints[steps[rows + 1] * width + lane]
    is_good, size = ints[steps[rows + 3] * width + lane] < 0, 4 if kind in (INT32, FLOAT32) else 8
    for row in range(rows + 4, rows + 4 + rank):
        index = ints[steps[row] * width + lane]
        is_good &= 0 <= index < ints[steps[row + rank] * width + lane]
        address += index * ints[steps[row + 2 * rank] * width + lane]
    if not is_good or address % size:
        return False
    place, own = address // size, steps[at + 3] * width + lane
    for byte in range(address, address + size):
        is_good &= steps[at] == STORE or unset[byte] == 0
        unset[byte] = 0
    if steps[at] == LOAD and kind >= FLOAT32:
        reals[own] = float32s[place] if kind == FLOAT32 else float64s[place]
    elif steps[at] == LOAD:
        ints[own] = int32s[place] if kind == INT32 else int64s[place]
    elif kind == FLOAT32:
        float32s[place] = reals[own]
    elif kind == INT32:
        int32s[place] = ints[own]
    else:
        int64s[place] = ints[own]
    return is_good


@inline
def _compute(steps: Span, at: int, lane: int, width: int, registers: Any) -> bool:
    """Run one step in one lane, unless its operands are out of the ordinary."""
    (ints, reals), code, given, kind = registers, steps[at], steps[at + 1], steps[at + 2]
    out, one = steps[at + 3] * width + lane, steps[at + _STEP] * width + lane
    two, three = steps[at + _STEP + 1] * width + lane, steps[at + _STEP + 2] * width + lane
    whole, real = ints[one], reals[one]
    if code in (MOVE, SELECT):
        ints[out] = whole if code == MOVE else ints[two if whole else three]
        return True
    if code == CAST and given < FLOAT32:
        real = np.float64(np.float32(whole)) if kind == FLOAT32 else np.float64(whole)
    elif code == CAST and kind < FLOAT32:
        if kind != BOOL and not (-(2.0**31) if kind != UINT32 else 0.0) <= real < 2.0**31:
            return False  # it may saturate
        whole = np.int64(real != 0) if kind == BOOL else np.int64(real)
    elif LT <= code <= NE:
        is_real = given >= FLOAT32
        whole = _compare(code, real, reals[two]) if is_real else _compare(code, whole, ints[two])
    elif ADD <= code <= MAX and given >= FLOAT32:
        real = _arithmetic(code, real, reals[two])
    elif ADD <= code <= MAX:
        whole = _arithmetic(code, whole, ints[two])
    elif FLOORDIV <= code <= NOT:
        if (code <= MOD and ints[two] <= 0) or (code == LEN and ints[three] == 0):
            return False
        whole = _on_integers(code, whole, ints[two], ints[three])
    elif code == FMA:
        x, y, z = real * steps[at + 4], reals[two], reals[three] * steps[at + 5]
        is_single = kind == FLOAT32
        real = fma(np.float32(x), np.float32(y), np.float32(z)) if is_single else fma(x, y, z)
    elif code != CAST:
        real = real / reals[two] if code == TRUEDIV else math.sqrt(real)
    if kind >= FLOAT32:  # float64 is wide enough for these to round as float32's own would
        reals[out] = np.float32(real) if kind == FLOAT32 else real
    elif kind == BOOL:
        ints[out] = whole != 0
    else:
        ints[out] = (
            np.int32(whole) if kind == INT32 else np.uint32(whole) if kind == UINT32 else whole
        )
    return True


@native
def _interpret(
    blocks: Span,
    steps: Span,
    ints: Span,
    reals: Span,
    width: int,
    unset: Span,
    int32s: Span,
    int64s: Span,
    float32s: Span,
    float64s: Span,
    lanes: Span,
    positions: Span,
    count: int,
    active: Span,
    warp_of: Span,
    limit: int,
    trips: int,
    counts: Span,
) -> int:
    """Move the lanes' positions on, until the lowest is `limit` or a block that is not for here.

    Return 0 to give up. `counts` gets the warps, the lanes and the split warps of each block.
    """
    registers, memory = (ints, reals), (unset, int32s, int64s, float32s, float64s)
    while trips > 0:
        position, size = limit, 0
        for i in range(count):
            position = min(position, positions[i])
        block = position * _BLOCK
        if position == limit or blocks[block] < 0:
            return 1
        for i in range(count):
            active[size] = i
            size += positions[i] == position
        at = blocks[block]
        while at < blocks[block + 1]:
            for k in range(size):
                if LOAD <= steps[at] <= STORE:
                    if not _access(steps, at, lanes[active[k]], width, registers, memory):
                        return 0
                elif not _compute(steps, at, lanes[active[k]], width, registers):
                    return 0
            at += steps[at + 7]
        warp, sides = -1, 0
        for k in range(size):
            lane = lanes[active[k]]
            side = 1 if blocks[block + 2] >= 0 and not ints[blocks[block + 2] * width + lane] else 0
            positions[active[k]] = blocks[block + 3 + side]
            if warp_of[lane] != warp:
                warp, sides = warp_of[lane], 0
                counts[3 * position] += 1
            counts[3 * position + 2] += sides == 2 - side
            sides |= 1 << side
        counts[3 * position + 1] += size
        trips -= blocks[block + 5]
    return 0


def _is_plain(program: Program, step: Instruction) -> bool:
    numbers, name = (*step.args, *step.targets), step.name
    if name not in _NAMES or any(each.dtype not in _TYPES for each in numbers):
        return False
    if name in ("load", "store"):
        is_local = (
            isinstance(buffer := step.args[0], Const)
            and program.memory[buffer.value].space == "local"
        )
        return is_local and not step.is_vector and numbers[-1].dtype.kind in "if"
    kinds = {each.dtype.kind for each in step.args}
    if name in _ON_ANY:
        return True
    if name in _ON_NUMBERS or name in _ON_INTEGERS:
        return ("b" if name in _ON_NUMBERS else "f") not in kinds
    return kinds == {"f"} and (name != "fma" or (TARGET.has_fma and hasattr(step.run, "args")))


class _Code:
    """A program's plain blocks, encoded, and the stretches that are worth entering."""

    def __init__(self, program: Program) -> None:
        self.rows: dict[Number, int] = {}
        self.program, blocks = program, program.blocks
        plain = {
            x for x in blocks if x.successors and all(_is_plain(program, y) for y in x.steps())
        }
        for edge in (each for each in blocks if each.loop):  # a loop that spins needs the engine
            if not plain.issuperset(blocks[edge.successors[0].position : edge.position]):
                plain.discard(edge)
        self.plain = plain
        self.stretches = {x: found for x in plain if (found := self._stretch(x))}

    def _stretch(self, entry: Block) -> tuple[frozenset[Number], frozenset[Number]] | None:
        """The variables to bring in, and those that may change."""
        reached = [entry]
        for block in reached:
            reached += (x for x in block.successors if x in self.plain and x not in reached)
        if sum(2 * bool(x.loop) + (x.condition is not None) for x in reached) < 3:
            return None
        steps = [step for block in reached for step in block.instructions]
        written = frozenset(each for step in steps for each in step.targets)
        read = {each for step in steps for each in step.args} | {x.condition for x in reached}
        return entry.live & (written | read), written

    def row(self, number: Number) -> int:
        return self.rows.setdefault(number, len(self.rows))

    def encode(self, places: dict[int, tuple[int, int]]) -> tuple[Any, Any]:
        """The blocks and the steps. `places` has each local buffer's start and stride."""
        table, steps = np.full((len(self.program.blocks), _BLOCK), -1), list[int]()
        for block in sorted(self.plain, key=lambda each: each.position):
            first = len(steps)
            for step in block.instructions:
                own, details = (*step.args, *step.targets)[-1], [0, 0, 0]
                if step.touches_memory:
                    details = [*places[int(step.args[0].value)], (len(step.args) - 4) // 3]  # type: ignore[attr-defined]
                elif step.name == "fma":
                    details = [*(1 - 2 * each for each in step.run.args), 0]  # type: ignore[attr-defined]
                rows = [*map(self.row, step.args), 0, 0]
                steps += [
                    _NAMES.index(step.name),
                    *(_TYPES.index(x.dtype) for x in (step.args[0], own)),
                ]
                steps += [self.row(own), *details, _STEP + len(rows), *rows]
            condition = -1 if block.condition is None else self.row(block.condition)
            yes, no = (block.successors[k].position for k in (0, -1))
            table[block.position] = first, len(steps), condition, yes, no, block.loop == "while"
        return table, np.array([*steps, 0], np.int64)


_code_of = functools.lru_cache(maxsize=16)(_Code)


class Interpreter:
    """Runs stretches for one batch."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.code = batch, _code_of(batch.launch.program)
        self.local = {k: x for k, x in enumerate(batch.buffers) if x.space == "local"}
        self.starts = np.cumsum([0, *(len(each.data) for each in self.local.values())])
        is_small = batch.size <= MOST_LANES and self.starts[-1] <= _MOST_LOCAL_BYTES
        self.entries = set(self.code.stretches) if is_small else set()
        if self.entries:
            pairs = zip(self.local.items(), self.starts.tolist(), strict=False)
            self.tables = self.code.encode({k: (start, x.stride) for (k, x), start in pairs})
            self.ints = np.zeros((len(self.code.rows) + 1, batch.size), np.int64)
            self.reals = self.ints.view(np.float64)
            for each in self.code.rows:
                if isinstance(each, Const):
                    self._register(each)[:] = each.value

    def _register(self, number: Number) -> Any:
        return (self.reals if number.dtype.kind == "f" else self.ints)[self.code.rows[number]]

    def run(self, group: Group, entry: Block, limit: int) -> list[tuple[Group, Block]] | None:
        """Where the lanes stand after a stretch that ends at `limit` at the latest, or None."""
        launch, (read, written) = self.batch.launch, self.code.stretches[entry]
        for each in read:
            self._register(each)[slice(None) if group.is_whole else group.lanes] = group[each]
        buffers, spare = self.local.values(), np.zeros(8, np.uint8)
        data = np.concatenate([*(each.data for each in buffers), spare])
        unset = np.concatenate([*(each.unset for each in buffers), spare])
        positions = np.full(group.size, entry.position)
        counts = np.zeros((len(launch.program.blocks), 3), np.int64)
        if not _interpret(
            *(*self.tables, self.ints, self.reals, self.batch.size, unset),
            *map(data.view, (np.int32, np.int64, np.float32, np.float64)),
            *(group.spread(group.lanes), positions, group.size, np.empty(group.size + 1, np.int64)),
            *(self.batch.places.warp, limit, launch.step_limit, counts),
        ):
            self.entries.clear()
            return None
        for buffer, start in zip(buffers, self.starts, strict=False):
            own = slice(start, start + len(buffer.data))
            launch.changes += buffer.data.tobytes() != data[own].tobytes()
            buffer.data[:], buffer.unset[:] = data[own], unset[own]
        for observer in launch.observers:
            observer.visits(counts)
        arrivals, own_values = [], group.own()
        for position in set(positions.tolist()):
            block, chosen = launch.program.blocks[position], np.flatnonzero(positions == position)
            part = Group(self.batch, group.lanes[chosen])
            for key, value in own_values:
                if key in block.live:
                    part[key] = value[chosen] if value.ndim else value
            for key in written & block.live:
                part[key] = self._register(key).take(part.lanes).astype(key.dtype)
            arrivals.append((part, block))
        return arrivals
