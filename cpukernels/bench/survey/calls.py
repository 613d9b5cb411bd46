"""A random call of any operator. Each function here draws the arguments for one family."""

import math
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import peer
from cpukernels.bench.survey.draw import NUMBERS, Draw
from cpukernels.dispatch.signature import OPERATORS
from cpukernels.ops.quantize.api import quantize
from cpukernels.tuning.calls import Call
from cpukernels.tuning.examples import plain_call

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_EXACT = "abs add subtract multiply maximum minimum negative square clip where masked_fill sum max"
_EXACT += " min argmax argmin cumsum sort argsort partition topk searchsorted take take_along_axis"
_EXACT += " compress scatter scatter_along_axis segment_reduce concatenate stack pad transpose"
_POSITIVE = "log log2 log10 log1p sqrt power reciprocal divide"
_REDUCTIONS = "sum prod mean var std max min logsumexp any all count_nonzero"
_MOST_PRODUCTS = 500_000_000  # multiplications in one call


def _elementwise(d: Draw, name: str) -> Arguments:
    ranges = {"arcsin": (-1, 1), "arccos": (-1, 1)} | dict.fromkeys(_POSITIVE.split(), (0.1, 4))
    low, high = ranges.get(name, (-2, 2))
    if name in ("sin", "cos", "exp", "tanh", "sigmoid", "erf") and d.one_in(5):
        low, high = (-200, 10) if name == "exp" else (-1000, 1000)
    x = d.array(low=low, high=high)
    match name:
        case "where":
            return (d.beside(x, dtype="bool"), x, d.one_of(0, d.beside(x))), {}
        case "masked_fill":
            return (x, d.beside(x, dtype="bool"), 0), {}
        case "clip":
            return (x, 1, 50), {}
        case "gelu":
            return (x,), {"approximate": d.one_of("none", "tanh")}
        case "swiglu" | "geglu":
            return (x, d.array(*x.shape)), {}
        case "power" if d.one_in(2):
            return (x, d.one_of(2, 3, 0.5, -1, 1, 1.5)), {}
    others = plain_call(OPERATORS[name], "f4", (1, 1)).args[1:]
    return (x, *(3 if d.one_in(6) else d.beside(x, low=low, high=high) for _ in others)), {}


