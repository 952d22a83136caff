"""The spotter's data: small noisy pictures of four shapes."""

import torch

SHAPES = ("square", "disk", "plus", "cross")
SIDE = 16


def draw(count: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Images as bytes, of shape (count, 1, 16, 16), and each one's position in `SHAPES`."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(len(SHAPES), (count,), generator=random)
    reach = torch.randint(3, 6, (count, 1, 1), generator=random)
    centres = torch.randint(5, SIDE - 5, (2, count, 1, 1), generator=random)
    down, across = (torch.arange(SIDE)[:, None] - centres[0]).abs(), (torch.arange(SIDE) - centres[1]).abs()
    distance = torch.maximum(down, across)
    drawn = {
        "square": distance == reach,
        "disk": torch.hypot(down.float(), across.float()) <= reach,
        "plus": down * across == 0,
        "cross": down == across,
    }
    lit = sum(drawn[name] & (labels == i)[:, None, None] for i, name in enumerate(SHAPES)) * (distance <= reach)
    noise = torch.randint(100, (count, SIDE, SIDE), generator=random)
    return (lit * 155 + noise).to(torch.uint8)[:, None], labels
