"""The pretrained models' programs against `transformers`, at tiny sizes and with random weights."""

from pathlib import Path

import checkpoints
import pytest
import torch
import transformers
from generate import generate

import shapescript

PROGRAMS = Path(checkpoints.__file__).parent
# The sizes as the program names them, the model's class, and the same sizes as its configuration names them.
TINY = {
    "gpt2": (
        {"Vocabulary": 53, "Context": 23, "Width": 24, "Heads": 3, "Layers": 2},
        transformers.GPT2LMHeadModel,
        {"vocab_size": 53, "n_positions": 23, "n_embd": 24, "n_head": 3, "n_layer": 2},
    ),
    "llama": (
        {"Vocabulary": 53, "Width": 36, "Hidden": 41, "Layers": 2, "Heads": 2, "Group": 3},
        transformers.LlamaForCausalLM,
        {
            "vocab_size": 53,
            "hidden_size": 36,
            "intermediate_size": 41,
            "num_hidden_layers": 2,
            "num_key_value_heads": 2,
            "num_attention_heads": 6,
            "rms_norm_eps": 1e-5,
            "rope_theta": 100_000.0,
            "tie_word_embeddings": True,
        },
    ),
    "resnet": (
        {"Width": 2, "Classes": 7},
        transformers.ResNetForImageClassification,
        {"embedding_size": 2, "hidden_sizes": [8, 16, 32, 64], "num_labels": 7},
    ),
    "vit": (
        {"Side": 12, "Patch": 4, "Width": 24, "Hidden": 41, "Heads": 3, "Layers": 2, "Classes": 7},
        transformers.ViTForImageClassification,
        {
            "image_size": 12,
            "patch_size": 4,
            "hidden_size": 24,
            "intermediate_size": 41,
            "num_attention_heads": 3,
            "num_hidden_layers": 2,
            "num_labels": 7,
        },
    ),
}
compiled = pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def twins(name, backend, folder):
    """The program, its weights as loaded from a checkpoint, and the original in f32."""
    define, class_, config = TINY[name]
    original = class_(class_.config_class(**config, bos_token_id=0, eos_token_id=0)).eval()
    for parameter in original.parameters():  # Biases and gains too, and at values that bf16 holds exactly.
        parameter.copy_((torch.randn_like(parameter) / 3).bfloat16())
    (original.transformer if name == "gpt2" else original).save_pretrained(folder)
    program = shapescript.load(PROGRAMS / f"{name}.ss", define=define, backend=backend)
    return program, shapescript.load_weights(folder / "model.safetensors", program.Model), original


def assert_close(got, want):
    assert got.shape == want.shape
    assert (got - want).norm() <= 1e-5 * want.norm()


@compiled
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.sampled
def test_a_decoder_scores_every_position(name, backend, tmp_path):
    program, weights, original = twins(name, backend, tmp_path)
    for shape in ((2, 19), (1, 1)):
        ids = torch.randint(53, shape)
        assert_close(program.logits(ids, weights), original(ids).logits)


@compiled
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.sampled
def test_the_cache_stands_for_the_tokens_before(name, backend, tmp_path):
    program, weights, original = twins(name, backend, tmp_path)
    ids = torch.randint(53, (2, 9))
    want = original(ids).logits
    # What has not been written must never be read.
    keys, values = (torch.full((2, 2, program.Heads, 11, program.Head), torch.nan) for _ in range(2))
    for start, stop in ((0, 5), (5, 6), (6, 9)):
        got = program.advance(ids[:, start:stop], start, weights, program.Cache(keys=keys, values=values))
        assert_close(got, want[:, stop - 1])
    with pytest.raises(shapescript.DomainError, match="the slice 9:12 does not fit an axis of size 11"):
        program.advance(ids[:, :3], 9, weights, program.Cache(keys=keys, values=values))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generated_tokens_are_the_likeliest(name, tmp_path):
    program, weights, original = twins(name, "native", tmp_path)
    prompt = torch.randint(53, (3, 4))
    new = torch.stack(list(generate(program, weights, prompt, 12)), 1)
    assert torch.equal(new, original(torch.cat([prompt, new], 1)).logits[:, 3:-1].argmax(2))


def test_llama_keeps_its_weights_in_bf16(tmp_path):
    _, weights, _ = twins("llama", "native", tmp_path)
    assert {parameter.dtype for parameter in weights.parameters()} == {torch.bfloat16}


@compiled
def test_vit_scores_images(backend, tmp_path):
    program, weights, original = twins("vit", backend, tmp_path)
    images = torch.rand(3, 3, 12, 12) * 2 - 1
    assert_close(program.logits(images, weights), original(images).logits)


@pytest.mark.long
def test_resnet_scores_images_of_any_size(tmp_path):
    program, weights, original = twins("resnet", "native", tmp_path)
    for images in (torch.randn(2, 3, 45, 70), torch.randn(1, 3, 9, 9)):
        assert_close(program.logits(images, weights), original(images).logits)
