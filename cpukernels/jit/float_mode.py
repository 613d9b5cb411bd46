"""A thread's floating-point mode: how it rounds, and whether it flushes subnormals to zero."""

from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import Value, allocate, call_llvm, emit, traced, value_of
from cpukernels.jit.types import VOID, llvm_type

DEFAULT_MODE = 0x1F80 if TARGET.is_x86 else 0  # to nearest, with subnormals and without traps
_STATUS_FLAGS = 0x3F  # x86 keeps them in the same register
_INT32, _INT64 = llvm_type("int32"), llvm_type("int64")


@traced
def float_mode() -> Value:
    """This thread's MXCSR on x86, or FPCR on Arm."""
    builder, mode = emit.builder, _INT64(DEFAULT_MODE)
    if TARGET.is_x86:
        call_llvm("llvm.x86.sse.stmxcsr", VOID, register := allocate(_INT32))
        mode = builder.and_(builder.zext(builder.load(register), _INT64), _INT64(~_STATUS_FLAGS))
    elif TARGET.is_arm:
        mode = call_llvm("llvm.aarch64.get.fpcr", _INT64)
    return value_of("int64", None, mode)


@traced
def swap_float_mode(mode: Value) -> Value:
    """Give this thread a mode from `float_mode`, and return the one that it had."""
    builder, before = emit.builder, float_mode()
    with builder.if_then(builder.icmp_signed("!=", before.llvm, mode.llvm)):  # a write can stall
        if TARGET.is_x86:
            builder.store(builder.trunc(mode.llvm, _INT32), register := allocate(_INT32))
            call_llvm("llvm.x86.sse.ldmxcsr", VOID, register)
        elif TARGET.is_arm:
            call_llvm("llvm.aarch64.set.fpcr", VOID, mode.llvm)
    return before
