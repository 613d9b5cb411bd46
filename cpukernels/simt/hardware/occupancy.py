"""Occupancy: how many blocks live on one SM at a time, and what keeps more from doing so."""

import dataclasses

from cpukernels.runtime.options import whole_between
from cpukernels.simt.hardware.device import Device, DeviceLike, find_device


@dataclasses.dataclass(frozen=True)
class Occupancy:
    """The result of `occupancy`. `limits` gives the blocks that each resource alone would allow."""

    blocks_per_sm: int
    warps_per_sm: int
    fraction: float  # of the warps that an SM can hold
    limiter: str  # "warps", "blocks", "registers" or "shared"
    limits: dict[str, int] = dataclasses.field(repr=False, hash=False)

    def __str__(self) -> str:
        return (
            f"{self.fraction:.0%}: {self.blocks_per_sm} block{'s' * (self.blocks_per_sm != 1)}, "
            f"{self.warps_per_sm} warp{'s' * (self.warps_per_sm != 1)} on an SM, "
            f"limited by {self.limiter}"
        )


def _round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def occupancy(
    block_size: int, registers: int, shared_bytes: int = 0, device: DeviceLike = "h100"
) -> Occupancy:
    """How many blocks of a kernel share one SM.

    Parameters
    ----------
    block_size : int
        Threads in a block.
    registers : int
        For each thread.
    shared_bytes : int
        Static and dynamic shared memory for each block. The kernel is taken to have opted in to
        all that an SM has.
    device : str or path
        "h100", "a100", "rtx4090", "mi250", or a device file.

    Returns
    -------
    Occupancy
        `blocks_per_sm` (0 if the block does not fit), `warps_per_sm`, `fraction` and `limiter`.
        Of resources that tie, the first of "warps", "blocks", "registers" and "shared" is named.

    Examples
    --------
    >>> from cpukernels import simt
    >>> print(simt.occupancy(256, 64, 0))
    50%: 4 blocks, 32 warps on an SM, limited by registers
    """
    gpu = find_device(device)
    block_size = whole_between("occupancy", "block_size", block_size, 1, gpu.threads_per_block)
    registers = whole_between("occupancy", "registers", registers, 0, gpu.registers_per_thread)
    shared_bytes = whole_between("occupancy", "shared_bytes", shared_bytes, 0, 2**31 - 1)
    warps = -(-block_size // gpu.warp_size)
    warp_registers = _round_up(max(registers, 1) * gpu.warp_size, gpu.register_unit)
    block_bytes = _round_up(max(shared_bytes + gpu.shared_reserved, 1), gpu.shared_unit)
    limits = {
        "warps": gpu.warps_per_sm // warps,
        "blocks": gpu.blocks_per_sm,
        "registers": gpu.register_files * (gpu.registers_per_file // warp_registers) // warps,
        "shared": gpu.shared_per_sm // block_bytes,
    }
    limiter = min(limits, key=limits.__getitem__)
    blocks = limits[limiter]
    return Occupancy(blocks, blocks * warps, blocks * warps / gpu.warps_per_sm, limiter, limits)


def resident_blocks(block_size: int, shared_bytes: int, device: Device) -> int:
    """The most that run at once. Registers are left out, since their count is only an estimate."""
    return device.multiprocessors * max(
        occupancy(block_size, 0, shared_bytes, device).blocks_per_sm, 1
    )
