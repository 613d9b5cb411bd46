import pytest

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
    import numpy as np
    from cpukernels.runtime.compiled import compile_listeners
    from mine.loop import Nothing, write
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

    def run(cache="cache", **environment):
        environment |= {"CPUKERNELS_CACHE_DIR": tmp_path / cache, "PYTHONDONTWRITEBYTECODE": 1}
        return run_python(SCRIPT, cwd=tmp_path, PYTHONPATH=ROOT, **environment)

    return run


def test_code_is_kept_and_never_stale_or_damaged(run, tmp_path):
    assert [run(), run()] == ["1 compiled", "1 loaded"]
    (tmp_path / "mine/helper.py").write_text(HELPER.format(2))
    assert run() == "2 compiled"
    (file,) = (tmp_path / "cache/kernels").glob("write-*")
    file.write_bytes(file.read_bytes()[:-100])
    assert [run(), run(NUMBA_OPT=1), run()] == ["2 compiled", "2 compiled", "2 loaded"]
    assert len(list((tmp_path / "mine").iterdir())) == 3  # nothing is written beside the source


def test_a_cache_that_cannot_be_written_is_done_without(run):
    assert run(cache="mine/loop.py/below-a-file") == "1 compiled"
