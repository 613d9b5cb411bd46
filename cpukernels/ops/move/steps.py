"""Algorithms that are composed of others.

Such an algorithm is a function that lists its steps, on arrays that have a place but no data:

    def write(p, steps):
        product = steps.new(shape, dtype)
        steps.run("matmul", PRODUCTS, product_of(p.a, p.b, product), p.a, p.b, None, None, product)
        steps.copy(product.mT, p.c)

    Algorithm("twice", composed(write))

Each step is planned by its own table, and all become one launch. So the operator is a family like
any other: a repeated call runs no Python, `profile` logs it once, and `explain` lists its steps.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, P, Schedule, choose
from cpukernels.dispatch.cost import threads_for
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import StandIn
from cpukernels.loops.axes import merge_axes
from cpukernels.ops.move.contiguous import Strided, plan_copy
from cpukernels.runtime.arrays import Array, Result, c_strides
from cpukernels.runtime.launch import Launch, Slot, sequence, temporary
from cpukernels.runtime.workspace import Workspace

_STEP_CYCLES = 100  # to launch a kernel

Groups = Sequence[Sequence[int]]  # of axes, each to become one; an empty one gives a length of 1


class Placed(StandIn):
    """An array within a launch: an argument, a temporary, a constant, or a view of one."""

    def __init__(self, slot: Slot, axes: Iterable[tuple[int, int]], dtype: np.dtype[Any]) -> None:
        self.slot, self.axes = slot, tuple(axes)  # each is an extent and a stride
        super().__init__(self.axes, dtype)

    def view(self, axes: Iterable[tuple[int, int]], offset: int = 0, dtype: Any = None) -> "Placed":
        """Other axes on the same memory, from so many bytes further on."""
        return Placed(self.slot.plus(offset), axes, self.dtype if dtype is None else dtype)

    def part(self, axis: int, start: int, count: int, step: int = 1) -> "Placed":
        """A slice along one axis. With a step of 0, it repeats one element."""
        axes, stride = list(self.axes), self.strides[axis]
        axes[axis] = count, step * stride
        return self.view(axes, start * stride)

    @property
    def mT(self) -> "Placed":
        """The view with the last two axes swapped."""
        return self.view((*self.axes[:-2], self.axes[-1], self.axes[-2]))

    def merged(self, groups: Groups) -> "Placed | None":
        """The view with an axis for each group, if the strides allow it."""
        axes = []
        for group in groups:
            extents, strides = ([each[i] for i in group] for each in (self.shape, self.strides))
            (extent, (stride,)), *others = merge_axes(extents, strides, least=1)
            if others:
                return None
            axes.append((extent, stride))
        return self.view(axes)


def placed(position: int, x: Array | Result) -> Placed:
    """One of the launch's arguments. The results follow the inputs."""
    return Placed(Slot(position), zip(x.shape, x.strides, strict=True), x.dtype)


def repeated(value: Any, shape: Sequence[int], dtype: np.dtype[Any]) -> Placed:
    """A constant array that holds one value everywhere."""
    return Placed(Slot(np.full(1, value, dtype)), ((n, 0) for n in shape), dtype)


class Steps:
    """The steps of a composed algorithm so far."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._steps: list[tuple[str, Schedule, list[Slot | None]]] = []
        self._temporary_bytes = 0

    def new(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Placed:
        """A C-contiguous temporary."""
        nbytes, strides = math.prod(shape) * dtype.itemsize, c_strides((*shape,), dtype.itemsize)
        self._temporary_bytes += nbytes
        return Placed(temporary(nbytes), zip(shape, strides, strict=True), dtype)

    def add(self, name: str, schedule: Schedule, *arrays: Placed | None) -> None:
        """Run a schedule on these arrays."""
        self._steps.append((name, schedule, [None if x is None else x.slot for x in arrays]))

    def run(self, op: str, table: Sequence[Algorithm[P]], p: P, *arrays: Placed | None) -> None:
        """Run the cheapest legal algorithm of a table."""
        plan, schedule = choose(op, table, p, self.settings, None, 1)
        self.add(f"{op}:{plan.algo}", schedule, *arrays)

    def copy(self, source: Placed, target: Placed) -> None:
        """Copy, and convert between real dtypes. The shapes are the same."""
        if target.nbytes:
            old, new = (Strided(x.shape, x.strides, x.dtype) for x in (source, target))
            self.add("copy", plan_copy(old, new), source, target)

    def like(self, x: Placed, groups: Groups, dtype: Any = None) -> tuple[Placed, Placed]:
        """A C-contiguous temporary with an axis for each group, and its view with those of `x`."""
        dtype, order = x.dtype if dtype is None else dtype, [i for each in groups for i in each]
        dense = self.new([math.prod(x.shape[i] for i in each) for each in groups], dtype)
        strides = c_strides(tuple(x.shape[i] for i in order), dtype.itemsize)
        return dense, dense.view((n, strides[order.index(i)]) for i, n in enumerate(x.shape))

    def reading(self, x: Placed, groups: Groups, dtype: Any = None) -> Placed:
        """`x.merged(groups)`, through a copy if the strides or a new dtype need one."""
        view = x.merged(groups) if dtype is None or dtype == x.dtype else None
        if view is None:
            view, target = self.like(x, groups, dtype)
            self.copy(x, target)
        return view

    def writing(self, x: Placed, groups: Groups, write: Callable[[Placed], None]) -> None:
        """Have `write` fill `x.merged(groups)`, through a copy if the strides need one."""
        if (view := x.merged(groups)) is not None:
            return write(view)
        dense, source = self.like(x, groups)
        write(dense)
        self.copy(source, x)

    def schedule(self) -> Schedule:
        """All steps as one. Each takes as many threads as its own work repays."""
        parts = [each for _, each, _ in self._steps]

        def bind(threads: int) -> Launch:
            launches = (x.launch(threads_for(x.cost, min(threads, x.tasks))) for x in parts)
            wired = zip(launches, self._steps, strict=True)
            return sequence(*(launch.on(*slots) for launch, (*_, slots) in wired))

        private, shared = (max((x.workspace[i] for x in parts), default=0) for i in (0, 1))
        return Schedule(
            sum(each.cost + _STEP_CYCLES for each in parts),
            bind,
            Workspace(private, shared + self._temporary_bytes),
            max((each.tasks for each in parts), default=1),
            {"steps": " ".join(name for name, *_ in self._steps)},
        )


def composed(write: Callable[[P, Steps], None]) -> Callable[[P, Settings], Schedule]:
    """Make an algorithm's planner from the function that lists its steps."""

    def schedule(p: P, settings: Settings) -> Schedule:
        write(p, steps := Steps(settings))
        return steps.schedule()

    return schedule
