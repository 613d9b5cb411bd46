"""A Llama checkpoint under one set of names, from Hugging Face's files or from GGUF."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cpukernels as ck
from benchmarks.models.hub import model_file

# GGUF's names, which are the ones used here, and Hugging Face's.
_TENSORS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_SETTINGS = {
    "layers": ("llama.block_count", "num_hidden_layers"),
    "width": ("llama.embedding_length", "hidden_size"),
    "hidden": ("llama.feed_forward_length", "intermediate_size"),
    "heads": ("llama.attention.head_count", "num_attention_heads"),
    "kv_heads": ("llama.attention.head_count_kv", "num_key_value_heads"),
    "context": ("llama.context_length", "max_position_embeddings"),
    "eps": ("llama.attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    "rope_base": ("llama.rope.freq_base", "rope_theta"),
    "eos": ("tokenizer.ggml.eos_token_id", "eos_token_id"),
}
_NORMAL, _CONTROL = 1, 3  # GGUF's types of token


class Checkpoint(NamedTuple):
    settings: dict[str, Any]  # the keys of `_SETTINGS`
    weights: Mapping[str, Any]
    names: dict[str, str]  # of each tensor in `weights`
    interleaved: bool  # whether RoPE turns neighbouring columns, as GGUF arranges the weights for
    tokenizer: Callable[[], Any]

    def tensor(self, name: str) -> Any:
        return self.weights[self.names.get(name, name)]


def _settings(source: Any, given: Mapping[str, Any], column: int) -> dict[str, Any]:
    if missing := [keys[column] for keys in _SETTINGS.values() if keys[column] not in given]:
        raise ValueError(f"{source} is no Llama model that this runs: it lacks {missing[0]}")
    return {name: given[keys[column]] for name, keys in _SETTINGS.items()}


def _from_hub(source: str | Path) -> Checkpoint:
    config = json.loads(model_file(source, "config.json").read_bytes())
    settings = _settings(source, config, 1)
    if config.get("model_type") != "llama" or config.get("rope_scaling"):
        raise ValueError(f"{source}: only the architecture 'llama', without rope_scaling, is run")
    folder = Path(source).expanduser()
    weights = ck.load_weights(
        folder if folder.is_dir() else model_file(source, "model.safetensors")
    )
    names = _TENSORS | {
        f"blk.{i}.{ours}": f"model.layers.{i}.{theirs}"
        for i in range(settings["layers"])
        for ours, theirs in _LAYER_TENSORS.items()
    }
    names = {ours: f"{theirs}.weight" for ours, theirs in names.items()}

    def tokenizer() -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(model_file(source, "tokenizer.json")))

    return Checkpoint(
        settings, weights, {k: v for k, v in names.items() if v in weights}, False, tokenizer
    )


def _tokenizer_in(path: Path) -> Any:
    from tokenizers import Tokenizer

    given = {k.rpartition(".")[2]: v for k, v in ck.load_weights(path).metadata.items()}
    if given.get("pre") != "smollm":
        raise ValueError(f"{path}: only SmolLM's tokenizer is known, not {given.get('pre')!r}")
    tokens, digits = given["tokens"], {"type": "Digits", "individual_digits": True}
    words = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    vocabulary = {token: i for i, token in enumerate(tokens)}
    description = {  # as in a tokenizer.json
        "version": "1.0",
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, words]},
        "decoder": words,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": given["merges"]},
    }
    tokenizer = Tokenizer.from_str(json.dumps(description))
    kinds = zip(tokens, given["token_type"], strict=True)
    tokenizer.add_special_tokens([token for token, kind in kinds if kind == _CONTROL])
    return tokenizer


def _from_gguf(path: Path) -> Checkpoint:
    weights = ck.load_weights(path)
    settings = _settings(path, weights.metadata, 0)
    if "rope_freqs.weight" in weights or "llama.rope.scaling.factor" in weights.metadata:
        raise ValueError(f"{path}: only models without RoPE scaling are run")
    names = {name.removesuffix(".weight"): name for name in weights}
    return Checkpoint(settings, weights, names, True, lambda: _tokenizer_in(path))


def open_checkpoint(source: str | Path) -> Checkpoint:
    """`source` is a .gguf file, a folder, or a name on the hub."""
    return _from_gguf(Path(source)) if str(source).lower().endswith(".gguf") else _from_hub(source)


def write_gguf(source: str | Path, path: Path, format: str | None = None) -> Path:
    """A SmolLM model as llama.cpp reads it, with matrices in bfloat16 or a GGUF block format."""
    import gguf

    checkpoint, writer = _from_hub(source), gguf.GGUFWriter(path, "llama")
    settings = checkpoint.settings
    for name, (key, _) in _SETTINGS.items():
        (writer.add_float32 if name in ("eps", "rope_base") else writer.add_uint32)(
            key, settings[name]
        )
    described = json.loads(model_file(source, "tokenizer.json").read_bytes())
    vocabulary, special = described["model"]["vocab"], {x["id"] for x in described["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([_CONTROL if i in special else _NORMAL for i in range(len(vocabulary))])
    writer.add_token_merges(described["model"]["merges"])
    for name in checkpoint.names:
        x = checkpoint.tensor(name)
        if name.endswith(("attn_q", "attn_k")):  # put the two rows of each pair side by side
            half = settings["width"] // settings["heads"] // 2
            x = x.reshape(-1, 2, half, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        if x.ndim == 1:
            writer.add_tensor(f"{name}.weight", ck.convert(x, np.float32))
        else:
            data = (
                ck.quantize(x, format).data if format else ck.convert(x, "bfloat16").view(np.uint8)
            )
            kind = gguf.GGMLQuantizationType[(format or "bf16").upper()]
            writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
