"""Unchanged models from `transformers` through `torch.compile`, against eager and Inductor."""

import math
import statistics
import time
from functools import partial
from pathlib import Path

import pytest

from cpukernels.bench.measure.case import OURS, Case, everyone_on, measure
from tests.support.checks import run_python

NAMES = "ResNet-50 MobileNetV2 ConvNeXt-T DINOv2-S DistilBERT Whisper-tiny SmolLM2".split()  # noqa: SIM905
PASSAGE = Path(__file__).with_name("models").joinpath("passage.txt").read_text("utf-8")


@pytest.fixture
def zoo():
    pytest.importorskip("transformers")
    from benchmarks.models import pytorch

    pytorch.torch.compiler.reset()
    return pytorch


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("name", NAMES)
def test_models(zoo, note, pytestconfig, threads, name, batch):
    """One race gives both ratios: frozen against the better peer, and not frozen against eager."""
    model, inputs = zoo.load(name, batch)
    with everyone_on(threads):  # Inductor compiles the number of threads in
        ways = {OURS: "frozen"} | {how: how for how in ("default", "eager", "inductor")}
        contenders = {key: zoo.first_output(model, inputs, how) for key, how in ways.items()}
    case = Case("torch.compile", name, lambda _: contenders, tolerance=1e-3)
    times = measure(case, contenders, threads, pytestconfig.getoption("rounds")).timings
    frozen = min(times[peer].over(times[OURS]) for peer in ("eager", "inductor"))
    each = ", ".join(f"{ways[key]} {1e3 * x.seconds:.0f}" for key, x in times.items())
    ratios = f"frozen {frozen:.2f}, not frozen {times['eager'].over(times['default']):.2f}"
    note(f"{name}, batch {batch}, threads={threads}: {ratios} (ms: {each})")


def test_generate(zoo, note, pytestconfig, threads):
    """32 tokens after a prompt of 32. The texts may part, so the perplexities are compared."""
    torch, tokenizer = zoo.torch, zoo.transformers.AutoTokenizer.from_pretrained(zoo.SMOLLM2)
    tokens = tokenizer(PASSAGE, return_tensors="pt").input_ids[:, :512]
    models = {key: zoo.load("SmolLM2", 1)[0] for key in (OURS, "eager")}
    models[OURS].compile(backend="cpukernels", options={"weights": "q8_0"})

    def generate(model):
        made = model.generate(tokens[:, :32], do_sample=False, min_new_tokens=32, max_new_tokens=32)
        return made.shape

    contenders = {key: partial(generate, model) for key, model in models.items()}
    case = Case("torch.compile", "generate", lambda _: contenders)
    found = measure(case, contenders, threads, pytestconfig.getoption("rounds"))
    with torch.no_grad():
        ours, eager = (math.exp(x(tokens, labels=tokens).loss) for x in models.values())
    note(
        f"SmolLM2 generates with q8_0, threads={threads}: {found.ratio:.2f} times eager"
        f" ({found.timings[OURS].seconds:.2f} s); perplexity {ours:.2f}, and eager's {eager:.2f}"
    )


@pytest.mark.parametrize("name", NAMES)
def test_time_to_the_first_result(zoo, note, tmp_path, name):
    """In new processes with empty caches. Ours counts only if a wheel has brought its kernels."""
    folders = {"CPUKERNELS_CACHE_DIR": tmp_path / "a", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "b"}
    script = "from benchmarks.models.pytorch import first_result; print(first_result(%r, %r))"
    ours, theirs = (
        float(run_python(script % (name, how), **folders)) for how in ("frozen", "inductor")
    )
    note(f"{name}, first result: {ours:.1f} s, and Inductor's {theirs:.1f} s")


@pytest.mark.parametrize("rows", [128, 512])
def test_alternating_with_pytorchs_operators(zoo, note, threads, rows):
    """A graph in which every other operator is PyTorch's, against each half of it alone."""
    torch = zoo.torch
    layer, x = torch.nn.Linear(512, 512), torch.randn(rows, 512)

    def chain(*steps):
        def run(y):
            for step in steps * 20:
                y = step(y)
            return y

        return partial(torch.compile(run, backend="cpukernels", options={"freeze": True}), x)

    def seconds(call):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    calls = chain(layer, torch.atan), chain(layer), chain(torch.atan)
    with everyone_on(threads), torch.no_grad():
        turns = [[*map(seconds, calls)] for _ in range(21)][1:]
    ratio = statistics.median(both / (ours + theirs) for both, ours, theirs in turns)
    note(f"Alternating on {rows} rows, threads={threads}: {ratio:.2f} of the two halves' time")
