"""Call sites, and the way that a new call takes: through the very operator, with the GIL.

That also serves a fault, such as an index out of range, a profile, and whatever has no entry.
"""

import ctypes
import inspect
import itertools
import pickle
import struct
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.settings import SETTINGS, current_settings
from cpukernels.jit import frames
from cpukernels.jit.compiled import freeze, records
from cpukernels.jit.frames import FIRST_ARGUMENT, Call, Kind, function_of, leaves
from cpukernels.jit.operators import new_meminfo
from cpukernels.nopython import mirror
from cpukernels.nopython import table as tables
from cpukernels.nopython.entries import (
    Launched,
    Located,
    address_of,
    bind,
    conversions,
    owner_of,
    watching,
)
from cpukernels.nopython.results import call, names_of, scalar
from cpukernels.nopython.table import FRAME_ADDRESS, Entry, Extent, table
from cpukernels.nopython.weights import keep
from cpukernels.ops.elementwise.fusion import Fused
from cpukernels.ops.elementwise.table import Elementwise
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.pool import pool

# Besides the elementwise operators, those whose Python neither reads an array that their launch
# takes nor touches its result. Watching a call cannot tell that, so only these get entries.
_ONLY_LAUNCHES = """matmul linear grouped_linear moe moe_route conv1d conv2d conv3d conv_transpose2d
    attention paged_attention paged_append mla_attention rope layer_norm rms_norm group_norm
    batch_norm softmax log_softmax logsumexp sum prod mean var std max min argmax argmin cumsum sort
    argsort topk take take_along_axis scatter scatter_along_axis segment_reduce transpose
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool2d
    interpolate cross_entropy gaussian_blur box_blur greyscale"""
REPEATABLE = frozenset(_ONLY_LAUNCHES.split())


class Place(NamedTuple):
    """An argument or a result that is no tuple, and its first word in the frame."""

    kind: Kind
    word: int
    name: str = ""


def _places(named: Any, start: int, size: Callable[[Kind], int]) -> tuple[list[Place], int]:
    """Lay kinds out from a word on. Give their places, and the words that they take."""
    pairs = [(leaf, name) for kind, name in named for leaf in leaves([kind])]
    words = list(itertools.accumulate((size(leaf) for leaf, _ in pairs), initial=start))
    places = [Place(leaf, word, name) for (leaf, name), word in zip(pairs, words, strict=False)]
    return places, words[-1] - start


def _is_index(place: Place) -> bool:
    """Whether it is an integer that the operator turns into an array, and so may go as one."""
    return place.name == "indices" and place.kind.form == "scalar" and place.kind.dtype.kind == "i"


def _operands(function: Any, places: Sequence[Place]) -> list[Place]:
    """An elementwise operator's scalars in order, unless the value of one may decide its code."""
    scalars = [each for each in places if each.kind.form == "scalar"]
    if isinstance(function, Fused) or not isinstance(function._family, Elementwise):
        return []
    is_plain = all(x.name not in ("condition", "mask") and x.kind.dtype != "u8" for x in scalars)
    order = [*inspect.signature(function).parameters].index
    is_free = is_plain and function.__name__ != "power"
    return sorted(scalars, key=lambda each: order(each.name)) if is_free else []


def _array_at(address: int, kind: Kind, axes: Sequence[int]) -> Array:
    """A view of the caller's memory, which nothing may keep beyond the call."""
    interface = {"version": 3, "typestr": kind.dtype.str, "data": (address, not kind.writeable)}
    interface |= {"shape": tuple(axes[: kind.ndim]), "strides": tuple(axes[kind.ndim :])}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _read(place: Place, frame: Any) -> Any:
    """An argument as a Python object."""
    kind, word, _ = place
    match kind.form:
        case "array":
            return _array_at(frame[word], kind, frame[word + 1 : word + 1 + 2 * kind.ndim])
        case "scalar" if _is_index(place):
            return _array_at(ctypes.addressof(frame) + 8 * word, Kind("array", np.dtype("i8")), ())
        case "scalar":
            code = "d" if kind.dtype.kind == "f" else "q"
            return scalar(kind.dtype, *struct.unpack_from(code, frame, 8 * word))
        case "weight":
            return ctypes.cast(frame[word], ctypes.py_object).value
        case "function":
            return function_of(kind)
    return kind.value


