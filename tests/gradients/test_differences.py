"""Each pullback against `<dy, J v>`, from central differences of the operator's NumPy reference."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels import testing
from tests.gradients.calls import NAMES, apply, calls, first, normal

_STEP = 1e-6


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=8)
@given(data=st.data())
def test_the_pullback_is_the_transpose_of_the_derivative(name, data):
    op, (arguments, count, floats) = (
        getattr(ck, name),
        data.draw(calls(name, "float64", max_side=20)),
    )
    before = {key: arguments[key].copy() for key in floats}
    y, pullback = apply(ck.vjp, op, arguments, count, wrt=floats)
    apply(partial(testing.assert_close, y), op, arguments | before, count)
    dy = normal(np.shape(first(y)))
    for seed, (key, gradient) in enumerate(zip(floats, pullback(dy), strict=True), 1):
        assert (gradient.shape, gradient.dtype) == (before[key].shape, before[key].dtype)
        v = normal(gradient.shape, seed=seed)
        ahead, behind = (
            first(
                apply(testing.reference, op, arguments | before | {key: before[key] + h * v}, count)
            )
            for h in (_STEP, -_STEP)
        )
        terms = (dy * (ahead - behind) / (2 * _STEP))[np.isfinite(ahead)]
        slack = 1e-6 * (np.abs(terms).sum() + np.abs(gradient * v).sum() + np.sqrt(dy.size))
        assert np.sum(gradient * v) == pytest.approx(terms.sum(), abs=slack), key
