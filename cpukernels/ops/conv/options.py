"""Strides, padding, dilation and groups: from what users write to one number for each axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpukernels.runtime.options import flag, whole_number

LARGEST = 2**31 - 1  # of any option, so that no position overflows

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


def whole(op: str, name: str, value: Any, depth: int = 2) -> Any:
    """`value` as an int or tuples of ints, so that neither 1.0 nor True is remembered as 1."""
    if type(value) is int:
        return value
    if isinstance(value, np.ndarray) and value.size <= 6:
        value = value.tolist()
    if depth and isinstance(value, tuple | list):
        if len(value) > 3:
            raise ValueError(f"{op}: {name} has {len(value)} items, expected one for each axis")
        return tuple([whole(op, name, each, depth - 1) for each in value])
    return whole_number(op, name, value, "made of integers")


def frozen(
    op: str, stride: Any, padding: Any, dilation: Any, groups: Any, channels_last: Any
) -> tuple[Any, ...]:
    """The options that all convolutions have, hashable and with their types checked."""
    return (
        stride if type(stride) is int else whole(op, "stride", stride, 1),
        padding if isinstance(padding, str) else whole(op, "padding", padding),
        dilation if type(dilation) is int else whole(op, "dilation", dilation, 1),
        groups if type(groups) is int else whole(op, "groups", groups, 0),
        flag(op, "channels_last", channels_last),
    )


def _spread(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, rank):
        hint = f"; one (before, after) pair is [{value}]" * (name == "padding" and rank == 1)
        raise ValueError(f"{name} {value} has {len(values)} items, expected 1 or {rank}{hint}")
    return values * (rank // len(values))


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """One number for each of `rank` axes."""
    values = _spread(name, value, rank)
    if not all(least <= each <= LARGEST for each in values):
        shown = value if all(abs(each) < 2**64 for each in values) else "a huge number"
        raise ValueError(f"{name} must be from {least} to {LARGEST}, got {shown}")
    return values


def pad_pairs(padding: Any, same: Sequence[int]) -> list[tuple[int, ...]]:
    """(before, after) for each axis. `same` holds the totals that "same" stands for."""
    if padding == "same":
        return [(max(total, 0) // 2, total - max(total, 0) // 2) for total in same]
    if isinstance(padding, str) and padding != "valid":
        raise ValueError(f"padding must be 'valid', 'same' or numbers, got {padding!r}")
    axes = _spread("padding", 0 if padding == "valid" else padding, len(same))
    if any(isinstance(each, tuple) and len(each) != 2 for each in axes):
        raise ValueError("padding must hold one number or one (before, after) pair for each axis")
    return [per_axis("padding", each, 2, least=0) for each in axes]
