"""Calls of the convolutions, for hypothesis."""

from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.strategies import arrangements, arrays, broadcasting_to, sizes

OPS = {1: ck.conv1d, 2: ck.conv2d, 3: ck.conv3d}


def ordered(shape, last):
    return (shape[0], *shape[2:], shape[1]) if last else tuple(shape)


@st.composite
def convolutions(draw, x_dtype, weight_dtype):
    """Each kind is the region of one algorithm."""
    kind = draw(st.sampled_from(["any", "groups", "depthwise", "3x3", "pointwise"]))
    rank, last = draw(st.integers(1 + (kind == "3x3"), 3)), draw(st.booleans())
    groups, channels, filters = draw(
        {
            "groups": st.tuples(st.integers(2, 5), sizes(1, 9), sizes(1, 18)),
            "depthwise": st.tuples(sizes(1, 70), st.just(1), st.sampled_from([1, 1, 2])),
            "3x3": st.tuples(st.sampled_from([1, 1, 2]), sizes(1, 33), sizes(1, 66)),
        }.get(kind, st.tuples(st.just(1), sizes(1, 20), sizes(1, 70)))
    )
    axes = []
    for axis in range(rank):
        taps, stride, dilation = draw(st.tuples(*[st.sampled_from([1, 1, 2, 3, 4])] * 3))
        pads = draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
        if kind == "3x3" and axis >= rank - 2:
            taps, stride, dilation = 3, 1, min(dilation, 2)
        if kind == "pointwise":
            taps, pads = 1, (0, 0)
        shortest = max((taps - 1) * dilation + 1 - sum(pads), 1)
        n = shortest + draw(sizes(0, {1: 140, 2: 17, 3: 5}[rank]))
        outputs = (n + sum(pads) - (taps - 1) * dilation - 1) // stride + 1
        axes.append((n, taps, stride, dilation, pads, outputs))
    space, kernel, stride, dilation, padding, outputs = zip(*axes, strict=True)
    items = draw(st.integers(1, 3))
    shape = ordered((items, groups * filters, *outputs), last)
    special = draw(st.sampled_from(["x", "weight", None, None]))
    x = draw(
        arrays(ordered((items, groups * channels, *space), last), x_dtype, special=special == "x")
    )
    weight = draw(
        arrays((groups * filters, channels, *kernel), weight_dtype, special=special == "weight")
    )
    return (OPS[rank], x, weight, draw(st.none() | arrays((groups * filters,), weight_dtype))), {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "channels_last": last,
        "activation": draw(st.sampled_from([None, "relu"])),
        "residual": draw(st.none() | broadcasting_to(shape).flatmap(lambda s: arrays(s, x_dtype))),
        "arrange_out": draw(arrangements),
    }
