"""What a compiled inner loop asks of the core, read from its assembly (x86-64 or AArch64).

LLVM's comments say which blocks make up each loop, and which instructions spill and reload.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cpukernels.dispatch.family import forget_plans
from cpukernels.dispatch.signature import OPERATORS
from cpukernels.jit.compiled import use_listeners
from cpukernels.jit.compiler import COMPILER_LOCK, MachineCode
from cpukernels.jit.listing import Listing

_COMMENT = re.compile(r"(?:^|\s)(?:#+|//|;)\s")  # on Arm, "#16" is a number
_BLOCK = re.compile(r"\.?L(BB\d+_\d+):|(?:#+|//|;) %bb\.\d+:")
_VECTOR = re.compile(r"%[xyz]mm(\d+)|\b[vqds](\d+)\b")
_FMA = re.compile(r"vfn?m(add|sub)|fml[as]|fn?m(add|sub)|vpdp|[su]dot|smmla|smlal|smull|v?pmadd")
_MULTIPLY = re.compile(r"v?mul[ps][sd]|fmul|v?pmull|ml[as]\b")
_NO_ACCESS = re.compile(r"lea|prefetch|nop|prfm")
_WIDTHS = (("%zmm", 64), ("%ymm", 32), ("%xmm", 16), (".16b", 16), (".4s", 16), (".2d", 16))
_FUNCTION = re.compile(r"-- Begin function (\S+)")
_PLACE = re.compile(r"-?\d*\(%r[sb]p\)|\[(?:sp|x29)[^]]*\]")


class Instruction(NamedTuple):
    """One line of assembly."""

    name: str
    operands: str
    comment: str

    @property
    def registers(self) -> list[int]:
        """The vector registers that it names, with the one that it writes last."""
        numbers = [int(x86 or arm) for x86, arm in _VECTOR.findall(self.operands)]
        return numbers if "%" in self.operands else numbers[::-1]

    @property
    def vector_bytes(self) -> int:
        """0 if it works on a scalar."""
        text = f"{self.name} {self.operands}"
        is_scalar = re.search("s[sd]$", self.name) and "broadcast" not in self.name
        return 0 if is_scalar else next((width for mark, width in _WIDTHS if mark in text), 0)

    @property
    def stores(self) -> bool:
        if "[" in self.operands:
            return self.name.startswith("st")
        last_is_memory = re.search(r"\)( \{%k\d\})?$", self.operands)
        return bool(last_is_memory) and not re.match(f"cmp|test|{_NO_ACCESS.pattern}", self.name)

    @property
    def loads(self) -> int:
        if _NO_ACCESS.match(self.name) or self.stores:
            return 0
        return 2 if self.name == "ldp" else int("(" in self.operands or self.name.startswith("ld"))

    def __str__(self) -> str:
        note = f"  # {self.comment}" if re.search("Spill|Reload", self.comment) else ""
        return f"{self.name:<14} {self.operands}{note}"


@dataclass(frozen=True)
class Loop:
    """A loop that has no other inside it. Counts are for one trip."""

    function: str
    body: tuple[Instruction, ...]

    @property
    def fmas(self) -> int:
        """Multiply-adds; where the CPU has none, multiplications."""
        counts = (sum(bool(kind.match(x.name)) for x in self.body) for kind in (_FMA, _MULTIPLY))
        return next((count for count in counts if count), 0)

    @property
    def loads(self) -> int:
        return sum(each.loads for each in self.body)

    @property
    def stores(self) -> int:
        return sum(each.stores for each in self.body)

    @property
    def vector_bytes(self) -> int:
        return max(each.vector_bytes for each in self.body)

    @property
    def registers(self) -> int:
        return len({number for each in self.body for number in each.registers})

    @property
    def is_tile(self) -> bool:
        """Whether it multiplies and stores no result: its sums are meant to stay in registers."""
        return bool(self.fmas) and all("Spill" in x.comment for x in self.body if x.stores)

    @property
    def spills(self) -> dict[str, int]:
        """For each kind of vector, how many of them live on the stack for want of a register."""
        kinds: dict[str, str] = {}
        for at, each in enumerate(self.body):
            if each.registers and (place := _PLACE.search(each.operands)):
                if "Spill" in each.comment:
                    kinds[place[0]] = self._origin(each.registers[0], at)
                elif "Reload" in each.comment:
                    kinds.setdefault(place[0], "constants")
        return dict(Counter(kinds.values()).most_common())

    @property
    def scalar_reloads(self) -> int:
        """The reloads of addresses, strides and counters."""
        return sum("Reload" in each.comment and not each.registers for each in self.body)

    def _origin(self, register: int, at: int) -> str:
        """What a register holds at an instruction: follow its copies back around the loop."""
        for each in (*self.body[at:], *self.body[:at])[::-1]:
            if each.stores or each.registers[-1:] != [register]:
                continue
            if re.match("v?mov", each.name) and len(each.registers) == 2:
                register = each.registers[0]
            elif _FMA.match(each.name) or re.match("v?add|fadd", each.name):
                return "sums"
            elif re.search("broadcast|dup|ld1r|shuf", each.name):
                return "broadcast operands"
            else:
                return "loaded operands" if each.loads else "temporaries"
        return "constants"

    def summary(self) -> dict[str, Any]:
        """The figures, by name."""
        names = "vector_bytes", "registers", "fmas", "loads", "stores", "spills", "scalar_reloads"
        figures = {name: getattr(self, name) for name in names}
        return {"function": self.function, "instructions": len(self.body), **figures}


def inner_loops(function: str, assembly: str, outer: bool = False) -> list[Loop]:
    """Each loop's blocks, in the order of the text. An `outer` one comes without those inside."""
    bodies: dict[str, list[Instruction]] = {}
    innermost, label, header = [], "", ""
    for line in assembly.splitlines():
        if start := _BLOCK.match(line):
            label, header = start[1], ""
        code, comment = [*_COMMENT.split(line, maxsplit=1), ""][:2]
        if ("Loop Header" if outer else "Inner Loop Header") in comment:
            innermost.append(header := label)
        elif within := re.search(r"in Loop: Header=(\w+)", comment):
            header = within[1]
        name, operands = [*code.split(maxsplit=1), "", ""][:2]
        if header and name and not name.startswith(".") and not name.endswith(":"):
            bodies.setdefault(header, []).append(Instruction(name, operands.strip(), comment))
    return [Loop(function, tuple(bodies[each])) for each in innermost if each in bodies]


