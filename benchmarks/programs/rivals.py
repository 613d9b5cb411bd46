"""The programs' formulas as a user would rewrite them for numexpr, and as plain `@njit` loops.

numexpr reduces only as its last step, and more slowly than NumPy, which therefore does that part.
"""

import numba
import numexpr
import numpy as np

from benchmarks.programs.haversine import RADIUS

njit = numba.njit(error_model="numpy")


def _evaluate(expression, **names):
    """A Python float would make the whole expression float64."""
    dtype = next(iter(names.values())).dtype
    return numexpr.evaluate(expression, {key: np.asarray(x, dtype) for key, x in names.items()})


class Numexpr:
    @staticmethod
    def nearest(points, centres):
        return _evaluate("(a - b) ** 2", a=points[:, None], b=centres).sum(-1).argmin(1)

    @staticmethod
    def distances(a, b):
        return _evaluate("sqrt(s)", s=_evaluate("(a - b) ** 2", a=a[:, None], b=b).sum(-1))

    @staticmethod
    def standardised(x):
        mean = x.mean(0)
        deviation = np.sqrt(_evaluate("(x - mean) ** 2", x=x, mean=mean).mean(0))
        return _evaluate("(x - mean) / deviation", x=x, mean=mean, deviation=deviation)

    @staticmethod
    def residuals(x, approximation):
        return np.sqrt(_evaluate("(x - y) ** 2", x=x, y=approximation).sum(1))

    @staticmethod
    def softmax(scores, scale):
        top = scores.max(-1, keepdims=True)
        weights = _evaluate("exp((x - top) * scale)", x=scores, top=top, scale=scale)
        return _evaluate("x / total", x=weights, total=weights.sum(-1, keepdims=True))

    @staticmethod
    def summary(x):
        count = _evaluate("x == x", x=x).sum(0, x.dtype)
        mean = _evaluate("where(x == x, x, 0)", x=x).sum(0) / count
        deviation = np.sqrt(_evaluate("where(x == x, (x - m) ** 2, 0)", x=x, m=mean).sum(0) / count)
        excess = "where(abs(x - m) > 2 * s, abs(x - m) / s - 2, 0)"
        spread = np.nanmax(x, 0) - np.nanmin(x, 0)
        return mean, deviation, spread, _evaluate(excess, x=x, m=mean, s=deviation).sum(1)

    @staticmethod
    def accelerations(positions, masses, softening):
        x, y, z = positions.T.copy()
        ends = {"x": x, "y": y, "z": z, "u": x[:, None], "v": y[:, None], "w": z[:, None]}
        squared = _evaluate(
            "(x - u) ** 2 + (y - v) ** 2 + (z - w) ** 2 + e", **ends, e=softening**2
        )
        pull = _evaluate("m / (s * sqrt(s))", m=masses, s=squared)
        parts = [_evaluate("(x - u) * p", x=c, u=c[:, None], p=pull).sum(1) for c in (x, y, z)]
        return np.stack(parts, 1)

    @staticmethod
    def step(u, rate):
        sides = {"n": u[:-2, 1:-1], "s": u[2:, 1:-1], "w": u[1:-1, :-2], "e": u[1:-1, 2:]}
        return _evaluate("c + rate * (n + s + w + e - 4 * c)", c=u[1:-1, 1:-1], rate=rate, **sides)

    @staticmethod
    def to_nearest(places, stations):
        (a, b), (c, d) = np.radians(places).T[..., None], np.radians(stations).T.copy()
        h = "sin((a - c) / 2) ** 2 + p * q * sin((b - d) / 2) ** 2"
        names = {"a": a, "b": b, "c": c, "d": d, "p": np.cos(a), "q": np.cos(c), "r": 2 * RADIUS}
        return _evaluate(f"r * arcsin(sqrt({h}))", **names).min(1)


@njit
def _squared_distance(a, b):
    total = a.dtype.type(0)
    for k in range(len(a)):
        total += (a[k] - b[k]) ** 2
    return total


