"""The loops over a quantised weight, which `integer_dot` and `float_dot` share.

    panel          WIDTH rows of the weight, one in each lane of two vectors      memory
      block        interleaved on the spot, unless `pack_linear` has done it      L1
        group      32 codes of each row, unpacked once                            registers
          row      of x: add the group's product to that row's sums               L1

Unlike in the dense micro-kernel, it is the weights that stay in registers while the sums come and
go. One unpacking then serves any number of rows. For a single row, the same source is compiled
without the two inner loops. Each sum follows the order of k, so its bits depend on neither the
batch nor the vector width.

x has been rewritten as a record for each group and row, with the rows of a group side by side.
"""

from typing import Any, NamedTuple

from cpukernels.formats.block import Blocks, Format, Group
from cpukernels.formats.interleave import interleave
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.vectors import prefetch_range
from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    MicroKernel,
    Operands,
    Tile,
    apply_epilogue,
    load_row,
    operands_at,
    row_starts,
)
from cpukernels.ops.matmul.prefetch import Prefetcher
from cpukernels.ops.matmul.quantized.weights import LANES, WIDTH, Entry
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    cdiv,
    inline,
    load,
    minimum,
    pin_to_register,
    prefetch,
    span_at,
    splat,
    stack,
    store,
    traced,
    view,
)
from cpukernels.simd.gather import gather
from cpukernels.simd.pages import prefetch_next_window

MOST_ROWS = 128  # whose sums take 16 KiB of L1 at most
_CELLS = 2 * MOST_ROWS * WIDTH  # the sums, and as many again for a method's own use
_ROW_BYTES = 4 * WIDTH + CACHE_LINE  # of a panel in C, where it may start within a line
_ROWS = 4  # taken together, for enough independent chains


