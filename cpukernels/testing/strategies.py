"""The hypothesis strategies that all families share, and `Draw`, which makes a call of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cpukernels.runtime.arrays import ABSENT, Array
from cpukernels.testing.floats import finfo, is_float, wide
from cpukernels.testing.memory import ARRANGEMENTS, ORDINARY, contiguous

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    error.add_note("calls and check need it: pip install 'cpukernels[testing]'")
    raise

Shape = tuple[int, ...]

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0)

_EDGES = sorted({n + step for n in (2, 4, 6, 8, 12, 16, 32, 64, 128, 256) for step in (-1, 0, 1)})
_seeds = st.integers(0, 2**16)

arrangements = st.sampled_from(list(ARRANGEMENTS.values()))


def sizes(low: int = 0, high: int = 130) -> st.SearchStrategy[int]:
    """Lengths, often right at or beside a multiple of a vector or a tile."""
    edges = [n for n in (0, *_EDGES) if low <= n <= high] or [low]
    return st.sampled_from(edges) | st.integers(low, high)


def random_values(shape: Any, dtype: Any, seed: int = 0) -> Array:
    """Normal floats, or integers over their whole range."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.2)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return np.asarray(rng.integers(info.min, info.max, shape, dtype, endpoint=True))
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def _clipped(values: Any, dtype: Any) -> Array:
    largest = float(finfo(dtype).max)
    return np.array(np.clip(values, -largest, largest), np.float64).astype(dtype)


@st.composite
def hard_values(draw: st.DrawFn, shape: Any, dtype: Any) -> Array:
    """Finite floats of the kinds on which textbook formulas fail."""
    x = random_values(shape, np.float64, draw(_seeds))
    match draw(st.sampled_from(["normal", "ties", "large", "offset", "constant", "outlier"])):
        case "ties":
            x = np.rint(x)
        case "large":  # `exp` overflows
            x = 100 * x
        case "offset":  # a variance from the sum of squares cancels; a maximum is not 0
            x = x + draw(st.sampled_from([1000, -1000]))
        case "constant":  # rounding errors all fall the same way
            x[...] = 0.1
        case "outlier":  # a running sum loses what follows it
            x[...] = 1
            x.flat[:1] = 2 / float(finfo(dtype).eps)
    return _clipped(x, dtype)


