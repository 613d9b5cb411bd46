"""Tiny random models from `transformers`, against eager."""

import pytest
import torch

from cpukernels.torch import explain
from tests.pytorch.checks import assert_like, check

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore")]

_ENCODER = {"hidden_size": 32, "intermediate_size": 64}
_ENCODER |= {"num_hidden_layers": 1, "num_attention_heads": 4}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 99}
_BOTH = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
}
_STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
_PATCHES = _ENCODER | {"image_size": 32, "patch_size": 8}
# Each class, the kinds of its inputs, and its configuration.
MODELS = {
    "BertForMaskedLM": ("text mask", _ENCODER | {"vocab_size": 99}),
    "DistilBertModel": ("text", {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 4}),
    "GPT2LMHeadModel": ("text", {"n_embd": 32, "n_layer": 1, "n_head": 4, "vocab_size": 99}),
    "LlamaForCausalLM": ("text mask", _DECODER),
    "Gemma2ForCausalLM": ("text", _DECODER | {"sliding_window": 4, "attn_implementation": "eager"}),
    "MixtralForCausalLM": ("text", _DECODER | {"num_local_experts": 4}),
    "T5Model": ("text reply", {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1}),
    "ResNetForImageClassification": ("image", _STAGES | {"embedding_size": 8}),
    "MobileNetV1Model": ("image", {"depth_multiplier": 0.25, "initializer_range": 0.3}),
    "ConvNextV2Model": ("image", _STAGES | {"num_stages": 2}),
    "Dinov2Model": ("image", _PATCHES | {"image_size": 48}),
    "SwinModel": ("image", {"embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}),
    "SegformerForSemanticSegmentation": (
        "image",
        _STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]},
    ),
    "WhisperModel": ("spectrum reply", _BOTH | {"max_source_positions": 20}),
    "Wav2Vec2Model": (
        "sound",
        _ENCODER | {"conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3]},
    ),
    "SpeechT5HifiGan": (
        "frames",
        {"upsample_initial_channel": 16, "upsample_rates": [4], "upsample_kernel_sizes": [8]}
        | {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3]]},
    ),
}
_INPUTS = {
    "text": lambda: ("input_ids", torch.randint(3, 99, (2, 9))),
    "mask": lambda: ("attention_mask", (torch.arange(9) < torch.tensor([[9], [6]])).long()),
    "reply": lambda: ("decoder_input_ids", torch.randint(3, 99, (2, 5))),
    "image": lambda: ("pixel_values", torch.randn(2, 3, 32, 32)),
    "spectrum": lambda: ("input_features", torch.randn(2, 80, 40)),
    "sound": lambda: ("input_values", torch.randn(2, 400)),
    "frames": lambda: ("spectrogram", torch.randn(2, 12, 80)),
}
_HEAVY = "convolution", "aten.mm", "addmm", "bmm", "attention", "softmax", "layer_norm", "pool"


def tiny(name):
    kind, (kinds, sizes) = getattr(pytest.importorskip("transformers"), name), MODELS[name]
    model = kind(kind.config_class(**sizes)).eval()
    for each in model.parameters():  # biases of 0 and weights of 1 would hide their loss
        each.data += 0.05 * torch.randn_like(each)
    return model, dict(_INPUTS[each]() for each in kinds.split())


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_results_are_eagers_and_the_heavy_work_is_ours(name, freeze):
    model, inputs = tiny(name)
    found = check(model, options={"freeze": freeze}, tolerance=1e-4, **inputs)
    assert found.ours
    assert not [op for op, _ in found.left if any(each in op for each in _HEAVY)]


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "ResNetForImageClassification"])
def test_bfloat16(name):
    model, inputs = tiny(name)
    inputs = {key: x.bfloat16() if x.is_floating_point() else x for key, x in inputs.items()}
    assert check(model.bfloat16(), options={"freeze": True}, tolerance=4e-2, **inputs).ours


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_a_cache(cache):
    model, inputs = tiny("LlamaForCausalLM")
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    expected = model.generate(**inputs, **options)
    model.compile(backend="cpukernels", options={"freeze": True})
    ours = model.generate(**inputs, **options)
    assert_like((ours.sequences, ours.logits), (expected.sequences, expected.logits), 1e-4)
    with torch.no_grad():
        assert explain(model, **inputs).ours["attention"] == 1
