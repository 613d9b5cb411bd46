import json
from pathlib import Path

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.dispatch.explaining import plan_and_key
from cpukernels.testing.strategies import random_values
from cpukernels.tuning.replay import read_trace

SAMPLE = Path(__file__).parents[1] / "stored/v1/trace.json"
A = random_values((64, 64), np.float32)

pytestmark = pytest.mark.thorough


def key_of(op, *args, **kwargs):
    return plan_and_key("test", op, args, kwargs)[1]


def assert_rebuilt(tmp_path, op, *args, **kwargs):
    with ck.config(threads=3, workspace_limit=1 << 28):
        key = key_of(op, *args, **kwargs)
        with ck.profile() as profile:
            for _ in range(2):
                op(*args, **kwargs)
    profile.save_trace(tmp_path / "trace.json")
    (traced,) = read_trace(tmp_path / "trace.json")
    with traced.config():
        call = traced.rebuild()
        assert (traced.calls, key_of(call.op, *call.args, **call.kwargs)) == (2, key)
        assert np.isfinite(call()).all()


def test_a_rebuilt_call_has_the_key_of_the_recorded_one(tmp_path):
    assert_rebuilt(tmp_path, ck.matmul, A[::-1], np.broadcast_to(A[0], A.shape), out=A.copy())
    assert_rebuilt(tmp_path, ck.linear, A, ck.pack_linear(A), A[0], activation="relu")
    assert_rebuilt(tmp_path, ck.add, A, 2.5)


@pytest.mark.thorough
def test_so_has_one_of_each_kind(tmp_path):
    x, weight = A.reshape(1, 16, 16, 16), ck.pack_conv(A[:16, :36].reshape(16, 4, 3, 3), groups=4)
    assert_rebuilt(tmp_path, ck.conv2d, x, weight, padding=[(1, 0), 1], channels_last=True)
    assert_rebuilt(tmp_path, ck.conv_transpose2d, x, weight, stride=2)
    assert_rebuilt(tmp_path, ck.attention, x, x, x, mask=x[0, 0] > 0, window=(None, 2))
    assert_rebuilt(tmp_path, ck.matmul, A.astype("int8"), A.astype("int8"), dtype=np.int32)
    assert_rebuilt(tmp_path, ck.softmax, A.astype("bfloat16"), axis=0)
    assert_rebuilt(tmp_path, ck.layer_norm, A, A[0], eps=1e-6)
    assert_rebuilt(tmp_path, ck.sum, x, axis=(0, 2))
    assert_rebuilt(tmp_path, ck.concatenate, [A, A.T], axis=1)
    assert_rebuilt(tmp_path, ck.linear, A, ck.quantize(A, "q4_0"))
    assert_rebuilt(tmp_path, ck.linear, A, ck.pack_linear(ck.quantize(A, "int8", axis=0)))


def test_a_trace_of_version_1_still_opens():
    """The file was written by release 0.1. Never change it."""
    groups = {str(each): each for each in read_trace(SAMPLE)}
    assert {name: each.calls for name, each in groups.items()} == {
        "matmul 100x160 160x190": 2,
        "conv2d 1x8x12x12 8x4x3x3": 1,
        "attention 2x1x16 2x40x16 2x40x16": 3,
        "take 100x160 3": 1,
    }
    assert groups["matmul 100x160 160x190"].rebuild().kwargs["b"].strides == (4, 640)
    conv = groups["conv2d 1x8x12x12 8x4x3x3"].rebuild().kwargs
    assert (conv["weight"].groups, conv["padding"], conv["activation"]) == (2, (1, 1), "relu")
    assert groups["attention 2x1x16 2x40x16 2x40x16"].rebuild().kwargs["causal"] is True
    with pytest.raises(ValueError, match="depends on the values of indices"):
        groups["take 100x160 3"].rebuild()


def edited(tmp_path, old, new):
    text = json.dumps(json.loads(SAMPLE.read_bytes()))
    assert old in text
    (tmp_path / "mine.json").write_text(text.replace(old, new))
    return tmp_path / "mine.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_as_other_programs_save_it(tmp_path, encoding):
    trace = json.loads(SAMPLE.read_bytes())
    trace["traceEvents"].insert(0, {"ph": "M", "name": "process_name"})
    text = json.dumps(trace, indent=1, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "mine.json").write_bytes(text.encode(encoding))
    assert read_trace(tmp_path / "mine.json") == read_trace(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ("cpukernels.trace", "other", "not written by"),
        ("traceEvents", "events", "no list of traceEvents"),
        ('"dur"', '"time"', "event 1 is damaged: it lacks 'dur'"),
        ('"threads": 1', '"threads": "all"', "event 1 is damaged: config: threads"),
        ('"matmul"', r'"\u001b[32mmatmul"', "event 1 is damaged: .*printable"),
        ('"matmul"', "null", "event 1 is damaged: .*printable"),
        ('"dur":', '"dur": NaN, "was":', "event 1 is damaged: dur must be"),
        ("}]", "}", "not valid JSON"),
    ],
)
def test_a_damaged_trace_is_named(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=f"mine.json: .*{message}"):
        read_trace(edited(tmp_path, old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"matmul"', '"save_weights"', "no operator 'save_weights'"),
        ('"float32"', '"object"', "dtype must be"),
        ("[100, 160]", "[100000000000, 160]", "are free"),
        ("[100, 160]", "[100]", "not of one array"),
        ("[100, 160]", "[100, 7]", "inner dimension"),
        ("[640, 4]", f"[{2**62}, 4]", "invalid|Maximum"),
        ('"b":', '"c":', "invalid"),
    ],
)
def test_a_call_that_cannot_be_rebuilt_gives_the_reason(tmp_path, old, new, message):
    (traced,) = (each for each in read_trace(edited(tmp_path, old, new)) if each.calls == 2)
    with pytest.raises(ValueError, match=message):
        traced.rebuild()