def _weight(loop: Loop) -> tuple[float, int]:
    """Many multiply-adds and little else mark a tile's loop, beside its edges and exponentials."""
    own = [each for each in loop.body if not re.search("Spill|Reload", each.comment)]
    vectors = sum(each.vector_bytes for each in loop.body)
    return loop.fmas**2 / max(len(own), loop.fmas, 1) * max(loop.vector_bytes, 4), vectors


def main_loop(loops: Iterable[Loop]) -> Loop | None:
    """The one that does the most arithmetic in a trip."""
    return max(loops, key=_weight, default=None)


def _ranked(loops: Iterable[Loop | None]) -> list[Loop]:
    """Those that multiply, tiles first. If none does, the one with the most vector work."""
    ranked = sorted(filter(None, loops), key=_weight, reverse=True)
    multiplying = [each for each in ranked if each.fmas]
    return sorted(multiplying, key=lambda each: not each.is_tile) or ranked[:1]


def _demangled(symbol: str) -> str:
    """The function's name in "_ZN4mine3dotB2v1...": Numba mangles as C++ does."""
    name, rest = symbol, symbol.partition("_ZN")[2]
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        name, rest = rest[length.end() : end], rest[end:]
    return "prange" if name.startswith("__numba_parfor") else name


def loops_in(library: Any) -> list[Loop]:
    """The main loop of an `@njit` function's library, and of each callee that is not inlined."""
    with COMPILER_LOCK:
        _, *pieces = _FUNCTION.split(Listing(library).assembly())
    return _ranked(
        main_loop(inner_loops(_demangled(symbol), text))
        for symbol, text in zip(pieces[::2], pieces[1::2], strict=True)
        if not symbol.startswith(("_ZN7cpython", "cfunc.", "NRT_"))  # wrappers, and the allocator
    )


def loops_of(call: Callable[[], Any], outer: bool = False) -> list[Loop]:
    """Run a call, and give the main loop of each compiled function that multiplies, tiles first.

    If none does, it gives the loop with the most vector work.
    """
    used: dict[int, tuple[str, MachineCode]] = {}

    def note(name: str, _: Any, code: MachineCode) -> None:
        used[id(code)] = name, code

    for op in OPERATORS:  # a remembered call binds nothing
        forget_plans(op)
    use_listeners.append(note)
    try:
        call()
    finally:
        use_listeners.remove(note)
    with COMPILER_LOCK:
        return _ranked(
            main_loop(inner_loops(name, x.assembly(), outer)) for name, x in used.values()
        )
