"""Three models in plain PyTorch, and a step of their training."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from cpukernels.runtime import results, workspace

Step = Callable[[], float]


class Residual(nn.Module):  # type: ignore[misc]
    """The block of ResNet-18."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            *_convolution(inputs, outputs, 3, stride),
            nn.ReLU(True),
            *_convolution(outputs, outputs, 3),
        )
        self.skip = nn.Sequential(*_convolution(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x: Any) -> Any:
        y = self.path(x)
        y += self.skip(x)
        return y.relu_()


def _convolution(inputs: int, outputs: int, taps: int, stride: int = 1) -> list[Any]:
    return [
        nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def _resnet18() -> tuple[Any, Any, Any]:
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    stem = *_convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model = nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)
    return model, torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.out = heads, nn.Linear(width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Any) -> Any:
        parts = (y.unflatten(2, (self.heads, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, 2))
        y = functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):  # type: ignore[misc]
    """It gives a row of logits for each token."""

    def __init__(self, vocabulary: int, length: int, width: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        blocks = (_Block(width, width // 64) for _ in range(depth))
        self.layers = nn.Sequential(
            *blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary, False)
        )

    def forward(self, ids: Any) -> Any:
        return self.layers(self.tokens(ids) + self.positions).flatten(0, 1)


def _gpt() -> tuple[Any, Any, Any]:
    return Gpt(4096, 256, 256, 4), torch.randint(4096, (8, 256)), torch.randint(4096, (2048,))


def _mlp() -> tuple[Any, Any, Any]:
    layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(*layers), torch.randn(256, 784), torch.randint(10, (256,))


MODELS = {"ResNet-18": _resnet18, "GPT": _gpt, "MLP": _mlp}


def training_step(name: str, how: str) -> Step:
    """A step of SGD that gives its loss, in "eager" mode or through a backend."""
    torch.manual_seed(0)
    model, x, targets = MODELS[name]()
    optimiser = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def loss_of(x: Any) -> Any:
        return functional.cross_entropy(model(x), targets)

    run = loss_of if how == "eager" else torch.compile(loss_of, backend=how)

    def step() -> float:
        (loss := run(x)).backward()
        optimiser.step()
        optimiser.zero_grad()
        return float(loss.detach())

    return step


def peak_bytes(name: str, how: str) -> int:
    """How far a step raises the resident memory on Linux, plus what we keep between steps."""

    def resident(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    step = training_step(name, how)
    step(), step()
    kept = workspace.per_thread.block.array.nbytes + sum(x.nbytes for x in results._spare)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident("VmRSS")
    step()
    return resident("VmHWM") - before + kept
