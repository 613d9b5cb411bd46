from typing import NamedTuple

import numpy as np
import pytest

from cpukernels.runtime.kernel import kernel
from cpukernels.simd import load, store
from cpukernels.simd.gather import data_of_item, gather
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import random_values


class Count(NamedTuple):
    items: int


@kernel
def gather_eight(team, _, table, offsets, out):
    store(out, 0, gather(table, load(offsets, lanes=8)))


@pytest.mark.parametrize("element", ["uint8", "int16", "float32", "float64"])
def test_offsets_are_bytes_and_may_be_negative(element):
    table, picks = guarded(random_values(20, element)), np.array([19, 0, 7, 7, 3, 12, 19, 1])
    offsets, out = ((picks - 5) * table.itemsize).astype(np.int32), np.zeros(8, element)
    gather_eight.bind(Count(8), (element, "int32", element))(table[5:], offsets, out)
    assert out.tolist() == table[picks].tolist()


@kernel
def first_bytes(team, count, objects, out):
    for i in range(count.items):
        out[i] = data_of_item(objects, i)[0]


def test_the_data_of_arrays_in_an_object_array():
    whole = np.arange(10, dtype=np.uint8)
    objects, out = np.fromiter([whole[3:], whole[::-1], whole + 1], object), np.zeros(3, np.uint8)
    first_bytes.bind(Count(3), ("uint8", "uint8"))(objects, out)
    assert out.tolist() == [3, 9, 1]
