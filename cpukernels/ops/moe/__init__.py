"""Mixture of experts. To learn how it works, read `grouped.py` and then `experts.py`."""

from cpukernels.ops.moe.api import grouped_linear, moe, moe_route

__all__ = ["grouped_linear", "moe", "moe_route"]
