"""An operator's way from its arguments to a kernel, remembered per shape."""

import math
import time
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter, is_
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from cpukernels.dispatch.algorithm import (
    Algorithm,
    Explained,
    Hosted,
    IllegalError,
    P,
    Plan,
    Run,
    Schedule,
    choose,
    function_of,
)
from cpukernels.dispatch.classes import Planned, Replan
from cpukernels.dispatch.cost import BRIEF
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.profiling import record
from cpukernels.dispatch.settings import Settings, changed_settings, current_settings
from cpukernels.dispatch.shortcuts import (
    Shortcut,
    Shortcuts,
    hazards_of,
    results_of,
)
from cpukernels.dispatch.signature import OPERATORS, Request, Signature, signature_of, stored_name
from cpukernels.dispatch.symbolic import pinned
from cpukernels.dispatch.tunings import Key, key_for, store
from cpukernels.runtime.arrays import (
    Array,
    Result,
    as_out,
    element_of,
    has_whole_strides,
    intake,
    same_view,
)
from cpukernels.runtime.launch import Launch, pack_words
from cpukernels.runtime.pool import pool
from cpukernels.runtime.results import maker

Inputs = tuple[Any, ...]
Call = Callable[[Inputs, Any, Any], Any]  # of the inputs, `out` and the public arguments
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_REMEMBERED = 2048  # calls in a family; a model has a few hundred
_describe = attrgetter("shape", "strides", "dtype", "dtype.char")  # "l" may equal "q"
_families: "weakref.WeakSet[Family[Any]]" = weakref.WeakSet()
forget_listeners: list[Callable[[], None]] = []  # each is called after `forget_plans`


class _Bound(NamedTuple):
    """A plan that is ready to run."""

    call: Call
    algo: str
    launch: Run
    results: tuple[Result, ...]
    function: Callable[..., Any]  # runs the launch


def public(function: F) -> F:
    """Make a function pickle by its public name, which outlives any move of its file."""
    function.__module__ = "cpukernels"
    return function


