import tomllib

import pytest

from cpukernels.jit import core
from tests.support.checks import run_python


def test_each_file_has_only_known_keys_and_the_default_has_all():
    files = core.shipped_folder().glob("cores/*.toml")
    keys = {path.stem: tomllib.loads(path.read_text("utf-8")).keys() for path in files}
    assert keys["default"] == {"cpus", "llvm_tuning", *core.Core._fields}
    assert keys["zen"] <= keys["default"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("cpu", "chosen", "depth"), [("znver3", "", 8), ("haswell", "", 16), ("haswell", " Zen", 8)]
)
def test_the_cpu_chooses_unless_the_variable_does(cpu, chosen, depth):
    code = "from cpukernels.jit.core import CORE; print(CORE.sweep_depth)"
    assert run_python(code, NUMBA_CPU_NAME=cpu, CPUKERNELS_CORE=chosen) == str(depth)


def test_an_unknown_core_is_named(monkeypatch):
    monkeypatch.setenv("CPUKERNELS_CORE", "atom")
    with pytest.raises(ValueError, match="one of default, zen, got 'atom'"):
        core._chosen_core()
