"""As a user installs it: in a new environment, away from the checkout. This needs PyPI."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.checks import ROOT

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(sys.platform != "linux", reason="it uses chmod and setpriv"),
]

# Root ignores a folder's permissions unless it gives this up.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]


def run(*command, cwd=None, **environment):
    ours = ("PYTHON", "CPUKERNELS_", "XDG_")
    environment |= {name: x for name, x in os.environ.items() if not name.startswith(ours)}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def oldest(*names):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = dict(re.findall(r"(\w+)>=([\d.]+)", " ".join(project["dependencies"])))
    return [f"{name}=={floors[name]}" for name in names]


def wheel_with_the_oldest_dependencies(folder):
    if sys.version_info >= (3, 13):
        pytest.skip("the oldest NumPy has no wheel for this Python")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    others = "ml_dtypes", "platformdirs", "rich", "threadpoolctl"
    return [*folder.glob("*.whl"), *oldest("numba", "numpy", *others)]


def git_url(_folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return [f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"]


@pytest.mark.parametrize("source", [wheel_with_the_oldest_dependencies, git_url])
def test_the_readme_and_the_benchmark_run_from_a_read_only_folder(source, tmp_path):
    home, scripts = tmp_path / "read only", tmp_path / "read only/venv/bin"
    run(sys.executable, "-m", "venv", scripts.parent)
    run(scripts / "python", "-m", "pip", "install", *source(tmp_path))
    shutil.copy(ROOT / "README.md", home)
    run("chmod", "-R", "a-w", home)

    def as_a_user(*command):
        places = {"XDG_CACHE_HOME": home / "cache", "XDG_CONFIG_HOME": home / "config"}
        if source is git_url:  # the other has nowhere to keep its kernels
            places["XDG_CACHE_HOME"] = tmp_path / "cache"
        return run(*AS_A_USER * (os.geteuid() == 0), *command, cwd=home, **places)

    where = as_a_user(scripts / "python", "-c", "import cpukernels; print(cpukernels.__file__)")
    assert where.startswith(str(home))
    assert "Test passed" in as_a_user(scripts / "python", "-m", "doctest", "-v", "README.md")
    assert "matmul" in as_a_user(scripts / "cpukernels", "bench", "--rounds", "1")
    layouts = {x.name for x in home.glob("venv/lib/*/*/cpukernels/layouts/**/*.toml")}
    assert layouts == {x.name for x in ROOT.glob("layouts/**/*.toml")}
    assert {x.name for x in home.iterdir()} == {"venv", "README.md"}
    assert (tmp_path / "cache").exists() == (source is git_url)
    run("chmod", "-R", "u+w", home)
    shutil.rmtree(home)
