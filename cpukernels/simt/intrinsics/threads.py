"""Where a thread stands, barriers, fences, and operations on bits."""

import functools
import operator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from cpukernels.simt.engine.lanes import Group
from cpukernels.simt.engine.launch import unravel
from cpukernels.simt.intrinsics.arithmetic import select
from cpukernels.simt.ir.builder import Builder, Compound, constant, describe, dtypes_of, known
from cpukernels.simt.ir.registry import Intrinsic, Method, Register

_AXES = "xyz"


@functools.lru_cache(maxsize=32)
def _thread_index(block: tuple[int, int, int], size: int, axis: int) -> Any:
    number = np.arange(size, dtype=np.int32) % np.int32(np.prod(block))
    return unravel(number, block)[axis]


def _read(name: str, axis: int, group: Group) -> Any:
    batch, launch = group.batch, group.batch.launch
    sizes = launch.block if name in ("threadIdx", "blockDim") else launch.grid
    if name.endswith("Dim") or sizes[axis] == 1:
        return np.int32(sizes[axis] * name.endswith("Dim"))
    if name == "threadIdx":
        return group.pick(_thread_index(sizes, batch.size, axis))
    numbers = batch.first_block + np.arange(batch.blocks)
    return unravel(numbers, sizes)[axis].astype(np.int32)[group.block]


def _register(name: str, axis: int, b: Builder) -> Any:
    return b.emit(f"{name}.{_AXES[axis]}", functools.partial(_read, name, axis), [], np.int32)


threadIdx, blockIdx, blockDim, gridDim = (
    SimpleNamespace(
        **{
            letter: Register(functools.partial(_register, name, axis), f"{name}.{letter}")
            for axis, letter in enumerate(_AXES)
        }
    )
    for name in ("threadIdx", "blockIdx", "blockDim", "gridDim")
)


def _for_axes(ndim: Any, value: Any) -> Any:
    if (count := known(ndim, "the number of dimensions")) not in (1, 2, 3):
        raise ValueError(f"the number of dimensions can only be 1, 2, 3, not {count!r}")
    return value(0) if count == 1 else tuple(map(value, range(count)))


def _threads_in(b: Builder, blocks: str, axis: int) -> Any:
    return b.apply(operator.mul, _register(blocks, axis, b), _register("blockDim", axis, b))


@Intrinsic
def grid(b: Builder, ndim: Any) -> Any:
    """The thread's position in the grid: an int64, or a tuple of 2 or 3."""
    return _for_axes(
        ndim,
        lambda k: b.apply(
            operator.add, _threads_in(b, "blockIdx", k), _register("threadIdx", k, b)
        ),
    )


@Intrinsic
def gridsize(b: Builder, ndim: Any) -> Any:
    """The threads in the grid: an int64, or a tuple of 2 or 3."""
    return _for_axes(ndim, lambda k: _threads_in(b, "gridDim", k))


@Intrinsic
def syncthreads(b: Builder) -> None:
    """Wait for the block's other threads."""
    b.emit("syncthreads", lambda group: None, [], scope="block")


def _counting_barrier(name: str, decide: Any) -> Intrinsic:
    def run(group: Group, predicate: Any) -> Any:
        blocks = group.batch.blocks
        votes = np.bincount(group.block[group.spread(predicate != 0)], minlength=blocks)
        voters = np.bincount(group.block, minlength=blocks)
        return decide(votes, voters).astype(np.int32)[group.block]

    def rule(b: Builder, predicate: Any) -> Any:
        if dtypes_of(predicate)[0].kind not in "iu":
            raise TypeError(f"{name} takes an integer, not {describe(predicate)}")
        return b.emit(name, run, [b.cast(predicate, np.int32)], np.int32, scope="block")

    return Intrinsic(rule, name)


syncthreads_count = _counting_barrier("syncthreads_count", lambda votes, voters: votes)
syncthreads_and = _counting_barrier("syncthreads_and", operator.eq)
syncthreads_or = _counting_barrier("syncthreads_or", lambda votes, voters: votes > 0)


@dataclass(frozen=True)
class _GridGroup(Compound):
    def attribute(self, b: Builder, name: str) -> Any:
        if name != "sync":
            return super().attribute(b, name)
        return Method(lambda b, _: b.emit("grid.sync", lambda group: None, [], scope="grid"), self)


@Intrinsic
def this_grid(b: Builder) -> _GridGroup:
    """The cooperative group of all threads, which has a method `sync`."""
    return _GridGroup()


def _fence(name: str, whole_device: bool) -> Intrinsic:
    def run(group: Group) -> None:
        for observer in group.batch.launch.observers:
            observer.fence(group, whole_device)

    return Intrinsic(lambda b: b.emit("fence", run, []), name)


threadfence = _fence("threadfence", True)
threadfence_system = _fence("threadfence_system", True)
threadfence_block = _fence("threadfence_block", False)


@Intrinsic
def nanosleep(b: Builder, ns: Any) -> None:
    """Time is not simulated, so this does nothing."""
    b.cast(ns, np.uint32)


@Intrinsic
def selp(b: Builder, predicate: Any, yes: Any, no: Any) -> Any:
    """One of two values, without a branch."""
    return select(b, b.apply(bool, predicate), yes, no)


def _unsigned(x: Any) -> Any:
    return x.view(f"u{x.dtype.itemsize}")


def count_ones(x: Any) -> Any:
    return np.bitwise_count(_unsigned(x)).astype(x.dtype)


def leading_zeros(x: Any) -> Any:
    smeared = _unsigned(x)
    for k in range((8 * x.dtype.itemsize).bit_length() - 1):
        smeared = smeared | smeared >> (1 << k)
    return np.bitwise_count(~smeared).astype(x.dtype)


def first_set(x: Any) -> Any:
    return (np.bitwise_count(_unsigned(x ^ x - 1)) * (x != 0)).astype(np.uint32)


def reverse_bits(x: Any) -> Any:
    ones = np.iinfo(x.dtype).max
    for k in range((8 * x.dtype.itemsize).bit_length() - 1):
        width = 1 << k
        low = x.dtype.type(ones // (2**width + 1))  # the lower half of each run of 2 * width bits
        x = (x & low) << width | x >> width & low
    return x


def _on_bits(name: str, run: Any, cases: str) -> Intrinsic:
    return Intrinsic(lambda b, x: b.overloaded(name, run, cases, x), name)


_INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
popc = _on_bits("popc", count_ones, ",".join(f"{x} {x}" for x in _INTEGERS))
clz = _on_bits("clz", leading_zeros, ",".join(f"{x} {x}" for x in _INTEGERS))
ffs = _on_bits("ffs", first_set, ",".join(f"u4 {x}" for x in _INTEGERS))
brev = _on_bits("brev", reverse_bits, "u4 u4, u8 u8")
laneid: Any = Register(  # to a kernel, and to its type checker, these two are numbers
    lambda b: b.emit("laneid", lambda group: group.laneid.astype(np.int32), [], np.int32), "laneid"
)
warpsize: Any = Register(lambda b: constant(np.int32(b.program.warp_size)), "warpsize")
