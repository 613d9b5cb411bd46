"""Convolution in one, two and three dimensions, and its transpose.

Start with `patch.py`, `driver.py` and `microkernel.py`, which most algorithms share.
"""
