"""Advice, the printed report, the page and `autotune`."""

import dataclasses
from html.parser import HTMLParser

import numpy as np
import pytest
from numba import float32

from cpukernels import simt
from cpukernels.simt import cuda


def faults(report):
    return [each for each in report.advice if each.kind != "roofline"]


def line_of(kernel, offset):
    """So many lines below the `def`."""
    return kernel.py_func.__code__.co_firstlineno + 1 + offset


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


@cuda.jit
def strided(near, far, out, stride, offset):
    i = cuda.grid(1)
    out[i] = near[offset + i * min(stride, 2)] + far[offset + i * stride]


@pytest.mark.parametrize(("stride", "offset"), [(0, 0), (1, 0), (1, 1)])
def test_broadcast_and_coalesced_access_get_no_advice(stride, offset):
    assert not faults(simt.run(strided, 2, 128, ones(257), ones(257), ones(256), stride, offset))


def test_each_array_of_a_line_gets_its_stride_worst_first():
    far, near = faults(simt.run(strided, 2, 128, ones(512), ones(2560), ones(256), 10, 0))
    assert (far.kind, far.line) == ("uncoalesced", line_of(strided, 2))
    assert "`far` the lanes are 40 bytes apart (stride 10)" in far.message
    assert "32 sectors where 4" in far.message
    assert "`near` the lanes are 8 bytes apart (stride 2)" in near.message


def test_a_gather_is_scattered():
    @cuda.jit
    def gather(x, index, out):
        out[cuda.grid(1)] = x[index[cuda.grid(1)]]

    index = np.random.default_rng(0).integers(0, 4096, 128)
    [advice] = faults(simt.run(gather, 1, 128, ones(4096), index, ones(128)))
    assert "`x` the lanes are scattered" in advice.message


def test_contiguous_complex_numbers_are_coalesced_and_idle_lanes_leave_gaps():
    @cuda.jit
    def copy(x, out, every):
        if cuda.grid(1) % every == 0:
            out[cuda.grid(1)] = x[cuda.grid(1)]

    assert not faults(simt.run(copy, 1, 128, ones(128, dtype="c8"), ones(128, dtype="c8"), 1))
    assert "leave gaps" in faults(simt.run(copy, 1, 128, ones(128), ones(128), 4))[0].message


