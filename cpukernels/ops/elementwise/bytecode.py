"""What a function's bytecode shows that it may do."""

import dis
import functools
import re
import types
from collections.abc import Iterator
from typing import NamedTuple

# Instructions of Python 3.11 to 3.14 that compute, branch, call, or move local values. Any other,
# such as an import, a store to an attribute or a handler of exceptions, spoils the proof.
_PLAIN = re.compile(
    r"(LOAD|STORE)_(FAST|DEREF).*|LOAD_(CONST|SMALL_INT|GLOBAL|ATTR|METHOD|CLOSURE|COMMON_CONSTANT)"
    r"|(UNARY|BINARY|BUILD|UNPACK|JUMP|POP_JUMP|RETURN|CALL)_.+|(COMPARE|CONTAINS|IS)_OP|TO_BOOL"
    r"|CALL|PRECALL|KW_NAMES|PUSH_NULL|POP_TOP|COPY|SWAP|NOP|NOT_TAKEN|RESUME|EXTENDED_ARG"
    r"|(GET|FOR|POP)_ITER|END_FOR|YIELD_VALUE|LIST_(APPEND|EXTEND|TO_TUPLE)|RERAISE"
    r"|MAKE_(CELL|FUNCTION)|SET_FUNCTION_ATTRIBUTE|COPY_FREE_VARS"
    r"|RAISE_VARARGS|LOAD_ASSERTION_ERROR|FORMAT_.+|CONVERT_VALUE"
)
_LOADS_NAME = re.compile(r"LOAD_(FAST(_CHECK|_BORROW)?|DEREF|GLOBAL)")
_LOADS_OUTSIDE = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_CALLS = ("PRECALL", "CALL")


class Summary(NamedTuple):
    """Of a function, and of those defined within it."""

    plain: bool  # whether it can act on the world only through the objects that it names
    globals: frozenset[str]  # without `type`
    attributes: frozenset[str]
    imports: frozenset[str]
    typed: frozenset[str]  # the variables that `type` is given, and "" for anything else
    escaping: frozenset[str]  # variables and attributes that do more than meet `*` and its kin


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _instructions(each)


def _names(x: dis.Instruction) -> tuple[str, ...]:
    """The variables of an instruction, which from Python 3.13 on may have two."""
    return x.argval if type(x.argval) is tuple else (x.argval,)


def _only_raises(rest: list[dis.Instruction]) -> bool:
    """Whether these lead straight to a `raise`."""
    ends = (x.opname for x in rest if re.search("JUMP|RETURN|RAISE|FOR_ITER", x.opname))
    return next(ends, "") == "RAISE_VARARGS"


def _is_operand(rest: list[dis.Instruction]) -> bool:
    """Whether the value just loaded goes to an operator that makes a new array of it."""
    user = rest[1] if _LOADS_NAME.fullmatch(rest[0].opname) else rest[0]
    return user.opname == "BINARY_OP" and not user.argrepr.endswith(("=", "]"))


@functools.lru_cache(maxsize=1024)
def summary_of(code: types.CodeType) -> Summary:
    """Read the instructions."""
    steps = [*_instructions(code)]
    stored = {n for x in steps if re.match("STORE_(FAST|DEREF)", x.opname) for n in _names(x)}
    plain = all(_PLAIN.fullmatch(x.opname) for x in steps) and stored.isdisjoint(code.co_freevars)
    typed, escaping = set[str](), set[str]()
    for i, step in enumerate(steps):
        if step.opname == "IS_OP":  # two arguments may be one array
            plain &= steps[i - 1].opname == "LOAD_CONST"
        elif step.opname == "LOAD_GLOBAL" and step.argval == "type":
            plain, (argument, call) = False, (steps + steps)[i + 1 : i + 3]
            if argument.opname not in _CALLS and not _only_raises(steps[i:]):  # isinstance(x, type)
                is_variable = _LOADS_NAME.fullmatch(argument.opname) and call.opname in _CALLS
                typed.add(argument.argval if is_variable and argument.argval not in stored else "")
        elif step.opname in _LOADS_OUTSIDE and not _is_operand(steps[i + 1 : i + 3]):
            escaping.add(step.argval)

    def names(*opnames: str) -> frozenset[str]:
        return frozenset(x.argval for x in steps if x.opname in opnames)

    return Summary(
        plain,
        names("LOAD_GLOBAL", "LOAD_NAME") - {"type"},
        names("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"),
        names("IMPORT_NAME"),
        frozenset(typed),
        frozenset(escaping),
    )
