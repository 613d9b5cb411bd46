import numpy as np
import pytest

import cpukernels as ck
from cpukernels.dispatch.layouts import default_layout, load_layout
from cpukernels.simd import native_lanes
from cpukernels.testing import assert_close
from cpukernels.testing.strategies import random_values
from cpukernels.tuning.sweep import shipped_layouts

A, B = random_values((150, 170), np.float32), random_values((170, 190), np.float32, 1)
CLEAN = 'version = 1\n[matmul]\nkc = 32\nloop_order = "jr_ir"\n'


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "mine.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def plan_and_check(layout):
    with ck.config(layout=layout):
        assert_close(ck.matmul(A, B, algo="packed"), ck.matmul, A, B)
        return ck.explain(ck.matmul, A, B, algo="packed").layout


@pytest.mark.parametrize("path", shipped_layouts().values(), ids=lambda x: x.stem)
def test_each_shipped_layout_runs_on_any_machine(path):
    shown, recipe = plan_and_check(path), load_layout(path).sections["matmul"]
    assert (shown["mr"], shown["nr"]) == (
        recipe["mr"],
        recipe["nr_vectors"] * native_lanes("float32"),
    )


def test_every_key_reaches_the_kernel(file):
    keys = "mr = 3\nnr_vectors = 1\nmc = 30\npack_a = true\npack_b = false\nnc = 32\nalignment = 1"
    shown = plan_and_check(file(CLEAN + keys))
    wanted = {"mr": 3, "mc": 30, "kc": 32, "nc": 32, "pack_a": True, "pack_b": False}
    assert wanted.items() <= shown.items()


def test_kc_decides_the_bits_unless_the_mode_is_reproducible(file):
    for mode, same in (("fast", False), ("reproducible", True)):
        with ck.config(mode=mode):
            usual = ck.matmul(A, B, algo="packed")
            with ck.config(layout=file("version = 1\nmatmul.kc = 7")):
                assert (ck.matmul(A, B, algo="packed") == usual).all() == same


def test_an_edited_file_is_read_again(file):
    for kc in (16, 48):
        assert plan_and_check(file(f"version = 1\nmatmul.kc = {kc}"))["kc"] == kc


def test_what_a_file_leaves_out_comes_from_the_recipe(file):
    assert load_layout(file("version = 1")).sections == default_layout().sections


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.upper(),
        CLEAN.replace("_", "-").replace("\n", "  \n\n\t"),
    ],
)
def test_a_file_as_users_save_it(file, saved):
    assert load_layout(file(saved)).sections == load_layout(file(CLEAN)).sections


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[matmul]\nkc = 1", "'version' is missing"),
        ("version = 2", "version = 2; allowed: 1"),
        ("version = 1\nkc = 4", r"unknown key 'kc' at the top \(it belongs under \[matmul\]\)"),
        (CLEAN + "pack = true", r"unknown key 'pack' in \[matmul\] \(did you mean.*allowed: mr"),
        (CLEAN + "mr = 0", "matmul.mr = 0; allowed: a whole number from 1 to 32"),
        (CLEAN + "mc = 1.5", 'matmul.mc = 1.5; allowed: a whole number .*"auto"'),
        (CLEAN + "pack_a = 1", "matmul.pack_a = 1; allowed: true, false"),
        (CLEAN + "alignment = 48", "allowed: 1, 2, 4"),
        (CLEAN + "KC = 8", "'kc' stands twice"),
        ("version = 1\nmatmul = 3", "must be a section"),
        (CLEAN + "mr: 4", "not valid TOML.*line 5"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        pytest.param("#" * (2 << 20), "limit of 1 MiB", id="huge"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_what_is_allowed(file, content, message):
    with pytest.raises(ValueError, match=f"mine.toml: .*{message}"):
        ck.config(layout=file(content)).__enter__()
