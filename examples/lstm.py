"""Trains the word model of `lstm.ss` on a text file, or continues a prompt with one that was trained before.

python lstm.py train ferry.txt words.safetensors
python lstm.py continue words.safetensors "the ferry leaves"
"""

import argparse
import re
from collections import Counter
from pathlib import Path

import torch
from tqdm import trange

import shapescript

SOURCE = Path(__file__).with_suffix(".ss")
UNKNOWN, MOST_WORDS = "<unknown>", 5000
BATCH, WINDOW = 32, 16


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)?|[^\w\s]", text.lower())


def numbered(words: list[str], vocabulary: list[str]) -> torch.Tensor:
    numbers = {word: i for i, word in enumerate(vocabulary)}
    return torch.tensor([numbers.get(word, numbers[UNKNOWN]) for word in words], dtype=torch.int64)


def initial(key: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(shape) * (1 if key == "table" else 0.05)


def train(text: Path, weights: Path, steps: int) -> None:
    words = words_of(text.read_text(encoding="utf-8"))
    if len(words) <= WINDOW:
        raise SystemExit(f"{text} has {len(words)} words, and training needs more than {WINDOW}")
    vocabulary = [UNKNOWN, *(word for word, _ in Counter(words).most_common(MOST_WORDS - 1))]
    windows = numbered(words, vocabulary).unfold(0, WINDOW + 1, 1)

    torch.manual_seed(0)
    lstm = shapescript.load(SOURCE, define={"Words": len(vocabulary)})
    model = shapescript.init_weights(lstm.Model, initial)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in (progress := trange(steps, desc="training", unit="step")):
        loss = lstm.loss(windows[torch.randint(len(windows), (BATCH,))], model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    shapescript.save_weights(weights, model, lstm.Model, metadata={"vocabulary": vocabulary})
    print(f"saved the weights and {len(vocabulary)} words to {weights}")


@torch.inference_mode()
def continued(weights: Path, prompt: str, more: int) -> str:
    if not words_of(prompt):
        raise SystemExit("the prompt needs at least one word")
    vocabulary = shapescript.load_metadata(weights)["vocabulary"]
    lstm = shapescript.load(SOURCE, define={"Words": len(vocabulary)})
    model = shapescript.load_weights(weights, lstm.Model)
    (text,) = lstm.generate(numbered(words_of(prompt), vocabulary)[None], model, more)
    return re.sub(r" ([.,;:?!])", r"\1", " ".join(vocabulary[i] for i in text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    training, continuing = commands.add_parser("train"), commands.add_parser("continue")
    training.add_argument("text", type=Path)
    training.add_argument("weights", type=Path)
    training.add_argument("--steps", type=int, default=200)
    continuing.add_argument("weights", type=Path)
    continuing.add_argument("prompt")
    continuing.add_argument("--words", type=int, default=20)
    options = parser.parse_args()
    if options.command == "train":
        train(options.text, options.weights, options.steps)
    else:
        print(continued(options.weights, options.prompt, options.words))


if __name__ == "__main__":
    main()
