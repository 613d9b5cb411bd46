"""`numba.cuda.cudadrv`: the names under which programs reach arrays, streams and the device."""

from types import SimpleNamespace
from typing import Any

from cpukernels.simt.cuda import arrays, host
from cpukernels.simt.cuda.modules import module

_VERSION = (13, 0)  # of CUDA, on the machine that the simulator is checked against


class CudaDriverError(Exception):
    """Programs catch this and its kin. The simulator has no driver to raise them."""


class CudaSupportError(ImportError):
    pass


def _part(name: str, **names: Any) -> Any:
    return module(f"numba.cuda.cudadrv.{name}", **names)


_errors = {"CudaDriverError": CudaDriverError, "CudaSupportError": CudaSupportError}
runtime = SimpleNamespace(get_version=lambda: _VERSION, is_supported_version=host.is_available)
cudadrv = module(
    "numba.cuda.cudadrv",
    error=_part("error", **_errors),
    runtime=_part("runtime", runtime=runtime, get_version=runtime.get_version),
    nvvm=_part("nvvm", is_available=host.is_available),
    libs=_part("libs"),
    driver=_part(
        "driver",
        **_errors,
        **{each.__name__: each for each in (host.Context, host.Event, host.Stream)},
        CudaAPIError=CudaDriverError,
        Device=host.GPU,
        MemoryInfo=host.MemoryInfo,
        driver=SimpleNamespace(is_available=True, get_version=runtime.get_version),
        USE_NV_BINDING=False,
    ),
    devices=_part(
        "devices",
        gpus=host.gpus,
        get_context=host.current_context,
        require_context=host.require_context,
        reset=host.synchronize,
    ),
    devicearray=_part(
        "devicearray",
        DeviceNDArray=arrays.DeviceNDArray,
        DeviceNDArrayBase=arrays.DeviceNDArray,
        DeviceRecord=arrays.DeviceNDArray,
        MappedNDArray=host.MappedNDArray,
        ManagedNDArray=host.MappedNDArray,
        is_cuda_ndarray=lambda obj: isinstance(obj, arrays.DeviceNDArray),
        from_array_like=arrays.device_array_like,
    ),
)
