"""The heat equation on a plate whose edges are held fixed, by a five-point stencil."""

import numpy as np

FORMULAS = ("step",)


def inputs(dtype, side=1000):
    return (np.random.default_rng(0).random((side, side)).astype(dtype),)


def step(u, rate):
    centre = u[1:-1, 1:-1]
    return centre + rate * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre)


def main(u, steps=10):
    u = u.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = step(u, 0.2)
    return u
