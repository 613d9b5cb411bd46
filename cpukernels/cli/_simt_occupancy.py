"""`cpukernels simt occupancy`: the occupancy calculator."""

import argparse
import dataclasses
from typing import Any

from cpukernels.cli._common import add_command, print_json
from cpukernels.cli._options import add_device


def register(commands: Any) -> None:
    summary = "Work out how many blocks share an SM, and what limits them."
    examples = ["--block-size 256 --registers 64", "--registers 40 --shared-bytes 16384"]
    parser = add_command(commands, "occupancy", run, summary, examples)
    add_device(parser)
    parser.add_argument("--block-size", "--block", type=int, help="threads (default: try several)")
    parser.add_argument("--registers", type=int, default=32, help="for each thread (default: 32)")
    parser.add_argument("--shared-bytes", "--shared", type=int, default=0, help="for each block")


def run(args: argparse.Namespace) -> None:
    from cpukernels.simt.hardware.device import find_device
    from cpukernels.simt.hardware.occupancy import occupancy

    gpu = find_device(args.device)
    usual = (32, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
    sizes = [n for n in usual if n <= gpu.threads_per_block]
    results = {
        size: occupancy(size, args.registers, args.shared_bytes, gpu)
        for size in (sizes if args.block_size is None else [args.block_size])
    }
    if args.json:
        rows = [{"block_size": size, **dataclasses.asdict(each)} for size, each in results.items()]
        given = {"registers": args.registers, "shared_bytes": args.shared_bytes}
        print_json("simt.occupancy", device=gpu.name, **given, results=rows)
        return
    print(f"{gpu.model}: {args.registers} registers, {args.shared_bytes:,} bytes of shared memory")
    print(f"{'':44}blocks that each limit allows")
    print("threads  occupancy  blocks  warps  limiter    warps  blocks  registers  shared")
    for size, each in results.items():
        limits = "{warps:7}{blocks:8}{registers:11}{shared:8}".format(**each.limits)
        counts = f"{size:7}{each.fraction:11.0%}{each.blocks_per_sm:8}{each.warps_per_sm:7}"
        print(f"{counts}  {each.limiter:9}{limits}")
