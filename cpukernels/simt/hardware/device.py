"""The GPU that is simulated. Each is a file in `devices/`, which names its sources."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

from cpukernels.dispatch.layouts import read_toml

Dim3 = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Device:
    """One GPU. An SM is a streaming multiprocessor, which AMD calls a compute unit."""

    name: str  # its file's
    model: str
    sources: tuple[str, ...] = dataclasses.field(repr=False)
    warp_size: int
    compute_capability: tuple[int, int]
    multiprocessors: int
    clock_ghz: float
    memory_gb_per_s: float
    # Operations in one cycle of one SM; a multiply-add is two.
    float32_flops: int
    float64_flops: int
    tensor_flops: int  # float16 in, float32 out, dense
    # What one launch may ask for.
    threads_per_block: int
    max_block: Dim3
    max_grid: Dim3
    static_shared_bytes: int  # for each block
    shared_bytes: int  # static and dynamic. CUDA C can opt in to more, but Numba never does.
    local_bytes: int  # for each thread
    registers_per_thread: int
    # What the blocks on one SM share.
    blocks_per_sm: int
    threads_per_sm: int
    register_files: int  # each has its own scheduler, and a warp lives in one of them
    registers_per_file: int
    register_unit: int  # a warp's registers are a multiple of this
    shared_per_sm: int
    shared_unit: int  # a block's bytes are a multiple of this
    shared_reserved: int  # bytes that the driver adds to each block

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _check_field(name, value)
        if self.threads_per_sm < max(self.threads_per_block, self.warp_size):
            raise ValueError(f"threads_per_sm is {self.threads_per_sm}: expected a block or more")

    @property
    def warps_per_sm(self) -> int:
        return self.threads_per_sm // self.warp_size

    def check_launch(self, grid: Dim3, block: Dim3, static: int, dynamic: int, local: int) -> None:
        """Refuse what the hardware refuses. The last three are bytes of shared and local memory."""
        for what, sizes, limits in (
            ("grid", grid, self.max_grid),
            ("block", block, self.max_block),
        ):
            if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
                raise ValueError(f"{what} is {sizes}: {self.name} takes (1, 1, 1) to {limits}")
        for amount, limit, what in (
            (math.prod(block), self.threads_per_block, "threads in a block"),
            (static, self.static_shared_bytes, "bytes of static shared memory"),
            (static + dynamic, self.shared_bytes, "bytes of shared memory"),
            (local, self.local_bytes, "bytes of local memory"),
        ):
            if amount > limit:
                raise ValueError(f"{amount} {what}: {self.name} takes at most {limit}")


DeviceLike = str | os.PathLike[str] | Device


def _check_field(name: str, value: object) -> None:
    def whole(x: object) -> bool:
        least = 0 if name in ("shared_reserved", "compute_capability") else 1
        return type(x) is int and least <= x < 2**32

    if name in ("name", "model"):
        good, expected = isinstance(value, str), "text"
    elif name == "sources":
        good = isinstance(value, tuple) and all(isinstance(each, str) for each in value)
        expected = "a list of texts"
    elif name == "warp_size":
        good, expected = whole(value) and value in (32, 64), "32 or 64 lanes"
    elif length := {"compute_capability": 2, "max_block": 3, "max_grid": 3}.get(name):
        good = isinstance(value, tuple) and len(value) == length and all(map(whole, value))
        expected = f"{length} whole numbers"
    elif name in ("clock_ghz", "memory_gb_per_s"):
        good = whole(value) or (isinstance(value, float) and 1e-6 < value < 2**32)
        expected = "a positive number"
    else:
        good, expected = whole(value), "a positive integer"
    if not good:
        raise ValueError(f"{name} is {value!r}: expected {expected}")


def _read(path: Path) -> Device:
    try:
        table = {"name": path.stem} | read_toml(path)
        names = {field.name for field in dataclasses.fields(Device)}
        if wrong := [
            *(f"{key} is unknown" for key in table if key not in names),
            *(f"{key} is missing" for key in sorted(names - table.keys())),
        ]:
            raise ValueError(
                ", ".join(wrong[:4]) + f", and {len(wrong) - 4} more" * (len(wrong) > 4)
            )
        values: Any = {key: tuple(x) if isinstance(x, list) else x for key, x in table.items()}
        return Device(**values)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


DEVICES = {path.stem: _read(path) for path in sorted(Path(__file__).parent.glob("devices/*.toml"))}
DEVICES["warp64"] = dataclasses.replace(
    DEVICES["h100"], name="warp64", model="H100 with 64 lanes (imaginary)", warp_size=64
)


def find_device(device: DeviceLike) -> Device:
    """A device by its name, or from a `.toml` file laid out as those in `devices/`."""
    if isinstance(device, Device):
        return device
    if isinstance(device, str | os.PathLike) and Path(device).suffix.lower() == ".toml":
        return _read(Path(device).expanduser())
    if not isinstance(device, str) or device.lower() not in DEVICES:
        raise ValueError(
            f"device is {device!r}: expected one of {', '.join(DEVICES)}, or a .toml file"
        )
    return DEVICES[device.lower()]
