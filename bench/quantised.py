"""Times SmolLM2 with weights of 16, 8 and 4 bits, and gives the perplexity of each.

The text is the start of the language reference that comes with Python, in windows of 512 tokens.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType
from typing import Any

import torch
import transformers

import shapescript
from shapescript.timing import compare_speed

EXAMPLES = Path(__file__).parents[1] / "examples/pretrained"
sys.path.append(str(EXAMPLES))
import checkpoints  # noqa: E402
from generate import generate  # noqa: E402

WINDOW, WINDOWS, PROMPT, NEW_TOKENS = 512, 4, 128, 32


def perplexity(program: ModuleType, weights: Any, windows: torch.Tensor) -> float:
    losses = [torch.nn.functional.cross_entropy(program.logits(ids[None], weights)[0, :-1], ids[1:]) for ids in windows]
    return float(torch.stack(losses).mean().exp())


def cases(program: ModuleType, weights: Any, ids: torch.Tensor) -> list[Callable[[], object]]:
    """Reading a prompt, and generating."""
    return [
        lambda: list(generate(program, weights, ids[None, :PROMPT], 1)),
        lambda: list(generate(program, weights, ids[None, :1], NEW_TOKENS)),
    ]


@torch.no_grad()
def main() -> None:
    folder, source = checkpoints.download("smollm2"), (EXAMPLES / "llama.ss").read_text()
    text = "\n".join(topics[name] for name in sorted(topics)[:8])
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt", verbose=False).input_ids[0]
    models = {16: checkpoints.load("smollm2", folder)}
    for bits in (8, 4):
        program = shapescript.compile(source.replace("std.nn import Embedding", f"std.q{bits} import Embedding"))
        models[bits] = program, shapescript.quantize(models[16][1], program.Model)
    times = iter(compare_speed([case for model in models.values() for case in cases(*model, ids)], rounds=3))
    print("| Bits | Weights, MB | Prompt, tokens/s | Generating, tokens/s | Perplexity |\n|--:|--:|--:|--:|--:|")
    for bits, (program, weights) in models.items():
        size = sum(x.nbytes for x in weights.state_dict().values()) / 1e6
        speeds = f"{PROMPT / next(times):.0f} | {NEW_TOKENS / next(times):.0f}"
        doubt = perplexity(program, weights, ids[: WINDOWS * WINDOW].view(WINDOWS, WINDOW))
        print(f"| {bits} | {size:.0f} | {speeds} | {doubt:.2f} |", flush=True)


if __name__ == "__main__":
    main()
