"""PyTorch's tensors as arguments, and its device "cuda"."""

import numpy as np
import pytest

import cpukernels.simt.tile as triton
import cpukernels.simt.tile.language as tl
from cpukernels import simt
from cpukernels.simt import cuda
from tests.support.checks import run_python

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.thorough


@pytest.fixture
def installed():
    with simt.install():
        yield


@cuda.jit
def copy(x, out):
    out[cuda.grid(1)] = x[cuda.grid(1)]


@triton.jit
def tile_copy(x, out, step, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(x + step * tl.arange(0, N)))


@pytest.mark.parametrize(
    "name",
    "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 "  # noqa: SIM905
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz complex64 complex128".split(),
)
def test_every_dtype_in_place_and_with_strides(name):
    x = torch.arange(9).to(getattr(torch, name))[1::2]
    copy[1, 4](x, out := torch.zeros(4).to(x.dtype))
    assert out.tolist() == x.tolist()
    if not x.is_complex():
        tile_copy[(1,)](x, out := torch.zeros(4).to(x.dtype), 2, 4)
        assert out.tolist() == x.tolist()


def test_views_of_one_storage_race_and_leaving_a_view_warns():
    x = torch.arange(65.0)
    assert [each.kind for each in simt.run(copy, 2, 32, x[1:], x[:-1]).findings] == ["race"]
    for view, severity in ((x[:2], "warning"), (x[-2:], "error")):
        [finding] = triton.run(tile_copy, (1,), view, torch.zeros(4), 1, 4).findings
        assert (finding.kind, finding.severity) == ("out_of_bounds", severity)
    with pytest.raises(TypeError, match="not on meta"):
        copy[1, 1](torch.zeros(1, device="meta"), x)


def test_tensors_know_their_device(installed):
    host = torch.ones(4)
    there = host.cuda()
    there += 1
    assert (host.is_cuda, host[0], there.device) == (False, 1, torch.device("cuda:0"))
    assert all(
        x.is_cuda for x in (there[1:], there * 2, host.to(there), host.to("cuda", torch.half))
    )
    assert not any(x.is_cuda for x in (there.cpu(), there.to("cpu"), host.copy_(there), host + 1))
    assert torch.nn.Linear(2, 2).to("cuda").weight.is_cuda
    assert torch.cuda.get_device_properties(0).multi_processor_count == 132
    assert cuda.is_cuda_array(there)
    assert not cuda.is_cuda_array(host)
    torch.as_tensor(array := cuda.to_device(np.zeros(2)), device="cuda").fill_(3)
    assert array[1] == 3
    with pytest.raises(RuntimeError, match="only cuda:0"):
        torch.ones(1, device="cuda:1")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "uint8"])
def test_empty_is_unset_until_pytorch_or_a_kernel_writes_it(installed, dtype):
    x = torch.empty(16, dtype=getattr(torch, dtype), device="cuda")
    out = torch.zeros_like(x)
    x[:4] = 1
    copy[1, 4](out, x[4:])
    assert not simt.run(copy, 1, 8, x, out).findings
    for report in (simt.run(copy, 1, 9, x, out), triton.run(tile_copy, (1,), x, out, 1, 16)):
        assert [(each.kind, each.index) for each in report.errors] == [("uninitialized", (8,))]


def test_backward_launches_kernels_on_the_device(installed):
    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            assert dy.is_cuda
            copy[1, 4](dy, dx := torch.empty(4, device="cuda"))
            return dx

    x = torch.ones(4, device="cuda", requires_grad=True)
    (3 * Copy.apply(x)).sum().backward()
    assert (x.grad.tolist(), x.grad.is_cuda) == ([3] * 4, True)


def test_halves_are_summed_in_float32_and_autocast_applies(installed):
    x, bias = torch.ones(4096, 2, device="cuda").half(), torch.zeros(2, device="cuda").half()
    torch.nn.functional.layer_norm(x, (2,), None, bias.requires_grad_()).backward(x * 0.125)
    assert bias.grad.tolist() == [512] * 2
    total = torch.ones(2, 2, device="cuda")
    torch.addmm(total, x.T, x, out_dtype=torch.float32, out=total)
    assert total.tolist() == [[4097] * 2] * 2
    with torch.autocast("cuda"):
        assert (x.float().T @ x.float()).dtype == torch.float16


def test_a_table_of_data_pointers():
    @triton.jit
    def kernel(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 5)

    x = torch.zeros(3)
    kernel[(1,)](torch.tensor([x[2:].data_ptr()]))
    assert x.tolist() == [0, 0, 5]


def test_pytorch_may_be_imported_after_install_and_is_left_as_it_was():
    printed = run_python("""
        import sys
        from cpukernels import simt
        with simt.install():
            print("torch" in sys.modules)
            import torch, torch._dynamo
            print(torch.cuda.is_available(), (x := torch.ones(1, device="cuda")).is_cuda)
        print(x.is_cuda, torch.compile.__module__)
    """)
    assert printed.split() == ["False", "True", "True", "False", "torch"]
