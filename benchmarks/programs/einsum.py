"""Attention, written with `einsum`."""

import numpy as np

FORMULAS = ("softmax",)


def inputs(dtype, batch=2, length=256, heads=8, depth=32):
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal((3, batch, length, heads, depth)).astype(dtype))


def softmax(scores, scale):
    weights = np.exp((scores - np.max(scores, axis=-1, keepdims=True)) * scale)
    return weights / np.sum(weights, axis=-1, keepdims=True)


def main(q, k, v):
    scores = np.einsum("bqhd,bkhd->bhqk", q, k, optimize=True)
    weights = softmax(scores, q.shape[-1] ** -0.5)
    return np.einsum("bhqk,bkhd->bqhd", weights, v, optimize=True)
