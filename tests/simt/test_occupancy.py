"""Occupancy, the devices' files and limits, and the estimate of registers."""

import json
from pathlib import Path

import numpy as np
import pytest
from numba import float32

from cpukernels import simt
from cpukernels.simt import cuda
from cpukernels.simt.hardware.device import DEVICES, find_device
from tests.simt.test_hardware import recorded_cases

HERE = Path(__file__).parent
LADDERS = json.loads((HERE / "ladders-h100.json").read_text())
H100_FILE = Path(simt.__file__).parent / "hardware/devices/h100.toml"


def test_every_recorded_row():
    rows = json.loads((HERE / "gpu_truth/h100.json").read_text())["occupancy"]
    given = [(row["block_size"], row["registers"], row["shared_bytes"]) for row in rows]
    assert len(rows) >= 120
    assert [simt.occupancy(*x).blocks_per_sm for x in given] == [x["blocks_per_sm"] for x in rows]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ((256, 32, 0), (8, 64, 1.0, "warps")),
        ((32, 32, 0), (32, 32, 0.5, "blocks")),
        ((256, 33, 0), (6, 48, 0.75, "registers")),
        ((128, 32, 49152), (4, 16, 0.25, "shared")),
        ((1024, 65, 0), (0, 0, 0.0, "registers")),
        ((32, 32, 232449), (0, 0, 0.0, "shared")),
        ((128, 32, 49152, "a100"), (3, 12, 0.1875, "shared")),
        ((32, 32, 0, "rtx4090"), (24, 24, 0.5, "blocks")),
        ((1024, 32, 0, "rtx4090"), (1, 32, 2 / 3, "warps")),
        ((256, 32, 16384, "mi250"), (4, 16, 0.5, "shared")),
    ],
)
def test_limiter(args, expected):
    result = simt.occupancy(*args)
    assert (result.blocks_per_sm, result.warps_per_sm, result.fraction, result.limiter) == expected


def test_amd_s_waves_for_each_count_of_registers():
    most = {8: 64, 7: 72, 6: 80, 5: 96, 4: 128, 3: 168, 2: 256}  # LLVM's table for gfx90a
    for waves, registers in most.items():
        assert simt.occupancy(256, registers, 0, "mi250").blocks_per_sm == waves
        assert simt.occupancy(256, registers + 1, 0, "mi250").blocks_per_sm == waves - 1


@pytest.mark.parametrize(
    ("args", "error"),
    [
        *((x, ValueError) for x in [(0, 32), (1025, 32), (32, 256), (32, -1), (32, 32, -1)]),
        *((x, TypeError) for x in [(32.0, 32), (True, 32), (32, None), (32, 32, "1")]),
        *(((32, 32, 0, device), ValueError) for device in ("v100", None, 3)),
    ],
)
def test_bad_arguments(args, error):
    with pytest.raises(error):
        simt.occupancy(*args)


def test_the_files_give_the_published_peaks():
    teraflops = {"h100": 66.9, "a100": 19.5, "rtx4090": 82.6, "mi250": 22.6}
    for name, peak in teraflops.items():
        gpu = DEVICES[name]
        assert round(gpu.float32_flops * gpu.multiprocessors * gpu.clock_ghz / 1e3, 1) == peak
        assert gpu.sources


def test_the_h100_s_file_is_what_its_driver_says():
    gpu, real = DEVICES["h100"], LADDERS["device"]
    assert gpu.multiprocessors == real["multiprocessor_count"]
    assert gpu.clock_ghz == real["clock_rate"] / 1e6
    bits_per_ms = 2 * real["memory_clock_rate"] * real["global_memory_bus_width"]
    assert gpu.memory_gb_per_s == round(bits_per_ms / 8e6)


@cuda.jit
def nothing():
    pass


@pytest.mark.parametrize(("grid", "block", "shared", "accepted"), LADDERS["launches"])
def test_launches_are_refused_as_on_the_gpu(grid, block, shared, accepted):
    if accepted:
        assert not simt.run(nothing, grid, block, shared_bytes=shared).findings
    else:
        with pytest.raises(ValueError, match="h100 takes"):
            simt.run(nothing, grid, block, shared_bytes=shared)


def test_static_and_dynamic_shared_memory_count_together():
    @cuda.jit
    def both():
        cuda.shared.array(8192, float32)[0] = 1

    assert simt.run(both, 1, 1, shared_bytes=32768, device="mi250").block_shared_bytes == 65536
    with pytest.raises(ValueError, match="at most 49152"):
        simt.run(both, 1, 1, shared_bytes=16385)


def test_a_user_s_own_file(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(
        H100_FILE.read_text().replace("\nshared_bytes = 49152", "\nshared_bytes = 99000")
    )
    assert simt.run(nothing, 1, 32, shared_bytes=99000, device=path).occupancy.blocks_per_sm == 2
    assert find_device(str(path)).name == "mine"


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_as_other_editors_save_it(tmp_path, monkeypatch, newline):
    (tmp_path / "h100.TOML").write_text(H100_FILE.read_text(), "utf-8-sig", newline=newline)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert find_device("~/h100.TOML") == DEVICES["h100"]


@pytest.mark.parametrize(
    ("device", "shared", "most"),
    [("h100", 0, 132 * 32), ("rtx4090", 0, 128 * 24), ("h100", 49152, 132 * 4)],
)
def test_a_cooperative_grid_must_fit_the_device_at_once(device, shared, most):
    with simt.config(device=device):
        kernel = cuda.jit(())(lambda: cuda.cg.this_grid().sync())
        assert kernel.overloads[()].max_cooperative_grid_blocks(1, shared) == most
        kernel[most, 1, 0, shared]()
        with pytest.raises(ValueError, match=f"at most {most} such blocks"):
            kernel[most + 1, 1, 0, shared]()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("warp_size = 32", "warp_size = 48", "32 or 64"),
        ("warp_size = 32", "", "warp_size is missing"),
        ("warp_size = 32", "warp_size = 32\ncolour = 1", "colour is unknown"),
        ("warp_size", "warpsize", "warpsize is unknown, warp_size is missing"),
        ("warp_size = 32", "warp_size =", "line"),
        ("shared_unit = 128", "shared_unit = 0", "positive integer"),
        ("clock_ghz = 1.98", "clock_ghz = nan", "positive number"),
        ("[1024, 1024, 64]", "[1024]", "3 whole numbers"),
        ("threads_per_sm = 2048", "threads_per_sm = 8", "a block or more"),
        ("\n\n", "\n" * 2**20, "limit of 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_named(tmp_path, old, new, message):
    path = tmp_path / "bad.toml"
    path.write_text(H100_FILE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"bad.toml: .*{message}"):
        find_device(path)


def test_the_stated_error_of_registers():
    estimates, real = [], []
    for module, name, truth in (each.values for each in recorded_cases()):
        if Path(module["__file__"]).parent.name == "gpu_truth":
            kernel, grid, block, args, shared = module["CASES"][name]()
            estimates.append(simt.run(kernel, grid, block, *args, shared_bytes=shared).registers)
            real.append(truth["registers"])
    errors = abs(np.subtract(estimates, real))
    assert (len(real), round(100 * np.mean(errors / real)), errors.max()) == (105, 22, 13)