def _nested(kinds: Sequence[Kind], values: Iterator[Any]) -> tuple[Any, ...]:
    return tuple([_nested(x.value, values) if x.form == "tuple" else next(values) for x in kinds])


def _checked(op: str, kind: Kind, result: Any, given: dict[int, Located]) -> Iterator[Array]:
    """The arrays of a result, which must have the type that the caller was compiled for."""
    if kind.form == "tuple" and isinstance(result, tuple) and len(result) == len(kind.value):
        for each in zip(kind.value, result, strict=True):
            yield from _checked(op, *each, given)
    elif kind.form != "argument" and not (result is None and kind == frames.NOTHING):
        x = np.asarray(None if isinstance(result, tuple) else result)
        if kind.form not in ("array", "scalar") or (x.dtype, x.ndim) != (kind.dtype, kind.ndim):
            came = f"{type(result).__name__} ({x.dtype}, {x.ndim} axes)"
            expected = f"{kind.form} ({kind.dtype}, {kind.ndim} axes)"
            raise TypeError(
                f"{op}: the result is a {came}, but its @njit caller was compiled for a {expected}."
                " Pass constants for the options that decide this; if the caller is cached, delete"
                " its __pycache__"
            )
        is_own = x.flags.writeable and id(owner_of(x)) not in given
        yield x if is_own and (x.flags.c_contiguous or kind.layout != "C") else x.copy()


