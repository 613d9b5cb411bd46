"""`rope`: rotary position embeddings, from the kernel to the public function.

A task first tabulates the cosines and sines of a few positions, in float64, and then turns the
rows of many heads by them. The angles, which cost far more than a turn, are thus shared.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.symbolic import pinned
from cpukernels.jit.compiled import Static
from cpukernels.loops.axes import Axes, Axis, axes_table, locate, matrices, merge_axes, volume
from cpukernels.loops.matrix import Matrix, Operand, at, corner
from cpukernels.loops.staging import Arena, Staged, in_place, stage_in, unstaged
from cpukernels.loops.tasks import Tiling, block_count, block_of, tiling
from cpukernels.loops.vectors import for_vectors
from cpukernels.ops.attention.naive import NAIVE_ROPE
from cpukernels.runtime.arrays import Array, Result, element_of, result_for
from cpukernels.runtime.dtypes import common_float
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.options import flag, real_number, whole_between
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    ALL,
    ELEMENTS,
    Span,
    cast,
    fma,
    inline,
    lanes,
    load,
    native_lanes,
    round_up,
    shuffle,
    size_of,
    store,
    traced,
    view,
)
from cpukernels.simd.maths import cos, sin

_TASK_POSITIONS = 16  # their tables stay in L1
_TASK_HEADS = 128  # enough to repay the tables
_ANGLE_CYCLES = 40  # for a vector of them


class Pairing(NamedTuple):
    """What is fixed at compile time."""

    element: str
    register: str
    lanes: int  # pairs that are turned at once; only 1 takes any stride between columns
    interleaved: bool


class RopeParameters(NamedTuple):
    """Sizes, and the way to the positions and frequencies."""

    pairing: Static[Pairing]
    tasks: Tiling  # for each sequence, of positions by heads
    width: int
    pairs: int
    table: int  # a position's cosines take this many elements, and so do its sines after them
    positions: Staged
    whole: int  # whether the positions are read as int64, and not float64
    frequencies: Staged


@kernel
def rotate(
    team: Team, p: RopeParameters, axes: Span, x: Span, positions: Span, inv_freq: Span, out: Span
) -> None:
    """Turn every row of `x` by the angles of its position."""
    given = in_place(p.positions, positions), in_place(p.frequencies, inv_freq)
    parallel(team, block_count(p.tasks), _task, (p, axes, matrices(axes, (x, out)), given))


@inline
def _task(
    index: int, workspace: Span, p: RopeParameters, axes: Span, both: Any, given: Any
) -> None:
    sequence, first, first_head, count, heads = block_of(p.tasks, index)
    positions = stage_in(p.positions, 1, count, corner(given[0], sequence, first), workspace)
    frequencies = at(stage_in(p.frequencies, 1, p.pairs, given[1], workspace), 0, 0, "float64")
    tables = view(workspace, p.pairing.register)
    for t in range(count):
        place, table = at(positions, 0, t, "float64"), tables + 2 * t * p.table
        position = cast(view(place, "int64")[0], "float64") if p.whole else place[0]
        for i in range(0, p.pairs, lanes(frequencies)):
            angles = load(frequencies, i, p.pairs - i) * position
            store(table, i, cos(angles))
            store(table, p.table + i, sin(angles))

    for head in range(first_head, first_head + heads):
        x, out = locate(axes, 2, sequence * p.tasks.columns + head, both)
        for t in range(count):
            rows = corner(x, first + t, 0), corner(out, first + t, 0)
            _turn_row(p, rows, tables + 2 * t * p.table)


@traced
def _turn_row(p: RopeParameters, rows: tuple[Matrix, Matrix], table: Span) -> None:
    """Turn a row's pairs, and copy the other columns. A pair is read before it is written."""
    element, n, interleaved = p.pairing.element, p.pairing.lanes, p.pairing.interleaved

    def column(j: Any) -> list[Span]:
        return [at(row, 0, j, element) for row in rows]

    def turn(i: int, live: Any) -> None:
        c, s = load(table, i, lanes=n), load(table, p.table + i, lanes=n)
        if interleaved and n > 1:
            (x, out), live = column(2 * i), live if live is ALL else 2 * live
            both = load(x, 0, live, lanes=2 * n)
            a, b = (shuffle(both, both, range(half, 2 * n, 2)) for half in (0, 1))
            woven = [lane + half for lane in range(n) for half in (0, n)]
            store(out, 0, shuffle(fma(a, c, -(b * s)), fma(b, c, a * s), woven), live)
        else:
            places = [column(j) for j in ((2 * i, 2 * i + 1) if interleaved else (i, i + p.pairs))]
            a, b = (load(x, 0, live, lanes=n) for x, _ in places)
            store(places[0][1], 0, fma(a, c, -(b * s)), live)
            store(places[1][1], 0, fma(b, c, a * s), live)

    def copy(j: int, live: Any) -> None:
        x, out = column(2 * p.pairs + j)
        store(out, 0, load(x, 0, live, lanes=n), live)

    for_vectors(p.pairs, n, turn)
    for_vectors(p.width - 2 * p.pairs, n, copy)


