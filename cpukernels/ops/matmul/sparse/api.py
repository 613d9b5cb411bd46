"""`matmul` for a sparse `a`. SciPy is never imported: whoever has such an array has loaded it."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, Run, numpy_fallback, refusing
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import current_settings
from cpukernels.dispatch.symbolic import as_options, pinned
from cpukernels.loops.axes import merge_axes
from cpukernels.loops.matrix import operand
from cpukernels.ops.matmul.complexes import COMPLEX_PRODUCTS
from cpukernels.ops.matmul.product import arithmetic_for
from cpukernels.ops.matmul.sparse.driver import SparseProduct, check_range, check_structure
from cpukernels.ops.matmul.sparse.entries import MOST_COLUMNS, entries
from cpukernels.ops.matmul.sparse.naive import NAIVE
from cpukernels.ops.matmul.sparse.rows import scalar, tiles
from cpukernels.ops.matmul.table import REAL_PRODUCTS
from cpukernels.ops.move.contiguous import contiguous
from cpukernels.runtime.arrays import Array, as_array, element_of, is_sparse, result_for
from cpukernels.runtime.dtypes import optional_dtype

_SMALL = 1 << 18  # multiplications, which take less time than SciPy needs to start a conversion
_INDEX_TYPES = (np.dtype(np.int32), np.dtype(np.int64))


def _block(
    data: Array, indices: Array, indptr: Array, format: str, m: int, k: int
) -> tuple[int, int]:
    """Check that the three arrays' shapes fit the matrix."""
    height, width = map(pinned, data.shape[1:]) if data.ndim == 3 else (1, 1)
    tiled = data.ndim in (1, 3) and height * width and not m % height and not k % width
    pointers = {"csr": (m // max(height, 1) + 1,), "csc": (k + 1,), "coo": data.shape}[format]
    tiled = tiled and (format == "csr" or data.ndim == 1)
    if not tiled or indices.shape != data.shape[:1] or indptr.shape != pointers:
        arrays = f"data {data.shape}, indices {indices.shape} and indptr {indptr.shape}"
        raise ValueError(f"matmul: a is corrupt: {arrays} do not fit the shape {(m, k)}")
    return height, width


def _loop_dtype(data: Array, b: Array, dtype: Any) -> np.dtype[Any]:
    """Apply NumPy's promotion, under which bfloat16 counts as float32."""
    given = [np.dtype("f4") if element_of(x) == "bfloat16" else x for x in (data.dtype, b.dtype)]
    resolve: Any = np.matmul.resolve_dtypes
    if dtype is None:
        return resolve((*given, None))[2]
    if not all(np.can_cast(each, dtype, "same_kind") for each in given):
        raise TypeError(f"matmul: a ({data.dtype}) and b ({b.dtype}) cannot be cast to {dtype}")
    return dtype


def _analyse(
    data: Array,
    indices: Array,
    indptr: Array,
    b: Array,
    out: Any,
    dtype: Any,
    format: str,
    *sides: float,
) -> SparseProduct:
    shape = tuple(map(math.floor, sides))
    m, k = (1, *shape)[-2:]
    block, loop = _block(data, indices, indptr, format, m, k), _loop_dtype(data, b, dtype)
    y = b[:, None] if b.ndim == 1 else b
    if not b.ndim or y.shape[-2] != k:
        shapes = f"a {shape} has {k} columns but b has shape {b.shape}"
        raise ValueError(f"matmul: mismatch in the inner dimension: {shapes}")
    batch, n = y.shape[:-2], y.shape[-1]
    result_shape = (*batch, *shape[:-1], *b.shape[1:][-1:])
    result = result_for("matmul", result_shape, loop, out, contiguous=True)
    elements = [element_of(each) for each in (loop, data.dtype, b.dtype)]
    element, a_element, b_element = (each or "uint8" for each in elements)
    types = arithmetic_for(element, data.size), a_element, indices.dtype.name
    dense = operand(b_element, k, n, *y.strides[-2:]), merge_axes(batch, y.strides[:-2])
    sums, exotic = contiguous(result, types[0]), None in elements
    return SparseProduct(
        (result,), m, n, k, block, data.shape[0], *types, *dense, sums, exotic, format
    )


def _through_scipy(p: SparseProduct) -> Run:
    """Use SciPy's product for exotic dtypes, since NumPy has no sparse one."""

    def multiply(data: Array, indices: Array, indptr: Array, b: Array, c: Array) -> None:
        check_structure(indices, indptr, p.k // p.block[1])
        blocks = data.astype(c.dtype).reshape(-1, *p.block)
        for item in np.ndindex(b.shape[:-2]) if c.size else ():
            a = sys.modules["scipy.sparse"].bsr_array((blocks, indices, indptr), shape=(p.m, p.k))
            c[item] = (a @ b[item].astype(c.dtype)).reshape(c[item].shape)

    return multiply


def _refusing(table: Sequence[Algorithm[Any]], reason: str) -> Sequence[Algorithm[Any]]:
    """`matmul` has one list of names, so each of its families says why the other's are illegal."""
    return refusing((each for each in table if each.name not in ("scalar", "naive")), reason)


_BY_ROWS: tuple[Algorithm[SparseProduct], ...] = (
    Algorithm("csr", tiles, legal=lambda p: None if p.block == (1, 1) else "a is stored in blocks"),
    Algorithm(
        "bsr", tiles, legal=lambda p: "a is not stored in blocks" if p.block == (1, 1) else None
    ),
    Algorithm("scalar", scalar, reproducible=False),
    NAIVE,
)


def _for_formats(formats: tuple[str, ...], algorithm: Algorithm[Any]) -> Algorithm[Any]:
    def legal(p: SparseProduct) -> str | None:
        return algorithm.legal(p) if p.format in formats else f"a is multiplied as {p.format}"

    return replace(algorithm, legal=legal)


_SPARSE_PRODUCTS = (
    *(_for_formats(("csr",), each) for each in _BY_ROWS),
    _for_formats(("csc", "coo"), Algorithm("entries", entries)),
)
ONLY_FOR_SPARSE = _refusing(_SPARSE_PRODUCTS, "a is not sparse")
SPARSE = Family(
    "matmul",
    _analyse,
    *_refusing((*REAL_PRODUCTS, *COMPLEX_PRODUCTS), "a is sparse"),
    *_SPARSE_PRODUCTS,
    numpy_fallback(_through_scipy),
    any_strides=True,
)


def _index_arrays(a: Any) -> tuple[Array, Array]:
    """Give `indices` and `indptr`, or COO's two, contiguous and both int32 or both int64."""
    given = a.coords if a.format == "coo" else (a.indices, a.indptr)
    indices, indptr = map(np.ascontiguousarray, given)
    if indices.dtype == indptr.dtype and indices.dtype in _INDEX_TYPES:
        return indices, indptr
    if not {indices.dtype.kind, indptr.dtype.kind} <= {"i", "u"}:
        dtypes = f"indices has dtype {indices.dtype} and indptr {indptr.dtype}"
        raise ValueError(f"matmul: a is corrupt: {dtypes}, expected integers")
    return indices.astype(np.int64), indptr.astype(np.int64)


def _by_rows(a: Any) -> Any:
    """Convert to CSR. SciPy's conversions trust their indices, so those are checked first."""
    if a.format == "csc":
        indices, indptr = _index_arrays(a)
        _block(a.data, indices, indptr, "csc", *a.shape)
        check_structure(indices, indptr, a.shape[0])
    elif a.format == "coo":
        check_range("row", a.row, (1, *a.shape)[-2])
        check_range("col", a.col, a.shape[-1])
    return a.tocsr()


def _takes_entries(a: Any, b: Array, dtype: Any, algo: Any) -> bool:
    """Whether to multiply without converting to CSR."""
    columns = b.shape[1] if b.ndim == 2 else 1
    is_light = columns <= MOST_COLUMNS or columns * (a.data.size + a.shape[0]) <= _SMALL
    is_thin = b.ndim in (1, 2) and (is_light or algo == "entries")
    is_plain = a.ndim == 2 and dtype is None and element_of(a.dtype) and element_of(b.dtype)
    is_wanted = algo in (None, "entries") and not current_settings().reproducible
    return bool(a.format in ("csc", "coo") and is_thin and is_plain and is_wanted)


def sparse_matmul(a: Any, b: Any, dtype: Any, out: Any, algo: Any) -> Any:
    """Run `matmul` for a sparse `a`."""
    arguments = a, b, dtype
    if type(b) is not np.ndarray:
        if is_sparse(b):
            raise TypeError("matmul: a and b are both sparse; b must be dense")
        b = as_array(b, "matmul")
    if (format := a.format) not in ("csr", "bsr") and not _takes_entries(a, b, dtype, algo):
        if a.ndim > 2:
            raise ValueError(f"matmul: a sparse a needs one or two axes, got shape {a.shape}")
        a, format = _by_rows(a), "csr"
    inputs = np.ascontiguousarray(a.data), *_index_arrays(a), b
    options = (
        optional_dtype("matmul", dtype),
        "csr" if format == "bsr" else format,
        *as_options(a.shape),
    )
    return SPARSE.run(inputs, options, out, algo, arguments)
