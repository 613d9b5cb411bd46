"""`grouped_linear`, `moe` and `moe_route`: their checks and their tables of algorithms."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.family import Family
from cpukernels.formats.quantized import Quantized
from cpukernels.loops.matrix import Operand, operand
from cpukernels.ops.index.plan import as_indices, bounds_of, check_integers
from cpukernels.ops.matmul.activations import Activation, activation_key, check_activation
from cpukernels.ops.matmul.pack import panel_strides
from cpukernels.ops.matmul.quantized.integer_dot import codes_are_integers
from cpukernels.ops.matmul.quantized.weights import TABLE, WIDTH, QuantizedLayout, table_of
from cpukernels.ops.matmul.weights import Packed, PackedLinear, PackedQuantized
from cpukernels.ops.moe import plan
from cpukernels.ops.moe.experts import EVERY_STAGE
from cpukernels.ops.moe.naive import NAIVE_ROUTE, naive_products
from cpukernels.ops.moe.plan import GroupedLinear, GroupedProduct, Mixture, Stack
from cpukernels.ops.moe.route import Routing, schedule_route
from cpukernels.ops.move.contiguous import contiguous
from cpukernels.runtime.arrays import Array, as_array, element_of, intake, result_for
from cpukernels.runtime.dtypes import common_dtype, float_element
from cpukernels.runtime.options import flag, whole_number
from cpukernels.simd import ELEMENTS, size_of

ExpertWeights = ArrayLike | Quantized | Sequence[ArrayLike | Quantized | Packed]
_NAMES = ("w_gate", "w_up", "w_down")
_QUANTIZED = {Quantized, PackedQuantized}
_MOST_CHOSEN = 1024  # each costs a pass over the row; `topk` serves more
_ROUTE_LANES = 16  # on any CPU, so that a sum's order does not depend on the vector width
_describe = attrgetter("__class__", "shape", "strides", "dtype")
_panels, _shape = attrgetter("panels"), attrgetter("shape")


# Stacks of weights: a 3-D array or `Quantized`, or a list with a weight for each group


class _Weights(NamedTuple):
    """A stack as dispatch sees it. A list goes by its first array and its arrays' ids."""

    array: Array
    ids: Array | None = None
    packed: Any = None  # the shape of panels, or the `QuantizedLayout` of a table
    listed: Any = ()  # keeps the arrays alive

    @property
    def kind(self) -> tuple[Any, ...]:
        """All that decides how a weight is multiplied."""
        return self.array.dtype, self.array.strides[-2:], self.packed


def _as_weights(op: str, name: str, given: Any, out: Any) -> _Weights:
    """Take a stack in. A list is copied only if its weights are not alike, or overlap `out`."""
    if type(given) is Quantized:
        table, layout = table_of(op, name, given, ndim=3)
        return _Weights(table, None, layout)
    if not isinstance(given, list | tuple):
        return _Weights(intake(given, op, any_strides=True))
    if not given:
        raise ValueError(f"{op}: {name} is empty, expected a weight for each group")
    arrays, packed, kinds_given = list(given), None, set(map(type, given))
    if kinds_given & _QUANTIZED:
        return _listed_tables(op, name, given)
    if kinds_given == {PackedLinear} and len(set(map(_shape, given))) == 1:
        arrays, packed = list(map(_panels, given)), given[0].shape
    checked = isinstance(out, np.ndarray) and not packed
    if not _are_alike(arrays) or (checked and any(map(np.may_share_memory, arrays, repeat(out)))):
        arrays, packed = [intake(each, op).copy() for each in given], None
        kinds = sorted({f"{each.shape} {each.dtype}" for each in arrays})
        if len(kinds) > 1:
            raise ValueError(f"{op}: {name} mixes {kinds[0]} and {kinds[1]}, expected one kind")
    return _Weights(arrays[0], np.fromiter(map(id, arrays), np.int64, len(arrays)), packed, arrays)


