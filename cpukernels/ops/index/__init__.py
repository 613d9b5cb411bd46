"""Gather, scatter and segment reductions. To learn how they work, read `plan.py` first."""
