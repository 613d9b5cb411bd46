"""Arguments, programs that take different paths, findings and counters."""

import numpy as np
import pytest

import cpukernels.simt.tile as triton
import cpukernels.simt.tile.language as tl
from cpukernels import simt
from cpukernels.simt import cuda


@triton.jit
def copy(x, out, n, step, BLOCK: tl.constexpr = 32):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i * step, mask=i < n)
    tl.store(out + i, values, mask=i < n)


def floats(n):
    return np.arange(n, dtype=np.float32)


def kinds(kernel, grid, *args):
    return [each.kind for each in triton.run(kernel, grid, *args).findings]


def test_out_of_bounds_names_the_line_the_program_and_the_element():
    out = np.ones(80, np.float32)
    with pytest.raises(simt.KernelError, match=r"program \(2, 0, 0\) reads x\[70\]") as caught:
        copy[(3,)](floats(70), out, 75, 1)
    [finding] = caught.value.findings
    assert (finding.kind, finding.count, finding.index) == ("out_of_bounds", 5, (70,))
    assert finding.source.startswith("values = tl.load")
    np.testing.assert_array_equal(out, [*range(70), *[0] * 5, *[1] * 5])


@pytest.mark.parametrize("step", [-1, 2**29, 2**46, -(2**60)])
def test_a_stray_pointer_does_not_reach_another_array(step):
    assert kinds(copy, (1,), floats(8), floats(8), 2, step) == ["out_of_bounds"]


def test_views_keep_their_strides_and_own_only_their_elements():
    x, out = floats(30), floats(10)
    copy[(1,)](x[::-3], out, 10, -3)
    np.testing.assert_array_equal(out, x[::-3])
    assert kinds(copy, (1,), out, x[::3], 10, 1) == ["out_of_bounds"]
    np.testing.assert_array_equal(x[1::3], floats(30)[1::3])


def test_overlapping_arguments_share_memory_and_can_race():
    x = floats(65)
    assert kinds(copy, (2,), x, x, 64, 1) == []
    [race] = triton.run(copy, (2,), x[:-1], x[1:], 64, 1).findings
    assert (race.kind, race.other_line) == ("race", race.line - 1)
    assert [each.block for each in race.threads] == [(0, 0, 0), (1, 0, 0)]


def test_programs_race_however_far_apart_they_run():
    @triton.jit
    def kernel(out, period):
        tl.store(out + tl.program_id(0) % period, tl.program_id(0))

    assert kinds(kernel, (9000,), floats(9000), 9000) == []
    assert kinds(kernel, (9000,), floats(9000), 8999) == ["race"]


def test_a_store_races_with_itself_only_if_the_values_differ():
    @triton.jit
    def kernel(out, divisor):
        tl.store(out + tl.arange(0, 8) // 2, tl.arange(0, 8) // divisor)

    assert kinds(kernel, (1,), floats(4), 2) == []
    assert kinds(kernel, (1,), floats(4), 1) == ["race"]


def test_a_pointer_that_moves_through_a_loop_and_a_choice_is_still_written():
    @triton.jit
    def kernel(a, b):
        pointer = a if tl.program_id(0) == 0 else b
        for k in range(3):
            tl.store(pointer, 7 + k)
            pointer += 1

    a, b = floats(3), floats(3)
    kernel[(2,)](a, b)
    assert a.tolist() == b.tolist() == [7, 8, 9]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_atomics_count_every_element(dtype):
    @triton.jit
    def histogram(bins, before):
        i = tl.program_id(0) * 16 + tl.arange(0, 16)
        tl.store(before + i, tl.atomic_add(bins + i % 3, 1, mask=i < 60), mask=i < 60)

    bins, before = np.zeros(3, dtype), floats(60)
    report = triton.run(histogram, (4,), bins, before)
    assert (bins.tolist(), report.counters["atomics"], report.findings) == ([20] * 3, 60, [])
    np.testing.assert_array_equal(before, np.arange(60) // 3)


def test_a_lock_orders_programs_and_one_never_released_is_a_deadlock():
    @triton.jit
    def kernel(lock, total, release):
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        pointers = total + tl.arange(0, 4)
        tl.store(pointers, tl.load(pointers) + 1)
        if release:
            tl.atomic_xchg(lock, 0)

    total = floats(4)
    kernel[(20,)](np.zeros(1, np.int32), total, True)
    assert total.tolist() == [20, 21, 22, 23]
    assert kinds(kernel, (2,), np.zeros(1, np.int32), total, False) == ["deadlock"]


@pytest.mark.parametrize(("sem", "expected"), [("acq_rel", []), ("relaxed", ["race"])])
def test_the_last_program_may_read_what_the_others_released(sem, expected):
    @triton.jit
    def kernel(done, parts, out, SEM: tl.constexpr):
        tl.store(parts + tl.program_id(0), 9)
        if tl.atomic_add(done, 1, sem=SEM) == tl.num_programs(0) - 1:
            tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 4))))

    assert kinds(kernel, (4,), np.zeros(1, np.int32), floats(4), floats(1), sem) == expected


def test_device_arrays_know_what_was_never_written():
    x, out = cuda.device_array(8, np.float32), floats(8)
    copy[(1,)](out, x, 5, 1)
    assert kinds(copy, (1,), x, out, 5, 1) == []
    assert kinds(copy, (1,), x, out, 6, 1) == ["uninitialized"]


