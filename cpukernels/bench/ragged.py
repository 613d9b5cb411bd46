"""Calls as a program makes them: with a new number of rows each time, or on a few elements."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import cpukernels as ck
from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.tuning.calls import random_array

MOST_ROWS, WIDTH = 1000, 128
ROWS = [int(n) + 1 for n in np.random.default_rng(0).permutation(MOST_ROWS)]
Rivals = dict[str, Callable[[Any], Any]]  # functions of the rows


def _softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _layer_norm(x: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def _turned(x: Any, turns: Any) -> tuple[Any, Any]:
    (cos, sin), left, right = turns[:, : len(x)], x[:, : WIDTH // 2], x[:, WIDTH // 2 :]
    return left * cos - right * sin, right * cos + left * sin


def _leaky(x: Any) -> Any:
    return np.maximum(x, 0.1 * x) + 1


def operators(with_torch: bool) -> dict[str, Rivals]:
    """For each operator our call, NumPy's and PyTorch's, on rows of `WIDTH` floats."""
    torch: Any = with_torch and peer("torch")
    weight = random_array((WIDTH, WIDTH), "float32", 1)
    row, ids, packed = weight[0], np.arange(WIDTH)[::-3].copy(), ck.pack_linear(weight)
    t_weight, t_row, t_ids = (torch and torch.from_numpy(x) for x in (weight, row, ids))
    quantized = ck.quantize(weight, "q8_0")
    codes, rounded, query = ck.pack_linear(quantized), ck.dequantize(quantized), weight[None, :4]
    positions = np.arange(MOST_ROWS)
    angles = np.outer(positions, 10000.0 ** -np.linspace(0, 1, WIDTH // 2, endpoint=False))
    turns = np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    t_rounded, t_query, t_turns = (torch and torch.from_numpy(x) for x in (rounded, query, turns))
    table: dict[str, tuple[Callable[[Any], Any], ...]] = {
        "add": (lambda x: ck.add(x, row), lambda x: x + row, lambda x: x + t_row),
        "fuse": (ck.fuse(_leaky), _leaky, lambda x: torch.maximum(x, 0.1 * x) + 1),
        "sum": (lambda x: ck.sum(x, 1), lambda x: x.sum(1), lambda x: x.sum(1)),
        "softmax": (ck.softmax, _softmax, lambda x: x.softmax(-1)),
        "layer_norm": (ck.layer_norm, _layer_norm, lambda x: torch.layer_norm(x, (WIDTH,))),
        "matmul": (lambda x: ck.matmul(x, weight), lambda x: x @ weight, lambda x: x @ t_weight),
        "linear": (
            lambda x: ck.linear(x, packed),
            lambda x: x @ weight.T,
            lambda x: torch.nn.functional.linear(x, t_weight),
        ),
        "linear q8_0": (
            lambda x: ck.linear(x, codes),
            lambda x: x @ rounded.T,
            lambda x: torch.nn.functional.linear(x, t_rounded),
        ),
        "attention": (
            lambda x: ck.attention(query, x[None], x[None])[0],
            lambda x: _softmax(query[0] @ x.T / WIDTH**0.5) @ x,
            lambda x: torch.nn.functional.scaled_dot_product_attention(
                t_query[None], x[None, None], x[None, None]
            )[0, 0],
        ),
        "rope": (
            lambda x: ck.rope(x[None], positions[: len(x)])[0],
            lambda x: np.concatenate(_turned(x, turns), 1),
            lambda x: torch.cat(_turned(x, t_turns), 1),
        ),
        "sort": (ck.sort, np.sort, lambda x: x.sort().values),
        "topk": (
            lambda x: ck.topk(x, 4)[0],
            lambda x: np.sort(x)[:, :-5:-1],
            lambda x: x.topk(4).values,
        ),
        "take": (
            lambda x: ck.take(x, ids, 1),
            lambda x: x.take(ids, 1),
            lambda x: x.index_select(1, t_ids),
        ),
    }
    names = (OURS, "numpy", "torch")[: 3 if torch else 2]
    return {op: dict(zip(names, calls, strict=False)) for op, calls in table.items()}


def _each(function: Callable[[Any], Any], inputs: Sequence[Any]) -> Any:
    for x in inputs:
        result = function(x)
    return result


def ragged_case(op: str, *, with_torch: bool = True) -> Case:
    """One call for each number of rows up to `MOST_ROWS`, in a random order."""

    def prepare(_threads: int) -> Contenders:
        rivals, x = operators(with_torch)[op], random_array((MOST_ROWS, WIDTH), "float32")
        inputs = [x[:n] for n in ROWS]
        contenders = {name: partial(_each, rivals[name], inputs) for name in (OURS, "numpy")}
        if "torch" in rivals:
            tensors = [*map(peer("torch").from_numpy, inputs)]
            contenders["torch"] = partial(_each, rivals["torch"], tensors)
        return contenders

    group, tolerance = f"ragged: 1 to {MOST_ROWS:,} rows of {WIDTH}", 0.02 if "q8" in op else 1e-4
    return Case(group, op, prepare, tolerance=tolerance, op=op.split()[0])


def _small_case(name: str, size: int, arguments: Callable[[Any], tuple[Any, ...]]) -> Case:
    def prepare(_threads: int) -> Contenders:
        given = arguments(random_array((size,), "float32"))
        return {
            x: partial(getattr(y, name.split()[0]), *given) for x, y in ((OURS, ck), ("numpy", np))
        }

    return Case("small calls", f"{name}, {size}", prepare, tolerance=1e-3)


def _concatenate_case(count: int) -> Case:
    def prepare(_threads: int) -> Contenders:
        x, lengths = (
            random_array((20, 16), "float32"),
            np.random.default_rng(0).integers(1, 20, count),
        )
        arrays = [x[:n].copy() for n in lengths]
        return {OURS: partial(ck.concatenate, arrays), "numpy": partial(np.concatenate, arrays)}

    return Case("ragged concatenate", f"{count} arrays", prepare, tolerance=0)


def cases() -> Iterator[Case]:
    """Every case that has a speed target."""
    yield from map(ragged_case, operators(with_torch=False))
    for size in (10, 100, 1000):
        yield _small_case("add", size, lambda x: (x, x))
        yield _small_case("multiply by 2.5", size, lambda x: (x, 2.5))
        yield _small_case("where", size, lambda x: (x > 0, x, 0.0))
        yield _small_case("matmul", size, lambda x: (x, x))
        yield _small_case("take", size, lambda x: (x, np.arange(len(x))))
        for name in ("exp", "sum", "max", "argmax", "sort"):
            yield _small_case(name, size, lambda x: (x,))
    yield from map(_concatenate_case, (65, 1000, 10_000))