class Family(Generic[P]):
    """An operator's algorithms.

    `analyse(*inputs, out, *options)` checks the arguments and states the problem. It may look at
    shapes, strides and dtypes but never at data, since its verdict is remembered by those.
    `optional` holds the positions of the inputs that may be None, and `in_place` those that every
    algorithm lets `out` be the same view as. With `any_strides`, the kernels take strides that
    are no multiple of the item size.
    """

    def __init__(
        self,
        op: str,
        analyse: Callable[..., P],
        *table: Algorithm[P],
        optional: Container[int] = (),
        in_place: Container[int] = (),
        any_strides: bool = False,
    ) -> None:
        self.op, self.table, self._optional = op, table, optional
        self._analyse, self._in_place, self._any_strides = analyse, in_place, any_strides
        self._calls: dict[Any, _Bound] = {}
        self._shortcuts = Shortcuts()  # to those calls
        # Takes a tuple of array-likes or None, a hashable tuple of options, `out`, `algo`, and
        # the operator's other arguments as they came: see `Request`.
        self.run: Callable[[Inputs, tuple[Any, ...], Any, Any, Any], Any] = self._run_first
        _families.add(self)

    def operator(self, function: F) -> F:
        """Decorate the public function, so that `algorithms` and `explain` know it."""
        function._family = self  # type: ignore[attr-defined]
        OPERATORS[self.op] = function
        return public(function)

    def plan(self, problem: P, settings: Settings, request: Request) -> tuple[Plan, Schedule]:
        """A stored tuning's choice, or else the cost model's. A given layout overrules tunings."""
        op, algo, threads = self.op, request.algo, settings.threads or pool.threads
        key = self._tuning_key(request, settings) if self._is_tunable(settings) else None
        if tuning := key and store().find(key, algorithms(OPERATORS[op])):
            steered = replace(settings, chosen_layout=tuning.layout)
            wanted = tuning.algo if algo is None else algo
            with suppress(IllegalError):  # what is legal may differ from one release to the next
                plan, schedule = choose(op, self.table, problem, steered, wanted, threads)
                return replace(plan, tuned=True), schedule
        return choose(op, self.table, problem, settings, algo, threads)

    def _is_tunable(self, settings: Settings) -> bool:
        return self.op in store().ops and not (settings.reproducible or settings.chosen_layout)

    def _tuning_key(self, request: Request, settings: Settings) -> Key | None:
        signature = signature_of(request, settings)
        return signature and key_for(self.op, self.shared_signature(signature))

    def shared_signature(self, signature: Signature) -> Signature:
        """What is common to the calls that share this one's plan."""
        return signature

    def shared_sizes(self, inputs: Inputs) -> Iterator[int]:
        """Yield the inputs' extents and strides, as far as `shared_signature` keeps them."""
        for x in inputs:
            yield from () if x is None else x.shape + x.strides

    def forget(self) -> None:
        """Plan every call anew."""
        self._calls.clear()
        self._shortcuts.clear()

    def _run_first(
        self, inputs: Inputs, options: tuple[Any, ...], out: Any, algo: Any, arguments: Any
    ) -> Any:
        """Run a call in Python, and only then compile the shortcuts.

        A mistake so compiles nothing.
        """
        result = self._run_slowly(inputs, options, out, algo, arguments, None)
        self.run = self._shortcuts.runner(self._run_slowly)
        return result

    def _run_slowly(
        self,
        given: Inputs,
        options: tuple[Any, ...],
        out: Any,
        algo: Any,
        arguments: Any,
        shortcut_key: Any,
    ) -> Any:
        op, strides, settings = self.op, self._any_strides, current_settings()
        if defers(op, given):
            return call_numpy(op, out, algo, arguments)
        request = Request(op, arguments, out, algo)
        inputs = tuple(
            x if x is None and position in self._optional else intake(x, op, any_strides=strides)
            for position, x in enumerate(given)
        )
        if wrapped := type(out) is tuple and len(out) == 1:  # as ufuncs allow
            (out,) = out
        target = out if out is None else as_out(out, op)
        if wrapped or not all(map(is_, (*given, out), (*inputs, target))):
            result = self.run(inputs, options, target, algo, arguments)  # which may take a shortcut
            return result if out is None else out
        key = shortcut_key and (*shortcut_key[:-1], settings.key)  # in a profile as outside it
        if key and settings.logs and (known := self._shortcuts.for_profile(key)):
            with suppress(Replan):
                start = time.perf_counter()
                result = known[1](inputs, options, out, algo, arguments)
                record(settings, request, known[0], inputs, start)
                return result
        bound = self._bound(inputs, options, out, request, settings)
        start = time.perf_counter()
        result = bound.call(inputs, out, arguments)
        if settings.logs:
            record(settings, request, bound.algo, inputs, start)
        if key and all(x is None or element_of(x.dtype) for x in (out, *inputs)):
            self._add_shortcut(key, bound, inputs, out)
            if isinstance(bound.launch, Launch | Hosted):
                planner = partial(self._plan_symbols, request, inputs)
                self._shortcuts.classes.learn(key, planner, (out, *inputs), options)
        return result if out is None else out

    def _bound(
        self,
        inputs: Inputs,
        options: tuple[Any, ...],
        out: Any,
        request: Request,
        settings: Settings,
    ) -> _Bound:
        arrays = tuple(x is None or _describe(x) for x in (*inputs, out))
        key = options, request.algo, settings.key, pool.threads, arrays
        with suppress(TypeError):  # the checks below will name what is unhashable
            if known := self._calls.get(key):
                return known
        problem = self._analyse(*inputs, out, *options)
        plan, schedule = self.plan(problem, settings, request)
        if settings.explaining:
            raise Explained(plan, self._tuning_key(request, settings))
        results = problem.results
        launch = _zeroing(len(results)) if settings.dry and results else schedule.bind(plan.threads)
        function = function_of(launch, brief=schedule.cost < BRIEF)
        call = _allocating(function, results)
        if out is not None:
            call = self._into_out(call, results[0].in_out, options, request.algo)
        return _remember(self._calls, key, _Bound(call, plan.algo, launch, results, function))

    def _add_shortcut(self, key: Any, bound: _Bound, inputs: Inputs, out: Any) -> None:
        """Let compiled code repeat a call."""
        words = self._results_and_hazards(bound.results, inputs, out)
        results, hazards = (None if each is None else pack_words(each) for each in words)
        shortcut = Shortcut(bound.call, bound.function, results, hazards, bound.algo)
        _remember(self._shortcuts.table, key, shortcut)

    def _results_and_hazards(self, results: Any, inputs: Inputs, out: Any) -> tuple[Any, Any]:
        if out is None:
            return results_of(results), None
        return None, hazards_of(inputs, out, self._in_place) if results[0].in_out else None

    def _plan_symbols(
        self, request: Request, given: Inputs, arrays: list[Any], options: list[Any]
    ) -> Planned:
        """Check and plan a call on `out` and the inputs, as a `Planner` of `classes.py`."""
        out, inputs, settings = arrays[0], tuple(arrays[1:]), current_settings()
        if not self._any_strides and not all(x is None or has_whole_strides(x) for x in inputs):
            raise TypeError("an input has to be copied")
        if self._is_tunable(settings) and self._may_be_tuned(request, given, inputs):
            # All calls on the path must have this one's tuning key.
            of_out = () if out is None else out.shape + out.strides
            for number in (*self.shared_sizes(inputs), *of_out, *options):
                pinned(number)
        problem = self._analyse(*inputs, out, *options)
        plan, schedule = self.plan(problem, settings, request)
        run: Any = schedule.bind(plan.threads)
        words = self._results_and_hazards(problem.results, inputs, out)
        return Planned(plan.algo, run, schedule.cost < BRIEF, problem.results, *words)

    def _may_be_tuned(self, request: Request, given: Inputs, stand_ins: Inputs) -> bool:
        """Whether a tuning's arrays have the sizes of these. Its guards keep such calls apart.

        Sizes are compared, and not shapes, since an operator may reshape what it is given.
        """
        if request.arguments is None:  # its path will serve public calls too
            return True
        sizes: dict[str, list[int]] = {}  # an array that is passed twice has two stand-ins
        for name, value in request.by_name().items():
            for x in (x for array, x in zip(given, stand_ins, strict=True) if array is value):
                if x is not None:
                    own = {"arguments": {name: {"shape": x.shape, "strides": x.strides}}}
                    size = math.prod(self.shared_signature(own)["arguments"][name]["shape"])
                    sizes.setdefault(stored_name(self.op, name), []).append(size)

        def is_like(name: str, stored: Any) -> bool:
            is_known = name in sizes and isinstance(stored, dict) and "strides" in stored
            return not is_known or math.prod(stored["shape"]) in sizes[name]

        tuned = store().tuned_arguments(self.op)
        return any(all(map(is_like, each.keys(), each.values())) for each in tuned)

    def _into_out(self, call: Call, in_out: bool, options: tuple[Any, ...], algo: Any) -> Call:
        """Write straight into `out` where that is safe, and else through a new array."""

        def checked(inputs: Inputs, out: Array, arguments: Any) -> Array:
            if not out.flags.writeable:
                raise ValueError(f"{self.op}: out is read-only")
            if not in_out:
                np.copyto(out, call(inputs, None, None), "unsafe")
            elif self._clobbers(inputs, out):
                with changed_settings(logs=()):
                    np.copyto(out, self.run(inputs, options, None, algo, arguments), "unsafe")
            else:
                call(inputs, out, None)
            return out

        return checked

    def _clobbers(self, inputs: Inputs, out: Array) -> bool:
        for position, x in enumerate(inputs):
            shares = x is not None and np.may_share_memory(x, out)
            if shares and not (position in self._in_place and same_view(x, out)):
                return True
        return False


