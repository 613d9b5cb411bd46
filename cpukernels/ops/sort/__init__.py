"""Sorting, top-k and sampling."""

from cpukernels.ops.sort.api import argsort, sample, sort, topk

__all__ = ["argsort", "sample", "sort", "topk"]
