import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.strategies import random_values, sizes
from tests.ops.conv.checks import check_convolution
from tests.ops.conv.strategies import convolutions
from tests.support.checks import legal_algorithms


def plan_for(channels, filters, side, taps, last, **options):
    """`explain` reads no data, so an input of any size costs nothing."""
    shape = (1, side, side, channels) if last else (1, channels, side, side)
    strides = [4 * int(np.prod(shape[axis + 1 :])) for axis in range(4)]
    x = np.lib.stride_tricks.as_strided(np.zeros(1, "f4"), shape, strides)
    groups = options.get("groups", 1)
    weight = ck.pack_conv(np.zeros((filters, channels // groups, taps, taps), "f4"), groups=groups)
    return ck.explain(ck.conv2d, x, weight, padding="same", channels_last=last, **options)


@pytest.mark.parametrize(
    ("expected", "shape", "options"),
    [
        ("winograd", (64, 64, 56, 3, True), {}),
        ("implicit", (64, 128, 56, 3, True), {"stride": 2}),
        ("pointwise", (256, 16, 56, 1, False), {}),
        ("direct", (3, 3, 512, 5, False), {}),
        ("depthwise", (144, 144, 56, 3, False), {"groups": 144}),
        ("depthwise", (144, 144, 56, 3, True), {"groups": 144}),
    ],
)
def test_the_cost_model_picks_each_algorithm_for_its_own_kind_of_shape(expected, shape, options):
    assert plan_for(*shape, **options).algo == expected


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((64, 64, 4096, 3), {}),
        ((512, 512, 4096, 3), {}),
        ((64, 64, 4096, 3), {"stride": 2, "dilation": 500}),
        ((3, 64, 4096, 7), {"stride": 2}),
        ((1, 1, 4096, 31), {}),
        ((256, 64, 4096, 1), {}),
        ((96, 96, 4096, 7), {"groups": 96}),
    ],
)
def test_a_huge_image_needs_only_a_few_megabytes(shape, options, last):
    plan = plan_for(*shape, last, **options)
    assert plan.workspace / plan.threads < 4 << 20


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("groups", [1, 40])
def test_workspace_limit_is_met_without_changing_an_algorithms_sums(last, groups):
    x, weight = random_values((1, 40, 40, 40), "f4"), random_values((80, 40 // groups, 3, 3), "f4")
    call, options = (x, ck.pack_conv(weight, groups=groups)), {"padding": 1, "channels_last": last}
    unlimited = {
        algo: ck.conv2d(*call, algo=algo, **options)
        for algo in legal_algorithms(ck.conv2d, *call, **options)
    }
    for limit in (0, 20_000, 200_000):
        with ck.config(workspace_limit=limit):
            legal = legal_algorithms(ck.conv2d, *call, **options)
            assert "implicit" in legal if limit else "scalar" in legal and "implicit" not in legal
            for algo in legal:
                assert ck.explain(ck.conv2d, *call, algo=algo, **options).workspace <= limit
                bound = 1e-3 * (algo == "winograd")  # it may take the smaller tiles
                assert_within(ck.conv2d(*call, algo=algo, **options), unlimited[algo], bound, algo)


def test_the_form_of_a_plain_weight_counts_as_workspace():
    x, weight = np.ones((1, 256, 4, 4), "f4"), np.ones((256, 256, 3, 3), "f4")
    assert ck.explain(ck.conv2d, x, weight, algo="implicit").workspace > weight.nbytes
    with ck.config(workspace_limit=weight.nbytes // 4):
        plan = ck.explain(ck.conv2d, x, weight)
    assert "workspace_limit" in plan.candidates["implicit"]
    assert plan.algo in ("direct", "im2col")


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("groups", [1, 3, 12])
def test_the_layouts_blocks_are_used(tmp_path, last, groups):
    layout = tmp_path / "layout.toml"
    layout.write_text("version = 1\n[conv]\nmc = 48\nkc = 4\nnc = 64\n")
    x, weight = random_values((1, 12, 12, 12), "f4"), random_values((192, 12 // groups, 3, 3), "f4")
    options = {"padding": 1, "groups": groups, "channels_last": last}
    with ck.config(layout=layout):
        check_convolution(ck.conv2d, x, weight, **options)
        for algo in ("implicit", "winograd") if groups < 12 else ():
            shown = ck.explain(ck.conv2d, x, weight, algo=algo, **options).layout
            nc = min(64 + -64 % shown["nr"], 192 // groups)  # whole tiles
            assert (shown["kc"], shown["nc"]) == (4, nc)
            assert 32 < shown["mc"] <= 48


@pytest.mark.thorough
@settings(max_examples=120)
@given(data=st.data())
def test_any_blocks_limit_and_threads_give_the_right_result(tmp_path_factory, data):
    chosen = data.draw(st.dictionaries(st.sampled_from(["mc", "kc", "nc"]), sizes(1, 70)))
    blocks = (f"{key} = {value}" for key, value in chosen.items())
    layout = tmp_path_factory.mktemp("layout") / "layout.toml"
    layout.write_text("\n".join(["version = 1", "[conv]", *blocks]))
    arguments, keywords = data.draw(convolutions("float32", "float32"))
    limit, threads = data.draw(st.none() | st.integers(0, 100_000)), data.draw(st.integers(1, 4))
    with ck.config(layout=layout, workspace_limit=limit, threads=threads):
        check_convolution(*arguments, **keywords)
