"""The samples of PyTorch's `op_db`, through the backend, for every operator that it claims."""

import collections
import itertools
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cpukernels.torch import compiling, formulas, layers, rewrites, training, views
from cpukernels.torch.nodes import aten
from tests.pytorch.checks import check, check_gradients
from tests.support.op_db import pytorch_entry

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore")]

_MOST = 40  # samples of an entry; the pools have over a thousand
_PLAIN = """abs add addmm amax amin argmax argmin bmm cat ceil clamp clamp_max clamp_min cos cosh
    cumsum div.no_rounding_mode dot eq erf exp exp2 expm1 floor gather ge gt index_select le log
    log10 log1p log2 log_softmax logsumexp lt masked_fill matmul max.reduction_no_dim
    max.reduction_with_dim maximum mean min.reduction_no_dim min.reduction_with_dim minimum mm mul
    mv ne neg pow reciprocal rsqrt rsub sigmoid sin sinh softmax sqrt std sub sum tan tanh trunc var
    where double"""
_FUNCTIONAL = """adaptive_avg_pool2d avg_pool1d avg_pool2d avg_pool3d batch_norm conv1d conv2d
    conv3d conv_transpose1d conv_transpose2d conv_transpose3d elu embedding gelu group_norm
    hardsigmoid hardswish hardtanh interpolate.bicubic interpolate.bilinear interpolate.linear
    interpolate.nearest interpolate.nearest-exact interpolate.trilinear layer_norm leaky_relu
    linear max_pool1d max_pool2d max_pool3d mish pad.constant pad.reflect prelu relu rms_norm
    scaled_dot_product_attention silu softplus"""
VIEWS = """clone expand permute select slice split split_with_sizes squeeze squeeze.multiple t
    transpose unbind unsqueeze view reshape""".split()  # noqa: SIM905
ENTRIES = [*_PLAIN.split(), *(f"nn.functional.{x}" for x in _FUNCTIONAL.split()), *VIEWS]
CLAIMED = {*layers.LAYERS, *formulas.STEPS, *rewrites.PRODUCTS, rewrites.BATCH_NORM}
CLAIMED |= training.TRAINING.keys()
_TRAINED = """adaptive_avg_pool2d avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d cross_entropy embedding gelu group_norm hardsigmoid hardswish
    hardtanh instance_norm interpolate.bicubic interpolate.nearest layer_norm leaky_relu max_pool2d
    max_pool3d relu scaled_dot_product_attention silu"""
TRAINED = ["softmax", "log_softmax", "sigmoid", "tanh"]
TRAINED += [f"nn.functional.{x}" for x in _TRAINED.split()]


@pytest.fixture(scope="module")
def served():
    """Counts the nodes of each ATen operator that came, less those that stayed."""
    counts = collections.Counter()

    def came(graph):
        counts.update(node.target for node in graph.nodes)

    def stayed(graph):
        counts.subtract(node.target for node in graph.nodes if node.target not in views.VIEWS)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "_PASSES", (came, *compiling._PASSES, stayed))
        yield counts


def is_repeatable(sample):
    """Dropout draws anew, and `max_norm` changes its input."""
    return not (sample.kwargs.get("dropout_p") or sample.kwargs.get("max_norm"))


def drawn(name, most, **options):
    """An entry's function, and some of its calls."""
    entry = pytorch_entry(name)
    samples = [*filter(is_repeatable, entry.sample_inputs("cpu", torch.float32, **options))]
    samples = random.Random(0).sample(samples, min(len(samples), most))
    # That entry wraps its function in one that seeds the generator, which Dynamo cannot trace.
    op = torch.nn.functional.scaled_dot_product_attention if "attention" in name else entry.op
    return op, [((x.input, *x.args), x.kwargs) for x in samples]


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ENTRIES)
def test_samples(name, served):
    """One graph takes all. A view is read by a fused function, so that it is made on our side."""
    op, calls = drawn(name, _MOST)
    if "batch_norm" in name:  # training changes the statistics
        calls = [
            (args[:5], kwargs | {"training": False})
            for args, kwargs in calls
            if args[1] is not None
        ]

    def all_calls():
        results = [op(*args, **kwargs) for args, kwargs in calls]
        if name not in VIEWS:
            return results
        return [-x for x in itertools.chain(*([y] if torch.is_tensor(y) else y for y in results))]

    # A sum may cancel, and the order in which PyTorch adds its terms depends on the CPU.
    assert check(all_calls, least=2).graphs


@pytest.mark.parametrize("name", TRAINED)
def test_gradients(name, served):
    op, calls = drawn(name, 12, requires_grad=True)
    calls = [call for call in calls if not call[1].get("sparse")]
    leaves = [x for x in tree_leaves(calls) if torch.is_tensor(x) and x.requires_grad]

    def all_calls():
        """On copies, since training changes a batch norm's statistics."""
        copies = tree_map_only(torch.Tensor, torch.clone, calls)
        return [op(*args, **kwargs) for args, kwargs in copies]

    check_gradients(all_calls, leaves, least=2)


def test_dropout(served):
    x = torch.randn(9, 40, requires_grad=True)
    check_gradients(lambda: torch.dropout(x.exp(), 0.3, True), [x])


def test_the_overloads_that_op_db_lacks(served):
    def function(x, i):
        scalars = aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.gt, aten.ge, aten.lt
        results = [op.Scalar(x, 0.5) for op in (*scalars, aten.le, aten.eq, aten.ne)]
        results += [2**x, x**3, x.clamp(-1, 0.5), x.masked_fill(x > 0, 2), x.detach().exp()]
        results += [x.clamp_min(0.5), x.clamp_max(0.5), x[i.clamp(0, 2)], x[:, i[None]]]
        return results, aten._unsafe_index(x, [None, i]), aten.alias(x).exp()

    check(function, torch.randn(3, 5), torch.tensor([4, -1, 0]))


def test_each_claimed_operator_has_served(served, request):
    if (
        sum("test_op_db" in each.nodeid for each in request.session.items)
        < len(ENTRIES + TRAINED) + 3
    ):
        pytest.skip("it needs all the tests above")
    assert not [op for op in CLAIMED | views.VIEWS.keys() if served[op] < 1]
