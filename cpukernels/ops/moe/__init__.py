"""Mixture of experts. To learn how it works, read `grouped.py` and then `experts.py`."""
