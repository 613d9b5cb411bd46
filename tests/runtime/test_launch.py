from typing import NamedTuple

import numpy as np
import pytest

from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import (
    ADDRESSES,
    STATUS,
    Launch,
    Slot,
    arguments,
    sequence,
    temporary,
)
from cpukernels.simd import address_of


class Count(NamedTuple):
    n: int


@kernel
def add(_, p, x, y, out):
    for i in range(p.n):
        out[i] = x[i] + y[i]


@kernel
def find_negative(_, p, x, status):
    for i in range(p.n):
        if x[i] < 0:
            status[0] = x[i]


@kernel
def place(_, p, x, out):
    out[p.n] = address_of(x)


def bound(each, n, count):
    return each.bind(Count(n), ["int64"] * count)


@pytest.fixture(params=["compiled", "Python"], autouse=True)
def _both_launchers(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr("cpukernels.runtime.objects.offsets_hold", lambda: False)


def test_steps_share_temporaries_and_read_constants():
    x, out = arguments(2)
    twice, thrice, add_3 = temporary(24), temporary(24), bound(add, 3, 3)
    steps = add_3.on(x, x, twice), None, add_3.on(twice, x, thrice), add_3.on(thrice, twice, twice)
    launch = sequence(*steps, add_3.on(twice, np.arange(3), out), Launch())
    result = np.zeros(3, np.int64)
    launch(np.array([10, 20, 30]), result)
    assert result.tolist() == [50, 101, 152]


def test_offsets_add_up_when_a_launch_is_rewired():
    x, out = arguments(2)
    launch = bound(add, 1, 3).on(x, x.plus(8), out).on(out.plus(16), x)
    result = np.zeros(1, np.int64)
    launch(result, np.array([1, 2, 4, 8]))
    assert result[0] == 12


def test_a_fault_ends_the_launch_and_reaches_the_steps_own_handler():
    def refuse(status, array, _):
        raise ArithmeticError(status, array.tolist())

    x, y = arguments(2)
    check = bound(find_negative, 2, 2)
    launch = sequence(check.on(x, STATUS), check.on(y, STATUS).raising(refuse), bound(add, 2, 3))
    good, result = np.array([1, 2]), np.zeros(2, np.int64)
    with pytest.raises(ArithmeticError, match=r"-7, \[3, -7\]"):
        launch(good, np.array([3, -7]), result)
    assert not result.any()
    launch(good, good, result)
    assert result.tolist() == [2, 4]


@pytest.mark.parametrize("count", [2, 124, 125, 5000])
def test_any_number_of_arguments(count):
    arrays, result = [None, *np.zeros((count - 2, 1), np.int64)], np.zeros(count, np.int64)
    bound(add, count, 3).on(ADDRESSES, np.zeros(count, np.int64), Slot(count - 1))(*arrays, result)
    assert result.tolist() == [0, *(x.ctypes.data for x in (*arrays[1:], result))]


def test_temporaries_are_aligned_and_apart():
    slots, result = [temporary(n) for n in (1, 130, 0, 5)], np.zeros(4, np.int64)
    sequence(*(bound(place, i, 2).on(x, Slot(0)) for i, x in enumerate(slots)))(result)
    assert not (result % 64).any()
    assert (np.diff(result) >= [1, 130, 0]).all()


def test_too_much_workspace_raises_memory_error():
    with pytest.raises(MemoryError):
        bound(place, 0, 2).on(temporary(2**70), Slot(0))(np.zeros(1, np.int64))
