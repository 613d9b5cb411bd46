"""`grouped_linear`: a `linear` for each run of rows, with a weight of its own."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.formats.quantized import Quantized
from cpukernels.loops.matrix import Matrix, absent, corner
from cpukernels.ops.index.plan import as_indices, check_integers
from cpukernels.ops.matmul.activations import (
    Activation,
    activation_code,
    activation_key,
    check_activation,
)
from cpukernels.ops.matmul.microkernel import Activate, Epilogue, Operands
from cpukernels.ops.matmul.weights import Packed
from cpukernels.ops.moe.forms import Chooser, Load, grouped_algorithms
from cpukernels.ops.moe.groups import (
    TASKS_PER_THREAD,
    Layer,
    Parts,
    batches_bytes,
    cut_columns,
    list_batches,
    multiply_part,
    task_of,
    weight_of,
)
from cpukernels.ops.moe.stack import as_weights, result_type, stack_of
from cpukernels.runtime.arrays import Array, Result, result_for
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, inline, size_of

_OP = "grouped_linear"


class Grouped(NamedTuple):
    """The products of all groups."""

    results: tuple[Result, ...]
    load: Load
    bias_rows: int  # 0 without a bias, and 1 if all groups share it
    activation: Any
    converted: int  # cells of x and the result that the tile cannot use where they are
    exotic: bool = False

    @property
    def loads(self) -> tuple[Load, ...]:
        return (self.load,)

    @property
    def flops(self) -> int:
        return 2 * self.load.rows * self.load.stack.n * self.load.stack.k

    @property
    def bytes(self) -> int:
        load, stack = self.load, self.load.stack
        return load.active * stack.nbytes + load.rows * (stack.n + stack.k) * size_of(load.element)


class _Job(NamedTuple):
    layer: Layer
    groups: int
    size: int  # of the arithmetic's element
    bias: tuple[int, int]  # strides
    relu: int
    activation: Activate
    tasks: int


@inline
def _task(
    task: int, workspace: Span, job: _Job, parts: Parts, weights: Span, all_rows: Operands
) -> None:
    batch, form, first, end = task_of(job.layer, parts, task)
    a, c = corner(all_rows.a, batch.first, 0), corner(all_rows.c, batch.first, 0)
    bias = Matrix(corner(all_rows.epilogue.bias, batch.group, 0).data, 0, job.bias[1])
    epilogue = Epilogue(bias, absent(), job.relu, job.activation)
    whole = Operands(a, weight_of(job.layer, weights, batch.group), c, epilogue)
    multiply_part(job.layer, form, batch.rows, first, end, whole, workspace)


@kernel
def multiply_groups(
    team: Team, job: _Job, starts: Span, x: Span, weights: Span, bias: Span, out: Span
) -> None:
    """`x`, `bias` and `out` are C-contiguous, and of the arithmetic's type."""
    layer, batches = job.layer, shared_workspace(team, "int64")
    count = list_batches(starts, job.groups, batches)
    parts = cut_columns(layer, batches, count, job.tasks)
    a, c = Matrix(x, layer.k * job.size, job.size), Matrix(out, layer.n * job.size, job.size)
    epilogue = Epilogue(Matrix(bias, job.bias[0], job.bias[1]), absent(), 0, 0)
    parallel(
        team, count * parts.count_each, _task, (job, parts, weights, Operands(a, a, c, epilogue))
    )


def _starts(group_sizes: Array, rows: int) -> Array:
    sizes = group_sizes.tolist()
    if min(sizes, default=0) < 0:
        raise ValueError(f"{_OP}: group_sizes holds {min(sizes)}, expected counts of rows")
    if sum(sizes) != rows:
        raise ValueError(f"{_OP}: group_sizes adds up to {sum(sizes)}, but x has {rows} rows")
    return np.fromiter(accumulate(sizes, initial=0), np.int64, len(sizes) + 1)


