"""Ordinary NumPy programs, which know nothing of cpukernels.

Each has `inputs(dtype)`, `main(*inputs)`, and in `FORMULAS` the names of the functions on which a
user would put `@ck.fuse`.
"""

import importlib.util

import numpy as np

NAMES = "kmeans", "pairwise", "pca", "einsum", "nan_statistics", "nbody", "heat", "haversine"


def load(name, library=np, decorator=None):
    """A fresh copy of a program, with `library` as its `np` and a decorator on its formulas."""
    spec = importlib.util.find_spec(f"{__name__}.{name}")
    program = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(program)
    program.np = library
    for formula in program.FORMULAS if decorator else ():
        setattr(program, formula, decorator(getattr(program, formula)))
    return program
