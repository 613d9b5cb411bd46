"""`whole`: a mean whose one window is the whole image is a reduction, and runs as one.

Its vectors run along a plane, where those of `rows` would each hold one short row.
"""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import Axis
from cpukernels.ops.pool.plan import Pool
from cpukernels.ops.reduce.plan import ALONG
from cpukernels.ops.reduce.problem import Elements, Rows
from cpukernels.ops.reduce.reducers import BY_NAME
from cpukernels.simd import ELEMENTS


def one_window_of_all(p: Pool) -> str | None:
    """`whole` is legal for the mean of each contiguous plane, with no padding."""
    g, axes = p.geometry, p.geometry[2:5]
    if p.fold.largest or any(x.outputs != 1 or x.taps != x.inputs or x.before for x in axes):
        return "it is not the mean of a whole image"
    if not g.items * g.channels or g.x.column != p.fold.size or not p.flops:
        return "the rows are empty or not contiguous"
    is_wider = p.fold.arithmetic != ELEMENTS[p.fold.element].register
    return "the image is so large that it is summed in float64" if is_wider else None


def whole(p: Pool, settings: Settings) -> Schedule:
    """Plan `whole` as `mean` would."""
    g, element = p.geometry, p.fold.element
    kept = (Axis(n, (x, out, 0, 0)) for n, x, out in zip(g[:2], g.x, g.out, strict=False))
    reduced = (Axis(axis.inputs, (x, 0, 0, 0)) for axis, x in zip(g[2:5], g.x[2:], strict=True))
    rows = Rows(p.results, (*kept,), (*reduced,), Elements(element, element), *BY_NAME["mean"])
    return ALONG.schedule(rows, settings)
