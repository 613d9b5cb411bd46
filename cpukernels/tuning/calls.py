"""From an operator's name and a shape such as 1024x1024x1024 to a call with random arguments."""

import difflib
import inspect
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import psutil

from cpukernels.dispatch.algorithm import Plan
from cpukernels.dispatch.explaining import explain
from cpukernels.dispatch.signature import OPERATORS, defaults_of
from cpukernels.ops.conv.api import pack_conv
from cpukernels.ops.matmul.weights import pack_linear
from cpukernels.runtime.arrays import ABSENT, Array, element_of
from cpukernels.runtime.dtypes import as_dtype

# A convolution has N items, C channels, F filters and a kernel of K taps along each axis.
SHAPES = {
    "matmul": ("MxNxK", "BxMxNxK"),
    "linear": ("MxNxK",),
    "conv1d": ("NxCxLxFxK",),
    "conv2d": ("NxCxHxWxFxK",),
    "conv3d": ("NxCxDxHxWxFxK",),
    "attention": ("BxHxLxD", "BxHxLqxLkxD", "BxHxHkvxLqxLkxD"),
}

Shape = tuple[int, ...]


class Call(NamedTuple):
    """An operator with its arguments. Calling it runs it, with any further keywords."""

    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __call__(self, **more: Any) -> Any:
        return self.op(*self.args, **{**self.kwargs, **more})

    def plan(self, **more: Any) -> Plan:
        return explain(self.op, *self.args, **{**self.kwargs, **more})


def operator_named(name: str) -> Callable[..., Any]:
    """One of the public operators."""
    names = operator_names()
    if name not in names:
        near = difflib.get_close_matches(name.lower(), names) or list(SHAPES)
        raise ValueError(f"there is no operator {name!r}; try {', '.join(near)}")
    return OPERATORS[name]


def dtype_with_kernels(name: str) -> np.dtype[Any]:
    """A real type, by its name."""
    with suppress(TypeError):
        if isinstance(name, str) and element_of(dtype := as_dtype("", name)):
            return dtype
    raise ValueError(f"dtype must be a real type such as float32 or bfloat16, got {name!r}")


def parse_shape(text: str) -> Shape:
    """Lengths with x or commas between them."""
    parts = re.split("[x,\N{MULTIPLICATION SIGN}]", text.lower())
    if not all(each.strip().isdecimal() and len(each) < 19 and int(each) for each in parts):
        raise ValueError(f"a shape is positive whole numbers, such as 64x128, got {text!r}")
    return tuple(map(int, parts))


def check_room(nbytes: int) -> None:
    """Refuse, before the system starts to swap, what does not fit in memory."""
    free = psutil.virtual_memory().available
    if nbytes > free:
        raise ValueError(f"the arrays need {nbytes:,} bytes, and {free:,} are free")


def _arrays_left(name: str, keywords: dict[str, Any]) -> list[str]:
    """The required arguments that the keywords do not give. Only arrays can be made up."""
    parameters = inspect.signature(operator_named(name)).parameters.values()
    required = {each for each, default in defaults_of(name).items() if default is ABSENT}
    left = [p for p in parameters if p.name in required - keywords.keys()]
    if options := [p.name for p in left if "array" not in str(p.annotation).lower()]:
        raise ValueError(f"{name} needs {' '.join(f'--set {each}=VALUE' for each in options)}")
    return [p.name for p in left]


def _input_shapes(name: str, sizes: Shape, keywords: dict[str, Any]) -> list[Shape]:
    """Adds the keywords that the shape implies."""
    if name not in SHAPES:
        return [sizes] * len(_arrays_left(name, keywords))
    if len(sizes) not in (form.count("x") + 1 for form in SHAPES[name]):
        shown = "x".join(map(str, sizes))
        raise ValueError(f"the shape of {name} is {' or '.join(SHAPES[name])}, got {shown}")
    if name in ("matmul", "linear"):
        *batch, m, n, k = sizes
        return [(*batch, m, k), (*batch, k, n) if name == "matmul" else (n, k)]
    if name == "attention":
        items, heads, *lengths, depth = sizes
        kv_heads = lengths.pop(0) if len(lengths) == 3 else heads
        return [(items, heads, lengths[0], depth), *[(items, kv_heads, lengths[-1], depth)] * 2]
    items, channels, *space, filters, taps = sizes
    keywords.setdefault("padding", "same")
    groups = keywords.get("groups", 1)
    if type(groups) is not int or groups < 1 or channels % groups:
        raise ValueError(f"groups must divide the {channels} channels, got {groups!r}")
    x = (items, *space, channels) if keywords.get("channels_last") else (items, channels, *space)
    return [x, (filters, channels // groups, *[taps] * len(space))]


def pack_for(name: str, weight: Any, groups: int = 1) -> Any:
    """The weight, packed for this operator."""
    if name.startswith("conv"):
        return pack_conv(weight, groups=groups)
    if name != "linear":
        raise ValueError(f"{name} takes no packed weight; linear and the convolutions do")
    return pack_linear(weight)


def make_call(
    name: str,
    shape: str | Shape,
    dtype: Any = "float32",
    keywords: Mapping[str, Any] | None = None,
    *,
    packed: bool = False,
) -> Call:
    """An operator that `SHAPES` lacks gets an array of this shape for each required argument.

    A convolution is padded to "same" unless `keywords` say otherwise. Any mistake is a ValueError.
    """
    op, keywords = operator_named(name), dict(keywords or {})
    shapes = _input_shapes(name, parse_shape(shape) if isinstance(shape, str) else shape, keywords)
    check_room(sum(map(math.prod, shapes)) * (4 + np.dtype(dtype).itemsize))
    args: list[Array] = [random_array(each, dtype, seed) for seed, each in enumerate(shapes)]
    try:
        if packed:
            args[-1] = pack_for(name, args[-1], keywords.get("groups", 1))
        call = Call(op, tuple(args), keywords)
        check_room(call.plan().bytes)
    except (TypeError, ValueError, IndexError) as error:
        made_up = [] if name in SHAPES else _arrays_left(name, keywords)
        hint = f" ({', '.join(made_up)} each get --shape and --dtype)" * (len(made_up) > 1)
        raise ValueError(f"{error}{hint}") from None
    return call


def random_array(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> Array:
    """Normal values; integers up to about 30."""
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return (values if np.dtype(dtype).kind == "f" else 10 * values).astype(dtype, copy=False)


def strided_zeros(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Array:
    """A new array with these strides, whatever their signs. Gaps take no memory until touched."""
    reaches = [stride * max(extent - 1, 0) for extent, stride in zip(shape, strides, strict=True)]
    memory = np.zeros(sum(map(abs, reaches)) + np.dtype(dtype).itemsize, np.uint8)
    return np.ndarray(shape, dtype, memory, -sum(min(each, 0) for each in reaches), strides)


def strided_copy(array: Array) -> Array:
    """A copy that has the same strides."""
    copy = strided_zeros(array.shape, array.dtype, array.strides)
    copy[...] = array
    return copy


def operator_names() -> list[str]:
    """Every public operator."""
    return sorted(OPERATORS)
