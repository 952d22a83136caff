"""Times a whole training step of `examples/training/gpt.ss` against eager PyTorch with its fused AdamW."""

import itertools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import nn

import shapescript
from shapescript.timing import compare_speed

SOURCE = Path(__file__).parents[1] / "examples/training/gpt.ss"
SIZES = [{}, {"Width": 128, "Context": 128, "Layers": 4}]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.before, self.between, self.heads = nn.LayerNorm(width), nn.LayerNorm(width), heads
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor, drop: float) -> torch.Tensor:
        q, k, v = self.project(self.before(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=drop, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.dropout(self.mix(attended), drop)
        return x + F.dropout(self.narrow(F.gelu(self.widen(self.between(x)))), drop)


class Twin(nn.Module):
    def __init__(self, gpt: ModuleType) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(gpt.Symbols, gpt.Width), nn.Embedding(gpt.Context, gpt.Width)
        self.blocks = nn.ModuleList(Block(gpt.Width, gpt.Heads) for _ in range(gpt.Layers))
        self.last = nn.LayerNorm(gpt.Width)
        for table in (self.symbols, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, text: torch.Tensor, drop: float) -> torch.Tensor:
        x = F.dropout(self.symbols(text[:, :-1]) + self.places.weight[: text.shape[1] - 1], drop)
        for block in self.blocks:
            x = block(x, drop)
        return F.cross_entropy((self.last(x) @ self.symbols.weight.T).flatten(0, 1), text[:, 1:].flatten())


def steps(gpt: ModuleType, batch: int) -> list[Callable[..., torch.Tensor]]:
    """ShapeScript's and eager's, from the same weights. Each takes the probability of dropout, and gives the loss."""
    twin, text = Twin(gpt), torch.randint(gpt.Symbols, (batch, gpt.Context + 1))
    model = shapescript.init_weights(gpt.Model, lambda key, _: twin.state_dict()[key].clone()).requires_grad_(False)
    optimizer, state, counts = (
        torch.optim.AdamW(twin.parameters(), 3e-3, fused=True),
        gpt.start(model),
        itertools.count(1),
    )

    def eager(drop: float = 0.1) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := twin(text, drop)).backward()
        optimizer.step()
        return loss.detach()

    return [lambda drop=0.1: gpt.step(model, state, text, next(counts), drop=drop), eager]


def main() -> None:
    torch.manual_seed(0)
    print("| Width | Context | Layers | Time, ms | Times as fast as eager |\n|--:|--:|--:|--:|--:|")
    for sizes in SIZES:
        ours, eager = steps(gpt := shapescript.load(SOURCE, define=sizes), batch=16)
        for _ in range(3):
            torch.testing.assert_close(ours(0.0), eager(0.0), rtol=1e-4, atol=0)
        own, theirs = compare_speed([ours, eager], rounds=5)
        print(f"| {gpt.Width} | {gpt.Context} | {gpt.Layers} | {own * 1e3:.1f} | {theirs / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
