"""The interface of `numba.cuda`, on the simulator."""

from types import SimpleNamespace

from cpukernels.simt.cuda import host as _host
from cpukernels.simt.cuda.arguments import In, InOut, Out
from cpukernels.simt.cuda.arrays import DeviceNDArray, device_array, device_array_like, to_device
from cpukernels.simt.cuda.host import (
    current_context,
    detect,
    gpus,
    is_available,
    is_cuda_array,
    list_devices,
    mapped,
    select_device,
    synchronize,
)
from cpukernels.simt.cuda.kernel import jit
from cpukernels.simt.cuda.kernel import no_compiler as _no_compiler
from cpukernels.simt.intrinsics import spaces as _spaces
from cpukernels.simt.intrinsics import threads as _threads
from cpukernels.simt.intrinsics import vectors as _vectors
from cpukernels.simt.intrinsics.atomics import atomic
from cpukernels.simt.intrinsics.maths import cbrt, fma, fp16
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

shared = SimpleNamespace(array=_spaces.shared_array)
local = SimpleNamespace(array=_spaces.local_array)
const = SimpleNamespace(array_like=_spaces.array_like)
cg = SimpleNamespace(this_grid=_threads.this_grid)
globals().update(_vectors.CONSTRUCTORS)

stream = default_stream = legacy_default_stream = per_thread_default_stream = _host.Stream
event, event_elapsed_time = _host.Event, _host.Event.elapsed_time
pinned_array = mapped_array = managed_array = _host.host_array
pinned_array_like = mapped_array_like = _host.host_array_like
pinned = defer_cleanup = profiling = _host.no_effect
close = profile_start = profile_stop = synchronize
get_current_device, is_float16_supported = _host.GPU, is_available
devicearray = SimpleNamespace(DeviceNDArray=DeviceNDArray, is_cuda_ndarray=is_cuda_array)
compile = compile_for_current_device = _no_compiler
compile_ptx = compile_ptx_for_current_device = _no_compiler
