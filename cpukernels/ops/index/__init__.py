"""Gather, scatter and segment reductions. Read `plan.py` first, and then `driver.py`."""
