"""Comparing a compiled call with eager's."""

import torch
from torch.utils._pytree import tree_leaves

from cpukernels.torch import explain


def compiled(function, **options):
    return torch.compile(function, backend="cpukernels", options=options)


def assert_like(results, expected, tolerance=2e-5, least=0):
    """The same dtypes and strides, and values within a share of the largest, or of `least`."""
    pairs = [*zip(tree_leaves(results), tree_leaves(expected), strict=True)]
    pairs = [pair for pair in pairs if isinstance(pair[1], torch.Tensor)]
    assert pairs
    for ours, theirs in pairs:
        finite = theirs[theirs.isfinite()] if theirs.is_floating_point() else torch.zeros(0)
        atol = tolerance * max(finite.abs().max().item(), least) if finite.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=atol, equal_nan=True)
        long = [axis for axis, n in enumerate(theirs.shape) if n > 1 and theirs.numel()]
        assert [ours.stride(i) for i in long] == [theirs.stride(i) for i in long]


@torch.no_grad()
def check(function, *args, options=None, tolerance=2e-5, least=0, **kwargs):
    """Compare two calls, since the second takes what the first has kept. Give the explanation."""
    expected, ours = function(*args, **kwargs), compiled(function, **options or {})
    for _ in range(2):
        assert_like(ours(*args, **kwargs), expected, tolerance, least)
    return explain(ours, *args, **kwargs)


def check_gradients(function, leaves, tolerance=1e-4, least=0):
    """Compare the gradients of a function without arguments."""

    def both_ways(run):
        torch.manual_seed(1)
        results = [y for y in tree_leaves(run()) if torch.is_tensor(y) and y.requires_grad]
        seeds = [torch.randn(y.shape, dtype=y.dtype) for y in results]
        found = torch.autograd.grad(results, leaves, seeds, allow_unused=True)
        return [x.contiguous() for x in found if x is not None]

    expected, ours = both_ways(function), compiled(function)
    assert_like(both_ways(ours), expected, tolerance, least)
