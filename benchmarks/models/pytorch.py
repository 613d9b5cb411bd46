"""Models from `transformers`, unchanged, for the `torch.compile` backend."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_IMAGE, _TEXT = {"pixel_values": (3, 224, 224)}, {"input_ids": (128,)}
# A class, its weights on the hub or else its default configuration, and the shapes of one item.
MODELS: dict[str, tuple[str, str | None, dict[str, Any]]] = {
    "ResNet-50": ("ResNetForImageClassification", "microsoft/resnet-50", _IMAGE),
    "MobileNetV2": ("MobileNetV2ForImageClassification", None, _IMAGE),
    "ConvNeXt-T": ("ConvNextForImageClassification", None, _IMAGE),
    "DINOv2-S": ("Dinov2Model", "facebook/dinov2-small", _IMAGE),
    "DistilBERT": ("DistilBertModel", "distilbert/distilbert-base-uncased", _TEXT),
    "Whisper-tiny": (
        "WhisperModel",
        "openai/whisper-tiny",
        {"input_features": (80, 3000), "decoder_input_ids": (16,)},
    ),
    "SmolLM2": ("LlamaForCausalLM", SMOLLM2, _TEXT),
}


def load(name: str, batch: int) -> tuple[Any, dict[str, Any]]:
    """A float32 model, and its arguments."""
    kind, source, shapes = MODELS[name]
    torch.manual_seed(0)
    inputs = {
        key: torch.randint(999, (batch, *x)) if key.endswith("ids") else torch.randn(batch, *x)
        for key, x in shapes.items()
    }
    cls = getattr(transformers, kind)
    if source:
        return cls.from_pretrained(source, dtype=torch.float32).eval(), inputs
    model = cls(cls.config_class()).train()
    for each in model.modules():
        if isinstance(each, torch.nn.BatchNorm2d):
            each.momentum = 1.0
    with torch.no_grad():  # fit the batch norms, or the activations would fade into subnormals
        model(**inputs)
    return model.eval(), inputs


def first_output(model: Any, inputs: dict[str, Any], how: str) -> Callable[[], Any]:
    """Call a model once, as "eager", "inductor", which is frozen, "frozen" or "default"."""
    if how == "inductor":
        model = torch.compile(model)
    elif how != "eager":
        model = torch.compile(model, backend="cpukernels", options={"freeze": how == "frozen"})

    def call() -> Any:
        with torch.no_grad():
            return model(**inputs)[0]

    with torch._inductor.config.patch(freezing=how == "inductor"):
        call()
    return call


def first_result(name: str, how: str) -> float:
    """The seconds from the call of `torch.compile` to a model's first result."""
    loaded, start = load(name, 1), time.perf_counter()
    first_output(*loaded, how)
    return time.perf_counter() - start
