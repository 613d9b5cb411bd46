"""Bodies that attract each other, by the direct sum."""

import numpy as np

FORMULAS = ("accelerations",)


def inputs(dtype, n=600):
    rng = np.random.default_rng(0)
    positions, velocities = rng.standard_normal((2, n, 3)).astype(dtype)
    return positions, velocities, rng.uniform(0.5 / n, 1.5 / n, n).astype(dtype)


def accelerations(positions, masses, softening):
    offsets = positions[None, :, :] - positions[:, None, :]
    squared = np.sum(offsets**2, axis=-1) + softening**2
    pull = masses / (squared * np.sqrt(squared))
    return np.sum(offsets * pull[:, :, None], axis=1)


def main(positions, velocities, masses, dt=0.01, steps=3):
    for _ in range(steps):
        velocities = velocities + dt * accelerations(positions, masses, 0.1)
        positions = positions + dt * velocities
    return positions, velocities
