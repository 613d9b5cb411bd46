"""Random sizes, dtypes and arrays, with the strides that users' programs really make."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from cpukernels.runtime.arrays import Array
from cpukernels.runtime.dtypes import dtype_named

T = TypeVar("T")

SIZES = 100, 4_000_000  # elements in a call's main array; each power of ten is as likely
FLOATS = {"float32": 12, "float64": 4, "float16": 1, "bfloat16": 1}
NUMBERS = FLOATS | {"int64": 2, "int32": 2, "uint8": 1}
_RANKS = {1: 4, 2: 8, 3: 4, 4: 3, 5: 1, 8: 1}
_ORDERS = {"C": 10, "transposed": 3, "cut": 2, "stepped": 1, "reversed": 1, "broadcast": 1}


class Draw:
    """The random choices for one call."""

    def __init__(self, *seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.size = self.between(*SIZES)
        self.dtype = self.weighted(FLOATS)

    def weighted(self, odds: Mapping[T, int]) -> T:
        return self.one_of(*(choice for choice, count in odds.items() for _ in range(count)))

    def one_of(self, *choices: T) -> T:
        return choices[self.rng.integers(len(choices))]

    def one_in(self, count: int) -> bool:
        return not self.rng.integers(count)

    def between(self, low: int, high: int) -> int:
        """Draw a whole number whose logarithm is uniform."""
        return int(math.exp(self.rng.uniform(math.log(low), math.log(max(high, low) + 1))))

    def shape(self, rank: int = 0, size: int = 0) -> tuple[int, ...]:
        """Share out about `size` elements among the axes, often very unevenly."""
        shares = self.rng.dirichlet(np.ones(rank or self.weighted(_RANKS)))
        lengths, left = [], float(size or self.size)
        for i in np.argsort(shares):
            lengths.append(max(round(min((size or self.size) ** shares[i], left)), 1))
            left /= lengths[-1]
        lengths[-1] = max(round(lengths[-1] * left), 1)
        return tuple(self.rng.permutation(lengths).tolist())

    def axis(self, x: Array) -> int:
        return int(self.rng.integers(x.ndim))

    def axes(self, x: Array) -> Any:
        """Draw the `axis` of a reduction: none, one or two."""
        pair = tuple(sorted(self.rng.permutation(x.ndim)[:2].tolist()))
        return self.one_of(None, self.axis(x), self.axis(x), -1, pair)

    def ids(self, limit: int, *shape: int) -> Array:
        return self.rng.integers(0, limit, shape)

    def dense(self, *shape: int, dtype: str = "", low: float = -2, high: float = 2) -> Array:
        """Draw uniform values in C order. Integers are from 1 to 100."""
        kind = dtype_named(dtype or self.dtype)
        if kind.kind == "b":
            return self.rng.random(shape) < self.one_of(0.001, 0.5, 0.5, 0.999)
        if kind.kind in "iu":
            return self.rng.integers(1, 101, shape, kind)
        return self.rng.uniform(low, high, shape).astype(kind)

    def array(self, *shape: int, **values: Any) -> Array:
        """Draw an array with any strides. Without a shape, it has about `size` elements."""
        shape = shape or self.shape()
        axis = self.one_of(len(shape) - 1, int(self.rng.integers(len(shape))))
        before, n = (slice(None),) * axis, shape[axis]

        def with_length(length: int) -> Array:
            return self.dense(*shape[:axis], length, *shape[axis + 1 :], **values)

        match self.weighted(_ORDERS):
            case "transposed":
                order = self.rng.permutation(len(shape))
                return self.dense(*np.take(shape, order), **values).transpose(np.argsort(order))
            case "cut":
                return with_length(n + 3)[*before, 1:-2]
            case "stepped":
                return with_length(2 * n)[*before, ::2]
            case "reversed":
                return with_length(n)[*before, ::-1]
            case "broadcast" if len(shape) > 1:
                return np.broadcast_to(with_length(1), shape)
        return with_length(n)

    def beside(self, x: Array, **values: Any) -> Array:
        """Draw an operand that broadcasts against `x`."""
        some = [self.one_of(1, n) for n in x.shape]
        return self.array(*self.one_of(x.shape, x.shape, x.shape[-1:], tuple(some)), **values)
