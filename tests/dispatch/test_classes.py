"""A shape that a class serves gets just what the full checks and a plan of its own would give."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.dispatch.family import forget_plans
from cpukernels.ops.matmul.api import MATMUL
from tests.support.calls import OPERATORS, arguments, bits

# A new shape of these is planned only now and then.
SERVED = ["add", "sum", "softmax", "sort", "transpose"]
SERVED += ["clip", "where"]
SERVED += ["var", "argmax", "cumsum", "log_softmax", "layer_norm", "rms_norm", "argsort", "topk"]
SERVED += ["sample", "take", "take_along_axis", "scatter", "segment_reduce"]
SERVED += ["attention", "paged_attention", "paged_append", "rope"]
SERVED += ["matmul", "linear"]


def outcome(name, given, *, planned):
    """What a call writes or raises. One that is profiled takes no shortcut."""
    copies = {
        k: x.copy()
        if name.startswith(("scatter", "paged_app")) and isinstance(x, np.ndarray)
        else x
        for k, x in given.items()
    }
    with ck.profile() if planned else contextlib.nullcontext():
        try:
            return bits(name, copies)
        except (ValueError, IndexError) as error:
            return type(error), str(error)


@pytest.mark.parametrize("name", OPERATORS)
def test_bits_do_not_depend_on_the_shapes_that_came_before(name):
    forget_plans(name)
    for n in (3, 3, 5, 4, 7, 6, 11, 10, 9):
        given = arguments(name, n)
        assert outcome(name, given, planned=False) == outcome(name, given, planned=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_class_refuses_what_the_checks_refuse(name):
    """Each array in turn loses the end of an axis."""
    for n in (3, 3, 5, 4, 6):
        given = arguments(name, n)
        outcome(name, given, planned=False)
    for key, x in given.items():
        for axis in range(x.ndim if isinstance(x, np.ndarray) else 0):
            short = given | {key: np.delete(x, -1, axis)}
            assert outcome(name, short, planned=False) == outcome(name, short, planned=True)


shapes = st.lists(st.sampled_from([0, 1, 2, 3, 17]), min_size=2, max_size=2)


@given(st.lists(st.tuples(shapes, shapes, shapes), min_size=8, max_size=8))
def test_broadcasting_and_out_are_checked_for_any_shapes(calls):
    for a, b, c in calls:
        x, y, out = np.ones(a, "f4"), np.full(b, 2, "f4"), np.zeros(c, "f4")
        try:
            np.add(x, y, out=out.copy())
        except ValueError:
            with pytest.raises(ValueError, match="add: "):
                ck.add(x, y, out=out)
            assert not out.any()
        else:
            assert (ck.add(x, y, out=out) == 3).all()


@pytest.mark.parametrize("name", SERVED)
def test_most_new_shapes_are_not_planned(name, plans):
    forget_plans(name)
    for n in range(100, 200):
        bits(name, arguments(name, n))
    assert 0 < len(plans) < 100 / 3  # the number of paths depends on the CPU


ROWS = np.random.default_rng(0).standard_normal((3, 400), dtype="f4")
VARYING = {  # a row's length, or a float
    "mean": lambda n: ck.mean(ROWS[:, :n], 1),
    "softmax": lambda n: ck.softmax(ROWS[:, :n]),
    "layer_norm": lambda n: ck.layer_norm(ROWS[:, :n], ROWS[0, :n], eps=1 / n),
    "rms_norm": lambda n: ck.rms_norm(ROWS, eps=1 / n),
    "sort": lambda n: ck.sort(ROWS[:, :n]),
    "topk": lambda n: ck.topk(ROWS[:, :n], 4)[1],
    "sample": lambda n: ck.sample(ROWS, temperature=n / 99, top_p=n / 400, min_p=1 / n, rng=n),
    "take": lambda n: ck.take(ROWS[:, :n], np.array([2, 0]), 0),
}


@pytest.mark.parametrize("name", VARYING)
def test_a_new_length_or_float_is_seldom_planned(name, plans):
    forget_plans(name)
    results = {n: VARYING[name](n) for n in range(300, 360)}
    assert 0 < len(plans) < 60 / 4
    with ck.profile():
        assert all(VARYING[name](n).tobytes() == x.tobytes() for n, x in results.items())


@pytest.mark.parametrize("eps", [-1e-9, np.inf, np.nan])
def test_a_class_refuses_a_wrong_float(eps):
    for n in range(1, 5):
        ck.rms_norm(ROWS, eps=1 / n)
    with pytest.raises(ValueError, match="eps must be finite"):
        ck.rms_norm(ROWS, eps=eps)


def test_arguments_that_need_converting_are_served_too(plans):
    forget_plans("sum")
    for n in range(100, 140):
        assert ck.sum([1.0] * n) == n
    assert 0 < len(plans) < 40 / 3


def test_a_class_stops_growing_at_its_limit(monkeypatch):
    monkeypatch.setattr("cpukernels.dispatch.classes._TREE_BYTES", 1)
    forget_plans("matmul")
    for n in range(1, 12):
        assert ck.matmul(np.ones((n, 8), "f4"), np.ones((8, 8), "f4")).sum() == 64 * n
    assert [len(each.paths) for each in MATMUL._shortcuts.classes.table.values()] == [1]


def test_out_may_overlap_an_input_of_a_new_shape():
    forget_plans("negative")
    for n in range(20, 40):
        memory = np.arange(2 * n, dtype="f4")
        start = n if n < 30 else 1
        ck.negative(memory[:n], out=memory[start : start + n])
        assert memory[start : start + n].tolist() == [*range(0, -n, -1)]


def test_a_fault_at_a_new_shape_raises_its_own_error():
    for n in range(20, 30):
        ck.power(np.ones(n, int), np.ones(n, int))
    with pytest.raises(ValueError, match="negative integer powers are not allowed, got -7"):
        ck.power(np.ones(31, int), np.full(31, -7))
