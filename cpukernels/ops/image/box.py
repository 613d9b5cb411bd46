"""`box`: sums over a box at a cost that hardly grows with its size, and with no subtraction.

A running sum would carry a NaN, or the rounding error of one large pixel, down the whole image.
Here every partial sum lies within the box that uses it:

- Along a row, further lines hold the sums of 4, 16, ... pixels, and the width's digits in base 4
  pick from them: 21 pixels are five sums of 4 and one pixel.
- Down the columns, rows form blocks as high as the box. A box is a suffix of one block and a
  prefix of the next. When a block is whole, the ring is turned into its suffix sums; each is used
  once, just before a new row takes its slot.
"""

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.image.driver import Row, Strips, line_sizes, prefetch_group, schedule
from cpukernels.ops.image.plan import Blur, Kind
from cpukernels.simd import Span, Vector, cast, inline, load, store, traced

_SMALL_AREA = 1 << 13  # up to here float32 tells a mean of bytes from the nearest tie
_SMALL_WIDTH = 257  # and up to here the bytes of a row add up within uint16, which saves a fifth
_BASE = 4  # a power of two, so that most loads from the further lines are aligned


@inline
def sum_row(p: Strips, row: Row) -> Span:
    """Sum a line into its slot, and give the means. `terms` has a count, and so many offsets."""
    (terms, ring, slot, line, items), kind, height = row[:5], p.kind, p.geometry.down.taps
    prefix, means = ring + height * p.pitch, ring + (height * p.pitch + p.extended)  # spare lines
    weight = cast(1 / (height * p.geometry.across.taps), kind.arithmetic)
    if kind.snaps:  # divide before each sum, so that none overflows
        weight = cast(1 / height, kind.arithmetic)
        for j in range(0, items + p.geometry.across.taps * p.geometry.channels, kind.lanes):
            store(line, j, load(line, j) * cast(1 / p.geometry.across.taps, kind.line))
    _sum_runs(p, line, items)
    for j in range(0, items, kind.group):
        prefetch_group(kind, row.next_image, j)
        prefetch_group(kind, row.next_out, j)
        along = _group(kind, line, terms[1] + j)
        for k in range(2, terms[0] + 1):
            along += _group(kind, line, terms[k] + j)
        total = cast(along, kind.arithmetic)
        total = total * weight if kind.snaps else total
        store(ring, slot * p.pitch + j, total)
        if slot:
            total += _group(kind, prefix, j)
        store(prefix, j, total)
        if slot < height - 1:
            total += _group(kind, ring, (slot + 1) * p.pitch + j)
        store(means, j, total if kind.snaps else total * weight)
    if slot == height - 1:
        _sum_suffixes(kind, ring, height, p.pitch, items)
    return means


@inline
def _sum_runs(p: Strips, line: Span, items: int) -> None:
    """Fill the lines after `line`. Item j of the n-th is the sum of `4**n` pixels from there on."""
    kind, step = p.kind, p.geometry.channels
    end = items + p.geometry.across.taps * step
    for _ in range(p.lines - 1):
        for j in range(0, end - _BASE * step, kind.group):
            total = _group(kind, line, j)
            for k in range(1, _BASE):
                total += _group(kind, line, j + k * step)
            store(line, p.extended + j, total)
        line, step = line + p.extended, _BASE * step


@inline
def _sum_suffixes(kind: Kind, ring: Span, height: int, pitch: int, items: int) -> None:
    for j in range(0, items, kind.group):
        total = _group(kind, ring, (height - 1) * pitch + j)
        for k in range(height - 2, 0, -1):
            total += _group(kind, ring, k * pitch + j)
            store(ring, k * pitch + j, total)


@traced
def _group(kind: Kind, line: Span, j: int) -> Vector:
    return load(line, j, lanes=kind.group)


def is_a_box(p: Blur) -> str | None:
    """`box` is legal for equal weights."""
    if not p.is_box:
        return "the weights are not equal, or the box is larger than the extended image"
    return None


def _terms(width: int) -> list[tuple[int, int]]:
    """List the line and the first pixel of each sum that a width takes, the longest first."""
    longest = 0
    while width >= 2 * _BASE ** (longest + 1):  # a line must serve twice to repay its making
        longest += 1
    terms, done = [], 0
    for n in range(longest, -1, -1):
        while width - done >= _BASE**n:
            terms.append((n, done))
            done += _BASE**n
    return terms


def box(p: Blur, _: Settings) -> Schedule:
    """Plan `box`. Floats are summed in float64, so a narrower constant stays exact."""
    height, width = p.geometry.down.taps, p.geometry.across.taps
    in_uint16 = p.kind.element == "uint8" and width <= _SMALL_WIDTH
    arithmetic = "float32" if in_uint16 and height * width <= _SMALL_AREA else "float64"
    types = arithmetic, "uint16" if in_uint16 else arithmetic
    p = p._replace(kind=Kind(p.kind.element, *types, p.kind.element == "float64"))
    terms = _terms(width)
    extended = line_sizes(p)[2]
    offsets = (n * extended + first * p.geometry.channels for n, first in terms)
    table, longest = np.array([len(terms), *offsets], np.int64), terms[0][0]
    cycles = 10 + len(terms) + (_BASE + 2) * longest + 8 * p.kind.snaps
    return schedule(p, sum_row, table, cycles, (2, 1 + longest))
