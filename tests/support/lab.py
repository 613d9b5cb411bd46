"""Running the command line in this process, with NumPy as the only peer."""

import sys

from cpukernels.cli import main
from cpukernels.tuning.timing import Timing

PEERS = [
    "torch",
    "cv2",
    "onnx",
    "onnxruntime",
    "scipy",
    "scipy.special",
    "scipy.ndimage",
    "scipy.sparse",
]


def hide_peers(monkeypatch):
    for name in PEERS:
        monkeypatch.setitem(sys.modules, name, None)


def fix_times(monkeypatch, seconds):
    """Each contender is called once. It then takes the time given for its name, or else 1 ms."""

    def race(contenders, *, rounds=7, evict=None, **_):
        for function in contenders.values():
            function()
        return {name: Timing([seconds.get(name, 1e-3)] * rounds) for name in contenders}

    for module in ("case", "limits", "stress"):
        monkeypatch.setattr(f"cpukernels.bench.measure.{module}.race", race)


def command(capsys, line, *paths):
    """The status, standard output and standard error."""
    try:
        status = main([*line.split(), *map(str, paths)])
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()
