"""Strided blocks of elements, and copying them: what the kernels of most families share."""
