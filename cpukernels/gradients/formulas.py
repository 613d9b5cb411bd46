"""The gradients of fused functions, and of the operators that are formulas of one step."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.gradients.derivatives import REDUCTION_DERIVATIVES
from cpukernels.gradients.differentiation import Pick, Round, differentiate, places_of
from cpukernels.gradients.rules import Call, Gradients, Pullback, rule
from cpukernels.ops.elementwise import api as elementwise
from cpukernels.ops.elementwise.fusion import Fused, Trace, formula_family, fuse
from cpukernels.ops.elementwise.program import packer
from cpukernels.ops.elementwise.symbols import operand_of
from cpukernels.ops.elementwise.table import Elementwise
from cpukernels.ops.elementwise.views import VIEWS, View
from cpukernels.runtime.arrays import Array

_family = functools.lru_cache(maxsize=256)(formula_family)
_fused = functools.cache(fuse)


def _run(op: str, step: Round, given: Sequence[Array], constants: Sequence[Any]) -> Gradients:
    """Give a round's results by their nodes."""
    if not step.nodes:
        return {}
    name, arrays = f"{op}_gradient", [given[k] for k in step.inputs]
    own = [constants[x.number] if type(x) is Pick else x for x in step.constants]
    record = packer(name, step.formula, *(x.dtype for x in arrays))(own) if own else None
    made = _family(name).run((record, *arrays), (step.formula,), None, None, None)
    return dict(zip(step.nodes, made if type(made) is tuple else (made,), strict=True))


def _pull_back(op: str, trace: Trace, inputs: Any, seeds: Any, wanted: Any) -> Gradients:
    """Give the gradients of some inputs by their numbers, from pairs of a node and its gradient."""
    nodes, operands = trace.formula.nodes, tuple((x.shape, x.dtype) for x in inputs)
    while True:
        known = tuple((i, g.shape) for i, g in seeds)
        step = differentiate(op, trace.formula, operands, known, wanted)
        found, wholes = _run(op, step, [*inputs, *(g for _, g in seeds)], trace.constants), {}
        for i in [i for i in found if nodes[i].op == "index"]:
            (k,), g = nodes[i].arguments, found.pop(i)
            if k not in wholes:
                wholes[k] = np.zeros(step.shapes[k], g.dtype)
            whole = View(wholes[k].shape, wholes[k].strides)
            shape, strides, offset = VIEWS["index"](op, whole, *nodes[i].detail)
            part = np.ndarray(shape, g.dtype, wholes[k], offset * (g.size > 0), strides)
            elementwise.add(part, g, out=part)
        if not wholes:
            return {places_of("input", nodes).index(i): g for i, g in found.items()}
        seeds = [(i, np.asarray(g)) for i, g in (*found.items(), *wholes.items())]


class Traced(NamedTuple):
    """A call of a fused function that has not run."""

    trace: Trace
    arrays: list[Array]
    pullback: Pullback


def traced(function: Fused, given: dict[Any, Any], wanted: Collection[Any]) -> Traced:
    """Trace a call. The arguments' keys are their positions, and then their keywords."""
    # Views, so that an array that is passed twice has a gradient for each time.
    arrays = {key: x[...] for key, x in given.items() if type(x) is np.ndarray}
    operands = given | {key: operand_of(np.ndarray, x.ndim > 0) for key, x in arrays.items()}
    keywords, keys, inputs = (
        tuple(x for x in given if type(x) is str),
        [*arrays],
        [*arrays.values()],
    )
    trace = function.trace([*operands.values()], keywords, inputs)
    numbers = tuple(i for i, key in enumerate(keys) if key in wanted)

    def backward(dy: Any) -> Gradients:
        pairs = zip(trace.formula.results, dy if type(dy) is list else [dy], strict=True)
        seeds = [(i, g) for i, g in pairs if g is not None]
        found = _pull_back(function.__name__, trace, [*inputs, *trace.captured], seeds, numbers)
        return {keys[i]: g for i, g in found.items()}

    return Traced(trace, inputs, backward)


def fused_rule(call: Call) -> tuple[Any, Pullback]:
    """One trace serves both ways, since another might draw other random numbers."""
    function: Any = call.op
    given = dict(call.arguments)
    ours = {name: given.pop(name) for name in ("out", "algo")}
    function.check_keywords(**ours)
    trace, arrays, backward = traced(function, given, call.wanted)
    return function.run(trace, arrays, **ours), backward


_MAPS = [x for x, op in vars(elementwise).items() if type(getattr(op, "_family", 0)) is Elementwise]
_OPERANDS = "x x1 x2 y a a_min a_max min max gate up value condition mask"


@rule(" ".join([*_MAPS, *REDUCTION_DERIVATIVES]), _OPERANDS)
def _one_step(call: Call) -> tuple[Any, Pullback]:
    y, keys = call.run(), {x: x for x in call.arguments}
    if not call.wanted:
        return y, dict
    keys |= {name: position for position, name in enumerate(call.by_position)}
    given = {keys[name]: x for name, x in (call.arguments | {"out": None, "algo": None}).items()}
    pullback = traced(_fused(call.op), given, [keys[name] for name in call.wanted]).pullback
    names = {key: name for name, key in keys.items()}
    return y, lambda dy: {names[key]: g for key, g in pullback(dy).items()}
