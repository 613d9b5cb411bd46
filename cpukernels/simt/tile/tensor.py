"""Tensors, as lowering sees them, and the instructions that make one from others.

At run time a tile is an array (programs, *shape), and a scalar is (programs,) or a NumPy scalar.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from cpukernels.simt.engine.undefined import aligned
from cpukernels.simt.ir.builder import Builder, Compound, Rule, convert, shown
from cpukernels.simt.ir.program import Const, Number, Var
from cpukernels.simt.ir.registry import Intrinsic, Method
from cpukernels.simt.tile import dtypes

MAX_ELEMENTS = 2**20  # Triton's limit for one tile
METHODS: dict[str, Rule] = {}
Shape = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Tensor(Compound):
    """A scalar or a tile. Where paths join, the engine demands equal dtypes and shapes of it."""

    dtype: dtypes.dtype
    number: Number

    @property
    def shape(self) -> Shape:
        return self.number.shape

    def attribute(self, b: Builder, name: str) -> Any:
        if name in METHODS:
            return Method(METHODS[name], self)
        if name == "T":
            return METHODS["trans"](b, self)
        facts = {"dtype": self.dtype, "shape": self.shape, "numel": math.prod(self.shape)}
        facts["type"] = dtypes.block_type(self.dtype, self.shape) if self.shape else self.dtype
        return facts[name] if name in facts else super().attribute(b, name)

    def shown(self, group: Any, position: int) -> Any:
        value = shown(self.number, group, position)
        return group.batch.launch.regions.spell(value) if self.dtype.is_ptr() else value

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape) or ''}"


def method(rule: Rule, name: str = "") -> Intrinsic:
    """Make a rule both a function of the language and a method of tensors."""
    METHODS[name or rule.__name__] = rule
    return Intrinsic(rule, name)


def whole(value: Any, what: str) -> int:
    """An integer that must be known before the kernel runs."""
    if not isinstance(value, int):
        hint = ": annotate it with tl.constexpr" if isinstance(value, Tensor) else ""
        raise TypeError(f"{what} must be a constexpr integer, not {value!r}{hint}")
    return value


def variable(kind: dtypes.dtype, shape: Any) -> Var:
    if not isinstance(shape, tuple):
        raise TypeError(f"a shape is a list or a tuple, not {shape!r}")
    if any(whole(size, "a tile's size") < 1 or size & (size - 1) for size in shape):
        raise ValueError(f"the sizes of a tile must be powers of 2, not {list(shape)}")
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"a tile has at most {MAX_ELEMENTS} elements, not {list(shape)}")
    return Var(kind.held, shape)


def tensor(value: Any, kind: dtypes.dtype | None = None) -> Tensor:
    """A Python number as a scalar of this type, or else of its natural one. A tensor stays."""
    if isinstance(value, Tensor):
        return value
    natural = dtypes.literal_type(value)
    kind = kind or natural
    if kind.is_ptr() or (kind.kind in "ui" and not kind.holds(value)):
        raise ValueError(f"{value} is out of range for {kind}")
    with np.errstate(all="ignore"):
        return Tensor(kind, Const(kind.round(float(value) if kind.is_floating() else value)))


def compute(
    b: Builder,
    name: str,
    function: Callable[..., Any],
    operands: Sequence[Tensor],
    kind: dtypes.dtype,
    shape: Shape,
    flops: int = 0,
    spread: Rule | None = None,
) -> Tensor:
    """Emit `function(*operands)`, rounded to the type of the result. See `Builder.compute`."""

    def run(*values: Any) -> Any:
        return kind.round(function(*values))

    numbers = [each.number for each in operands]
    return Tensor(kind, b.compute(name, run, numbers, variable(kind, shape), flops, spread))


def rearranged(
    b: Builder, name: str, function: Callable[..., Any], operands: Sequence[Tensor], shape: Shape
) -> Tensor:
    """Emit a function that only moves elements, and so moves the undefined ones alike."""
    numbers, kind = [each.number for each in operands], operands[0].dtype
    target = variable(kind, shape)
    return Tensor(kind, b.compute(name, function, numbers, target, 0, lambda _, x: function(*x)))


def common_shape(*operands: Tensor) -> Shape:
    try:
        return np.broadcast_shapes(*(each.shape for each in operands))
    except ValueError:
        raise ValueError(f"cannot broadcast {' with '.join(map(repr, operands))}") from None


def elementwise(
    b: Builder,
    name: str,
    function: Callable[..., Any],
    kind: Any,
    *args: Tensor,
    flops: int = 0,
    spread: Rule | None = None,
) -> Tensor:
    shape = common_shape(*args)

    def run(*values: Any) -> Any:
        return function(*(aligned(each, len(shape)) for each in values))

    return compute(b, name, run, args, kind, shape, flops * math.prod(shape), spread)


def expand(b: Builder, x: Tensor, shape: Shape) -> Tensor:
    """Broadcast to a shape. The result has the axis of programs, even if it is a scalar."""
    target = variable(x.dtype, shape)
    if common_shape(x, Tensor(x.dtype, target)) != shape:
        raise ValueError(f"cannot broadcast {x} to {list(shape)}")

    def run(group: Any, value: Any) -> Any:
        return np.broadcast_to(aligned(value, len(shape)), (group.size, *shape))

    return Tensor(x.dtype, b.emit("broadcast", run, [x.number], target, inert=True))


def converted(b: Builder, value: Any, kind: dtypes.dtype) -> Tensor:
    x = tensor(value)
    if x.dtype == dtypes.checked(kind) or (x.dtype.is_ptr() and kind.is_ptr()):
        return Tensor(kind, x.number)
    if x.dtype.is_ptr() or kind.is_ptr():
        return _between_pointer_and_address(b, x, kind)
    if kind.is_floating() and kind.itemsize == 1:  # a GPU saturates here, and only here
        most = float(ml_dtypes.finfo(kind.stored).max)  # type: ignore[no-untyped-call]
        return elementwise(b, "cast", lambda each: np.clip(each, -most, most), kind, x)
    return elementwise(b, "cast", lambda each: convert(each, kind.stored), kind, x)


def _between_pointer_and_address(b: Builder, x: Tensor, kind: dtypes.dtype) -> Tensor:
    other = x.dtype if kind.is_ptr() else kind
    if not other.is_int() or other.primitive_bitwidth not in (1, 64):
        raise TypeError(f"a cast from {x.dtype} to {kind} is not supported")

    def run(group: Any, values: Any) -> Any:
        regions = group.batch.launch.regions
        return kind.round((regions.pointers_to if kind.is_ptr() else regions.addresses_of)(values))

    name = "to_pointer" if kind.is_ptr() else "to_address"
    return Tensor(kind, b.emit(name, run, [x.number], variable(kind, x.shape), inert=True))


def promoted(b: Builder, x: Any, y: Any, divides: bool = False) -> tuple[Tensor, Tensor]:
    """Two tensors or Python numbers, in the type in which they are combined."""
    if isinstance(x, Tensor) == isinstance(y, Tensor):
        kind = dtypes.promote(tensor(x).dtype, tensor(y).dtype, divides)
    else:
        typed, literal = (x, y) if isinstance(x, Tensor) else (y, x)
        kind = dtypes.promote_with_literal(typed.dtype, literal, divides)
    return converted(b, tensor(x, kind), kind), converted(b, tensor(y, kind), kind)
