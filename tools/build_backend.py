"""Hatchling, with a hook that compiles the common kernels into a wheel.

`CPUKERNELS_PRECOMPILE` names the operators to compile. The default is all of them, and 0 is none.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from hatchling.build import *  # noqa: F403 (all of a backend's functions, but for the one below)
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_CHOSEN = os.environ.get("CPUKERNELS_PRECOMPILE", "").replace(",", " ").split()
_SKIPPED = _CHOSEN == ["0"]
_SCRIPT = "import sys; from cpukernels.tuning.warmup import for_wheel; for_wheel(sys.argv[1:])"


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    """Compiling needs the package's dependencies. A hook could ask for them too, but would then
    have them installed twice for an editable install, which compiles nothing."""
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    return [] if _SKIPPED else project["dependencies"]


class Precompile(BuildHookInterface):  # type: ignore[misc]
    """Fills an empty cache in another process, so that not even a crash can fail the build."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._cache = tempfile.TemporaryDirectory()
        if _SKIPPED or version == "editable":
            return
        self.app.display_info("Compiling kernels; CPUKERNELS_PRECOMPILE=0 skips this")
        environment = os.environ | {
            "CPUKERNELS_CACHE_DIR": self._cache.name,
            "CPUKERNELS_CACHE_MIB": "",
            "PYTHONSAFEPATH": "",  # import the package from this folder
        }
        command = [sys.executable, "-c", _SCRIPT, *_CHOSEN]
        if subprocess.run(command, cwd=self.root, env=environment).returncode:
            self.app.display_warning("Compiling failed; the rest will compile on first use")
        for entry in Path(self._cache.name).glob("kernels/*.cpukernel"):
            build_data["force_include"][str(entry)] = f"cpukernels/precompiled/{entry.name}"
            build_data.update(pure_python=False, infer_tag=True)  # for this Python and platform

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._cache.cleanup()
