"""As a user installs it: in a new environment, away from the checkout. This needs PyPI."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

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
    environment.setdefault("CPUKERNELS_PRECOMPILE", "0")  # all of them would take minutes
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def oldest(*names):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = dict(re.findall(r"(\w+)>=([\d.]+)", " ".join(project["dependencies"])))
    return [f"{name}=={floors[name]}" for name in names]


def build_wheel(folder, operators, *options):
    command = sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT
    run(*command, *options, CPUKERNELS_PRECOMPILE=operators)
    (wheel,) = folder.glob("*.whl")
    return wheel


def wheel_with_the_oldest_dependencies(folder):
    if sys.version_info >= (3, 13):
        pytest.skip("the oldest NumPy has no wheel for this Python")
    wheel = build_wheel(folder, "0")
    assert wheel.name.endswith("-py3-none-any.whl")
    others = "ml_dtypes", "platformdirs", "rich", "threadpoolctl"
    return [wheel, *oldest("numba", "numpy", *others)]


def git_url(_folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return [f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"]


@pytest.mark.lengthy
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


def compiled_by_first_calls(wheel, folder):
    """Unpacks the wheel, and runs it with this environment's dependencies and an empty cache."""
    with zipfile.ZipFile(wheel) as files:
        files.extractall(folder / "site")
    script = """if True:
        import os, numpy as np, cpukernels as ck
        from cpukernels.jit.compiled import compile_listeners
        assert ck.__file__.startswith(os.getcwd())
        compile_listeners.append(print)
        for dtype in 3 * ["float32", "float64"]:
            assert (ck.exp(np.zeros((700, 900), dtype)) == 1).all()
    """
    return run(sys.executable, "-c", script, cwd=folder / "site", XDG_CACHE_HOME=folder / "cache")


def test_a_wheel_brings_its_kernels_and_says_so_in_its_tag(tmp_path):
    wheel = build_wheel(tmp_path, "exp", "--no-build-isolation")  # so that Numba is this one
    assert f"-cp3{sys.version_info.minor}-" in wheel.name
    assert wheel.name.endswith(f"_{os.uname().machine}.whl")
    assert not compiled_by_first_calls(wheel, tmp_path)
    assert not (tmp_path / "cache").exists()


def test_a_wheel_works_though_compiling_failed(tmp_path):
    wheel = build_wheel(tmp_path, "no_such_operator", "--no-build-isolation")
    assert wheel.name.endswith("-py3-none-any.whl")
    assert compiled_by_first_calls(wheel, tmp_path)


def test_the_build_asks_for_numba_and_compiles_only_when_it_should(tmp_path):
    def backend(call, operators):
        script = f"import build_backend; print(build_backend.{call})"
        places = {"PYTHONPATH": ROOT / "tools", "CPUKERNELS_PRECOMPILE": operators}
        return run(sys.executable, "-c", script, cwd=ROOT, **places)

    assert "numba" in backend("get_requires_for_build_wheel()", "")
    assert "numba" not in backend("get_requires_for_build_wheel()", "0")
    assert "numba" not in backend("get_requires_for_build_editable()", "")
    assert backend(f"build_editable({str(tmp_path)!r})", "exp").endswith("-py3-none-any.whl\n")
