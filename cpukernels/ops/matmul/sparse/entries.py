"""`entries`: a product with a CSC or COO array as it is stored, one entry after another.

Each entry adds its multiple of a row of B to a row of C. That is slower than `csr`, which keeps a
row's sums in registers, but for a few columns it is over before a conversion to CSR would be.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.axes import is_outside
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import for_vectors
from cpukernels.ops.matmul.sparse.driver import SparseProduct, check_range, check_structure
from cpukernels.ops.move.contiguous import copied_bytes, through_copies
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import STATUS, Launch, arguments
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import ALL, Span, cast, fma, inline, like, load, native_lanes, store, traced

MOST_COLUMNS = 64  # of B; with more, converting to CSR is repaid


class Kinds(NamedTuple):
    """What the kernel is compiled for."""

    b_element: str
    lanes: int  # 1 if the rows of B are single or strided
    compressed: bool  # CSC, and not COO


class EntryParameters(NamedTuple):
    """Sizes, and strides in bytes."""

    kinds: Static[Kinds]
    m: int
    n: int
    k: int
    entries: int
    b_strides: tuple[int, int]


@kernel
def multiply_entries(
    _: Team,
    p: EntryParameters,
    data: Span,
    rows: Span,
    columns: Span,
    b: Span,
    c: Span,
    status: Span,
) -> None:
    """`columns` holds each entry's column or, if compressed, each column's first entry."""
    if _is_corrupt(p, rows, columns):
        status[0] = 1
        return
    for i in range(p.m * p.n):
        c[i] = 0
    dense = Matrix(b, *p.b_strides)
    if p.kinds.compressed:
        for column in range(p.k):
            for entry in range(columns[column], columns[column + 1]):
                _add_entry(p, data[entry], dense, column, c + rows[entry] * p.n)
    else:
        for entry in range(p.entries):
            _add_entry(p, data[entry], dense, columns[entry], c + rows[entry] * p.n)


@inline
def _add_entry(p: EntryParameters, value: Any, b: Matrix, row: int, sums: Span) -> None:
    if p.n == 1:
        _add_vector(0, ALL, p.kinds, value, b, row, sums, 1)
    else:
        for_vectors(p.n, p.kinds.lanes, _add_vector, p.kinds, value, b, row, sums, p.kinds.lanes)


@traced
def _add_vector(
    j: int, live: Any, kinds: Kinds, value: Any, b: Matrix, row: int, sums: Span, lanes: int
) -> None:
    total = load(sums, j, live, lanes=lanes)
    x = cast(load(at(b, row, j, kinds.b_element), 0, live, lanes=lanes), sums.element)
    store(sums, j, fma(like(cast(value, sums.element), x), x, total), live)


@inline
def _is_corrupt(p: EntryParameters, rows: Span, columns: Span) -> bool:
    corrupt, count = False, p.entries
    if p.kinds.compressed:
        corrupt, count = columns[0] != 0 or columns[p.k] > count, columns[p.k]
        for column in range(p.k):
            corrupt |= columns[column] > columns[column + 1]
    else:
        for entry in range(count):
            corrupt |= is_outside(columns[entry], p.k)
    for entry in range(0 if corrupt else count):
        corrupt |= is_outside(rows[entry], p.m)
    return corrupt


def entries(p: SparseProduct, _: Settings) -> Schedule:
    """Plan `entries`, on one thread. Its launch takes (data, rows, columns, b, c)."""
    lanes = native_lanes(p.element) if p.b.has_contiguous_rows else 1
    kinds = Kinds(p.b.element, lanes, p.format == "csc")

    def refuse(_status: int, _data: Array, rows: Array, columns: Array, *_: Any) -> None:
        if kinds.compressed:
            check_structure(rows, columns, p.m)
        check_range("row", rows, p.m)
        check_range("col", columns, p.k)

    def bind(_threads: int) -> Launch:
        parameters = EntryParameters(Static(kinds), p.m, p.n, p.k, p.entries, p.b[1:])
        spans = p.a_element, p.index_element, p.index_element, "uint8", p.element, "uint8"
        launch = multiply_entries.bind(parameters, spans).raising(refuse).on(*arguments(5), STATUS)
        return through_copies(launch, (None, None, None, None, p.sums), 1)

    return Schedule(4 * p.flops, bind, Workspace(shared=copied_bytes([p.sums])))
