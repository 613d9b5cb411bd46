"""`moe`: the SwiGLU experts of a mixture-of-experts layer, from routed tokens to their sums."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.formats.quantized import Quantized
from cpukernels.ops.index.driver import bind_check
from cpukernels.ops.index.plan import Bounds, as_indices, bounds_of, check_integers
from cpukernels.ops.matmul.quantized.weights import QuantizedLayout
from cpukernels.ops.matmul.weights import Packed
from cpukernels.ops.moe.forms import Chooser, Load, grouped_algorithms
from cpukernels.ops.moe.groups import MOST_ROWS, TASKS_PER_THREAD, batches_bytes
from cpukernels.ops.moe.stack import Weights, as_weights, common_type, result_type, stack_of
from cpukernels.ops.moe.stages import EVERY_STAGE, Moe, Offsets, run_experts
from cpukernels.runtime.arrays import Array, Result, as_array, result_for
from cpukernels.runtime.dtypes import float_element
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.workspace import ALIGNMENT, Workspace
from cpukernels.simd import CACHE_LINE, cdiv, round_up, size_of

ExpertWeights = ArrayLike | Quantized | Sequence[ArrayLike | Quantized | Packed]
_NAMES = ("w_gate", "w_up", "w_down")
_SLAB_BYTES = 192 << 20  # within what a thread keeps between calls
_SLAB_PAIRS = 1 << 14  # one thread sorts these before the others tire of waiting


class Mixture(NamedTuple):
    """A layer's experts and the tokens sent to them."""

    results: tuple[Result, ...]
    loads: tuple[Load, ...]  # of the gate, up and down products
    tokens: int
    top: int
    bounds: Bounds
    exotic: bool = False

    @property
    def flops(self) -> int:
        _, up, down = (each.stack for each in self.loads)
        return 2 * self.tokens * self.top * (2 * up.n * up.k + down.n * down.k)

    @property
    def bytes(self) -> int:
        _, up, down = self.loads
        rows = self.tokens * (up.stack.k + down.stack.n) * self.results[0].dtype.itemsize
        return up.active * (2 * up.stack.nbytes + down.stack.nbytes) + rows


def analyse_moe(x: Array, gates: Array, experts: Array, *rest: Any) -> Mixture:
    """The rest is the array and ids of each of three `Weights`, `out`, and their `packed`."""
    arrays, ids, (out, *packed) = rest[0:6:2], rest[1:6:2], rest[6:]
    given = zip(_NAMES, arrays, ids, packed, strict=True)
    gate, up, down = (stack_of("moe", *each) for each in given)
    if gate[:3] != up[:3] or (down.groups, down.k) != up[:2] or x.shape[-1:] != (up.k,):
        shapes = f"x has shape {x.shape}, w_gate {gate[:3]}, w_up {up[:3]} and w_down {down[:3]}"
        wanted = "(..., in), (experts, hidden, in) twice and (experts, out, hidden)"
        raise ValueError(f"moe: {shapes}, expected {wanted}")
    check_integers("moe", "experts", experts)
    if gates.shape != experts.shape or experts.ndim != x.ndim or experts.shape[:-1] != x.shape[:-1]:
        shapes = f"gates has shape {gates.shape} and experts {experts.shape}"
        raise ValueError(f"moe: {shapes}, expected {x.shape[:-1]} and then k for both")
    stacks = dict(zip(_NAMES, zip(arrays, (gate, up, down), strict=True), strict=True))
    result_type("moe", stacks, x, gates=gates)  # only to check them: they have no say in it
    dtype, element = result_type("moe", stacks, x)
    result = result_for("moe", (*x.shape[:-1], down.n), dtype, out, contiguous=True)
    tokens, top = math.prod(x.shape[:-1]), experts.shape[-1]
    loads = (Load(tokens * top, tokens, each, element, x.dtype.name) for each in (gate, up, down))
    return Mixture((result,), (*loads,), tokens, top, bounds_of("moe", experts, 0, up.groups))


def _buffers(p: Mixture, slab: int) -> tuple[Offsets, int, int, int]:
    """The offsets, the strides of `rows` and `hidden`, and the bytes in all."""
    _, up, down = p.loads
    pairs, groups, size = slab * p.top, up.stack.groups, size_of(up.element)
    # Rows an odd number of cache lines apart fall into different sets of any cache.
    widths = max(up.stack.k, down.stack.n), up.stack.n
    rows, hidden = (round_up(each * size, CACHE_LINE) | CACHE_LINE for each in widths)
    lists = 8 * (groups + 2), 8 * pairs, 8 * pairs, batches_bytes(pairs, groups)
    sizes = (round_up(each, ALIGNMENT) for each in (*lists, pairs * rows, pairs * hidden))
    *offsets, total = accumulate(sizes, initial=0)
    return Offsets(*offsets), rows, hidden, total


