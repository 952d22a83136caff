"""Continues a text with GPT-2, or answers it with SmolLM2, always taking the likeliest token."""

import argparse
import sys
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import checkpoints
import torch
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer


def generate(program: ModuleType, weights: Any, prompt: torch.Tensor, count: int) -> Iterator[torch.Tensor]:
    """Yields `count` times the next token of each row of `prompt`."""
    shape = program.Layers, len(prompt), program.Heads, prompt.shape[1] + count, program.Head
    cache = program.Cache(
        keys=torch.empty(shape, device=prompt.device), values=torch.empty(shape, device=prompt.device)
    )
    ids, seen = prompt, 0
    for _ in range(count):
        scores = program.advance(ids, seen, weights, cache)
        ids, seen = scores.argmax(1, keepdim=True), seen + ids.shape[1]
        yield ids[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["gpt2", "smollm2"])
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=50, help="the most to add (default: %(default)s)")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    folder = checkpoints.download(options.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = options.prompt or tokenizer.bos_token
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt", verbose=False).input_ids.to(options.device)
    if not 0 <= options.tokens <= tokenizer.model_max_length - prompt.shape[1]:
        parser.error(
            f"{options.tokens} tokens cannot follow the prompt's {prompt.shape[1]}; "
            f"{options.model} holds {tokenizer.model_max_length} in all"
        )

    program, weights = checkpoints.load(options.model, folder, options.device)
    print("" if tokenizer.chat_template else options.prompt, end="", flush=True)
    stream, times = DecodeStream(), []
    for token in map(int, generate(program, weights, prompt, options.tokens)):
        times.append(time.perf_counter())
        if token == tokenizer.eos_token_id:
            break
        print(stream.step(tokenizer.backend_tokenizer, token) or "", end="", flush=True)
    print()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
