"""Attention as the algorithms see it, and the checks of arguments that its operators share."""

import math
from typing import Any, NamedTuple

from cpukernels.ops.attention.growing import bucket
from cpukernels.runtime.arrays import Array, Result, element_of
from cpukernels.runtime.options import flag, real_number, whole_between
from cpukernels.simd import ELEMENTS, size_of

UNBOUNDED = 1 << 61  # keys on one side of a query; more than any array holds
_SMALLEST, _LARGEST = 2.0**-126, 2.0**126  # of a softcap: it and its reciprocal are normal float32s


class Operand(NamedTuple):
    """What a plan knows of an array. Its strides arrive with each call."""

    element: str
    shape: tuple[int, ...]
    has_contiguous_rows: bool = True


def operand(x: Array) -> Operand:
    """For an array whose dtype has been checked."""
    return Operand(element_of(x.dtype) or "", x.shape, x.strides[-1:] == (x.itemsize,))


class Scoring(NamedTuple):
    """How a dot product becomes a score, and how far a query sees on each side of itself."""

    scale: float | None
    softcap: float = 0.0  # 0 for none
    left: int = UNBOUNDED
    right: int = UNBOUNDED


class Attention(NamedTuple):
    """`softmax(scores(q, k) + mask) @ v`. The last query's position is the last key's."""

    results: tuple[Result, ...]
    batch: tuple[int, ...]
    heads: int
    kv_heads: int
    queries: int
    keys: int  # only for `explain`: a plan serves all lengths with the same `capacity`
    capacity: int
    scoring: Scoring
    q: Operand
    k: Operand
    v: Operand
    out: Operand
    mask: Operand | None = None
    rotary: Operand | None = None  # further columns of `k`
    page_size: int = 0  # if not 0, the first axis of `k` and `v` runs over pages
    exotic: bool = False

    @property
    def element(self) -> str:
        """Of the arithmetic."""
        return ELEMENTS[self.out.element].register

    @property
    def items(self) -> int:
        return math.prod(self.batch)

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // max(self.kv_heads, 1)

    @property
    def widths(self) -> int:
        """Multiplications for each pair of a query and a key."""
        return self.q.shape[-1] + self.v.shape[-1]

    @property
    def key_bytes(self) -> int:
        """Of one key with its value."""
        stored = (self.k, self.v, self.rotary) if self.rotary else (self.k, self.v)
        return sum(each.shape[-1] * size_of(each.element) for each in stored)

    @property
    def typical_keys(self) -> int:
        """For costs: a length in the middle of those that the plan serves."""
        return max(self.capacity * 3 // 4, min(self.queries, self.capacity))

    def reach(self, keys: int) -> int:
        """How many of so many keys some query can see."""
        return min(keys, self.queries + self.scoring.left)

    def pairs(self, keys: int) -> int:
        """Pairs of a query and a key within the window, in one head."""

        def at_most(distance: int) -> int:
            """Pairs whose key lies at most so far after the query: a sum of clamped ramps."""
            ends = keys + distance, keys + distance - self.queries
            ramps = (max(n, 0) * (n + 1) - max(n - keys, 0) * (n - keys + 1) for n in ends)
            return (next(ramps) - next(ramps)) // 2

        return at_most(self.scoring.right) - at_most(-self.scoring.left - 1)

    @property
    def flops(self) -> int:
        return 2 * self.items * self.heads * self.pairs(self.keys) * self.widths

    @property
    def bytes(self) -> int:
        whole = (each for each in (self.q, self.out, self.mask) if each)
        cache = self.items * self.kv_heads * self.reach(self.keys) * self.key_bytes
        return cache + sum(math.prod(each.shape) * size_of(each.element) for each in whole)


def dense_problem(
    result: Result, scoring: Scoring, q: Operand, k: Operand, v: Operand, **others: Any
) -> Attention:
    """For operands whose shapes have been checked. Without an axis of heads there is one head."""
    heads, kv_heads = ((1, *each.shape)[-3] for each in (q, k))
    out = Operand(element_of(result.dtype) or "", result.shape)
    sizes = result.shape[:-3], heads, kv_heads, q.shape[-2], k.shape[-2], bucket(k.shape[-2])
    return Attention((result,), *sizes, scoring, q, k, v, out, **others)


def match_axes(op: str, **arrays: tuple[Array, str]) -> dict[str, int]:
    """Check arrays against axis names, such as "B H L D", and return the length of each name."""
    lengths: dict[str, tuple[int, str]] = {}
    for name, (x, pattern) in arrays.items():
        axes = pattern.split()
        problem = f"{op}: {name} has shape {x.shape}, expected ({', '.join(axes)})"
        if x.ndim != len(axes):
            raise ValueError(problem)
        for axis, length in zip(axes, x.shape, strict=True):
            expected, source = lengths.setdefault(axis, (length, name))
            if length != expected:
                raise ValueError(f"{problem} with {axis} = {expected} as in {source}")
    return {axis: length for axis, (length, _) in lengths.items()}


def check_groups(op: str, heads: int, kv_heads: int) -> None:
    """Raise unless each key head serves the same number of query heads."""
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"{op}: q has {heads} heads, expected a multiple of the keys' {kv_heads}")


def _reach(op: str, keys: Any, least: int) -> int:
    return min(whole_between(op, "window", keys, least), UNBOUNDED)


def scoring_of(op: str, causal: Any, scale: Any, window: Any, softcap: Any) -> tuple[Any, ...]:
    """The fields of a `Scoring`. Each call checks them, since `True == 1 == 1.0` in a key."""
    left = right = UNBOUNDED
    if isinstance(window, tuple | list):
        if len(window) != 2:
            raise ValueError(f"{op}: window must be n or (left, right), got {len(window)} items")
        left, right = (UNBOUNDED if side is None else _reach(op, side, 0) for side in window)
    elif window is not None:
        left, right = _reach(op, window, 1) - 1, 0
    if scale is not None:
        scale = real_number(op, "scale", scale)
    if softcap is not None:
        softcap = real_number(op, "softcap", softcap)
        if not _SMALLEST <= softcap <= _LARGEST:
            raise ValueError(f"{op}: softcap must be from 2**-126 to 2**126, got {softcap}")
    return scale, softcap or 0.0, left, 0 if flag(op, "causal", causal) else right


# By `causal`, without other options: a decoding step has no time for the checks.
USUAL_SCORING = tuple(scoring_of("attention", causal, None, None, None) for causal in (False, True))
