"""Telling Numba of the operators, fused functions and weights."""

from cpukernels.dispatch.family import forget_listeners
from cpukernels.dispatch.settings import settings_listeners
from cpukernels.dispatch.signature import OPERATORS
from cpukernels.formats.quantized import Quantized
from cpukernels.jit.handles import define_weight
from cpukernels.jit.operators import define_operator, define_operators
from cpukernels.jit.prange import carry_failures
from cpukernels.nopython.mirror import note_block
from cpukernels.nopython.results import result_kind
from cpukernels.nopython.table import table
from cpukernels.nopython.weights import kind_of_weight
from cpukernels.ops.elementwise.fusion import Fused
from cpukernels.ops.matmul.weights import Packed


def register() -> None:
    """Call it once, when all operators have been imported. It compiles nothing."""
    for function in OPERATORS.values():
        define_operator(function, result_kind)
    define_operators(Fused, result_kind)
    define_weight(Packed, kind_of_weight)
    define_weight(Quantized, kind_of_weight)
    carry_failures()
    settings_listeners.append(note_block)
    forget_listeners.append(table.clear)
