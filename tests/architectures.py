"""Tiny versions of published architectures, with random weights, and inputs for them at any batch and length."""

import torch
import transformers as t

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def _ids(b, n):
    return torch.randint(3, 50, (b, n))


def padded(b, n):
    mask = torch.ones(b, n, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": _ids(b, n), "attention_mask": mask}


# Each name has what makes the model, and what makes its keyword arguments.
ARCHITECTURES = {
    "bert": (lambda: t.BertModel(t.BertConfig(vocab_size=50, max_position_embeddings=40, **_SIZES)), padded),
    "gpt2": (
        lambda: t.GPT2LMHeadModel(
            t.GPT2Config(vocab_size=50, n_positions=40, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2)
        ),
        lambda b, n: {"input_ids": _ids(b, n), "use_cache": False},
    ),
    "llama": (
        lambda: t.LlamaForCausalLM(t.LlamaConfig(vocab_size=50, num_key_value_heads=1, **_SIZES)),
        lambda b, n: {"input_ids": _ids(b, n), "use_cache": False},
    ),
    "t5": (
        lambda: t.T5ForConditionalGeneration(
            t.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
        ),
        lambda b, n: padded(b, n) | {"decoder_input_ids": _ids(b, n - 2), "use_cache": False},
    ),
    "whisper": (
        lambda: t.WhisperForConditionalGeneration(
            t.WhisperConfig(
                vocab_size=50,
                num_mel_bins=6,
                d_model=16,
                encoder_layers=1,
                decoder_layers=1,
                encoder_attention_heads=2,
                decoder_attention_heads=2,
                encoder_ffn_dim=24,
                decoder_ffn_dim=24,
                max_source_positions=10,
                max_target_positions=40,
                pad_token_id=0,
                bos_token_id=1,
                eos_token_id=2,
                decoder_start_token_id=1,
            )
        ),
        lambda b, n: {"input_features": torch.randn(b, 6, 20), "decoder_input_ids": _ids(b, n), "use_cache": False},
    ),
    "vit": (
        lambda: t.ViTForImageClassification(t.ViTConfig(image_size=12, patch_size=4, **_SIZES)),
        lambda b, n: {"pixel_values": torch.randn(b, 3, 12, 12)},
    ),
    "resnet": (
        lambda: t.ResNetForImageClassification(t.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])),
        lambda b, n: {"pixel_values": torch.randn(b, 3, 24, 24)},
    ),
}


def build(name):
    torch.manual_seed(0)
    make, inputs = ARCHITECTURES[name]
    return make().eval(), inputs
