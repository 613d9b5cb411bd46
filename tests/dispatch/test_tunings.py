"""The store: which calls a tuning reaches, and what happens to files."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.dispatch import tunings as module
from cpukernels.dispatch.explaining import plan_and_key
from cpukernels.dispatch.family import forget_plans
from cpukernels.dispatch.layouts import default_layout
from cpukernels.dispatch.signature import OPERATORS, outline
from cpukernels.dispatch.tunings import Tuning, store
from cpukernels.testing.strategies import random_values
from tests.support.checks import run_python

A, B = random_values((100, 170), np.float32), random_values((170, 190), np.float32, 1)


def keep(op, *args, use="packed", section="matmul", values=None, **kwargs):
    layout = default_layout().changed(section, **(values or {"kc": 24}))
    path = store().keep(plan_and_key("test", op, args, kwargs)[1], Tuning(use, layout), {})
    forget_plans(op.__name__)
    return path


def restart():
    module._store_in.cache_clear()
    forget_plans("matmul")


def test_a_tuning_reaches_a_call_that_was_already_remembered(tunings):
    untuned = ck.matmul(A, B)
    path = keep(ck.matmul, A, B)
    with ck.config(layout=path):  # a tuning is a layout file too
        wanted = ck.matmul(A, B, algo="packed")
    assert (wanted != untuned).any()
    for _ in range(2):
        plan = ck.explain(ck.matmul, A, B)
        assert (plan.tuned, plan.algo, plan.layout["kc"]) == (True, "packed", 24)
        assert (ck.matmul(A, B) == wanted).all()
        restart()


def test_each_part_of_the_key_counts(tunings, monkeypatch):
    with ck.config(threads=3):
        keep(ck.matmul, A, B)
        assert ck.explain(ck.matmul, A.copy(), B, dtype=None).tuned
        for a in (A[:-1], np.asfortranarray(A), A.view(np.int32)):
            assert not ck.explain(ck.matmul, a, B).tuned
        for keywords in ({"algo": "packed"}, {"out": A @ B}, {"dtype": np.float64}):
            assert not ck.explain(ck.matmul, A, B, **keywords).tuned
        for settings in (
            {"threads": 4},
            {"workspace_limit": 1 << 30},
            {"mode": "reproducible"},
            {"layout": default_layout().path},
        ):
            with ck.config(**settings):
                assert not ck.explain(ck.matmul, A, B).tuned
        monkeypatch.setattr(module, "machine", lambda: replace(ck.machine(), cpu="another"))
        assert not ck.explain(ck.matmul, A, B).tuned


def test_a_tuning_serves_a_growing_cache_up_to_the_next_power_of_two(tunings):
    q, cache = np.ones((2, 1, 16), np.float32), np.ones((2, 300, 16), np.float32)
    kv, values = cache[:, :200], {"key_block": 40}
    keep(ck.attention, q, kv, kv, use="decode", section="attention", values=values)
    for length, tuned in ((128, False), (129, True), (256, True), (257, False)):
        for kv in (cache[:, :length], cache[:, :length].copy()):
            plan = ck.explain(ck.attention, q, kv, kv)
            assert (plan.tuned, plan.layout["key_block"] == 40) == (tuned, tuned)


def test_a_tuned_cache_grows_without_planning_and_keeps_its_tuning(tunings, plans):
    q, cache = random_values((2, 1, 16), np.float32), random_values((2, 300, 16), np.float32, 1)
    kv, lengths = cache[:, :200], range(100, 300)
    keep(ck.attention, q, kv, kv, use="scalar", section="attention", values={"key_block": 40})
    plans.clear()
    results = [ck.attention(q, cache[:, :n], cache[:, :n]) for n in lengths]
    assert len(plans) <= 2 + 3  # the first calls, and then one for each bucket
    for n, result in zip(lengths, results, strict=True):
        algo = "scalar" if 128 < n <= 256 else "decode"
        assert (result == ck.attention(q, cache[:, :n], cache[:, :n], algo=algo)).all()


@pytest.mark.parametrize("order", [(48, 49, 50, 51), (48, 50, 51, 49)])
def test_a_class_neither_hides_a_tuning_nor_lends_it_to_other_calls(tunings, order):
    """The calls differ in a float, or in the number of rows."""
    x = random_values((2, 60, 16), np.float32)
    for call in (lambda n: (x[:, :n], 0.25), lambda n: (x, 1 / n)):
        (q, scale), values = call(50), {"key_block": 40}
        keep(ck.attention, q, x, x, scale=scale, use="scalar", section="attention", values=values)
        for n in order:
            (q, scale), algo = call(n), "scalar" if n == 50 else "flash"
            wanted = ck.attention(q, x, x, scale=scale, algo=algo)
            assert (ck.attention(q, x, x, scale=scale) == wanted).all()
    keep(ck.matmul, A[:50], B)
    for n, result in [(n, ck.matmul(A[:n], B)) for n in order]:
        forget_plans("matmul")
        assert (ck.matmul(A[:n], B) == result).all()


@pytest.mark.parametrize("restarts", [False, True])
def test_only_a_tuned_shape_leaves_its_class(tunings, plans, restarts):
    x = random_values((200, 64), np.float32)
    keep(ck.add, x[:150], x[:1], use="scalar")
    if restarts:
        restart()
    with ck.profile() as profile:
        for n in range(120, 180):
            ck.add(x[:n], x[:1])
    assert [call.shapes[0][0] for call in profile.calls if call.algo == "scalar"] == [150]
    assert len(plans) < 60 / 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: b"",
        lambda text: b"\xff\x00" * 50,
        lambda text: text.replace(b"version = 1", b"version = 2"),
        lambda text: text.replace(b'"packed"', b'"fastest"'),
        lambda text: text.replace(b'"packed"', b"[1]"),
        lambda text: text.replace(b"kc = 24", b"kc = -1"),
        lambda text: text.replace(b"170", b"171"),
    ],
)
def test_a_damaged_file_gives_one_warning_that_names_it_and_the_defaults(tunings, damage):
    default, path = ck.explain(ck.matmul, A, B), keep(ck.matmul, A, B)
    keep(ck.matmul, A[:80], B)
    path.write_bytes(damage(path.read_bytes()))
    restart()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [ck.explain(ck.matmul, A, B) for _ in range(2)] == [default] * 2
        assert ck.explain(ck.matmul, A[:80], B).tuned
    assert [str(path) in str(each.message) for each in caught] == [True]


def test_an_algorithm_that_is_no_longer_legal_gives_the_default(tunings):
    default = ck.explain(ck.matmul, A, B)
    keep(ck.matmul, A, B, use="gemv")
    assert ck.explain(ck.matmul, A, B) == default


def test_an_untuned_call_lists_the_folder_once_and_makes_no_key(tunings, monkeypatch):
    listed = []
    monkeypatch.setattr(module.os, "listdir", lambda folder: listed.append(folder) or [])
    monkeypatch.setattr("cpukernels.dispatch.family.signature_of", None)
    for rows in (97, 98):
        ck.matmul(A[:rows], B)
    assert listed.count(tunings) == 1
    assert not tunings.exists()


@pytest.mark.thorough
def test_processes_that_store_at_once_lose_nothing(tunings):
    script = """
        import numpy as np, cpukernels as ck
        from cpukernels.dispatch.explaining import plan_and_key
        from cpukernels.dispatch.layouts import default_layout
        from cpukernels.dispatch.tunings import Tuning, store
        for n in range({}, {}):
            key = plan_and_key("", ck.matmul, (np.ones((n, 3)), np.ones((3, 3))), dict())[1]
            store().keep(key, Tuning("packed", default_layout()), dict())
    """
    with ThreadPoolExecutor(2) as both:
        list(both.map(run_python, (script.format(1, 41), script.format(21, 61))))
    plans = [ck.explain(ck.matmul, np.ones((n, 3)), np.ones((3, 3))) for n in range(1, 61)]
    assert all(plan.tuned for plan in plans)
    assert len(list(tunings.iterdir())) == 60


def test_every_operator_can_be_found_by_its_name():
    public = {name for name in ck.__all__ if hasattr(getattr(ck, name), "_family")}
    assert {name: getattr(ck, name) for name in public} == OPERATORS


def test_each_kind_of_weight_has_its_own_key(tunings):
    q = ck.Quantized.from_blocks(np.zeros((2, 34), np.uint8), "q8_0", (2, 32))
    dense = np.ones((2, 32), np.float32)
    weights = dense, ck.pack_linear(dense), q, ck.pack_linear(q)
    keys = [plan_and_key("test", ck.linear, (dense, each), {})[1] for each in weights]
    assert [key["arguments"]["weight"] for key in keys[1:]] == [
        {"type": "Packed", "dtype": "float32", "shape": [2, 32]},
        {"type": "Quantized", "format": "q8_0", "shape": [2, 32]},
        {"type": "Packed", "format": "q8_0", "shape": [2, 32]},
    ]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (A.T, {"dtype": "float32", "shape": [170, 100], "strides": [4, 680]}),
        ([1.0] * 9, {"dtype": "float64", "shape": [9], "strides": [8]}),
        ((np.int64(2), None), [2, {"type": "NoneType"}]),
        (-np.inf, {"type": "float", "value": "-inf"}),
        (np.int32, {"type": "dtype", "value": "int32"}),
        (1 << 70, {"type": "int"}),
        (ck.fuse(lambda x: x), {"type": "Fused"}),
    ],
)
def test_an_outline_is_strict_json_without_data(value, expected):
    assert json.loads(json.dumps(outline(value), allow_nan=False)) == expected