@st.composite
def floats(draw: st.DrawFn, shape: Any, dtype: Any) -> Array:
    """Finite values of one magnitude or many, anywhere in the range, perhaps far from 0."""
    info, rng = finfo(dtype), np.random.default_rng(draw(_seeds))
    low, high = info.minexp - info.nmant, info.maxexp
    edges = [low, low + 5, info.minexp, low // 2, info.minexp // 2, 0, 3, high // 2, high - 2]
    exponent = draw(st.sampled_from(edges) | st.integers(low, high))
    exponents = exponent - rng.integers(0, draw(st.sampled_from([1, 1, 8, high - low])), shape)
    values = rng.standard_normal(shape) + draw(st.sampled_from([0, 0, 1000]))
    return _clipped(np.ldexp(wide(values), exponents), dtype)


def _sprinkle(draw: st.DrawFn, values: Array, special: Sequence[float]) -> None:
    if values.size and values.dtype.kind not in "biu":
        for value in draw(st.lists(st.sampled_from(special), max_size=3)):
            values.flat[draw(st.integers(0, values.size - 1))] = value


@st.composite
def arrays(draw: st.DrawFn, shape: Any, dtype: Any, *, special: bool = False) -> Array:
    """An array in any arrangement in memory; with `special`, a few values are NaN, inf or zero."""
    values = random_values(shape, dtype, draw(_seeds))
    if special:
        _sprinkle(draw, values, SPECIAL)
    return draw(arrangements)(values)


@st.composite
def broadcasting_to(draw: st.DrawFn, shape: Shape) -> Shape:
    """A shape that broadcasts to `shape`."""
    kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
    return tuple(1 if draw(st.integers(0, 3)) == 3 else extent for extent in kept)


@dataclass
class Draw:
    """Draws the parts of one call, within the limits that `calls` documents."""

    draw: st.DrawFn
    defaults: Mapping[str, Any]  # of the operator
    ndim: int
    dtype: Any
    min_side: int
    max_side: int | None
    contiguous: bool
    broadcast: bool
    special: bool
    extreme: bool
    keywords: Collection[str]  # the options to draw
    plain: Collection[str]  # those of them that are never None or a tuple
    fixed: Mapping[str, Any]
    options: dict[str, Any] = field(default_factory=dict)  # as drawn so far

    def pick(self, *choices: Any) -> Any:
        """One of the choices. A function stands for its result, and runs only if it is picked."""
        choice = self.draw(st.sampled_from(choices))
        return choice() if callable(choice) else choice

    def option(self, name: str, *plain: Any, more: Sequence[Any] = ()) -> Any:
        """Pick an option and note it, unless it is fixed or must keep its default."""
        default = self.defaults[name]
        if name in self.fixed:
            value = self.fixed[name]
        elif default is ABSENT or name in self.keywords:
            rest = [] if name in self.plain else [*[None] * (default is None), *more]
            value = self.pick(*plain, *rest)
        else:
            return default
        self.options[name] = value
        return value

    def flag(self, name: str) -> bool:
        """An option that is True or False."""
        return self.option(name, False, True)

    def axis(self, *, several: bool = False) -> Any:
        """The option `axis`. With `several`, it may be a tuple."""

        def some() -> Shape:
            order = self.draw(st.permutations(range(self.ndim)))
            return tuple(order[: self.integer(1, self.ndim)])

        return self.option("axis", *range(-self.ndim, self.ndim), more=[some] * several)

    def integer(self, low: int, high: int) -> int:
        """From `low` to `high`, inclusive."""
        return self.draw(st.integers(low, high))

    def side(self, usual: int = 130, least: int = 0) -> int:
        """The length of a long axis: up to `max_side`, or else to `usual`."""
        low = max(least, self.min_side)
        return self.draw(sizes(low, max(low, self.max_side or usual)))

    def few(self, most: int = 3, least: int = 0) -> int:
        """The length of a short axis, which `max_side` does not raise."""
        low = max(least, min(self.min_side, most))
        return self.draw(sizes(low, max(low, min(most, self.max_side or most))))

    def batch(self, ndim: int) -> Shape:
        """So many short axes."""
        return tuple(self.few() for _ in range(ndim))

    def shape(self, least: int = 0) -> Shape:
        """`ndim` axes, of which one is long."""
        short = [self.few(70 if self.ndim == 2 else 9, least) for _ in range(self.ndim - 1)]
        short.insert(len(short) - self.integer(0, len(short)), self.side(300, least))
        return tuple(short)

    def beside(self, shape: Shape) -> Shape:
        """`shape` or, if operands may broadcast, one that broadcasts to it."""
        return self.draw(broadcasting_to(shape)) if self.broadcast else shape

    def arranged(self, values: Array) -> Array:
        """A copy with any strides."""
        return (contiguous if self.contiguous else self.draw(st.sampled_from(ORDINARY)))(values)

    def tame(self, shape: Shape, dtype: Any = None) -> Array:
        """An array of `random_values`."""
        return self.arranged(random_values(shape, dtype or self.dtype, self.draw(_seeds)))

    def array(self, shape: Shape, special: Sequence[float] = SPECIAL) -> Array:
        """An array that may hold hard values, and a few `special` ones."""
        if not (is_float(self.dtype) and (self.special or self.extreme)):
            return self.tame(shape)
        values = self.draw((floats if self.extreme else hard_values)(shape, self.dtype))
        if self.special and special and self.pick(False, True):
            _sprinkle(self.draw, values, special)
        return self.arranged(values)

    def indices(self, shape: Shape, n: int) -> Array:
        """Indices into an axis of `n`. Negative ones count as special values."""
        low = -n if self.special and self.pick(False, True) else 0
        return self.arranged(np.random.default_rng(self.draw(_seeds)).integers(low, n, shape))