def _are_alike(arrays: list[Any]) -> bool:
    first = arrays[0]
    if not isinstance(first, np.ndarray) or hasattr(first, "mask") or not first.dtype.isnative:
        return False
    return set(map(type, arrays)) == {type(first)} and len(set(map(_describe, arrays))) == 1


def _listed_tables(op: str, name: str, given: Any) -> _Weights:
    known = (x for x in given if type(x) in _QUANTIZED)
    pairs = (table_of(op, name, x) if type(x) is Quantized else (x.table, x.layout) for x in known)
    tables, layouts = zip(*pairs, strict=True)
    if len(tables) < len(given) or len(set(layouts)) > 1:
        expected = "one format and shape, with scales alike, and all packed or none"
        raise ValueError(f"{op}: {name} mixes kinds of quantised weights, expected {expected}")
    return _Weights(tables[0], np.fromiter(map(id, tables), np.int64), layouts[0], list(given))


def _stack_of(op: str, name: str, array: Array, ids: Array | None, packed: Any) -> Stack:
    """Check the fields of a `_Weights`, and describe them for the plan."""
    if isinstance(packed, QuantizedLayout):
        count, stride = (len(array), array.strides[0]) if ids is None else (len(ids), None)
        return Stack(count, packed.shape[-2], packed.shape[-1], TABLE, WIDTH, stride, packed)
    element = float_element(op, name, array)
    shape = array.shape if ids is None else (len(ids), *(packed or array.shape))
    if len(shape) != 3:
        raise ValueError(f"{op}: {name} has shape {shape}, expected (groups, out, in)")
    groups, n, k = shape
    if packed:
        nr, size = array.shape[2], array.itemsize
        return Stack(groups, n, k, Operand(element, *panel_strides(k, nr, size)), nr, None)
    b = operand(element, k, n, array.strides[-1], array.strides[-2])
    return Stack(groups, n, k, b, 0, array.strides[0] if ids is None else None)


def _result_type(
    op: str, stacks: dict[str, tuple[Array, Stack]], x: Array, **others: Array | None
) -> tuple[np.dtype[Any], str]:
    """Give the result's dtype, by the rule of `linear`, and the element to compute in.

    A quantized weight has no say in the dtype, but makes the sums float32.
    """
    dense = {name: array for name, (array, stack) in stacks.items() if not stack.layout}
    is_quantized = len(dense) < len(stacks)
    stand_in = np.empty(0, np.float32) if is_quantized and x.dtype.kind in "biu" else None
    dtype = common_dtype(op, x=x, **dense, **others, quantised=stand_in)
    return dtype, "float32" if is_quantized else ELEMENTS[dtype.name].register


# The table that `grouped_linear` and `moe` share


def _are_floats(p: GroupedLinear | Mixture) -> str | None:
    return "the weights are quantised" if any(x.stack.layout for x in p.products) else None


def _are_plain(p: GroupedLinear | Mixture) -> str | None:
    is_packed = any(each.stack.panel for each in p.products)
    return _are_floats(p) or ("the weights are packed" if is_packed else None)


def _are_quantized(p: GroupedLinear | Mixture) -> str | None:
    return None if _are_floats(p) else "the weights are not quantised"


def _are_integers(p: GroupedLinear | Mixture) -> str | None:
    reasons = (codes_are_integers(x.stack.layout) for x in p.products if x.stack.layout)
    return _are_quantized(p) or next(filter(None, reasons), None)


def _table(op: str, schedule: Callable[..., Schedule]) -> tuple[Algorithm[Any], ...]:
    scalar = partial(schedule, plan.scalar)
    return (
        Algorithm("adaptive", partial(schedule, plan.adaptive), _are_floats),
        Algorithm("packed", partial(schedule, plan.packed), _are_floats),
        Algorithm("integer_dot", partial(schedule, partial(plan.quantized, True)), _are_integers),
        Algorithm("float_dot", partial(schedule, partial(plan.quantized, False)), _are_quantized),
        Algorithm("scalar", scalar, _are_plain, reproducible=False, reference=True),
        naive_products(op, _are_plain),
    )


# The operators


