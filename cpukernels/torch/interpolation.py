"""Keeping `interpolate` in one piece. PyTorch's tracer would take it apart into gathers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.nn import functional
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from cpukernels.torch.nodes import WIDE, hint

_MODES = "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic"


def _in_pytorch(
    x: torch.Tensor,
    size: Sequence[int] | None,
    factors: Sequence[float] | None,
    mode: str,
    corners: bool | None,
    antialias: bool,
) -> torch.Tensor:
    return functional.interpolate(x, size, factors, mode, corners, antialias=antialias)


torch.library.custom_op("cpukernels::interpolate", _in_pytorch, mutates_args=()).register_fake(
    _in_pytorch
)
INTERPOLATE = torch.ops.cpukernels.interpolate.default


def _backward(
    dy: torch.Tensor,
    shape: Sequence[int],
    size: Sequence[int] | None,
    factors: Sequence[float] | None,
    mode: str,
    corners: bool | None,
    antialias: bool,
) -> torch.Tensor:
    """It runs only if a tensor is empty. All other calls become `interpolation_gradient`."""
    assert not dy.numel()
    return dy.new_zeros(shape)


_OP = torch.library.custom_op("cpukernels::interpolate_backward", _backward, mutates_args=())
_OP.register_fake(lambda dy, shape, *_: dy.new_empty(shape))
INTERPOLATE_BACKWARD = torch.ops.cpukernels.interpolate_backward.default
torch.library.register_autograd(
    INTERPOLATE,
    lambda context, dy: (INTERPOLATE_BACKWARD(dy, *context.given), *[None] * 5),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "given", (inputs[0].shape, *inputs[1:])),
)


def is_ambiguous(factors: Sequence[float] | None) -> bool:
    """Whether a factor may keep or double a size, on which PyTorch's own kernels disagree."""
    return any(1 < x < 3 and x != 2 for x in factors or ())


def _traced(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """Stands for `functional.interpolate` while the ATen graph is traced."""
    sizes, factors = (
        x if x is None or isinstance(x, Sequence) else [x] * (input.ndim - 2)
        for x in (size, scale_factor)
    )
    are_numbers = all(isinstance(n, int | torch.SymInt) for n in sizes or ()) and all(
        type(x) in (int, float) for x in factors or ()
    )
    is_plain = are_numbers and not (recompute_scale_factor or is_traceable_wrapper_subclass(input))
    if is_plain and input.requires_grad and torch.is_grad_enabled():  # our gradient must serve
        has_sizes = None not in map(hint, (*input.shape, *(sizes or ())))
        is_plain = has_sizes and input.is_cpu and input.dtype in WIDE and not is_ambiguous(factors)
    if mode in _MODES and is_plain:
        return INTERPOLATE(input, sizes, factors, mode, align_corners, antialias)
    options = mode, align_corners, recompute_scale_factor, antialias
    return functional.interpolate(input, size, scale_factor, *options)


def keep_whole(module: GraphModule) -> None:
    """Have the calls in Dynamo's graph become one operator each."""
    for node in module.graph.find_nodes(op="call_function", target=functional.interpolate):
        with module.graph.inserting_before(node):
            whole = module.graph.call_function(_traced, node.args, node.kwargs)
        node.replace_all_uses_with(whole, propagate_meta=True)
        module.graph.erase_node(node)
