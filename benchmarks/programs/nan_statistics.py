"""Statistics of sensors' readings with gaps, and how far each day strays from them."""

import numpy as np

FORMULAS = ("summary",)


def inputs(dtype, days=4000, sensors=500):
    rng = np.random.default_rng(0)
    readings = rng.normal(20, 5, (days, sensors))
    readings[rng.random(readings.shape) < 0.1] = np.nan
    return (readings.astype(dtype),)


def summary(readings):
    mean, deviation = np.nanmean(readings, axis=0), np.nanstd(readings, axis=0)
    excess = np.maximum(np.abs(readings - mean) / deviation - 2, 0)
    spread = np.nanmax(readings, axis=0) - np.nanmin(readings, axis=0)
    return mean, deviation, spread, np.nansum(excess, axis=1)


def main(readings):
    return summary(readings)