class Rope(NamedTuple):
    """The problem. The axes have the strides of `x` and of the result."""

    results: tuple[Result, ...]
    element: str
    axes: Axes
    tasks: Tiling
    positions: Operand
    frequencies: Operand | None
    pairs: int
    base: float
    interleaved: bool
    exotic: bool = False

    @property
    def flops(self) -> int:
        return 6 * volume(self.axes[:-1]) * self.pairs

    @property
    def bytes(self) -> int:
        return 2 * volume(self.axes) * size_of(self.element)


def _rows_are_contiguous(p: Rope) -> str | None:
    contiguous = p.axes[-1].strides == (size_of(p.element),) * 2
    return None if contiguous else "the last axis of x or out is not contiguous"


def _schedule(p: Rope, lanes: int) -> Schedule:
    register, width, arena = ELEMENTS[p.element].register, p.axes[-1].extent, Arena()
    table, whole = round_up(p.pairs, native_lanes(register)), p.positions.element == "int64"
    arena.take(2 * table * _TASK_POSITIONS * size_of(register))
    positions, frequencies = unstaged(p.positions), Staged()
    if not (whole or p.positions.element == "float64"):
        positions = arena.input(p.positions, "float64", 1, _TASK_POSITIONS)
    if p.frequencies and not p.frequencies.is_ready("float64"):
        frequencies = arena.input(p.frequencies, "float64", 1, p.pairs)
    workspace = Workspace(arena.nbytes)

    def bind(threads: int) -> Launch:
        if not p.bytes:
            return Launch()
        pairing = Static(Pairing(p.element, register, lanes, p.interleaved))
        sizes = p.tasks, width, p.pairs, table
        parameters = RopeParameters(pairing, *sizes, positions, whole, frequencies)
        launch = rotate.bind(parameters, ("int64", *["uint8"] * 4), threads, workspace)
        x, given, inv_freq, out = arguments(4)
        usual = p.base ** -(np.arange(p.pairs) / p.pairs)
        return launch.on(axes_table(p.axes), x, given, inv_freq if p.frequencies else usual, out)

    angles = p.tasks.items * p.tasks.rows * p.tasks.across * p.pairs / native_lanes("float64")
    cost = angles * _ANGLE_CYCLES + p.bytes / 12 + volume(p.axes[:-1]) * (8 + 2 * width / lanes)
    return Schedule(cost, bind, workspace, block_count(p.tasks), {"lanes": lanes})


def _check_real(name: str, x: Array) -> None:
    if element_of(x.dtype) in (None, "bool"):
        raise TypeError(f"rope: {name} has dtype {x.dtype}, expected an integer or a real float")


def _operand(x: Array) -> Operand:
    return Operand(element_of(x.dtype) or "", *(0, *x.strides)[-2:])


