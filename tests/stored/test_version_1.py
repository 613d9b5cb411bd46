"""Release 0.1.0 wrote the files in v1/, and every later release opens them. Never change them.

The weights were packed on AVX-512. `values.npz` holds what each stands for, by the formats'
definitions in NumPy. These tests use only public names, so that no move of code touches them.
"""

import hashlib
import json
import pickle
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import cpukernels as ck

V1 = Path(__file__).with_name("v1")
with np.load(V1 / "values.npz") as archive:
    VALUES = dict(archive)


def unpickled(name):
    return pickle.loads((V1 / f"{name}.pickle").read_bytes())


def assert_quantized(weights):
    assert len(weights) == 25
    for name, q in weights.items():
        assert (type(q), q.format) == (ck.Quantized, name.partition(".")[0])
        np.testing.assert_array_equal(ck.dequantize(q), VALUES[name], name, strict=True)


def test_saved_weights():
    loaded = ck.load_weights(V1 / "weights.safetensors")
    assert loaded.metadata == {"note": "ü"}
    assert_quantized({name: x for name, x in loaded.items() if "plain." not in name})
    plain = {name.removeprefix("plain."): x for name, x in loaded.items() if "plain." in name}
    assert (plain.pop("scalar").tolist(), plain.pop("empty").shape, len(plain)) == (1.5, (0, 2), 19)
    for dtype, x in plain.items():
        expected = np.array([[1, 2, 4], [8, 16, 32]]).astype(dtype)
        np.testing.assert_array_equal(x, expected, strict=True)


def test_pickled_quantized():
    assert_quantized(unpickled("quantized"))


def test_pickled_loaded_weights():
    """This pickle is text, and holds a path."""
    text, path = (V1 / "loaded.pickle").read_text(), V1 / "weights.safetensors"
    text = text.replace("/tmp/model.safetensors", path.as_posix())
    assert pickle.loads(text.encode("raw_unicode_escape"))["plain.scalar"] == 1.5


def test_pickled_weights_of_linear():
    weights = unpickled("packed")["linear"]
    assert len(weights) == 29
    for name, weight in weights.items():
        assert isinstance(weight, ck.Packed)
        assert weight.dtype == (name if "float" in name else "float32")
        np.testing.assert_array_equal(np.asarray(weight, np.float32), VALUES[name], name)
    for name in ("float32", "q4_0"):
        identity = np.eye(weights[name].shape[1], dtype=np.float32)
        np.testing.assert_allclose(ck.linear(identity, weights[name]).T, VALUES[name], 1e-4)


def test_pickled_weights_of_convolutions():
    weights = unpickled("packed")["conv"]
    for name in ("conv1d", "conv2d", "conv3d"):
        np.testing.assert_array_equal(np.asarray(weights[name]), VALUES[name], strict=True)
    x = np.arange(36, dtype=np.float32).reshape(1, 4, 3, 3)
    in_two_groups = (x.reshape(2, 1, 18) * VALUES["conv2d"].reshape(2, 2, 18)).sum(-1)
    np.testing.assert_allclose(ck.conv2d(x, weights["conv2d"]).reshape(2, 2), in_two_groups, 1e-4)


@pytest.mark.parametrize("kind", ["dense", "quantized", "stacked"])
def test_pickled_weights_of_experts(kind):
    weights, values = unpickled("packed")["experts"][f"{kind} experts"], VALUES[f"{kind} experts"]
    identities = np.tile(np.eye(32, dtype=np.float32), (2, 1))
    result = ck.grouped_linear(identities, weights, np.array([32, 32]))
    np.testing.assert_allclose(result.reshape(2, 32, 3).transpose(0, 2, 1), values, 1e-4)


def test_layout():
    a = np.ones((64, 96), np.float32)
    with ck.config(layout=V1 / "layout.toml"):
        layout = ck.explain(ck.matmul, a, a.T, algo="packed").layout
        assert (layout["mr"], layout["kc"]) == (6, 24)
        assert (ck.matmul(a, a.T, algo="packed") == 96).all()


def tuning_name(text):
    key = tomllib.loads(text)["tuned"]["key"]
    canonical = json.dumps(key, sort_keys=True, separators=(",", ":"))
    return f"{key['op']}-{hashlib.sha256(canonical.encode()).hexdigest()[:16]}.toml"


def test_tunings(tunings):
    """Each is copied as it would have been written on this CPU."""
    tunings.mkdir()
    for path in (V1 / "tunings").iterdir():
        text = path.read_text()
        assert tuning_name(text) == path.name
        for fact in ("cpu", "isa"):
            there = tomllib.loads(text)["tuned"]["key"][fact]
            text = text.replace(f'{fact} = "{there}"', f'{fact} = "{getattr(ck.machine(), fact)}"')
        (tunings / tuning_name(text)).write_text(text)

    def tuned(op, *args, **keywords):
        plan = ck.explain(op, *args, **keywords)
        assert plan.tuned
        return plan

    def ones(*shape):
        return np.ones(shape, np.float32)

    x, kv = ones(4, 64), np.ones((2, 100, 16), np.float16)
    image, filters = ones(1, 8, 12, 12), ck.pack_conv(ones(8, 4, 3, 3), groups=2)
    with ck.config(threads=2):
        product = tuned(ck.matmul, ones(100, 170), ones(170, 190))
        assert (product.algo, product.layout["kc"]) == ("packed", 24)
        assert tuned(ck.linear, x, ck.pack_linear(x), activation="relu").algo == "packed"
        assert tuned(ck.linear, x, ck.quantize(x, "q8_0")).algo == "float_dot"
        assert tuned(ck.conv2d, image, filters, padding=(1, 1)).algo == "im2col"
        assert tuned(ck.softmax, x, axis=0).algo == "naive"
        assert tuned(ck.sum, x, axis=1).algo == "naive"
        assert tuned(ck.sort, x).algo == "naive"
        assert tuned(ck.take, x, np.arange(2), axis=0).algo == "naive"
        with ck.config(workspace_limit=1 << 20):
            attention = tuned(ck.attention, ones(4, 2, 16), kv, kv, window=(30, None), scale=0.5)
        assert (attention.algo, attention.layout["key_block"]) == ("flash", 40)


def printed_by(line, path):
    command = [sys.executable, "-m", "cpukernels", *line.split(), path, "--json"]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert finished.stdout, finished.stderr
    return json.loads(finished.stdout)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("trace", {"matmul": 2, "conv2d": 1, "attention": 3, "take": 1}),
        ("trace-quantized", {"linear": 1, "softmax": 1, "sum": 1}),
    ],
)
def test_traces(tunings, name, calls):
    results = printed_by("tune --budget 8 --from", V1 / f"{name}.json")["results"]
    rows = {row["call"].split()[0]: row for row in results}
    assert {op: row["calls"] for op, row in rows.items()} == calls
    refused = {op for op, row in rows.items() if "budget" not in row.get("skipped", "budget")}
    assert refused <= {"take"}  # a trace lacks its indices


@pytest.mark.thorough
def test_saved_benchmarks():
    changes = printed_by("bench --rounds 1 --compare", V1 / "bench.json")["changes"]
    assert [each["name"] for each in changes] == ["exp 128x1024", "add 128x1024"]
