"""`samplesort`: one long row on all threads, which crosses memory only twice.

A sample gives limits that cut the keys into buckets of about equal size. Each piece of the row is
encoded and partitioned by them while it is in the cache. Each bucket is then gathered from all the
pieces to its final place, and sorted and decoded while it is in the cache.

    pieces    | a a b c c | a b b b c | a a b c c |
    buckets   | a a a a a | b b b b b | c c c c c |

The sample also hints at short cuts. A row that is in order is only checked, which is three times
as fast, and so is one in reverse order if its positions are wanted (ten times). A piece of few
values is only counted (1.8 times as fast for 8 values, and 1.1 for 30).
"""

import math
from functools import partial
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import MEMORY_BYTES
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import smaller
from cpukernels.jit.compiled import Static
from cpukernels.loops.axes import count_places, line_of, locate, matrices
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.staging import Arena, Buffer, in_buffer
from cpukernels.loops.vectors import fold_vectors, for_vectors
from cpukernels.ops.sort.driver import (
    SortParameters,
    batch_of,
    bind_rows,
    read_keys,
    run_pass,
    sort_parameters,
    sort_words,
    write_result,
)
from cpukernels.ops.sort.keys import HIGH, LOSSY, LOW, STATS, Batch, Word, copy_words
from cpukernels.ops.sort.plan import PASS_BYTES, Rows, sort_cost
from cpukernels.ops.sort.quicksort import first_descent, partition, partition_cycles, quicksort
from cpukernels.ops.sort.radix import radix
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    TARGET,
    Span,
    first,
    inline,
    lanes,
    load,
    maximum,
    minimum,
    reduce_sum,
    select,
    splat,
    stack,
    store,
    traced,
    view,
    when,
)

_LONG_ROW = 1 << 14
_PIECE_BYTES = 128 << 10  # a piece or a bucket, with its scratch, fits in any L2
_FEWEST_PIECES = 8
_OVERSAMPLING = 16  # sampled words for each bucket: its size is then right to about a quarter
_MAX_BUCKETS = 256
_TALLIES = 8  # that are kept in registers at a time
_FEW_KEYS = 32  # beyond these, counting each takes longer than to partition


class SamplesortParameters(NamedTuple):
    """A sort's passes, how its row is cut, and the further parts of the shared workspace."""

    sort: SortParameters
    word: Static[Word]
    pieces: int
    piece_words: int  # in each but the last, which has the rest too
    private_words: int  # in a thread's own scratch, which holds a piece
    sample_words: int
    sample: Buffer  # a row of words, and a row of the elements that they come from
    table: int  # the offset of an entry for each piece
    entry_cells: int  # int64s: whether the piece was only counted, and then its buckets' bounds


class Buckets(NamedTuple):
    """Bucket b holds the words above limit b - 1, up to limit b. The last has no upper limit."""

    number: int
    limits: Span
    countable: bool  # whether the sample held no words but the limits
    table: Span  # see `SamplesortParameters`


@kernel
def sort_long_rows(team: Team, p: SamplesortParameters, axes: Span, x: Span, out: Span) -> None:
    """Sort one row after the other, each on all threads."""
    workspace, in_order = shared_workspace(team), stack("int64", 1)
    limits, table = stack("int64", _MAX_BUCKETS), view(workspace + p.table, "int64")
    for number in range(count_places(axes, 1)):
        source, target = locate(axes, 1, number, matrices(axes, (x, out)))
        row = batch_of(p.sort, 1, line_of(axes, 0)[0], source, target, workspace)
        sample = _encode_sample(p, row, source, in_buffer(p.sample, workspace))
        sampled = at(sample.words, 0, 0, p.word.element)
        falls = p.sort.order.tag_bits > 0 and sampled[0] > sampled[1]
        in_order[0] = _is_in_order(sampled, sample.stop, falls)
        if in_order[0]:
            parallel(team, p.pieces, _write_if_in_order, (p, row, source, falls, in_order))
        if not in_order[0]:
            if _has_whole_keys(p):
                parallel(team, p.pieces, _encode_whole_keys, (p, row, source))
                _merge_stats(p, row)
            run_pass(p.sort.tag, sample, p.sort.order)
            sort_words(p.sort, sample)
            buckets = _choose_buckets(sampled, sample.stop, p.sort.order.tag_bits, limits, table)
            parallel(team, p.pieces, _distribute, (p, row, source, buckets))
            for late in range(2):
                parallel(team, buckets.number, _finish_bucket, (p, row, buckets, late))
        _merge_stats(p, row)
        write_result(p.sort, row, target, workspace)


