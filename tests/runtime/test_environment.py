"""Variables that other libraries set or read."""

import os
import textwrap

import pytest

from tests.support.checks import ROOT, run_python


@pytest.mark.parametrize("given", [{}, {"KMP_DUPLICATE_LIB_OK": "FALSE"}])
def test_import_and_use_change_no_variable(given, monkeypatch):
    monkeypatch.delitem(os.environ, "KMP_DUPLICATE_LIB_OK", raising=False)
    script = """
        import os
        before = dict(os.environ)
        import numpy as np, cpukernels as ck, cpukernels.cli, cpukernels.simt
        ck.matmul(*np.ones((2, 300, 300), np.float32))
        print(dict(os.environ.items() ^ before.items()))
    """
    assert run_python(script, **given) == "{}"


@pytest.mark.lengthy
@pytest.mark.thorough
@pytest.mark.parametrize(
    "names", ["'compress',", pytest.param("*OPERATORS,", marks=pytest.mark.thorough)]
)
def test_operators_compile_although_numba_is_disabled(names, tmp_path):
    script = f"""
        import hashlib, numba, numpy as np, cpukernels as ck
        from tests.support.calls import OPERATORS, arguments, bits
        found = [bits(name, arguments(name)) for name in ({names})]
        found.append(ck.take(arguments("dequantize")["q"], [2, 0], axis=0).tobytes())
        print(hashlib.sha256(repr(found).encode()).hexdigest(), numba.config.DISABLE_JIT)
    """
    digest = run_python(script, NUMBA_DISABLE_JIT=0).split()[0]
    assert run_python(script, NUMBA_DISABLE_JIT=1, CPUKERNELS_CACHE_DIR=tmp_path) == f"{digest} 1"


@pytest.mark.thorough
def test_the_simulator_runs_although_numba_is_disabled(tmp_path):
    (tmp_path / "draws.py").write_text(
        textwrap.dedent("""
        import numba, numpy as np
        from cpukernels import simt
        simt.install()
        from numba import cuda
        from numba.cuda import random

        @numba.njit
        def twice(x):
            return 2 * x

        @cuda.jit
        def draw(states, then, out):
            i = cuda.grid(1)
            x = random.xoroshiro128p_uniform_float64(states, i)
            cuda.atomic.add(out, i % 4, then(twice(x)))

        out = np.zeros(4)
        draw[1, 8](random.create_xoroshiro128p_states(8, seed=1), twice, out)
        print(out.tolist())
        """)
    )
    script, places = "import draws", {"PYTHONPATH": ROOT, "cwd": tmp_path}
    disabled = run_python(script, NUMBA_DISABLE_JIT=1, CPUKERNELS_CACHE_DIR=tmp_path, **places)
    assert disabled == run_python(script, NUMBA_DISABLE_JIT=0, **places)


def test_the_plug_in_loads_in_a_pytest_that_exports_no_types():
    script = """
        import pytest, sys
        del pytest.Parser, pytest.Config
        import _cpukernels_pytest
        print("cpukernels" in sys.modules)
    """
    assert run_python(script) == "False"
