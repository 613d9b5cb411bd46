"""GPT-2 on cpukernels, with a KV cache.

python -m benchmarks.models.gpt2 "The history of matrix multiplication" --tokens 40
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import cpukernels as ck
from benchmarks.models.hub import model_file
from cpukernels.runtime.arrays import Array

DEFAULT = "openai-community/gpt2"


def read_weights(source: str | Path) -> dict[str, Array]:
    """The checkpoint's tensors. Those saved with their language-model head carry a prefix."""
    tensors = load_file(model_file(source, "model.safetensors"))
    return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}


class GPT2:
    """The network, and the keys and values of the tokens that it has seen."""

    def __init__(self, source: str | Path = DEFAULT) -> None:
        self.config = json.loads(model_file(source, "config.json").read_bytes())
        self.tokenizer = Tokenizer.from_file(str(model_file(source, "tokenizer.json")))
        self.weights: dict[str, Any] = {  # the matrices are stored as (in, out)
            name: ck.pack_linear(tensor.T) if ".c_" in name and tensor.ndim == 2 else tensor
            for name, tensor in read_weights(source).items()
        }
        self.embedding = ck.pack_linear(self.weights.pop("wte.weight"))  # also the output layer
        self.heads, self.context = self.config["n_head"], self.config["n_positions"]
        shape = self.heads, self.context, self.config["n_embd"] // self.heads
        self.cache = np.empty((self.config["n_layer"], 2, *shape), np.float32)
        self.length = 0

    def _linear(self, name: str, x: Array, **finish: Any) -> Array:
        return ck.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], **finish)

    def _norm(self, name: str, x: Array) -> Array:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return ck.layer_norm(x, weight, bias, eps=self.config["layer_norm_epsilon"])

    def _attend(self, layer: int, x: Array) -> Array:
        count, cache = len(x), self.cache[layer, :, :, : self.length + len(x)]
        qkv = self._linear(f"h.{layer}.attn.c_attn", x).reshape(count, 3, self.heads, -1)
        cache[:, :, self.length :] = qkv[:, 1:].transpose(1, 2, 0, 3)
        mixed = np.empty_like(x)
        by_head = mixed.reshape(count, self.heads, -1).swapaxes(0, 1)
        ck.attention(qkv[:, 0].swapaxes(0, 1), cache[0], cache[1], causal=True, out=by_head)
        return mixed

    def hidden(self, tokens: Sequence[int]) -> Array:
        """The last layer's output for tokens that follow those seen so far."""
        end = self.length + len(tokens)
        if not self.length < end <= self.context:
            raise ValueError(f"GPT-2 takes 1 to {self.context} tokens, got {end}")
        positions = self.weights["wpe.weight"][self.length : end]
        x = ck.add(ck.take(self.embedding, tokens, axis=0), positions)
        for layer in range(len(self.cache)):
            h = f"h.{layer}"
            mixed = self._attend(layer, self._norm(f"{h}.ln_1", x))
            self._linear(f"{h}.attn.c_proj", mixed, residual=x, out=x)
            wide = self._linear(f"{h}.mlp.c_fc", self._norm(f"{h}.ln_2", x), activation="gelu_tanh")
            self._linear(f"{h}.mlp.c_proj", wide, residual=x, out=x)
        self.length = end
        return self._norm("ln_f", x)

    def logits(self, hidden: Array) -> Array:
        return ck.linear(hidden, self.embedding)

    def generate(self, prompt: Sequence[int], count: int, **sampling: Any) -> Iterator[int]:
        """Up to `count` tokens. `sampling` goes to `ck.sample`; the default is greedy."""
        self.length, tokens, sampling = 0, prompt, {"temperature": 0.0} | sampling
        for _ in range(count):
            tokens = [int(ck.sample(self.logits(self.hidden(tokens)[-1]), **sampling))]
            if tokens[0] == self.config["eos_token_id"]:
                return
            yield tokens[0]
            if self.length == self.context:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text with GPT-2.")
    parser.add_argument("prompt", nargs="?", default="The history of matrix multiplication")
    parser.add_argument("--model", default=DEFAULT, help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()
    try:
        model, rng = GPT2(args.model), np.random.default_rng(args.seed)
        prompt = model.tokenizer.encode(args.prompt).ids or [model.config["bos_token_id"]]
        sampling = {"temperature": args.temperature, "top_p": args.top_p, "rng": rng}
        made = [(x, time.perf_counter()) for x in model.generate(prompt, args.tokens, **sampling)]
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    print(args.prompt + model.tokenizer.decode([token for token, _ in made]))
    if len(made) > 2:  # the first two may include compiling
        print(f"\n{(len(made) - 2) / (made[-1][1] - made[1][1]):.1f} tokens a second")


if __name__ == "__main__":
    main()
