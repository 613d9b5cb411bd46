"""`samplesort`: one long row on all threads, which crosses memory only twice.

A sample gives limits that part the keys into buckets of about equal size. Each piece of the row is
encoded and partitioned by them while it is in the cache. Each bucket is then gathered from all the
pieces to its final place, and sorted and decoded while it is in the cache.

    pieces    | a a b c c | a b b b c | a a b c c |
    buckets   | a a a a a | b b b b b | c c c c c |

The sample also hints at short cuts: a row that is in order is only checked, as is one that is in
reverse order if its positions are wanted, and a piece of few values is only counted.
"""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.sort.batch import HIGH, LOSSY, LOW, SURVEY_CELLS, Batch, run_step
from cpukernels.ops.sort.buckets import (
    MAX_BUCKETS,
    Buckets,
    choose_buckets,
    count_words,
    fill_words,
    part_words,
)
from cpukernels.ops.sort.pipeline import Job, batch_of, hand_out, sort_batch, take_in, take_step
from cpukernels.ops.sort.quicksort import first_descent
from cpukernels.ops.sort.rows import Buffer, locate, placed
from cpukernels.ops.sort.words import copy_words
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.simd import Span, inline, maximum, minimum, select, stack, traced, view, when


class Sharing(NamedTuple):
    """A job, how its row is cut, and the further parts of the shared workspace."""

    job: Job
    word: Any  # a `Static` `Word`
    pieces: int
    piece_words: int  # in each but the last, which has the rest too
    private_words: int  # in a thread's own scratch, which holds a piece
    sample_words: int
    sample: Buffer  # a row of words, and a row of the elements that they come from
    table: int  # the offset of an entry for each piece
    entry_cells: int  # int64s: whether the piece was only counted, and then its buckets' bounds


@traced
def _piece(sharing: Sharing, row: Batch, index: Any, scratch: Span, overlap: Any = 0) -> Batch:
    """Some columns, with a survey of their own and their keys and words in a thread's scratch."""
    start = index * sharing.piece_words - overlap
    stop = select(index == sharing.pieces - 1, row.stop, (index + 1) * sharing.piece_words)
    words = Matrix(scratch - start * sharing.word.size, 0, row.words.column_stride)
    survey = row.survey + 8 * SURVEY_CELLS * (index + 1)
    return row._replace(start=start, stop=stop, keys=words, words=words, survey=survey)


@traced
def _has_whole_keys(sharing: Sharing) -> Any:
    """If so, they are all kept, and no word can be made until their range is known."""
    return sharing.job.room.keys.offset >= 0


@inline
def _merge_surveys(sharing: Sharing, row: Batch) -> None:
    survey = view(row.survey, "int64")
    for piece in range(sharing.pieces):
        own = survey + SURVEY_CELLS * (piece + 1)
        survey[LOW], survey[HIGH] = minimum(survey[LOW], own[LOW]), maximum(survey[HIGH], own[HIGH])
        survey[LOSSY] |= own[LOSSY]


@inline
def _encode_sample(sharing: Sharing, row: Batch, x: Matrix, room: Matrix) -> Batch:
    """The step is odd, lest it fall in with the period of an image or a matrix."""
    count, size = sharing.sample_words, row.source.column_stride
    step, elements = row.stop // count - 1 | 1, Matrix(at(room, 1, 0), 0, size)
    for i in range(count):
        for byte in range(size):
            at(elements, 0, i)[byte] = at(x, 0, i * step)[byte]
    sample = Batch(1, 0, count, elements, room, room, room, row.scratch, row.survey)
    run_step(sharing.job.steps.encode, sample, sharing.job.order)
    return sample


@inline
def _pass_if_sorted(
    index: int, scratch: Span, sharing: Sharing, row: Batch, x: Matrix, in_order: Span
) -> None:
    """Write a piece's result, unless a descent is found in it, at its edge or in another."""
    piece = _piece(sharing, row, index, scratch, minimum(index, 1))
    if in_order[0]:
        take_in(sharing.job, piece, x)
        n = piece.stop - piece.start
        if first_descent(view(scratch, sharing.word.element), n) < n:
            in_order[0] = 0
        elif sharing.job.steps.tag:
            for i in range(piece.start, piece.stop):
                at(row.target, 0, 0, "int64")[i] = i
        elif sharing.job.steps.finish:
            run_step(sharing.job.steps.finish, piece, sharing.job.order)
        else:
            target = at(row.target, 0, piece.start, sharing.word.element)
            copy_words(view(scratch, sharing.word.element), target, n)


@inline
def _falls_strictly(words: Span, n: int) -> bool:
    """With a tie, to reverse the words would not be stable."""
    falls = True
    for i in range(1, n):
        falls &= words[i] < words[i - 1]
    return falls


