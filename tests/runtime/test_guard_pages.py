import subprocess
import sys

from tests.support.checks import ROOT

SCRIPT = """
import ctypes, numpy as np
from cpukernels.testing.memory import guarded
x = guarded(np.ones(3))
print(len(ctypes.string_at(x.ctypes.data, 24)), flush=True)
print(len(ctypes.string_at(x.ctypes.data, 25)))
"""


def test_a_read_past_the_end_of_a_guarded_array_fails():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, cwd=ROOT)
    assert (done.stdout.split(), done.returncode != 0) == (["24"], True)
