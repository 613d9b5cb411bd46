"""`rope`: rotary position embeddings."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.attention.rotate import Pairing, Rotation, rotate
from cpukernels.runtime.arrays import Array, Result, element_of, merge_axes, result_for
from cpukernels.runtime.dtypes import common_float
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.options import flag, real_number, whole_between
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import ELEMENTS, cdiv, native_lanes, round_up, size_of

_TASK_POSITIONS = 16  # their tables stay in L1
_TASK_HEADS = 128  # enough to repay the tables
_ANGLE_CYCLES = 40  # for a vector of them


class Rope(NamedTuple):
    """The problem. Axes are (extent, stride of x, stride of the result), with strides in bytes."""

    results: tuple[Result, ...]
    element: str
    sequences: tuple[int, ...]  # each has positions of its own
    heads: list[tuple[int, ...]]  # all the axes that share positions
    positions: tuple[int, ...]
    columns: tuple[int, ...]
    pairs: int
    base: float
    interleaved: bool
    ready: bool  # whether the positions are contiguous int64, and any frequencies float64
    exotic: bool = False

    @property
    def head_count(self) -> int:
        return math.prod(axis[0] for axis in self.heads)

    @property
    def rows(self) -> int:
        return self.sequences[0] * self.head_count * self.positions[0]

    @property
    def flops(self) -> int:
        return 6 * self.rows * self.pairs

    @property
    def bytes(self) -> int:
        return 2 * self.rows * self.columns[0] * size_of(self.element)


def _check_real(name: str, x: Array) -> None:
    if element_of(x.dtype) in (None, "bool"):
        raise TypeError(f"rope: {name} has dtype {x.dtype}, expected an integer or a real float")


def _is_dense(x: Array, dtype: type) -> bool:
    return x.dtype == dtype and x.flags.c_contiguous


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
    turned = width if turned is None else turned
    if turned % 2 or turned > width:
        expected = f"expected an even number of at most x's {width} columns"
        raise ValueError(f"rope: rotary_dim, by default all columns, is {turned}, {expected}")
    if inv_freq is not None:
        _check_real("inv_freq", inv_freq)
        if inv_freq.shape != (turned // 2,):
            expected = f"expected {(turned // 2,)}: half of rotary_dim"
            raise ValueError(f"rope: inv_freq has shape {inv_freq.shape}, {expected}")
    result = result_for("rope", x.shape, dtype, out)
    *axes, rows, columns = zip(x.shape, x.strides, result.strides, strict=True)
    sequences = axes.pop(0) if positions.ndim == 2 and len(positions) != 1 else (1, 0, 0)
    heads = merge_axes(*(tuple(axis[i] for axis in axes) for i in range(3)))
    element = element_of(dtype) or ""
    ready = _is_dense(positions, np.int64) and (inv_freq is None or _is_dense(inv_freq, np.float64))
    axes_of_x = sequences, heads, rows, columns
    return Rope((result,), element, *axes_of_x, turned // 2, base, interleaved, ready)


def _rows_are_contiguous(p: Rope) -> str | None:
    contiguous = p.columns[1] == p.columns[2] == size_of(p.element)
    return None if contiguous else "the last axis of x or out is not contiguous"


def _schedule(p: Rope, lanes: int) -> Schedule:
    register = ELEMENTS[p.element].register
    table = round_up(p.pairs, native_lanes(register))
    position_tasks = cdiv(p.positions[0], _TASK_POSITIONS)
    head_tasks = cdiv(p.head_count, _TASK_HEADS)
    workspace = Workspace(2 * table * _TASK_POSITIONS * size_of(register))

    def bind(threads: int) -> Launch:
        if not p.bytes:
            return lambda *arrays: None
        rotation = Rotation(
            Static(Pairing(p.element, lanes, p.interleaved)),
            *(p.sequences, p.positions, p.columns, p.head_count, len(p.heads), p.pairs, table),
            *(_TASK_POSITIONS, _TASK_HEADS, position_tasks, head_tasks, p.ready),
        )
        elements = "int64", "float64", "uint8", "float64", "float64", "uint8"
        launch = rotate.bind(rotation, elements, threads, workspace)
        usual = p.base ** -(np.arange(p.pairs) / max(p.pairs, 1))
        run = functools.partial(launch, np.array(p.heads[::-1], np.int64), usual)

        def with_wide_angles(x: Array, positions: Array, inv_freq: Any, out: Array) -> None:
            given = None if inv_freq is None else np.ascontiguousarray(inv_freq, np.float64)
            run(x, np.ascontiguousarray(positions, np.float64), given, out)

        return run if p.ready else with_wide_angles

    angles = p.sequences[0] * p.positions[0] * head_tasks * p.pairs / native_lanes("float64")
    cost = angles * _ANGLE_CYCLES + p.bytes / 12 + p.rows * (8 + 2 * p.columns[0] / lanes)
    tasks = p.sequences[0] * position_tasks * head_tasks
    return Schedule(cost, bind, workspace, tasks, {"lanes": lanes})


def _vector(p: Rope, _: Settings) -> Schedule:
    return _schedule(p, native_lanes(p.element))


def _naive(p: Rope, _: Settings) -> Schedule:
    return _schedule(p, 1)


ROPE = Family(
    "rope",
    _analyse,
    Algorithm("vector", _vector, legal=_rows_are_contiguous),
    Algorithm("naive", _naive),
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
    return ROPE.run(
        (x, positions, inv_freq),
        options,
        out,
        algo,
        (x, positions, base, interleaved, rotary_dim, inv_freq),
    )