@inline
def _encode_sample(p: SamplesortParameters, row: Batch, x: Matrix, buffer: Matrix) -> Batch:
    """Encode evenly spaced elements. The step is odd, to miss the period of any matrix."""
    count, size = p.sample_words, row.source.column_stride
    step, elements = row.stop // count - 1 | 1, Matrix(at(buffer, 1, 0), 0, size)
    for i in range(count):
        for byte in range(size):
            at(elements, 0, i)[byte] = at(x, 0, i * step)[byte]
    sample = Batch(1, 0, count, elements, buffer, buffer, buffer, row.scratch, row.stats)
    p.sort.encode(sample, p.sort.order)
    return sample


@inline
def _choose_buckets(sample: Span, n: int, tag_bits: int, limits: Span, table: Span) -> Buckets:
    """Cut a sorted sample. A limit lies between two keys, and with few keys between any two."""
    tags, keys = (1 << tag_bits) - 1, 1
    for i in range(1, n):
        keys += sample[i] > sample[i - 1]
    few = not tag_bits and keys <= minimum(n // _OVERSAMPLING, _FEW_KEYS)
    count, last = 0, 0
    for i in range(1, n):
        if (few or i - last >= _OVERSAMPLING) and sample[i] > sample[i - 1] | tags:
            limits[count], count, last = sample[i - 1] | tags, count + 1, i
    limits[count] = sample[n - 1]
    return Buckets(count + 1, limits, few, table)


@inline
def _distribute(
    index: int, scratch: Span, p: SamplesortParameters, row: Batch, x: Matrix, buckets: Buckets
) -> None:
    """Count a piece's words, or else partition it into its place in the row's scratch."""
    piece, entry = _piece(p, row, index, scratch), buckets.table + index * p.entry_cells
    _make_words(p, row, piece, x)
    words, n = view(scratch, p.word.element), piece.stop - piece.start
    entry[0] = buckets.countable and _count_words(words, n, buckets, entry + 1)
    if not entry[0]:
        home = view(row.scratch, p.word.element) + piece.start
        _partition_piece(words, n, buckets, home, entry + 1)


@inline
def _partition_piece(scratch: Span, n: int, buckets: Buckets, home: Span, bounds: Span) -> None:
    """Move the words home bucket by bucket, and write where each bucket starts and the last ends.

    The range of buckets is halved as quicksort halves a row, the high half first.
    """
    waiting, depth = stack("int64", _MAX_BUCKETS), 0
    source, low, high = scratch, 0, buckets.number
    bounds[low], bounds[high] = 0, n
    while high > 0:
        start, count = bounds[low], bounds[high] - bounds[low]
        if high - low > 1:
            waiting[depth], low, depth = low, (low + high) // 2, depth + 1
            limit = buckets.limits[low - 1]
            bounds[low] = start + partition(source, count, limit, home + start, scratch)
            source = scratch
        else:
            copy_words(source, home + start, count)
            high, depth = low, maximum(depth - 1, 0)
            low = waiting[depth] if high else 0
            source = home + bounds[low]


@inline
def _count_words(words: Span, n: int, buckets: Buckets, bounds: Span) -> bool:
    """Write the bounds as if all words were limits, moving nothing, and return whether they are."""
    bounds[0] = 0
    for start in range(0, buckets.number, _TALLIES):
        tallies = _tally(words, n, buckets, start)
        for i in range(minimum(buckets.number - start, _TALLIES)):
            bounds[start + i + 1] = bounds[start + i] + tallies[i]
    return bounds[buckets.number] == n


@traced
def _tally(words: Span, n: int, buckets: Buckets, start: int) -> tuple[Any, ...]:
    """Count the words that equal each of some limits. The last stands in for those beyond it."""
    places = (minimum(start + i, buckets.number - 1) for i in range(_TALLIES))
    limits = [splat(buckets.limits[i], words.element) for i in places]

    def add(i: int, live: Any, tallies: Any) -> tuple[Any, ...]:
        vector, real = load(words, i, live), True if live is ALL else first(live, lanes(words))
        pairs = zip(tallies, limits, strict=True)
        return tuple(select((vector == limit) & real, tally + 1, tally) for tally, limit in pairs)

    zeros = (splat(0, words.element),) * _TALLIES
    return tuple(map(reduce_sum, fold_vectors(n, lanes(words), add, zeros)))


@inline
def _finish_bucket(
    index: int, scratch: Span, p: SamplesortParameters, row: Batch, buckets: Buckets, late: int
) -> None:
    """Gather a bucket from all the pieces, and sort and decode it.

    One too large for a thread's scratch is sorted late, when the pieces' room is free.
    """
    home = at(row.words, 0, 0, p.word.element)
    pieces = view(row.scratch, p.word.element)
    start = 0
    for piece in range(p.pieces):
        start += buckets.table[piece * p.entry_cells + 1 + index]
    stop = start
    for piece in range(p.pieces):
        entry = buckets.table + piece * p.entry_cells
        offset, n = entry[1 + index], entry[2 + index] - entry[1 + index]
        if not late and entry[0]:
            _fill_words(home + stop, n, buckets.limits[index])
        elif not late:
            copy_words(pieces + (piece * p.piece_words + offset), home + stop, n)
        stop += n
    if (stop - start > p.private_words) == late:
        spare = view(pieces + start, "uint8") if late else scratch
        _sort_bucket(p.sort, row, start, stop, spare)


@traced
def _fill_words(words: Span, n: int, word: int) -> None:
    vector = splat(word, words.element)
    for_vectors(n, lanes(words), lambda i, live: store(words, i, vector, live))


@traced
def _sort_bucket(p: SortParameters, row: Batch, start: Any, stop: Any, scratch: Span) -> None:
    bucket = row._replace(start=start, stop=stop, scratch=scratch)
    sort_words(p, bucket)
    run_pass(p.decode, bucket, p.order)


@inline
def _write_if_in_order(
    index: int, scratch: Span, p: SamplesortParameters, row: Batch, x: Matrix, falls: bool, ok: Span
) -> None:
    """Write a piece's result, unless the order breaks in it, at its edge or in another."""
    piece = _piece(p, row, index, scratch, minimum(index, 1))
    if ok[0]:
        read_keys(p.sort, piece, x)
        n = piece.stop - piece.start
        if not _is_in_order(view(scratch, p.word.element), n, falls):
            ok[0] = 0
        elif p.sort.tag:
            start = row.stop - piece.stop if falls else piece.start
            for i in range(start, start + n):
                at(row.target, 0, 0, "int64")[i] = row.stop - 1 - i if falls else i
        elif p.sort.decode:
            p.sort.decode(piece, p.sort.order)
        else:
            target = at(row.target, 0, piece.start, p.word.element)
            copy_words(view(scratch, p.word.element), target, n)


@inline
def _is_in_order(words: Span, n: int, falls: bool) -> bool:
    """Tell whether the words never fall, or else always do: a reversed tie would be unstable."""
    if not falls:
        return first_descent(words, n) == n
    for i in range(1, n):
        falls &= words[i] < words[i - 1]
    return falls


@traced
def _piece(
    p: SamplesortParameters, row: Batch, index: Any, scratch: Span, overlap: Any = 0
) -> Batch:
    """Take some columns, with their own statistics, and keys and words in a thread's scratch."""
    start = index * p.piece_words - overlap
    stop = select(index == p.pieces - 1, row.stop, (index + 1) * p.piece_words)
    words = Matrix(scratch - start * p.word.size, 0, row.words.column_stride)
    stats = row.stats + 8 * STATS * (index + 1)
    return row._replace(start=start, stop=stop, keys=words, words=words, stats=stats)


@traced
def _has_whole_keys(p: SamplesortParameters) -> Any:
    """Tell whether the keys are kept beside the words, which need their range to be known first."""
    return p.sort.keys.column_stride != 0


@traced
def _encode_whole_keys(
    index: int, scratch: Span, p: SamplesortParameters, row: Batch, x: Matrix
) -> None:
    read_keys(p.sort, _piece(p, row, index, scratch)._replace(keys=row.keys), x)


@traced
def _make_words(p: SamplesortParameters, row: Batch, piece: Batch, x: Matrix) -> None:
    with when(_has_whole_keys(p)):
        p.sort.tag(piece._replace(keys=row.keys, stats=row.stats), p.sort.order)
    with when(~_has_whole_keys(p)):
        read_keys(p.sort, piece, x)
        run_pass(p.sort.tag, piece, p.sort.order)


@inline
def _merge_stats(p: SamplesortParameters, row: Batch) -> None:
    stats = view(row.stats, "int64")
    for piece in range(p.pieces):
        own = stats + STATS * (piece + 1)
        stats[LOW], stats[HIGH] = minimum(stats[LOW], own[LOW]), maximum(stats[HIGH], own[HIGH])
        stats[LOSSY] |= own[LOSSY]


def samplesort(p: Rows, _: Settings) -> Schedule:
    """Cut a row into pieces and buckets that fit L2, and choose the method for the buckets."""
    word, arena = p.encoding.word, Arena()
    piece_words = min(_PIECE_BYTES // word.size, p.n // _FEWEST_PIECES & -64)  # whole cache lines
    pieces = p.n // piece_words
    buckets = min(1 << round(math.log2(pieces)), _MAX_BUCKETS)
    methods = (each(p.encoding, p.n // buckets) for each in (quicksort, radix))
    method = min(methods, key=lambda each: each.cycles)
    sort = sort_parameters(p, method, 1, arena, pieces)
    sampled, private = _OVERSAMPLING * buckets, 4 * p.n // buckets
    cuts = pieces, piece_words, private, sampled, arena.buffer(2, sampled, word.size)
    table = arena.take(8 * pieces * (buckets + 2)), buckets + 2
    parameters = SamplesortParameters(sort, Static(word), *cuts, *table)
    workspace = Workspace(private * word.size, arena.nbytes)

    cycles = method.cycles + math.log2(buckets) * partition_cycles(word) + word.size / PASS_BYTES
    if p.count > 2 and abs(p.source.row_stride) < abs(p.source.column_stride):
        # Rows that share their cache lines fetch them anew, one row after the other.
        cycles += 2 * smaller(abs(p.source.column_stride), CACHE_LINE) / MEMORY_BYTES
    # Costs know nothing of threads. A few rows cannot occupy them in any other way. Narrow vectors
    # partition slowly, yet beyond L2 one thread is about as fast as with `radix`.
    narrow = TARGET.vector_bytes == 16 and p.n * word.size > machine().l2
    discount = 1 if p.count >= 4 else 0.6 if narrow else 0.8
    cost = (sort_cost(p, cycles) + 10_000 * p.count) * discount
    bind = partial(bind_rows, sort_long_rows, p, parameters, workspace)
    layout = {"word": word.element, "pieces": pieces, "buckets": buckets}
    return Schedule(cost, bind, workspace, buckets, layout)


def is_long(p: Rows) -> str | None:
    """`samplesort` is legal if a row is long enough to share among threads."""
    return f"a row of under {_LONG_ROW:,} is too short to share" if p.n < _LONG_ROW else None
