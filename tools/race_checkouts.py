"""Race this checkout against another, such as a worktree of an earlier commit.

    python tools/race_checkouts.py OTHER kernels [family ...]    # the table of benchmark cases
    python tools/race_checkouts.py OTHER calls [operator ...]    # tiny calls: what a call costs
    python tools/race_checkouts.py OTHER compile [operator ...]  # first calls, with no cache

Each checkout runs in a process of its own, and they take turns. A ratio is the other's time over
ours. `CPUKERNELS_NUM_THREADS` sets the threads.
"""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

ROUNDS, TURN_SECONDS = 5, 0.01


def contenders(what: str) -> dict[str, Callable[[], Callable[[], Any]]]:
    """By family and name, what prepares each call. It imports from the checkout that it runs in."""
    threads = importlib.import_module("cpukernels").get_num_threads()
    if what == "kernels":
        sys.modules.update(dict.fromkeys(("torch", "onnxruntime", "cv2")))  # type: ignore[arg-type]
        table = importlib.import_module("cpukernels.bench.cases").cases_by_family()
        return {
            f"{family}: {x.group}, {x.name}": partial(lambda x: x.prepare(threads)["ours"], x)
            for family, cases in table.items()
            for x in cases
        }
    calls = importlib.import_module("tests.support.calls")

    def small(name: str) -> Callable[[], Any]:
        return calls.call(name, calls.arguments(name), partial)

    return {f"{name}: {what}": partial(small, name) for name in calls.OPERATORS}


def serve(what: str) -> None:
    """List the calls, and then time each that standard input names."""
    table, latest, number = contenders(what), "", 0
    print("\t".join(table), flush=True)
    for line in sys.stdin:
        if line != latest:
            latest, run = line, table[line.rstrip("\n")]()
            first, warm = (timeit.timeit(run, number=each) / each for each in (1, 3))
            number = max(int(TURN_SECONDS / warm), 1)
        seconds = first if what == "compile" else timeit.timeit(run, number=number) / number
        time.sleep(0.001)  # until the workers have stopped spinning
        print(seconds, flush=True)


class Checkout:
    """A process that serves timings."""

    def __init__(self, root: Path, what: str, **variables: str) -> None:
        process: Any = subprocess.Popen(
            [sys.executable, __file__, "serve", what],
            env=os.environ | {"PYTHONPATH": str(root), **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._process = process
        self.names: list[str] = process.stdout.readline().rstrip("\n").split("\t")

    def seconds(self, name: str) -> float:
        print(name, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())


def first_call(root: Path, name: str) -> float:
    """Seconds, in a new process with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        return Checkout(root, "compile", CPUKERNELS_CACHE_DIR=folder).seconds(name)


def race(other: Path, what: str, wanted: list[str]) -> None:
    """Print each ratio, and the geometric mean of each family and of all."""
    roots = other.resolve(), Path(__file__).resolve().parents[1]
    theirs, ours = (Checkout(root, what) for root in roots)
    ratios = defaultdict(list)
    for name in (x for x in ours.names if x in theirs.names):
        family = name.partition(":")[0]
        if wanted and family not in wanted:
            continue
        if what == "compile":
            turns = [(first_call(roots[0], name), first_call(roots[1], name))]
        else:
            turns = [(theirs.seconds(name), ours.seconds(name)) for _ in range(ROUNDS)]
        old, new = map(min, zip(*turns, strict=True))
        print(f"{old / new:5.2f} {1e6 * old:12.2f} us {1e6 * new:12.2f} us  {name}", flush=True)
        for group in {"all", family if what == "kernels" else "all"}:
            ratios[group].append(old / new)
    for group, each in sorted(ratios.items()):
        print(f"{group}: mean {statistics.geometric_mean(each):.3f}, worst {min(each):.2f}")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    else:
        race(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
