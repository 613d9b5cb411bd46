"""Hatchling, with a hook that compiles the common kernels into a wheel.

`CPUKERNELS_PRECOMPILE` names the operators to compile. The default is all of them, and 0 is none.
`CPUKERNELS_LEVELS` names levels to compile them for, each with a family of cores or without, as in
"avx2 avx2:zen neon". The default is this machine's.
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
from packaging.tags import sys_tags

_CHOSEN = os.environ.get("CPUKERNELS_PRECOMPILE", "").replace(",", " ").split()
_SKIPPED = _CHOSEN == ["0"]
_LEVELS = os.environ.get("CPUKERNELS_LEVELS", "").replace(",", " ").split()
_SCRIPT = "import sys; from cpukernels.tuning.wheel import for_wheel; for_wheel(*sys.argv[1:])"
# Each system's tags for x86-64 and for AArch64.
_PLATFORMS = {
    "linux": ("linux_x86_64", "linux_aarch64"),
    "darwin": ("macosx_11_0_x86_64", "macosx_11_0_arm64"),
    "win32": ("win_amd64", "win_arm64"),
}


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    """Compiling needs the package's dependencies. A hook could ask for them too, but would then
    have them installed twice for an editable install, which compiles nothing."""
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    return [] if _SKIPPED else project["dependencies"]


def _tag(levels: list[str]) -> str:
    """For this Python and this system, on each architecture that one of the levels belongs to."""
    python = next(sys_tags())
    platforms = {_PLATFORMS[sys.platform][level.startswith("neon")] for level in levels}
    return f"{python.interpreter}-{python.abi}-{'.'.join(sorted(platforms))}"


class Precompile(BuildHookInterface):  # type: ignore[misc]
    """Compiles in other processes, so that not even a crash can fail the build."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._kernels = tempfile.TemporaryDirectory()
        if _SKIPPED or version == "editable":
            return
        compiled = [level for level in _LEVELS or ["native"] if self._compile(level)]
        if compiled:
            build_data["force_include"][self._kernels.name] = "cpukernels/precompiled"
            build_data.update(pure_python=False, infer_tag=True)  # for this Python and platform
            if "native" not in compiled and sys.platform in _PLATFORMS:
                build_data["tag"] = _tag(compiled)

    def _compile(self, level: str) -> bool:
        """Add a level's kernels. Returns whether there are any."""
        self.app.display_info(f"Compiling {level} kernels; CPUKERNELS_PRECOMPILE=0 skips this")
        folder, (name, _, core) = self._kernels.name, level.partition(":")
        before = len(os.listdir(folder))
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {
                "_CPUKERNELS_BUILD_FOR": name,
                "CPUKERNELS_CORE": core if _LEVELS else os.environ.get("CPUKERNELS_CORE", ""),
                "CPUKERNELS_CACHE_DIR": cache,
                "CPUKERNELS_CACHE_MIB": "",
                "PYTHONSAFEPATH": "",  # import the package from this folder
            }
            command = [sys.executable, "-c", _SCRIPT, folder, *_CHOSEN]
            if subprocess.run(command, cwd=self.root, env=environment).returncode:
                self.app.display_warning("Compiling failed; the rest will compile on first use")
        return len(os.listdir(folder)) > before

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._kernels.cleanup()
