"""An operator and its pullback against PyTorch's two passes, on the forward cases' shapes."""

from functools import partial

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.bench.cases import attention, conv, elementwise, norm
from cpukernels.bench.measure.case import OURS, Case
from cpukernels.tuning.calls import random_array

torch = pytest.importorskip("torch")
F = torch.nn.functional


def arrays(*shapes):
    return [random_array(shape, np.float32, seed) for seed, shape in enumerate(shapes)]


def both_ways(group, name, op, twin, given, **keywords):
    """`twin` takes tensors on the same memory. Every float argument gets a gradient."""

    def prepare(_threads):
        dy = np.asarray(random_array(np.shape(op(*given, **keywords)), np.float32, 9))
        tensors = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in given]
        leaves = [x.requires_grad_() for x in tensors if getattr(x, "dtype", 0) is torch.float32]
        seed = torch.from_numpy(dy)

        def ours():
            return tuple(x for x in ck.vjp(op, *given, **keywords)[1](dy) if x is not None)

        return {OURS: ours, "torch": lambda: torch.autograd.grad(twin(*tensors), leaves, seed)}

    return Case(f"gradients: {group}", name, prepare, tolerance=1e-3, op=op.__name__)


def text(shape):
    return "x".join(map(str, shape))


def _channels_last(function, options, x, weight, bias):
    """PyTorch has that order only in 2 and 3 dimensions, so a signal gets a height of 1."""
    if x.ndim > 3:
        return function(x.movedim(-1, 1), weight, bias, **options).movedim(1, -1)
    flat = options | {"padding": (0, options["padding"])}
    return _channels_last(function, flat, x[:, None], weight[:, :, None], bias)[:, 0]


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize(
    ("group", "layer"), [(group, x) for group, each in conv.LAYERS.items() for x in each], ids=str
)
def test_convolution(compare, group, layer, batch, last):
    """With the channels last, they come last in the weight too, as PyTorch keeps it."""
    channels, filters, side, taps, stride, dilation, groups, rank, transposed = layer
    outer, inner = (channels, filters) if transposed else (filters, channels)
    x, weight, bias = arrays(
        (batch, channels, *[side] * rank), (outer, inner // groups, *[taps] * rank), (filters,)
    )
    options = {
        "stride": stride,
        "padding": dilation * (taps - 1) // 2,
        "dilation": dilation,
        "groups": groups,
    }
    name = f"conv{'_transpose' * transposed}{{}}d"
    twin = partial(getattr(F, name.format(rank)), **options)
    if last:
        x, weight = (
            np.moveaxis(x, 1, -1).copy(),
            np.moveaxis(np.moveaxis(weight, 1, -1).copy(), -1, 1),
        )
        twin = partial(_channels_last, getattr(F, name.format(max(rank, 2))), options)
    label = f"{layer}, batch {batch}, channels {'last' if last else 'first'}"
    op = getattr(ck, name.format(rank))
    compare(both_ways(group, label, op, twin, (x, weight, bias), channels_last=last, **options))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", attention.PREFILL, ids=text)
def test_attention(compare, shape, causal):
    twin = partial(F.scaled_dot_product_attention, is_causal=causal)
    name = text(shape) + ", causal" * causal
    compare(both_ways("attention", name, ck.attention, twin, arrays(*[shape] * 3), causal=causal))


@pytest.mark.parametrize("shape", [norm.IN_CACHE, norm.LOGITS, norm.OUT_OF_CACHE], ids=text)
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy"])
def test_softmax(compare, name, shape):
    second = np.arange(shape[0]) % shape[1] if name == "cross_entropy" else -1
    op, twin, group = getattr(ck, name), getattr(F, name), name.removeprefix("log_")
    compare(both_ways(group, f"{name} {text(shape)}", op, twin, (*arrays(shape), second)))


@pytest.mark.parametrize("shape", [norm.IN_CACHE, norm.OUT_OF_CACHE], ids=text)
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_row_norm(compare, name, shape):
    def twin(x, *rest):
        return getattr(F, name)(x, shape[-1:], *rest, eps=1e-5)

    given = arrays(shape, *[shape[-1:]] * (1 + (name == "layer_norm")))
    compare(both_ways("norms", f"{name} {text(shape)}", getattr(ck, name), twin, given, eps=1e-5))


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize("shape", [(1, 128, 32, 32), (16, 256, 64, 64)], ids=text)
@pytest.mark.parametrize("name", ["group_norm", "batch_norm"])
def test_channel_norm(compare, name, shape, last):
    function = F.group_norm if name == "group_norm" else partial(F.batch_norm, training=True)

    def twin(x, *rest):
        return function(x.movedim(-1, 1), *rest).movedim(1, -1) if last else function(x, *rest)

    x, *affine = arrays(shape, shape[1:2], shape[1:2])
    given = (
        np.moveaxis(x, 1, -1).copy() if last else x,
        *([32] if name == "group_norm" else [None, None]),
        *affine,
    )
    label = f"{name} {text(shape)}" + ", channels last" * last
    compare(both_ways("norms", label, getattr(ck, name), twin, given, channels_last=last))


@pytest.mark.parametrize("shape", [elementwise.IN_CACHE, elementwise.OUT_OF_CACHE], ids=text)
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "swiglu", "geglu"])
def test_activation(compare, name, shape):
    op, twin, keywords = {
        "gelu": (ck.gelu, F.gelu, {}),
        "gelu_tanh": (ck.gelu, partial(F.gelu, approximate="tanh"), {"approximate": "tanh"}),
        "silu": (ck.silu, F.silu, {}),
        "swiglu": (ck.swiglu, lambda gate, up: F.silu(gate) * up, {}),
        "geglu": (ck.geglu, lambda gate, up: F.gelu(gate) * up, {}),
    }[name]
    given = arrays(*[shape] * (1 + name.endswith("glu")))
    compare(both_ways("activations", f"{name} {text(shape)}", op, twin, given, **keywords))


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d", "interpolate", "take"])
def test_others(compare, name):
    """These have no target."""
    window = {"kernel_size": 3, "stride": 2, "padding": 1}
    keywords = {"interpolate": {"scale_factor": 2, "mode": "bilinear"}, "take": {"axis": 0}}.get(
        name, window
    )
    given, twin = arrays((8, 64, 56, 56)), partial(getattr(F, name, print), **keywords)
    if name == "take":
        given = *arrays((8192, 256)), np.random.default_rng(0).integers(0, 8192, 2048)
        twin = lambda table, ids: F.embedding(ids, table)  # noqa: E731
    compare(both_ways("others", name, getattr(ck, name), twin, given, **keywords))
