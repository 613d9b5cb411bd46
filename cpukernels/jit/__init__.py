"""Tracing, compiling and the disk cache: every use of Numba's internals."""

from cpukernels.jit.internals import check_numba

check_numba()
