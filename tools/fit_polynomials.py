"""Fit the polynomials of `cpukernels.simd.maths`, and print its `coefficients.py`.

    python tools/fit_polynomials.py > cpukernels/simd/maths/coefficients.py

Each fit minimises the worst weighted error on a grid. The coefficients are rounded one at a time,
lowest first, and the rest are fitted again to make up for each rounding. Residuals are computed
with mpmath, so that float64's own rounding does not limit a float64 fit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

DIGITS = 50  # that mpmath must work with
_POINTS = 400


class Fit(NamedTuple):
    """A polynomial p for which `weight(x) * |p(x) - function(x)|` is small between two ends."""

    function: Callable[[Any], Any]
    weight: Callable[[Any], Any]  # turns an error of p into a relative error of the result
    low: float
    high: float
    terms: int


def _minimax(basis: Any, target: Any) -> Any:
    """Lawson's iteration: least squares, with ever more weight on the points that fit worst."""
    orthogonal, triangle = np.linalg.qr(basis)
    emphasis = np.ones(len(target))
    for _ in range(60):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(orthogonal * root[:, None], target * root)[0]
        emphasis *= np.abs(orthogonal @ solution - target) + 1e-300
        emphasis = emphasis / emphasis.max() + 1e-12
    return np.linalg.solve(triangle, solution)


def solve(fit: Fit, element: str) -> tuple[list[float], float]:
    """The coefficients, lowest first and exact in `element`, and their worst weighted error."""
    nodes = np.cos(np.pi * (np.arange(_POINTS) + 0.5) / _POINTS)
    grid = (fit.low + fit.high) / 2 + (fit.high - fit.low) / 2 * nodes
    points = [(x, fit.function(x), fit.weight(x)) for x in map(mp.mpf, grid)]
    basis = np.array([[float(w * x**k) for k in range(fit.terms)] for x, _, w in points])
    terms = [mp.mpf(0)] * fit.terms

    def residuals() -> Any:
        return np.array([float(w * (y - mp.polyval(terms[::-1], x))) for x, y, w in points])

    for k in range(fit.terms):
        for _ in range(1 if k else 4):
            for i, correction in enumerate(_minimax(basis[:, k:], residuals()), k):
                terms[i] += correction
        terms[k] = mp.mpf(float(np.dtype(element).type(float(terms[k]))))
    return [float(each) for each in terms], np.abs(residuals()).max()


def _normal_tail(t: Any) -> Any:
    a = 2 * t / (1 - t)
    return (a + 2) * mp.ncdf(-a) * mp.exp(a * a / 2)


def _odd(function: Callable[[Any], Any], limit: float, terms: int) -> Fit:
    """The fit for `function(x) = x + x**3 p(x**2)`, up to a limit for x."""

    def slope(z: Any) -> Any:
        return function(mp.sqrt(z)) / mp.sqrt(z)

    return Fit(lambda z: (slope(z) - 1) / z, lambda z: z / slope(z), 0, limit**2, terms)


def fits(single: bool) -> dict[str, tuple[str, Fit]]:
    """By name, what each polynomial p stands for, and its fit for float32 or else float64."""
    half_ln2, quarter_turn = 0.3467, 1.5712  # with room for a quotient that rounds the other way

    def pick(for_float32: Any, for_float64: Any) -> Any:
        return for_float32 if single else for_float64

    centre = pick(0, 0.5)  # a long polynomial about one end of its interval would cancel
    return {
        "EXP": (
            "exp(r) = 1 + r p(r), for |r| <= ln(2) / 2",
            Fit(
                lambda r: mp.expm1(r) / r,
                lambda r: abs(r) / mp.exp(r),
                -half_ln2,
                half_ln2,
                pick(5, 11),
            ),
        ),
        "EXPM1": (
            "exp(r) - 1 = r + r**2 p(r), for |r| <= ln(2) / 2",
            Fit(
                lambda r: (mp.expm1(r) - r) / r**2,
                lambda r: r**2 / abs(mp.expm1(r)),
                -half_ln2,
                half_ln2,
                pick(5, 11),
            ),
        ),
        "LOG1P": (
            "log(1 + f) = f + f**2 p(f), for -1/4 <= f <= 1/2",
            Fit(
                lambda f: (mp.log1p(f) - f) / f**2,
                lambda f: f**2 / abs(mp.log1p(f)),
                -0.25,
                0.5,
                pick(8, 20),
            ),
        ),
        "ATANH": (
            "atanh(s) = s + s**3 / 3 + s**5 p(s**2), for |s| <= 1/5",
            Fit(
                lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
                lambda z: z**2,
                0,
                0.0401,
                pick(3, 8),
            ),
        ),
        "SIN": (
            "sin(r) = r + r**3 p(r**2), for |r| <= pi / 2",
            _odd(mp.sin, quarter_turn + pick(0.01, 0), pick(4, 8)),
        ),
        "TAN": (
            "tan(r) = r + r**3 p(r**2), for |r| <= pi / 4",
            _odd(mp.tan, (quarter_turn + pick(0.01, 0)) / 2, pick(7, 15)),
        ),
        "ARCSIN": (
            "arcsin(s) = s + s**3 p(s**2), for |s| <= 1/2",
            _odd(mp.asin, 0.5, pick(5, 13)),
        ),
        "ARCTAN": (
            "arctan(t) = t + t**3 p(t**2), for |t| <= 1",
            _odd(mp.atan, 1, pick(8, 20)),
        ),
        "ERF": (
            "erf(a) = 1 - (1 - (a + a p(a)) / 4)**4, from 0 until it rounds to 1",
            Fit(
                lambda a: 4 * (1 - mp.erfc(a) ** 0.25) / a - 1,
                # The floor holds the fit tight at the far end, so that erf(inf) is exactly 1.
                lambda a: a * (mp.erfc(a) + pick(1e-6, 1e-15)) ** 0.75 / mp.erf(a),
                0,
                pick(4, 6),
                pick(10, 27),
            ),
        ),
        "NORMAL_TAIL": (
            "a Phi(-a) = exp(-a**2 / 2) t p(t), with t = a / (a + 2); for float64, p(t - 1/2)",
            Fit(
                lambda u: _normal_tail(u + centre),
                lambda u: 1 / _normal_tail(u + centre),
                -centre,
                pick(0.88, 0.951) - centre,
                pick(11, 32),
            ),
        ),
    }


def main() -> None:
    mp.mp.dps = DIGITS
    print('"""Polynomials, lowest term first. `tools/fit_polynomials.py` writes this file."""')
    tables = {"float32": fits(single=True), "float64": fits(single=False)}
    for name, (meaning, _) in tables["float32"].items():
        print(f"\n# {meaning}\n{name} = {{")
        for element, table in tables.items():
            terms, error = solve(table[name][1], element)
            print(f'    "{element}": (  # relative error {error:.1e}')
            for term in terms:
                print(f"        {np.dtype(element).type(term)!s},")
            print("    ),")
        print("}")
    print("\n# Their sum is 2**600 / pi, to 1166 bits\nINVERSE_PI = (")
    with mp.workprec(1300):
        rest = 2**600 / mp.pi
        for _ in range(22):
            print(f"    {float(rest)},")
            rest -= float(rest)
    print(")")


if __name__ == "__main__":
    main()
