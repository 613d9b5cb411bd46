import os
import shutil

import pytest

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

    def run(cache="cache", meanwhile="", **environment):
        environment |= {"CPUKERNELS_CACHE_DIR": tmp_path / cache, "PYTHONDONTWRITEBYTECODE": 1}
        return run_python(
            SCRIPT.format(meanwhile=meanwhile), cwd=tmp_path, PYTHONPATH=ROOT, **environment
        )

    return run


def test_code_is_kept_and_never_stale_or_damaged(run, tmp_path):
    assert [run(), run()] == ["1 compiled", "1 loaded"]
    (tmp_path / "mine/helper.py").write_text(HELPER.format(2))
    assert run() == "2 compiled"
    (file,) = (tmp_path / "cache/kernels").glob("write-*")
    file.write_bytes(file.read_bytes()[:-100])
    assert [run(), run(NUMBA_OPT=1), run()] == ["2 compiled", "2 compiled", "2 loaded"]
    assert len(list((tmp_path / "mine").iterdir())) == 3  # nothing is written beside the source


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


@pytest.mark.skipif(not (TARGET.is_x86 or TARGET.is_arm), reason="its modes are not known")
def test_a_subnormal_constant_survives_a_caller_that_flushes(run, tmp_path):
    helper = HELPER.format("cast(cast(2.0**-140, 'float32'), 'float64') * 2.0**140")
    (tmp_path / "mine/helper.py").write_text("from cpukernels.simd import cast\n" + helper)
    flush = "from cpukernels.jit.compiled import _SWAP_MODE; _SWAP_MODE.entry_point(int)({})"
    run(meanwhile=flush.format(0x9FC0 if TARGET.is_x86 else 1 << 24))
    assert run() == "1 loaded"


def test_a_kernel_compiles_while_its_module_is_being_imported(run, tmp_path):
    call = "import numpy as np\nwrite.bind(Nothing(0), ['int64'])(np.zeros(1, np.int64))"
    (tmp_path / "mine/loop.py").write_text(KERNEL + call)
    assert run() == "1 loaded"


def test_a_cache_that_cannot_be_written_is_done_without(run):
    assert run(cache="mine/loop.py/below-a-file") == "1 compiled"
