"""Trains the spotter, then runs it and times it beside eager PyTorch.

Usage: python demo.py [spotter.ss | spotter.ssx]
"""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from drawing import SHAPES, draw
from einops import rearrange
from torch.utils.benchmark import Timer
from train import Spotter, train

import shapescript


def eager(images: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    """The same model as `forward`, in PyTorch."""
    embedding, token_up, token_down, channel_up, channel_down, classifier = weights
    norm = partial(F.layer_norm, normalized_shape=embedding.shape[1:])
    x = rearrange(images, "b 1 (row y) (column x) -> b (row column) (y x)", y=4, x=4) @ embedding
    x = x + (F.gelu(norm(x).mT @ token_up) @ token_down).mT
    x = x + F.gelu(norm(x) @ channel_up) @ channel_down
    return norm(x).mean(1) @ classifier


def microseconds(call: partial[torch.Tensor]) -> float:
    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=0.5).median * 1e6


def main() -> None:
    train(model := Spotter())
    spotter = shapescript.load(sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("spotter.ss"))
    weights, (pictures, labels) = [weight.detach() for weight in model.weights], draw(1024)
    images = spotter.drawn(spotter.pixels(pictures))
    scores = spotter.forward(images, *weights)
    torch.testing.assert_close(scores, eager(images, *weights), rtol=1e-3, atol=1e-3)
    guesses = scores.argmax(1)
    for guess, label in zip(guesses[:4], labels, strict=False):
        print(f"a {SHAPES[label]} was taken for a {SHAPES[guess]}")
    print(f"{(guesses == labels).float().mean():.1%} of {len(labels)} new images are right\n")
    for batch in (4, 1024):
        ours, theirs = (microseconds(partial(f, images[:batch], *weights)) for f in (spotter.forward, eager))
        print(f"{batch:5} images: ShapeScript {ours:7.1f} µs, eager PyTorch {theirs:7.1f} µs, {theirs / ours:4.1f}x")


if __name__ == "__main__":
    main()
