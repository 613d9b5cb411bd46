"""A whole mixture-of-experts layer, from the router's logits on, in float32."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Composite, Contenders, peer
from cpukernels.bench.measure.torch_peer import moe_in_torch
from cpukernels.ops.matmul.weights import pack_linear
from cpukernels.ops.moe.api import moe, moe_route, run_moe
from cpukernels.ops.moe.experts import COMBINE, CONTRACT, EXPAND, GATHER, SWIGLU
from cpukernels.runtime.arrays import Array
from cpukernels.tuning.calls import random_array
from cpukernels.tuning.timing import race

EXPERTS, TOP, WIDTH, HIDDEN = 32, 4, 512, 1024
TOKENS = (1, 32, 1024)
PRODUCTS = ("gate and up", "down")


def random_weights() -> list[Array]:
    """`w_gate`, `w_up` and `w_down`, scaled so that the activations stay near 1."""
    shapes = (EXPERTS, HIDDEN, WIDTH), (EXPERTS, HIDDEN, WIDTH), (EXPERTS, WIDTH, HIDDEN)
    return [random_array(s, "f4", seed) * s[-1] ** -0.5 for seed, s in enumerate(shapes)]


def random_tokens(tokens: int, *, crowded: bool = False) -> tuple[Array, Array]:
    """`x` and the logits. If `crowded`, every token chooses the first expert."""
    logits = random_array((tokens, EXPERTS), "f4", 4)
    logits[:, 0] += 10 * crowded
    return random_array((tokens, WIDTH), "f4", 3), logits


def loop_over_experts(torch: Any, k: int, x: Any, logits: Any, *weights: Any) -> Any:
    """The layer in PyTorch, with its routing."""
    best, experts = logits.topk(k)
    return moe_in_torch(torch, x, best.softmax(-1), experts, *weights)


def _loop_in_numpy(x: Array, logits: Array, w_gate: Array, w_up: Array, w_down: Array) -> Array:
    experts, out = np.argsort(-logits)[:, :TOP], np.zeros_like(x)
    gates = np.exp(np.take_along_axis(logits, experts, -1))
    gates /= gates.sum(-1, keepdims=True)
    for e in np.unique(experts):
        tokens, places = np.nonzero(experts == e)
        gate, up = x[tokens] @ w_gate[e].T, x[tokens] @ w_up[e].T
        out[tokens] += gates[tokens, places, None] * (gate / (1 + np.exp(-gate)) * up @ w_down[e].T)
    return out


def stage_shares(x: Array, logits: Array, weights: list[Any], rounds: int = 7) -> dict[str, float]:
    """Each stage's share of the sum of their times, each timed alone.

    The stage "bucket" holds all of the call's overhead. Every other one of `moe` has to repeat it,
    and so has its time taken off.
    """
    given = x, *moe_route(logits, TOP), *weights
    masks = {
        "bucket": 0,
        "gather": GATHER,
        "swiglu": SWIGLU,  # repeated alone it leaves subnormals, which the next overwrites
        PRODUCTS[0]: EXPAND,
        PRODUCTS[1]: CONTRACT,
        "combine": COMBINE,
    }
    runners: dict[str, Callable[[], Any]] = {"route": partial(moe_route, logits, TOP)}
    for name, mask in masks.items():
        runners[name] = partial(run_moe, given, None, None, mask)
        runners[name]()
    seconds = {name: each.seconds for name, each in race(runners, rounds=rounds).items()}
    for name in filter(masks.get, masks):
        seconds[name] = max(seconds[name] - seconds["bucket"], 0)
    return {name: each / sum(seconds.values()) for name, each in seconds.items()}


def _case(tokens: int, *, packs: bool, crowded: bool = False) -> Case:
    def prepare(_threads: int) -> Contenders:
        (x, logits), arrays = random_tokens(tokens, crowded=crowded), random_weights()
        weights: Any = [list(map(pack_linear, each)) if packs else each for each in arrays]

        def layer(**keywords: Any) -> Array:
            return moe(x, *moe_route(logits, TOP), *weights, **keywords)

        contenders = {OURS: Composite(layer, partial(moe, x, *moe_route(logits, TOP), *weights))}
        if torch := peer("torch"):
            tensors = map(torch.from_numpy, (x, logits, *arrays))
            return contenders | {"torch": partial(loop_over_experts, torch, TOP, *tensors)}
        return contenders | {"numpy": partial(_loop_in_numpy, x, logits, *arrays)}

    name = f"{tokens} token" + "s" * (tokens > 1) + ", all to one expert too" * crowded
    return Case("moe" + ", packed" * packs, name, prepare, 6 * tokens * TOP * WIDTH * HIDDEN)


def cases() -> Iterator[Case]:
    """Every case that has a speed target."""
    for packs in (False, True):
        yield from (_case(tokens, packs=packs) for tokens in TOKENS)
        yield _case(TOKENS[-1], packs=packs, crowded=True)