def _analyse(
    x: Array, positions: Array, inv_freq: Any, out: Any, base: float, interleaved: bool, turned: Any
) -> Rope:
    dtype = common_float("rope", x=x)
    if x.ndim < 2:
        raise ValueError(f"rope: x has shape {x.shape}, expected (..., L, D)")
    (length, width), batched = x.shape[-2:], x.ndim > 2
    shapes = [(length,), *[(x.shape[0], length), (1, length)] * batched]
    _check_real("positions", positions)
    if positions.shape not in shapes:
        expected = " or ".join(map(str, shapes[:2]))
        raise ValueError(f"rope: positions has shape {positions.shape}, expected {expected}")
    turned = pinned(width) if turned is None else turned
    if turned % 2 or turned > width:
        expected = f"expected an even number of at most x's {width} columns"
        raise ValueError(f"rope: rotary_dim, by default all columns, is {turned}, {expected}")
    if inv_freq is not None:
        _check_real("inv_freq", inv_freq)
        if inv_freq.shape != (turned // 2,):
            expected = f"expected {(turned // 2,)}: half of rotary_dim"
            raise ValueError(f"rope: inv_freq has shape {inv_freq.shape}, {expected}")
    result = result_for("rope", x.shape, dtype, out)
    *outer, rows, columns = map(Axis, x.shape, zip(x.strides, result.strides, strict=True))
    axes = (*merge_axes(x.shape[:-2], x.strides[:-2], result.strides[:-2]), rows, columns)
    own = positions.ndim == 2 and positions.shape[0] != 1  # whether each sequence has its own
    sequences, heads = volume(outer[:own]), volume(outer[own:])
    tasks = tiling(sequences, length, heads, _TASK_POSITIONS, _TASK_HEADS)
    given = _operand(positions), None if inv_freq is None else _operand(inv_freq)
    return Rope(
        (result,), element_of(dtype) or "", axes, tasks, *given, turned // 2, base, interleaved
    )


ROPE = Family(
    "rope",
    _analyse,
    Algorithm("vector", lambda p, _: _schedule(p, native_lanes(p.element)), _rows_are_contiguous),
    Algorithm("scalar", lambda p, _: _schedule(p, 1), reference=True),
    NAIVE_ROPE,
    optional=(2,),
    in_place=(0,),
    any_strides=True,
)


def _checked(base: Any, interleaved: Any, rotary_dim: Any) -> tuple[float, bool, int | None]:
    base = real_number("rope", "base", base)
    if base <= 0:
        raise ValueError(f"rope: base must be positive, got {base}")
    turned = None if rotary_dim is None else whole_between("rope", "rotary_dim", rotary_dim, 2)
    return base, flag("rope", "interleaved", interleaved), turned


@ROPE.operator
def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    inv_freq: ArrayLike | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """Rotary position embedding: turn pair `i` of each row by the angle `position * inv_freq[i]`.

    Parameters
    ----------
    x : array_like
        (..., L, D).
    positions : array_like
        (L,), or (B, L) where B is the first axis of `x`. Integers or floats.
    base : float
        `inv_freq[i]` is `base ** (-2 * i / rotary_dim)` unless it is given.
    interleaved : bool
        Pair `i` is columns `2 * i` and `2 * i + 1`, as in GPT-J. By default it is `i` and
        `i + rotary_dim / 2`, as in GPT-NeoX.
    rotary_dim : int, optional
        How many leading columns to turn, an even number; by default all. The others are copied.
    inv_freq : array_like, optional
        (rotary_dim / 2,), for schemes that rescale the frequencies.
    out : ndarray, optional
        Where to put the result. It may be `x` itself, at no cost.
    algo : str, optional
        One of `algorithms(rope)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of the shape and dtype of `x`.

    Notes
    -----
    Angles, cosines and sines are computed in float64, so large positions lose nothing.

    Examples
    --------
    >>> ck.rope([[1.0, 0.0], [1.0, 0.0]], [0, 1]).round(4)
    array([[1.    , 0.    ],
           [0.5403, 0.8415]])
    """
    options = base, interleaved, rotary_dim
    plain = type(base) is float and type(interleaved) is bool and rotary_dim is None
    if not (plain and 0 < base < math.inf):  # a decoding step has no time for calls
        options = _checked(*options)
    given = x, positions, base, interleaved, rotary_dim, inv_freq
    return ROPE.run((x, positions, inv_freq), options, out, algo, given)
