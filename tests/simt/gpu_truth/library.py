"""Calls every function of numba.cuda's libdevice and bf16, and some corners of the language.

    python library.py library.json        # on a GPU with numba-cuda

The tests run `call` and `corners` on the simulator, and compare.
"""
import json
import math
import multiprocessing
import re
import sys

import numpy as np

np.row_stack = np.vstack    # numba-cuda needs this alias, which NumPy 2.5 no longer has

from numba import cuda, float32, float64
from numba.cuda import bf16, libdevice
from numba.cuda.types import bfloat16

REALS = [0.0, 0.1, -0.7, 1.0, 2.5, -3.5, 1 / 3, 7.25, 1e-5, 40.3, -1e10, 3e38, math.inf, math.nan]
WHOLES = [0, 1, -1, 2, 3, -7, 0x3210, 257, 2**24 + 1, -2**24 - 3, 2**31 - 1, -2**31, 2**62 + 2**37 + 1, -2**53 - 1]
ORDERS = [0, 1, 2, 3, 5, 1, 2, 0, 1, 4, 1, 2, 1, 1]


def operand(name, dtype, k):
    if "int" in dtype:
        small = re.fullmatch(r"(jn|yn|powi)f?", name)
        return np.roll(np.array(ORDERS if small else WHOLES), 3 * k).astype(dtype)
    return np.roll(REALS, 3 * k).astype("float32" if dtype == "bfloat16" else dtype)


def kernel_for(f, operands, count):
    """Results are widened to float64 or int64. Those of one function may be of both kinds."""
    apply = cuda.jit(device=True)([
        lambda x, y, z: f(x),
        lambda x, y, z: f(x, y),
        lambda x, y, z: f(x, y, z),
        lambda x, y, z: f(bfloat16(x)),    # numba-cuda takes no arrays of bfloat16
        lambda x, y, z: f(bfloat16(x), bfloat16(y)),
        lambda x, y, z: f(bfloat16(x), bfloat16(y), bfloat16(z)),
    ][len(operands) - 1 + 3 * (operands[0] == "bfloat16")])

    def one(x, y, z, first, second):
        i = cuda.grid(1)
        first[i] = apply(x[i], y[i], z[i])

    def two(x, y, z, first, second):
        i = cuda.grid(1)
        first[i], second[i] = apply(x[i], y[i], z[i])

    return cuda.jit(one if count == 1 else two)


def call(name, operands, results):
    library, _, short = name.partition(".")
    f = getattr(libdevice if library == "libdevice" else bf16, short)
    inputs = [operand(short, dtype, k) for k, dtype in enumerate(operands)]
    outputs = [np.zeros(len(REALS), "f4" if x == "bfloat16" else "f8" if "float" in x else "i8") for x in results]
    kernel_for(f, operands, len(results))[1, len(REALS)](*(inputs * 3)[:3], *[*outputs, np.zeros(1)][:2])
    return [each.tolist() for each in outputs]


@cuda.jit(device=True)
def root(x):
    if x < 0:
        return None
    return math.sqrt(x)


def bfloat16_arithmetic(x, out):
    i = cuda.grid(1)
    a, b = bfloat16(x[i]), bfloat16(x[i] * 3 + 1)
    out[0, i] = float32(a + b)
    out[1, i] = float32(a * b)
    out[2, i] = float32(a / b)
    out[3, i] = float32(-a)
    out[4, i] = a < b


def bfloat16_with_float32(x, out):
    i = cuda.grid(1)
    out[0, i] = bfloat16(x[i]) * float32(1.001)


def bfloat16_with_float64(x, out):
    i = cuda.grid(1)
    out[0, i] = bfloat16(x[i]) * 1.001


def bfloat16_with_integer(x, out):
    i = cuda.grid(1)
    out[0, i] = float32(bfloat16(x[i]) * 257)


def bfloat16_in_math(x, out):
    i = cuda.grid(1)
    out[0, i] = float32(math.sqrt(bfloat16(x[i])))


def optional(x, out):
    i = cuda.grid(1)
    found = root(x[i])
    out[0, i] = found is None
    if found is not None:
        out[1, i] = found + 1


def ufuncs(x, out):
    if cuda.grid(1) == 0:
        np.maximum(x, 0.5, out[0])
        np.greater(x, x[::-1], out[1])
        np.fmin(x, out[1], out[2:4])


def cache_hints(x, out):
    i = cuda.grid(1)
    cuda.stcs(out[0], i, cuda.ldca(x, i))
    cuda.stwt(out, (1, i), cuda.ldcv(x, x.size - 1 - i))


CORNERS = [bfloat16_arithmetic, bfloat16_with_float32, bfloat16_with_float64, bfloat16_with_integer,
           bfloat16_in_math, optional, ufuncs, cache_hints]


def corner(function):
    out = np.zeros((5, len(REALS)))
    cuda.jit(function)[1, len(REALS)](np.array(REALS), out)
    return out.tolist()


def signatures():
    from numba.cuda.libdevicefuncs import functions

    for name, (result, args) in functions.items():
        results = [str(result)] * (str(result) != "none") + [str(x.ty) for x in args if x.is_ptr]
        yield f"libdevice.{name[5:]}", [str(x.ty) for x in args if not x.is_ptr], results
    for name in dir(bf16):
        if cast := re.fullmatch(r"(\w*\d+)_(?:to|as)_([a-z]+\d+)(_r.)?", name):
            yield f"bf16.{name}", [cast[1]], [cast[2]]
        elif name.startswith("h"):
            arity = 3 if "fma" in name else 2 if re.match("h(add|sub|mul|div|eq|ne$|neu|[gl][et]|max|min)", name) else 1
            is_test = re.match("h(eq|ne$|neu|[gl][et]|is)", name)
            yield f"bf16.{name}", ["bfloat16"] * arity, ["int64" if is_test else "bfloat16"]


def attempt(job):
    try:
        return corner(globals()[job]) if isinstance(job, str) else [*job[1:], call(*job)]
    except Exception as error:
        print(job, "is refused:", str(error)[:300])
        return None


if __name__ == "__main__":
    from importlib.metadata import version

    jobs = [*signatures(), *(each.__name__ for each in CORNERS)]
    with multiprocessing.get_context("spawn").Pool(14) as pool:
        answers = pool.map(attempt, jobs, 1)
    source = f"numba-cuda {version('numba-cuda')} on {cuda.get_current_device().name}"
    pairs = [("source", source), *((x if isinstance(x, str) else x[0], y) for x, y in zip(jobs, answers))]
    lines = (f"{json.dumps(name)}:{json.dumps(value, separators=(',', ':'))}" for name, value in pairs)
    open(sys.argv[1], "w").write("{\n" + ",\n".join(lines) + "\n}\n")
