"""Complex products, as one real product on the same memory.

A row of complex numbers is a real row of twice the length, so a real A times a complex B is a real
product as it stands. For a complex A, either B or C is doubled:

    expanded    | ar ai | @ |  B  | = C           Van Zee's 1m method; for a small B or a large k
                            | i B |

    planar      | ar | @ B = | P |, C = P + i Q   for a small C
                | ai |       | Q |

`panels` is `expanded` without the temporary: B is expanded as `gemm.py` packs it.

All take the four real multiplications of the definition, so infinities and errors are its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.copy import BAND, CopyBlock
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import AHEAD, for_vectors
from cpukernels.ops.matmul import plan
from cpukernels.ops.matmul.packed import pack_blocks
from cpukernels.ops.matmul.plan import Priced, best
from cpukernels.ops.matmul.product import Product, product_of
from cpukernels.ops.matmul.table import REAL_PRODUCTS
from cpukernels.ops.move.driver import MoveBlock, schedule
from cpukernels.ops.move.plan import ordered_axes
from cpukernels.ops.move.steps import Placed, Steps, composed
from cpukernels.runtime.arrays import Result
from cpukernels.simd import (
    ALL,
    Span,
    advance,
    load,
    maximum,
    minimum,
    native_lanes,
    prefetch,
    round_up,
    shuffle,
    size_of,
    store,
    traced,
    view,
)

PARTS: dict[str, np.dtype[Any]] = {"complex64": np.dtype("f4"), "complex128": np.dtype("f8")}


class Rotation(NamedTuple):
    """What `rotate` does, fixed at compile time."""

    element: str  # of a part
    expands: bool


@MoveBlock.routine()
def rotate(
    kind: Rotation, rows: int, columns: int, source: Matrix, target: Matrix, gap: int, _: Span
) -> None:
    """Write z and i z, or else read P and Q and write P + i Q. Each two lie `gap` bytes apart."""
    dense = source.column_stride == target.column_stride == 2 * _size(kind)
    for i in range(rows):
        if dense:
            _rotate_row(kind, 2 * columns, at(source, i, 0), at(target, i, 0), gap)
        else:
            for j in range(columns):
                _rotate(0, ALL, kind, 2, at(source, i, j), at(target, i, j), gap)


@traced
def _size(kind: Rotation) -> int:
    return size_of(kind.element)


@traced
def _rotate_row(kind: Rotation, parts: int, x: Span, y: Span, gap: int) -> None:
    lanes = native_lanes(kind.element)
    for_vectors(parts, lanes, _rotate, kind, lanes, x, y, gap)


@traced
def _rotate(j: int, live: Any, kind: Rotation, lanes: int, x: Span, y: Span, gap: int) -> None:
    def times_i(z: Any) -> Any:
        return shuffle(z, -z, [i - 1 if i % 2 else lanes + i + 1 for i in range(lanes)])

    x, y = view(x, kind.element), view(y, kind.element)
    prefetch(advance(x + j, AHEAD), 2)
    z = load(x, j, live, lanes=lanes)
    if kind.expands:
        store(y, j, z, live)
        store(advance(y, gap), j, times_i(z), live)
    else:
        store(y, j, z + times_i(load(advance(x, gap), j, live, lanes=lanes)), live)


@CopyBlock.routine()
def expand_panels(kind: Rotation, k: int, n: int, b: Matrix, panels: Matrix) -> None:
    """Pack k by n of the expanded B, whose strides are half those of the complex one."""
    gap, size = panels.row_stride, _size(kind)
    nr, dense = gap // size, b.column_stride == size
    band = BAND if dense else maximum(k, 2)
    for start in range(0, k, band):
        for j in range(0, n, nr):
            for p in range(start, minimum(start + band, k), 2):
                row, parts = at(panels, p, j), minimum(n - j, nr)
                if dense:
                    _rotate_row(kind, parts, at(b, p, j), row, gap)
                else:
                    for i in range(0, parts, 2):
                        _rotate(0, ALL, kind, 2, at(b, p, j + i), row + i * size, gap)


class _Expanding(NamedTuple):
    """Stands for a routine that packs B, and converts no type."""

    element: str

    def of(self, _: Any) -> CopyBlock:
        return expand_panels.of(Rotation(self.element, True))


class ComplexProduct(NamedTuple):
    """`c = a @ b`, with each as matrices over its own batch. One operand may be real."""

    results: tuple[Result, ...]
    a: Placed
    b: Placed
    c: Placed
    exotic: bool = False

    @property
    def flops(self) -> int:
        return 4 * self.c.size * self.a.shape[-1] * sum(map(_is_complex, (self.a, self.b)))

    @property
    def bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes + self.c.nbytes

    @property
    def part(self) -> np.dtype[Any]:
        return PARTS[self.c.dtype.name]

    def transposed(self) -> "ComplexProduct":
        return self._replace(a=self.b.mT, b=self.a.mT, c=self.c.mT)


def _is_complex(x: Placed) -> bool:
    return x.dtype.kind == "c"


def _parts(z: Placed) -> Placed:
    """The real view, with a last axis for the two parts."""
    part = PARTS[z.dtype.name]
    return z.view([*z.axes, (2, part.itemsize)], dtype=part)


def _in_rows(z: Placed) -> list[tuple[int, ...]]:
    """The groups of axes that make real rows of `_parts(z)`."""
    return [*((i,) for i in range(z.ndim - 1)), (z.ndim - 1, z.ndim)]


def _rows(steps: Steps, z: Placed) -> Placed:
    return steps.reading(_parts(z), _in_rows(z))


def _multiply(steps: Steps, a: Placed, b: Placed, c: Placed, table: Any = REAL_PRODUCTS) -> None:
    """Multiply real matrices into the real rows of a complex `c`."""

    def write(out: Placed) -> None:
        p = product_of((Result(out.shape, out.dtype, out.strides),), a, b, out, out.dtype.name)
        steps.run("matmul", table, p, a, b, None, None, out)

    steps.writing(_parts(c), _in_rows(c), write)


def _doubled(steps: Steps, z: Placed, dtype: np.dtype[Any]) -> tuple[Placed, Placed]:
    """A temporary with two rows for each of `z`, and the view of the first of each two."""
    *batch, m, n = z.shape
    both = steps.new((*batch, 2 * m, n), dtype)
    return both, both.part(-2, 0, m, 2)


def _add_rotation(steps: Steps, source: Placed, target: Placed, *, expands: bool) -> None:
    axes, size = ordered_axes(source.shape, source.strides, target.strides), source.itemsize
    block, cycles = ((16, 2048), size / 4) if axes[-1].strides == (size, size) else ((32, 32), 5)
    routine = rotate.of(Rotation(PARTS[source.dtype.name].name, expands))
    gap = source.shape[-1] * size
    steps.add("rotate", schedule(routine, axes, block, cycles, gap), source, target)


def _expanded(p: ComplexProduct, steps: Steps) -> None:
    if not _is_complex(p.a):
        return _multiply(steps, p.a, _rows(steps, p.b), p.c)
    b = p.b
    if b.dtype != p.c.dtype:
        b = steps.new(b.shape, p.c.dtype)
        steps.copy(_parts(p.b), _parts(b))
    both, first = _doubled(steps, b, p.c.dtype)
    _add_rotation(steps, b, first, expands=True)
    _multiply(steps, _rows(steps, p.a), _rows(steps, both), p.c)


def _pack_expanding(p: Product, settings: Settings) -> Priced:
    s = pack_blocks(p, settings)._replace(pack_b=True, reads_ahead=False)
    s, cost = best([s], settings)
    packer: Any = _Expanding(p.element)
    return s._replace(variant=s.variant._replace(pack_b=packer), kc=round_up(s.kc, 2)), cost


_EXPANDING = (Algorithm("packed", partial(plan.schedule, _pack_expanding)),)


def _panels(p: ComplexProduct, steps: Steps) -> None:
    *batch, (k, down), (n, across) = p.b.axes
    across = across if n > 1 else p.b.itemsize
    b = p.b.view([*batch, (2 * k, down // 2), (2 * n, across // 2)], dtype=p.part)
    _multiply(steps, _rows(steps, p.a), b, p.c, _EXPANDING)


def _planar(p: ComplexProduct, steps: Steps) -> None:
    *batch, rows, columns, part = range(p.a.ndim + 1)
    planes = steps.reading(_parts(p.a), [*((i,) for i in batch), (rows, part), (columns,)])
    both, first = _doubled(steps, p.c, p.c.dtype)
    _multiply(steps, planes, _rows(steps, p.b), both)
    _add_rotation(steps, first, p.c, expands=False)


def _cheaper_way(write: Any) -> Callable[[ComplexProduct, Settings], Schedule]:
    """Plan the product or its transpose, whichever costs less. A real operand comes first."""

    def cheaper(p: ComplexProduct, settings: Settings) -> Schedule:
        ways = [each for each in (p, p.transposed()) if _is_complex(each.b)]
        ways = ways[:1] if settings.reproducible else ways
        return min((composed(write)(each, settings) for each in ways), key=lambda x: x.cost)

    return cheaper


def both_are_complex(p: ComplexProduct) -> str | None:
    """`planar` is legal if neither operand is real."""
    return None if _is_complex(p.a) and _is_complex(p.b) else "an operand is real"


def halves_are_whole(p: ComplexProduct) -> str | None:
    """`panels` is legal for operands of the result's dtype, whose strides can be halved."""
    if not p.a.dtype == p.b.dtype == p.c.dtype:
        return "the dtypes differ"
    return "a stride is odd" if any(x % 2 for x in (*p.a.strides, *p.b.strides)) else None


COMPLEX_PRODUCTS = (
    Algorithm("panels", _cheaper_way(_panels), legal=halves_are_whole, reproducible=False),
    Algorithm("expanded", _cheaper_way(_expanded)),
    Algorithm("planar", _cheaper_way(_planar), legal=both_are_complex, reproducible=False),
)