def test_programs_take_their_own_paths():
    @triton.jit
    def kernel(out):
        x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
        if z == 1:
            return
        total = tl.arange(0, 2)
        for i in range(x):
            for j in range(y, i, y + 1):
                if j % 2:
                    total += j
                else:
                    total = total * 2
        tl.store(out + ((z * 3 + y) * 6 + x) * 2 + tl.arange(0, 2), total)

    out, expected = np.full((2, 3, 3, 6, 2), -1)
    kernel[6, 3, 3](out)
    for z, y, x in np.ndindex(3, 3, 6):
        total = np.arange(2)
        for j in (j for i in range(x) for j in range(y, i, y + 1)):
            total = total + j if j % 2 else total * 2
        expected[z, y, x] = -1 if z == 1 else total
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("start", "step", "sectors"), [(0, 1, 8), (1, 1, 10), (0, 8, 64), (0, 0, 2)]
)
def test_sectors_and_bytes_stand_at_their_lines(start, step, sectors):
    report = triton.run(copy, (2,), floats(512)[start:], floats(64), 64, step)
    load, store = report.lines.values()
    assert (load["global_load_sectors"], load["global_load_bytes"]) == (sectors, 256)
    assert (store["global_store_sectors"], store["global_load_bytes"]) == (8, 0)
    assert str(report).splitlines()[2].split()[:2] == ["256", str(sectors)]
    assert "i &lt; n" in report._repr_html_()


def test_constexprs_that_python_finds_equal_get_their_own_programs():
    @triton.jit
    def kernel(out, K: "tl.constexpr"):
        tl.store(out, (tl.full((), 127, tl.int8) + K).to(tl.float32))

    out = floats(1)
    for k, expected in ((1, -128), (1.0, 128)):
        kernel[(1,)](out, k)
        assert out[0] == expected


def test_autotune_heuristics_and_a_grid_function():
    @triton.autotune([triton.Config({"BLOCK": 4}, num_warps=2), triton.Config({"BLOCK": 8})], ["n"])
    @triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
    @triton.jit
    def kernel(out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, tl.num_programs(0), mask=None if EVEN else i < n)

    for n in (0, 8, 10):
        out = floats(n)
        kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](out, n, num_stages=2)
        assert (out == -(-n // 4)).all()


def test_assertions_and_printing(capsys):
    @triton.jit
    def kernel(n, step):
        print("square", tl.program_id(0) * tl.arange(0, 2))
        assert tl.program_id(0) < n, "too many"
        for _ in range(0, 2, step):
            pass

    kernel[(2,)](2, 1)
    assert capsys.readouterr().out.splitlines()[1] == "program (1, 0, 0): square [0 1]"
    with pytest.raises(AssertionError, match=r"program \(2, 0, 0\): too many"):
        kernel[(3,)](2, 1)
    with pytest.raises(AssertionError, match="must be positive"):
        kernel[(1,)](2, 0)


def test_what_is_not_offered_is_refused_before_anything_is_written():
    @triton.jit
    def kernel(out, n):
        tl.store(out, 5)
        if n < 0:
            tl.inline_asm_elementwise(out)

    out = floats(1)
    with pytest.raises(
        simt.CompileError, match=r"does not offer tl.inline_asm_elementwise\n.*\(out\)"
    ):
        kernel[(1,)](out, 1)
    assert out[0] == 0


def test_an_inner_function_is_refused_and_a_wrong_call_is_named():
    @triton.jit
    def inner(out):
        tl.store(out, (lambda: 1)())

    @triton.jit
    def short(out):
        tl.atomic_add(out)

    for kernel, message in ((inner, "Python's Lambda"), (short, "atomic_add: missing .*'val'")):
        with pytest.raises(simt.CompileError, match=message):
            kernel[(1,)](floats(1))


@pytest.mark.parametrize(
    ("grid", "args", "message"),
    [
        (1, (floats(1), floats(1), 1, 1), "grid is 1"),
        ((-1,), (floats(1), floats(1), 1, 1), "grid is"),
        ((1, 2**16), (floats(1), floats(1), 1, 1), "grid is"),
        ((1,), ([1.0], floats(1), 1, 1), "copy: x is a list"),
        ((1,), (np.ones(1, complex), floats(1), 1, 1), "x holds complex128"),
        ((1,), (floats(1), np.broadcast_to(0.0, 1), 1, 1), "out, which is read-only"),
        ((1,), (floats(1), floats(1), 2**64, 1), "64 bits"),
        ((1,), (floats(1), floats(1), 1), "copy: missing"),
        ((1,), (floats(1), floats(1), 1, 1, 2**30), "at most 1048576 elements"),
    ],
)
def test_bad_launches(grid, args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        copy[grid](*args)


def test_functions_types_tuples_and_annotated_numbers_as_arguments():
    @triton.jit
    def pair(x, S: tl.constexpr = 2):
        return x * S, x + S

    @triton.jit
    def kernel(out, F: tl.constexpr, D: tl.constexpr, extra, tenth: tl.float64):
        p, q = F(tl.arange(0, 2), S=255)
        total = tl.zeros([2], D)
        for _ in range(1):
            total += (p + q).to(D)
        wide = total.to(out.dtype.element_ty) + extra[0] + tl.load(extra[1])
        tl.store(out + tl.arange(0, 2), wide + tenth)

    out = np.zeros(2)
    kernel[(1,)](out, pair, tl.bfloat16, (1, np.ones(1)), 0.1)
    assert out.tolist() == [257 + 0.1, 514 + 0.1]  # bfloat16 rounds 511 to 512


def test_a_report_claims_nothing_about_threads(tmp_path):
    report = triton.run(copy, (1,), floats(8), floats(8), 8, 1)
    assert report.advice == []
    assert not any(hasattr(report, name) for name in ("registers", "occupancy", "cost"))
    report.save_html(tmp_path / "report.html")
    assert "load sectors" in (tmp_path / "report.html").read_text()
