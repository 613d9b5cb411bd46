import copy
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import cpukernels as ck
from cpukernels.runtime import tasks
from cpukernels.runtime.pool import pool
from cpukernels.torch import explain, formulas, frozen
from tests.pytorch.checks import assert_like, check, compiled

pytestmark = pytest.mark.thorough
FROZEN = {"freeze": True}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        for each in (self.norm.weight, self.norm.bias, self.norm.running_mean):
            nn.init.normal_(each)
        nn.init.uniform_(self.norm.running_var, 0.5, 2)
        self.eval()

    def forward(self, x):
        return (self.norm(self.conv(x)) + x).relu()


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, 96), nn.GELU(), nn.Dropout(), nn.Linear(96, 5)).eval()


def test_batch_norm_residual_and_activation_go_into_the_epilogue():
    found = check(Block(), torch.randn(2, 8, 9, 9), options=FROZEN)
    assert found.ours == {"conv2d + scale + bias + residual + relu": 1}
    assert not found.left
    assert found.once["pack"] == 1


def test_a_weight_that_is_larger_than_the_result_is_not_scaled_at_each_call():
    found = check(Block(), torch.randn(1, 8, 2, 2))
    assert {"conv2d", "fuse(mul, add, add, relu)"} <= found.ours.keys()


def test_zeros_around_an_image_become_the_convolutions_padding():
    model = nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(3, 4, 3, 2, (0, 1)), nn.ReLU6())
    assert check(model, torch.randn(2, 3, 8, 9)).ours == {"conv2d + hardtanh": 1}


def test_a_chain_after_a_product_is_its_activation():
    layer = nn.Linear(16, 24)

    def function(x):
        y = layer(x.transpose(0, 1))
        return 0.5 * y * (1 + torch.tanh(y))

    for options in ({}, FROZEN):
        (name,) = check(function, torch.randn(3, 4, 16), options=options).ours
        assert name.endswith("mul, tanh, add, mul")


def test_chains_take_in_reductions_and_are_traced_once():
    def function(x, y):
        return ((x - y) ** 2).sum(-1).sqrt()

    formulas._made.clear()
    found = check(function, torch.randn(5, 1, 33), torch.randn(7, 33))
    assert found.ours == {"fuse(sub, pow, sum, sqrt)": 1}
    assert all(each._latest for each in formulas._made.values())


def test_a_long_chain_is_cut():
    def function(*arrays):
        return sum(x * i for i, x in enumerate(arrays))

    assert check(function, *torch.randn(70, 9)).ours.total() > 1


def test_explain_says_what_stays_in_pytorch_and_why():
    found = explain(lambda x, i: (x.exp().erfinv(), i * 2), -torch.rand(4), torch.arange(3))
    assert repr(found).splitlines() == [
        "1 graph",
        "cpukernels",
        "     1  fuse(exp)",
        "PyTorch",
        "     1  aten.erfinv.default: we have no operator for it",
        "     1  aten.mul.Tensor: it works on torch.int64",
    ]


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_results_have_eagers_strides_and_alias_as_there(order):
    block = Block()

    def function(x):
        y = block(x)
        return (
            y,
            y[:, 2:, 1],
            y.clone(),
            x[0],
            y.as_strided((3, 4), (5, 1), 7),
            y.mean((2, 3), True),
        )

    x = torch.randn(2, 8, 5, 6).contiguous(memory_format=order)
    check(function, x)
    with torch.no_grad():
        ours, theirs = compiled(function)(x), function(x)
    assert [y.stride() for y in ours] == [y.stride() for y in theirs]
    assert [y.storage_offset() for y in ours] == [y.storage_offset() for y in theirs]
    memory = [y.untyped_storage().data_ptr() for y in ours]
    assert memory[0] == memory[1] == memory[4] != memory[2]
    assert memory[3] == x.data_ptr()


def test_updates_in_place_reach_the_inputs_and_their_views():
    def function(x, cache):
        cache[1:3] += x.sigmoid()
        x.mul_(2).add_(cache[0])
        return x.sum(0), cache

    ours = torch.randn(2, 9), torch.randn(4, 9)
    theirs = copy.deepcopy(ours)
    results = compiled(function)(*ours)
    assert_like((results, ours), (function(*theirs), theirs))
    assert results[1] is ours[1]