def _schedule(choose: Chooser, p: Grouped, settings: Settings) -> Schedule:
    choice, (rows, _, stack, element, _) = choose(p.load, settings), p.load
    size, staged = size_of(element), p.results[0].dtype.name != element
    workspace = Workspace(choice.workspace, batches_bytes(rows, stack.groups))

    def bind(threads: int) -> Launch:
        bias_strides = stack.n * size * (p.bias_rows > 1), size * (p.bias_rows > 0)
        tasks = TASKS_PER_THREAD * threads if threads > 1 else 1
        epilogue = activation_code(p.activation, element)
        job = _Job(choice.layer(), stack.groups, size, bias_strides, *epilogue, tasks)
        run = multiply_groups.bind(job, ("int64", *["uint8"] * 4), threads, workspace)

        def launch(x: Array, weights: Array, ids: Any, sizes: Array, bias: Any, out: Array) -> None:
            starts, sums = _starts(sizes, rows), np.empty(out.shape, element) if staged else out
            bias = None if bias is None else np.ascontiguousarray(bias, element)
            x = np.ascontiguousarray(x, element)
            run(starts, x, weights if ids is None else ids, bias, sums)
            if staged:
                np.copyto(out, sums, "unsafe")

        return launch

    total = Workspace(workspace.per_thread, workspace.shared + p.converted * size)
    return Schedule(choice.cost, bind, total, p.load.active * stack.n, choice.layout)


def _analyse(
    x: Array,
    weights: Array,
    ids: Any,
    sizes: Array,
    bias: Any,
    out: Any,
    activation: Any,
    packed: Any,
) -> Grouped:
    check_activation(_OP, activation)
    stack = stack_of(_OP, "weights", weights, ids, packed)
    groups, n, k = stack[:3]
    if x.ndim != 2 or x.shape[1] != k:
        raise ValueError(f"{_OP}: x has shape {x.shape}, expected (rows, {k}) for these weights")
    check_integers(_OP, "group_sizes", sizes, TypeError)
    if sizes.shape != (groups,):
        raise ValueError(f"{_OP}: group_sizes has shape {sizes.shape}, expected ({groups},)")
    if bias is not None and bias.shape not in ((groups, n), (n,)):
        raise ValueError(f"{_OP}: bias has shape {bias.shape}, expected {(groups, n)} or ({n},)")
    dtype, element = result_type(_OP, {"weights": (weights, stack)}, x, bias=bias)
    result = result_for(_OP, (len(x), n), dtype, out, contiguous=True)
    is_ready = x.flags.c_contiguous and x.dtype.name == element
    converted = len(x) * (k * (not is_ready) + n * (dtype.name != element))
    bias_rows = 0 if bias is None else len(np.atleast_2d(bias))
    load = Load(len(x), len(x), stack, element, x.dtype.name)
    return Grouped((result,), load, bias_rows, activation, converted)


GROUPED_LINEAR = Family(
    _OP, _analyse, *grouped_algorithms(_schedule), optional=(2, 4), any_strides=True
)


@GROUPED_LINEAR.operator
def grouped_linear(
    x: ArrayLike,
    weights: ArrayLike | Quantized | Sequence[ArrayLike | Quantized | Packed],
    group_sizes: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`activation(rows @ weights[g].T + bias[g])` for the rows of each group g, in one call.

    Parameters
    ----------
    x : array_like
        (rows, in_features): the rows of group 0, then those of group 1, and so on.
    weights : array_like or Quantized, or a list of those or of Packed
        (groups, out_features, in_features). A list is not copied.
    group_sizes : array_like of int
        (groups,), adding up to the number of rows. A group may be empty.
    bias : array_like, optional
        (groups, out_features), or (out_features,) for all groups.
    activation : str or fused function, optional
        As for `linear`.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(grouped_linear)`, in place of the cheapest.

    Returns
    -------
    ndarray
        (rows, out_features), of the arguments' common type, with the numerics of `linear`.

    Examples
    --------
    >>> weights = np.array([[[1.0, 1.0]], [[1.0, -1.0]]])
    >>> ck.grouped_linear([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], weights, [2, 1])
    array([[ 3.],
           [ 7.],
           [-1.]])
    """
    given = as_weights(_OP, "weights", weights, out)
    inputs = x, given.array, given.ids, as_indices(group_sizes, _OP), bias
    return GROUPED_LINEAR.run(
        inputs,
        (activation_key(activation), given.packed),
        out,
        algo,
        (x, weights, group_sizes, bias, activation),
    )
