"""Wrong ranks, shapes, dtypes, indices and keywords raise a clear error, and never crash."""

import re
import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.memory import guarded
from tests.support.calls import OPERATORS, arguments, call, parameters
from tests.support.checks import run_python
from tests.support.mistakes import ANYTHING, misshapen, mistyped
from tests.support.valid import is_valid

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # as NumPy warns

CLEAR = (TypeError, ValueError, IndexError, OverflowError, MemoryError)
# What NumPy says when it cannot make an array. Any other message names the operator.
FROM_NUMPY = re.compile(
    "inhomogeneous shape|Unable to allocate|array is too big|Cannot cast array data"
    "|Could not convert object to NumPy"
)


def mistakes_for(value):
    return [*ANYTHING, *(misshapen(value) + mistyped(value) if type(value) is np.ndarray else ())]


def attempt(name, wrong, through=None):
    """The result, or None after a clear error."""
    try:
        return call(name, wrong, through)
    except CLEAR as error:
        if name not in str(error) and not FROM_NUMPY.search(str(error)):
            raise
    return None


def single_mistakes(name):
    for key in parameters(name):
        for value in mistakes_for(arguments(name).get(key)):
            yield key, value


@pytest.mark.thorough
@pytest.mark.parametrize("name", OPERATORS)
@settings(max_examples=settings().max_examples // 3)
@given(st.data())
def test_planning_with_several_mistakes(name, data):
    wrong = arguments(name)
    for key in data.draw(
        st.sets(st.sampled_from([*parameters(name)]), min_size=1, max_size=3).map(sorted)
    ):
        choices = mistakes_for(wrong.get(key))
        wrong[key] = choices[data.draw(st.integers(0, len(choices) - 1), label=key)]
    attempt(name, wrong, ck.explain)


def wrongly_accepted(name):
    """What is no valid argument, and yet is planned for a kernel and then runs."""
    good = arguments(name)
    for key, value in single_mistakes(name):
        plan = attempt(name, good | {key: value}, ck.explain)
        if plan and plan.algo != "numpy" and not is_valid(name, key, value):
            with suppress(*CLEAR):  # some checks come after the plan
                call(name, arguments(name) | {key: value})
                yield key, getattr(value, "shape", value), getattr(value, "dtype", None)


@pytest.mark.thorough
@pytest.mark.parametrize("name", OPERATORS)
def test_no_wrong_argument_is_accepted(name):
    assert not [*wrongly_accepted(name)]


def test_a_check_that_is_missing_would_be_noticed(monkeypatch):
    monkeypatch.setitem(ck.topk.__globals__, "flag", lambda op, name, value: value is True)
    assert {key for key, *_ in wrongly_accepted("topk")} == {"largest"}


@pytest.mark.thorough
@pytest.mark.parametrize("name", OPERATORS)
def test_each_single_mistake(name):
    """All are planned. Those that are small and keep the dtypes also run, beside guard pages."""
    good, ran = arguments(name), 0
    for key, value in single_mistakes(name):
        plan, right = attempt(name, good | {key: value}, ck.explain), good.get(key)
        if not plan or plan.algo == "numpy":
            continue
        if max(plan.bytes, plan.flops, value.size if type(value) is np.ndarray else 0) > 10**7:
            continue
        if isinstance(right, np.ndarray) and getattr(value, "dtype", None) != right.dtype:
            continue
        wrong = arguments(name) | {key: value}
        attempt(name, {k: guarded(x) if type(x) is np.ndarray else x for k, x in wrong.items()})
        ran += 1
    assert ran


@pytest.mark.parametrize("bad", ["False", None, 2, np.array([0, 1])])
def test_a_flag_is_true_or_false(bad):
    for name in OPERATORS:
        for key in {"keepdims", "channels_last"} & parameters(name).keys():
            with pytest.raises(TypeError, match=f"{name}: {key} must be"):
                call(name, arguments(name) | {key: bad})


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="other systems promise any amount of memory")
def test_an_impossible_allocation_raises_memory_error():
    """Each operator whose result grows with the batch, given a broadcast batch of billions."""
    printed = run_python("""
        import resource, numpy as np, cpukernels as ck
        from tests.support.calls import OPERATORS, arguments, bits, call, with_batch
        ck.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        for name in OPERATORS:
            before = bits(name, arguments(name))
            huge = with_batch(name, lambda x: np.broadcast_to(x[:1], (2**32, *x.shape[1:])))
            if name == "segment_reduce":
                huge = arguments(name) | {"num_segments": 2**31 - 1}
            elif name in ("concatenate", "stack"):
                huge = {"arrays": [np.broadcast_to(np.float32(0), 2**32)] * 2}
            elif name in ("all", "any"):  # a byte for each row
                huge = {"a": np.broadcast_to(np.float32(0), (2**36, 2)), "axis": 1}
            elif name == "einsum":
                huge = {"subscripts": "i,j", "operands": [np.ones(2**17, "f4")] * 2}
            elif name == "dequantize" or name.startswith(("paged", "scatter", "grouped")):
                continue  # in place, or the batch cannot be broadcast
            try:
                call(name, huge)
            except MemoryError:
                assert bits(name, arguments(name)) == before
            else:
                print(name)
    """)
    assert not printed
