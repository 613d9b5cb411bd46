"""For each operator, calls that between them reach the kernels that most programs need."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

import cpukernels as ck
from cpukernels.tuning.calls import Call, make_call, operator_named, random_array

_ROWS = 128, 1024
_PRODUCTS = "512x512x512", "127x131x137", "32x32x32", "4096x16x64", "64x64x8192"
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
_WEIGHT_FORMATS = "q8_0", "q4_0"


def _shaped(name: str, dtype: Any) -> Iterator[Call]:
    """The operators whose algorithm and register tile depend on the shape."""
    if name == "matmul":
        for shape in (*_PRODUCTS, *_FEW_ROWS, "100x8x8x8"):
            yield (call := make_call(name, shape, dtype))
            yield call._replace(args=(call.args[0], call.args[1].mT.copy().mT))
    if name == "linear":
        for shape in ("128x3072x768", *_FEW_ROWS):
            x, weight = make_call(name, shape, dtype).args
            formats = _WEIGHT_FORMATS if x.dtype == np.float32 else ()
            for each in (weight, *(ck.quantize(weight, format) for format in formats)):
                yield from (Call(ck.linear, (x, w), {}) for w in (each, ck.pack_linear(each)))
            for activation in (None, "relu", "gelu", "gelu_tanh", "silu"):
                yield Call(ck.linear, (x, weight, weight[:, 0].copy()), {"activation": activation})
    if name == "conv2d":
        for shape, keywords in _LAYERS:
            for last in (False, True):
                yield make_call(name, shape, dtype, keywords | {"channels_last": last}, packed=True)
    if name in ("conv1d", "conv3d"):
        yield make_call(name, "1x80x3000x384x3" if name == "conv1d" else "1x32x8x8x8x32x3", dtype)
    if name == "attention":
        for depth in (64, 128):
            yield make_call(name, f"1x12x256x{depth}", dtype)
            for form in ("12x256x256", "12x1x512", "4x1x512", "3x1x512"):
                yield make_call(name, f"1x12x{form}x{depth}", dtype, {"causal": True})


def _arguments(name: str, dtype: Any) -> list[tuple[Any, ...]]:
    """Arrays, and after them a dictionary if there are keywords."""

    def x(*shape: int) -> Any:
        return random_array(shape or _ROWS, dtype, len(shape))

    def ids(length: int, *shape: int) -> Any:
        return np.random.default_rng(0).integers(0, length, shape)

    def pages() -> tuple[Any, ...]:
        return x(32, 4, 16, 64), x(32, 4, 16, 64), np.arange(32)[None], np.array([500])

    def experts(tokens: int) -> tuple[Any, ...]:
        chosen = np.full((tokens, 2), 0.5, dtype), ids(4, tokens, 2)
        return x(tokens, 256), *chosen, x(4, 512, 256), x(4, 512, 256), x(4, 256, 512)

    def latent(length: int) -> tuple[Any, ...]:
        queries = x(1, 16, length, 128), x(1, 16, length, 64)
        return *queries, x(1, 256, 512), x(1, 256, 64), *[x(16, 128, 512)] * 2

    def pictures() -> list[Any]:
        return [x(540, 960, 3), ids(256, 540, 960, 3).astype(np.uint8)]

    narrow = "bfloat16" if dtype == "bfloat16" else "float16"  # `convert` takes no float64
    conversions = ("float32", narrow), (narrow, "float32")
    windows = [{"kernel_size": 3, "stride": 2, "padding": 1}, {"kernel_size": 2}]
    pools = [each | {"channels_last": last} for each in windows for last in (False, True)]
    table: dict[str, Any] = {
        "paged_attention": lambda: [(x(1, heads, 1, 64), *pages()) for heads in (4, 16)],
        "paged_append": lambda: [(*pages(), x(1, 4, 1, 64), x(1, 4, 1, 64))],
        "mla_attention": lambda: [latent(1), latent(256)],
        "rope": lambda: [(x(1, 12, 128, 64), np.arange(128))],
        "conv_transpose2d": lambda: [(x(1, 128, 28, 28), x(128, 64, 4, 4), {"stride": 2})],
        "max_pool2d avg_pool2d": lambda: [(x(1, 64, 56, 64), each) for each in pools],
        "greyscale": lambda: [(each,) for each in pictures()],
        "gaussian_blur": lambda: [(each, {"sigma": 1.5}) for each in pictures()],
        "box_blur": lambda: [(each, {"size": 7}) for each in pictures()],
        "layer_norm": lambda: [(x(), x(1024), x(1024)), (x(),)],
        "rms_norm": lambda: [(x(), x(1024))],
        "group_norm": lambda: [(x(1, 128, 32, 32), {"groups": 32, "weight": x(128)})],
        "batch_norm": lambda: [(x(1, 128, 32, 32), x(128), abs(x(128)))],
        _ALONG_AN_AXIS: lambda: [(x(), {"axis": axis}) for axis in (1, 0)],
        "sort argsort": lambda: [(x(1 << 19),), (x(),), (x(1024, 16),)],
        "topk moe_route": lambda: [(x(), {"k": 8}), (x(1024, 32), {"k": 4})],
        "sample": lambda: [(x(50000), each) for each in ({"top_p": 0.9}, {"top_k": 50}, {})],
        "take": lambda: [(x(), ids(128, 512), {"axis": 0})],
        "take_along_axis": lambda: [(x(), ids(1024, *_ROWS), {"axis": 1})],
        "compress": lambda: [(x(1 << 17) > 0, x(1 << 17))],
        "scatter": lambda: [(x(), ids(128, 128), x(), {"reduce": "sum"})],
        "scatter_along_axis": lambda: [(x(), ids(1024, *_ROWS), x(), {"reduce": "sum"})],
        "segment_reduce": lambda: [(x(), ids(16, 128), {"num_segments": 16})],
        "grouped_linear": lambda: [(x(), x(4, 256, 1024), np.array([1, 3, 24, 100]))],
        "moe": lambda: [experts(128), experts(1)],
        "where": lambda: [(x() > 0, x(), x())],
        "masked_fill": lambda: [(x(), x() > 0, {"value": 0.0})],
        "clip": lambda: [(x(), {"min": 0.0, "max": 1.0})],
        "gelu": lambda: [(x(),), (x(), {"approximate": "tanh"})],
        "concatenate": lambda: [([x(), x()], {"axis": 1})],
        "transpose": lambda: [(x(),), (x(2, 64, 12, 64), {"axes": (0, 2, 1, 3)})],
        "convert": lambda: [(x().astype(old), {"dtype": new}) for old, new in conversions],
        "quantize": lambda: [(x(), {"format": each}) for each in (*_WEIGHT_FORMATS, "int8")],
        "dequantize": lambda: [(ck.quantize(x(), each),) for each in (*_WEIGHT_FORMATS, "int8")],
    }
    return next((make() for names, make in table.items() if name in names.split()), [])


def plain_call(op: Any, dtype: Any) -> Call:
    """With a matrix for each argument that has no default."""
    count = sum(each.default is each.empty for each in inspect.signature(op).parameters.values())
    return Call(op, tuple(random_array(_ROWS, dtype, seed) for seed in range(count)), {})


def common_calls(name: str, dtype: Any) -> Iterator[Call]:
    """The most typical comes first."""
    op, shaped = operator_named(name), _shaped(name, dtype)
    if first := next(shaped, None):
        yield first
        yield from shaped
        return
    rows = _arguments(name, dtype)
    for row in rows:
        yield Call(op, row[:-1], row[-1]) if isinstance(row[-1], dict) else Call(op, row, {})
    if not rows:
        yield plain_call(op, dtype)
