"""`simt.install()`: the host sides of `numba.cuda` and of Triton."""

import importlib.metadata
import sys

import ml_dtypes
import numba
import numpy as np
import pytest

from cpukernels import simt
from cpukernels.simt import cuda, tile


@pytest.fixture
def installed():
    with simt.install():
        yield


def test_everything_is_put_back():
    def state():
        modules = {k: x for k, x in sys.modules.items() if k.startswith(("triton", "numba.cuda"))}
        return modules, list(sys.meta_path), numba.cuda, dict(vars(cuda))

    importlib.import_module("numba.cuda")
    before = state()
    with simt.install(), simt.install():
        from numba.cuda import random  # noqa: F401
        from triton.language.extra.cuda.libdevice import tanh

        assert tanh is tile.language.extra.libdevice.tanh
        assert sys.modules["triton"] is tile
    assert state() == before


def test_no_name_reaches_the_real_driver(installed):
    from numba.cuda.cudadrv import devices, driver

    assert numba.cuda.is_supported_version()
    assert driver.driver.is_available
    assert devices.get_context() is cuda.current_context()
    assert isinstance(cuda.external_stream(5), driver.Stream)
    for name in ("numba.cuda.cudadrv.drvapi", "numba.cuda.compiler", "triton._C"):
        with pytest.raises(ModuleNotFoundError, match="simulator does not offer"):
            importlib.import_module(name)
    with pytest.raises(AttributeError, match="open_ipc_array"):
        numba.cuda.open_ipc_array  # noqa: B018


def test_vectorize_infers_its_result(installed):
    @cuda.vectorize(["(int32, int32)"])
    def ratio(a, b):
        return a / b

    result = ratio(np.arange(3, dtype=np.int32), np.int32(2))
    assert (result.dtype, result.tolist()) == (np.float64, [0, 0.5, 1])


def test_launch_bounds_and_resources():
    @cuda.jit(launch_bounds=(64, 2))
    def kernel(x):
        s = cuda.shared.array(10, np.float32)
        s[0] = x[0] = 1

    kernel[1, 64](x := np.zeros(1))
    with pytest.raises(ValueError, match="launch_bounds allows 64"):
        kernel[1, 65](x)
    assert list(kernel.get_shared_mem_per_block().values()) == [40]
    assert kernel.specialize(x).get_max_threads_per_block() == 64


def test_addresses_captured_arrays_and_records():
    table = cuda.to_device(np.zeros(4, np.int32))

    @cuda.jit(cuda.void(cuda.types.CPointer(cuda.int32)))
    def kernel(pointer):
        table[0] = pointer[1] + 1

    table[3] = 6
    kernel[1, 1](table[2:].__cuda_array_interface__["data"][0])
    assert cuda.from_cuda_array_interface(table[::3].__cuda_array_interface__)[0] == 7
    with pytest.raises(ValueError, match="no array on the simulated device"):
        kernel[1, 1](8)

    @cuda.jit
    def fields(record):
        record.y = record[0] + 1

    records = cuda.to_device(np.zeros(2, [("x", "i4"), ("y", "f8")]))
    records[1]["x"] = 4
    fields[1, 1](records[1])
    assert records.copy_to_host().tolist() == [(0, 0), (4, 5)]


def test_arrays_of_bfloat16():
    @cuda.jit(cuda.void(cuda.bfloat16[:]))
    def kernel(x):
        s = cuda.shared.array(1, cuda.bfloat16)
        s[0] = 1 + 2.0**-8 + 2.0**-40  # by way of float32, this would round down
        x[1] = x[0] + s[0]

    kernel[1, 1](x := np.zeros(2, ml_dtypes.bfloat16))
    assert float(x[1]) == 1 + 2.0**-7


def test_a_value_that_may_be_none():
    @cuda.jit
    def kernel(x, out, careful):
        found = None
        for k in range(cuda.grid(1)):
            if x[k] > 0:
                found = k
        if found is not None or not careful:
            out[cuda.grid(1)] = found

    kernel[1, 4](np.array([0, 1, 0]), out := np.full(4, -1), True)
    assert out.tolist() == [-1, -1, 1, 1]
    with pytest.raises(ValueError, match="None where a number is needed"):
        kernel[1, 4](np.array([0, 1, 0]), out, False)


def test_triton_describes_the_chosen_device(installed):
    from triton.runtime import driver

    assert importlib.metadata.version("triton") == tile.__version__
    with simt.config(device="a100"):
        assert driver.active.get_current_target() == ("cuda", 80, 32)
        assert driver.active.utils.get_device_properties(0)["multiprocessor_count"] == 108
