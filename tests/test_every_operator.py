"""What holds for all operators alike."""

import pickle

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.memory import ARRANGEMENTS
from tests.support.calls import OPERATORS, arguments, bits, call, parameters, written
from tests.support.memory import read_only

each_operator = pytest.mark.parametrize("name", OPERATORS)


def arrays_in(given):
    return [key for key, x in given.items() if isinstance(x, np.ndarray)]


def test_the_table_of_calls_has_every_operator():
    assert sorted(x for x in ck.__all__ if hasattr(getattr(ck, x), "_family")) == OPERATORS


@pytest.mark.parametrize("name", ck.__all__)
def test_pickles_by_name(name):
    assert pickle.loads(pickle.dumps(getattr(ck, name))) is getattr(ck, name)


@each_operator
def test_a_masked_array_is_refused(name):
    given = arguments(name)
    changes = [{key: np.ma.array(given[key], mask=True)} for key in arrays_in(given)]
    changes += [{key: [*map(np.ma.array, x)]} for key, x in given.items() if type(x) is list]
    changes += [{"out": np.ma.zeros(3)}] * ("out" in parameters(name))
    assert changes
    for change in changes:
        with pytest.raises(TypeError, match=f"{name}: masked"):
            call(name, given | change)


@each_operator
def test_an_unknown_keyword_or_algorithm_is_refused(name):
    with pytest.raises(TypeError, match=f"{name}.*'dim'"):
        call(name, arguments(name) | {"dim": 0})
    with pytest.raises(ValueError, match=f"{name}: algo='best' is unknown; legal: "):
        call(name, arguments(name) | {"algo": "best"})


@pytest.mark.thorough
@each_operator
def test_guard_pages_change_nothing_and_inputs_are_only_read(name):
    expected, in_place = bits(name, arguments(name)), "out" not in parameters(name)
    for place in ("before a guard page", "after a guard page"):
        given = arguments(name)
        given |= {key: ARRANGEMENTS[place](given[key]) for key in arrays_in(given)}
        if not in_place:
            given |= {key: read_only(given[key]) for key in arrays_in(given)}
        assert bits(name, given) == expected


@pytest.mark.parametrize("name", [x for x in OPERATORS if "out" in parameters(x)])
def test_out_is_filled_unless_it_is_read_only_or_misshapen(name):
    (expected,) = written(name, arguments(name))
    out = ARRANGEMENTS["before a guard page"](np.ones_like(expected))
    for bad in (read_only(out), out[1:]):
        with pytest.raises(ValueError, match=f"{name}: "):
            call(name, arguments(name) | {"out": bad})
    assert (out == 1).all()
    assert call(name, arguments(name) | {"out": out}) is out
    np.testing.assert_array_equal(out, expected)


@each_operator
def test_dispatch_is_handed_each_argument_under_its_own_name(name, monkeypatch):
    requests, given = [], arguments(name)
    monkeypatch.setattr("cpukernels.dispatch.family.signature_of", lambda x, _: requests.append(x))
    call(name, given, ck.explain)
    for key, value in requests[-1].by_name().items():
        expected = given.get(key, parameters(name)[key].default)
        assert value is expected or value == expected, key
