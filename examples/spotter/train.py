"""Trains the spotter through its compiled backward kernels, on new images at every step.

Usage: python train.py
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from drawing import draw
from tqdm import trange

import shapescript

spotter = shapescript.load(Path(__file__).with_name("spotter.ss"))
STEPS, BATCH, RATE = 500, 256, 3e-3


class Spotter(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        pixels, tokens, width, hidden = spotter.Patch**2, spotter.Tokens, spotter.Width, spotter.Hidden
        mixing = [(tokens, hidden), (hidden, tokens), (width, hidden), (hidden, width)]
        shapes, random = [(pixels, width), *mixing, (width, spotter.Classes)], torch.Generator().manual_seed(0)
        self.weights = torch.nn.ParameterList(
            torch.randn(shape, generator=random) / shape[0] ** 0.5 for shape in shapes
        )

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        return spotter.forward(spotter.pixels(pictures), *self.weights)


def train(model: torch.nn.Module, steps: int = STEPS, rank: int = 0, processes: int = 1) -> None:
    """Among several processes, each takes its share of every batch."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    for step in (progress := trange(steps, desc="training", unit="step", disable=rank > 0)):
        pictures, labels = (each[rank::processes] for each in draw(BATCH, seed=step + 1))
        loss = F.cross_entropy(model(pictures), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


@torch.inference_mode()
def report(model: Spotter) -> None:
    pictures, labels = draw(4096, seed=0)
    print(f"{(model(pictures).argmax(1) == labels).float().mean():.1%} of {len(labels)} new images are right")


if __name__ == "__main__":
    train(model := Spotter())
    report(model)
