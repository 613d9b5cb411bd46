"""Indices and shapes for the tests of gathers and scatters."""

import numpy as np
import pytest
from hypothesis import strategies as st

from cpukernels.testing.strategies import arrangements, sizes


def with_thorough(quick, rest):
    """Parameters, of which only the first few run in the quick suite."""
    return [*quick, *(pytest.param(*each, marks=pytest.mark.thorough) for each in rest)]


def random_indices(shape, length, dtype="int64", seed=0):
    """Over the whole range that both the axis and the type allow, negative ones included."""
    info = np.iinfo(dtype)
    low, high = max(-length, info.min), min(length - 1, info.max)
    return np.asarray(np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True))


@st.composite
def indices_into(draw, shape, length, dtype):
    indices = random_indices(shape, length, dtype, draw(st.integers(0, 2**16)))
    if draw(st.booleans()):  # some kernels have a faster loop for these
        indices[indices < 0] = ~indices[indices < 0]
    return draw(arrangements)(indices)


def shapes(fewest=0, most=4):
    """Only the last axis is long."""
    longer = st.tuples(st.lists(sizes(0, 4), max_size=most - 1), sizes(0, 70))
    nonempty = st.tuples(st.lists(sizes(1, 4), max_size=most - 1), sizes(1, 70))
    drawn = (nonempty | nonempty.map(tuple) | longer).map(lambda parts: (*parts[0], parts[1]))
    return drawn if fewest else drawn | st.just(())


@st.composite
def table_shapes(draw):
    """A shape, and an axis of it that is not empty."""
    shape = list(draw(shapes(1)))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] = draw(sizes(1, 40))
    return tuple(shape), axis


@st.composite
def shapes_along(draw, shape, axis):
    """A shape of indices that broadcasts with `shape`, in either direction, off `axis`."""
    own = [draw(st.sampled_from([n, n, 1] if n != 1 else [1, 3])) for n in shape]
    own[axis] = draw(sizes(0, 40))
    return tuple(own)
