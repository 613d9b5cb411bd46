"""`einsum`, and the products that BLAS has routines of their own for."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Composite, Contenders, peer
from cpukernels.ops.contract.api import dot, einsum
from cpukernels.ops.matmul.api import matmul
from cpukernels.tuning.calls import random_array

_CONTRACTIONS: tuple[tuple[str, str, dict[str, int]], ...] = (
    ("attention", "bqhd,bkhd->bhqk", {"b": 4, "q": 256, "k": 256, "h": 8, "d": 64}),
    ("attention", "bhqk,bkhd->bqhd", {"b": 4, "q": 256, "k": 256, "h": 8, "d": 64}),
    ("attention", "bhqd,bhkd->bhqk", {"b": 4, "q": 128, "k": 128, "h": 12, "d": 64}),
    ("batched", "bij,bjk->bik", {"b": 64, "i": 128, "j": 128, "k": 128}),
    ("batched", "bij,bjk->bik", {"b": 4096, "i": 8, "j": 8, "k": 8}),
    ("batched", "bi,ij,bj->b", {"b": 8192, "i": 64, "j": 64}),
    ("trace", "ij,ji->", {"i": 1000, "j": 1000}),
    ("trace", "bij,bji->b", {"b": 256, "i": 64, "j": 64}),
    ("trace", "bii->b", {"b": 4096, "i": 16}),
    ("trace", "ij,ij->i", {"i": 8192, "j": 64}),
)


def _einsum_case(kind: str, subscripts: str, extents: dict[str, int], dtype: str) -> Case:
    def prepare(_threads: int) -> Contenders:
        terms = enumerate(subscripts.partition("->")[0].split(","))
        arrays = [random_array(tuple(extents[x] for x in term), dtype, i) for i, term in terms]
        functions: dict[str, Any] = {OURS: einsum, "numpy": np.einsum}
        contenders = {
            k: partial(f, subscripts, *arrays, optimize=True) for k, f in functions.items()
        }
        if torch := peer("torch"):
            contenders["torch"] = partial(torch.einsum, subscripts, *map(torch.from_numpy, arrays))
        return contenders

    name = f"{kind} {subscripts} {'x'.join(map(str, extents.values()))}"
    return Case(f"einsum {dtype}", name, prepare, tolerance=1e-3, op="einsum")


def _gram_case(rows: int, columns: int, dtype: str) -> Case:
    def prepare(_threads: int) -> Contenders:
        x = random_array((rows, columns), dtype)
        return {OURS: partial(matmul, x.T, x), "numpy": partial(np.matmul, x.T, x)}

    return Case(f"x.T @ x {dtype}", f"{rows}x{columns}", prepare, rows * columns**2, op="matmul")


def _complex_case(m: int, n: int, k: int, part: str) -> Case:
    dtype = np.result_type(part, 1j)

    def prepare(_threads: int) -> Contenders:
        a, b = (
            random_array((m, 2 * k), part).view(dtype),
            random_array((k, 2 * n), part, 1).view(dtype),
        )
        ours = Composite(lambda **more: matmul(a, b, **more).view(part), partial(matmul, a, b))
        return {OURS: ours, "numpy": lambda: (a @ b).view(part)}

    return Case(f"complex of {part}", f"{m}x{n}x{k}", prepare, 8 * m * n * k, op="matmul")


def _dot_case(n: int, dtype: str) -> Case:
    def prepare(_threads: int) -> Contenders:
        a, b = (abs(random_array((n,), dtype, seed)) for seed in (0, 1))
        return {OURS: partial(dot, a, b), "numpy": partial(np.dot, a, b)}

    nbytes = 2 * n * np.dtype(dtype).itemsize
    return Case(f"dot {dtype}", f"{n:,}", prepare, 2 * n, nbytes, tolerance=1e-3)


def cases() -> Iterator[Case]:
    """Every case that has a speed target."""
    for dtype in ("float32", "float64"):
        yield from (_einsum_case(*each, dtype) for each in _CONTRACTIONS)
        yield from (_gram_case(*size, dtype) for size in ((50000, 64), (10000, 256), (2000, 1000)))
        sizes = (128, 128, 128), (768, 768, 768), (1, 1024, 1024), (1024, 1, 1024)
        yield from (_complex_case(*size, dtype) for size in sizes)
        yield from (_dot_case(n, dtype) for n in (100_000, 1_000_000, 10_000_000))
