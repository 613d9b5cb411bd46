"""Block pointers and tensor descriptors: windows on a strided array, as tiles of pointers."""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cpukernels.simt.ir.builder import Builder, Compound
from cpukernels.simt.ir.registry import Intrinsic, Method
from cpukernels.simt.tile import access, dtypes, shapes
from cpukernels.simt.tile.checks import device_assert
from cpukernels.simt.tile.tensor import METHODS, Shape, Tensor, converted, method, tensor, variable

_PADDINGS = {"": None, "zero": 0, "nan": float("nan")}
_ALIGNMENT = 16  # bytes, of a descriptor's rows


def _integers(b: Builder, what: str, values: Any, rank: int, kind: Any = dtypes.int64) -> Any:
    given = tuple(map(tensor, values if isinstance(values, tuple) else (values,)))
    if len(given) != rank or any(each.shape or not each.dtype.is_int() for each in given):
        raise TypeError(f"{what} must be {rank} integer scalars, not {list(given)}")
    return tuple(converted(b, each, kind) for each in given)


@dataclass(frozen=True)
class _Window(Compound):
    base: Tensor
    shape: tuple[Tensor, ...]
    strides: tuple[Tensor, ...]
    block_shape: Shape

    @property
    def dtype(self) -> dtypes.dtype:
        return self.base.dtype.element_ty

    def locate(self, b: Builder, starts: Any, checked: Iterable[int]) -> tuple[Tensor, Any]:
        """The pointers of the block at these offsets, and the mask of those inside the array."""
        offsets = _integers(b, "the offsets", starts, len(self.shape))
        indices = (
            b.apply(operator.add, offset, shapes.arange.rule(b, 0, size))
            for offset, size in zip(offsets, self.block_shape, strict=True)
        )
        return self.at(b, indices, checked)

    def at(
        self, b: Builder, indices: Iterable[Tensor], checked: Iterable[int]
    ) -> tuple[Tensor, Any]:
        """The same for the elements at these indices along each axis."""
        pointers, mask, rank = self.base, None, len(self.shape)
        axes = {shapes.checked_axis(each, rank) for each in checked}
        for axis, along in enumerate(indices):
            index = shapes.reshape.rule(
                b, along, tuple(along.shape[0] if k == axis else 1 for k in range(rank))
            )
            pointers = b.apply(
                operator.add, pointers, b.apply(operator.mul, index, self.strides[axis])
            )
            for test, bound in ((operator.ge, 0), (operator.lt, self.shape[axis])) * (axis in axes):
                inside = b.apply(test, index, bound)
                mask = inside if mask is None else b.apply(operator.and_, mask, inside)
        return pointers, mask

    def check_block(self, value: Any) -> Any:
        if tensor(value).shape not in ((), self.block_shape):
            raise TypeError(f"the block is {list(self.block_shape)}, and cannot take {value!r}")
        return value


def _window(
    b: Builder, base: Any, shape: Any, strides: Any, block_shape: Any, kind: Any
) -> list[Any]:
    if not tensor(base).dtype.is_ptr() or base.shape:
        raise TypeError(f"the base must be one pointer, not {base!r}")
    block = variable(
        base.dtype, block_shape if isinstance(block_shape, tuple) else (block_shape,)
    ).shape
    return [
        base,
        _integers(b, "shape", shape, len(block), kind),
        _integers(b, "strides", strides, len(block)),
        block,
    ]


def _padding(option: str, kind: dtypes.dtype) -> Any:
    if option not in _PADDINGS or (option == "nan" and not kind.is_floating()):
        raise ValueError(f"padding_option is {option!r}: expected zero, or nan for floats")
    return _PADDINGS[option]


@dataclass(frozen=True)
class BlockPointer(_Window):
    offsets: tuple[Tensor, ...]

    def attribute(self, b: Builder, name: str) -> Any:
        if name in ("dtype", "type"):  # Triton's points to a block, whose elements have the type
            return dtypes.pointer_type(self.dtype)
        return (
            Method(METHODS[name], self)
            if name in ("advance", "store")
            else super().attribute(b, name)
        )


@Intrinsic
def make_block_ptr(
    b: Builder, base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any
) -> BlockPointer:
    window = _window(b, base, shape, strides, block_shape, dtypes.int64)
    rank = len(window[-1])
    if sorted(order if isinstance(order, tuple) else (order,)) != list(range(rank)):
        raise ValueError(f"order is {order}: expected a permutation of the {rank} axes")
    return BlockPointer(*window, _integers(b, "offsets", offsets, rank))  # type: ignore[call-arg]


@method
def advance(b: Builder, base: Any, offsets: Any) -> BlockPointer:
    if not isinstance(base, BlockPointer):
        raise TypeError(f"advance takes a block pointer, not {base!r}")
    steps = _integers(b, "offsets", offsets, len(base.offsets))
    moved = map(functools.partial(b.apply, operator.add), base.offsets, steps)
    return dataclasses.replace(base, offsets=tuple(moved))


