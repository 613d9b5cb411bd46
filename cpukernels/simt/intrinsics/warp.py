"""Shuffles, votes and matches. A mask has as many bits as the warp has lanes."""

from typing import Any

import numpy as np

from cpukernels.simt.engine.lanes import Group, ballot, by_warp, peers
from cpukernels.simt.engine.memory import bits
from cpukernels.simt.engine.undefined import Origin
from cpukernels.simt.intrinsics.containers import integer
from cpukernels.simt.ir.builder import Builder, Rule, constant, dtypes_of
from cpukernels.simt.ir.registry import Intrinsic


def _mask_type(b: Builder, kind: str) -> Any:
    return np.dtype(f"{kind}{b.program.warp_size // 8}")


def collective(
    b: Builder, name: str, run: Rule, mask: Any, args: Any, result: Any, **options: Any
) -> Any:
    """Emit `run(group, mask, *args)` for when the lanes of the mask have all come."""
    mask = b.cast(b.cast(integer(mask), _mask_type(b, "u")), np.uint64)
    return b.emit(name, run, [mask, *args], result, scope="warp", **options)


@Intrinsic
def syncwarp(b: Builder, mask: Any = None) -> None:
    """Wait for the lanes of the mask, and order their accesses to memory."""
    collective(b, "syncwarp", lambda group, mask: None, mask or constant(-1), [], None)


@Intrinsic
def activemask(b: Builder) -> Any:
    """The warp's lanes that are here together."""
    dtype = _mask_type(b, "u")
    return b.emit("activemask", lambda group: ballot(group).astype(dtype), [], dtype)


@Intrinsic
def lanemask_lt(b: Builder) -> Any:
    """The lanes below this one."""
    dtype = _mask_type(b, "u")
    return b.emit("lanemask_lt", lambda group: (1 << group.laneid.astype(dtype)) - 1, [], dtype)


def _in_a_register(b: Builder, value: Any) -> Any:
    """What is exchanged has 32 or 64 bits."""
    [dtype] = dtypes_of(value)
    if dtype.kind == "c":
        raise TypeError("lanes cannot exchange a complex number: send its parts")
    return value if dtype.itemsize >= 4 else b.cast(value, "f4" if dtype.kind in "fV" else "i4")


SHUFFLES: dict[str, Any] = {
    "shfl_sync": lambda lane, source: source,
    "shfl_up_sync": np.subtract,
    "shfl_down_sync": np.add,
    "shfl_xor_sync": np.bitwise_xor,
}


def source_lanes(name: str, group: Group, selector: Any) -> Any:
    """Selectors wrap round the warp, but a lane whose source lies outside it reads itself."""
    size = group.batch.warp_size
    source = SHUFFLES[name](group.laneid, selector & size - 1)
    return np.where((source < 0) | (source >= size), group.laneid, source)


def _shuffle(name: str) -> Intrinsic:
    def exchange(group: Group, value: Any, selector: Any) -> Any:
        source = group.warp * group.batch.warp_size + source_lanes(name, group, selector)
        return by_warp(group, value).ravel()[source]

    def rule(b: Builder, mask: Any, value: Any, selector: Any) -> Any:
        deed = (
            f"gets a value from a lane that takes no part in this {name} (it is outside the mask, "
            "has returned or does not exist)"
        )
        origin = Origin("mask", b.site, deed)

        def run(group: Group, mask: Any, value: Any, selector: Any) -> Any:
            size = group.batch.warp_size
            if group.size < group.warps * size or (mask != 2**size - 1).any():
                source = source_lanes(name, group, selector).astype(np.uint64)
                absent = (ballot(group) & mask) >> source & 1 == 0
                # A lane outside its own mask has been reported already.
                absent &= mask >> group.laneid.astype(np.uint64) & 1 != 0
                if absent.any():
                    group.batch.undefined.produce(origin, group.size, absent)
            return exchange(group, value, selector)

        value, selector = _in_a_register(b, value), b.cast(integer(selector), np.int64)
        return collective(
            *(b, name, run, mask, [value, selector], value.dtype),
            spread=lambda group, args, marks: exchange(group, marks[1], args[2]),
            uses=lambda args, marks: np.maximum(marks[0], marks[2]),
        )

    return Intrinsic(rule, name)


shfl_sync, shfl_up_sync, shfl_down_sync, shfl_xor_sync = map(_shuffle, SHUFFLES)


def _vote(name: str, decide: Any) -> Intrinsic:
    def rule(b: Builder, mask: Any, predicate: Any) -> Any:
        dtype = _mask_type(b, "i") if name == "ballot_sync" else bool

        def run(group: Group, mask: Any, predicate: Any) -> Any:
            return decide(ballot(group, predicate) & mask, ballot(group) & mask).astype(dtype)

        return collective(b, name, run, mask, [b.apply(bool, predicate)], dtype)

    return Intrinsic(rule, name)


ballot_sync = _vote("ballot_sync", lambda votes, voters: votes)
any_sync = _vote("any_sync", lambda votes, voters: votes != 0)
all_sync = _vote("all_sync", lambda votes, voters: votes == voters)
eq_sync = _vote("eq_sync", lambda votes, voters: (votes == 0) | (votes == voters))


def _matching(group: Group, mask: Any, value: Any) -> Any:
    return peers(group, bits(group.spread(value))) & mask


@Intrinsic
def match_any_sync(b: Builder, mask: Any, value: Any) -> Any:
    """The lanes of the mask whose value has the same bits as this lane's."""
    dtype, args = _mask_type(b, "i"), [_in_a_register(b, value)]
    return collective(
        b, "match_any_sync", lambda *x: _matching(*x).astype(dtype), mask, args, dtype
    )


@Intrinsic
def match_all_sync(b: Builder, mask: Any, value: Any) -> Any:
    """The lanes of the mask and True if all have the same value; otherwise 0 and False."""
    dtype = _mask_type(b, "i")

    def run(group: Group, mask: Any, value: Any) -> Any:
        matching = _matching(group, mask, value)
        same = matching == ballot(group) & mask
        return (matching * same).astype(dtype), same

    return collective(b, "match_all_sync", run, mask, [_in_a_register(b, value)], [dtype, bool])