def _without_frames(error: BaseException) -> BaseException:
    """Cut what leads from an exception to arrays on the caller's memory."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)


class Site:
    """All calls with one description. It lives as long as the process, as compiled code does."""

    def __init__(self, described: Call) -> None:
        self._call, self._function = described, function_of(described.function)
        names = names_of(self._function, len(described.arguments), described.keywords)
        named = zip(described.arguments, names, strict=True)
        self._places, words = _places(named, FIRST_ARGUMENT, frames.argument_words)
        self._start = FIRST_ARGUMENT + words  # of the results
        results, size = _places([(described.result, "")], self._start, frames.result_words)
        self._results = [each for each in results if frames.result_words(each.kind)]
        self._frame = ctypes.c_int64 * (self._start + size)
        self._operands = _operands(self._function, self._places)

        arrays = [each for each in self._places if each.kind.form == "array"]
        family, op = getattr(self._function, "_family", None), self._function.__name__
        is_known = isinstance(self._function, Fused) or isinstance(family, Elementwise)
        fits = words <= tables.MOST_WORDS and len(arrays) <= tables.MOST_ARRAYS
        self._repeats = fits and (is_known or op in REPEATABLE)
        masks, extents = [-1] * words * self._repeats, []
        for place in self._places if self._repeats else ():
            if (
                place.kind.form in ("array", "weight")
                or _is_index(place)
                or place in self._operands
            ):
                masks[place.word - FIRST_ARGUMENT] = 0  # an address, or a value that no plan reads
        if self._repeats and len(arrays) > 1:  # a plan may depend on how they overlap
            extents = [Extent(x.word, x.kind.ndim, x.kind.dtype.itemsize) for x in arrays]
        self._serving = self._serve
        header = table.header(self._serving, len(masks), size, len(extents), described.in_prange)
        self.words = array("q", freeze((header, *masks, *extents))[1])

    def _serve(self, request: bytes) -> int:
        """Serve a request of `table.py`. In `prange`, a call keeps to its own thread."""
        frame_address, is_worker, may_retry, cell, *key = array("q", request)
        frame = self._frame.from_address(frame_address)
        settings = mirror.latest_settings() if is_worker else current_settings()
        number = mirror.number_of(settings)
        if may_retry and key[tables.SETTINGS] != number:
            mirror.refresh()
            return tables.RETRY
        is_current = key[tables.SETTINGS] == number != mirror.UNKNOWN
        token = SETTINGS.set(settings if key[tables.POOL_THREADS] else replace(settings, threads=1))
        try:
            self._run(frame, cell, key if self._repeats and is_current else None)
        except BaseException as error:
            frames.pending[thread := threading.get_ident()] = _without_frames(error)
            if self._call.in_prange and frame[frames.FAILURE]:
                ctypes.c_int64.from_address(frame[frames.FAILURE]).value = thread
                return frames.ABORT
            if is_worker:
                raise  # to be printed, since no caller is known
            return frames.RAISE
        finally:
            SETTINGS.reset(token)
            mirror.refresh()
        return frames.DONE

    def _run(self, frame: Any, cell: int, key: list[int] | None) -> None:
        values, given = (
            {place: _read(place, frame) for place in self._places if place.kind.dtype is not None},
            {},
        )
        for (kind, word, _), x in values.items():
            if type(x) is np.ndarray:
                binding = (word, 0) if kind.form == "array" else (FRAME_ADDRESS, 8 * word)
                given[id(x)] = Located(x, *binding)
        flat = (values[x] if x in values else _read(x, frame) for x in self._places)
        arguments = _nested(self._call.arguments, flat)
        with watching(given) as launches:
            returned = call(self._function, arguments, self._call.keywords)
        results = list(_checked(self._function.__name__, self._call.result, returned, given))
        located = [_write(x, each, frame) for x, each in zip(self._results, results, strict=True)]
        is_current = key and key[tables.POOL_THREADS] in (0, pool.threads)
        if (
            key
            and is_current
            and len(launches) == 1
            and all(map(_repeats, (self._function, *arguments)))
        ):
            self._add_entry(cell, key, frame[self._start :], launches[0], values, given, located)
        for (kind, word, _), x in zip(self._results, results, strict=True):
            if kind.form == "array":  # last, since an exception would leak it
                frame[word] = new_meminfo(frame[word + 1], x)

    def _add_entry(
        self,
        cell: int,
        key: list[int],
        result_words: list[int],
        launch: Launched,
        values: dict[Place, Any],
        given: dict[int, Located],
        results: list[Located],
    ) -> None:
        out = [x for place, x in values.items() if place.name == "out"]
        bound = bind(launch, given, out, results)
        scalars = [(x.word, values[x]) for x in self._operands]
        converted = conversions(launch, scalars) if scalars else []
        launch.arrays.clear()
        if bound is None or converted is None:
            return
        constants = [x for each in bound.constants if (x := each()) is not None]
        overlaps = key[tables.KEY_ARGUMENTS + self._start - FIRST_ARGUMENT :]
        # After marks, Python starts again, so the launch must not have changed an input.
        if len(constants) < len(bound.constants) or (bound.marks and any(overlaps)):
            return
        if constants:  # they belong to a weight
            weights = [x for place, x in values.items() if place.kind.form == "weight"]
            if not weights:
                return
            keep(weights[0], constants)
        if converted:
            bound.bindings[0] = tables.CONSTANTS, 0
        new = [(x.word - 1, x.array.nbytes) for x in results if x.word != FRAME_ADDRESS]
        entry = Entry(len(new), len(bound.bindings), len(converted), bound.marks)
        parts = entry, key, result_words, *new, *bound.bindings, records(converted)
        words = array("q", itertools.chain(*parts))
        words.frombytes(launch.program)
        table.add(cell, array("q", key).tobytes(), words, (launch.keeper, bound.copies))


def _repeats(x: Any) -> bool:
    """False for a fused function that may do something else the next time."""
    return not isinstance(x, Fused) or x._latest is not None


def _write(place: Place, x: Array, frame: Any) -> Located:
    """Put a result in the frame, but for an array's meminfo."""
    kind, word, _ = place
    if kind.form == "scalar":
        ctypes.memmove(ctypes.addressof(frame) + 8 * word, x.tobytes(), x.nbytes)
        return Located(x, FRAME_ADDRESS, 8 * word)
    frame[word + 1 : word + 2 + 2 * x.ndim] = address_of(x), *x.shape, *x.strides
    return Located(x, word + 1)


_sites: dict[Call, Site] = {}


def site_address(description: bytes) -> int:
    """Make or find the site for a pickled `Call`. Cached `@njit` code calls this by its name."""
    described = pickle.loads(description)
    if described.version != frames.VERSION:
        raise RuntimeError("a cached @njit function is for another cpukernels: delete __pycache__")
    if described not in _sites:
        _sites.setdefault(described, Site(described))
    return tables.address(_sites[described].words)
