"""The submodules through which Triton programs ask about the device and reach the runtime."""

import importlib
from types import SimpleNamespace
from typing import Any, NamedTuple

from cpukernels.simt.cuda import settings
from cpukernels.simt.cuda.modules import module
from cpukernels.simt.frontend.errors import CompileError as CompilationError
from cpukernels.simt.tile import autotuner, kernel, testing
from cpukernels.simt.tile.arguments import TensorDescriptor, TensorWrapper, reinterpret
from cpukernels.simt.tile.lowering import constexpr_function


class TritonError(Exception):
    pass


class OutOfResources(TritonError):
    """Programs catch this. The simulator refuses no kernel for its registers or shared memory."""


class GPUTarget(NamedTuple):
    backend: str
    arch: int
    warp_size: int


@constexpr_function
def current_target() -> GPUTarget:
    gpu = settings.current().device
    return GPUTarget(
        "cuda", 10 * gpu.compute_capability[0] + gpu.compute_capability[1], gpu.warp_size
    )


def _device_properties(device: Any = 0) -> dict[str, int]:
    gpu, bus_bits = settings.current().device, 512  # only its product with the clock is known
    return {
        "multiprocessor_count": gpu.multiprocessors,
        "max_num_regs": gpu.register_files * gpu.registers_per_file,
        "max_shared_mem": gpu.shared_per_sm - gpu.shared_reserved,
        "max_threads_per_sm": gpu.threads_per_sm,
        "warpSize": gpu.warp_size,
        "sm_clock_rate": round(gpu.clock_ghz * 1e6),  # kHz
        "mem_clock_rate": round(gpu.memory_gb_per_s * 1e6 * 8 / 2 / bus_bits),
        "mem_bus_width": bus_bits,
    }


def set_allocator(allocator: Any) -> None:
    """A GPU keeps descriptors in memory from this allocator. The simulator needs none."""


driver = module(
    "triton.runtime.driver",
    active=SimpleNamespace(
        utils=SimpleNamespace(get_device_properties=_device_properties),
        get_current_target=current_target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device=0: 0,
        get_device_capability=lambda device=0: settings.current().device.compute_capability,
        get_active_torch_device=lambda: importlib.import_module("torch").device("cuda", 0),
        get_device_interface=lambda: importlib.import_module("torch").cuda,
        get_benchmarker=lambda: testing.do_bench,
    ),
)
driver.driver = driver  # in Triton the module and the object in it have one name
target_info = module(
    "triton.language.target_info",
    current_target=current_target,
    is_cuda=constexpr_function(lambda: True),
    **dict.fromkeys(("is_hip", "is_hip_cdna3", "is_hip_cdna4"), constexpr_function(lambda: False)),
    cuda_capability_geq=constexpr_function(
        lambda major, minor=0: current_target().arch >= 10 * major + minor
    ),
)

_tuning = {
    name: getattr(autotuner, name)
    for name in ("Autotuner", "Config", "Heuristics", "autotune", "heuristics")
}
_jitting = {
    **{name: getattr(kernel, name) for name in ("JITFunction", "KernelInterface")},
    **{"TensorWrapper": TensorWrapper, "reinterpret": reinterpret},
}
errors = module("triton.errors", TritonError=TritonError)
runtime = module(
    "triton.runtime",
    **_tuning,
    **_jitting,
    OutOfResources=OutOfResources,
    driver=driver,
    autotuner=module("triton.runtime.autotuner", **_tuning, OutOfResources=OutOfResources),
    errors=module("triton.runtime.errors", OutOfResources=OutOfResources),
    jit=module(
        "triton.runtime.jit", **_jitting, jit=kernel.jit, constexpr_function=constexpr_function
    ),
)
_compiling = {"CompilationError": CompilationError, "CompiledKernel": kernel.CompiledKernel}
compiler = module(
    "triton.compiler",
    **_compiling,
    compiler=module("triton.compiler.compiler", **_compiling),
    errors=module(
        "triton.compiler.errors",
        CompilationError=CompilationError,
        CompileTimeAssertionFailure=CompilationError,
    ),
)
backends = module(
    "triton.backends", compiler=module("triton.backends.compiler", GPUTarget=GPUTarget)
)
tools = module(
    "triton.tools",
    tensor_descriptor=module("triton.tools.tensor_descriptor", TensorDescriptor=TensorDescriptor),
)
