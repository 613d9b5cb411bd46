"""Rows that are hard to sort, and a reference order that shares nothing with the kernels."""

import numpy as np
import pytest
from hypothesis import strategies as st

from cpukernels.testing.strategies import FLOATS, INTEGERS, arrangements, random_values, sizes


def dtypes(*quick):
    every = (*FLOATS, *INTEGERS, "bool")
    return [pytest.param(x, marks=() if x in quick else pytest.mark.thorough) for x in every]


def extremes(dtype):
    """The ends of a type's range; for floats also both zeros, and NaNs of many bit patterns."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    bits, sign = np.dtype(f"u{dtype.itemsize}"), 1 << 8 * dtype.itemsize - 1
    patterns = [0, 1, sign - 2, sign - 1]
    if dtype.kind not in "iu":
        infinity = int(np.array(np.inf, dtype).view(bits))
        patterns += [infinity - 1, infinity, infinity + 1]
    return np.array(patterns + [sign | each for each in patterns], bits).view(dtype)


def _with_extremes(x, rng):
    return np.where(rng.random(x.size) < 0.2, rng.choice(extremes(x.dtype), x.size), x)


def _neighbours(x, rng):
    """Values that differ only in their last bits, among far ones: tags crowd those bits out."""
    if x.dtype.kind == "b":
        return x
    bits = x.view(f"u{x.itemsize}")
    near = rng.choice(bits[:3], x.size) ^ rng.integers(0, 100, x.size, bits.dtype)
    return np.where(rng.random(x.size) < 0.8, near, bits).view(x.dtype)


def _ascending(x, _=None):
    return x[stable_order(x, 0)]


def _swapped(x, rng):
    x, i = _ascending(x), rng.integers(x.size)
    x[[i - 1, i]] = x[[i, i - 1]]
    return x


PATTERNS = {
    "random": lambda x, _: x,
    "extremes": _with_extremes,
    "only extremes": lambda x, rng: rng.choice(extremes(x.dtype), x.size),
    "neighbours": _neighbours,
    "sorted": _ascending,
    "sorted extremes": lambda x, rng: _ascending(_with_extremes(x, rng)),
    "sorted but for one": _swapped,
    "reversed": lambda x, _: _ascending(x)[::-1].copy(),
    "organ pipe": lambda x, _: np.concatenate([_ascending(x)[::2], _ascending(x)[1::2][::-1]]),
    "constant": lambda x, _: x[:1].repeat(x.size),
    "few values": lambda x, rng: rng.choice(x[:3], x.size),
    "few values and strays": lambda x, rng: np.where(
        rng.random(x.size) < 1e-4, x, rng.choice(x[:5], x.size)
    ),
    "mostly one value": lambda x, rng: np.where(rng.random(x.size) < 0.1, x, x[0]),
}


def patterned(shape, dtype, pattern, seed=0):
    x = random_values(shape, dtype, seed)
    if not x.size:
        return x
    return PATTERNS[pattern](x.ravel(), np.random.default_rng(seed)).reshape(shape)


@st.composite
def arrays_and_axes(draw, dtype, lengths=None):
    others = draw(st.lists(sizes(0, 19), max_size=1) | st.lists(sizes(1, 5), max_size=3))
    axis = draw(st.integers(0, len(others)))
    n = draw(sizes(0, 700) if lengths is None else lengths)
    pattern, seed = draw(st.sampled_from(list(PATTERNS))), draw(st.integers(0, 99))
    x = patterned((*others[:axis], n, *others[axis:]), dtype, pattern, seed)
    return draw(arrangements)(x), axis - draw(st.sampled_from([0, x.ndim]))


def stable_order(x, axis, descending=False, nan_first=False):
    if x.dtype.kind in "biu":
        return np.argsort(~x if descending else x, axis, stable=True)
    with np.errstate(invalid="ignore"):  # signalling NaNs
        x = x.astype(np.float64)
    nan = np.isnan(x)
    return np.lexsort([np.where(nan, 0, -x if descending else x), nan ^ nan_first], axis)


def assert_same_bits(result, expected, label=""):
    native = [x.astype(x.dtype.newbyteorder("=")) for x in (result, expected)]
    assert native[0].dtype == native[1].dtype, label
    bits = [x.view(f"u{x.itemsize}") for x in native]
    np.testing.assert_array_equal(*bits, label, strict=True)
