"""Whole models' gradients through the backend."""

import pytest
import torch
from torch import nn

from benchmarks.models import training
from cpukernels.torch.compiling import LOG
from tests.pytorch.checks import assert_like, check_gradients, compiled

pytestmark = pytest.mark.thorough


def convolutional():
    stem = nn.Conv2d(3, 8, 3, 2), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = training.Residual(8, 8), nn.Upsample(scale_factor=2, mode="bilinear")
    head = training.Residual(8, 16), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 5)
    return nn.Sequential(*stem, *blocks, *head), torch.randn(4, 3, 17, 17), torch.randint(5, (4,))


def transformer():
    return training.Gpt(50, 9, 64, 1), torch.randint(50, (3, 9)), torch.randint(50, (27,))


@pytest.mark.parametrize("make", [convolutional, transformer])
def test_a_step_has_eagers_gradients_and_leaves_only_the_loss_to_pytorch(make):
    (model, x, targets), log = make(), []
    token = LOG.set(log)
    check_gradients(
        lambda: nn.functional.cross_entropy(model(x), targets), [*model.parameters()], least=1e-2
    )
    LOG.reset(token)
    left = {what for graph in log for place, what in graph if place == "left"}
    assert len(log) == 2
    names = {op.split(".")[1] for op, why in left if "no axes" not in why}
    assert names - {"new_zeros"} == {"nll_loss_forward"}


def test_running_statistics_frozen_batch_norms_and_other_sizes():
    found = []
    for wrap in (lambda model: model, compiled):
        torch.manual_seed(0)
        model = nn.Sequential(training.Residual(4, 4), training.Residual(4, 4).eval())
        run = wrap(model)
        for side in (6, 7, 9):
            run(torch.randn(side - 3, 4, side, side)).square().sum().backward()
        found.append([[x.grad for x in model.parameters()], model.state_dict()])
    assert_like(*found, 1e-4, least=1)


def test_pytorchs_operators_read_what_was_saved_with_eagers_strides():
    conv, x = nn.Conv2d(4, 6, 3), torch.randn(2, 4, 7, 7)
    check_gradients(
        lambda: (y := conv(x).relu()).view(2, -1).cumprod(1) + y.erfc().flatten(1), [conv.weight]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_relu_under_a_max_pool_is_not_saved(dtype):
    x, saved = torch.randn(2, 4, 8, 8, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        compiled(function := lambda: nn.functional.max_pool2d(x.relu(), 2) * 2)()
    assert {y.numel() for y in saved} == {x.numel() // 4}
    check_gradients(function, [x])
