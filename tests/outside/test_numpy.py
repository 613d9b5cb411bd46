"""NumPy's own tests of the functions that `cpukernels.numpy` replaces, from the installed package.

Each runs with the least sizes lifted, so that its small arrays reach the kernels.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.checks import run_python

pytestmark = pytest.mark.thorough

# For each file, what `-k` selects.
CHOSEN = {
    "_core/tests/test_umath.py": """Out Add Cbrt Power Log Exp SpecialFloats AVX Hypot Arctan2
        Maximum Minimum MinMax AbsoluteNegative SpecialMethods Subclass Attributes""",
    "_core/tests/test_einsum.py": "Einsum",
    "_core/tests/test_numeric.py": "NonarrayArgs Nonzero Clip StdVar Keepdims Tensordot BoolArray",
    "_core/tests/test_multiarray.py": """Argmax Argmin MinMax TestCompress TestTake TestStats
        TestDot TestMatmul TestWhere test_sort test_argsort test_searchsorted test_dot""",
    "_core/tests/test_shape_base.py": "Concatenate test_stack",
    "lib/tests/test_function_base.py": "TestAny TestAll Amax Amin Cumsum Bincount Quantile Median",
    "lib/tests/test_nanfunctions.py": "MinMax NumberTypes SumProd MeanVarStd",
    "lib/tests/test_arraypad.py": "test",
    "lib/tests/test_shape_base.py": "TakeAlongAxis",
}
KNOWN = {  # with the reasons
    "TestSpecialMethods::test_ufunc_override_with_super": "a subclass gets NumPy's last bit of sin",
    "TestSpecialMethods::test_ufunc_docstring": "it assigns to the docstring of add",
    "TestAdd_newdoc_ufunc::test_ufunc_arg": "it hands add to a private function of NumPy's",
}
# So that NumPy's own last bits are the same on every recent x86 CPU.
WITHOUT_AVX512 = {"NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR"}


@pytest.mark.lengthy
@pytest.mark.parametrize("file", CHOSEN)
def test_numpys_own(file, tmp_path):
    options = ["-q", "-c", str(tmp_path / "pytest.ini"), "-p", "tests.outside.numpy_plugin"]
    options += ["-p", "no:cacheprovider", "-m", "not slow", "-k", " or ".join(CHOSEN[file].split())]
    options += ["-W", "error", "-W", "ignore::pytest.PytestWarning", "--tb=line"]
    options += ["-W", "ignore:the matrix subclass"]
    (tmp_path / "pytest.ini").write_text("[pytest]")
    path = str(Path(np.__file__).parent / file)
    printed = run_python(f"import pytest; pytest.main({[path, *options]})", **WITHOUT_AVX512)
    counts = json.loads(printed.splitlines()[-1])
    print(f"\n{file}: {counts}")
    assert counts["with a kernel"]
    assert set(counts["failed"]) <= KNOWN.keys(), printed[-9000:]
