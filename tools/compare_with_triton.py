"""Run the tile language's kernels and probes under real Triton, and compare with the simulator.

    python tools/compare_with_triton.py record triton.npz    # needs a GPU, Triton and PyTorch
    python tools/compare_with_triton.py compare triton.npz   # needs cpukernels

`record` changes the imports of each source file and nothing else. `compare` prints the largest
difference of each case, and writes the probes' answers to where the tests read them.
"""

import argparse
import importlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
PROBES = ROOT / "tests/simt/tile/probes.py"
# Of the largest element. In 16 bits, that is one unit in the last place.
TOLERANCES = {"float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def cases(kernels: Any) -> Iterator[tuple[str, str, Any]]:
    """Each kernel's result on ragged sizes, in each type."""
    for name in TOLERANCES:
        # Unlike default_rng, this generator gives the same numbers in every version of NumPy.
        rng, dtype = np.random.RandomState(0), getattr(ml_dtypes, name, name)
        x, y, b, weight, bias, q, k, v = (
            rng.standard_normal(shape).astype(np.float32).astype(dtype)
            for shape in (
                *((77, 130), (77, 130), (130, 93), 130, 130),
                *((2, 4, 45, 40), (2, 2, 70, 40), (2, 2, 70, 24)),
            )
        )
        results = {
            "add": kernels.add(x, y),
            "matmul": kernels.matmul(x, b),
            "softmax": kernels.softmax(x),
            "layer_norm": kernels.layer_norm(x, weight, bias),
            "gelu": kernels.gelu(x),
            "gelu, tanh": kernels.gelu(x, "tanh"),
            "geglu": kernels.geglu(x, y),
            "swiglu": kernels.swiglu(x, y),
            "rope": kernels.rope(q, np.arange(45) + 1000),
            "rope, interleaved": kernels.rope(q, np.arange(45), interleaved=True),
            "attention": kernels.attention(q, k, v),
            "attention, causal": kernels.attention(q, k, v, causal=True),
        }
        yield from ((case, name, result.astype(np.float32)) for case, result in results.items())


def _accept_numpy(triton: Any, torch: Any) -> None:
    """Have Triton's launches copy contiguous NumPy arrays to the GPU and back."""
    launch = triton.JITFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
        arrays = {k: each for k, each in enumerate(args) if isinstance(each, np.ndarray)}
        raw = {k: torch.tensor(x.reshape(-1).view(np.uint8)).cuda() for k, x in arrays.items()}
        typed = {k: raw[k].view(getattr(torch, x.dtype.name)) for k, x in arrays.items()}
        launch(kernel, *(typed.get(k, each) for k, each in enumerate(args)), **kwargs)
        for k, array in arrays.items():
            array.reshape(-1).view(np.uint8)[:] = raw[k].cpu().numpy()

    triton.JITFunction.run = run


def record(path: Path) -> None:
    triton, torch = map(importlib.import_module, ("triton", "torch"))
    _accept_numpy(triton, torch)
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    with tempfile.TemporaryDirectory() as folder:
        (package := Path(folder, "ported")).mkdir()
        for file in (*(ROOT / "cpukernels/simt/tile/kernels").glob("*.py"), PROBES):
            text = file.read_text().replace("from cpukernels.simt.tile.kernels", "from ported")
            text = text.replace("import cpukernels.simt.tile", "import triton")
            (package / file.name).write_text(text)
        sys.path.insert(0, folder)
        kernels, probes = map(importlib.import_module, ("ported", "ported.probes"))
        answers = {}
        for name, kernel in probes.PROBES.items():
            try:
                answers[name] = probes.answer(kernel).tolist()
            except Exception as error:  # its compiler's stages raise several kinds
                answers[name] = None
                print(f"{name} is refused: {str(error.__cause__ or error).splitlines()[-1]}")
        source = f"Triton {triton.__version__} on {torch.cuda.get_device_name()}"
        results = {f"{case}/{dtype}": result for case, dtype, result in cases(kernels)}
    np.savez_compressed(path, probes=json.dumps({"source": source, **answers}), **results)


def compare(path: Path) -> bool:
    recorded, agree = np.load(path), True
    answers = json.loads(str(recorded["probes"]))
    lines = (f"{json.dumps(name)}: {json.dumps(rows)}" for name, rows in answers.items())
    PROBES.with_name("triton_answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(answers["source"])
    for case, dtype, ours in cases(importlib.import_module("cpukernels.simt.tile.kernels")):
        theirs = recorded[f"{case}/{dtype}"]
        error = np.abs(ours - theirs).max() / np.abs(theirs).max()
        agree &= (close := bool(error <= TOLERANCES[dtype]))
        print(f"{case:<20}{dtype:<10}{error:8.1e}{'' if close else '  DIFFERS'}")
    return agree


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    if options.action == "record":
        record(options.file)
    elif not compare(options.file):
        sys.exit(1)