class QuantizedTile(NamedTuple):
    """What a routine is compiled for."""

    format: Format
    add_group: Any  # traced: (tile, a `Group` for each vector, rows, records, sums)
    record: int  # bytes
    packed: bool
    has_zero_point: bool
    fine: bool  # whether each of a group's codes has a scale of its own
    height: int  # the most rows of x for one unpacking: `MOST_ROWS`, or 1
    mr: int = 1
    nr: int = WIDTH

    @property
    def depth(self) -> int:
        """Scales for each lane and group."""
        return self.format.group if self.fine else 1

    @property
    def buffer_bytes(self) -> int:
        """For one block of a panel, in bytes; enough for a group's scales and zero points too."""
        return WIDTH * max(self.format.nbytes, 8 * self.depth)

    @property
    def group_bytes(self) -> int:
        """A group's share of a panel."""
        return WIDTH * self.format.nbytes // self.format.groups

    @property
    def width(self) -> int:
        return WIDTH

    @property
    def of_c(self) -> Tile:
        return Tile("float32", "float32", _ROWS, WIDTH // LANES, clamped=True)


class _Step(NamedTuple):
    """One block of a panel, and the rows of x that it meets."""

    block: Span  # interleaved
    fetched: int  # where the prefetches have got to
    scales: Span
    rows: int
    records: Span
    record_stride: int  # from one group to the next
    sums: Span


@MicroKernel.routine()
def multiply_quantized(
    tile: QuantizedTile, m: int, n: int, k: int, block: Operands, _: Prefetcher
) -> None:
    """Multiply a block. `block.a` starts the records of these m rows, and `block.b` is a table."""
    format, entry = tile.format, _entry(block.b)
    sums, offsets = stack("float32", _CELLS), stack("int64", WIDTH)
    copy, scales = (
        stack("uint8", tile.buffer_bytes),
        view(stack("uint8", tile.buffer_bytes), "float32"),
    )
    blocks = cdiv(k, format.size)
    row_bytes = blocks * format.nbytes if tile.packed else cdiv(k * format.nbytes, format.size)
    ahead = 0 if tile.packed else WIDTH * row_bytes  # all of its rows are read at once
    stride, pace = m * tile.record, tile.height // max(blocks, 1) + 1
    for j in range(0, n, WIDTH):
        codes, columns = entry.codes + j * row_bytes, minimum(n - j, WIDTH)
        if format.affine:
            _locate_scales(entry, j, columns, offsets)
        for i in range(0, m, tile.height):
            rows, records, change = minimum(m - i, tile.height), block.a.data + i * tile.record, 0
            for cell in range(0, rows * WIDTH, LANES):
                store(sums, cell, splat(0, "float32"))
            for b in range(blocks):
                interleaved = _block(tile, codes, b, row_bytes, columns, copy)
                if b * format.size >= change:
                    change = _scales(tile, entry, offsets, b * format.size, k, scales)
                fetched = codes + ahead + b * WIDTH * format.nbytes
                _add_block(tile, _Step(interleaved, fetched, scales, rows, records, stride, sums))
                records += format.groups * stride
                if tile.height > 1:  # or else finishing waits for memory, row after row
                    for row in range(i + b * pace, i + minimum((b + 1) * pace, rows)):
                        prefetch_range(at(block.c, row, j), _ROW_BYTES, 0, 2)
            totals, part = Matrix(view(sums, "uint8"), 4 * WIDTH, 4), operands_at(block, i, j)
            if columns == WIDTH:
                finish_sums(tile.of_c, rows, columns, totals, part)
            else:
                finish_sums(tile.of_c.n_edge, rows, columns, totals, part)


@traced
def _add_block(tile: QuantizedTile, step: _Step) -> None:
    """For one row, unpacking is most of the work. Unrolled, its shifts and offsets are constant."""
    if tile.height > 1:
        _add_groups(tile, step)
    else:
        for g in range(tile.format.groups):
            # LLVM must not see that groups share words, or it keeps them all and spills.
            block = pin_to_register(step.block + g) - g if g else step.block
            _add_group(tile, step._replace(block=block), g)


@inline
def _add_groups(tile: QuantizedTile, step: _Step) -> None:
    for g in range(tile.format.groups):
        _add_group(tile, step, g)


@traced
def _add_group(tile: QuantizedTile, step: _Step, g: int) -> None:
    prefetch_next_window(step.fetched + g * tile.group_bytes, tile.group_bytes)
    if tile.height > 1 and tile.packed:  # from L2, so that the next group need not wait
        prefetch_range(step.block + (g + 1) * tile.group_bytes, tile.group_bytes)
    groups = [
        (tile.format.unpack(Blocks(step.block, WIDTH, i, LANES), g), step.scales + i)
        for i in range(0, WIDTH, LANES)
    ]
    tile.add_group(tile, groups, step.rows, step.records + g * step.record_stride, step.sums)


def sweep(
    add_rows: Any, tile: QuantizedTile, weights: Any, m: int, records: Span, sums: Span
) -> None:
    """Take weights in registers past all rows: `add_rows(tile, weights, count, records, sums)`."""
    if tile.height == 1:
        add_rows(tile, weights, 1, records, sums)
    else:
        _sweep(add_rows, tile, weights, m, records, sums)


@inline
def _sweep(
    add_rows: Any, tile: QuantizedTile, weights: Any, m: int, records: Span, sums: Span
) -> None:
    whole = m & -_ROWS
    for i in range(0, whole, _ROWS):
        add_rows(tile, weights, _ROWS, records + i * tile.record, sums + i * WIDTH)
    for i in range(whole, m):
        add_rows(tile, weights, 1, records + i * tile.record, sums + i * WIDTH)


@traced
def _entry(b: Matrix) -> Entry:
    return Entry(*(view(b.data, "int64")[i] for i in range(len(Entry._fields))))


@traced
def _block(tile: QuantizedTile, codes: int, b: int, row_bytes: int, rows: int, copy: Span) -> Span:
    start = b * tile.format.nbytes
    if tile.packed:
        return span_at(codes + start * WIDTH)
    interleave(tile, span_at(codes + start), row_bytes, rows, row_bytes - start, copy)
    return copy


@inline
def _locate_scales(entry: Entry, first: int, rows: int, offsets: Span) -> None:
    for lane in range(WIDTH):
        row = entry.first_row + first + minimum(lane, rows - 1)
        offsets[lane] = (row // entry.row_block if entry.row_block > 1 else row) * entry.row_stride


@traced
def _gather_scales(
    tile: QuantizedTile, entry: Entry, offsets: Span, column: int, target: Span
) -> None:
    for part, address in enumerate((entry.scale, entry.zero_point)[: 1 + tile.has_zero_point]):
        following = offsets[0] + (entry.row_stride + column) * WIDTH
        for i in range(0, WIDTH, LANES):
            prefetch(span_at(address + following + 4 * i), 2)
            found = gather(span_at(address + column, "float32"), load(offsets, i, lanes=LANES))
            store(target, part * WIDTH + i, found)


@inline
def _fetch_scales(
    tile: QuantizedTile, entry: Entry, offsets: Span, p: int, k: int, into: Span
) -> int:
    """Those of the group that starts at column p. Return the column where they next change."""
    index = 0
    for d in range(tile.depth):
        index = minimum(p + d, k - 1) // entry.column_block
        _gather_scales(tile, entry, offsets, index * entry.column_stride, into + 2 * d * WIDTH)
    return 0 if tile.fine else (index + 1) * entry.column_block


@traced
def _scales(tile: QuantizedTile, entry: Entry, offsets: Span, p: int, k: int, into: Span) -> Any:
    return _fetch_scales(tile, entry, offsets, p, k, into) if tile.format.affine else k


def with_scales(tile: QuantizedTile, group: Group, scales: Span, column: int = 0) -> Group:
    """An affine format's group, with what `_fetch_scales` has found for one of its columns."""
    if not tile.format.affine:
        return group
    scales = scales + 2 * WIDTH * (column % tile.depth)
    zero_point = load(scales, WIDTH) if tile.has_zero_point else None
    return group._replace(scale=load(scales), zero_point=zero_point)


@traced
def _load_sums(tile: Tile, sums: Matrix, rows: int, columns: int) -> Accumulators:
    return tuple(load_row(tile, start, columns) for start in row_starts(tile, sums, rows))


@inline
def finish_sums(tile: Tile, m: int, n: int, sums: Matrix, block: Operands) -> None:
    """`apply_epilogue` for sums that are in memory."""
    for i in range(0, m, tile.mr):
        for j in range(0, n, tile.nr):
            rows, columns = minimum(m - i, tile.mr), minimum(n - j, tile.nr)
            part = _load_sums(tile, corner(sums, i, j), rows, columns)
            _, _, c, epilogue = operands_at(block, i, j)
            apply_epilogue(tile, part, rows, columns, c, epilogue)
