"""The operators that only move data."""

from cpukernels.ops.move.api import concatenate, transpose

__all__ = ["concatenate", "transpose"]
