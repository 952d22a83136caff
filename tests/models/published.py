"""The examples against `transformers`, with the published weights. `make test-models` runs this, and CI does not."""

import json
import subprocess
import sys
from pathlib import Path

import checkpoints
import pytest
import torch
from classify import read_image
from generate import generate
from PIL import Image, ImageDraw
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoTokenizer,
    ConvNextImageProcessorPil,
    ViTImageProcessorPil,
)

EXAMPLES = Path(checkpoints.__file__).parent
PROMPT = "The lighthouse keeper climbed the stairs, and"


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def error(got, want):
    assert got.shape == want.shape
    return float((got.float() - want).norm() / want.norm())


def output_of(script, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / script, *arguments], text=True)


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_a_decoder_agrees_with_the_original_in_f32(name):
    folder = checkpoints.download(name)
    program, weights = checkpoints.load(name, folder)
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt").input_ids
    text = original.generate(prompt, max_new_tokens=50, do_sample=False, eos_token_id=None)
    assert [int(token) for token in generate(program, weights, prompt, 50)] == text[0, prompt.shape[1] :].tolist()
    for ids in (text[:, :1], text, text.repeat(2, 4)):
        assert error(program.logits(ids, weights), original(ids).logits) <= 1e-4


def test_bf16_weights_lose_no_more_than_the_original_does_in_bf16():
    folder = checkpoints.download("smollm2")
    program, weights = checkpoints.load("smollm2", folder)
    ids = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt").input_ids
    wide, narrow = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(ids).logits
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert {parameter.dtype for parameter in weights.parameters()} == {torch.bfloat16}
    assert error(program.logits(ids, weights), wide) <= error(narrow, wide)


@pytest.mark.parametrize(("name", "processor"), [("vit", ViTImageProcessorPil), ("resnet", ConvNextImageProcessorPil)])
def test_a_classifier_agrees_with_the_original_on_an_image_file(tmp_path, name, processor):
    image, path = Image.new("RGB", (400, 300), "white"), tmp_path / "target.png"
    for radius in range(140, 0, -20):
        ImageDraw.Draw(image).circle((200, 150), radius, "red" if radius % 40 else "white")
    image.save(path)
    folder = checkpoints.download(name)
    program, weights = checkpoints.load(name, folder)
    original = AutoModelForImageClassification.from_pretrained(folder)
    pixels = processor.from_pretrained(folder)(image, return_tensors="pt").pixel_values
    want = original(pixels).logits
    assert error(program.logits(pixels, weights), want) <= 1e-4
    if name == "vit":  # ResNet's processor rounds the edges of its crop to whole pixels, and ours does not.
        assert error(read_image(path, json.loads((folder / "preprocessor_config.json").read_bytes())), pixels) <= 1e-6
    said = output_of("classify.py", path, "--model", name).splitlines()[0]
    assert said.endswith(original.config.id2label[int(want.argmax())])


def test_the_command_continues_a_text_and_answers_a_question():
    continued = output_of("generate.py", "gpt2", "One, two, three, four,", "--tokens", "4")
    assert continued == "One, two, three, four, five, six,\n"
    assert "Paris" in output_of("generate.py", "smollm2", "What is the capital of France?")


@pytest.mark.parametrize("source", sorted(EXAMPLES.glob("*.ss")), ids=lambda path: path.name)
def test_a_program_builds_for_cuda(source, tmp_path):
    command = [Path(sys.executable).with_name("ssc"), source, "--target", "cuda", "-o", tmp_path / "model.ssx"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert any(line.startswith("logits(") and line.endswith("kernels on cuda") for line in lines)