@inline
def _pass_if_reversed(
    index: int, scratch: Span, sharing: Sharing, row: Batch, x: Matrix, in_order: Span
) -> None:
    """As `_pass_if_sorted`, for positions."""
    piece = _piece(sharing, row, index, scratch, minimum(index, 1))
    if in_order[0]:
        take_in(sharing.job, piece, x)
        if not _falls_strictly(view(scratch, sharing.word.element), piece.stop - piece.start):
            in_order[0] = 0
        for i in range(row.stop - piece.stop, row.stop - piece.start):
            at(row.target, 0, 0, "int64")[i] = row.stop - 1 - i


@traced
def _encode_whole_keys(index: int, scratch: Span, sharing: Sharing, row: Batch, x: Matrix) -> None:
    take_in(sharing.job, _piece(sharing, row, index, scratch)._replace(keys=row.keys), x)


@traced
def _make_words(sharing: Sharing, row: Batch, piece: Batch, x: Matrix) -> None:
    job = sharing.job
    with when(_has_whole_keys(sharing)):
        run_step(job.steps.tag, piece._replace(keys=row.keys, survey=row.survey), job.order)
    with when(~_has_whole_keys(sharing)):
        take_in(job, piece, x)
        take_step(job.steps.tag, job, piece)


@inline
def _distribute(
    index: int,
    scratch: Span,
    sharing: Sharing,
    row: Batch,
    x: Matrix,
    buckets: Buckets,
    table: Span,
) -> None:
    """The parted pieces lie side by side in the row's scratch."""
    piece, entry = _piece(sharing, row, index, scratch), table + index * sharing.entry_cells
    _make_words(sharing, row, piece, x)
    words, n = view(scratch, sharing.word.element), piece.stop - piece.start
    entry[0] = buckets.countable and count_words(words, n, buckets, entry + 1)
    if not entry[0]:
        home = view(row.scratch, sharing.word.element) + piece.start
        part_words(words, n, buckets, home, entry + 1)


@traced
def _sort_bucket(job: Job, row: Batch, start: Any, stop: Any, scratch: Span) -> None:
    bucket = row._replace(start=start, stop=stop, scratch=view(scratch, "uint8"))
    sort_batch(job, bucket)
    take_step(job.steps.finish, job, bucket)


@inline
def _finish_bucket(
    index: int, scratch: Span, sharing: Sharing, row: Batch, limits: Span, table: Span, late: int
) -> None:
    """One too large for a thread's scratch is sorted late, when the pieces' room is free."""
    home = at(row.words, 0, 0, sharing.word.element)
    pieces = view(row.scratch, sharing.word.element)
    start = 0
    for piece in range(sharing.pieces):
        start += table[piece * sharing.entry_cells + 1 + index]
    stop = start
    for piece in range(sharing.pieces):
        entry = table + piece * sharing.entry_cells
        offset, n = entry[1 + index], entry[2 + index] - entry[1 + index]
        if not late and entry[0]:
            fill_words(home + stop, n, limits[index])
        elif not late:
            copy_words(pieces + (piece * sharing.piece_words + offset), home + stop, n)
        stop += n
    if (stop - start > sharing.private_words) == late:
        spare = view(pieces + start, "uint8") if late else scratch
        _sort_bucket(sharing.job, row, start, stop, spare)


@kernel
def sort_row(team: Team, sharing: Sharing, axes: Span, number: Span, x: Span, out: Span) -> None:
    """Sort the row whose number is the int64 at `number`."""
    job, workspace, in_order = sharing.job, shared_workspace(team), stack("int64", 1)
    rows, source, target = locate(job.walk, view(number, "int64")[0], axes, x, out)
    row = batch_of(job, workspace, rows, source, target)
    sample = _encode_sample(sharing, row, source, placed(sharing.sample, workspace, source))
    sampled = at(sample.words, 0, 0, sharing.word.element)
    in_order[0] = first_descent(sampled, sample.stop) == sample.stop
    if in_order[0]:
        parallel(team, sharing.pieces, _pass_if_sorted, (sharing, row, source, in_order))
    elif job.steps.tag and _falls_strictly(sampled, sample.stop):
        in_order[0] = True
        parallel(team, sharing.pieces, _pass_if_reversed, (sharing, row, source, in_order))
    if not in_order[0]:
        if _has_whole_keys(sharing):
            parallel(team, sharing.pieces, _encode_whole_keys, (sharing, row, source))
            _merge_surveys(sharing, row)
        take_step(job.steps.tag, job, sample)
        sort_batch(job, sample)
        limits, table = stack("int64", MAX_BUCKETS), view(workspace + sharing.table, "int64")
        buckets = choose_buckets(sampled, sample.stop, job.order.tag_bits, limits)
        parallel(team, sharing.pieces, _distribute, (sharing, row, source, buckets, table))
        for late in range(2):
            parallel(team, buckets.number, _finish_bucket, (sharing, row, limits, table, late))
    _merge_surveys(sharing, row)
    hand_out(job, row, target)
