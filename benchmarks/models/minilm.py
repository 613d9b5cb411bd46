"""Sentence embeddings from all-MiniLM-L6-v2, a small BERT, on cpukernels.

python -m benchmarks.models.minilm "A cat sits outside." "The kitten is in the garden." "Buy bonds."
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import cpukernels as ck
from benchmarks.models.hub import model_file
from cpukernels.runtime.arrays import Array

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
ONNX = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"  # the same network, exported
_LONGEST = 256  # tokens; its sentence_bert_config.json cuts texts there


class MiniLM:
    """The encoder, followed by a mean over each text's tokens."""

    def __init__(self, source: str | Path = DEFAULT) -> None:
        self.config = json.loads(model_file(source, "config.json").read_bytes())
        self.tokenizer = Tokenizer.from_file(str(model_file(source, "tokenizer.json")))
        self.tokenizer.enable_padding(pad_id=self.config["pad_token_id"])  # to a batch's longest
        self.tokenizer.enable_truncation(_LONGEST)
        self.weights: dict[str, Any] = load_file(model_file(source, "model.safetensors"))
        self.layers = [f"encoder.layer.{i}" for i in range(self.config["num_hidden_layers"])]
        for layer in self.layers:  # one product gives the queries, keys and values
            for kind in ("weight", "bias"):
                names = (f"{layer}.attention.self.{x}.{kind}" for x in ("query", "key", "value"))
                joined = np.concatenate([self.weights.pop(name) for name in names])
                self.weights[f"{layer}.attention.qkv.{kind}"] = joined
        for name, tensor in self.weights.items():
            if name.startswith("encoder.") and tensor.ndim == 2:
                self.weights[name] = ck.pack_linear(tensor)
        words, places, kinds = (
            self.weights[f"embeddings.{x}_embeddings.weight"]
            for x in ("word", "position", "token_type")
        )
        self.words, self.places = words, ck.add(places, kinds[0])  # every token is of type 0

    def _linear(self, name: str, x: Array, **finish: Any) -> Array:
        return ck.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], **finish)

    def _norm_in_place(self, name: str, x: Array) -> None:
        weight, bias = (self.weights[f"{name}.LayerNorm.{kind}"] for kind in ("weight", "bias"))
        ck.layer_norm(x, weight, bias, eps=self.config["layer_norm_eps"], out=x)

    def _attend(self, layer: str, x: Array, real: Array) -> Array:
        by_head = *x.shape[:2], self.config["num_attention_heads"], -1
        qkv, mixed = self._linear(f"{layer}.attention.qkv", x), np.empty_like(x)
        q, k, v, out = (y.reshape(by_head).swapaxes(1, 2) for y in (*np.split(qkv, 3, -1), mixed))
        ck.attention(q, k, v, mask=real[:, None, None], out=out)
        return mixed

    def tokenize(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """A padded batch of tokens, and which of them are real; both (texts, length)."""
        encoded = self.tokenizer.encode_batch(list(texts))
        real = np.array([each.attention_mask for each in encoded], bool)
        return np.array([each.ids for each in encoded]), real

    def hidden(self, tokens: Array, real: Array) -> Array:
        """The last layer's output, (texts, length, width)."""
        x = ck.take(self.words, tokens, axis=0)
        self._norm_in_place("embeddings", ck.add(x, self.places[: x.shape[1]], out=x))
        for layer in self.layers:
            mixed = self._attend(layer, x, real)
            self._linear(f"{layer}.attention.output.dense", mixed, residual=x, out=x)
            self._norm_in_place(f"{layer}.attention.output", x)
            wide = self._linear(f"{layer}.intermediate.dense", x, activation="gelu")
            self._linear(f"{layer}.output.dense", wide, residual=x, out=x)
            self._norm_in_place(f"{layer}.output", x)
        return x

    def embed(self, tokens: Array, real: Array) -> Array:
        """A vector of length 1 for each text, along the mean of its real tokens' outputs."""
        total = ck.matmul(real[:, None].astype(np.float32), self.hidden(tokens, real))[:, 0]
        return ck.multiply(ck.rms_norm(total, eps=1e-12), total.shape[-1] ** -0.5)


def embed_with_onnx(session: Any, tokens: Array, real: Array) -> Array:
    """`MiniLM.embed`, by an ONNX Runtime session of the `ONNX` model."""
    feed = {"input_ids": tokens, "attention_mask": real, "token_type_ids": np.zeros_like(tokens)}
    (hidden,) = session.run(None, {name: x.astype(np.int64) for name, x in feed.items()})
    total = (real[:, None].astype(np.float32) @ hidden)[:, 0]
    return total / np.linalg.norm(total, axis=-1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print how alike texts are to the first one.")
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--model", default=DEFAULT, help="a name on the hub, or a folder")
    args = parser.parse_args()
    try:
        model = MiniLM(args.model)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    embeddings = model.embed(*model.tokenize(args.texts))
    for cosine, text in zip(ck.matmul(embeddings, embeddings[0]), args.texts, strict=True):
        print(f"{cosine:6.3f}  {text}")


if __name__ == "__main__":
    main()
