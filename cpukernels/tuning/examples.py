"""Example calls of every operator. Between them they reach the kernels that most programs need.

`warmup` runs them all. The tests that hold for every operator take the first, at a small size.
"""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from cpukernels.dispatch.signature import OPERATORS
from cpukernels.ops.matmul.weights import pack_linear
from cpukernels.ops.quantize.api import quantize
from cpukernels.runtime.arrays import Array
from cpukernels.tuning.calls import Call, make_call, random_array

_ROWS, _WIDTH = 128, 1024
_PRODUCTS = "512x512x512", "127x131x137", "32x32x32", "4096x16x64", "64x64x8192", "100x8x8x8"
_FEW_ROWS = tuple(f"{m}x1024x512" for m in (1, 2, 3, 4, 5, 8, 16))
_LAYERS: tuple[tuple[str, dict[str, Any]], ...] = (  # for `make_call`
    ("1x64x56x56x64x3", {}),
    ("1x256x14x14x256x3", {}),
    ("1x512x7x7x512x3", {}),
    ("1x3x224x224x64x7", {"stride": 2}),
    ("1x64x56x56x128x3", {"stride": 2}),
    ("1x256x28x28x64x1", {}),
    ("1x96x56x56x96x3", {"groups": 96}),
)
_ALONG_AN_AXIS = "sum prod mean var std max min argmax argmin cumsum softmax log_softmax logsumexp"
_ALONG_AN_AXIS += " any all count_nonzero nansum nanmean nanvar nanstd nanmin nanmax"
_WEIGHT_FORMATS = "q8_0", "q4_0"


def _ids(limit: int, *shape: int) -> Array:
    return np.random.default_rng(limit).integers(0, limit, shape)


