"""Elementary functions of float32 and float64 vectors and scalars.

Each reduces its argument to a short interval and evaluates a polynomial there. A lane's bits
depend neither on its neighbours nor, among CPUs with FMA, on the instruction set.
"""

from cpukernels.simd.maths.exponential import exp, exp2, exp_of_nonpositive, expm1, tanh
from cpukernels.simd.maths.hyperbolic import arccosh, arcsinh, arctanh, cosh, sinh
from cpukernels.simd.maths.logarithm import log, log1p, log2, log10
from cpukernels.simd.maths.powers import cbrt, hypot, logaddexp, power
from cpukernels.simd.maths.sigmoids import erf, gelu, gelu_tanh, sigmoid, silu
from cpukernels.simd.maths.trigonometric import arccos, arcsin, arctan, arctan2, cos, sin, tan

__all__ = [
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "cbrt",
    "cos",
    "cosh",
    "erf",
    "exp",
    "exp2",
    "exp_of_nonpositive",
    "expm1",
    "gelu",
    "gelu_tanh",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "power",
    "sigmoid",
    "silu",
    "sin",
    "sinh",
    "tan",
    "tanh",
]
