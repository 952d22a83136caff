"""Pairs each published checkpoint with the program that runs it."""

from pathlib import Path
from types import ModuleType
from typing import Any

from huggingface_hub import snapshot_download

import shapescript

CHECKPOINTS = {
    "gpt2": ("openai-community/gpt2", "gpt2.ss"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama.ss"),
    "resnet": ("microsoft/resnet-50", "resnet.ss"),
    "vit": ("google/vit-base-patch16-224", "vit.ss"),
}


def download(name: str) -> Path:
    """The checkpoint's folder. Only the first call fetches it."""
    wanted = ["model.safetensors", "config.json", "*_config.json", "tokenizer.json"]
    return Path(snapshot_download(CHECKPOINTS[name][0], allow_patterns=wanted, ignore_patterns="*/*"))


def load(name: str, folder: Path, device: str = "cpu") -> tuple[ModuleType, Any]:
    """The program and its weights."""
    program = shapescript.load(Path(__file__).with_name(CHECKPOINTS[name][1]))
    weights = shapescript.load_weights(folder, program.Model, device=device)
    return program, weights.requires_grad_(False)
