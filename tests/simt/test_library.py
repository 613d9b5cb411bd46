"""libdevice, bfloat16 and some corners of the language, against what a GPU gave."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from cpukernels import simt

FOLDER = Path(__file__).with_name("gpu_truth")
ANSWERS = json.loads((FOLDER / "library.json").read_text())
del ANSWERS["source"]
# The GPU's elementary functions are off by a few units in the last place. All else is exact.
ELEMENTARY = re.compile(
    r"libdevice\.(fast_.*|(a?(sin|cos|tan)|exp|log(?!b)|erf|normcdf|[lt]gamma|pow|r?cbrt|rsqrt"
    r"|hypot|[jy][01n]).*)|.*approx"
)


@pytest.fixture(scope="module")
def library():
    with simt.install(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "row_stack", np.vstack, raising=False)
        return runpy.run_path(str(FOLDER / "library.py"))


@pytest.mark.parametrize("name", [name for name in ANSWERS if "." in name and ANSWERS[name]])
def test_function(library, name):
    operands, results, expected = ANSWERS[name]
    actual = library["call"](name, operands, results)
    if not ELEMENTARY.fullmatch(name):
        # The bits of a NaN are each machine's own.
        kept = slice(-1 if re.search("bfloat16_as|2half", name) else None)
        np.testing.assert_array_equal(np.array(actual)[:, kept], np.array(expected)[:, kept])
        return
    relative, absolute, kept = 1e-14 if results[0] == "float64" else 2e-6, 1e-44, slice(None)
    if re.search(r"fast_(sin|cos|tan)|approx", name):  # good only near 0, to an absolute error
        absolute, kept = 2**-7 if "approx" in name else 1e-5, slice(10)
    elif re.search(r"\.[jy][01n]", name):  # likewise; and the GPU's jn(3, 0) is NaN, not 0
        absolute, kept = (
            5e-12 if results[0] == "float64" else 2e-6,
            np.arange(14) != 3 if "jn" in name else kept,
        )
    actual, expected = np.array(actual)[:, kept], np.array(expected)[:, kept]
    np.testing.assert_allclose(actual, expected, relative, absolute)


@pytest.mark.parametrize("name", [name for name in ANSWERS if "." not in name])
def test_corner(library, name):
    np.testing.assert_array_equal(library["corner"](library[name]), ANSWERS[name])
