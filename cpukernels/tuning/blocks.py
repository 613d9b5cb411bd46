"""The blocks that a plan reuses, and the cache that holds each."""

import math
from typing import NamedTuple

from cpukernels.dispatch.algorithm import Plan
from cpukernels.runtime.machine import machine
from cpukernels.tuning.calls import Call


class Block(NamedTuple):
    """Part of an operand, read again and again while the rest streams by."""

    name: str
    formula: str  # of its elements, in the layout's words
    nbytes: int

    @property
    def cache(self) -> str:
        """The smallest that is large enough."""
        return next((name for name, size in cache_sizes().items() if self.nbytes <= size), "memory")


def cache_sizes() -> dict[str, int]:
    """Bytes, by the name of the level."""
    sizes = {"L1": machine().l1, "L2": machine().l2, "L3": machine().l3}
    return {name: size for name, size in sizes.items() if size}


def blocks_of(call: Call, plan: Plan) -> list[Block]:
    """The one that matters most comes first. An algorithm without cache blocks has none."""
    sizes = dict(plan.layout)
    if "key_block" in sizes and plan.op == "attention":
        sizes["(D + Dv)"] = call.args[0].shape[-1] + call.args[2].shape[-1]
        formulas = {
            "the block of keys and values": "key_block x (D + Dv)",
            "the queries and their totals": "query_block x (D + Dv)",
            "a panel's scores": "key_block x nr",
        }
    elif "pack_b" in sizes:
        formulas = {
            "the block of B": "kc x nc",
            "a sliver of A": "mr x kc",
            "a panel of B": "kc x nr",
            "the block of A": "mc x kc",
        }
    elif plan.op.startswith("conv"):
        sizes["taps"] = math.prod(call.args[1].shape[2:])
        formulas = {
            "the block of weights": "kc x taps x nc",
            "the patch, without its halo": "mc x kc",
            "the block of sums": "mc x nc",
        }
    else:
        return []
    size = max(call.args[0].dtype.itemsize, 4)  # of the arithmetic
    factors = {name: formula.split(" x ") for name, formula in formulas.items()}
    return [
        Block(name, formulas[name], size * math.prod(sizes[each] for each in names))
        for name, names in factors.items()
        if sizes.keys() >= set(names)
    ]


def in_units(nbytes: int) -> str:
    """Such as "48 KiB"."""
    unit = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{float(f'{nbytes / 1024**unit:.3g}'):g} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def caches_in_words() -> str:
    """Such as "L1 48 KiB, L2 1.25 MiB"."""
    return ", ".join(f"{name} {in_units(size)}" for name, size in cache_sizes().items())
