"""Times SmolLM2 with weights of 16, 8 and 4 bits, and gives the perplexity of each.

llama.cpp takes part if the extra `bench-llama` is installed.

The text is the start of the language reference that comes with Python, in windows of 512 tokens.
"""

import importlib.util
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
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


class Ours:
    def __init__(self, program: ModuleType, weights: Any) -> None:
        self.program, self.weights = program, shapescript.freeze(weights)
        self.bytes = sum(x.nbytes for x in weights.state_dict().values())

    def generate(self, prompt: torch.Tensor, count: int) -> None:
        list(generate(self.program, self.weights, prompt[None], count))

    def logits(self, ids: torch.Tensor) -> Any:
        return self.program.logits(ids[None], self.weights)[0]


def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [torch.nn.functional.cross_entropy(model.logits(ids)[:-1], ids[1:]) for ids in windows]
    return float(torch.stack(losses).mean().exp())


def models(checkpoint: Path, folder: Path) -> Iterator[tuple[str, Any]]:
    (program, wide), source = checkpoints.load("smollm2", checkpoint), (EXAMPLES / "llama.ss").read_text()
    for bits in (16, 8, 4):
        if bits < 16:
            program = shapescript.compile(source.replace("std.nn import Embedding", f"std.q{bits} import Embedding"))
        yield f"{bits} | ShapeScript", Ours(program, shapescript.quantize(wide, program.Model) if bits < 16 else wide)
        if importlib.util.find_spec("llama_cpp"):
            from llama_cpp_rival import KINDS, LlamaCpp

            yield f"{bits} | llama.cpp, `{KINDS[bits].name.lower()}`", LlamaCpp(checkpoint, bits, folder, WINDOW)


@torch.no_grad()
def main() -> None:
    checkpoint, text = checkpoints.download("smollm2"), "\n".join(topics[name] for name in sorted(topics)[:8])
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint)(text, return_tensors="pt", verbose=False).input_ids[0]
    with tempfile.TemporaryDirectory() as folder:
        found = dict(models(checkpoint, Path(folder)))
    cases = (ids[:PROMPT], 1), (ids[:1], NEW_TOKENS)
    times = iter(
        compare_speed([partial(model.generate, *case) for model in found.values() for case in cases], rounds=3)
    )
    print("| Bits | Runtime | Weights, MB | Prompt, tokens/s | Generating, tokens/s | Perplexity |")
    print("|--:|---|--:|--:|--:|--:|")
    for title, model in found.items():
        speeds = f"{PROMPT / next(times):.0f} | {NEW_TOKENS / next(times):.0f}"
        doubt = perplexity(model, ids[: WINDOWS * WINDOW].view(WINDOWS, WINDOW))
        print(f"| {title} | {model.bytes / 1e6:.0f} | {speeds} | {doubt:.2f} |", flush=True)


if __name__ == "__main__":
    main()
