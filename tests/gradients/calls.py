"""Drawn calls of each operator that has a gradient."""

import numpy as np
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels import testing
from cpukernels.gradients.rules import RULES
from cpukernels.testing.floats import is_float
from tests.support.calls import parameters

NAMES = sorted(RULES)
_PARTIAL = "sqrt log log2 log10 log1p arcsin arccos power tan divide reciprocal cbrt arctan2 prod"
_FIXED = {"var": {"ddof": 0}, "std": {"ddof": 0}, "nanvar": {"ddof": 0}, "nanstd": {"ddof": 0}}


@st.composite
def calls(draw, name, dtype, **limits):
    """Arguments within the operator's domain, and the names of those that are float arrays."""
    strategy = testing.calls(
        getattr(ck, name), dtypes=dtype, special=False, **limits, **_FIXED.get(name, {})
    )
    args, kwargs = draw(strategy)
    if name == "batch_norm" and draw(st.booleans()):
        args = args[0], None, None
    given = dict(zip(parameters(name), args, strict=False)) | kwargs
    floats = [k for k, x in given.items() if isinstance(x, np.ndarray) and is_float(x.dtype)]
    for key in floats if name in _PARTIAL.split() else ():
        given[key][...] = 0.6 + 0.3 * np.tanh(given[key])
    if name == "rope":  # or else a small step in a frequency is a large one in the angle
        given["positions"] = given["positions"] % 50
    return given, len(args), floats


def apply(function, op, given, count, **more):
    """Call `function(op, ...)`, with the first so many arguments by position."""
    return function(op, *[*given.values()][:count], **dict([*given.items()][count:]), **more)


def first(y):
    return y[0] if isinstance(y, tuple) else y


def normal(shape, dtype="float64", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_near(ours, expected, tolerance, least=0.0):
    """Within a share of the largest expected value, or of `least`."""
    expected = np.asarray(expected, float)
    peak = np.max(np.abs(expected), initial=least, where=np.isfinite(expected))
    np.testing.assert_allclose(np.asarray(ours, float), expected, 0, tolerance * peak, strict=True)
