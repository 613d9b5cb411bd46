"""A thread's floating-point mode: how it rounds, and whether it flushes subnormals to zero."""

from cpukernels.simd.convert import cast
from cpukernels.simd.memory import stack
from cpukernels.simd.target import TARGET
from cpukernels.simd.tracing import Value, call_llvm, traced, value_of, when
from cpukernels.simd.types import VOID, llvm_type

DEFAULT_MODE = 0x1F80 if TARGET.is_x86 else 0  # to nearest, with subnormals and without traps
_STATUS_FLAGS = 0x3F  # x86 keeps them in the same register


@traced
def float_mode() -> Value | int:
    """This thread's MXCSR on x86, or FPCR on Arm."""
    if TARGET.is_x86:
        register = stack("int32", 1)
        call_llvm("llvm.x86.sse.stmxcsr", VOID, register.llvm)
        return cast(register[0], "int64") & ~_STATUS_FLAGS
    if TARGET.is_arm:
        return value_of("int64", None, call_llvm("llvm.aarch64.get.fpcr", llvm_type("int64")))
    return DEFAULT_MODE


@traced
def swap_float_mode(mode: int) -> Value | int:
    """Give this thread a mode from `float_mode`, and return the one that it had."""
    before = float_mode()
    with when(before != mode):  # writing the register can stall the core
        if TARGET.is_x86:
            register = stack("int32", 1)
            register[0] = cast(mode, "int32")
            call_llvm("llvm.x86.sse.ldmxcsr", VOID, register.llvm)
        elif TARGET.is_arm:
            call_llvm("llvm.aarch64.set.fpcr", VOID, cast(mode, "int64").llvm)
    return before
