"""The gradients of `matmul` and `linear`, and of the epilogue that the convolutions share."""

import math
import string
from typing import Any

import numpy as np

from cpukernels.gradients.formulas import traced
from cpukernels.gradients.rules import Call, Gradients, Pullback, converted, rule, summed_to
from cpukernels.ops.contract.api import einsum
from cpukernels.ops.elementwise.api import gelu, relu, sigmoid, silu, tanh
from cpukernels.ops.elementwise.fusion import fuse
from cpukernels.ops.index.api import copy_into, take
from cpukernels.ops.matmul.activations import check_activation
from cpukernels.ops.matmul.api import linear, matmul
from cpukernels.ops.reduce import api as reduce
from cpukernels.runtime.arrays import Array

_EXPANDED = 1 << 20  # weights of a packed or quantised matrix at a time


def gelu_tanh(x: Any) -> Any:
    """The activation of that name."""
    return gelu(x, "tanh")


_FUNCTIONS: Any = relu, gelu, gelu_tanh, silu, sigmoid, tanh
_ACTIVATIONS = {each.__name__: fuse(each) for each in _FUNCTIONS}


def _product(left: Array, right: Array, shape: tuple[int, ...]) -> Array:
    """`left @ right`, summed to a shape. The batch axes that it lacks join the inner one."""
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if math.prod(batch) == math.prod(shape[:-2]):
        return matmul(left, right)
    long = (i for i, n in enumerate(batch, -len(batch)) if n != 1)
    letters = dict(zip(long, string.ascii_uppercase, strict=False))

    def named(own: tuple[int, ...], core: str) -> str:
        return "".join(letters[i] for i, n in enumerate(own[:-2], 2 - len(own)) if n != 1) + core

    a, b = (x.reshape(*(n for n in x.shape[:-2] if n != 1), *x.shape[-2:]) for x in (left, right))
    subscripts = map(named, (left.shape, right.shape, shape), ("ik", "kj", "ij"))
    return einsum("{},{}->{}".format(*subscripts), a, b)


@rule("matmul", "a b")
def _matmul(call: Call) -> tuple[Any, Pullback]:
    y, (a, b) = call.run(), call.get("a b")

    def backward(dy: Array) -> Gradients:
        right, dy = (b, dy) if b.ndim > 1 else (b[:, None], dy[..., None])
        left, dy = (a, dy) if a.ndim > 1 else (a.reshape(1, a.shape[0]), dy[..., None, :])
        if type(a) is not np.ndarray:  # it is sparse
            return {"b": summed_to(matmul(left.T, dy), right.shape)}
        factors = {"a": (dy, right.mT, left.shape), "b": (left.mT, dy, right.shape)}
        return {name: _product(*factors[name]) for name in call.wanted}

    return y, backward


def _activated(call: Call) -> tuple[Any, Pullback | None]:
    """Run a product. Give its result, and the pullback of its activation if it has one."""
    activation, out = call.arguments.get("activation"), call.arguments["out"]
    if activation is None or not call.wanted:
        return call.run(), None
    check_activation(call.op.__name__, activation)
    function = _ACTIVATIONS.get(activation, activation)
    if activation == "relu":  # whose result tells its slope, so it stays in the epilogue
        y = call.run()
        return y, traced(function, {0: call.kept(y)}, [0]).pullback
    z = call.run(activation=None, out=None)
    trace, inputs, pullback = traced(function, {0: z}, [0])
    y = converted(function.run(trace._replace(returns_tuple=False), inputs, None, None), z.dtype)
    return y if out is None else copy_into(call.op.__name__, out, y), pullback


def with_epilogue(call: Call, channels: int, product: Pullback) -> tuple[Any, Pullback]:
    """Run a product, and put the gradients of the activation, bias and residual around its own."""
    y, activation = _activated(call)

    def backward(dy: Array) -> Gradients:
        if (dz := activation(dy).get(0) if activation else dy) is None:  # as after `floor`
            return {}
        found = product(dz)
        if "bias" in call.wanted:
            others = tuple(i for i in range(dz.ndim) if i != channels % dz.ndim)
            found["bias"] = summed_to(reduce.sum(dz, others), call.arguments["bias"].shape)
        if "residual" in call.wanted:
            found["residual"] = summed_to(dz, call.arguments["residual"].shape)
        return found

    return y, backward


def _through_packed(dy: Array, weight: Any) -> Array:
    """`dy @ weight`, with some rows of a packed or quantised weight expanded at a time."""
    (rows, columns), dx = weight.shape, None
    step = max(_EXPANDED // max(columns, 1), 1)
    for start in range(0, rows, step):
        block = take(weight, np.arange(start, min(start + step, rows)), 0)
        dx = linear(dy[..., start : start + step], block.T, residual=dx, out=dx)
    return np.asarray(dx)


@rule("linear", "x weight bias residual")
def _linear(call: Call) -> tuple[Any, Pullback]:
    x, weight = call.get("x weight")

    def backward(dy: Array) -> Gradients:
        found, rows = {}, math.prod(dy.shape[:-1])
        if "x" in call.wanted:
            is_plain = type(weight) is np.ndarray
            found["x"] = linear(dy, weight.T) if is_plain else _through_packed(dy, weight)
        if "weight" in call.wanted:
            found["weight"] = linear(dy.reshape(rows, -1).T, x.reshape(rows, x.shape[-1]).T)
        return found

    return with_epilogue(call, -1, backward)