def _remember(memory: dict[Any, T], key: Any, value: T) -> T:
    if len(memory) >= _REMEMBERED:
        memory.clear()
    memory[key] = value
    return value


def _zeroing(count: int) -> Run:
    return lambda *arrays: [each.fill(0) for each in arrays[-count:]]


def _allocating(launch: Callable[..., Any], results: tuple[Result, ...]) -> Call:
    """Add to a launch the making of its results. One without axes becomes a NumPy scalar."""
    if not results:  # it works in place, or only the data tell its result's shape
        return lambda inputs, out, _: launch(*inputs)
    makers = [maker(result) for result in results]

    def general(inputs: Inputs, out: None, _: Any) -> Any:
        arrays = [make() for make in makers]
        launch(*inputs, *arrays)
        made = tuple(array if array.ndim else array[()] for array in arrays)
        return made[0] if len(made) == 1 else made

    if len(results) == 1 and results[0].in_out:
        return lambda inputs, out, _: launch(*inputs, out)
    return general


def family_of(op: Any, caller: str) -> Family[Any]:
    """Find the family of a public operator."""
    family = getattr(op, "_family", None)
    if not isinstance(family, Family):
        raise TypeError(f"{caller}: op must be an operator such as cpukernels.matmul, got {op!r}")
    return family


def algorithms(op: Callable[..., Any]) -> tuple[str, ...]:
    """The names that an operator accepts as `algo`. `explain` tells which are legal for a call.

    Examples
    --------
    >>> "packed" in ck.algorithms(ck.matmul)
    True
    """
    return tuple(algorithm.name for algorithm in family_of(op, "algorithms").table)


def forget_plans(op: str) -> None:
    """Plan an operator's calls anew, as is needed after one of its tunings has changed."""
    for family in list(_families):
        if family.op == op:
            family.forget()
    for listener in forget_listeners:
        listener()