def _resolved(b: Builder, pointer: Any, mask: Any, boundary_check: Any) -> tuple[Any, Any]:
    """Pointers and their mask, from a block pointer too."""
    axes = boundary_check if isinstance(boundary_check, tuple) else (boundary_check,)
    is_block = isinstance(pointer, BlockPointer)
    if mask is not None if is_block else axes not in ((), (None,)):
        raise ValueError("a block pointer takes boundary_check, and other pointers take a mask")
    return pointer.locate(b, pointer.offsets, set(axes) - {None}) if is_block else (pointer, mask)


@Intrinsic
def load(
    b: Builder,
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> Tensor:
    """Elements that the mask leaves out are `other`. Without one, they are undefined."""
    if mask is None and other is not None:
        raise ValueError("other needs a mask")
    pointers, allowed = _resolved(b, pointer, mask, boundary_check)
    if isinstance(pointer, BlockPointer) and allowed is not None:
        other = _padding(padding_option, pointer.dtype)
    return access.load(b, pointers, allowed, other)


@method
def store(
    b: Builder,
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    """The value is converted to the type that the pointer points to."""
    if isinstance(pointer, BlockPointer):
        pointer.check_block(value)
    access.store(b, *_resolved(b, pointer, mask, boundary_check), value)


@dataclass(frozen=True)
class tensor_descriptor(_Window):
    """Loads give the padding outside the array, and stores leave that out."""

    padding: str

    def attribute(self, b: Builder, name: str) -> Any:
        if name in ("shape", "strides", "block_shape", "dtype"):
            return getattr(self, name)
        if name in ("block_type", "type"):
            return dtypes.block_type(self.dtype, self.block_shape)
        if name in ("load", "store", "gather", "scatter"):
            return Method(
                lambda b, own, *args, **kwargs: getattr(own, name)(b, *args, **kwargs), self
            )
        if (
            name.startswith("atomic_")
            and name not in ("atomic_cas", "atomic_xchg")
            and name in METHODS
        ):
            return Method(lambda b, own, offsets, value: own.update(b, name, offsets, value), self)
        return super().attribute(b, name)

    def _block(self, b: Builder, offsets: Any) -> tuple[Tensor, Any]:
        return self.locate(b, offsets, range(len(self.shape)))

    def _rows(self, b: Builder, rows: Tensor, column: Any) -> tuple[Tensor, Any]:
        if self.block_shape[:-1] != (1,) or len(tensor(rows).shape) != 1:
            raise TypeError("gather and scatter take a block of one row, and a vector of rows")
        columns = b.apply(operator.add, column, shapes.arange.rule(b, 0, self.block_shape[1]))
        return self.at(b, (rows, columns), (0, 1))

    def load(self, b: Builder, offsets: Any) -> Tensor:
        return access.load(b, *self._block(b, offsets), _PADDINGS[self.padding])

    def store(self, b: Builder, offsets: Any, value: Any) -> None:
        access.store(b, *self._block(b, offsets), self.check_block(value))

    def gather(self, b: Builder, x_offsets: Tensor, y_offset: Any) -> Tensor:
        return access.load(b, *self._rows(b, x_offsets, y_offset), _PADDINGS[self.padding])

    def scatter(self, b: Builder, value: Any, x_offsets: Tensor, y_offset: Any) -> None:
        access.store(b, *self._rows(b, x_offsets, y_offset), value)

    def update(self, b: Builder, name: str, offsets: Any, value: Any) -> None:
        pointers, mask = self._block(b, offsets)
        METHODS[name](b, pointers, self.check_block(value), mask, "relaxed")


@Intrinsic
def make_tensor_descriptor(
    b: Builder, base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
) -> tensor_descriptor:
    window = _window(b, base, shape, strides, block_shape, dtypes.int32)
    made = tensor_descriptor(*window, padding_option or "zero")  # type: ignore[call-arg]
    _padding(made.padding, made.dtype)
    unit = _ALIGNMENT // made.dtype.stored.itemsize
    if len(made.shape) > 5 or made.block_shape[-1] < unit:
        raise ValueError(
            f"a descriptor has up to 5 axes, and blocks at least {_ALIGNMENT} bytes wide"
        )
    *outer, last = made.strides
    device_assert.rule(b, b.apply(operator.eq, last, 1), "a descriptor's last stride must be 1")
    for each in outer:
        is_aligned = b.apply(operator.eq, b.apply(operator.mod, each, unit), 0)
        device_assert.rule(
            b, is_aligned, f"a descriptor's strides must be multiples of {_ALIGNMENT} bytes"
        )
    return made


load_tensor_descriptor = Intrinsic(
    lambda b, desc, offsets: desc.load(b, offsets), "load_tensor_descriptor"
)
store_tensor_descriptor = Intrinsic(
    lambda b, desc, offsets, value: desc.store(b, offsets, value), "store_tensor_descriptor"
)
