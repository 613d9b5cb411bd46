"""Lloyd's algorithm for k-means."""

import numpy as np

FORMULAS = ("nearest",)


def inputs(dtype, n=20_000, features=16, k=16):
    rng = np.random.default_rng(0)
    centres = 4 * rng.standard_normal((k, features))
    points = centres[np.arange(n) % k] + rng.standard_normal((n, features))
    return points.astype(dtype), k


def nearest(points, centres):
    return ((points[:, None] - centres) ** 2).sum(-1).argmin(1)


def main(points, k, steps=5):
    centres = points[:k]
    for _ in range(steps):
        labels = nearest(points, centres)
        centres = np.stack([np.mean(points[labels == j], axis=0) for j in range(k)])
    return centres
