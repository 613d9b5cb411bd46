"""ONNX Runtime as a peer: a small graph, run on given arrays."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cpukernels.bench.measure.case import peer
from cpukernels.runtime.arrays import Array

# An operator, the names of its inputs, the name of its output, and its attributes.
Node = tuple[str, Sequence[str], str, Mapping[str, Any]]
_OPSET, _IR_VERSION = 20, 9


def onnx_contender(
    nodes: Sequence[Node], inputs: Mapping[str, Array], threads: int
) -> dict[str, Callable[[], Any]]:
    """The contender that computes the last node's output, under its name.

    There is none without ONNX Runtime, or if we are held to a narrower instruction set than the
    machine's, since it cannot be held likewise.
    """
    onnx, runtime = peer("onnx"), peer("onnxruntime")
    if not (onnx and runtime) or "NUMBA_CPU_NAME" in os.environ:
        return {}
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node(op, given, [made], **more) for op, given, made, more in nodes],
        "peer",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(nodes[-1][2])],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return {"onnxruntime": lambda: session.run(None, inputs)[0]}
