"""SmolLM2 beside llama.cpp, on the same files. To build it: docs/operators/low-precision.md."""

import ctypes
import functools
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cpukernels as ck
from benchmarks.models.llama import DEFAULT, Llama, perplexity
from benchmarks.models.llama_files import write_gguf
from cpukernels.bench.measure.case import OURS, Case
from cpukernels.runtime.launch import _launch
from cpukernels.runtime.objects import Builtin, call_object, data_of, items_of
from cpukernels.simd import address_of, span_at, stack
from cpukernels.simd.calls import call_c
from cpukernels.tuning.timing import race
from tests.support.checks import run_python

KINDS = ("Q8_0", "Q4_0", "Q4_K_M", "BF16", "Q2_K", "Q3_K_M", "IQ4_NL", "IQ4_XS")
PASSAGE = (Path(__file__).parent / "models" / "passage.txt").read_text()
PROMPT, DECODED = 128, 8  # tokens
MONOTONIC = getattr(time, "CLOCK_MONOTONIC", 0)


@pytest.fixture(scope="session")
def llama_cpp():
    return pytest.importorskip("llama_cpp", reason="llama-cpp-python is an optional peer")


@pytest.fixture(scope="session")
def gguf_file(llama_cpp, tmp_path_factory):
    """The model as llama.cpp quantises it."""
    folder = tmp_path_factory.mktemp("gguf")

    @functools.cache
    def made(kind):
        path = folder / f"{kind}.gguf"
        if kind == "BF16":
            return write_gguf(DEFAULT, path)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        assert not llama_cpp.llama_model_quantize(
            bytes(made("BF16")), bytes(path), ctypes.byref(options)
        )
        return path

    return made


@pytest.fixture(scope="session")
def tokens():
    return Llama(context=1).tokenizer.encode(PASSAGE).ids[:512]


def stepper(read, tokens, phase):
    """`read(start, tokens)` gives the next logits. Decoding follows a prompt that is read once."""
    read(0, tokens[:PROMPT])
    if phase == "prefill":
        return lambda: read(0, tokens[:PROMPT])
    return lambda: [read(i, tokens[i : i + 1]) for i in range(PROMPT, PROMPT + DECODED)][-1]


def our_reader(model):
    def read(start, tokens):
        model.length = start
        return model.next_logits(tokens)

    return read


def their_reader(llama_cpp, path, threads, flash):
    options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash}
    model = llama_cpp.Llama(str(path), n_ctx=256, verbose=False, **options)

    def read(start, tokens):
        model.n_tokens = start
        model.eval(tokens)
        return np.ctypeslib.as_array(
            llama_cpp.llama_get_logits_ith(model.ctx, -1), [model.n_vocab()]
        )

    return read


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_speed(compare, llama_cpp, gguf_file, tokens, phase, kind):
    def prepare(threads):
        readers = {
            OURS: our_reader(Llama(gguf_file(kind), context=256)),
            "llama.cpp": their_reader(llama_cpp, gguf_file(kind), threads, flash=False),
            "llama.cpp, flash": their_reader(llama_cpp, gguf_file(kind), threads, flash=True),
        }
        return {name: stepper(read, tokens, phase) for name, read in readers.items()}

    count = PROMPT if phase == "prefill" else DECODED
    compare(Case(f"SmolLM2 {phase}, {count} tokens", kind, prepare, tolerance=0.1))


@pytest.mark.parametrize("kind", KINDS)
def test_perplexity_beside_llama_cpp(note, llama_cpp, gguf_file, tokens, kind):
    peer = llama_cpp.Llama(str(gguf_file(kind)), n_ctx=512, logits_all=True, verbose=False)
    peer.eval(tokens[:-1])
    theirs = perplexity(peer.scores[: len(tokens) - 1], tokens)
    ours = Llama(gguf_file(kind)).perplexity(tokens)
    note(f"SmolLM2 perplexity, {kind} file: ours {ours:.2f}, llama.cpp {theirs:.2f}")
    assert ours == pytest.approx(theirs, rel=0.02)


def test_perplexity_of_each_format(note, tokens):
    formats = "float32 q8_0 int8 uint8 fp8_e4m3 mxfp8 q5_1 q5_0 fp8_e5m2 q4_1 q4_0 int4 mxfp4"
    found = {format: Llama(format=format).perplexity(tokens) for format in formats.split()}
    note("SmolLM2 perplexity: " + ", ".join(f"{name} {x:.2f}" for name, x in found.items()))
    assert found["q8_0"] == pytest.approx(found["float32"], rel=0.01)
    assert max(found.values()) < 2.5 * found["float32"]  # mxfp4 about doubles it


@Builtin
def _timed(state, arrays, count):
    """Adds a launch's nanoseconds to a total. Python would add as much as it measures."""
    launch, total, clock = items_of(state)[0], items_of(state)[1], stack("int64", 4)
    call_c("clock_gettime", MONOTONIC, address_of(clock))
    result = call_object(launch, arrays, count)
    call_c("clock_gettime", MONOTONIC, address_of(clock + 2))
    span_at(data_of(total, 0), "int64")[0] += (clock[2] - clock[0]) * 10**9 + clock[3] - clock[1]
    return result


@pytest.mark.skipif(not hasattr(time, "CLOCK_MONOTONIC"), reason="it reads the POSIX clock")
@pytest.mark.parametrize("format", ["q8_0", "q4_0", "bfloat16"])
def test_time_outside_kernels(note, monkeypatch, tokens, threads, format):
    """The model's Python, the operators' checks, and dispatch."""
    inside, shares, bind = np.zeros(1, np.int64), [], _launch.bind

    def decode():
        start, inside[0] = time.perf_counter_ns(), 0
        model.next_logits(tokens[:1])  # at a length that attention has not seen
        shares.append(1 - inside[0] / (time.perf_counter_ns() - start))

    timed = SimpleNamespace(bind=lambda *state: _timed.bind(bind(*state), inside))
    monkeypatch.setattr("cpukernels.runtime.launch._launch", timed)
    with ck.config(threads=threads, workspace_limit=id(inside)):  # a setting that no plan has yet
        model = Llama(format=format)
        for part in (tokens[:PROMPT], tokens[:1]):
            model.next_logits(part)
        race({OURS: decode})
    note(f"SmolLM2 {format}, threads={threads}: {np.median(shares):.1%} is outside kernels")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("kind", KINDS[:3])
def test_peak_memory(note, gguf_file, kind):
    script = f"""
        import re, gguf, ml_dtypes, numpy as np, cpukernels as ck
        from benchmarks.models.llama import Llama
        def peak():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        ck.add(np.ones(1), 1)
        interpreter = peak()
        model = Llama({str(gguf_file(kind))!r}, context=256)
        list(model.generate(range({PROMPT}), {DECODED}))
        print(peak() - interpreter - model.cache.nbytes)
    """
    run_python(script)  # so that the compiler's own memory does not count
    share = int(run_python(script)) / gguf_file(kind).stat().st_size
    note(f"SmolLM2 peak memory, {kind}: {share:.2f} times the file")
