"""Principal components of standardised data, and what they leave unexplained in each sample."""

import numpy as np

FORMULAS = ("standardised", "residuals")


def inputs(dtype, n=20_000, features=64, rank=8):
    rng = np.random.default_rng(0)
    signal = rng.standard_normal((n, rank)) @ rng.standard_normal((rank, features))
    return (5 + signal + rng.standard_normal((n, features))).astype(dtype), rank


def standardised(x):
    return (x - np.mean(x, axis=0)) / np.std(x, axis=0)


def residuals(x, approximation):
    return np.sqrt(np.sum((x - approximation) ** 2, axis=1))


def main(x, rank):
    z = standardised(x)
    variances, vectors = np.linalg.eigh(np.dot(z.T, z) / len(z))
    components = vectors[:, -rank:]
    return variances, residuals(z, np.dot(np.dot(z, components), components.T))
