"""Reductions and scans. To learn how they work, read `reducers.py`, `fold.py`, then `driver.py`."""
