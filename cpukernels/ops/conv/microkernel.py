"""Covering a block of the output with the matmul's register tile, which reads from a patch.

A convolution is a product of pixels by k and k by filters, whose first operand is never written
out: its element (i, p) lies at `patch + pixels[i] + taps[p]`. The algorithms differ in which axis
lies across the lanes of a vector, and so in what a step of k loads and what it broadcasts:

    algorithm   lanes     rows      a step loads                    and broadcasts
    implicit    filters   pixels    a row of packed weights         an input for each pixel
    direct      pixels    filters   neighbouring inputs             a weight for each filter
    depthwise   groups    pixels    weights, and a pixel's inputs   nothing

`direct` needs no packed weights, and fills its vectors however few channels and filters there are.
Its vectors run on from one row of the patch into the next, and waste the lanes on the halo between.
"""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.loops.matrix import Matrix, at, corner, flipped
from cpukernels.loops.vectors import prefetch_range
from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    Epilogue,
    Tile,
    apply_epilogue,
    epilogue_at,
    load_row,
    rank1_update,
    row_starts,
    zeros,
)
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    advance,
    cdiv,
    fma,
    inline,
    minimum,
    pin_to_register,
    prefetch,
    select,
    traced,
    view,
    when,
)


class Stencil(NamedTuple):
    """An algorithm's use of the register tile, fixed at compile time."""

    tile: Tile
    across: str  # what the lanes hold: "filters", "pixels" or "groups"

    @property
    def unroll(self) -> int:
        """Steps of k in one trip of the inner loop. The edges are not worth the code."""
        return 1 if self.tile.clamped else 4

    @property
    def m_edge(self) -> "Stencil":
        return self._replace(tile=self.tile.m_edge)

    @property
    def n_edge(self) -> "Stencil":
        return self._replace(tile=self.tile.n_edge)


class PatchProduct(NamedTuple):
    """Describes `c = epilogue(patch @ weights)` for each group: m pixels, n filters, k terms."""

    groups: int
    m: int
    n: int
    k: int
    patch: Span
    pixels: Span  # of int64 offsets
    taps: Span
    weights: Matrix  # k by n; perhaps in panels, as the matmul packs B
    c: Matrix
    epilogue: Epilogue
    patch_step: int  # bytes from one group to the next
    weights_step: int
    column_step: int  # columns of `c` from one group to the next
    # Only for prefetching:
    next_weights: Span
    channels: int  # in a group's patch
    next_inputs: Matrix  # pixels by channels, where the next patch will be gathered from
    destination: Matrix  # and where `c` will be copied to


class MultiplyPatch(Fn):
    """Computes a `PatchProduct`."""

    def __call__(self, product: PatchProduct) -> None: ...


