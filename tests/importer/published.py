"""Published models through the importer, against eager PyTorch. `make test-models` runs this, and CI does not."""

import subprocess
import sys

import numpy
import pytest
import torch
import transformers as t
from architectures import ARCHITECTURES, build, padded
from torch.export import Dim

import shapescript
from shapescript.commands import ssc
from shapescript.importer.backend import compile_graph

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DECODERS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def images(b, n):
    return {"pixel_values": torch.randn(b, 3, 224, 224)}


def sounds(b, n):
    return ARCHITECTURES["whisper"][1](b, n) | {"input_features": torch.randn(b, 80, 3000)}


MODELS = {
    "minilm": (t.AutoModel, MINILM, padded),
    "resnet": (t.AutoModelForImageClassification, "microsoft/resnet-50", images),
    "vit": (t.AutoModelForImageClassification, "google/vit-base-patch16-224", images),
    "t5": (t.AutoModelForSeq2SeqLM, "google-t5/t5-small", ARCHITECTURES["t5"][1]),
    "whisper": (t.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny", sounds),
} | {name: (t.AutoModelForCausalLM, path, ARCHITECTURES["gpt2"][1]) for name, path in DECODERS.items()}


def error(got, want):
    assert got.shape == want.shape
    return float((got - want).norm() / want.norm())


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend=compile_graph, fullgraph=True, dynamic=True, options={"strict": True})


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_agrees_with_eager_at_two_sizes(name):
    kind, path, inputs = MODELS[name]
    fast = compiled(model := kind.from_pretrained(path, dtype=torch.float32))
    for given in (inputs(2, 7), inputs(3, 12)):
        assert error(fast(**given)[0], model(**given)[0]) < 1e-4


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_generates_the_same_text(name):
    model = t.AutoModelForCausalLM.from_pretrained(DECODERS[name], dtype=torch.float32)
    prompt = t.AutoTokenizer.from_pretrained(DECODERS[name])("The lighthouse keeper climbed", return_tensors="pt")
    wanted = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    model.forward = compiled(model.forward)
    assert torch.equal(model.generate(**prompt, max_new_tokens=12, do_sample=False), wanted)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_tiny_model_has_eagers_gradients(name):
    model, inputs = build(name)
    fast, weights = compiled(model), [p for p in model.parameters() if p.requires_grad]
    for given in (inputs(3, 7), inputs(5, 9)):
        found, wanted = fast(**given)[0], model(**given)[0]
        pull = torch.randn_like(wanted)
        gradients = (torch.autograd.grad(y, weights, pull, materialize_grads=True) for y in (found, wanted))
        assert error(*(torch.cat([each.flatten() for each in listed]) for listed in gradients)) < 1e-4


SERVE = """
import sys
sys.modules["torch"] = None  # Importing it is now an error.
import numpy, safetensors.numpy, shapescript
given = numpy.load("given.npz")
weights = safetensors.numpy.load_file("model.safetensors")
found = shapescript.load("model.ssx").forward(given["input_ids"], given["attention_mask"], weights)[0]
numpy.testing.assert_allclose(found, given["wanted"], atol=1e-4)
"""


@torch.no_grad()
def test_the_imported_minilm_is_short_and_runs_without_pytorch(tmp_path):
    model, sizes = t.AutoModel.from_pretrained(MINILM), {0: Dim("b"), 1: Dim("n", max=512)}
    imported = shapescript.from_torch(model, kwargs=(given := padded(2, 7)), dynamic_shapes=dict.fromkeys(given, sizes))
    imported.save(tmp_path)
    assert len(imported.source.splitlines()) < 150
    assert ssc([str(tmp_path / "model.ss"), "--target", "cpu", "--arch", "native"]) == 0
    given = padded(3, 12)
    numpy.savez(tmp_path / "given.npz", **given, wanted=model(**given)[0])
    subprocess.run([sys.executable, "-c", SERVE], check=True, cwd=tmp_path)
