"""Tracing, compiling and the disk cache: every use of Numba's internals."""