@torch.no_grad()
def test_dynamic_shapes_share_a_graph():
    block, head = Block(), mlp(8)

    def function(x):
        y = functional.interpolate(block(x), scale_factor=2, mode="bilinear")
        return head(y.flatten(2).transpose(1, 2)) / x.shape[2], y

    ours = torch.compile(function, backend="cpukernels", dynamic=True, options=FROZEN)
    ours(torch.randn(3, 8, 6, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((2, 8, 5, 9), (4, 8, 11, 3)):
            assert_like(ours(x := torch.randn(shape)), function(x))
        assert not explain(ours, x).left


@pytest.mark.parametrize("options", [{}, FROZEN])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float64, 1e-13)])
def test_other_dtypes(dtype, tolerance, options):
    model = nn.Sequential(Block(), nn.Flatten(2), nn.LayerNorm(64), mlp(), nn.Softmax(-1)).to(dtype)
    x = torch.randn(2, 8, 8, 8, dtype=dtype)
    assert not check(model, x, options=options, tolerance=tolerance).left


def test_each_bfloat16_step_is_rounded_as_in_eager():
    x, y = torch.randn(2, 99, dtype=torch.bfloat16)
    check(lambda x, y: (x * 0.0447 + y) * x - y, x, y, tolerance=0)


@torch.no_grad()
def test_a_changed_weight_is_seen():
    model, x = nn.Sequential(Block(), nn.Flatten(2), mlp()), torch.randn(2, 8, 8, 8)
    ours = compiled(model)
    for each in (*model.parameters(), model[0].norm.running_var):
        ours(x)
        each.data.mul_(1.5)
        assert_like(ours(x), model(x))


@torch.no_grad()
def test_frozen_weights_belong_to_their_module_and_die_with_it():
    x, models = torch.randn(3, 64), [mlp(), mlp()]
    for model in (*models, *models):
        assert_like(compiled(model, **FROZEN)(x), model(x))
    assert_like(compiled(model, **FROZEN)(x[:1]), model(x[:1]))  # another graph
    assert len(frozen.packed) == 4
    model.load_state_dict(mlp().state_dict())
    assert_like(compiled(model, **FROZEN)(x), model(x))
    gone = weakref.ref(model[0].weight)
    del model, models[1]
    gc.collect()
    assert gone() is None
    assert len(frozen.packed) == 2


@torch.no_grad()
def test_a_reset_forgets_what_was_frozen():
    model, x = mlp(), torch.randn(3, 64)
    compiled(model, **FROZEN)(x)
    held = [*frozen.packed.values()]  # as a graph that has not been collected would
    model[0].weight.data.mul_(2)
    torch.compiler.reset()
    assert_like(compiled(model, **FROZEN)(x), model(x))
    assert len(held) == 2


def test_frozen_weights_need_no_gradient_and_results_are_always_new():
    model, x = mlp(), torch.randn(3, 64)
    ours = compiled(lambda x: (model(x), (model[0].bias * 2)[1:]), **FROZEN)
    y, constant = ours(x)
    assert not y.requires_grad
    constant.zero_()
    assert_like(ours(x), (model(x), model[0].bias[1:] * 2))


def test_no_frozen_value_reaches_the_caller_or_stands_for_random_numbers():
    norm, weight = Block().norm, nn.Parameter(torch.randn(2, 8, 3, 3))

    def function():
        return weight.sort()[0], norm(weight), torch.cat([weight[:0], weight]), torch.rand(5) * 2

    ours = compiled(function, **FROZEN)
    *first, noise = ours()
    for each in first:
        each.zero_()
    *second, other_noise = ours()
    assert_like(second, [*function()[:3]])
    assert not torch.equal(noise, other_noise)


@torch.no_grad()
def test_a_frozen_buffer_may_still_be_updated():
    model, x = Block().train(), torch.randn(4, 8, 5, 5)
    twin, ours = copy.deepcopy(model), compiled(model, **FROZEN)
    for _ in range(2):
        assert_like((ours(x), model.state_dict()), (twin(x), twin.state_dict()))


