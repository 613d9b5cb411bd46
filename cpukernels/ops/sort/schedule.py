"""From a method for words to a schedule for rows: the steps, their buffers and the threads."""

import math
from collections.abc import Callable

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, Schedule, always
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.sort import keys, tags
from cpukernels.ops.sort.batch import SURVEY_CELLS
from cpukernels.ops.sort.bitonic import bitonic
from cpukernels.ops.sort.buckets import MAX_BUCKETS, OVERSAMPLING
from cpukernels.ops.sort.keys import Coding
from cpukernels.ops.sort.naive import merge_rows, naive
from cpukernels.ops.sort.network import longest_row
from cpukernels.ops.sort.pipeline import Job, Room, Steps, sort_batches
from cpukernels.ops.sort.quicksort import partition_cycles, quicksort
from cpukernels.ops.sort.radix import radix
from cpukernels.ops.sort.rows import Buffer, Rows, Space, bind_rows, copier, nothing_to_do, walk
from cpukernels.ops.sort.samplesort import Sharing, sort_row
from cpukernels.ops.sort.words import Method, Word
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.machine import machine
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import TARGET

Proposal = Callable[[Word, int, int], Method]  # for the words, a row's length and the keys' bits

_ROW_CYCLES = 15  # for the steps' loops to start and end
_PIECE_BYTES = 128 << 10  # a piece or a bucket, with its scratch, fits in any L2
_FEWEST_PIECES = 8
_LONG_ROW = 1 << 14


class _Plan:
    """The buffers for batches of some rows. Each form lies in the next one's place, if it can."""

    def __init__(self, p: Rows, method: Method, rows: int, surveys: int = 1) -> None:
        self.p, self.method, self.space = p, method, Space()
        coding, space, out_size = Coding(p.element, p.tagged), self.space, p.out_size
        word = coding.word.size
        self.source = Buffer() if p.contiguous else space.buffer(rows, p.n, coding.size)
        direct = p.kept == p.n and p.out_strides[p.axis] == out_size
        target = Buffer() if direct else space.buffer(rows, p.n, out_size)
        words = Buffer() if word == out_size else space.buffer(rows, p.n, word)
        whole_keys = space.buffer(rows, p.n, word) if p.tagged and coding.size == 8 else Buffer()
        scratch, survey = space.take(p.n * word), space.take(8 * SURVEY_CELLS * surveys)
        self.room = Room(whole_keys, words, target, scratch, survey)

    def job(self, rows: int, threads: int) -> Job:
        """This compiles the steps."""
        p, coding = self.p, Coding(self.p.element, self.p.tagged)
        order, steps = coding.order(p.descending, p.nan_first), self._steps(coding)
        if p.tagged:  # a network is made for one length, and runs have any
            sort_run = merge_rows.address(coding.word) if self.method.fused else steps.sort
            order = order._replace(tag_bits=tags.tag_bits(p.n), sort_run=sort_run)
        return Job(walk(p, rows, threads, self.source), p.kept, order, steps, self.room)

    def _steps(self, coding: Coding) -> Steps:
        method, target = self.method, self.room.target
        restore = keys.restore.address(coding) if coding.is_float and not coding.tagged else 0
        last = restore, copier(target.size) if target.size else 0
        if method.fused and not coding.tagged:
            return Steps(method.fused(coding.element), 0, 0, 0, *last)
        encode, sort = keys.encode.address(coding), method.address()
        if coding.tagged:
            return Steps(encode, tags.tag.address(None), sort, tags.untag.address(None), *last)
        own_keys = coding.element == coding.word.element and not self.p.descending
        return Steps(encode, 0, sort, 0 if own_keys else keys.decode.address(coding), *last)


def _word(p: Rows) -> Word:
    return Coding(p.element, p.tagged).word


def _method(p: Rows, propose: Proposal, n: int) -> Method:
    return propose(_word(p), n, 1 if p.element == "bool" else 8 * p.dtype.itemsize)


