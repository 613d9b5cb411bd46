"""`fuse`: a Python function of arrays, traced into one formula."""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, numpy_fallback, only_for
from cpukernels.dispatch.deferring import hand_over
from cpukernels.dispatch.family import public
from cpukernels.dispatch.settings import changed_settings, current_settings
from cpukernels.dispatch.signature import Request
from cpukernels.ops.elementwise import chain
from cpukernels.ops.elementwise.formula import Formula, Node, constant_kind, formula_of
from cpukernels.ops.elementwise.passes import Passes, analyse_passes
from cpukernels.ops.elementwise.plan import Map, analyse, broadcast, shapes_of
from cpukernels.ops.elementwise.program import packer, typing_of
from cpukernels.ops.elementwise.purity import VALUES, Reach
from cpukernels.ops.elementwise.repeats import Repeat, repeater
from cpukernels.ops.elementwise.symbols import (
    ARRAY,
    Operand,
    Symbol,
    Tape,
    has_own_arithmetic,
    operand_of,
)
from cpukernels.ops.elementwise.table import MAPS, Elementwise, dtype_of, with_numpy
from cpukernels.ops.elementwise.varying import KINDS, Scalars
from cpukernels.runtime.arrays import Array, as_array, as_out, element_of, result_for, same_view

_PLAIN = (str, int, float)


class Trace(NamedTuple):
    """What a function did, given certain values."""

    arguments: list[Any]  # with an `Operand` for each array
    keywords: tuple[str, ...]  # the names of the last of them
    reach: Reach
    formula: Formula
    constants: tuple[Any, ...]
    captured: tuple[Array, ...]  # inputs that follow the arguments
    returns_tuple: bool
    records: dict[Any, Array]  # the constants packed, by the inputs' dtypes


def _analyse(op: str, constants: Any, *arguments: Any) -> Map | Passes:
    *inputs, out, formula = arguments
    if formula.is_elementwise:
        return analyse(op, constants, *arguments)
    return analyse_passes(op, formula, inputs, out, first=1)


_TABLE: tuple[Algorithm[Any], ...] = (
    *only_for(Map, "the formula has a view or a reduction", *MAPS[:-1]),
    chain.ALONG,
    chain.ACROSS,
    *only_for(Passes, "the formula has no view and no reduction", chain.MIXED),
    numpy_fallback(lambda p: with_numpy(p) if isinstance(p, Map) else chain.with_numpy(p)),
)


def formula_family(op: str) -> Elementwise:
    """Make a family for any formulas. It takes the packed constants and the inputs."""
    return Elementwise(op, _analyse, _TABLE)


def as_operand(x: Any, op: str) -> Array | None:
    """The array that a fused function's argument stands for. None if it gets the object itself."""
    if x is None or constant_kind(x) or isinstance(x, _PLAIN):
        return None
    array = as_array(x, op)
    return None if array.shape == () and array[()] is x else array


def _is_several(returned: Any) -> bool:
    return issubclass(type(returned), tuple | list)


