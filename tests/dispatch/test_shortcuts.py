import gc
import itertools
import pickle
import sys
import weakref

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import cpukernels as ck
from cpukernels.dispatch.shortcuts import Shortcut, Shortcuts, hazards_of
from cpukernels.runtime.launch import pack_words
from cpukernels.simd import ELEMENTS


def key_of(inputs, out=None, options=()):
    return Shortcuts().runner(lambda *arguments: arguments[-1])(inputs, options, out, None, None)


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
    memory = np.zeros(60)
    x = memory[30::step][:4]
    for start in range(10, 50):
        out, known, launched = memory[start::out_step][:4], Shortcuts(), []
        hazards = pack_words(hazards_of((None, x), out, [1 + i for i in in_place]))
        launch = lambda *arrays, into=launched: into.append(arrays)  # noqa: E731
        known.table[key_of((None, x), out)] = Shortcut(lambda *_: 0, launch, None, hazards)
        run = known.runner(None)
        run((None, x), (), out, None, None)
        same = bool(in_place) and start == 30 and step == out_step
        assert len(launched) == (same or not np.may_share_memory(x, out))


def test_an_option_at_a_dead_ones_address_is_not_taken_for_it():
    x = np.ones((1, 4), np.float32)
    for trial in range(600):
        eps = float(trial % 3)
        assert ck.rms_norm(x, eps=eps + 0.0)[0, 0] == pytest.approx((1 + eps) ** -0.5)


def test_a_shortcut_holds_only_for_its_settings_threads_and_time():
    known, x = Shortcuts(), np.zeros(3)
    run, threads = known.runner(lambda *_: "missed"), ck.get_num_threads()
    known.table[key_of((x,))] = Shortcut(lambda *_: "taken", None, None, None)
    outcomes = [
        run((x,), (), None, None, None),
        run((x,), (), None, None, None),
        run((x,), (), None, "naive", None),
    ]
    for context in (ck.profile(), ck.config(workspace_limit=1), threadpool_limits(threads + 1)):
        with context:
            outcomes.append(run((x,), (), None, None, None))
    outcomes.append(run((x,), (), None, None, None))
    known.clear()
    outcomes.append(run((x,), (), None, None, None))
    assert outcomes == ["taken"] * 2 + ["missed"] * 4 + ["taken", "missed"]


@pytest.mark.thorough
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
        return [sys.getrefcount(each) for each in (x, out, wrong, options)]

    assert counts() == counts()
    result = weakref.ref(ck.matmul(x, x.T))
    assert result() is None
