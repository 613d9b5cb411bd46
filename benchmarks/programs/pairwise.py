"""The Euclidean distance between each point of one set and each of another."""

import numpy as np

FORMULAS = ("distances",)


def inputs(dtype, n=1000, m=800, features=16):
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal((count, features)).astype(dtype) for count in (n, m))


def distances(a, b):
    return np.sqrt(((a[:, None] - b) ** 2).sum(-1))


def main(a, b):
    return distances(a, b)
