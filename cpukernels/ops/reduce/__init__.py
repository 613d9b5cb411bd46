"""Reductions and scans. To learn how they work, read `reducers.py`, `fold.py`, then `driver.py`."""

from cpukernels.ops.reduce.api import argmax, argmin, cumsum, max, mean, min, prod, std, sum, var

__all__ = ["argmax", "argmin", "cumsum", "max", "mean", "min", "prod", "std", "sum", "var"]
