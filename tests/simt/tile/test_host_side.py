"""The autotuner, `warmup`, `testing`, host descriptors and tables of pointers."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import cpukernels.simt.tile as triton
import cpukernels.simt.tile.language as tl
from cpukernels import simt
from cpukernels.simt import cuda


@triton.jit
def count(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 1)
    tl.atomic_add(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), BLOCK)


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def configs(*sizes, **options):
    return [triton.Config({"BLOCK": each}, **options) for each in sizes]


@pytest.mark.parametrize("place", [np.asarray, cuda.to_device])
def test_every_configuration_is_checked_and_leaves_no_trace(place):
    tuned, x = triton.autotune(configs(1, 4, 16), ["n"])(count), place(np.zeros(16, np.int32))
    tuned[grid](x, 16)
    assert (np.asarray(x).tolist(), tuned.best_config.kwargs) == ([4] * 16, {"BLOCK": 4})
    for _ in range(2):
        with pytest.raises(simt.KernelError, match="configuration BLOCK=16"):
            tuned[grid](x[:8], 8)
    with pytest.raises(simt.CompileError, match="static assertion"):
        triton.autotune(configs(0, 1), [])(count)[grid](x, 8)


def test_hooks_pruning_and_the_cache():
    calls = []
    tuned = triton.autotune(
        configs(2, 4, 8, 16, pre_hook=lambda named: calls.append(named["BLOCK"])),
        ["n"],
        prune_configs_by={
            "early_config_prune": lambda given, named, **rest: [
                x for x in given if x.kwargs["BLOCK"] <= named["n"]
            ],
            "perf_model": lambda BLOCK, **rest: -BLOCK,
            "top_k": 2,
        },
        reset_to_zero=["x"],
        post_hook=lambda named, exception: calls.append(exception),
    )(count)
    x = np.ones(8, np.int32)
    for _ in range(2):
        tuned[grid](x, 8)
    assert (calls, x[0]) == ([8, None, 4, None, 8, 8], 16)
    with pytest.raises(ValueError, match="BLOCK is given by the call"):
        tuned[grid](x, 8, BLOCK=2)


def test_warmup_runs_nothing_and_gives_a_kernel_to_launch():
    x = np.zeros(4, np.int32)
    compiled = count.warmup(x, 4, BLOCK=4, num_warps=2, grid=(1,))
    assert (x[0], compiled.metadata.num_warps) == (0, 2)
    assert min(compiled.n_regs, compiled.metadata.shared) > 0
    compiled[1, 1, 1](x, 4)
    assert x[0] == 4


def test_a_sweep_ends_when_its_time_is_up(tmp_path, capsys):
    @triton.jit
    def spin(n):
        for _ in range(n):
            pass

    @triton.testing.perf_report(
        triton.testing.Benchmark(["n"], [1, 2**30, 2], "k", [3], ["K"], "p", {})
    )
    def sweep(n, k):
        assert triton.testing.do_bench(lambda: spin[(1,)](n), quantiles=[0.5, 0.8])[1] > 0
        return n * k

    with simt.config(benchmark_seconds=1):
        sweep.run(print_data=True, save_path=tmp_path)
    rows = np.loadtxt(tmp_path / "p.csv", delimiter=",", skiprows=1)
    np.testing.assert_array_equal(rows[:, 1], [3, math.nan, math.nan])
    assert "p: 1 of 3 rows" in capsys.readouterr().out


def test_host_descriptors():
    @triton.jit
    def kernel(source, target):
        target.atomic_add([1, 4], source.load([2, 0]))

    make = triton.tools.tensor_descriptor.TensorDescriptor.from_tensor
    x, out = np.arange(12, dtype=np.float32).reshape(3, 4), np.ones((2, 8), np.float32)
    kernel[(1,)](make(x, [2, 4]), make(out, [2, 4]))
    assert out.tolist() == [[1] * 8, [1] * 4 + [9, 10, 11, 12]]
    with pytest.raises(AssertionError, match="multiples of 16 bytes"):
        kernel[(1,)](make(np.ones((3, 5), np.float32), [2, 4]), make(out, [2, 4]))


def test_a_table_of_pointers_is_checked_like_any_other_access():
    @triton.jit
    def kernel(table, at):
        tl.store(
            tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.int64)) + at,
            tl.program_id(0) + 1,
        )

    arrays = [cuda.to_device(np.zeros(2, np.int64)) for _ in range(2)]
    one, two = (each.__cuda_array_interface__["data"][0] for each in arrays)
    kernel[(2,)](np.array([one, two]), 1)
    assert [each[1] for each in arrays] == [1, 2]
    for table, at, kind in (
        ([one, one], 0, "race"),
        ([one], 2, "out_of_bounds"),
        ([8], 0, "out_of_bounds"),
    ):
        [finding] = triton.run(kernel, (len(table),), np.array(table), at).findings
        assert finding.kind == kind


class Scale(NamedTuple):
    factor: float
    shift: int


@triton.aggregate
class Total:
    value: tl.tensor
    step: tl.constexpr

    @triton.jit
    def added(self, x):
        return Total(self.value + x * self.step, self.step)


def test_named_tuples_aggregates_and_constexprs_on_the_host():
    @triton.jit
    def kernel(out, scale, STEP: tl.constexpr):
        total = Total(tl.zeros((), tl.int32), STEP)
        for k in range(4):
            total = total.added(k)
        tl.atomic_store(out, total.value * scale.factor + scale.shift + tl.atomic_load(out))

    step = 1 + tl.constexpr(4) // 2
    kernel[(1,)](out := np.ones(1, np.float32), Scale(0.5, 10), step)
    assert (out[0], list(range(step)), bool(step == 4)) == (20, [0, 1, 2], False)


def test_a_tuple_may_hold_constexprs_among_other_values():
    @triton.jit
    def kernel(out, pair):
        ones = tl.full((pair[1][0],), 1, tl.int1)
        tl.store(out, tl.sum(ones) * pair[0] + tl.sum(ones, dtype=tl.int1))

    kernel[(1,)](out := np.zeros(1, np.int32), (10, (tl.constexpr(4),)))
    assert out[0] == 40


@pytest.mark.parametrize("seed", [2.5, np.zeros(1, np.int32)])
def test_a_seed_is_an_integer(seed):
    @triton.jit
    def kernel(out, seed):
        tl.store(out, tl.rand(seed, 0))

    with pytest.raises(simt.CompileError, match="a seed is an integer"):
        kernel[(1,)](np.zeros(1, np.float32), seed)


@pytest.mark.parametrize(("is_used", "severity"), [(True, "error"), (False, "warning")])
def test_a_stray_load_only_warns_if_nothing_uses_it(is_used, severity):
    @triton.jit
    def kernel(x, IS_USED: tl.constexpr):
        beyond = tl.load(x + 1).to(tl.float32)
        if IS_USED:
            tl.store(x, beyond)

    [finding] = triton.run(kernel, (1,), np.zeros(1), is_used).findings
    assert (finding.kind, finding.severity) == ("out_of_bounds", severity)