def _analyse_linear(
    x: Array, weights: Array, ids: Any, sizes: Array, bias: Any, out: Any, *options: Any
) -> GroupedLinear:
    op, (activation, packed) = "grouped_linear", options
    check_activation(op, activation)
    stack = _stack_of(op, "weights", weights, ids, packed)
    groups, n, k = stack[:3]
    if x.ndim != 2 or x.shape[1] != k:
        raise ValueError(f"{op}: x has shape {x.shape}, expected (rows, {k}) for these weights")
    check_integers(op, "group_sizes", sizes, TypeError)
    if sizes.shape != (groups,):
        raise ValueError(f"{op}: group_sizes has shape {sizes.shape}, expected ({groups},)")
    if bias is not None and bias.shape not in ((groups, n), (n,)):
        raise ValueError(f"{op}: bias has shape {bias.shape}, expected {(groups, n)} or ({n},)")
    dtype, element = _result_type(op, {"weights": (weights, stack)}, x, bias=bias)
    result = result_for(op, (rows := x.shape[0], n), dtype, out, contiguous=True)
    product, size = GroupedProduct(rows, rows, stack, element, x.dtype.name), size_of(element)
    copies = tuple(contiguous(each, element) for each in (x, bias, result))
    column = Operand(sizes.dtype.name, sizes.strides[0], 0)
    bias_strides = (0, 0) if bias is None else (n * size * (bias.ndim == 2), size)
    return GroupedLinear((result,), (product,), copies, column, bias_strides, activation)


GROUPED_LINEAR = Family(
    "grouped_linear",
    _analyse_linear,
    *_table("grouped_linear", plan.schedule_linear),
    optional=(2, 4),
    any_strides=True,
)