@MultiplyPatch.routine()
def convolve_tiles(stencil: Stencil, whole: PatchProduct) -> None:
    """Go down one column of tiles after another. They share the operand that is loaded in vectors.

    If that is a panel of weights, the next panel is brought into L2 meanwhile.
    """
    tile, m_edge, n_edge = stencil.tile, stencil.m_edge, stencil.n_edge
    pace = minimum(tile.nr * tile.b_size * tile.mr // whole.m + 1, CACHE_LINE)
    for group in range(_count_groups(stencil, whole)):
        g = _group_of(whole, group, stencil.across)
        for j in range(0, g.n, tile.nr):
            columns, b = minimum(g.n - j, tile.nr), _column(stencil, g, j, j)
            ahead = at(g.weights, 0, j + tile.nr) if j + tile.nr < g.n else g.next_weights
            for i in range(0, g.m, tile.mr):
                rows = minimum(g.m - i, tile.mr)
                if columns < tile.nr:
                    for jr in range(j, g.n, tile.lanes):
                        width, b = minimum(g.n - jr, tile.lanes), _column(stencil, g, j, jr)
                        ahead = _convolve_tile(n_edge, g, i, jr, rows, width, b, ahead, 0)
                elif rows < tile.mr:
                    for ir in range(i, g.m, m_edge.tile.mr):
                        height = minimum(g.m - ir, m_edge.tile.mr)
                        ahead = _convolve_tile(m_edge, g, ir, j, height, columns, b, ahead, pace)
                else:
                    ahead = _convolve_tile(stencil, g, i, j, rows, columns, b, ahead, pace)


@inline
def _convolve_tile(
    s: Stencil, g: PatchProduct, i: int, j: int, m: int, n: int, b: Span, ahead: Span, pace: int
) -> Span:
    """Compute m by n elements from (i, j) on. Prefetch from `ahead` on, and return how far."""
    sums, starts = zeros(s.tile), _row_starts(s, g, i, j, m)
    _prefetch_results(s, g, i, j)
    whole = g.k & -s.unroll
    for p in range(0, whole, s.unroll):
        ahead = _prefetch_weights(s, ahead, pace)
        sums = _update(s, sums, starts, g, p, s.unroll, b, n)
    for p in range(whole, g.k):
        sums = _update(s, sums, starts, g, p, 1, b, n)
    apply_epilogue(s.tile, sums, m, n, corner(g.c, i, j), epilogue_at(g.epilogue, i, j))
    return ahead


@traced
def _update(
    s: Stencil, sums: Accumulators, starts: Any, g: Any, first: int, count: int, b: Span, n: int
) -> Accumulators:
    """Take `count` steps of k, as in the table above."""
    tile = s.tile
    for p in (first + i for i in range(count)):
        tap = view(g.taps, "int64")[p]
        if s.across == "pixels":
            sums = rank1_update(sums, starts, p * tile.b_size, load_row(tile, advance(b, tap), n))
            continue
        # A masked or narrowed tile reads a part of a wider panel.
        row = advance(b, p * g.weights.row_stride) if tile.masked or tile.width else b + p * tile.nr
        weights = load_row(tile, row, n)
        if s.across == "filters":
            sums = rank1_update(sums, starts, tap, weights)
        else:
            lines = zip((load_row(tile, advance(x, tap), n) for x in starts), sums, strict=True)
            sums = tuple(tuple(map(fma, inputs, weights, line)) for inputs, line in lines)
    return sums


@traced
def _row_starts(s: Stencil, g: PatchProduct, i: int, j: int, rows: int) -> tuple[Span, ...]:
    """Find where each row of the tile at (i, j) begins: at a filter, or at a pixel of the patch."""
    tile = s.tile
    if s.across == "pixels":
        return row_starts(tile, corner(g.weights, i, 0), rows)
    channel = j * tile.b_size if s.across == "groups" else 0
    indices = [i + (minimum(r, rows - 1) if tile.clamped else r) for r in range(tile.mr)]
    starts = (g.patch + (view(g.pixels, "int64")[index] + channel) for index in indices)
    return tuple(pin_to_register(view(start, tile.element)) for start in starts)


@traced
def _column(s: Stencil, g: PatchProduct, panel: int, j: int) -> Any:
    """Find column j of the operand that is loaded in vectors, in the panel from `panel` on."""
    if s.across == "pixels":
        return view(g.patch, s.tile.element) + j
    return at(g.weights, 0, panel, s.tile.element) + (j - panel)


@traced
def _count_groups(s: Stencil, whole: PatchProduct) -> Any:
    return 1 if s.across == "groups" else whole.groups


@traced
def _group_of(whole: PatchProduct, group: int, across: str) -> PatchProduct:
    """Give one group's product, turned so that the lanes lie along the rows of `c`."""
    if across == "groups":
        return whole._replace(n=whole.groups)
    first, patch = group * whole.column_step, whole.patch + group * whole.patch_step
    c, epilogue = corner(whole.c, 0, first), epilogue_at(whole.epilogue, 0, first)
    weights = whole.weights._replace(data=whole.weights.data + group * whole.weights_step)
    g = whole._replace(patch=patch, weights=weights, c=c, epilogue=epilogue)
    if across == "filters":
        following = select(group + 1 < g.groups, weights.data + g.weights_step, g.next_weights)
        return g._replace(next_weights=following)
    inputs = corner(g.next_inputs, 0, group * g.channels)
    g = g._replace(next_inputs=inputs, destination=corner(g.destination, 0, group * g.n))
    epilogue = epilogue._replace(bias=flipped(epilogue.bias), addend=flipped(epilogue.addend))
    return g._replace(m=g.n, n=g.m, weights=flipped(weights), c=flipped(c), epilogue=epilogue)


@traced
def _prefetch_weights(s: Stencil, ahead: Span, pace: int) -> Span:
    """Prefetch `pace` bytes for each step of a trip. Only panels are large enough to need it.

    That saves 5 to 15% where they come from beyond L2.
    """
    if s.across != "filters":
        return ahead
    count = min(cdiv(s.tile.nr * s.tile.b_size, CACHE_LINE), s.unroll)
    step = minimum(pace * (s.unroll // count), CACHE_LINE)
    for i in range(count):
        prefetch(ahead + i * step, 2)
    return ahead + count * step


@traced
def _prefetch_results(s: Stencil, g: PatchProduct, i: int, j: int) -> None:
    """Prefetch the tile of `c` or, across pixels, what the copies after this product will touch.

    Memory would otherwise idle until those begin: a grouped layer beyond L2 takes 7 to 18% longer.
    """

    def tile_of(matrix: Matrix) -> None:
        for r in range(s.tile.mr):
            prefetch_range(at(corner(matrix, i, j), r, 0), s.tile.nr * s.tile.b_size, level=2)

    tile_of(flipped(g.destination) if s.across == "pixels" else g.c)
    if s.across == "pixels":
        with when(i < g.channels):
            tile_of(flipped(g.next_inputs))
