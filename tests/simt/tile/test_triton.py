"""The simulator gives the answers that real Triton gave to the probes."""

import json
from pathlib import Path

import numpy as np
import pytest

from cpukernels.simt import CompileError
from tests.simt.tile import probes

ANSWERS = json.loads(Path(probes.__file__).with_name("triton_answers.json").read_text())
# A GPU's division and elementary functions are not correctly rounded. All else is exact.
TOLERANCES = {"maths": 1e-6, "promotion": 2e-7, "normalised": 1e-6}
TOLERANCES |= {"random_normals": 2e-6, "libdevice_close": 2e-6}


@pytest.mark.filterwarnings("ignore:.*no `other`")
@pytest.mark.parametrize("name", [name for name in probes.PROBES if ANSWERS[name] is not None])
def test_values_and_types_are_tritons(name):
    ours, theirs = probes.answer(probes.PROBES[name]), ANSWERS[name]
    for row, (mine, expected) in enumerate(zip(ours, theirs, strict=True)):
        tolerance = TOLERANCES.get(name, 0)
        np.testing.assert_allclose(mine, expected, rtol=tolerance, err_msg=f"row {row}")


@pytest.mark.parametrize("name", [name for name in probes.PROBES if ANSWERS[name] is None])
def test_what_triton_refuses_is_refused_with_its_line(name):
    kernel = probes.PROBES[name]
    with pytest.raises(CompileError) as caught:
        probes.answer(kernel)
    site = caught.value.site
    assert site.file == probes.__file__
    assert site.line - kernel.fn.__code__.co_firstlineno in range(3, 9)
    assert site.text in str(caught.value)
