"""Print the worst error of each function of `cpukernels.simd.maths`, as a Markdown table.

    python tools/sweep_errors.py [--stride N] [--samples N] [function ...]

Every float32 (every Nth, with `--stride`) is compared with the float64 function, in a compiled
loop. The float64 function is in turn compared with mpmath, on random samples.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

import cpukernels as ck
from cpukernels.jit.compiled import Static
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, bitcast, cast, inline, iota, maths, select, splat, store, traced

_LANES, _TASKS = 16, 256
_OF_ANY_SIZE = "sin", "cos", "tan", "cbrt"


def _logistic(x: Any) -> Any:
    return 1 / (1 + mp.exp(-x))


def _gelu_tanh(x: Any) -> Any:
    return x * _logistic(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


EXACT: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(mp, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh")},
    **{name: getattr(mp, name) for name in ("log10", "tan", "sinh", "cosh")},
    **{"arc" + x: getattr(mp, "a" + x) for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "exp2": lambda x: 2**x,
    "log2": lambda x: mp.log(x, 2),
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "erf": mp.erf,
    "sigmoid": _logistic,
    "silu": lambda x: x * _logistic(x),
    "gelu": lambda x: x * mp.ncdf(x),
    "gelu_tanh": _gelu_tanh,
}


class _Sweep(NamedTuple):
    name: Any  # a `Static` str
    stride: int
    task_vectors: int


@traced
def _error(name: str, x: Any) -> Any:
    """In units of the last place of the exact result, were it a float32."""
    function = getattr(maths, name)
    result, exact = function(x), function(cast(x, "float64"))
    binade = bitcast(bitcast(exact, "int64") & 0x7FF << 52, "float64")
    error = abs(cast(result, "float64") - exact) / select(binade < 2.0**-126, 2.0**-126, binade)
    same_infinity = (abs(result) == math.inf) & (result == cast(exact, "float32"))
    agree = same_infinity | ((result != result) & (exact != exact))
    return select(agree, 0, select(error != error, math.inf, error * 2.0**23))


@inline
def _task(index: int, _: Span, sweep: _Sweep, errors: Span, places: Span) -> None:
    worst, place = splat(0, "float64", _LANES), splat(0, "float32", _LANES)
    for i in range(index * sweep.task_vectors, (index + 1) * sweep.task_vectors):
        x = bitcast((iota("uint32", _LANES) + i * _LANES) * sweep.stride, "float32")
        error = _error(sweep.name, x)
        worst, place = select(error > worst, error, worst), select(error > worst, x, place)
    store(errors, index * _LANES, worst)
    store(places, index * _LANES, place)


@kernel
def _sweep(team: Team, sweep: _Sweep, errors: Span, places: Span) -> None:
    parallel(team, _TASKS, _task, (sweep, errors, places))


def worst_float32(name: str, stride: int) -> tuple[float, np.float32]:
    """The worst error in ULP, and its argument."""
    errors, places = np.empty(_TASKS * _LANES), np.empty(_TASKS * _LANES, np.float32)
    sweep = _Sweep(Static(name), stride, math.ceil(2**32 / stride / errors.size))
    _sweep.bind(sweep, ("float64", "float32"), ck.get_num_threads())(errors, places)
    return float(errors.max()), places[errors.argmax()]


def worst_against_mpmath(function: Callable[..., Any], exact: Callable[..., Any], *x: Any) -> float:
    """The worst error in ULP of their dtype, over arrays of finite arguments."""
    worst, dtype, tiny = 0.0, x[0].dtype.type, float(np.finfo(x[0].dtype).smallest_subnormal)
    with mp.workprec(120), np.errstate(over="ignore"):
        for result, *arguments in zip(*(each.tolist() for each in (function(*x), *x)), strict=True):
            wanted = exact(*map(mp.mpf, arguments))
            rounded = dtype(float(wanted))
            if not (math.isinf(result) and result == rounded):
                error = abs(result - wanted) / max(float(np.spacing(abs(rounded))), tiny)
                worst = max(worst, float(error) if math.isfinite(error) else math.inf)
    return worst


def worst_float64(name: str, samples: int) -> float:
    """On arguments of every scale, and many of the scales at which the functions bend."""
    rng = np.random.default_rng(0)
    largest = 1023 if name.startswith(("log", "arc")) or name in _OF_ANY_SIZE else 10
    x = np.exp2(
        np.r_[rng.uniform(-1074, largest, samples // 4), rng.uniform(-8, 10, samples * 3 // 4)]
    )
    if name in ("arcsin", "arccos", "arctanh"):
        x = np.where(x < 1, x, 1 - 1 / (1 + np.minimum(x, 2.0**50)))
    if name == "arccosh":
        x += 1
    elif name not in ("log", "log2", "log10"):
        x = np.where((rng.random(x.size) < 0.5) & ((name != "log1p") | (x < 1)), -x, x)
    return worst_against_mpmath(operator_for(name), EXACT[name], x)


def operator_for(name: str) -> Callable[..., Any]:
    """What runs a function on arrays. A few are offered only within `fuse`."""
    if name == "gelu_tanh":
        return lambda x: ck.gelu(x, "tanh")
    return getattr(ck, name, None) or ck.fuse(getattr(np, name))


def main() -> None:
    parser = argparse.ArgumentParser(description="The worst error of each function, in ULP.")
    parser.add_argument("functions", nargs="*", default=list(EXACT), help=", ".join(EXACT))
    parser.add_argument("--stride", type=int, default=1, help="take every Nth float32")
    parser.add_argument("--samples", type=int, default=20000, help="of float64")
    options = parser.parse_args()
    if options.stride < 1 or options.samples < 4 or not EXACT.keys() >= {*options.functions}:
        parser.error(f"expected a positive stride, 4 samples or more, and any of {list(EXACT)}")
    print("| Function | float32, ULP | at | float64, ULP |\n|---|---|---|---|")
    for name in options.functions:
        error, place = worst_float32(name, options.stride)
        sampled = worst_float64(name, options.samples)
        print(f"| `{name}` | {error:.2f} | {place!s} | {sampled:.2f} |", flush=True)


if __name__ == "__main__":
    main()