class Fused:
    """A function that `fuse` has made."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__name__: str = getattr(function, "__name__", "fused")
        self._function, self._clashes = function, set[str]()
        self.positional: list[str] = []  # the names of the parameters that come first
        with suppress(ValueError):  # a builtin may have no signature
            parameters = inspect.signature(function).parameters
            self.positional = [x for x, p in parameters.items() if p.kind < p.VAR_POSITIONAL]
            if not (isinstance(function, np.ufunc) or hasattr(function, "_family")):
                self._clashes = parameters.keys() & {"out", "algo"}
        self._family = formula_family(self.__name__)
        self._latest: Trace | None = None
        self._general: tuple[Trace, Scalars] | None = None  # for any values of some scalars
        self._fixed: set[frozenset[int]] = set()  # places of scalars that have failed to vary
        self._repeat: Callable[..., Any] | None = None  # of the arguments, `out` and `algo`

    def __repr__(self) -> str:
        return f"<fused function {self.__name__}>"

    def __get__(self, instance: Any, _owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Pickle by name if this has taken the function's place, as a decorator does."""
        *path, name = getattr(self, "__qualname__", "").split(".")
        scope = getattr(self._function, "__globals__", {})
        for each in path:
            scope = getattr(scope.get(each), "__dict__", {})
        return ".".join([*path, name]) if scope.get(name) is self else (fuse, (self._function,))

    def __call__(self, /, *args: Any, out: Any = None, algo: Any = None, **keywords: Any) -> Any:
        repeat = self._repeat
        if repeat and not keywords and (result := repeat(args, out, algo)) is not None:
            return result
        if self._clashes:
            self.check_keywords(out=out, algo=algo)
        arrays: list[Array] = []
        given: list[Any] = []
        for x in (*args, *keywords.values()) if keywords else args:
            kind: Any = type(x)
            if kind is np.ndarray:
                given.append(ARRAY if x.ndim else operand_of(kind, False))
                arrays.append(x)
            elif kind is Symbol:  # within another fused function
                if out is not None or algo is not None:
                    x._refuse("an inner out= or algo=", "pass it to the outer function")
                return self._function(*args, **keywords)
            elif x is None or constant_kind(x) or isinstance(x, _PLAIN):
                given.append(x)
            elif has_own_arithmetic(x) and not isinstance(x, np.ma.MaskedArray):
                if out is not None:
                    raise TypeError(f"{self.__name__}: out needs plain arrays, got {kind.__name__}")
                return hand_over(
                    Request(self.__name__, None, None, algo), self._function, args, keywords
                )
            elif (array := as_operand(x, self.__name__)) is None:
                given.append(x)
            else:
                given.append(operand_of(kind, array.ndim > 0))
                arrays.append(array)
        before, trace = self._latest, self.trace(given, (*keywords,), arrays)
        result = self.run(trace, arrays, out, algo)
        is_plain = not (trace.returns_tuple or keywords or trace.captured or self._clashes)
        if is_plain and trace is self._latest:
            again = repeater()  # which so compiles in the first call
            if trace is before and all(map(element_of, dtypes := (*map(dtype_of, arrays),))):
                known = self._repeat_of(trace, args, trace.records.get(dtypes))
                self._repeat = functools.partial(again, known)
        return result

    def run(self, trace: Trace, arrays: Sequence[Array], out: Any, algo: Any) -> Any:
        """Compute what a trace has recorded, on the arrays among its arguments."""
        _, _, _, formula, constants, captured, returns_tuple, records = trace
        inputs = *arrays, *captured
        dtypes = (*map(dtype_of, inputs),)
        if (record := records.get(dtypes)) is None and constants:
            record = records[dtypes] = packer(self.__name__, formula, *dtypes)(constants)
        if out is not None and len(formula.results) > 1:
            return self._into_several(formula, record, inputs, out, algo)
        result = self._family.run((record, *inputs), (formula,), out, algo, None)
        return (result,) if returns_tuple and len(formula.results) == 1 else result

    def _repeat_of(self, trace: Trace, args: tuple[Any, ...], record: Array | None) -> Repeat:
        pairs = zip(args, trace.arguments, strict=True)
        models = tuple(np.empty(0, x.dtype) if known is ARRAY else known for x, known in pairs)
        reach = tuple(trace.reach.probes), tuple(trace.reach.values)
        return Repeat(models, *reach, record, (trace.formula,), self._family.run)

    def check_keywords(self, **ours: Any) -> None:
        """Refuse an `out` or `algo` that may be meant for a parameter of that name."""
        for name, value in ours.items():
            if value is not None and name in self._clashes:
                clash = f"{name}= is a keyword of every fused function, and a parameter of this one"
                raise TypeError(f"{self.__name__}: {clash}; pass it by position, or rename it")

    def trace(
        self, arguments: list[Any], keywords: tuple[str, ...] = (), arrays: Sequence[Array] = ()
    ) -> Trace:
        """Run the function on symbols, unless it is proved to do what it did the last time."""
        latest = self._latest
        if latest and latest.reach.is_unchanged():
            alike = keywords == latest.keywords and len(arguments) == len(latest.arguments)
            if alike and all(map(operator.is_, arguments, latest.arguments)):
                return latest
            if alike and (varied := self._varied(latest, arguments)):
                self._latest = varied
                return varied
        else:
            latest = None
        is_known = latest and VALUES.issuperset(map(type, arguments))
        reach = latest.reach if latest and is_known else Reach(self._function, arguments, keywords)
        trace = self._run_on_symbols(arguments, keywords, arrays, reach)
        self._latest = trace if reach.pure and reach.repeatable else None
        return trace

    def _varied(self, latest: Trace, arguments: list[Any]) -> Trace | None:
        """The trace for a call that differs from the latest in scalars, if none decides a step."""
        general = self._general
        if general and (general[0].reach, general[0].keywords) != (latest.reach, latest.keywords):
            general = None
        if not (
            general and len(general[1].arguments) == len(arguments) and general[1].fit(arguments)
        ):
            changed = {i for i, x in enumerate(arguments) if x is not latest.arguments[i]}
            places = frozenset(changed.union(general[1].places if general else ()))
            are_numbers = all(i < len(arguments) and type(arguments[i]) in KINDS for i in places)
            if places in self._fixed or not are_numbers:
                return None
            scalars, general = Scalars(arguments, places), None
            with suppress(Exception):  # if the function itself raises, it will again
                trace = self._run_on_symbols(scalars.arguments, latest.keywords, (), latest.reach)
                general = None if scalars.spoiled else (trace, scalars)
            if not general:
                self._fixed.add(places)
                return None
            self._general = general
        constants = general[1].evaluate(general[0].constants, arguments)
        return general[0]._replace(arguments=arguments, constants=constants, records={})

    def _run_on_symbols(
        self, arguments: list[Any], keywords: tuple[str, ...], arrays: Sequence[Array], reach: Reach
    ) -> Trace:
        tape = Tape(self.__name__, reach.operands if reach.pure else ())
        tape.has_tensors = any(type(x) is Operand and x.is_tensor for x in arguments)
        if reach.asks_type:
            tape.refuse("type() of what may be an array", "write isinstance(x, np.ndarray)")
        returned = self._record(tape, arguments, keywords, () if reach.pure else arrays, reach)
        results = tuple(self._result_nodes(tape, returned))
        tape.open = False
        formula, constants = formula_of(tuple(tape.nodes), results), tuple(tape.constants)
        if not formula.is_elementwise:  # an element may be read after another's result is written
            self._family.in_place.clear()
        recorded = formula, constants, tuple(tape.captured), _is_several(returned)
        return Trace(arguments, keywords, reach, *recorded, {})

    def _record(
        self,
        tape: Tape,
        arguments: list[Any],
        keywords: tuple[str, ...],
        arrays: Sequence[Array],
        reach: Reach,
    ) -> Any:
        """What the function returns. `arrays` are the arguments, if it may know them otherwise."""
        values = [tape.add(Node("input"), x) if type(x) is Operand else x for x in arguments]
        places = [i for i, x in enumerate(arguments) if type(x) is Operand]
        first: dict[int, Any] = {}
        for place, array in zip(places, arrays, strict=False):  # for `x is y`
            values[place] = first.setdefault(id(array), values[place])
        shared = [x for x in arrays if any(np.may_share_memory(x, y) for y in reach.arrays)]
        before, split = [x.tobytes() for x in shared], len(values) - len(keywords)
        # An operator on captured arrays has to run, even if the whole is only being explained.
        explaining = current_settings().explaining
        with changed_settings(explaining=False) if explaining else nullcontext():
            named = dict(zip(keywords, values[split:], strict=True))
            returned = self._function(*values[:split], **named)
        if tape.refusal:
            raise tape.refusal
        if before != [x.tobytes() for x in shared]:
            tape.refuse("changing an argument under another name", "call it with out=")
        return returned

    def _result_nodes(self, tape: Tape, returned: Any) -> Iterator[int]:
        for x in returned if _is_several(returned) and returned else [returned]:
            if not (issubclass(type(x), Symbol | np.ndarray) or constant_kind(x)):
                expected = "expected an array or a tuple of arrays"
                raise TypeError(f"{self.__name__}: the function returned {x!r}, {expected}")
            index = tape.symbol_of(x)._index
            is_leaf = not tape.nodes[index].arguments
            yield tape.add(Node("copy", (index,)), ARRAY)._index if is_leaf else index

    def _into_several(self, formula: Formula, record: Any, inputs: Any, out: Any, algo: Any) -> Any:
        """Write straight into all of `out` if that is safe, and else through new arrays."""
        op, count = self.__name__, len(formula.results)
        if not isinstance(out, tuple):
            raise TypeError(f"{op}: out must be a tuple of {count} arrays, one for each result")
        if len(out) != count:
            raise ValueError(f"{op}: out has {len(out)} arrays, expected {count}")
        _, dtypes = typing_of(op, formula, [x.dtype for x in inputs])
        if direct := formula.is_elementwise:
            shapes = [broadcast(op, [x.shape for x in inputs])] * count
        else:
            shapes = [*map(shapes_of(op, formula.nodes, inputs).__getitem__, formula.results)]
        targets: list[Any] = [x if x is None else as_out(x, op) for x in out]
        for i, (target, shape, dtype) in enumerate(zip(targets, shapes, dtypes, strict=True)):
            if target is not None and not target.flags.writeable:
                raise ValueError(f"{op}: out is read-only")
            direct &= result_for(op, shape, dtype, target).in_out and not (
                any(np.may_share_memory(x, target) and not same_view(x, target) for x in inputs)
                or any(np.may_share_memory(x, target) for x in targets[:i])
            )
        if direct:
            self._family.run((record, *inputs, *targets), (formula,), None, algo, None)
            return out
        results = self._family.run((record, *inputs), (formula,), None, algo, None)
        for target, result in zip(targets, results, strict=True):
            if target is not None:
                np.copyto(target, result, "unsafe")
        return tuple(new if own is None else own for own, new in zip(out, results, strict=True))


