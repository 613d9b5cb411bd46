"""Timing one call under many layouts."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpukernels.dispatch.algorithm import Plan
from cpukernels.dispatch.layouts import SCHEMA, Layout, load_layout
from cpukernels.dispatch.settings import current_settings
from cpukernels.jit.core import shipped_folder
from cpukernels.tuning.blocks import blocks_of
from cpukernels.tuning.calls import Call
from cpukernels.tuning.timing import Progress, Timing, race, undisturbed
from cpukernels.tuning.tune import steered

_MOST_POINTS = 4096
_HEAT = 6  # layouts in one race, beside the default
_TILE = ("mr", "nr_vectors", "narrow_mr")
# Relative to the largest result: rounding for 16-bit types, and else the order of a long sum.
_TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-4, "float64": 1e-12}


@dataclass(frozen=True)
class Point:
    """One layout, checked and timed."""

    values: Mapping[str, Any]  # for each axis of the sweep
    algo: str
    layout: Mapping[str, Any]  # as `explain` shows it
    timing: Timing
    block_bytes: int  # of the block that `Sweep.block` names
    cache: str  # the smallest that holds that block: "L1", "L2", "L3" or "memory"
    source: Layout | None = None


@dataclass(frozen=True)
class Sweep:
    """A point for each combination of the axes' values."""

    title: str
    flops: int
    axes: Mapping[str, tuple[Any, ...]]  # layout keys, or "layout" with the names of files
    points: tuple[Point, ...]
    default: Point  # with no layout given
    block: str  # what must stay in cache, such as "the block of B"
    busy: str | None = None  # a sign that other work disturbed one of its races

    @property
    def best(self) -> Point:
        return min(self.points, key=lambda point: point.timing.seconds)

    def gflops(self, point: Point) -> float:
        return self.flops / point.timing.seconds / 1e9

    def grid(self) -> list[list[Point]]:
        """The first axis down, the second (if any) across, and the best over any others."""
        down, across = [*self.axes, ""][:2]

        def cell(row: Any, column: Any) -> Point:
            here = (
                point
                for point in self.points
                if (point.values[down], point.values.get(across)) == (row, column)
            )
            return min(here, key=lambda point: point.timing.seconds)

        return [[cell(y, x) for x in self.axes.get(across, (None,))] for y in self.axes[down]]


def spelled(value: Any) -> str:
    """A value of an axis, as `--vary` takes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def shipped_layouts() -> dict[str, Path]:
    """The recipes and the instructive layouts, by name."""
    paths = sorted(shipped_folder().rglob("*.toml"))
    return {path.stem: path for path in paths if path.parent.name != "cores"}


def layout_file(name: str) -> Path:
    """A path, or else the shipped layout of this name."""
    path, shipped = Path(name).expanduser(), shipped_layouts()
    if not path.is_file() and name in shipped:
        return shipped[name]
    if not path.exists():
        raise ValueError(f"there is no layout file {name}; shipped: {', '.join(shipped)}")
    return path


def keys_of(plan: Plan) -> dict[str, str]:
    """The layout keys that this algorithm may read, each with its section."""
    if "pack_b" in plan.layout:  # some convolutions are matrix products too
        return dict.fromkeys(SCHEMA["matmul"], "matmul")
    section = "attention" if "key_block" in plan.layout else "conv" if "conv" in plan.op else ""
    tile = dict.fromkeys(_TILE if "mr" in plan.layout else (), "matmul")
    return tile | dict.fromkeys(SCHEMA.get(section, ()), section)


def _layouts(plan: Plan, axes: Mapping[str, Sequence[Any]]) -> list[tuple[dict[str, Any], Layout]]:
    """Make the layout for each combination, so that every value is checked before any is timed."""
    sections, layouts = keys_of(plan), []
    for key in axes.keys() - {"layout", *sections}:
        readable = ", ".join(sections) or "no layout key"
        raise ValueError(f"{plan.algo} of {plan.op} does not read {key!r}; it reads {readable}")
    if (count := math.prod(map(len, axes.values()))) > _MOST_POINTS:
        raise ValueError(f"that makes {count:,} layouts, and the limit is {_MOST_POINTS:,}")
    files = {name: load_layout(layout_file(name)) for name in axes.get("layout", ())}
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        layout = files.get(values.get("layout", ""), current_settings().layout)
        for key in values.keys() - {"layout"}:
            layout = layout.changed(sections[key], **{key: values[key]})
        layouts.append((values, layout))
    return layouts


def _check(result: Any, expected: Any, values: Mapping[str, Any]) -> None:
    if isinstance(expected, tuple):
        for own, usual in zip(result, expected, strict=True):
            _check(own, usual, values)
        return
    tolerance = _TOLERANCES.get(expected.dtype.name, 0)
    result, expected = (np.asarray(each, np.float64) for each in (result, expected))
    allowed = tolerance * np.max(np.abs(expected), initial=0, where=np.isfinite(expected))
    if not np.allclose(result, expected, 0, allowed, equal_nan=True):
        raise ValueError(f"the result under {dict(values)} differs from the default layout's")


def sweep(
    call: Call,
    axes: Mapping[str, Sequence[Any]],
    title: str,
    rounds: int = 5,
    report: Progress = lambda doing, share: None,
) -> Sweep:
    """Check and time a call under each layout, all with the default's algorithm.

    Each race has a few layouts and the default. Times are scaled by the default's, so that a clock
    that drifts from one race to the next does not show as a pattern.
    """
    plan = steered(None, call.plan)()
    layouts = _layouts(plan, axes)
    fixed = partial(call.op, *call.args, **{**call.kwargs, "algo": plan.algo})
    default = steered(None, fixed)
    expected, heats, busy = default(), [], None
    for first in range(0, len(layouts), _HEAT):
        runners = {"default": default}
        for i, (values, layout) in enumerate(layouts[first : first + _HEAT], first):
            report(" ".join(f"{key}={x}" for key, x in values.items()), i / len(layouts))
            runners[str(i)] = steered(layout, fixed)
            _check(runners[str(i)](), expected, values)
        attempt = partial(race, runners, rounds=rounds)
        heat, busy = (attempt(), busy) if busy else undisturbed(attempt, plan.threads)
        heats.append(heat)

    usual = Timing([turn for heat in heats for turn in heat["default"].turns])

    def point(values: Mapping[str, Any], layout: Layout, timing: Timing) -> Point:
        own = steered(layout, partial(call.plan, algo=plan.algo))()
        block = next(((each.nbytes, each.cache) for each in blocks_of(call, own)), (0, ""))
        return Point(values, own.algo, own.layout, timing, *block, layout)

    def scaled(i: int) -> Timing:
        heat = heats[i // _HEAT]
        turns = zip(heat[str(i)].turns, heat["default"].turns, strict=True)
        return Timing([own / beside * usual.seconds for own, beside in turns])

    return Sweep(
        title,
        plan.flops,
        {key: tuple(values) for key, values in axes.items()},
        tuple(point(*each, scaled(i)) for i, each in enumerate(layouts)),
        point({}, current_settings().layout, usual),
        next((each.name for each in blocks_of(call, plan)), ""),
        busy,
    )
