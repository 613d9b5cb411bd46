"""The distance over the globe from each place to its nearest station."""

import numpy as np

FORMULAS = ("to_nearest",)
RADIUS = 6371.0  # km


def inputs(dtype, places=4000, stations=500):
    rng = np.random.default_rng(0)
    return tuple(rng.uniform((-60, 0), (60, 120), (n, 2)).astype(dtype) for n in (places, stations))


def to_nearest(places, stations):
    p, s = np.radians(places)[:, None], np.radians(stations)
    north, east = p[..., 0] - s[:, 0], p[..., 1] - s[:, 1]
    h = np.sin(north / 2) ** 2 + np.cos(p[..., 0]) * np.cos(s[:, 0]) * np.sin(east / 2) ** 2
    return np.min(2 * RADIUS * np.arcsin(np.sqrt(h)), axis=1)


def main(places, stations):
    return to_nearest(places, stations)
