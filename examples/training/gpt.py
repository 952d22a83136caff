"""Trains the GPT of `gpt.ss` on the bytes of a text file, with one compiled call for each step, and continues a prompt."""

import argparse
from pathlib import Path

import torch
from tqdm import trange

import shapescript

SOURCE, BATCH = Path(__file__).with_suffix(".ss"), 16


def initial(key: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Matrices start small and random, the gains of norms at 1, and biases at 0."""
    return 0.02 * torch.randn(shape) if len(shape) > 1 else torch.full(shape, float(key.endswith("weight")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--prompt", default="The ")
    options, gpt = parser.parse_args(), shapescript.load(SOURCE)
    try:
        text = torch.tensor(list(options.text.read_bytes()), dtype=torch.int64)
    except OSError as error:
        parser.error(str(error))
    if len(text) <= gpt.Context or not options.prompt:
        parser.error(f"training needs more than {gpt.Context} bytes of text, and continuing needs a prompt")

    torch.manual_seed(0)
    model = shapescript.init_weights(gpt.Model, initial).requires_grad_(False)
    state, windows = gpt.start(model), text.unfold(0, gpt.Context + 1, 1)
    for count in (progress := trange(1, options.steps + 1, desc="training", unit="step")):
        loss = gpt.step(model, state, windows[torch.randint(len(windows), (BATCH,))], count)
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    written = list(options.prompt.encode())
    for _ in range(200):
        written += gpt.next(model, torch.tensor([written[-gpt.Context :]]), 0.7).tolist()
    print(bytes(written).decode(errors="replace"))


if __name__ == "__main__":
    main()
