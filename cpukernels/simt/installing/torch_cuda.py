"""PyTorch's device "cuda", in the CPU's memory.

A tensor is on that device if its storage is marked so. A function mode turns the device into the
CPU on the way into PyTorch, marks what comes out, and answers for `device` and `is_cuda`.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cpukernels.simt.cuda import borrowing, host, settings
from cpukernels.simt.cuda.arrays import DeviceNDArray, as_cuda_array
from cpukernels.simt.installing.importing import Patches

_GPU = torch.device("cuda", 0)
_PLACES = {  # what these attributes are on the device
    "device": _GPU,
    "is_cuda": True,
    "is_cpu": False,
}
_UNSET = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}


# A GPU sums 16-bit floats in float32. For these the CPU does not, or is a hundred times slower.
_SUMS_IN_FLOAT32 = {
    *("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "linear", "einsum"),
    *("layer_norm", "group_norm", "conv1d", "conv2d", "conv3d"),
}


def _in_float32(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) else value

    out, dtype = kwargs.pop("out", None), kwargs.pop("out_dtype", None)
    result = func(*map(widened, args), **{key: widened(each) for key, each in kwargs.items()})
    result = result.to(dtype or next(_tensors((*args, *kwargs.values()))).dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        if torch._C._has_storage(value):
            yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _tensors(each)


def _is_on_gpu(value: Any) -> bool:
    return any(getattr(x.untyped_storage(), "simt_on_gpu", False) for x in _tensors(value))


def _names_gpu(device: Any) -> bool:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError(f"the device is {device}: the simulator has only cuda:0")
    return device.type == "cuda"


def _destination(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """Whether a call names the GPU or another device for its result, or None if it names none."""
    if name in ("cuda", "cpu"):
        return name == "cuda"
    given = args[1] if name in ("to", "type_as") and args[1:] else kwargs.get("device")
    if isinstance(given, torch.Tensor):
        return _is_on_gpu(given)
    given = given if isinstance(given, str | int | torch.device) else kwargs.get("device")
    return None if given is None else _names_gpu(given)


class _OnTheCPU(TorchFunctionMode):  # type: ignore[misc]
    in_backward = False  # of a result on the GPU, whose gradients come from C++ without a mark

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            name = getattr(getattr(func.__self__, "fget", func.__self__), "__name__", "")
            if name in _PLACES and self._holds(args[0]):
                return _PLACES[name]
            if name == "__cuda_array_interface__" and self._holds(args[0]):
                return as_cuda_array(args[0]).__cuda_array_interface__
        if name == "get_device" and self._holds(args[0]):
            return 0
        if name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        if name in ("pin_memory", "record_stream"):
            return args[0]
        kwargs.pop("pin_memory", None)
        if (
            name in ("as_tensor", "asarray", "tensor")
            and args
            and isinstance(args[0], DeviceNDArray)
        ):
            args[0].gpu_data[0].unset = None  # PyTorch's writes would go unseen
            shared = torch.from_numpy(args[0]._view)
            shared.untyped_storage().simt_on_gpu = True
            args = (shared, *args[1:])
        to_gpu = _destination(name, args, kwargs)
        if to_gpu:
            if name == "cuda":
                func, args, kwargs = torch.Tensor.to, (args[0], "cpu"), {}
            elif name == "to" and args[1:] and isinstance(args[1], str | int | torch.device):
                args = (args[0], "cpu", *args[2:])
            elif "device" in kwargs:
                kwargs["device"] = "cpu"
        given = list(_tensors((*args, *kwargs.values())))
        sums = name in _SUMS_IN_FLOAT32 and _is_on_gpu(given)
        halves = sums and {each.dtype for each in given} in ({torch.float16}, {torch.bfloat16})
        # Only a GPU's products take `out_dtype`.
        if (halves and not torch.is_autocast_enabled("cpu")) or (sums and kwargs.get("out_dtype")):
            result = _in_float32(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if to_gpu is not None and given and result is given[0] and to_gpu != self._holds(result):
            result = result.clone()  # as a copy between devices would
        if to_gpu or (to_gpu is None and _is_on_gpu(given)):
            old = [each.untyped_storage() for each in given]
            for storage in (each.untyped_storage() for each in _tensors(result)):
                if not any(storage is each for each in old):
                    storage.simt_on_gpu = True
                    if name in _UNSET and storage.device.type == "cpu":
                        borrowing.StorageBuffer(storage).poison()
        elif to_gpu is False and self.in_backward:
            for each in _tensors(result):
                each.untyped_storage().simt_on_gpu = False
        return result

    def _holds(self, tensor: Any) -> bool:
        storages = (each.untyped_storage() for each in _tensors(tensor))
        return any(getattr(each, "simt_on_gpu", self.in_backward) for each in storages)


def _backward_within(run: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch leaves a mode while the mode handles `backward`, but kernels are launched there."""

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        mode = _OnTheCPU()
        mode.in_backward = _is_on_gpu(outputs)
        with mode:
            return run(outputs, *args, **kwargs)

    return run_backward


