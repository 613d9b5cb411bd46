"""A chat with SmolLM2, a model of the Llama architecture, on cpukernels.

python -m benchmarks.models.llama "Why is the sky blue?" --format q8_0
python -m benchmarks.models.llama --model smollm2-q4_k_m.gguf
"""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cpukernels as ck
from benchmarks.models.llama_files import open_checkpoint
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.cached import cached_property

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
# The scales of each affine format; a block format has its own.
_GRANULARITY: dict[str, Any] = {"int4": {"block": 32}} | {
    format: {"axis": 0} for format in ("int8", "uint8", "fp8_e4m3", "fp8_e5m2")
}
_PREFILL = 256  # tokens at a time, which bounds the activations' memory


def _stacked(weights: list[Any]) -> Any:
    """Weights of one type, one below the other."""
    if len(weights) == 1:
        return weights[0]
    if not isinstance(weights[0], ck.Quantized):
        return ck.concatenate(weights)
    data, (_, k) = ck.concatenate([each.data for each in weights]), weights[0].shape
    return ck.Quantized.from_blocks(data, weights[0].format, (len(data), k))


class Layer(NamedTuple):
    """Weights that take the same input are stacked, as far as a GGUF's mix of types allows."""

    attention_norm: Array
    qkv: list[ck.Packed]
    output: ck.Packed
    ffn_norm: Array
    gate_up: list[ck.Packed]
    down: ck.Packed


class Room(NamedTuple):
    """The activations, and views of them. All layers, and all steps of decoding, share these."""

    x: Array
    normed: Array
    qkv: Array
    q: Array  # this and the next three are (heads, tokens, head size)
    qk: Array
    kv: Array
    attended: Array
    mixed: Array
    both: Array
    gate: Array
    up: Array
    gated: Array


def _project(x: Array, parts: list[ck.Packed], out: Array) -> None:
    if len(parts) == 1:
        ck.linear(x, parts[0], out=out)
        return
    end = 0
    for part in parts:
        start, end = end, end + part.shape[0]
        ck.linear(x, part, out=out[:, start:end])


