"""A sparse 4096 x 4096 matrix times a dense one of 64 columns, in float32."""

import importlib.util
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.ops.matmul.api import matmul
from cpukernels.tuning.calls import random_array

_SIDE, _COLUMNS = 4096, 64


def random_sparse(side: int, density: float, block: int = 1) -> Any:
    """CSR, or BSR with square blocks, each of which is stored with this probability."""
    sparse, blocks = peer("scipy.sparse"), side // block
    pattern = sparse.csr_array(np.random.default_rng(0).random((blocks, blocks), "f4") < density)
    data = random_array((pattern.nnz, block, block) if block > 1 else (pattern.nnz,), "f4")
    kind = sparse.bsr_array if block > 1 else sparse.csr_array
    return kind((data, pattern.indices, pattern.indptr), shape=(side, side))


def _case(against: str, density: float, block: int) -> Case:
    def prepare(_threads: int) -> Contenders:
        a, b = random_sparse(_SIDE, density, block), random_array((_SIDE, _COLUMNS), "f4", 1)
        contenders = {OURS: partial(matmul, a, b)}
        if against == "SciPy" or not (torch := peer("torch")):
            return contenders | {"scipy": partial(a.__matmul__, b)}
        with warnings.catch_warnings(action="ignore"):  # PyTorch calls its sparse tensors beta
            for name, form in {"torch csr": a.tocsr(), f"torch {a.format}": a}.items():
                arrays = map(torch.from_numpy, (form.indptr, form.indices, form.data))
                tensor = getattr(torch, f"sparse_{form.format}_tensor")(*arrays, form.shape)
                contenders[name] = partial(torch.matmul, tensor, torch.from_numpy(b))
        return contenders

    name = f"{'CSR' if block == 1 else f'BSR {block}x{block}'} at {density:.0%}"
    flops = int(2 * density * _SIDE**2 * _COLUMNS)
    return Case(f"sparse against {against}", name, prepare, flops, op="matmul")


def cases() -> Iterator[Case]:
    """Every case that has a speed target; none without SciPy."""
    for against in ("SciPy", "PyTorch") if importlib.util.find_spec("scipy") else ():
        yield from (_case(against, density, block) for block in (1, 16) for density in (0.01, 0.1))
