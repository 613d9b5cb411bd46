"""The script of docs/dask.md, on worker processes that listen on the loopback address only."""

import re

import pytest

from tests.support.checks import ROOT, run_python

CHECKS = """
import os, threading
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.floats import eps

a, b = (x.compute().astype("f8") for x in (a, b))
assert_within(product, a @ b, a.shape[1] * eps("f4") * (np.abs(a) @ np.abs(b)))

np.testing.assert_array_equal(outputs, [predict(x, *layers) for x in batches])
exact = np.array([predict(x, *weights) for x in batches])
assert np.linalg.norm(outputs - exact) < 0.03 * np.linalg.norm(exact)
assert client.submit(repr, up).result() == "Packed(shape=(1024, 256), format='q8_0')"

def busy_threads():
    return 1 + sum(x.name.startswith("cpukernels") for x in threading.enumerate())

assert list(by_default.values()) == [1, 1]
assert sum(client.run(busy_threads).values()) <= max(ck.machine().cores, 2)
print(len({os.getpid(), *client.run(os.getpid).values()}))
client.close()
cluster.close()
"""


@pytest.mark.thorough
def test_a_blocked_matmul_and_batch_inference(tmp_path):
    page = (ROOT / "docs/dask.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)) + CHECKS
    assert run_python(script, CPUKERNELS_NUM_THREADS="", DASK_TEMPORARY_DIRECTORY=tmp_path) == "3"