@pytest.mark.parametrize(("format", "tolerance"), [("q8_0", 0.02), ("int8", 0.02), ("q4_0", 0.3)])
def test_quantised_weights(format, tolerance):
    model = nn.Sequential(mlp(), nn.Linear(5, 32))
    found = check(model, torch.randn(3, 64), options={"weights": format}, tolerance=tolerance)
    assert found.once[f"pack as {format}"] == 2 + (format == "int8")
    assert any("without quantising" in x for x in found.once) == (format != "int8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": True}, "options are 'freeze' and 'weights'"),
        ({"freeze": "no"}, "True or False"),
        ({"weights": "q9"}, "format"),
        ({"weights": "q8_0", "freeze": False}, "freeze cannot be False"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(mlp(), **options)(torch.randn(1, 64))


def test_gradients_and_random_numbers_are_eagers():
    model = nn.Sequential(Block(), nn.Dropout(), nn.MaxPool2d(2), nn.Flatten(), mlp(128)).train()
    x, found = torch.randn(4, 8, 8, 8), []
    for each in (model, compiled(model)):
        torch.manual_seed(1)
        y = each(x)
        weights = [x for name, x in model.named_parameters() if name != "0.conv.bias"]  # that is 0
        found.append((y, torch.autograd.grad(y.square().sum(), weights)))
    assert_like(*found, 1e-4)


@pytest.mark.parametrize("index", [-1, 9])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError):
        compiled(nn.Embedding(9, 4))(torch.tensor([index]))


@pytest.mark.parametrize(("rows", "keys"), [(3, 7), (7, 3)])
def test_causal_attention_starts_at_the_first_key(rows, keys):
    q, k, v = torch.randn(2, 4, rows, 8), *torch.randn(2, 2, 2, keys, 8)
    attend = functional.scaled_dot_product_attention
    assert check(attend, q, k, v, is_causal=True, enable_gqa=True).ours == {"attention": 1}


def test_what_we_have_no_kernel_for_runs_all_the_same():
    def function(x, z):
        picked = x[x > 0].exp()
        if picked.sum() > 0:  # which ends a graph
            x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return picked, (z * z).conj().imag * 2, x[:0] + 1, x.sum() * 2, x.unfold(0, 2, 1).exp()

    check(function, torch.randn(9), torch.randn(4, dtype=torch.complex64))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(lambda x: x[x > 0].exp()[None].softmax(-1), torch.randn(9))


@torch.inference_mode()
def test_inference_mode_and_autocast():
    model, x = nn.Sequential(Block(), nn.Flatten(2), mlp()), torch.randn(2, 8, 8, 8)
    check(model, x, options=FROZEN)
    with torch.autocast("cpu"):
        check(model, x, options=FROZEN, tolerance=3e-2)


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch may have another kind of OpenMP")
@pytest.mark.parametrize(("ours", "theirs"), [(2, 2), (3, 5), (5, 3)])
@torch.no_grad()
def test_tasks_run_on_pytorchs_threads_with_the_same_bits(ours, theirs):
    layer, x, before = nn.Linear(300, 500), torch.randn(400, 300), torch.get_num_threads()
    torch.set_num_threads(theirs)
    try:
        with ck.config(threads=ours):
            y = compiled(layer)(x)
            assert pool.job_slot[tasks.ARRIVED] == theirs
            assert not pool.job_slot[tasks.OPENMP]
            assert y.numpy().tobytes() == ck.linear(x, layer.weight, layer.bias).tobytes()
    finally:
        torch.set_num_threads(before)


def test_pytorchs_thread_count_holds(monkeypatch):
    seen, before, softmax = [], torch.get_num_threads(), ck.softmax
    monkeypatch.setattr(ck, "softmax", lambda *x: seen.append(ck.get_num_threads()) or softmax(*x))
    torch.set_num_threads(1)
    try:
        compiled(nn.Softmax(0))(torch.randn(5))
    finally:
        torch.set_num_threads(before)
    assert seen == [1]