def schedule_moe(
    choose: Chooser, p: Mixture, settings: Settings, stages: int = EVERY_STAGE
) -> Schedule:
    """The weights are read once a slab, so a slab may grow to a sixth of their size."""
    up, down = (choose(each, settings) for each in p.loads[1:])
    gate, element = up._replace(load=p.loads[0]), up.load.element
    gate_offset, staged = round_up(up.workspace, ALIGNMENT), p.results[0].dtype.name != element
    private = max(gate_offset + up.cells * size_of(element), down.workspace)
    copies = staged * p.tokens * (up.load.stack.k + down.load.stack.n) * size_of(element)
    limit = math.inf if settings.workspace_limit is None else settings.workspace_limit
    stack = up.load.stack
    room = min(max(_SLAB_BYTES, stack.groups * stack.nbytes // 2), limit - private - copies)
    slab, most_pairs = max(p.tokens, 1), max(_SLAB_PAIRS, MOST_ROWS * stack.groups)
    while slab > 1 and (_buffers(p, slab)[-1] > room or slab * p.top > most_pairs):
        slab = cdiv(slab, 2)
    offsets, row_stride, hidden_stride, shared = _buffers(p, slab)

    def bind(threads: int) -> Launch:
        tasks = TASKS_PER_THREAD * threads if threads > 1 else 1
        sizes = p.tokens, slab, p.top, stack.groups
        layers = gate.layer(), up.layer(), down.layer()
        job = Moe(stages, *sizes, *layers, offsets, row_stride, hidden_stride, gate_offset, tasks)
        elements = element, element, "int64", "uint8", "uint8", "uint8", element
        run = run_experts.bind(job, elements, threads, Workspace(private, shared))
        check, contiguous = bind_check(p.bounds, 1), np.ascontiguousarray

        def launch(x: Array, gates: Array, experts: Array, *rest: Any) -> None:
            check(experts)
            w_gate, gate_ids, w_up, up_ids, w_down, down_ids, out = rest
            sums = np.empty(out.shape, element) if staged else out
            run(
                contiguous(x, element),
                contiguous(gates, element),
                contiguous(experts, np.int64),
                w_gate if gate_ids is None else gate_ids,
                w_up if up_ids is None else up_ids,
                w_down if down_ids is None else down_ids,
                sums,
            )
            if staged:
                np.copyto(out, sums, "unsafe")

        return launch

    cost, tasks = 2 * up.cost + down.cost, up.load.active * up.load.stack.n
    return Schedule(
        cost, bind, Workspace(private, shared + copies), tasks, up.layout | {"slab": slab}
    )


def moe_family(schedule: Any) -> Family[Mixture]:
    """`schedule` is `schedule_moe`; a benchmark gives it fewer stages."""
    table = grouped_algorithms(schedule)
    return Family("moe", analyse_moe, *table, optional=(4, 6, 8), any_strides=True)


def run_moe(family: Family[Mixture], given: tuple[Any, ...], out: Any, algo: Any) -> Array:
    """`given` holds the arguments of `moe`."""
    x, gates, experts, w_gate, w_up, w_down = given
    gate, up = as_weights("moe", "w_gate", w_gate, out), as_weights("moe", "w_up", w_up, out)
    down = as_weights("moe", "w_down", w_down, out)
    if gate.layout != up.layout:  # the kernel multiplies by both in one way
        if isinstance(gate.packed, QuantizedLayout) or isinstance(up.packed, QuantizedLayout):
            raise ValueError("moe: w_gate and w_up must be quantised, packed and listed alike")
        arrays = {"w_gate": as_array(w_gate, "moe"), "w_up": as_array(w_up, "moe")}
        for name, array in arrays.items():
            float_element("moe", name, array)
        dtype, _ = common_type("moe", **arrays)
        gate, up = (Weights(np.array(each, dtype, order="C")) for each in arrays.values())
    inputs = x, gates, as_indices(experts, "moe"), *gate[:2], *up[:2], *down[:2]
    return family.run(inputs, (gate.packed, up.packed, down.packed), out, algo, given)


MOE = moe_family(schedule_moe)


@MOE.operator
def moe(
    x: ArrayLike,
    gates: ArrayLike,
    experts: ArrayLike,
    w_gate: ExpertWeights,
    w_up: ExpertWeights,
    w_down: ExpertWeights,
    *,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """Send each token through its experts, and add up their results weighted by its gates.

    Expert e computes `(silu(x @ w_gate[e].T) * (x @ w_up[e].T)) @ w_down[e].T`.

    Parameters
    ----------
    x : array_like
        (..., in_features).
    gates, experts : array_like
        (..., k) each, as from `moe_route`. No expert has a capacity, so no token is dropped.
    w_gate, w_up : array_like or Quantized, or a list of those or of Packed
        (experts, hidden, in_features). Only the experts that have tokens are read.
    w_down : array_like or Quantized, or a list of those or of Packed
        (experts, out_features, hidden).
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(moe)`, in place of the cheapest.

    Returns
    -------
    ndarray
        (..., out_features), of the common type of `x` and the weights.

    Raises
    ------
    IndexError
        If an expert is out of range. `out` is then unchanged.

    Notes
    -----
    Each product has the numerics of `linear`. With 16-bit floats, all that lies between `x` and
    the result is float32.

    Examples
    --------
    >>> w_gate, w_up = np.full((2, 1, 1), 50.0), np.ones((2, 1, 1))
    >>> w_down = np.array([[[1.0]], [[-1.0]]])
    >>> ck.moe([[1.0]], [[0.75, 0.25]], [[0, 1]], w_gate, w_up, w_down)
    array([[25.]])
    """
    return run_moe(MOE, (x, gates, experts, w_gate, w_up, w_down), out, algo)
