"""`box`: sums over a box at a cost that hardly grows with its size, and with no subtraction.

A running sum would carry a NaN, or the rounding error of one large pixel, down the whole image.
Here every partial sum lies within the box that uses it:

- Along a row, further lines hold the sums of 5, 25, ... pixels, and the width's digits in base 5
  pick from them: 31 pixels are six sums of 5 and one pixel.
- Down the columns, rows form blocks as high as the box. A box is a suffix of one block and a
  prefix of the next. When a block is whole, the ring is turned into its suffix sums; each is used
  once, just before a new row takes its slot.
"""

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.tasks import block_count
from cpukernels.ops.image.plan import Blur, Kind, prefetch_group
from cpukernels.ops.image.strips import (
    Strips,
    begin_task,
    read_line,
    rows_ahead,
    schedule,
    write_line,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, Vector, cast, inline, load, store, traced, view

_SMALL_AREA = 1 << 13  # up to here float32 tells a mean of bytes from the nearest tie
_SMALL_WIDTH = 257  # and up to here the bytes of a row add up within uint16
_BASE = 5
_LINES = 3  # the prefix, the means and the pixels; the sums of runs follow them


@kernel
def blur_box(team: Team, strips: Strips, terms: Span, image: Span, out: Span) -> None:
    """Blur each band. `terms` holds the count of a row's sums, then their offsets."""
    parallel(team, block_count(strips.tasks), _task, (strips, terms, image, out))


@inline
def _task(index: int, workspace: Span, strips: Strips, terms: Span, image: Span, out: Span) -> None:
    kind, g, pitch = strips.kind, strips.geometry, strips.pitch
    ring, height = view(workspace, kind.arithmetic), g.down.taps
    prefix, patch = ring + height * pitch, begin_task(strips, index, ring)
    means, items, slot = prefix + strips.extended, patch.columns * g.channels, 0
    line = _for_runs(kind, means + strips.extended)
    weight = cast(1 / (height * g.across.taps), kind.arithmetic)
    for i in range(patch.top - height + 1, patch.top + patch.rows):
        next_image, next_out = rows_ahead(strips, patch, i, image, out)
        read_line(strips, patch, i, image, line)
        _sum_runs(strips, line, items)
        for j in range(0, items, kind.group):
            prefetch_group(kind, next_image, j)
            prefetch_group(kind, next_out, j)
            along = _group(kind, line, terms[1] + j)
            for k in range(2, terms[0] + 1):
                along += _group(kind, line, terms[k] + j)
            total = cast(along, kind.arithmetic)
            store(ring, slot * pitch + j, total)
            if slot:
                total += _group(kind, prefix, j)
            store(prefix, j, total)
            if slot < height - 1:
                total += _group(kind, ring, (slot + 1) * pitch + j)
            store(means, j, total * weight)
        if i >= patch.top:
            write_line(strips, patch, i, means, out)
        slot += 1
        if slot == height:
            _sum_suffixes(kind, ring, height, pitch, items)
            slot = 0


@inline
def _sum_runs(strips: Strips, line: Span, items: int) -> None:
    """Fill the lines after `line`. Item j of the n-th is the sum of `5**n` pixels from there on."""
    kind, step = strips.kind, strips.geometry.channels
    end = items + strips.geometry.across.taps * step
    for _ in range(strips.lines - _LINES):
        for j in range(0, end - _BASE * step, kind.group):
            store(line, strips.extended + j, _sum_of_runs(kind, line + j, step))
        line, step = line + strips.extended, _BASE * step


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


@traced
def _for_runs(kind: Kind, line: Span) -> Span:
    """View a line of runs. A small box of bytes has them in uint16, for twice the lanes."""
    return view(line, "uint16") if kind.arithmetic == "float32" else line


@traced
def _sum_of_runs(kind: Kind, line: Span, step: int) -> Vector:
    first, *others = (_group(kind, line, k * step) for k in range(_BASE))
    return sum(others, first)


def is_a_box(p: Blur) -> str | None:
    """`box` is legal for equal weights, but not in float64: a constant needs wider sums."""
    if not p.is_box:
        return "the weights are not equal, or the box is larger than the extended image"
    return "the image is float64" if p.kind.element == "float64" else None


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
    """Plan `box`. Floats are summed in float64, so a constant stays exact and none overflows."""
    height, width = p.geometry.down.taps, p.geometry.across.taps
    small = p.kind.element == "uint8" and height * width <= _SMALL_AREA and width <= _SMALL_WIDTH
    kind, terms = Kind(p.kind.element, "float32" if small else "float64"), _terms(width)

    def bind(strips: Strips, threads: int, workspace: Workspace) -> Launch:
        offsets = (n * strips.extended + first * p.geometry.channels for n, first in terms)
        launch = blur_box.bind(strips, ("int64", kind.element, kind.element), threads, workspace)
        return launch.on(np.array([len(terms), *offsets], np.int64), *arguments(2))

    cycles = 10 + len(terms) + (_BASE + 2) * terms[0][0]
    return schedule(p, kind, cycles, bind, lines=_LINES + terms[0][0])
