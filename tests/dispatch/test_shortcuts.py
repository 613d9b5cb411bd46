import gc
import itertools
import pickle
import sys
import weakref

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.dispatch.shortcuts import Shortcut, hazards_of, runner
from cpukernels.simd import ELEMENTS


def key_of(inputs, out=None, options=()):
    return runner({}, lambda *arguments: arguments[-1])(inputs, options, out, None)


def test_a_key_tells_apart_whatever_a_plan_depends_on():
    x = np.zeros((4, 4), np.float32)
    views = [x.T, x[:3], x[:, ::2], x[:, :2], x[::-1], x[0], x[None], x[0, 0, ...], x.view(">f4")]
    dtypes = [np.zeros((4, 4), name) for name in (*ELEMENTS, "V2", "c8", "m8[s]", object)]
    others = [None, 1.0, [x], x.view(np.ma.MaskedArray), np.zeros((1,) * 64)]
    pairs = list(itertools.product([*views, *dtypes, *others], repeat=2))
    keys = {key_of((a,), b) for a, b in pairs} | {key_of((a, b)) for a, b in pairs}
    assert len(keys) == 2 * len(pairs)
    with ck.config(mode="reproducible"):
        assert key_of((x.T, None)) not in keys


def test_a_key_ignores_data_addresses_and_the_dtypes_identity():
    x = np.zeros((3, 5))
    assert key_of((x,)) == key_of((pickle.loads(pickle.dumps(x + 1)),))


def test_some_calls_have_no_key():
    assert key_of((np.zeros((1,) * 64),) * 5) is None
    assert key_of((None,) * 1000) is None
    assert key_of([None]) is None
    assert key_of((None,), options=([],)) is None


@pytest.mark.parametrize("in_place", [(), (0,)])
@pytest.mark.parametrize(("step", "out_step"), [(1, 1), (-1, -1), (1, -2), (3, 1)])
def test_out_is_written_directly_only_if_it_lies_apart(step, out_step, in_place):
    memory, table = np.zeros(60), {}
    x, run = memory[30::step][:4], runner(table, None)
    for start in range(10, 50):
        out = memory[start::out_step][:4]
        hazards, launched = hazards_of((None, x), out, [1 + i for i in in_place]), []
        shortcut = Shortcut(
            lambda *_: None, lambda *all, to=launched: to.append(all), None, hazards
        )
        table[key_of((None, x), out)] = shortcut
        run((None, x), (), out, None)
        same = bool(in_place) and start == 30 and step == out_step
        assert len(launched) == (same or not np.may_share_memory(x, out))


def test_no_reference_is_leaked_or_lost():
    x, out, indices = np.ones((70, 70), np.float32), np.empty((70, 70), np.float32), np.arange(70)
    wrong, options = indices + 1, 0.123

    def calls():
        ck.rms_norm(x, eps=options), ck.matmul(x, x.T, out=out), ck.matmul(x, out, out=out)
        ck.take(x, indices, axis=0)
        with pytest.raises(IndexError):
            ck.take(x, wrong, axis=0)

    def counts():
        for _ in range(200):
            calls()
        gc.collect()
        return [sys.getrefcount(each) for each in (x, out, wrong, options, x.dtype)]

    assert counts() == counts()
    result = weakref.ref(ck.matmul(x, x.T))
    assert result() is None
