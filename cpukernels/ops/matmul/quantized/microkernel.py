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

from collections.abc import Callable
from typing import Any, NamedTuple

from cpukernels.formats.block import Blocks, Format, Group
from cpukernels.formats.interleave import interleave
from cpukernels.jit.tracing import loop
from cpukernels.loops.matrix import Matrix, corner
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
    CORE,
    TARGET,
    Span,
    address_of,
    cdiv,
    divide,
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
from cpukernels.simd.pages import PAGE, prefetch_next_window

MOST_ROWS = 128  # whose sums take 16 KiB of L1 at most
_CELLS = 2 * MOST_ROWS * WIDTH  # the sums, and as many again for a method's own use
_ROWS = 2 if TARGET.is_arm else 4  # taken together, for enough chains; on Arm more would spill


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
    width: int = WIDTH  # for `interleave`

    @property
    def depth(self) -> int:
        """Scales for each lane and group."""
        return self.format.group if self.fine else 1

    @property
    def scale_count(self) -> int:
        """The scales and zero points of a panel's group."""
        return 2 * WIDTH * self.depth

    @property
    def group_bytes(self) -> int:
        """A group's share of a panel."""
        return WIDTH * self.format.nbytes // self.format.groups

    @property
    def of_c(self) -> Tile:
        return Tile("float32", "float32", _ROWS, WIDTH // LANES, clamped=True)


@MicroKernel.routine()
def multiply_quantized(
    tile: QuantizedTile, m: int, n: int, k: int, block: Operands, _: Prefetcher
) -> None:
    """Multiply a block. `block.a` starts the records of these m rows, and `block.b` is a table."""
    format, entry = tile.format, _entry(block.b)
    sums, offsets = stack("float32", _CELLS), stack("int64", WIDTH)
    scales = stack("float32", tile.scale_count)
    blocks = cdiv(k, format.size)
    row_bytes = blocks * format.nbytes if tile.packed else cdiv(k * format.nbytes, format.size)
    ahead = 0 if tile.packed else WIDTH * row_bytes  # all of its rows are read at once
    stride = m * tile.record
    for j in range(0, n, WIDTH):
        codes, columns = entry.codes + j * row_bytes, minimum(n - j, WIDTH)
        if format.affine:
            _locate_scales(entry, j, columns, offsets)
        for i in range(0, m, tile.height):
            rows, records, change = minimum(m - i, tile.height), block.a.data + i * tile.record, 0
            for cell in range(0, rows * WIDTH, LANES):
                store(sums, cell, splat(0, "float32"))
            for b in range(blocks):
                interleaved = _block(tile, codes, b, row_bytes, columns)
                if b * format.size >= change:
                    change = _fetch_scales(tile, entry, offsets, b * format.size, k, scales)
                fetched = codes + ahead + b * WIDTH * format.nbytes
                _add_block(tile, interleaved, fetched, scales, rows, records, stride, sums)
                records += format.groups * stride
            totals, part = Matrix(view(sums, "uint8"), 4 * WIDTH, 4), operands_at(block, i, j)
            if columns == WIDTH:
                finish_sums(tile.of_c, rows, columns, totals, part)
            else:
                finish_sums(tile.of_c.n_edge, rows, columns, totals, part)


@traced
def _add_block(tile: QuantizedTile, block: Span, fetched: int, scales: Span, *rows: Any) -> None:
    """Add the products of an interleaved block and some rows of x, a group at a time."""
    count, records, record_stride, sums = rows

    def add_group(g: Any, block: Span) -> None:
        _prefetch_group(tile, span_at(fetched + g * tile.group_bytes))
        starts = range(0, WIDTH, LANES)
        groups = [
            (tile.format.unpack(Blocks(block, WIDTH, i, LANES), g), scales + i) for i in starts
        ]
        tile.add_group(tile, groups, count, records + g * record_stride, sums)

    if tile.height > 1:
        loop(0, tile.format.groups, 1, lambda g, _: add_group(g, block), None)
        return
    # For one row, unpacking is most of the work. Unrolled, its shifts and offsets are constant.
    for g in range(tile.format.groups):
        # LLVM must not see that groups share words, or it keeps them all and spills.
        add_group(g, pin_to_register(block + g) - g if g else block)


def _prefetch_group(tile: QuantizedTile, codes: Span) -> None:
    """Prefetch as many bytes as a group has. The gains are those on Zen 5."""
    if tile.height == 1 and tile.packed and not CORE.follows_many_rows:
        # One stream into L1: 20%. It leads by over a block, whose fields are read in any order.
        prefetch_range(codes, tile.group_bytes, WIDTH * tile.format.nbytes + PAGE)
    else:
        prefetch_next_window(address_of(codes), tile.group_bytes)
    if tile.height > 1 and tile.packed:  # the next group, from L2 into L1: 17%
        prefetch_range(codes, tile.group_bytes, tile.group_bytes)


def sweep(
    tile: QuantizedTile, m: int, records: Span, sums: Span, add_rows: Callable[..., None]
) -> None:
    """Take weights in registers past all rows, by calls of `add_rows(the rows' records, sums)`."""

    def some(first: Any, count: int) -> None:
        add_rows([records + (first + i) * tile.record for i in range(count)], sums + first * WIDTH)

    if tile.height == 1:
        some(0, 1)
    else:
        loop(0, m & -_ROWS, _ROWS, lambda i, _: some(i, _ROWS), None)
        loop(m & -_ROWS, m, 1, lambda i, _: some(i, 1), None)


@traced
def _entry(b: Matrix) -> Entry:
    return Entry(*(view(b.data, "int64")[i] for i in range(len(Entry._fields))))


@traced
def _block(tile: QuantizedTile, codes: int, b: int, row_bytes: int, rows: int) -> Span:
    start = b * tile.format.nbytes
    if tile.packed:
        return span_at(codes + start * WIDTH)
    copy = stack("uint8", WIDTH * tile.format.nbytes)
    interleave(tile, span_at(codes + start), row_bytes, rows, row_bytes - start, copy)
    return copy


@inline
def _locate_scales(entry: Entry, first: int, rows: int, offsets: Span) -> None:
    for lane in range(WIDTH):
        row = entry.first_row + first + minimum(lane, rows - 1)
        offsets[lane] = (row // entry.row_block if entry.row_block > 1 else row) * entry.row_stride


@traced
def _fetch_scales(
    tile: QuantizedTile, entry: Entry, offsets: Span, p: int, k: int, into: Span
) -> int:
    """Gather the scales of the group at column p. Return the column where they next change."""

    def fetch(d: Any, _: Any) -> Any:
        index = divide(minimum(p + d, k - 1), entry.column_block)[0]
        column = index * entry.column_stride
        following = offsets[0] + (entry.row_stride + column) * WIDTH  # the next panel's
        for part, address in enumerate((entry.scale, entry.zero_point)[: 1 + tile.has_zero_point]):
            for i in range(0, WIDTH, LANES):
                prefetch(span_at(address + following + 4 * i), 2)  # 1.5 times as fast for int4
                found = gather(span_at(address + column, "float32"), load(offsets, i, lanes=LANES))
                store(into, (2 * d + part) * WIDTH + i, found)
        return p if tile.fine else (index + 1) * entry.column_block

    return loop(0, tile.depth, 1, fetch, k, short=True) if tile.format.affine else k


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