def columns(width, dtype, rows_of_lanes):
    @cuda.jit
    def kernel(out):
        tile = cuda.shared.array((32, width), dtype)
        t = cuda.threadIdx.x % 32
        tile[t % rows_of_lanes, t // rows_of_lanes] = 1
        out[cuda.threadIdx.x] = 1

    return simt.run(kernel, 1, 128, ones(128))


@pytest.mark.parametrize(
    ("width", "dtype", "rows", "ways", "pad"),
    [
        (32, np.float32, 32, 32, 1),
        (48, np.float32, 32, 16, 1),
        (32, np.float32, 8, 8, 4),
        (32, np.float64, 32, 16, 1),
        (64, np.float16, 32, 32, 2),
    ],
)
def test_the_padding_that_is_advised_removes_the_conflict(width, dtype, rows, ways, pad):
    [advice] = faults(columns(width, dtype, rows))
    assert f"a {ways}-way conflict in the store of `tile`" in advice.message
    assert f"by {pad}, from {width} to {width + pad} elements, removes it" in advice.message
    assert columns(width + pad, dtype, rows).counters["shared_store_conflicts"] == 0
    assert columns(width + pad - 1, dtype, rows).counters["shared_store_conflicts"] > 0


def test_padding_of_a_vector():
    @cuda.jit
    def spread(pad):
        s = cuda.shared.array(1024, float32)
        i = 4 * cuda.threadIdx.x
        s[i + pad * (i // 32)] = 1

    [advice] = faults(simt.run(spread, 1, 128, 0))
    assert "4-way" in advice.message
    assert "s[i + i // 32] for s[i] everywhere, removes it" in advice.message
    assert not faults(simt.run(spread, 1, 128, 1))


@cuda.jit
def two_ways(x, run):
    i = cuda.grid(1)
    if i < len(x):
        value = x[i]
        if i // run % 2:
            for _ in range(9):
                value *= value
        else:
            for _ in range(9):
                value += value
        x[i] = value


def test_divergence_but_not_that_of_a_guard():
    [advice] = faults(simt.run(two_ways, 8, 128, ones(1000), 1))
    assert (advice.kind, advice.line) == ("divergence", line_of(two_ways, 4))
    assert not faults(simt.run(two_ways, 8, 128, ones(1000), 32))


def test_a_loop_of_uneven_length_diverges():
    @cuda.jit
    def ragged(x):
        value = float32(0)
        for _ in range(cuda.laneid):
            value += float32(1)
        x[cuda.grid(1)] = value

    [advice] = faults(simt.run(ragged, 1, 128, ones(128)))
    assert (advice.kind, advice.line) == ("divergence", line_of(ragged, 2))


@cuda.jit
def scale(x, factor):
    x[cuda.grid(1)] *= factor


def test_float64_is_accidental_only_beside_narrower_data():
    [advice] = faults(simt.run(scale, 1, 128, ones(128), 0.5, device="rtx4090"))
    assert (advice.kind, advice.line) == ("float64", line_of(scale, 1))
    assert "128 operations are float64, at 1/64" in advice.message
    assert not faults(simt.run(scale, 1, 128, ones(128), np.float32(0.5)))
    assert not faults(simt.run(scale, 1, 128, ones(128, dtype="f8"), 0.5))


def test_occupancy_names_an_amount_that_helps():
    def advice(block, shared=0, registers=None):
        report = simt.run(scale, 1, block, ones(block), np.float32(2), shared_bytes=shared)
        report.known_registers = registers
        return {each.kind: each.message for each in faults(report)}

    assert "At 45,568 bytes" in advice(128, shared=49152)["occupancy"]
    assert [simt.occupancy(128, 16, n).blocks_per_sm for n in (45568, 45569)] == [5, 4]
    assert "At 80 registers" in advice(256, registers=100)["occupancy"]
    assert [simt.occupancy(256, n, 0).blocks_per_sm for n in (80, 81)] == [3, 2]
    assert "only 32 blocks" in advice(32)["occupancy"]
    assert advice(48).keys() == {"partial_warp"}
    assert "would refuse" in advice(1024, registers=65)["occupancy"]


def test_the_roofline():
    [advice] = simt.run(scale, 4, 128, ones(512), np.float32(2)).advice
    assert "0.125 flops for each byte, and the ridge is at 20: memory holds" in advice.message

    @cuda.jit
    def powers(x):
        value = x[cuda.grid(1)]
        for _ in range(200):
            value *= value
        x[cuda.grid(1)] = value

    [advice] = simt.run(powers, 1, 128, ones(128)).advice
    assert "25 flops for each byte" in advice.message
    assert "the full 66.9 TFLOP/s" in advice.message


@cuda.jit(device=True)
def fetch(x, i):
    return x[32 * i]


@cuda.jit
def marked_up(x, out):
    """</td></style><script>alert("&amp;")</script> $é$ [bold]"""
    out[cuda.grid(1)] = fetch(x, cuda.grid(1))  # <b onclick='x'>


def test_the_listing_has_counters_beside_the_source_and_its_device_functions():
    text = str(simt.run(marked_up, 1, 128, ones(4096), ones(128)))
    rows = [row.split() for row in text.splitlines()]
    assert ["4", "128", str(line_of(fetch, 1)), "return", "x[32", "*", "i]"] in rows
    assert ["8", "144", "in", "all"] in rows
    assert "registers (an estimate)" in text
    assert text.index("def marked_up") < text.index("no findings") < text.index("1. line")


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_a_user_s_text_stays_text(tmp_path):
    device = dataclasses.replace(simt.hardware.device.find_device("h100"), name="<i>mine</i>")
    report = simt.run(marked_up, 1, 128, ones(4096), ones(100), device=device)
    report.save_html(tmp_path / "report.html")
    for markup in (report._repr_html_(), (tmp_path / "report.html").read_text("utf-8")):
        page = Page(markup)
        for text in (marked_up.__doc__, "<b onclick='x'>", "<i>mine</i>", str(report.findings[0])):
            assert text in page.text
        assert not {"script", "i", "img", "link"} & {tag for tag, _ in page.tags}
        assert not any("onclick" in attributes for _, attributes in page.tags)


def test_the_picture_leads_each_lane_to_its_bank():
    for width, banks in ((32, 1), (34, 16), (33, 32)):
        first = Page(columns(width, np.float32, 32)._repr_html_().partition("</svg>")[0])
        lines = [attributes for tag, attributes in first.tags if tag == "line"]
        assert (len({x["x1"] for x in lines}), len({x["x2"] for x in lines})) == (32, banks)


def test_a_kernel_that_does_nothing_has_a_report():
    @cuda.jit
    def idle():
        pass

    report = simt.run(idle, 1, 128)
    assert "def idle" in str(report)
    assert "def idle" in report._repr_html_()


@cuda.jit
def turn(x, out):
    col, row = cuda.grid(2)
    if row < x.shape[0] and col < x.shape[1]:
        out[col, row] = x[row, col]


def test_autotune_orders_blocks_as_an_h100_does():
    measured = [(8, 32), (16, 16), (32, 8), (8, 1)]  # 18, 31, 73 and 318 us for 2048 x 2048
    ranking = simt.autotune(turn, (512, 512), ones(512, 512), ones(512, 512), blocks=measured[::-1])
    assert [each.block for each in ranking.candidates] == measured
    assert ranking.best.grid == (64, 16)
    assert ranking.candidates[-1].cost.bound == "blocks"


def test_autotune_weighs_occupancy_and_waves():
    def cost(blocks, shared):
        x = ones(blocks * 32)
        options = {"blocks": [32], "shared_bytes": lambda block: shared}
        return simt.autotune(scale, len(x), x, np.float32(2), **options).best.cost

    assert cost(528, 49152).waves == 1
    assert cost(529, 49152).parts["latency"] == pytest.approx(2 * cost(528, 49152).parts["latency"])
    assert cost(529, 0).microseconds < cost(529, 49152).microseconds


def test_autotune_rejects_bugs_and_refusals_and_changes_no_argument():
    host, device, unset = ones(384), cuda.to_device(ones(384)), cuda.device_array(384, "f4")
    for x in (host, device):
        ranking = simt.autotune(scale, 384, x, 3, blocks=[128, 256, 2048, (8, 8)])
        assert [each.block for each in ranking.candidates] == [128]
        assert ranking.rejected.keys() == {256, 2048, (8, 8)}
        assert "rejected: out_of_bounds" in str(ranking)
    assert (host == 1).all()
    assert (device.copy_to_host() == 1).all()
    with pytest.raises(ValueError, match=r"32: uninitialized .* 64: uninitialized"):
        simt.autotune(scale, 384, unset, 3, blocks=[32, 64])
    ranking = simt.autotune(scale, lambda block: 1, ones(1024), 3, registers=128)
    assert ranking.rejected == {1024: "it does not fit an SM's registers"}


@pytest.mark.parametrize(
    ("threads", "options"),
    [(0, {}), (1.5, {}), (32, {"blocks": []}), (32, {"blocks": 32}), (32, {"registers": 999})],
)
def test_autotune_refuses_bad_arguments(threads, options):
    with pytest.raises(ValueError, match=r"threads|blocks|registers"):
        simt.autotune(scale, threads, ones(32), 3, **options)
