"""`sample`: one token for each row of logits, with temperature, top-k, top-p and min-p."""

import math
import numbers
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings, current_settings
from cpukernels.loops.matrix import at
from cpukernels.ops.sort.bisection import (
    LANES,
    NO_TOKEN,
    Logits,
    Rules,
    draw_by_bisection,
    draw_token,
    padded,
)
from cpukernels.ops.sort.rows import (
    Buffer,
    Rows,
    Space,
    Walk,
    batches_of,
    bind_rows,
    copy_columns,
    locate,
    nothing_to_do,
    placed,
    walk,
)
from cpukernels.ops.sort.topk import THRESHOLD, best_of_rows, bind_pick
from cpukernels.runtime.arrays import Array, Result, as_array, c_strides, element_of, result_for
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.options import whole_number
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, inline, size_of

_INDEX = np.dtype(np.int64)
_LEAST_SCALE = 2.0**-126  # were it rounded to 0, -inf times it would be NaN


@dataclass(frozen=True)
class Sampling:
    """The problem: perhaps a top-k, and then a draw from what is left."""

    results: tuple[Result, ...]
    best: Rows | None
    drawn: Rows
    rules: Rules
    greedy: bool
    flops: int
    bytes: int
    exotic = False


def _one_of_each_row(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Rows:
    result = Result(shape[:-1], _INDEX, (*c_strides(shape[:-1], 8), 8))
    return Rows((result,), shape, dtype, strides, result.strides, len(shape) - 1, 1)


def _analyse(
    logits: Array, _: Array, out: Any, temperature: float, top_k: int, top_p: float, min_p: float
) -> Sampling:
    if not element_of(logits.dtype):
        raise TypeError(f"sample: logits has dtype {logits.dtype}, expected a real type")
    if not logits.ndim or not logits.shape[-1]:
        raise ValueError(f"sample: logits has shape {logits.shape}, expected (..., tokens >= 1)")
    result = result_for("sample", logits.shape[:-1], _INDEX, out, contiguous=True)
    shape, strides, best, greedy = logits.shape, logits.strides, None, temperature == 0
    if greedy or 0 < top_k < shape[-1]:
        best = best_of_rows("sample", logits, 1 if greedy else top_k, -1, largest=True)
        shape, strides = best.results[0].shape, best.results[0].strides
    rules = Rules(max(1 / (temperature or 1), _LEAST_SCALE), top_p, min_p)
    drawn = _one_of_each_row(shape, logits.dtype, strides)
    nbytes = logits.nbytes + 8 * drawn.count
    return Sampling((result,), best, drawn, rules, greedy, 4 * logits.size, nbytes)


class Draws(NamedTuple):
    """All that the kernel is told."""

    walk: Walk
    routine: int
    rules: Rules


@inline
def _draw_batches(task: int, room: Span, draws: Draws, axes: Span, x: Span, cells: Span) -> None:
    start, stop = batches_of(draws.walk, task)
    for number in range(start, stop):
        rows, strided, cell = locate(draws.walk, number, axes, x, cells)
        source, n = placed(draws.walk.source, room, strided), draws.walk.n
        copy_columns(draws.walk.gather, rows, 0, n, strided, source)
        for row in range(rows):
            draw_token(draws.routine, n, at(source, row, 0), draws.rules, room, at(cell, row, 0))


@kernel
def draw_batches(team: Team, draws: Draws, axes: Span, x: Span, cells: Span) -> None:
    """Each thread takes whole rows. A row's cell holds its random number, and then its token."""
    parallel(team, draws.walk.tasks, _draw_batches, (draws, axes, x, cells))


def _drawing(p: Rows, rules: Rules, lanes: int) -> Schedule:
    """The tokens replace the random numbers, and reach the result only if every row has one."""
    kind, rows, space = Logits(p.element, lanes), p.batch_rows(not p.contiguous), Space()
    space.take(4 * padded(p.n) * size_of(kind.real))
    source = Buffer() if p.contiguous else space.buffer(rows, p.n, p.dtype.itemsize)

    def bind(threads: int) -> Launch:
        draws = Draws(walk(p, rows, threads, source), draw_by_bisection.address(kind), rules)
        draw = bind_rows(p, draw_batches, draws, 2, threads, Workspace(space.nbytes))

        def launch(logits: Array, uniforms: Array, tokens: Array) -> None:
            draw(logits, uniforms)
            drawn = uniforms.view(_INDEX)
            if (drawn.item() if p.count == 1 else drawn.min()) == NO_TOKEN:
                row = tuple(np.argwhere(drawn == NO_TOKEN)[0].tolist())
                which = f"logits{list(row)}" if row else "logits"
                raise ValueError(f"sample: {which} has a NaN or only -inf, so nothing can be drawn")
            tokens[...] = drawn

        return launch

    cost = p.count * (300 + p.n * (60 if rules.top_p < 1 else 25) / lanes)
    return Schedule(cost, bind, Workspace(space.nbytes), p.count, {"lanes": lanes})


def _after_top_k(p: Sampling, best: Rows, drawing: Schedule, settings: Settings) -> Schedule:
    finding, (kept, positions) = THRESHOLD.schedule(best, settings), best.results

    def bind(threads: int) -> Launch:
        find = finding.bind(threads)
        if p.greedy:
            return lambda x, _, tokens: find(x, np.empty(kept.shape, kept.dtype), tokens)
        draw = drawing.bind(min(threads, drawing.tasks))
        look_up = bind_pick(_one_of_each_row(kept.shape, _INDEX, positions.strides), threads)

        def launch(logits: Array, uniforms: Array, tokens: Array) -> None:
            values, indices = np.empty(kept.shape, kept.dtype), np.empty(kept.shape, _INDEX)
            find(logits, values, indices)
            draw(values, uniforms, tokens)
            look_up(indices, tokens, tokens)

        return launch

    per_thread = max(finding.workspace.per_thread, drawing.workspace.per_thread)
    shared = finding.workspace.shared + math.prod(kept.shape) * (kept.dtype.itemsize + 8)
    workspace = Workspace(per_thread, shared)
    return Schedule(finding.cost + drawing.cost, bind, workspace, finding.tasks, drawing.layout)


def _schedule(lanes: int, p: Sampling, settings: Settings) -> Schedule:
    schedule = _drawing(p.drawn, p.rules, lanes)
    if not p.drawn.count:
        return replace(schedule, bind=lambda _: nothing_to_do)
    return _after_top_k(p, p.best, schedule, settings) if p.best else schedule


SAMPLE = Family(
    "sample",
    _analyse,
    Algorithm("bisection", partial(_schedule, LANES)),
    Algorithm("naive", partial(_schedule, 1), reproducible=False),
    any_strides=True,
)


def _number(name: str, value: Any, most: float, expected: str) -> float:
    message = "sample: {} must be {}, got {!r}"
    if type(value) is not float and (type(value) is bool or not isinstance(value, numbers.Real)):
        raise TypeError(message.format(name, expected, value))
    if not 0 <= (value if isinstance(value, int) else float(value)) <= most:
        raise ValueError(message.format(name, expected, value))
    return float(value)


@SAMPLE.operator
def sample(
    logits: ArrayLike,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    rng: Any = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """Draw one index for each row from `softmax(logits / temperature)`, after some filters.

    Parameters
    ----------
    logits : array_like
        (..., tokens). A token at `-inf` is never drawn; those at `+inf` share all probability.
    temperature : float
        0 gives the argmax.
    top_k : int, optional
        Keep only so many of the best tokens.
    top_p : float, optional
        Of those, keep the fewest best whose share of the probability reaches `top_p`.
    min_p : float, optional
        Of those, keep the ones that are at least `min_p` times as probable as the best.
    rng : Generator, int or None
        Anything that `numpy.random.default_rng` takes. Each row uses one `rng.random()`.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(sample)`, in place of the cheapest.

    Returns
    -------
    ndarray
        int64, (...); a NumPy scalar for one row.

    Notes
    -----
    The best token is always kept, and the lower index wins a tie. Unless `temperature` is 0, a row
    with a NaN or with nothing but `-inf` raises `ValueError`. Weights are float32 (float64 for
    float64 and integer logits), and are summed in float64.

    Examples
    --------
    >>> ck.sample([[0.0, 9.0, 1.0], [5.0, -np.inf, 0.0]], top_p=0.9, rng=0)
    array([1, 0])
    """
    if top_k is not None and (top_k := whole_number("sample", "top_k", top_k)) < 1:
        raise ValueError(f"sample: top_k must be at least 1, or None, got {top_k}")
    options = (
        _number("temperature", temperature, 1e300, "a number from 0 to 1e300"),
        top_k or 0,
        1.0 if top_p is None else _number("top_p", top_p, 1, "a number from 0 to 1"),
        0.0 if min_p is None else _number("min_p", min_p, 1, "a number from 0 to 1"),
    )
    logits, generator = as_array(logits, "sample"), _generator(rng)
    uniforms = np.empty(logits.shape[:-1])
    if not current_settings().explaining:
        generator.random(out=uniforms)
    return SAMPLE.run(
        (logits, uniforms), options, out, algo, (logits, temperature, top_k, top_p, min_p)
    )


def _generator(rng: Any) -> "np.random.Generator":
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"sample: rng must be a Generator or a seed, got {rng!r}") from error
