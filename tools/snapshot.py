"""Record what a checkout computes, to show that a refactoring changes nothing.

    python tools/snapshot.py record before.json [operator ...]   # in each checkout
    python tools/snapshot.py compare before.json after.json

A snapshot holds the chosen algorithm and a digest of every legal algorithm's result for some
thousands of seeded calls, and the instructions in the inner loops of the example calls.
"""

import hashlib
import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np

import cpukernels as ck
from cpukernels.tuning.assembly import loops_of
from cpukernels.tuning.calls import Call, operator_names
from cpukernels.tuning.examples import example_calls

SIZES = (2, 4), (5, 67), (33, 128), (70, 1030)
ARRANGEMENTS: dict[str, Any] = {
    "C": np.copy,
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
}
MOST_CYCLES = 3e8  # a slower algorithm is left out


def calls_of(name: str) -> Iterator[tuple[str, Call]]:
    """The first example in many forms, and the others as they are."""
    forms = itertools.product(("float32", "float64", "bfloat16"), SIZES, ARRANGEMENTS.items())
    for dtype, size, (how, arrange) in forms:
        call = next(example_calls(name, dtype, *size))
        args = tuple(arrange(x) if isinstance(x, np.ndarray) else x for x in call.args)
        yield f"{name} {dtype} {size} {how}", call._replace(args=args)
    for number, call in enumerate(example_calls(name, "float32")):
        seeded = {**call.kwargs, "rng": 0} if name == "sample" else call.kwargs
        yield f"{name} example {number}", call._replace(kwargs=seeded)


def digest(call: Call, algo: str) -> str:
    """Of the result or, if the call works in place, of its arguments."""
    result = call(algo=algo)
    if isinstance(result, ck.Quantized):
        result = result.data
    parts = call.args if result is None else result if isinstance(result, tuple) else [result]
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in parts)).hexdigest()[:12]


def record(names: list[str]) -> dict[str, Any]:
    """By call and algorithm."""
    found: dict[str, Any] = {}
    for label, call in itertools.chain(*map(calls_of, names)):
        plan = call.plan()
        found[f"{label}: choice"] = plan.algo
        for algo, cost in plan.candidates.items():
            if not isinstance(cost, str) and (cost < MOST_CYCLES or algo == plan.algo):
                found[f"{label}: bits of {algo}"] = digest(call, algo)
        if "example" in label:
            loops = loops_of(call.__call__)[:1]
            found[f"{label}: inner loop"] = Counter(x.name for each in loops for x in each.body)
    return found


def compare(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Print what differs, among the operators that both have."""
    ops = set.intersection(*({key.split()[0] for key in each} for each in (before, after)))
    keys = [key for key in before | after if key.split()[0] in ops]
    differing = [key for key in keys if before.get(key) != after.get(key)]
    for key in differing:
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            old, new = dict(Counter(old) - Counter(new)), dict(Counter(new) - Counter(old))
        print(f"{key}: {old} -> {new}")
    print(f"{len(differing)} of {len(keys)} entries differ")


if __name__ == "__main__":
    command, path, *rest = sys.argv[1:]
    if command == "record":
        Path(path).write_text(json.dumps(record(rest or operator_names())))
    else:
        compare(*(json.loads(Path(each).read_text()) for each in (path, *rest)))
