"""Elementwise operators and `fuse`.

Each is a formula (`formula.py`) over the steps in `operations.py`. NumPy's rules type it into a
program (`program.py`), which is expanded into the body of one loop (`vector.py`).
`driver.py` runs that loop on blocks, and `fusion.py` makes a formula from a user's function.
"""

from cpukernels.ops.elementwise.api import (
    abs,
    add,
    clip,
    cos,
    divide,
    erf,
    exp,
    expm1,
    geglu,
    gelu,
    log,
    log1p,
    masked_fill,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    relu,
    sigmoid,
    silu,
    sin,
    sqrt,
    subtract,
    swiglu,
    tanh,
    where,
)
from cpukernels.ops.elementwise.fusion import fuse

__all__ = [
    "abs",
    "add",
    "clip",
    "cos",
    "divide",
    "erf",
    "exp",
    "expm1",
    "fuse",
    "geglu",
    "gelu",
    "log",
    "log1p",
    "masked_fill",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "power",
    "relu",
    "sigmoid",
    "silu",
    "sin",
    "sqrt",
    "subtract",
    "swiglu",
    "tanh",
    "where",
]