def _along_axes(d: Draw, name: str) -> Arguments:
    if name in ("any", "all", "count_nonzero") or (name.startswith("arg") and d.one_in(8)):
        d.dtype = d.one_of("bool", "bool", d.dtype)
    x = d.array(low=0.99, high=1.01) if name == "prod" else d.array()
    if name.startswith("nan") and x.flags.writeable:
        x[d.rng.random(x.shape) < 0.02] = np.nan
    if name.removeprefix("nan") in _REDUCTIONS.split():
        return (x,), {"axis": d.axes(x)}
    axis = d.one_of(x.ndim - 1, d.axis(x))
    more = {"partition": x.shape[axis] // 2, "topk": d.between(1, x.shape[axis]), "quantile": 0.9}
    return (x, more[name]) if name in more else (x,), {"axis": axis}


def _norm(d: Draw, name: str) -> Arguments:
    if name in ("layer_norm", "rms_norm"):
        x = d.array(*d.shape(size=d.size // 2)[:-1] or (1,), 1)
        x = d.array(*x.shape[:-1], max(d.size // x.size, 2))
        return (x, d.dense(x.shape[-1])), {}
    if name in ("cross_entropy", "moe_route", "sample"):
        rows, columns = (x := d.array(*d.shape(2))).shape
        if name == "sample":
            limit = d.one_of({}, {"top_k": d.between(1, columns)}, {"temperature": 0})
            return (x,), limit
        return (x, d.ids(columns, rows) if name == "cross_entropy" else min(columns, 4)), {}
    groups, (n, each, *pixels) = d.one_of(1, 2, 8), d.shape(d.one_of(3, 4), d.size // 4)
    x, c = d.array(n, groups * each, 2 * pixels[0], *pixels[1:]), groups * each
    statistics = (groups,) if name == "group_norm" else (d.dense(c), d.dense(c, low=0.5))
    return (x, *statistics, d.dense(c), d.dense(c)), {}


def _product(d: Draw, name: str) -> Arguments:
    work = min(int(d.size**1.3), _MOST_PRODUCTS if d.dtype[-2:] != "16" else 5_000_000)
    while max((s := d.shape(3, work))[0] * s[1], s[0] * s[2], s[1] * s[2]) > 2 * d.size:
        work = work * 9 // 10
    m, n, k = s
    match name:
        case "matmul" if d.one_in(5) and d.dtype[-2:] != "16" and (sparse := peer("scipy.sparse")):
            a = sparse.random_array((m, k), density=0.05, dtype=d.dtype, rng=d.rng)
            return (a.asformat(d.one_of("csr", "csr", "csc", "coo")), d.array(k, n)), {}
        case "matmul" if d.one_in(4):
            batch, m = d.shape(2, m)
            return (d.array(batch, m, k), d.array(*d.one_of((), (batch,) * (n < 64)), k, n)), {}
        case "matmul" | "dot":
            return (d.array(m, k), d.array(k) if d.one_in(4) else d.array(k, n)), {}
        case "linear":
            return (d.array(m, k), d.array(n, k), d.dense(n)), {}
        case "vecdot":
            return (x := d.array(), d.array(*x.shape)), {"axis": d.axis(x)}
        case "tensordot":
            return (d.array(m, *(inner := d.shape(2, k))), d.array(*inner, n)), {}
        case "einsum":
            lengths = dict(zip("bijk", (*d.shape(2, m), n, k), strict=True))
            inputs, output = d.one_of(("bik,jk", "bij"), ("kbi,kj", "jbi"), ("bik,bik", "bi"))
            arrays = (d.array(*(lengths[x] for x in each)) for each in inputs.split(","))
            return (f"{inputs}->{output}", *arrays), {}
    experts, n = d.one_of(2, 8), -(-n // 2)
    if name == "grouped_linear":
        sizes = d.rng.multinomial(m, d.rng.dirichlet(np.ones(experts)))
        return (d.array(m, k), d.dense(experts, n, k), sizes), {}
    weights = (d.dense(experts, *each, low=-0.1, high=0.1) for each in ((n, k), (n, k), (k, n)))
    return (d.array(m, k), d.dense(m, 2), d.ids(experts, m, 2), *weights), {}


def _window(d: Draw, name: str) -> Arguments:
    rank = 2 if name == "interpolate" else int(name[-2])
    taps = d.one_of(1, 2, 3, 3, 3, 5, 7) if rank < 3 else d.one_of(1, 2, 3)
    n, c = d.one_of(1, 1, 2, 8), d.between(1, min(512, d.size // 16))
    pixels = max(d.size // (4 * n * c), 1)
    sides = [max(round(pixels ** (1 / rank) * d.rng.uniform(0.7, 1.4)), 1) for _ in range(rank)]
    if "transpose" not in name:
        sides = [max(side, taps) for side in sides]
    last = d.one_in(3)
    x = d.array(n, *sides, c) if last else d.array(n, c, *sides)
    if name == "interpolate":
        size = tuple(max(round(side * d.one_of(0.5, 1.3, 2)), 1) for side in sides)
        return (x, size), {"mode": d.one_of("nearest", "bilinear"), "channels_last": last}
    if name.startswith("adaptive"):
        return (x, d.one_of(1, 1, 7)), {"channels_last": last}
    options = {"stride": d.one_of(1, 1, 2, taps), "padding": d.one_of(0, (taps - 1) // 2)}
    if "pool" in name:
        return (x, taps), options | {"channels_last": last}
    groups, kernel = d.one_of(1, 1, 1, c), (taps,) * rank
    most = min(_MOST_PRODUCTS // (x.size * taps**rank), 512)
    if "transpose" in name:
        most = min(most, 4 * d.size * c // (x.size * options["stride"] ** rank))
    filters = c if groups > 1 else d.between(1, most)
    channels = (c, filters // groups) if "transpose" in name else (filters, c // groups)
    weight = d.dense(*channels, *kernel)
    if d.one_in(20):
        weight.flat[0] = np.nan
    return (x, weight, d.dense(filters)), options | {"groups": groups, "channels_last": last}


def _image(d: Draw, name: str) -> Arguments:
    d.dtype = d.one_of("uint8", "float32", "float32", "float64")
    colours = (3,) * (name == "greyscale" or d.one_in(2))
    height = d.between(math.isqrt(d.size) // 4 + 1, math.isqrt(d.size))
    image = d.array(height, d.size // (height * math.prod(colours)), *colours)
    reach = d.between(1, min(image.shape[:2]) // 3)
    more = {"box_blur": (2 * reach + 1,), "gaussian_blur": (min(reach, 24) / 4,)}
    return (image, *more.get(name, ())), {}


def _attention(d: Draw, name: str) -> Arguments:
    depth, heads, shared = d.one_of(16, 40, 64, 128), d.one_of(1, 2, 8), d.one_of(1, 1, 4)
    batch = d.one_of(1, 1, 4)
    keys = min(max(d.size // (batch * heads * depth), 1), 2048 // batch)
    queries = min(d.one_of(1, keys, keys, d.between(1, keys)), 512 // heads)
    q = d.array(batch, heads * shared, queries, depth)
    if name == "rope":
        return (d.array(batch, heads, keys, depth), np.arange(keys)), {}
    if name == "attention":
        k, v = (d.array(batch, heads, keys, depth) for _ in "kv")
        return (q, k, v), {"causal": d.one_in(2)}
    if name == "mla_attention":
        cache = d.dense(batch, keys, 128), d.dense(batch, keys, 16)
        weights = (d.dense(heads * shared, depth, 128, low=-0.1, high=0.1) for _ in "kv")
        return (q, d.dense(*q.shape[:-1], 16), *cache, *weights), {"causal": False}
    table = d.rng.permutation(batch * -(-keys // 16)).reshape(batch, -1)
    pages = d.dense(table.size, heads, 16, depth), d.dense(table.size, heads, 16, depth)
    if name == "paged_attention":
        return (q[:, :, :1], *pages, table, np.full(batch, keys)), {}
    new = (d.array(batch, heads, queries, depth) for _ in "kv")
    return (*pages, table, np.full(batch, keys - queries), *new), {}


def _index(d: Draw, name: str) -> Arguments:
    if name == "bincount":
        return (d.ids(d.between(2, d.size), d.size), d.one_of(None, d.array(d.size))), {}
    if name == "searchsorted":
        return (np.sort(d.dense(d.between(2, d.size))), d.array(*d.shape(size=d.size // 8))), {}
    x = d.array()
    axis = d.one_of(0, d.axis(x))
    length, count = x.shape[axis], d.between(1, 2 * x.shape[axis])
    picked = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    ids = d.ids(length, *(picked if name.endswith("axis") else (count,)))
    match name:
        case "compress":
            return (d.dense(length, dtype="bool"), x), {"axis": axis}
        case "segment_reduce":
            ids = d.ids(segments := d.between(1, len(x)), len(x))
            return (x, np.sort(ids) if d.one_in(2) else ids, segments), {}
        case "scatter" | "scatter_along_axis":
            target = x if x.flags.writeable else x.copy()
            return (target, ids, d.array(*picked)), {"reduce": "sum", "axis": axis}
    return (x, ids), {"axis": axis}


def _move(d: Draw, name: str) -> Arguments:
    count = d.between(2, min(d.size // 10, 500)) if name in ("concatenate", "stack") else 1
    x = d.array(*d.shape(size=d.size // count))
    if name == "transpose":
        return (x,), {"axes": tuple(d.rng.permutation(x.ndim).tolist())}
    if name == "pad":
        widths = [(d.between(1, 4),) * 2 if i >= x.ndim - 2 else (0, 0) for i in range(x.ndim)]
        return (x, widths), {"mode": d.one_of("constant", "edge", "reflect")}
    others = (d.array(*x.shape) if count < 8 else x.copy() for _ in range(count - 1))
    return ([x, *others],), {"axis": d.axis(x)}


def _low_precision(d: Draw, name: str) -> Arguments:
    if name == "convert":
        source, target = d.rng.permutation(["float32", d.one_of("float16", "bfloat16")]).tolist()
        return (d.array(dtype=source), target), {}
    rows, blocks = d.shape(2, d.size // 32)
    arguments = d.array(rows, 32 * blocks, dtype="float32"), d.one_of("q8_0", "q4_0")
    return arguments if name == "quantize" else (quantize(*arguments),), {}


_BY_MODULE = {
    "elementwise.api": _elementwise,
    **dict.fromkeys(("elementwise", "reduce", "sort"), _along_axes),
    **dict.fromkeys(("matmul", "contract", "moe"), _product),
    **dict.fromkeys(("conv", "pool", "resize"), _window),
    **{"norm": _norm, "image": _image, "attention": _attention, "index": _index, "move": _move},
    "quantize": _low_precision,
}
_BY_NAME = {
    **{
        "softmax": _along_axes,
        "logsumexp": _along_axes,
        "log_softmax": _along_axes,
        "searchsorted": _index,
    },
    **{"sample": _norm, "moe_route": _norm},
}


def random_call(name: str, *seed: int) -> Call:
    """Draw a call of this operator. It depends on nothing but the seed."""
    d, op = Draw(*seed), OPERATORS[name]
    if name in _EXACT.split():
        d.dtype = d.weighted(NUMBERS)
    module = op.__globals__["__name__"].removeprefix("cpukernels.ops.")
    family = _BY_NAME.get(name) or _BY_MODULE.get(module) or _BY_MODULE[module.partition(".")[0]]
    return Call(op, *family(d, name))
