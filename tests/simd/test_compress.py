from typing import Any, NamedTuple

import numpy as np
import pytest

from cpukernels.jit.compiled import Static
from cpukernels.runtime.kernel import kernel
from cpukernels.simd import load, store
from cpukernels.simd.compress import (
    any_true,
    bit_length,
    compress,
    count_true,
    lowest_bit,
    mask_bits,
    store_packed,
    store_selected,
)
from cpukernels.testing.strategies import random_values


class Width(NamedTuple):
    lanes: int


class Trial(NamedTuple):
    width: Any
    count: int


@kernel
def try_each(team, trial, values, masks, facts, forms):
    lanes = trial.width.lanes
    for i in range(trial.count):
        x, mask = load(values, lanes=lanes), load(masks + i * lanes, lanes=lanes)
        fact, form, step = facts + 7 * i, forms + 6 * i * lanes, 2 * lanes
        fact[0], fact[1], fact[2] = mask_bits(mask), count_true(mask), any_true(mask)
        fact[3] = lowest_bit(mask_bits(mask))
        fact[6] = bit_length(mask_bits(mask))
        store(form, 0, compress(x, mask))
        fact[4] = store_selected(form, step, x, mask)
        fact[5] = store_packed(form, 2 * step, x, mask)


def shapes():
    quick = {("int32", 16), ("float32", 8), ("int64", 8), ("int64", 4), ("uint8", 32)}
    for element in ("uint8", "int16", "int32", "float32", "int64", "float64"):
        for lanes in (2, 4, 8, 16, 32, 64):
            if lanes * np.dtype(element).itemsize <= 128:
                marks = () if (element, lanes) in quick else pytest.mark.thorough
                yield pytest.param(element, lanes, marks=marks)


@pytest.mark.parametrize(("element", "lanes"), list(shapes()))
def test_every_form_agrees_with_boolean_indexing(element, lanes):
    """With every mask of 8 lanes or fewer, and a sample of longer ones."""
    masks = np.random.default_rng(0).random((256, lanes)) < 0.5
    masks[:, :8] = (np.arange(256)[:, None] >> np.arange(min(lanes, 8))) & 1
    masks[0], masks[-1] = False, True
    x = random_values(lanes, element)
    facts, forms = np.empty((256, 7), np.int64), np.zeros((256, 3, 2 * lanes), element)
    elements = element, "bool", "int64", element
    try_each.bind(Trial(Static(Width(lanes)), 256), elements)(x, masks, facts, forms)
    for mask, fact, (packed, exact, loose) in zip(masks, facts, forms, strict=True):
        count, chosen = mask.sum(), np.flatnonzero(mask).tolist()
        assert int(fact[0]) % 2**64 == sum(1 << i for i in chosen)
        assert fact[1:6].tolist() == [count, count > 0, min(chosen, default=64), count, count]
        assert fact[6] == max(chosen, default=-1) + 1
        for form in (packed, exact, loose):
            np.testing.assert_array_equal(form[:count], x[mask])
        assert not exact[count:].any()
        assert not loose[lanes:].any()