@public
def fuse(function: Callable[..., Any]) -> Fused:
    """Turn a function of arrays and scalars into vector loops, without NumPy's temporaries.

    The function may use arithmetic, comparisons, `& | ^ ~`, `astype`, our elementwise operators,
    NumPy's common ufuncs, reductions such as `sum` and `argmin`, slices, `None`, `.T` and
    `reshape`. It gives what the plain function gives. Anything that cannot be fused raises
    `TypeError` and says what to write instead.

    Parameters
    ----------
    function : callable
        Returns an array or a tuple of arrays.

    Returns
    -------
    callable
        It takes the same arguments, and `out` (a tuple, for several results) and `algo`. Without
        views and reductions, every result has the shape of all the arrays broadcast together, and
        a function of one argument also serves as the `activation` of `linear`. `explain` shows the
        passes over memory, and the bytes that fusion saves.

    Notes
    -----
    Each step has NumPy's dtype and is rounded as if it ran alone, except that float16 and bfloat16
    stay float32 until the end. Reductions have the accuracy of our own. A new value for a scalar
    compiles nothing.

    Examples
    --------
    >>> @ck.fuse
    ... def leaky(x, slope):
    ...     return ck.where(x > 0, x, slope * x)
    >>> leaky(np.float32([-2, 3]), 0.25)
    array([-0.5,  3. ], dtype=float32)
    >>> nearest = ck.fuse(lambda a, b: ((a[:, None] - b) ** 2).sum(-1).argmin(1))
    >>> nearest(np.array([[0.0, 1], [5, 5]]), np.array([[4.0, 4], [0, 0]]))
    array([1, 0])
    """
    if not callable(function):
        raise TypeError(f"fuse: expected a function, got {type(function).__name__}")
    return function if isinstance(function, Fused) else Fused(function)
