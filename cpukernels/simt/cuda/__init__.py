"""The interface of `numba.cuda`, on the simulator."""

import functools
from types import SimpleNamespace
from typing import Any

import numba
import numba.extending
from numba import literal_unroll
from numba.core import config
from numba.core.imputils import Registry as _Registry

from cpukernels.simt.cuda import host as _host
from cpukernels.simt.cuda.arguments import In, InOut, Out
from cpukernels.simt.cuda.arrays import (
    DeviceNDArray,
    as_cuda_array,
    device_array,
    device_array_like,
    from_cuda_array_interface,
    is_cuda_array,
    to_device,
)
from cpukernels.simt.cuda.driver import CudaSupportError, cudadrv, runtime
from cpukernels.simt.cuda.host import (
    MemoryInfo,
    current_context,
    detect,
    gpus,
    is_available,
    list_devices,
    mapped,
    require_context,
    select_device,
    synchronize,
)
from cpukernels.simt.cuda.kernel import Kernel as _Kernel
from cpukernels.simt.cuda.kernel import jit
from cpukernels.simt.cuda.kernel import no_compiler as _no_compiler
from cpukernels.simt.cuda.modules import module as _module
from cpukernels.simt.intrinsics import library as _library
from cpukernels.simt.intrinsics import spaces as _spaces
from cpukernels.simt.intrinsics import threads as _threads
from cpukernels.simt.intrinsics import vectors as _vectors
from cpukernels.simt.intrinsics.atomics import atomic
from cpukernels.simt.intrinsics.maths import cbrt, fma
from cpukernels.simt.intrinsics.threads import (
    blockDim,
    blockIdx,
    brev,
    clz,
    ffs,
    grid,
    gridDim,
    gridsize,
    laneid,
    nanosleep,
    popc,
    selp,
    syncthreads,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
    threadfence,
    threadfence_block,
    threadfence_system,
    threadIdx,
    warpsize,
)
from cpukernels.simt.intrinsics.warp import (
    activemask,
    all_sync,
    any_sync,
    ballot_sync,
    eq_sync,
    lanemask_lt,
    match_all_sync,
    match_any_sync,
    shfl_down_sync,
    shfl_sync,
    shfl_up_sync,
    shfl_xor_sync,
    syncwarp,
)
from cpukernels.simt.ir.promotion import bfloat16

shared = SimpleNamespace(array=_spaces.shared_array)
local = SimpleNamespace(array=_spaces.local_array)
const = SimpleNamespace(array_like=_spaces.array_like)
cg = _module("numba.cuda.cg", this_grid=_threads.this_grid)
libdevice = _module("numba.cuda.libdevice", **_library.LIBDEVICE)
fp16 = _module("numba.cuda.fp16", **_library.FP16)
bf16 = _module("numba.cuda.bf16", **_library.BF16, bfloat16=bfloat16)
globals().update(_vectors.CONSTRUCTORS | _library.CACHE_HINTS)
_TYPES = {name: each for name, each in vars(numba.types).items() if not name.startswith("_")}
types = _module("numba.cuda.types", **_TYPES, bfloat16=bfloat16)
vectorize = functools.partial(numba.vectorize, target="cuda")
guvectorize = functools.partial(numba.guvectorize, target="cuda")

stream = default_stream = legacy_default_stream = per_thread_default_stream = _host.Stream
event, event_elapsed_time = _host.Event, _host.Event.elapsed_time
pinned_array = mapped_array = managed_array = _host.host_array
pinned_array_like = mapped_array_like = _host.host_array_like
pinned = defer_cleanup = profiling = _host.no_effect
close = profile_start = profile_stop = synchronize
external_stream, get_current_device = _host.Stream, _host.GPU
is_float16_supported = is_supported_version = is_available
compile = compile_all = compile_for_current_device = declare_device = _no_compiler
compile_ptx = compile_ptx_for_current_device = _no_compiler
devicearray, devices, driver = cudadrv.devicearray, cudadrv.devices, cudadrv.driver
args = _module("numba.cuda.args", In=In, InOut=InOut, Out=Out)
dispatcher = _module("numba.cuda.dispatcher", CUDADispatcher=_Kernel)
# Libraries teach Numba's compiler their types when they are imported. No kernel here can use those.
_lowerings = _Registry()
cudaimpl = _module("numba.cuda.cudaimpl", registry=_lowerings, lower=_lowerings.lower)
extending = _module(
    "numba.cuda.extending", **{k: x for k, x in vars(numba.extending).items() if k[0] != "_"}
)
implementation = "cpukernels"


def is_bfloat16_supported() -> bool:
    return get_current_device().supports_bfloat16


def cuda_error() -> None:
    """The error with which the driver failed to start: there is none."""


api = _module("numba.cuda.api", **{k: x for k, x in globals().items() if not k.startswith("_")})


def __getattr__(name: str) -> Any:
    if name in numba.types.__all__:  # as NVIDIA's package offers them
        return _TYPES[name]
    raise AttributeError(f"the simulator's numba.cuda has no attribute {name!r}")