class _Stream(host.Stream, contextlib.nullcontext[None]):
    cuda_stream, device = 0, _GPU

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        contextlib.nullcontext.__init__(self)

    def wait_stream(self, other: Any) -> None:
        pass

    wait_event = wait_stream


class _Event(host.Event):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


class _NoEffect(contextlib.nullcontext[None]):
    def __init__(self, choice: Any) -> None:
        super().__init__()


def _properties(device: Any = None) -> Any:
    gpu = settings.current().device
    return SimpleNamespace(
        name=host.GPU().name.decode(),
        major=gpu.compute_capability[0],
        minor=gpu.compute_capability[1],
        total_memory=host.Context().get_memory_info().total,
        multi_processor_count=gpu.multiprocessors,
        warp_size=gpu.warp_size,
        max_threads_per_block=gpu.threads_per_block,
        max_threads_per_multi_processor=gpu.threads_per_sm,
        regs_per_multiprocessor=gpu.register_files * gpu.registers_per_file,
        shared_memory_per_block=gpu.static_shared_bytes,
        shared_memory_per_block_optin=gpu.shared_per_sm - gpu.shared_reserved,
        shared_memory_per_multiprocessor=gpu.shared_per_sm,
    )


def _giving(value: Any, names: str) -> dict[str, Callable[..., Any]]:
    """A function for each name. Dynamo refuses to load if two of them are one object."""
    return {name: lambda *args, **kwargs: value for name in names.split()}


def _for_the_cpu(function: Callable[..., Any], at: int) -> Callable[..., Any]:
    """A function whose argument `device_type`, at this position, means the CPU by "cuda"."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device_type") == "cuda":
            kwargs["device_type"] = "cpu"
        elif args[at : at + 1] in (("cuda",), ()) and "device_type" not in kwargs:
            args = (*args[:at], "cpu", *args[at + 1 :])
        return function(*args, **kwargs)

    return call


def _generator(real: Any) -> Any:
    class Kind(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            return real("cpu" if _names_gpu(device) else device)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

    return Kind("Generator", (), {})


def serve(patches: Patches) -> None:
    # PyTorch must not try to compile with the Triton that it finds here.
    no_triton = _giving(False, "has_triton has_triton_package")
    patches.attributes(importlib.import_module("torch.utils._triton"), **no_triton)
    patches.attributes(
        torch,
        compile=lambda model=None, **options: (lambda x: x) if model is None else model,
        Generator=_generator(torch.Generator),
        is_autocast_enabled=_for_the_cpu(torch.is_autocast_enabled, 0),
        get_autocast_dtype=_for_the_cpu(torch.get_autocast_dtype, 0),
    )
    patches.attributes(torch.autocast, __init__=_for_the_cpu(torch.autocast.__init__, 1))
    patches.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
    torch.set_autocast_dtype("cpu", torch.float16)  # the default of a GPU
    run = _backward_within(torch.autograd._engine_run_backward)
    patches.attributes(torch.autograd, _engine_run_backward=run)
    patches.attributes(
        torch.cuda,
        **_giving(None, "init synchronize empty_cache set_device set_stream"),
        **_giving(None, "reset_peak_memory_stats"),
        **_giving(True, "is_available is_bf16_supported"),
        **_giving(False, "is_current_stream_capturing"),
        **_giving(_Stream(), "current_stream default_stream"),
        **_giving(contextlib.nullcontext(), "stream device_of"),
        **_giving(1, "device_count"),
        **_giving(0, "current_device"),
        device=_NoEffect,
        Stream=_Stream,
        Event=_Event,
        get_device_properties=_properties,
        get_device_name=lambda device=None: _properties().name,
        get_device_capability=lambda device=None: settings.current().device.compute_capability,
        mem_get_info=lambda device=None: tuple(host.Context().get_memory_info()),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed=lambda seed: torch.default_generator.manual_seed(int(seed)),
        manual_seed_all=lambda seed: torch.default_generator.manual_seed(int(seed)),
    )
    patches.enter_context(_OnTheCPU())
