"""What the driver and the typed routines of a reduction say to each other.

A *row* is the elements that reduce to one result, wherever they lie in memory. A *tile* is a few
neighbouring rows, and a *block* the same few columns of each. A tile's *state* holds what is known
about its rows so far, in planes with one cell for each row, so that it too is read in vectors:

    plane 0   | peak0  peak1  peak2  ... |      a cell takes at most 8 bytes, and each plane
    plane 1   | total0 total1 total2 ... |      is padded to whole vectors
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.loops.matrix import Matrix
from cpukernels.simd import ALL, Span, Vector, load, select, store, traced, view

PLANES = 4
CELL_BYTES = 8
MOST_LANES = 16  # in a vector of cells

Vectors = tuple[Vector, ...]


class Block(NamedTuple):
    """Each operand, with the tile's rows as its rows. One that is absent is null."""

    x: Matrix
    out: Matrix
    weight: Matrix
    bias: Matrix


class State(NamedTuple):
    """A tile's planes."""

    data: Span
    pitch: int  # bytes from one plane to the next
    scales: Span  # a power of two for each row, which brings its squares into range ...
    rescaled: int  # ... and whether it applies: only after an attempt without it has failed


class Progress(NamedTuple):
    """Where a block stands in its rows."""

    position: int  # its first column
    seen: int  # the columns that the state covers; if none, the state is unset
    ahead: int  # bytes from what is read now to what is worth prefetching


class Terms(NamedTuple):
    """The numbers that turn a state into a result."""

    length: float  # of a row
    divisor: float  # of a variance
    eps: float


@interface
def visit(
    routine: int, rows: int, columns: int, block: Block, state: State, progress: Progress
) -> None:
    """Add a block to the state, or write a block of the result."""


@interface
def merge(routine: int, rows: int, state: State, seen: int, later: State, count: int) -> None:
    """To the state of `seen` columns, add that of the next `count`."""


@interface
def pool(routine: int, rows: int, state: State, group: int, count: int) -> None:
    """Give each `group` neighbouring rows, of `count` columns, the state of all of them."""


@interface
def finish(routine: int, rows: int, state: State, terms: Terms, out: Matrix, again: Span) -> None:
    """Turn whole rows' state into results. Setting `again[0]` asks for a rescaled attempt."""


@traced
def plane(state: State, number: int, element: str) -> Any:
    """The cells of one plane."""
    return view(state.data + number * state.pitch, element)


def load_planes(
    state: State, elements: Sequence[str], row: int, lanes: int, live: Any = ALL
) -> Vectors:
    """A vector from each plane. For traced functions."""
    return tuple(
        load(plane(state, number, element), row, live, lanes=lanes)
        for number, element in enumerate(elements)
    )


@traced
def store_planes(state: State, row: int, vectors: Vectors, live: Any = ALL) -> None:
    """A vector to each plane."""
    for number, vector in enumerate(vectors):
        store(plane(state, number, vector.element), row, vector, live)


def scale_of(state: State, element: str, row: int, lanes: int) -> Vector:
    """What these rows' elements are multiplied by. For traced functions."""
    return select(state.rescaled != 0, load(view(state.scales, element), row, lanes=lanes), 1)
