"""Gather, scatter and segment reductions. To learn how they work, read `plan.py` first."""

from cpukernels.ops.index.api import (
    compress,
    scatter,
    scatter_along_axis,
    segment_reduce,
    take,
    take_along_axis,
)

__all__ = ["compress", "scatter", "scatter_along_axis", "segment_reduce", "take", "take_along_axis"]
