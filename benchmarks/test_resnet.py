"""ResNet-18 end to end at batch 1. The peers get the same folded weights."""

from functools import partial

import numpy as np
import pytest

from cpukernels.bench.measure.case import OURS, Case
from cpukernels.tuning.calls import random_array


def in_torch(layers, blocks, head, image, memory_format):
    import torch
    from torch.nn import functional

    def arranged(array):
        return torch.from_numpy(array).contiguous(memory_format=memory_format)

    layers = {name: (arranged(w), torch.from_numpy(b)) for name, (w, b) in layers.items()}
    head, image = [torch.from_numpy(each) for each in head], arranged(image)

    def conv(name, x, stride=1):
        weight, bias = layers[name]
        return functional.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)

    @torch.inference_mode()
    def logits():
        x = functional.max_pool2d(conv("conv1", image, 2).relu_(), 3, 2, 1)
        for name, stride in blocks:
            shortcut = x if stride == 1 else conv(f"{name}.downsample.0", x, stride)
            x = conv(f"{name}.conv1", x, stride).relu_()
            x = conv(f"{name}.conv2", x).add_(shortcut).relu_()
        return functional.linear(x.mean((2, 3)), *head)

    return logits


def in_onnx_runtime(layers, blocks, head, image, threads):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, constants = [], []

    def node(op, *inputs, **attributes):
        names = [x if isinstance(x, str) else f"constant {id(x)}" for x in inputs]
        pairs = zip(inputs, names, strict=True)
        constants.extend(numpy_helper.from_array(x, name) for x, name in pairs if x is not name)
        nodes.append(helper.make_node(op, names, [f"node {len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(name, x, stride=1):
        pad = layers[name][0].shape[-1] // 2
        return node("Conv", x, *layers[name], strides=[stride] * 2, pads=[pad] * 4)

    x = node("Relu", conv("conv1", "image", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name, stride in blocks:
        shortcut = x if stride == 1 else conv(f"{name}.downsample.0", x, stride)
        x = node("Relu", conv(f"{name}.conv1", x, stride))
        x = node("Relu", node("Add", conv(f"{name}.conv2", x), shortcut))
    x = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), *head, transB=1)
    ends = [("image", image.shape), (x, None)]
    first, last = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape)] for n, shape in ends
    )
    graph = helper.make_graph(nodes, "resnet", first, last, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, {"image": image})[0]


@pytest.mark.parametrize("rival", ["torch", "onnxruntime"])
def test_resnet(compare, rival):
    module = pytest.importorskip(rival)
    from benchmarks.models.resnet import DEFAULT, ResNet, folded, read_weights

    model, tensors = ResNet(), read_weights(DEFAULT)
    image = random_array((1, 3, 224, 224), np.float32)
    network = folded(tensors), model.blocks, (tensors["fc.weight"], tensors["fc.bias"]), image

    def prepare(threads):
        ours = {OURS: partial(model.logits, image.transpose(0, 2, 3, 1).copy())}
        if rival == "onnxruntime":
            return ours | {rival: in_onnx_runtime(*network, threads)}
        orders = {"torch": module.contiguous_format, "torch, channels last": module.channels_last}
        return ours | {name: in_torch(*network, order) for name, order in orders.items()}

    compare(Case(f"ResNet-18 against {rival}", "224x224, batch 1", prepare, flops=3_628_000_000))
