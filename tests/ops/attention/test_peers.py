"""Agreement with PyTorch, and with the cases that the onnx package defines."""

import warnings

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.floats import eps
from cpukernels.testing.strategies import random_values
from tests.support.checks import legal_algorithms

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("how", ["plain", "causal", "bool", "additive"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (130, 130), (64, 300)])
def test_pytorch(how, queries, keys):
    import torch
    from torch.nn.attention.bias import causal_lower_right

    shapes = (2, 8, queries, 48), (2, 2, keys, 48), (2, 2, keys, 20), (2, 1, queries, keys)
    q, k, v, bias = (torch.from_numpy(random_values(x, "f4", i)) for i, x in enumerate(shapes))
    bias[1, 0, 0] = -np.inf
    mask = {"bool": bias > 0, "additive": bias}.get(how)
    theirs = causal_lower_right(queries, keys) if how == "causal" else mask
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, theirs, enable_gqa=True)
    for algo in legal_algorithms(ck.attention, q, k, v):
        result = ck.attention(q, k, v, mask=mask, causal=how == "causal", algo=algo)
        np.testing.assert_allclose(result, expected, rtol=0, atol=3e-6)


def onnx_cases(op):
    """The name, inputs, attributes and first output of each case that is a single `op`."""
    from onnx.backend.test.case.node import collect_testcases
    from onnx.helper import get_attribute_value

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        nodes = case.model.graph.node if case.model else []
        if [node.op_type for node in nodes] == [op]:
            (given, outputs), node = case.data_sets[0], nodes[0]
            given = iter(given)
            inputs = [next(given) if name else None for name in node.input]
            attributes = {each.name: get_attribute_value(each) for each in node.attribute}
            yield case.name, inputs, attributes, outputs[0]


def by_head(x, heads):
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) if x.ndim == 3 else x


def extended(x, axis, length, fill):
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, length - x.shape[axis]
    return np.pad(x, widths, constant_values=fill)


def onnx_attention(attributes, q, k, v, mask=None, past_k=None, past_v=None, lengths=None):
    """ONNX puts the first query after the past; padding makes that our alignment too."""
    q = by_head(q, attributes.get("q_num_heads"))
    k, v = (by_head(x, attributes.get("kv_num_heads")) for x in (k, v))
    past = 0 if past_k is None else past_k.shape[2]
    if past_k is not None:
        k, v = np.concatenate((past_k, k), 2), np.concatenate((past_v, v), 2)
    mask = np.ones(k.shape[2], bool) if mask is None else mask
    hidden = False if mask.dtype == bool else -np.inf
    mask = np.broadcast_to(extended(mask, -1, k.shape[2], hidden), (*q.shape[:3], k.shape[2]))
    sides = (attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    options = {
        "causal": attributes.get("is_causal", 0),
        "scale": attributes.get("scale"),
        "window": [None if side < 0 else side for side in sides],
        "softcap": attributes.get("softcap") or None,
    }
    for b, queries in enumerate(q):
        count = queries.shape[1]
        keys, offset = (k.shape[2], past) if lengths is None else (lengths[b], lengths[b] - count)
        total = max(keys, offset + count)
        cache = (extended(x[b, :, :keys], 1, total, np.nan) for x in (k, v))
        seen = extended(extended(mask[b, ..., :keys], 2, total, hidden), 1, total - offset, hidden)
        padded = extended(queries, 1, total - offset, 0)
        yield ck.attention(padded, *cache, mask=seen, **options)[:, :count]


def assert_close(result, expected, name):
    """The cases' own results are rounded to their dtype after every step."""
    assert result.dtype == expected.dtype, name
    tolerance = 8 * eps(expected.dtype) * np.abs(expected.astype("f8")).max()
    np.testing.assert_allclose(
        result.astype("f8"), expected.astype("f8"), 0, tolerance, err_msg=name
    )


def test_the_attention_cases_of_onnx():
    cases = list(onnx_cases("Attention"))
    assert len(cases) > 60
    for name, inputs, attributes, expected in cases:
        result = np.stack(list(onnx_attention(attributes, *inputs)))
        assert_close(result, by_head(expected, result.shape[1]), name)


def test_the_rotary_embedding_cases_of_onnx():
    """Their tables are random, so each entry is a turn, which `rope` does, and a stretch."""
    cases = list(onnx_cases("RotaryEmbedding"))
    assert len(cases) >= 8
    for name, (x, cos, sin, *ids), attributes, expected in cases:
        x, interleaved = by_head(x, attributes.get("num_heads")), attributes.get("interleaved", 0)
        table, result = (cos.astype("f8") + 1j * sin)[tuple(ids)], np.empty_like(x)
        options = {"interleaved": interleaved, "rotary_dim": attributes.get("rotary_embedding_dim")}
        for b, t in np.ndindex(table.shape[:2]):
            turned = ck.rope(x[b, :, t, None], [1], inv_freq=np.angle(table[b, t]), **options)[:, 0]
            stretch = (np.repeat if interleaved else np.tile)(np.abs(table[b, t]), 2)
            result[b, :, t] = turned * extended(stretch, 0, x.shape[-1], 1)
        assert_close(result, by_head(expected, x.shape[1]), name)