@GROUPED_LINEAR.operator
def grouped_linear(
    x: ArrayLike,
    weights: ExpertWeights,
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
    given = _as_weights("grouped_linear", "weights", weights, out)
    inputs = x, given.array, given.ids, as_indices(group_sizes, "grouped_linear"), bias
    options = activation_key(activation), given.packed
    return GROUPED_LINEAR.run(
        inputs, options, out, algo, (x, weights, group_sizes, bias, activation)
    )


def _analyse_moe(x: Array, gates: Array, experts: Array, *rest: Any) -> Mixture:
    """Check a call.

    The rest: the array and ids of three `_Weights`, `out`, stages, each `packed`.
    """
    arrays, ids, (out, stages, *packed) = rest[0:6:2], rest[1:6:2], rest[6:]
    given = zip(_NAMES, arrays, ids, packed, strict=True)
    gate, up, down = (_stack_of("moe", *each) for each in given)
    if gate[:3] != up[:3] or (down.groups, down.k) != up[:2] or x.shape[-1:] != (up.k,):
        shapes = f"x has shape {x.shape}, w_gate {gate[:3]}, w_up {up[:3]} and w_down {down[:3]}"
        wanted = "(..., in), (experts, hidden, in) twice and (experts, out, hidden)"
        raise ValueError(f"moe: {shapes}, expected {wanted}")
    check_integers("moe", "experts", experts)
    if gates.shape != experts.shape or experts.ndim != x.ndim or experts.shape[:-1] != x.shape[:-1]:
        shapes = f"gates has shape {gates.shape} and experts {experts.shape}"
        raise ValueError(f"moe: {shapes}, expected {x.shape[:-1]} and then k for both")
    stacks = dict(zip(_NAMES, zip(arrays, (gate, up, down), strict=True), strict=True))
    _result_type("moe", stacks, x, gates=gates)  # only to check them: gates have no say
    dtype, element = _result_type("moe", stacks, x)
    result = result_for("moe", (*x.shape[:-1], down.n), dtype, out, contiguous=True)
    tokens, top = math.prod(x.shape[:-1]), experts.shape[-1]
    products = tuple(
        GroupedProduct(tokens * top, tokens, each, element, x.dtype.name)
        for each in (gate, up, down)
    )
    floats = contiguous(x, element), contiguous(gates, element)
    copies = *floats, contiguous(experts, "int64"), contiguous(result, element)
    bounds = bounds_of("moe", experts, 0, up.groups)
    return Mixture((result,), products, copies, tokens, top, bounds, stages)


MOE = Family(
    "moe", _analyse_moe, *_table("moe", plan.schedule_moe), optional=(4, 6, 8), any_strides=True
)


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
    return run_moe((x, gates, experts, w_gate, w_up, w_down), out, algo, EVERY_STAGE)


def run_moe(given: tuple[Any, ...], out: Any, algo: Any, stages: int) -> Array:
    """Run some stages of `moe` on its arguments. Only a benchmark asks for fewer than all."""
    x, gates, experts, w_gate, w_up, w_down = given
    gate, up = _as_weights("moe", "w_gate", w_gate, out), _as_weights("moe", "w_up", w_up, out)
    down = _as_weights("moe", "w_down", w_down, out)
    if gate.kind != up.kind:  # the kernel multiplies by both in one way
        if isinstance(gate.packed, QuantizedLayout) or isinstance(up.packed, QuantizedLayout):
            raise ValueError("moe: w_gate and w_up must be quantised, packed and listed alike")
        arrays = {"w_gate": as_array(w_gate, "moe"), "w_up": as_array(w_up, "moe")}
        for name, array in arrays.items():
            float_element("moe", name, array)
        dtype = common_dtype("moe", **arrays)
        gate, up = (_Weights(np.array(each, dtype, order="C")) for each in arrays.values())
    inputs = x, gates, as_indices(experts, "moe"), *gate[:2], *up[:2], *down[:2]
    return MOE.run(inputs, (stages, gate.packed, up.packed, down.packed), out, algo, given)


def _analyse_route(logits: Array, _: None, k: int, normalize: bool) -> Routing:
    element = element_of(logits.dtype)
    if element is None:
        raise TypeError(f"moe_route: logits has dtype {logits.dtype}, expected a real float")
    if not logits.ndim:
        raise ValueError("moe_route: logits has shape (), expected (..., experts)")
    *lead, experts = logits.shape
    if not 1 <= k <= min(experts, _MOST_CHOSEN):
        expected = f"from 1 to the {experts} experts, and at most {_MOST_CHOSEN}"
        raise ValueError(f"moe_route: k must be {expected}, got {k}")
    dtypes = logits.dtype if ELEMENTS[element].kind == "f" else np.dtype("f8"), np.dtype("i8")
    results = tuple(result_for("moe_route", (*lead, k), each) for each in dtypes)
    copy = contiguous(logits, dtypes[0].name)
    return Routing(results, copy, math.prod(lead), experts, k, normalize)


MOE_ROUTE = Family(
    "moe_route",
    _analyse_route,
    Algorithm("lanes", partial(schedule_route, _ROUTE_LANES)),
    Algorithm("scalar", partial(schedule_route, 1), reproducible=False, reference=True),
    NAIVE_ROUTE,
    any_strides=True,
)


@MOE_ROUTE.operator
def moe_route(
    logits: ArrayLike, k: int, *, normalize: bool = True, algo: str | None = None
) -> tuple[Array, Array]:
    """The softmax of a router's logits, cut down to each token's `k` best experts.

    Parameters
    ----------
    logits : array_like
        (..., experts).
    k : int
        At most 1024.
    normalize : bool
        Whether to scale a token's gates so that they add up to 1.
    algo : str, optional
        One of `algorithms(moe_route)`, in place of the cheapest.

    Returns
    -------
    gates : ndarray
        (..., k), of the logits' float type.
    experts : ndarray of int64
        (..., k), best first. Of equal logits the lower index comes first.

    Notes
    -----
    A logit of `-inf` gives a gate of 0. NaN counts as the largest, and makes a token's gates NaN.

    Examples
    --------
    >>> ck.moe_route(np.log([[1.0, 4.0, 2.0, 6.0]]), 2)
    (array([[0.6, 0.4]]), array([[3, 1]]))
    """
    options = whole_number("moe_route", "k", k), flag("moe_route", "normalize", normalize)
    return MOE_ROUTE.run((logits,), options, None, algo, (logits, k, normalize))
