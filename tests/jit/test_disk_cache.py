import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from cpukernels.jit import disk_cache
from cpukernels.jit.disk_cache import Entry
from cpukernels.jit.target import LEVELS, target_for
from cpukernels.loops.copy import convert_block
from cpukernels.simd import TARGET
from tests.support.checks import ROOT, run_python

KERNEL = """
from typing import NamedTuple
from cpukernels.runtime.kernel import kernel
from mine.helper import answer

class Nothing(NamedTuple):
    unused: int

@kernel
def write(team, nothing, out):
    out[0] = answer()
"""
HELPER = "from cpukernels.simd import inline\n@inline\ndef answer():\n    return {}\n"
SCRIPT = """
    import os, shutil, numpy as np
    from cpukernels.jit.compiled import compile_listeners
    from mine.loop import Nothing, write
    {meanwhile}
    compiled, out = [], np.zeros(1, np.int64)
    compile_listeners.append(compiled.append)
    write.bind(Nothing(0), ["int64"])(out)
    print(out[0], "compiled" if compiled else "loaded")
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "mine").mkdir()
    for name, text in (("__init__", ""), ("loop", KERNEL), ("helper", HELPER.format(1))):
        (tmp_path / f"mine/{name}.py").write_text(text)

    def run(cache="cache", meanwhile="", cwd=tmp_path, **environment):
        environment |= {"CPUKERNELS_CACHE_DIR": tmp_path / cache, "PYTHONDONTWRITEBYTECODE": 1}
        return run_python(
            SCRIPT.format(meanwhile=meanwhile), cwd=cwd, PYTHONPATH=ROOT, **environment
        )

    return run


@pytest.mark.thorough
def test_code_is_kept_and_never_stale_or_damaged(run, tmp_path):
    assert [run(), run()] == ["1 compiled", "1 loaded"]
    (old,) = (tmp_path / "cache/kernels").glob("write-*")
    (tmp_path / "mine/helper.py").write_text(HELPER.format(2))
    assert run() == "2 compiled"
    (file,) = set((tmp_path / "cache/kernels").glob("write-*")) - {old}
    file.write_bytes(file.read_bytes()[:-100])
    assert [run(), run(NUMBA_OPT=1), run()] == ["2 compiled", "2 compiled", "2 loaded"]
    assert len(list((tmp_path / "mine").iterdir())) == 3  # nothing is written beside the source


@pytest.mark.thorough
@pytest.mark.parametrize(
    "upgrade",
    [
        "shutil.copy2('new/helper.py', 'mine/helper.py')",
        "os.replace('new/helper.py', 'mine/helper.py')",
        "os.rename('mine', 'old'); os.rename('new', 'mine')",
    ],
)
def test_an_upgrade_that_keeps_old_times_leaves_nothing_stale(upgrade, run, tmp_path):
    """A process that began before it must not store the old code under the new source."""
    shutil.copytree(tmp_path / "mine", tmp_path / "new")
    (tmp_path / "new/helper.py").write_text(HELPER.format(2))
    for file in tmp_path.glob("*/*.py"):
        os.utime(file, (1e9, 1e9))
    assert [run(meanwhile=upgrade), run()] == ["1 compiled", "2 compiled"]


@pytest.mark.thorough
@pytest.mark.skipif(not (TARGET.is_x86 or TARGET.is_arm), reason="its modes are not known")
def test_a_subnormal_constant_survives_a_caller_that_flushes(run, tmp_path):
    helper = HELPER.format("cast(cast(2.0**-140, 'float32'), 'float64') * 2.0**140")
    (tmp_path / "mine/helper.py").write_text("from cpukernels.simd import cast\n" + helper)
    flush = "from cpukernels.jit.compiled import _SWAP_MODE; _SWAP_MODE.entry_point(int)({})"
    run(meanwhile=flush.format(0x9FC0 if TARGET.is_x86 else 1 << 24))
    assert run() == "1 loaded"


@pytest.mark.thorough
def test_a_kernel_compiles_while_its_module_is_being_imported(run, tmp_path):
    call = "import numpy as np\nwrite.bind(Nothing(0), ['int64'])(np.zeros(1, np.int64))"
    (tmp_path / "mine/loop.py").write_text(KERNEL + call)
    assert run() == "1 loaded"


@pytest.mark.thorough
def test_a_cache_that_cannot_be_written_is_done_without(run):
    assert run(cache="mine/loop.py/below-a-file") == "1 compiled"


@pytest.mark.thorough
def test_checkouts_share_what_is_the_same_and_keep_what_differs(run, tmp_path):
    shutil.copytree(tmp_path / "mine", tmp_path / "other/mine")
    assert [run(), run(cwd=tmp_path / "other")] == ["1 compiled", "1 loaded"]
    (tmp_path / "other/mine/helper.py").write_text(HELPER.format(2))
    assert [run(cwd=tmp_path / "other"), run()] == ["2 compiled", "1 loaded"]


@pytest.mark.parametrize(
    ("machine", "cpu", "flags", "level"),
    [
        ("x86_64", "znver4", "+avx2,+avx512f,+avx512vnni,+avx512vbmi,+avx512vbmi2", "avx512-vbmi"),
        ("x86_64", "cannonlake", "+avx2,+avx512f,+avx512vbmi,-avx512vnni", "avx512"),
        ("x86_64", "knl", "+avx2,+avx512f,-avx512bw", "avx2"),
        ("x86_64", "alderlake", "+avx2,+avxvnni,-avx512f", "avx2-vnni"),
        ("x86_64", "haswell", "+sse4.2,+avx2,-fma", "sse4"),
        ("x86_64", "haswell", "", "sse2"),
        ("aarch64", "cortex-a72", "+neon", "neon"),
        ("aarch64", "apple-m1", "+dotprod", "neon-dotprod"),
        ("aarch64", "apple-m2", "+dotprod,+i8mm", "neon-i8mm"),
    ],
)
def test_a_level_has_no_instruction_that_the_cpu_lacks(machine, cpu, flags, level):
    assert target_for(f"{machine}-unknown-linux", cpu, flags).level == LEVELS[machine][level]


@pytest.mark.thorough
@pytest.mark.skipif(not TARGET.is_x86 or TARGET.isa == "generic", reason="needs AVX2")
def test_cpus_of_one_level_share_their_code(run):
    def run_as(cpu, features):
        return run(NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)

    cpus = ("haswell", "+avx2"), ("broadwell", "+avx2,+fma,-adx"), ("x86-64", "+sse2")
    assert [run_as(*each) for each in cpus] == ["1 compiled", "1 loaded", "1 compiled"]


@pytest.fixture
def small_cache(tmp_path, monkeypatch):
    """It has room for three of `BODY`."""
    monkeypatch.setenv("CPUKERNELS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_SIZE_LIMIT", 3500)
    monkeypatch.setattr(disk_cache, "_room", 0)
    return tmp_path / "kernels"


BODY = bytes(1000)


def entry(number):
    return Entry(disk_cache.cache_folder, str(number))


def test_a_full_cache_drops_what_was_used_longest_ago(small_cache):
    for number in range(3):
        entry(number).write(BODY)
        os.utime(small_cache / entry(number)._name, (number, number))
    assert entry(0).read() == BODY
    entry(3).write(BODY)
    assert [entry(number).read() for number in range(4)] == [BODY, None, BODY, BODY]


def test_only_entries_are_ever_deleted(small_cache):
    (small_cache / entry("folder")._name).mkdir(parents=True)
    names = "notes.txt", "mine.cpukernel", f"data-{'0' * 32}", entry(0)._name + ".bak"
    for name in names:
        (small_cache / name).write_bytes(10 * BODY)
        os.utime(small_cache / name, (0, 0))
    before = set(small_cache.iterdir())
    for number in range(5):
        entry(number).write(BODY)
    after = set(small_cache.iterdir())
    assert (before - after, len(after - before)) == (set(), 3)


def test_many_may_read_write_and_trim_at_once(small_cache):
    def use(number):
        entry(number % 7).write(BODY + bytes([number % 7]))
        assert entry(number % 5).read() in (None, BODY + bytes([number % 5]))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(use, range(100)))
    use(0)
    assert 1 <= len(list(small_cache.iterdir())) <= 3


def test_a_wheel_s_entries_are_read_and_left_alone(small_cache, monkeypatch, tmp_path):
    entry(0).write(BODY)
    monkeypatch.setattr(disk_cache, "_PRECOMPILED", small_cache.rename(tmp_path / "precompiled"))
    (file,) = (tmp_path / "precompiled").iterdir()
    os.utime(file, (0, 0))
    for number in range(1, 6):
        entry(number).write(BODY)
    assert (entry(0).read(), file.stat().st_mtime) == (BODY, 0)


def test_the_limit_is_a_whole_number_of_mebibytes(monkeypatch):
    monkeypatch.setenv("CPUKERNELS_CACHE_MIB", "3")
    assert disk_cache._size_limit() == 3 * 2**20
    monkeypatch.setenv("CPUKERNELS_CACHE_MIB", "1G")
    with pytest.raises(ValueError, match="CPUKERNELS_CACHE_MIB must be a whole number, got '1G'"):
        disk_cache._size_limit()


def test_a_routine_within_a_compile_time_value_leaves_it_a_name():
    assert Entry(disk_cache.cache_folder, repr([convert_block]))._name


def test_an_exported_entry_is_changed_and_still_passes_its_check(
    small_cache, monkeypatch, tmp_path
):
    entry(0).write(BODY)
    monkeypatch.setattr(disk_cache, "_PRECOMPILED", tmp_path)
    disk_cache.export(tmp_path, len)
    assert entry(0).read() == len(BODY)
