"""Arrays and axes that reach every path of the reduction engine."""

from functools import partial

import numpy as np
import pytest
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.strategies import sizes
from tests.support.checks import legal_algorithms, repeated

shapes = st.one_of(
    st.tuples(sizes(0, 300), sizes(0, 70)),
    st.tuples(sizes(0, 70), sizes(0, 300)),
    st.permutations([3, 131]).map(tuple),
    st.lists(st.sampled_from([1, 3, 3, 14, 19]), max_size=4).map(tuple),
)


def single_axes(ndim):
    return st.none() | st.integers(-ndim, ndim - 1) if ndim else st.none()


def any_axes(ndim):
    several = st.permutations(range(ndim)).flatmap(
        lambda order: st.integers(0, ndim).map(lambda count: tuple(order[:count]))
    )
    return single_axes(ndim) | several


def thorough(*values):
    return [pytest.param(each, marks=pytest.mark.thorough) for each in values]


def wide(x):
    """The same values in the widest float, by a way that bfloat16 knows too."""
    return np.asarray(x).astype(np.float64).astype(np.longdouble)


def work_dtype(dtype):
    return np.float64 if np.dtype(dtype) == np.float64 else np.float32


def work_eps(dtype):
    return float(np.finfo(work_dtype(dtype)).eps)


def every_way(op, rows, *args, **kwargs):
    """The results for a 2-D array's rows, by each algorithm and with either axis contiguous."""
    for x in (np.ascontiguousarray(rows), np.asfortranarray(rows)):
        for algo in legal_algorithms(op, x, *args, axis=1, **kwargs):
            yield repeated(partial(op, x, *args, axis=1, algo=algo, **kwargs))


def assert_reproducible_rows(op, x):
    """A row of a 3-D array, over its last two axes, keeps its bits in any batch and strides."""
    padded = np.zeros([n + 1 for n in x.shape], x.dtype)[1:, 1:, 1:]
    padded[...] = x
    with ck.config(mode="reproducible"):
        whole = op(x, axis=(1, 2))
        for other in (x[:1], x[:3], padded, np.asfortranarray(x), np.asfortranarray(x[:3])):
            for algo in legal_algorithms(op, other, axis=(1, 2)):
                result = op(other, axis=(1, 2), algo=algo)
                assert result.tobytes() == whole[: len(other)].tobytes(), algo
