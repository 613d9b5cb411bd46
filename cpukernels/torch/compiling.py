"""From Dynamo's graph to a function, through ATen's graph."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import Graph, GraphModule, Node

import cpukernels as ck
from cpukernels.runtime.openmp import borrowed, find_openmp
from cpukernels.torch import frozen, memory, rewrites, training
from cpukernels.torch.executor import Program, is_lazy
from cpukernels.torch.formulas import fuse_chains
from cpukernels.torch.interpolation import keep_whole
from cpukernels.torch.layers import LAYERS, look_up
from cpukernels.torch.nodes import is_constant, is_scalar

_PASSES = (
    rewrites.drop_clones,
    rewrites.drop_empty_parts,
    rewrites.expand_batch_norms,
    rewrites.find_rms_norms,
    rewrites.state_products,
    functools.partial(look_up, LAYERS),
    training.find_cross_entropies,
    functools.partial(look_up, training.TRAINING),
    rewrites.simplify_attention,
    fuse_chains,
)
_OPENMP = find_openmp(torch._C.__file__)
# Within `explain`, each graph that runs adds its notes.
LOG: ContextVar[list[Any] | None] = ContextVar("cpukernels.torch.log", default=None)


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile` calls for each graph. A `mode` is Inductor's, and changes nothing."""
    freeze, format = _checked(options or {})
    weights = _detach_weights(module, inputs) if freeze else set()
    keep_whole(module)
    module.recompile()
    return aot_autograd(
        fw_compiler=functools.partial(_compile, weights, format, False),
        bw_compiler=functools.partial(_compile, set(), None, True),
        partition_fn=memory.partition,
        decompositions=training.DECOMPOSITIONS,
    )(module, inputs)


backend.reset = frozen.packed.clear  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it


def _checked(options: Mapping[str, Any]) -> tuple[bool, str | None]:
    if unknown := options.keys() - {"freeze", "weights"}:
        raise ValueError(
            f"cpukernels: the options are 'freeze' and 'weights', got {min(unknown)!r}"
        )
    format = options.get("weights")
    freeze = options.get("freeze", format is not None)
    if not isinstance(freeze, bool):
        raise TypeError(f"cpukernels: freeze must be True or False, got {freeze!r}")
    if format is not None:
        if not freeze:
            raise ValueError("cpukernels: weights are quantised once, so freeze cannot be False")
        ck.explain(ck.quantize, np.zeros((1, 256), np.float32), format)  # which checks the name
    return freeze, format


def _detach_weights(module: GraphModule, inputs: Sequence[Any]) -> set[int]:
    """Find the parameters and buffers among the inputs, and let them need no gradient."""
    graph, found = module.graph, set()
    nodes = graph.find_nodes(op="placeholder")
    for position, (node, x) in enumerate(zip(nodes, inputs, strict=True)):
        is_buffer = isinstance(x, torch.Tensor) and "._buffers[" in _origin(node)
        if is_buffer or isinstance(x, torch.nn.Parameter):
            found.add(position)
            if x.requires_grad:
                with graph.inserting_after(nodes[-1]):
                    detached = graph.call_method("detach", (node,))
                node.replace_all_uses_with(detached, lambda user: user is not detached)  # noqa: B023
    return found


def _origin(node: Node) -> str:
    return getattr(getattr(node, "_dynamo_source", None), "name", "")


def _notes(graph: Graph) -> Iterator[tuple[str, Any]]:
    """For `explain`: where each node runs, and what it is."""
    for node in graph.nodes:
        is_free = is_lazy(node) or is_scalar(node) or node.target is operator.getitem
        if node.op != "call_function" or is_free:
            continue
        if is_constant(node):
            yield "once", node.meta.get("ours", str(node.target))
        elif "ours" in node.meta:
            yield "ours", node.meta["ours"]
        else:
            yield "left", (str(node.target), node.meta.get("left", "we have no operator for it"))


def _compile(
    weights: set[int], format: str | None, is_backward: bool, module: GraphModule, _inputs: Any
) -> Callable[[list[Any]], Any]:
    graph = module.graph
    metadata: Any = None if is_backward else torch._guards.TracingContext.get().fw_metadata
    if weights:
        changed = metadata.mutated_inp_runtime_indices
        nodes = graph.find_nodes(op="placeholder")
        origins = [getattr(node.meta.get("desc"), "idx", None) for node in nodes]
        frozen.mark_constants(
            graph, {i for i, x in enumerate(origins) if x in weights} - {*changed}
        )
    for rewrite in _PASSES:
        rewrite(graph)
        graph.eliminate_dead_code()
    if metadata and len(graph.output_node().args[0]) > metadata.num_forward and not weights:
        memory.choose_lean_algorithms(graph)
    frozen.pack_weights(graph, format)
    notes, program = (
        [*_notes(graph)],
        Program(module, None if is_backward else metadata.num_forward),
    )
    constants = frozen.Constants(module, program.frozen)

    def run(inputs: list[Any]) -> Any:
        if (log := LOG.get()) is not None:
            log.append(notes)
        threads = min(ck.get_num_threads(), torch.get_num_threads())
        with ck.config(threads=threads), borrowed(_OPENMP):
            return program(inputs, constants(inputs))

    run._boxed_call = True  # type: ignore[attr-defined]  # it takes a list, and empties it
    return run