def _arguments(name: str, dtype: Any, n: int, d: int) -> Iterator[tuple[Any, ...]]:
    """The positional arguments of each call, and after them a dictionary if it has keywords."""
    seeds = itertools.count()

    def x(*shape: int) -> Array:
        return random_array(shape or (n, d), dtype, next(seeds))

    def sized(shape: str, *, packed: bool = False, **keywords: Any) -> tuple[Any, ...]:
        call = make_call(name, shape, dtype, keywords, packed=packed)
        return *call.args, call.kwargs

    def pages(batch: int, each: int, *page: int) -> tuple[Array, ...]:
        table = np.arange(batch * each).reshape(batch, each)
        return x(table.size, *page), x(table.size, *page), table

    match name:
        case "matmul":
            yield x(), x(d, 24)
            for a, b, _ in map(sized, (*_PRODUCTS, *_FEW_ROWS)):
                yield from ((a, b), (a, b.mT.copy().mT))
            yield (z := x(2048, 256)).T, z
        case "dot":
            yield from ((x(), x(d, 24)), (x(1 << 18), x(1 << 18)), (x(512, 512), x(512, 512)))
        case "vecdot":
            yield from ((x(), x()), (x(), x(), {"axis": 0}), (x(1024, 3), x(1024, 3)))
        case "tensordot":
            yield from ((x(), x(d, 24), 1), (x(n, 4, d), x(4, d, 24)))
        case "einsum":
            yield "ij,kj->ik", x(), x(24, d)
            yield "bqhd,bkhd->bhqk", x(2, 128, 4, 64), x(2, 128, 4, 64)
        case "linear":
            yield x(), x(24, d), x(24), {"residual": x(n, 24)}
            for a, weight, _ in map(sized, ("128x3072x768", *_FEW_ROWS)):
                formats = _WEIGHT_FORMATS if a.dtype == np.float32 else ()
                for each in (weight, *(quantize(weight, format) for format in formats)):
                    yield from ((a, each), (a, pack_linear(each)))
                for activation in (None, "relu", "gelu", "gelu_tanh", "silu"):
                    yield a, weight, x(len(weight)), {"activation": activation}
        case "grouped_linear":
            yield x(), x(2, 24, d), np.array([1, n - 1]), x(2, 24)
            yield x(128, d), x(4, 256, d), np.array([1, 3, 24, 100])
        case "moe":
            for m, width, hidden in ((n, 8, 5), (128, 256, 512), (1, 256, 512)):
                weights = x(3, hidden, width), x(3, hidden, width), x(3, width, hidden)
                yield x(m, width), x(m, 2), _ids(3, m, 2), *weights
        case "topk" | "moe_route":
            yield from ((x(), 3), (x(), 8), (x(1024, 32), 4))
        case "conv1d":
            yield x(n, 4, 9), x(6, 4, 3), x(6)
            yield sized("1x80x3000x384x3")
        case "conv2d":
            yield x(n, 4, 7, 9), x(6, 4, 3, 3), x(6)
            for (shape, keywords), last in itertools.product(_LAYERS, (False, True)):
                yield sized(shape, packed=True, channels_last=last, **keywords)
        case "conv3d":
            yield x(n, 4, 3, 4, 9), x(6, 4, 2, 3, 3), x(6)
            yield sized("1x32x8x8x8x32x3")
        case "conv_transpose2d":
            yield x(n, 4, 7, 9), x(4, 6, 3, 3), x(6)
            yield x(1, 128, 28, 28), x(128, 64, 4, 4), {"stride": 2}
        case "conv_transpose1d":
            yield x(n, 4, 9), x(4, 6, 3), x(6)
            yield x(1, 256, 200), x(256, 128, 16), {"stride": 8}
        case "conv_transpose3d":
            yield x(n, 4, 3, 4, 9), x(4, 6, 2, 3, 3), x(6)
            yield x(1, 64, 8, 8, 8), x(64, 32, 2, 2, 2), {"stride": 2}
        case "max_pool1d" | "avg_pool1d" | "max_pool3d" | "avg_pool3d":
            planes = (4, 6) * name.endswith("3d")
            yield x(n, 4, *planes, 10), 2
            for last in (False, True):
                yield x(4, 64, *planes, 64), 2, {"channels_last": last}
        case "adaptive_avg_pool2d":
            yield x(n, 4, 6, 10), 4
            for size, last in itertools.product((1, 7), (False, True)):
                yield x(1, 64, 56, 64), size, {"channels_last": last}
        case "interpolate":
            yield x(n, 4, 6, 10), 8
            for last in (False, True):
                yield x(1, 64, 56, 64), 112, {"mode": "bilinear", "channels_last": last}
        case "max_pool2d" | "avg_pool2d":
            yield x(n, 4, 6, 10), 2
            for last in (False, True):
                yield x(1, 64, 56, 64), 3, {"stride": 2, "padding": 1, "channels_last": last}
                yield x(1, 64, 56, 64), 2, {"channels_last": last}
        case "greyscale":
            yield from ((x(n, d, 3),), (_ids(256, 540, 960, 3).astype(np.uint8),))
        case "gaussian_blur" | "box_blur":
            narrow, wide = (0.3, 1.5) if name == "gaussian_blur" else (3, 7)
            yield x(n + 6, 20), narrow
            yield from ((x(540, 960, 3), wide), (_ids(256, 540, 960, 3).astype(np.uint8), wide))
        case "attention":
            yield x(n, 4, 3, 8), x(n, 2, 5, 8), x(n, 2, 5, 6), {"mask": x(3, 5) > -1}
            for depth in (64, 128):
                yield sized(f"1x12x256x{depth}")
                for form in ("12x256x256", "12x1x512", "4x1x512", "3x1x512"):
                    yield sized(f"1x12x{form}x{depth}", causal=True)
        case "paged_attention":
            yield x(n, 4, 1, 8), *pages(n, 2, 2, 4, 8), 1 + _ids(8, n)
            for heads in (4, 16):
                yield x(1, heads, 1, 64), *pages(1, 32, 4, 16, 64), np.array([500])
        case "paged_append":
            yield *pages(n, 2, 2, 4, 8), _ids(6, n), x(n, 2, 3, 8), x(n, 2, 3, 8)
        case "mla_attention":
            yield x(n, 2, 1, 8), x(n, 2, 1, 4), x(n, 5, 6), x(n, 5, 4), x(2, 8, 6), x(2, 7, 6)
            cache = x(1, 256, 512), x(1, 256, 64), x(16, 128, 512), x(16, 128, 512)
            for length in (1, 256):
                yield x(1, 16, length, 128), x(1, 16, length, 64), *cache
        case "rope":
            yield from ((x(n, 2, 5, 8), np.arange(5)), (x(1, 12, 128, 64), np.arange(128)))
        case "layer_norm":
            yield from ((x(), x(d), x(d)), (x(),))
        case "rms_norm":
            yield x(), x(d)
        case "group_norm":
            yield from ((x(n, 4, d), 2, x(4), x(4)), (x(1, 128, 32, 32), 32, x(128)))
        case "batch_norm":
            yield x(n, 4, d), x(4), abs(x(4)), x(4), x(4)
            yield x(1, 128, 32, 32), x(128), abs(x(128))
            yield x(2, 128, 16, 16), None, None, x(128), x(128)
        case "cross_entropy":
            yield x(), _ids(d, n), {"reduction": "none"}
            yield x(64, 8192), _ids(8192, 64)
        case _ if name in _ALONG_AN_AXIS.split():
            yield from ((x(), -1), (x(), 0))
        case "sort" | "argsort":
            yield from ((x(), -1), (x(1 << 19),), (x(1024, 16),))
        case "partition":
            yield x(), 3
        case "median" | "quantile":
            levels = [0.25] * (name == "quantile")
            yield from ((each, *levels, i) for each, i in ((x(), -1), (x(), 0), (x(1 << 17), 0)))
        case "searchsorted":
            yield from ((np.sort(x(d)), x(), side) for side in ("left", "right"))
        case "bincount":
            yield from ((_ids(7, n), x(n)), (_ids(7, n),))
        case "sample":
            yield x(), {"rng": 0}
            yield from ((x(50000), each) for each in ({"top_p": 0.9}, {"top_k": 50}, {}))
        case "take":
            yield x(7, d), _ids(7, n), 0
        case "take_along_axis":
            yield x(), _ids(d, n, d // 4)
        case "compress":
            yield from ((x(n) > -1, x(), 0), (x(1 << 17) > 0, x(1 << 17)))
        case "scatter":
            yield x(7, d), _ids(7, n), x(), {"reduce": "sum"}
        case "scatter_along_axis":
            yield x(), _ids(d, n, d // 4), x(n, d // 4), {"reduce": "sum"}
        case "segment_reduce":
            yield x(), _ids(7, n), 7
        case "where":
            yield from ((x() > 0, x(), x(d)), (x() > 0, x(), x()))
        case "masked_fill":
            yield from ((x(), x(d) > 0, 2.0), (x(), x() > 0, 0.0))
        case "clip":
            yield x(), -0.5, 0.5
        case "gelu":
            yield from ((x(),), (x(), {"approximate": "tanh"}))
        case "concatenate":
            yield from (([x(), x(2, d)],), ([x(), x()], 1))
        case "stack":
            yield from (([x(), x()],), ([x(), x()], -1))
        case "pad":
            yield from ((x(), 1), (x(), 3, "reflect"), (x(), 3, "edge"))
        case "transpose":
            yield from ((x(),), (x(2, 64, 12, 64), (0, 2, 1, 3)))
        case "convert":  # which takes no float64
            short = "bfloat16" if dtype == "bfloat16" else "float16"
            yield from ((x().astype("float32"), short), (x().astype(short), "float32"))
        case "quantize":
            yield from ((x(), each) for each in ("int8", *_WEIGHT_FORMATS))
        case "dequantize":
            yield from ((quantize(x(), each),) for each in ("int8", *_WEIGHT_FORMATS))
        case _:
            yield plain_call(OPERATORS[name], dtype, (n, d)).args


def plain_call(op: Any, dtype: Any, shape: tuple[int, int] = (_ROWS, _WIDTH)) -> Call:
    """A call with a positive matrix for each argument that has no default."""
    count = sum(each.default is each.empty for each in inspect.signature(op).parameters.values())
    return Call(op, tuple(abs(random_array(shape, dtype, seed)) for seed in range(count)), {})


def example_calls(name: str, dtype: Any, rows: int = _ROWS, width: int = _WIDTH) -> Iterator[Call]:
    """Calls of an operator. The first has a batch of `rows`, each `width` long if it has rows."""
    for *args, last in _arguments(name, dtype, rows, width):
        has_keywords = isinstance(last, dict)
        yield Call(
            OPERATORS[name], (*args, *[last] * (not has_keywords)), last if has_keywords else {}
        )


def typical_call(name: str, dtype: Any) -> Call:
    """The larger of the first two examples: some operators' first is tiny, for the tests."""
    return max(itertools.islice(example_calls(name, dtype), 2), key=lambda call: call.plan().bytes)