class Llama:
    """The network, and the keys and values of the tokens that it has seen.

    `format` is a quantised format, or "float32", that the checkpoint's float weights are put in.
    """

    def __init__(
        self, source: str | Path = DEFAULT, format: str | None = None, context: int = 2048
    ) -> None:
        checkpoint = open_checkpoint(source)
        self.settings, self.interleaved = checkpoint.settings, checkpoint.interleaved
        self._eps, self._base = float(self.settings["eps"]), float(self.settings["rope_base"])
        self._tokenizer = checkpoint.tokenizer

        def packed(*names: str) -> list[ck.Packed]:
            weights = (checkpoint.tensor(name) for name in names)
            runs = itertools.groupby(weights, lambda x: getattr(x, "format", None) or x.dtype.name)
            return [ck.pack_linear(_in_format(_stacked(list(run)), format)) for _, run in runs]

        def vector(name: str) -> Array:
            return ck.convert(checkpoint.tensor(name), np.float32)

        (self.embedding,) = packed("token_embd")
        (self.head,) = packed("output") if "output" in checkpoint.names else [self.embedding]
        self.norm = vector("output_norm")
        self.layers = [
            Layer(
                vector(f"{b}.attn_norm"),
                packed(f"{b}.attn_q", f"{b}.attn_k", f"{b}.attn_v"),
                packed(f"{b}.attn_output")[0],
                vector(f"{b}.ffn_norm"),
                packed(f"{b}.ffn_gate", f"{b}.ffn_up"),
                packed(f"{b}.ffn_down")[0],
            )
            for b in (f"blk.{i}" for i in range(self.settings["layers"]))
        ]
        self.context, self.length = min(context, self.settings["context"]), 0
        self.head_size = self.layers[0].output.shape[1] // self.settings["heads"]
        shape = len(self.layers), 2 * self.settings["kv_heads"], self.context, self.head_size
        self.cache = np.empty(shape, np.float32)  # the heads of the keys, then of the values
        self._room = self._room_for(1)

    def _room_for(self, tokens: int) -> Room:
        heads, kv_heads, wide = (self.settings[x] for x in ("heads", "kv_heads", "hidden"))
        size, model = self.head_size, len(self.norm)
        widths = model, model, (heads + 2 * kv_heads) * size, heads * size, 2 * wide, wide
        x, normed, qkv, mixed, both, gated = (np.empty((tokens, n), np.float32) for n in widths)
        split, attended = (each.reshape(tokens, -1, size).swapaxes(0, 1) for each in (qkv, mixed))
        views = split[:heads], split[:-kv_heads], split[heads:], attended
        return Room(x, normed, qkv, *views, mixed, both, both[:, :wide], both[:, wide:], gated)

    @cached_property
    def tokenizer(self) -> Any:
        return self._tokenizer()

    def hidden(self, tokens: Sequence[int]) -> Array:
        """The last layer's output for tokens that follow those seen so far."""
        count, start, end = len(tokens), self.length, self.length + len(tokens)
        if not start < end <= self.context:
            raise ValueError(f"the model takes 1 to {self.context} tokens, got {end}")
        if count != len(self._room.x):
            self._room = self._room_for(count)
        x, normed, qkv, q, qk, kv, attended, mixed, both, gate, up, gated = self._room
        eps, base, kv_heads = self._eps, self._base, self.settings["kv_heads"]
        positions, seen = np.arange(start, end), self.cache[:, :, :end]
        caches = seen[:, :kv_heads], seen[:, kv_heads:], seen[:, :, start:]
        x[...] = ck.take(self.embedding, tokens, axis=0)
        for layer, k, v, latest in list(zip(self.layers, *caches, strict=True)):
            _project(ck.rms_norm(x, layer.attention_norm, eps=eps, out=normed), layer.qkv, qkv)
            ck.rope(qk, positions, base=base, interleaved=self.interleaved, out=qk)
            latest[...] = kv
            ck.attention(q, k, v, causal=True, out=attended)
            ck.linear(mixed, layer.output, residual=x, out=x)
            _project(ck.rms_norm(x, layer.ffn_norm, eps=eps, out=normed), layer.gate_up, both)
            ck.linear(ck.swiglu(gate, up, out=gated), layer.down, residual=x, out=x)
        self.length = end
        return ck.rms_norm(x, self.norm, eps=eps)

    def logits(self, hidden: Array) -> Array:
        return ck.linear(hidden, self.head)

    def next_logits(self, tokens: Sequence[int]) -> Array:
        """Read some tokens, and score those that may follow."""
        for i in range(0, max(len(tokens), 1), _PREFILL):
            hidden = self.hidden(tokens[i : i + _PREFILL])
        return self.logits(hidden[-1])

    def generate(self, prompt: Sequence[int], count: int, **sampling: Any) -> Iterator[int]:
        """Up to `count` more tokens. `sampling` goes to `ck.sample`; the default is greedy."""
        tokens, sampling = prompt, {"temperature": 0.0} | sampling
        for _ in range(count):
            tokens = [int(ck.sample(self.next_logits(tokens), **sampling))]
            if tokens[0] == self.settings["eos"]:
                return
            yield tokens[0]
            if self.length == self.context:
                return
        self.hidden(tokens)  # so that a later turn follows all of this one

    def reply(self, message: str, count: int = 200, **sampling: Any) -> Iterator[int]:
        """The tokens of the next turn of a chat, in the ChatML form that SmolLM2 was tuned on."""
        before = "" if self.length else f"<|im_start|>system\n{SYSTEM}"
        turn = f"<|im_end|>\n<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n"
        return self.generate(self.tokenizer.encode(before + turn).ids, count, **sampling)

    def perplexity(self, tokens: Sequence[int]) -> float:
        """Of all of a text's tokens but the first."""
        self.length = 0
        return perplexity(self.logits(self.hidden(tokens[:-1])), tokens)


def perplexity(logits: Array, tokens: Sequence[int]) -> float:
    """Row i of `logits` scores token i + 1."""
    chosen = ck.take_along_axis(ck.log_softmax(logits), np.array(tokens[1:])[:, None])
    return math.exp(-ck.mean(chosen))


def _in_format(weight: Any, format: str | None) -> Any:
    if format is None:
        return weight
    if isinstance(weight, ck.Quantized):
        raise ValueError(f"the weights are already quantised, as {weight.format}: give no format")
    if format in ("float32", "float16", "bfloat16"):
        return ck.convert(weight, format)
    return ck.quantize(weight, format, **_GRANULARITY.get(format, {}))


def _print_reply(model: Llama, message: str, count: int, **sampling: Any) -> None:
    from tokenizers.decoders import DecodeStream

    stream, times = DecodeStream(skip_special_tokens=True), []
    for token in model.reply(message, count, **sampling):
        print(stream.step(model.tokenizer, token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    if len(times) > 2:  # the first two may include compiling
        print(f"[{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens a second]", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description="Chat with SmolLM2.")
    parser.add_argument("message", nargs="?", help="without it, each line of the input is one")
    parser.add_argument("--model", default=DEFAULT, help="a name on the hub, a folder or a .gguf")
    parser.add_argument("--format", help="quantise at load: q8_0, q4_0, int8, mxfp4, ...")
    parser.add_argument("--tokens", type=int, default=200, help="the most in a reply")
    parser.add_argument("--context", type=int, default=2048, help="the most in the whole chat")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()
    try:
        model, rng = Llama(args.model, args.format, args.context), np.random.default_rng(args.seed)
        sampling = {"temperature": args.temperature, "top_p": args.top_p, "rng": rng}
        for line in sys.stdin if args.message is None else [args.message]:
            if line.strip():
                _print_reply(model, line.strip(), args.tokens, **sampling)
    except (OSError, ValueError, KeyError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
