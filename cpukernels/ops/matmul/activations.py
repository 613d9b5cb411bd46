"""The activations that a product can apply on its way out.

`relu` is applied in registers. Any other is a small routine that the tile calls on the block it has
just stored, so that a new activation does not compile a new product.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.elementwise.formula import Formula, one_step
from cpukernels.ops.elementwise.fusion import Fused
from cpukernels.ops.elementwise.program import Program, packer, read_constants, typing_of
from cpukernels.ops.elementwise.symbols import ARRAY
from cpukernels.ops.elementwise.vector import map_row
from cpukernels.ops.matmul.microkernel import NO_ACTIVATION, Activate
from cpukernels.simd import Value, stack, traced

Activation = str | Fused | None
_NAMES = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")


@dataclass(frozen=True)
class _Snapshot:
    """What a fused function computes now, from the variables that it reads."""

    formula: Formula
    spelling: str  # of the constants, since 0.0 == -0.0
    constants: tuple[Any, ...] = field(compare=False)
    captures_arrays: bool


def _takes_one_argument(function: Fused) -> bool:
    try:
        inspect.signature(function).bind(ARRAY)
    except TypeError:
        return False
    return True


def activation_key(activation: Any) -> Any:
    """What stands for `activation` among a call's options. The functions below take either."""
    if type(activation) is not Fused:
        return activation
    try:
        trace = activation.trace([ARRAY])
    except TypeError:
        if _takes_one_argument(activation):
            raise
        return activation  # for `check_activation` to name
    return _Snapshot(trace.formula, repr(trace.constants), trace.constants, bool(trace.captured))


def check_activation(op: str, activation: Any) -> None:
    """Raise unless `activation` is None, one of our names, or a fused function of one argument."""
    key = activation_key(activation)
    if isinstance(key, _Snapshot):
        program, _ = typing_of(
            op, key.formula, [np.dtype(np.float32)] * key.formula.count_of("input")
        )
        if not key.formula.is_elementwise:
            raise ValueError(f"{op}: activation has a view or a reduction, expected neither")
        if key.captures_arrays or program is None or len(program.results) > 1:
            expected = "expected one real result from its argument and scalars alone"
            raise ValueError(f"{op}: activation has several results, or uses more; {expected}")
    elif key is not None and not (isinstance(key, str) and key in _NAMES):
        expected = f"None, one of {_NAMES} or a one-argument function under @fuse"
        raise ValueError(f"{op}: activation must be {expected}, got {activation!r}")


class _Function(NamedTuple):
    """An activation with its constants compiled in, since a routine has no argument for them."""

    program: Program
    element: str
    record: tuple[int, ...] = ()  # the bytes of the packed constants


@traced
def _constants(function: _Function) -> tuple[Value, ...]:
    record = stack("uint8", len(function.record) or 1)  # the optimiser folds it away
    for i, byte in enumerate(function.record):
        record[i] = byte
    return read_constants(function.program, record)


@Activate.routine()
def apply_in_place(function: _Function, rows: int, columns: int, c: Matrix) -> None:
    """Run the loop of the elementwise operators on a tile."""
    program, constants = function.program, _constants(function)
    for i in range(rows):
        row = at(c, i, 0, function.element)
        map_row(program, (row, row), constants, columns)


def activation_code(activation: Any, element: str) -> tuple[int, Activate]:
    """The `relu` and `activation` fields of an `Epilogue`."""
    key, dtype = activation_key(activation), np.dtype(element)
    if key is None or key == "relu":
        return int(key is not None), NO_ACTIVATION
    formula, constants = (
        (key.formula, key.constants) if type(key) is _Snapshot else (one_step(key, [None]), ())
    )
    program, _ = typing_of("activation", formula, [dtype])
    assert program is not None
    record = packer("activation", formula, dtype)(constants).base if constants else None
    function = _Function(program, element, () if record is None else tuple(record.tobytes()))
    return 0, apply_in_place.of(function)