def _is_strided(p: Rows) -> bool:
    return not p.contiguous or p.out_strides[p.axis] != p.out_size


def _cost(p: Rows, cycles: float) -> float:
    """Of all steps, if sorting takes these cycles for each word."""
    passes = 2 + p.tagged + 2 * _is_strided(p)
    return p.count * (p.n * (cycles + 2 * passes / _word(p).lanes) + _ROW_CYCLES)


def _by_batches(
    name: str, propose: Proposal, legal: Callable[[Rows], str | None] = always
) -> Algorithm[Rows]:
    def schedule(p: Rows, _: Settings) -> Schedule:
        method, rows, word = _method(p, propose, p.n), p.batch_rows(_is_strided(p)), _word(p)
        plan = _Plan(p, method, rows)
        room = Workspace(per_thread=plan.space.nbytes)

        def bind(threads: int) -> Launch:
            if not p.count * p.kept:
                return nothing_to_do
            return bind_rows(p, sort_batches, plan.job(rows, threads), 2, threads, room)

        # A pass over more than L2 holds moves about 4 bytes a cycle.
        passes_beyond = math.log2(max(4 * p.n * word.size / machine().l2, 1))
        cost = _cost(p, method.cycles + passes_beyond * word.size / 4)
        return Schedule(cost, bind, room, p.count, {"word": word.element, "batch_rows": rows})

    return Algorithm(name, schedule, legal)


def _fits_the_registers(p: Rows) -> str | None:
    longest = longest_row(_word(p))
    return f"a row of over {longest} does not fit the registers" if p.n > longest else None


def _samplesort(p: Rows, _: Settings) -> Schedule:
    word = _word(p)
    piece_words = min(_PIECE_BYTES // word.size, p.n // _FEWEST_PIECES & -64)  # whole cache lines
    pieces = p.n // piece_words
    buckets = min(1 << round(math.log2(pieces)), MAX_BUCKETS)
    methods = (_method(p, each, p.n // buckets) for each in (quicksort, radix))
    plan = _Plan(p, min(methods, key=lambda method: method.cycles), 1, pieces + 1)
    sampled, private = OVERSAMPLING * buckets, 4 * p.n // buckets
    cuts = pieces, piece_words, private, sampled, plan.space.buffer(2, sampled, word.size)
    table = plan.space.take(8 * pieces * (buckets + 2)), buckets + 2
    room = Workspace(private * word.size, plan.space.nbytes)

    def bind(threads: int) -> Launch:
        if not p.count * p.kept:
            return nothing_to_do
        sharing = Sharing(plan.job(1, threads), Static(word), *cuts, *table)
        sort = bind_rows(p, sort_row, sharing, 3, threads, room)

        def launch(x: Array, out: Array) -> None:
            for number in range(p.count):  # each launch wakes the threads that have gone to sleep
                sort(np.array(number, np.int64), x, out)

        return launch

    cycles = plan.method.cycles + math.log2(buckets) * partition_cycles(word) + word.size / 4
    # Costs know nothing of threads. A few rows cannot occupy them in any other way. Narrow vectors
    # partition slowly, yet beyond L2 one thread is about as fast as with `radix`.
    narrow = TARGET.vector_bytes == 16 and p.n * word.size > machine().l2
    cost = (_cost(p, cycles) + 10_000 * p.count) * (1 if p.count >= 4 else 0.6 if narrow else 0.8)
    layout = {"word": word.element, "pieces": pieces, "buckets": buckets}
    return Schedule(cost, bind, room, buckets, layout)


def _is_long(p: Rows) -> str | None:
    return f"a row of under {_LONG_ROW:,} is too short to share" if p.n < _LONG_ROW else None


BITONIC = _by_batches("bitonic", bitonic, _fits_the_registers)
QUICKSORT = _by_batches("quicksort", quicksort)
RADIX = _by_batches("radix", radix)
NAIVE = _by_batches("naive", naive)
SAMPLESORT = Algorithm("samplesort", _samplesort, _is_long)
