"""Matrix products. Sizes are M x N x K."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.bench.measure.torch_peer import tensors
from cpukernels.ops.matmul.api import linear, matmul
from cpukernels.ops.matmul.weights import pack_linear
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.tuning.calls import random_array

SHAPES = (
    *((n, n, n) for n in (32, 64, 128, 256, 512, 1000, 1024, 1025, 2048)),
    (127, 131, 137),
    (128, 2304, 768),
    (128, 768, 3072),
    (512, 3072, 768),
    *((m, 3072, 768) for m in (1, 2, 4, 8, 16)),
    (1, 4096, 4096),
    (100000, 16, 64),
    (64, 64, 100000),
)


def product_case(
    group: str,
    dtype: str,
    size: tuple[int, int, int],
    *,
    batch: int = 0,
    order: str = "NN",
    with_torch: bool = True,
    **keywords: Any,
) -> Case:
    """`order` has a T for each operand that is a transposed view."""
    (m, n, k), lead = size, (batch,) * (batch > 0)

    def matrix(rows: int, columns: int, seed: int) -> Array:
        if order[seed] == "T":
            return random_array((*lead, columns, rows), dtype, seed).mT
        return random_array((*lead, rows, columns), dtype, seed)

    def prepare(_threads: int) -> Contenders:
        a, b = matrix(m, k, 0), matrix(k, n, 1)
        contenders = {
            OURS: partial(matmul, a, b, **keywords),
            "numpy": partial(np.matmul, a, b),
        }
        if with_torch and (torch := peer("torch")):
            contenders["torch"] = partial(torch.matmul, torch.from_numpy(a), torch.from_numpy(b))
        return contenders

    name = f"{batch} of " * (batch > 0) + f"{m}x{n}x{k}" + f" {order}" * (order != "NN")
    items, info = max(batch, 1), np.dtype(dtype)
    # A peer that sums all of k in one chain is off by about sqrt(k) roundings.
    tolerance = max(10, k**0.5 / 2) * float(np.finfo(info).resolution) if info.kind == "f" else 0
    nbytes = items * (m * k + k * n + m * n) * info.itemsize
    limit: Any = "read" if m == 1 else "fma" if dtype == "float32" and m >= 1000 else None
    return Case(group, name, prepare, 2 * items * m * n * k, nbytes, tolerance, limit)


def _linear_case(m: int, n: int, k: int) -> Case:
    def prepare(_threads: int) -> Contenders:
        x, weight, bias = (random_array(s, "f4", i) for i, s in enumerate([(m, k), (n, k), (n,)]))
        contenders: dict[str, Any] = {OURS: partial(linear, x, pack_linear(weight), bias)}
        if torch := peer("torch"):
            tensors = map(torch.from_numpy, (x, weight, bias))
            return contenders | {"torch": partial(torch.nn.functional.linear, *tensors)}
        return contenders | {"numpy": lambda: x @ weight.T + bias}

    nbytes = 4 * (m * k + k * n + m * n)
    return Case("linear, packed", f"{m}x{n}x{k}", prepare, 2 * m * n * k, nbytes)


def _onednn_case(dtype: str, n: int) -> Case:
    """PyTorch hands both to oneDNN. Its bfloat16 product is rounded to bfloat16, and so is ours."""

    def prepare(_threads: int) -> Contenders:
        a, b = (random_array((n, n), dtype_named(dtype), seed) for seed in (0, 1))
        contenders = {OURS: partial(matmul, a, b, dtype=np.int32 if dtype == "int8" else a.dtype)}
        if torch := peer("torch"):
            product = torch._int_mm if dtype == "int8" else torch.matmul
            contenders["torch"] = partial(product, *tensors(torch, [a, b]))
        return contenders

    return Case("matmul beside oneDNN", f"{n}x{n}x{n} {dtype}", prepare, 2 * n**3, 0, 0.01)


def cases() -> Iterator[Case]:
    """Every case that has a speed target."""
    for dtype in ("float32", "float64"):
        case = partial(product_case, f"matmul {dtype}", dtype)
        yield from map(case, SHAPES)
        yield case((8, 8, 8), batch=1000)
        yield case((128, 128, 64), batch=96)
        yield from (case((512, 512, 512), order=order) for order in ("NT", "TN", "TT"))
    yield from (_linear_case(2**i, 3072, 768) for i in range(10))
    for dtype in ("float16", "int32"):
        yield product_case(f"matmul {dtype}", dtype, (512, 512, 512), with_torch=False)
    yield from (_onednn_case(x, n) for x in ("bfloat16", "int8") for n in (512, 2048))
    yield product_case("matmul float32", "float32", (4096, 4096, 4096))
    yield product_case("matmul float32", "float32", (48, 48, 60000))
    for n in (2048, 4096):
        yield product_case("matmul by strassen", "float32", (n, n, n), algo="strassen")
    yield product_case("matmul, whole call", "float32", (8, 8, 8), with_torch=False)