class Loops:
    @staticmethod
    @njit
    def nearest(points, centres):
        labels = np.zeros(len(points), np.intp)
        for i in range(len(points)):
            least = np.inf
            for j in range(len(centres)):
                squared = _squared_distance(points[i], centres[j])
                if squared < least:
                    least, labels[i] = squared, j
        return labels

    @staticmethod
    @njit
    def distances(a, b):
        result = np.empty((len(a), len(b)), a.dtype)
        for i in range(len(a)):
            for j in range(len(b)):
                result[i, j] = np.sqrt(_squared_distance(a[i], b[j]))
        return result

    @staticmethod
    @njit
    def standardised(x):
        (n, d), result = x.shape, np.empty_like(x)
        mean, squares = np.zeros(d, x.dtype), np.zeros(d, x.dtype)
        for i in range(n):
            for j in range(d):
                mean[j] += x[i, j]
        mean /= n
        for i in range(n):
            for j in range(d):
                squares[j] += (x[i, j] - mean[j]) ** 2
        deviation = np.sqrt(squares / n).astype(x.dtype)
        for i in range(n):
            for j in range(d):
                result[i, j] = (x[i, j] - mean[j]) / deviation[j]
        return result

    @staticmethod
    @njit
    def residuals(x, approximation):
        result = np.empty(len(x), x.dtype)
        for i in range(len(x)):
            result[i] = np.sqrt(_squared_distance(x[i], approximation[i]))
        return result

    @staticmethod
    @njit
    def softmax(scores, scale):
        result, factor = scores.copy(), scores.dtype.type(scale)
        for row in result.reshape(-1, scores.shape[-1]):
            top, total = row.max(), scores.dtype.type(0)
            for j in range(len(row)):
                row[j] = np.exp((row[j] - top) * factor)
                total += row[j]
            row /= total
        return result

    @staticmethod
    @njit
    def summary(x):
        n, d = x.shape
        (count, mean, squares), excess = np.zeros((3, d), x.dtype), np.zeros(n, x.dtype)
        low, high = np.full(d, np.inf, x.dtype), np.full(d, -np.inf, x.dtype)
        for i in range(n):
            for j in range(d):
                if not np.isnan(x[i, j]):
                    count[j] += 1
                    mean[j] += x[i, j]
                    low[j], high[j] = min(low[j], x[i, j]), max(high[j], x[i, j])
        mean /= count
        for i in range(n):
            for j in range(d):
                if not np.isnan(x[i, j]):
                    squares[j] += (x[i, j] - mean[j]) ** 2
        deviation = np.sqrt(squares / count)
        for i in range(n):
            for j in range(d):
                score = abs(x[i, j] - mean[j]) / deviation[j]
                if score > 2:
                    excess[i] += score - 2
        return mean, deviation, high - low, excess

    @staticmethod
    @njit
    def accelerations(p, masses, softening):
        result, floor = np.empty_like(p), p.dtype.type(softening**2)
        for i in range(len(p)):
            ax = ay = az = p.dtype.type(0)
            for j in range(len(p)):
                x, y, z = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
                squared = x * x + y * y + z * z + floor
                pull = masses[j] / (squared * np.sqrt(squared))
                ax, ay, az = ax + x * pull, ay + y * pull, az + z * pull
            result[i] = ax, ay, az
        return result

    @staticmethod
    @njit
    def step(u, rate):
        result = np.empty((u.shape[0] - 2, u.shape[1] - 2), u.dtype)
        factor, four = u.dtype.type(rate), u.dtype.type(4)
        for i in range(result.shape[0]):
            for j in range(result.shape[1]):
                sides = u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2]
                result[i, j] = u[i + 1, j + 1] + factor * (sides - four * u[i + 1, j + 1])
        return result

    @staticmethod
    @njit
    def to_nearest(places, stations):
        p, s, half = np.radians(places), np.radians(stations), places.dtype.type(0.5)
        result, cosines = np.full(len(p), np.inf, p.dtype), np.cos(s[:, 0])
        for i in range(len(p)):
            cosine = np.cos(p[i, 0])
            for j in range(len(s)):
                north, east = (p[i, 0] - s[j, 0]) * half, (p[i, 1] - s[j, 1]) * half
                h = np.sin(north) ** 2 + cosine * cosines[j] * np.sin(east) ** 2
                result[i] = min(result[i], 2 * RADIUS * np.arcsin(np.sqrt(h)))
        return result
