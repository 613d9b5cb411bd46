"""Pooling: the maximum or the mean of each window of an image."""

from cpukernels.ops.pool.api import avg_pool2d, max_pool2d

__all__ = ["avg_pool2d", "max_pool2d"]
