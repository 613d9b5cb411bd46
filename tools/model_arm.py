"""Model the NEON inner loops with `llvm-mca`, on any machine: python tools/model_arm.py [5x4 ...]

It prints multiplications a cycle for each core, and for each register tile (rows by vectors) that
is named. They are modelled, with every load a hit in L1. It needs a recent `llvm-mca`, such as 22.
"""

import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

CORES = {
    "neon": ["cortex-a72"],
    "neon-dotprod": ["neoverse-n1", "apple-m1"],
    "neon-i8mm": ["neoverse-v2"],
}
_MULTIPLICATIONS = {"fmla": 4, "smull|smlal": 4, "sdot": 16, "smmla": 32}
_TRIPS = 200


def modelled(call: partial[Any], core: str) -> str:
    """The rate of a call's main loop, and a star if that spills."""
    from cpukernels.tuning.assembly import loops_of

    is_quantized = call.func.__name__ == "linear"  # its loop holds others, for the rare outliers
    loop = next(x for x in loops_of(call, outer=is_quantized) if x.function != "write_records")
    work = max(
        each * sum(bool(re.match(name, x.name)) for x in loop.body)
        for name, each in _MULTIPLICATIONS.items()
    )
    lines = (f"{x.name} {x.operands}" for x in loop.body)
    command = [
        "llvm-mca",
        "-mtriple=aarch64",
        "-mattr=+dotprod,+i8mm",
        f"-mcpu={core}",
        f"-iterations={_TRIPS}",
    ]
    report = subprocess.run(
        command, input="\n".join(lines), stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    (cycles,) = re.findall(r"Total Cycles: +(\d+)", report)
    return f"{work * _TRIPS / int(cycles):.1f}{'*' * bool(loop.spills)}"


def model_level(level: str, tiles: list[str]) -> None:
    """Print the rows of this level's cores. The process compiles for it, and runs nothing."""
    import numpy as np

    import cpukernels as ck

    x, q = np.ones((512, 512), np.float32), np.ones((1, 4, 512, 64), np.float32)
    weight = ck.pack_linear(ck.Quantized.from_blocks(bytes(512 * 16 * 18), "q4_0", (512, 512)))
    tiled = {
        "float32": partial(ck.matmul, x, x, algo="packed"),
        "attention": partial(ck.attention, q, q, q, algo="flash"),
    }
    fixed = {
        "int8": partial(ck.matmul, *[x.astype(np.int8)] * 2, dtype=np.int32, algo="byte_dot"),
        "q4_0": partial(ck.linear, x, weight, algo="integer_dot"),
    }
    for core in CORES[level]:
        print(
            core, *(f"{name} {modelled(f, core)}" for name, f in (tiled | fixed).items()), sep=", "
        )
        for tile in tiles:
            with tempfile.TemporaryDirectory() as folder:
                layout, (rows, vectors) = Path(folder, "tile.toml"), tile.split("x")
                layout.write_text(f"version = 1\n[matmul]\nmr = {rows}\nnr_vectors = {vectors}\n")
                with ck.config(layout=layout):
                    rates = (f"{name} {modelled(f, core)}" for name, f in tiled.items())
                    print(f"  {tile}", *rates, sep=", ", flush=True)


if __name__ == "__main__":
    if level := os.environ.get("_CPUKERNELS_BUILD_FOR"):
        model_level(level, sys.argv[1:])
        sys.exit()
    for level in CORES:
        environment = os.environ | {"_CPUKERNELS_BUILD_FOR": level, "CPUKERNELS_CORE": "default"}
        subprocess.run([sys.executable, *sys.argv], env=environment, check=True)
