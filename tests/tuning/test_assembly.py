import re

import pytest
from llvmlite import binding

import cpukernels as ck
from cpukernels.dispatch.layouts import load_layout
from cpukernels.jit.compiled import Static, _numba_type
from cpukernels.jit.compiler import COMPILER_LOCK, MachineCode, _machine
from cpukernels.jit.core import shipped_folder
from cpukernels.ops.matmul.microkernel import Operands, Tile, micro_kernel
from cpukernels.ops.matmul.prefetch import Prefetcher
from cpukernels.simd import TARGET
from cpukernels.tuning.assembly import inner_loops, loops_of
from cpukernels.tuning.calls import make_call
from cpukernels.tuning.sweep import shipped_layouts
from tests.support.checks import run_python

X86 = """
.LBB0_1:                                # =>This Loop Header: Depth=1
	vmovups	%zmm0, 64(%rsp)                 # 64-byte Spill
.LBB0_2:                                # %B1
                                        # =>  This Inner Loop Header: Depth=2
	movq	8(%rsp), %r9                    # 8-byte Reload
	prefetcht1	(%r9)
	vbroadcastss	(%r8,%r10), %zmm2
	vmovups	64(%rsp), %zmm0                 # 64-byte Reload
	vfmadd231ps	(%r9), %zmm2, %zmm0     # zmm0 = (zmm2 * mem) + zmm0
	vmovaps	%zmm0, %zmm3
	vmovups	%zmm3, 64(%rsp)                 # 64-byte Spill
# %bb.3:                                #   in Loop: Header=BB0_2 Depth=2
	vfmadd231ps	128(%rsp), %zmm2, %zmm1 # 64-byte Folded Reload
	jne	.LBB0_2
# %bb.4:                                #   in Loop: Header=BB0_1 Depth=1
	vmovups	%zmm1, (%rdi)
"""
ARM = """
.LBB0_2:                                // =>This Inner Loop Header: Depth=1
	ldp	q4, q5, [x1], #32
	ldr	q0, [sp, #16]                   // 16-byte Folded Reload
	fmla	v0.4s, v4.4s, v6.s[0]
	fmla	v1.4s, v5.4s, v6.s[0]
	str	q0, [sp, #16]                   // 16-byte Folded Spill
	b.ne	.LBB0_2
// %bb.3:
	ret
"""


@pytest.mark.parametrize(
    ("text", "figures"),
    [
        (X86, (9, 64, 4, 2, 5, 1, {"sums": 1, "constants": 1}, 1)),
        (ARM, (6, 16, 5, 2, 3, 1, {"sums": 1}, 0)),
    ],
    ids=["x86", "arm"],
)
def test_the_figures_of_a_small_listing(text, figures):
    (loop,) = inner_loops("f", text)
    assert tuple(loop.summary().values()) == ("f", *figures)


def assert_no_spill(layout, *call, **keywords):
    with ck.config(layout=layout, threads=1):
        loop = loops_of(make_call(*call, keywords=keywords))[0]
    assert loop.is_tile
    assert (loop.vector_bytes, loop.spills) == (TARGET.vector_bytes, {})
    return loop


@pytest.mark.skipif(TARGET.vector_bytes == 16, reason="every frame is aligned to 16 bytes")
def test_spills_are_aligned():
    too_large = Tile("float32", "float32", mr=10, vectors=4)
    listing = micro_kernel.specialise(too_large).assembly()
    moves = re.findall(rf"vmov([au])\w+\t.*# {TARGET.vector_bytes}-byte Spill", listing)
    assert set(moves) == {"a"}


def test_the_listing_is_of_the_code_that_runs():
    def instructions(object_file):
        sections = binding.ObjectFileRef.from_data(object_file).sections()
        return b"".join(each.data() for each in sections if each.is_text())

    signature = Static(Tile("float32", "float32", 4, 2)), int, int, int, Operands, Prefetcher
    with COMPILER_LOCK:
        code = MachineCode.compile(micro_kernel.function, [*map(_numba_type, signature)], "kernel")
        listed = _machine().emit_object(binding.parse_bitcode(code.bitcode))
    assert instructions(listed) == instructions(code.object_file) != b""


def layouts_for_this_cpu():
    paths = shipped_layouts().values()
    return [x for x in paths if x.parent != shipped_folder() or x.stem == TARGET.isa]


@pytest.mark.parametrize("path", layouts_for_this_cpu(), ids=lambda path: path.stem)
def test_no_shipped_layout_spills(path):
    loop = assert_no_spill(path, "matmul", "96x256x64", algo="packed")
    mr, vectors = (load_layout(path).get("matmul", key) for key in ("mr", "nr_vectors"))
    assert loop.fmas % (mr * vectors) == 0
    assert mr * vectors < loop.registers <= TARGET.registers


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon", "generic"])
def test_each_recipe_leaves_registers_for_its_operands(isa):
    tile = load_layout(shipped_layouts()[isa]).sections["matmul"]
    needed = (tile["mr"] + 1) * tile["nr_vectors"] + 1
    assert needed <= (32 if isa in ("avx512", "neon") else 16)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("op", "shape", "algo"),
    [
        ("matmul", "96x256x64", "packed"),
        ("matmul", "96x8x64", "packed"),
        ("matmul", "16x3072x768", "skinny"),
        ("matmul", "64x64x64", "direct"),
        ("conv2d", "1x16x16x16x64x3", "implicit"),
        ("conv2d", "1x16x16x16x64x3", "direct"),
        ("attention", "1x1x128x64", "flash"),
    ],
)
def test_the_recipe_spills_in_no_family(op, shape, algo, dtype):
    assert_no_spill(None, op, shape, dtype, algo=algo)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rows", [4, 8])
def test_a_few_rows_keep_their_sums_in_registers(rows, dtype):
    """Only a sweep may reload, and only A's values. Zen sweeps 8 rows, and other CPUs do not."""
    with ck.config(threads=1):
        call = make_call("matmul", f"{rows}x3072x768", dtype, keywords={"algo": "skinny"})
        loop, sweeps = loops_of(call)[0], call.plan().layout["kernel"] == "sweep"
    assert loop.vector_bytes == TARGET.vector_bytes
    assert loop.is_tile != sweeps
    assert loop.spills.keys() <= ({"constants"} if sweeps else set())


@pytest.mark.thorough
@pytest.mark.skipif(not TARGET.is_x86 or TARGET.isa == "generic", reason="needs AVX2")
@pytest.mark.parametrize(
    ("cpu", "features"), [("haswell", "+avx2,+fma,+f16c,+bmi2"), ("x86-64", "+sse2")]
)
def test_the_recipes_for_narrower_vectors_do_not_spill(cpu, features):
    script = """
        from tests.tuning.test_assembly import assert_no_spill
        assert_no_spill(None, "matmul", "96x256x64", algo="packed")
    """
    run_python(script, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
