"""Trains the network of `spring.ss` to solve a differential equation, and compares it with the exact solution."""

import math
from pathlib import Path

import torch

import shapescript

END, POINTS, STEPS = 3.0, 128, 4000


def initial(key: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(shape) * (3 if key.startswith("first") else 0.1)


def main() -> None:
    spring = shapescript.load(Path(__file__).with_suffix(".ss"))
    torch.manual_seed(0)
    net = shapescript.init_weights(spring.Net, initial).requires_grad_(False)
    state = spring.start(net)
    for count in range(1, STEPS + 1):
        loss = spring.step(net, state, POINTS, END, count, 1e-2 * (1 - count / STEPS))
        if count % 1000 == 0:
            print(f"step {count}: the loss is {loss:.2e}")

    times, pitch = torch.linspace(0, END, 200), math.sqrt(spring.STIFFNESS - spring.DAMPING**2)
    exact = torch.exp(-spring.DAMPING * times) * (
        (pitch * times).cos() + spring.DAMPING / pitch * (pitch * times).sin()
    )
    print(f"the largest error is {(spring.solution(net, times) - exact).abs().max():.4f}")


if __name__ == "__main__":
    main()
