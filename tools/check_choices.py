"""Check the cost models: is the untuned choice within 10% of the best algorithm on 90% of shapes?

    python tools/check_choices.py --save timings.json     # about two minutes, once compiled
    python tools/check_choices.py --load timings.json     # today's models against those timings

The second form times nothing, so a model can be mended offline. Check it afterwards on another
`--seed`. The exit status is 1 if the target is missed.
"""

import argparse
import json
import math
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cpukernels as ck
from cpukernels.cli._common import progress
from cpukernels.tuning.calls import Call, make_call
from cpukernels.tuning.timing import race
from cpukernels.tuning.tune import legal_costs, steered

MARGIN, TARGET = 1.1, 0.9
FLOPS = 1e5, 1e9  # a smaller call is all overhead
PLAIN = "naive", "blocked", "scalar", "tiled"
HOPELESS = 4  # they are not timed at so many times the least cost

Shape = dict[str, Any]


def _length(rng: random.Random, least: int, most: int) -> int:
    """Even in its logarithm; half of them are round, as in models."""
    n = round(least * (most / least) ** rng.random())
    return n if n < 16 or rng.random() < 0.5 else n // 16 * 16


def _matmul(rng: random.Random) -> Shape:
    batch = [_length(rng, 2, 256)] * (rng.random() < 0.2)
    sizes = [_length(rng, least, 128 if batch else 2048) for least in (1, 2, 4)]
    op = "matmul" if batch or rng.random() < 0.6 else "linear"  # whose B is transposed
    return {"name": op, "shape": (*batch, *sizes)}


def _convolution(rng: random.Random) -> Shape:
    groups = rng.choice([1] * 6 + [4, 0])
    channels, filters = (_length(rng, least, 384) for least in (3, 8))
    if groups:
        channels, filters = (math.ceil(n / groups) * groups for n in (channels, filters))
    else:  # depthwise
        channels = groups = filters
    side, taps = _length(rng, 6, 112), rng.choice([1, 1, 3, 3, 3, 3, 5, 7])
    options = {"stride": rng.choice([1, 1, 1, 2]), "channels_last": rng.random() < 0.5}
    return {
        "name": "conv2d",
        "shape": (rng.choice([1, 1, 1, 2, 4]), channels, side, side, filters, taps),
        "keywords": options | {"groups": groups},
        "packed": rng.random() < 0.5,
    }


def _attention(rng: random.Random) -> Shape:
    kv_heads, queries = rng.choice([1, 2, 4, 8]), _length(rng, 1, rng.choice([16, 512]))
    heads, keys = kv_heads * rng.choice([1, 1, 2, 4, 8]), max(_length(rng, 16, 4096), queries)
    sizes = rng.choice([1, 1, 2]), heads, kv_heads, queries, keys, rng.choice([32, 64, 80, 128])
    return {"name": "attention", "shape": sizes, "keywords": {"causal": rng.random() < 0.5}}


def _rough_flops(shape: Shape) -> float:
    """Without making the arrays."""
    sizes, options = shape["shape"], shape.get("keywords", {})
    if shape["name"] == "conv2d":
        return 2 * math.prod(sizes) * sizes[-1] / options["groups"] / options["stride"] ** 2
    return 4 * math.prod(sizes) / sizes[2] if shape["name"] == "attention" else 2 * math.prod(sizes)


def shapes(count: int, seed: int) -> Iterator[Shape]:
    """Of each five, two are products, two convolutions and one attention."""
    rng = random.Random(seed)
    kinds: list[Callable[[random.Random], Shape]] = [*[_matmul, _convolution] * 2, _attention]
    for i in range(count):
        drawn = iter(partial(kinds[i % len(kinds)], rng), None)
        yield next(shape for shape in drawn if FLOPS[0] <= _rough_flops(shape) <= FLOPS[1])


def time_algorithms(call: Call) -> dict[str, float]:
    """Seconds. The clock drifts, so they are ratios within rounds times one algorithm's median."""
    plan = steered(None, call.plan)()
    costs = legal_costs(plan)
    names = [x for x in costs if x not in PLAIN or costs[x] < HOPELESS * costs[plan.algo]]
    runners = {name: partial(call.op, *call.args, **call.kwargs, algo=name) for name in names}
    for run in runners.values():
        run()
    timings = race(runners, rounds=3)
    seconds = {x: timings[x].over(timings[plan.algo]) * timings[plan.algo].seconds for x in names}
    # Three rounds are too few to tell close rivals apart.
    close = {x: runners[x] for x in names if seconds[x] < 1.25 * min(seconds.values())}
    if len(close) > 1:
        first, again = next(iter(close)), race(close, rounds=4)
        for name in close:
            timings[name].turns.extend(again[name].turns)
        seconds |= {x: timings[x].over(timings[first]) * seconds[first] for x in close}
    return seconds


def judge(records: list[dict[str, Any]]) -> bool:
    """Print each miss and each family's score."""
    losses: dict[str, list[float]] = {}
    for record in records:
        shape, seconds = record["call"], record["seconds"]
        chosen, best = steered(None, make_call(**shape).plan)().algo, min(seconds, key=seconds.get)
        loss = seconds.get(chosen, math.inf) / seconds[best]
        for family in (shape["name"].replace("linear", "matmul"), "all"):
            losses.setdefault(family, []).append(loss)
        if loss > MARGIN:
            print(f"{chosen} takes {loss:.2f} times as long as {best}: {shape}")
    for family, each in sorted(losses.items(), reverse=True):
        within = sum(loss <= MARGIN for loss in each)
        print(f"{family:<10}{within:>4} of {len(each)} within 10%; the worst is {max(each):.2f}")
    return sum(loss <= MARGIN for loss in losses["all"]) >= TARGET * len(records)


def main() -> int:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    parser.add_argument("--count", type=int, default=200, help="of shapes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--save", type=Path, help="write the timings here")
    parser.add_argument("--load", type=Path, help="read timings in place of measuring")
    args = parser.parse_args()
    if args.count < 1:
        parser.error("--count must be at least 1")
    records = json.loads(args.load.read_bytes()) if args.load else []
    with ck.config(threads=args.threads):
        with progress() as report:
            for shape in () if args.load else shapes(args.count, args.seed):
                report(f"{shape['name']} {shape['shape']}", len(records) / args.count)
                records.append({"call": shape, "seconds": time_algorithms(make_call(**shape))})
        if args.save:
            args.save.write_text(json.dumps(records), encoding="utf-8")
        return 0 if judge(records) else 1


if __name__ == "__main__":
    sys.exit(main())
