"""Times convolutions and a product with quantised weights against eager PyTorch, after comparing the results."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

import shapescript
from shapescript.timing import compare_speed, difference

Case = tuple[str, Callable[[], torch.Tensor], Callable[[], torch.Tensor]]
# The channels that a layer takes and makes, the side of its image, and its window, stride and groups.
CONVOLUTIONS = [
    (3, 64, 224, 7, 2, 1),
    (64, 64, 56, 3, 1, 1),
    (256, 64, 56, 1, 1, 1),
    (256, 256, 14, 3, 1, 1),
    (512, 512, 7, 3, 1, 1),
    (96, 96, 56, 3, 1, 96),
]
QUANTISED = "fn f(x: [m k], w: i8[n k], scale: [n]) -> [m n] = einsum(x, (w to f32) * scale: m k, n k -> m n)"


def convolution(taken: int, made: int, side: int, window: int, stride: int, groups: int) -> Case:
    x, weight = torch.randn(4, taken, side, side), torch.randn(made, taken // groups, window, window) / taken**0.5
    source = (
        f"fn f(x: [b {taken} h w], k: [{' '.join(map(str, weight.shape))}]) -> [b {made} ?y ?z] = "
        f"conv(x, k, over=(h, w), stride={stride}, padding={window // 2}, groups={groups}) |> relu"
    )
    name = f"{window} by {window}, {taken} to {made} channels, side {side}"
    name += f", stride {stride}" * (stride > 1) + ", depthwise" * (groups > 1)
    ours = partial(shapescript.compile(source).f, x, weight)
    return name, ours, lambda: F.conv2d(x, weight, None, stride, window // 2, 1, groups).relu_()


def cases() -> Iterator[Case]:
    yield from (convolution(*sizes) for sizes in CONVOLUTIONS)
    weight, scale = torch.randint(-127, 128, (50257, 768), dtype=torch.int8), torch.rand(50257) / 1000
    for rows in (1, 64):
        x, name = torch.randn(rows, 768), f"{rows} by 768 by 50,257, `i8` weights against `f32`"
        yield (
            name,
            partial(shapescript.compile(QUANTISED).f, x, weight, scale),
            partial(F.linear, x, weight * scale[:, None]),
        )


def main() -> None:
    torch.manual_seed(0)
    print("| Layer | Time, µs | Times as fast as eager |\n|---|--:|--:|")
    for name, ours, eager in cases():
        assert difference(ours(), eager()) <= 1
        own, theirs = compare_speed([ours, eager], rounds=5)
        print(f"| {name} | {own * 1e6:,.0f} | {theirs / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
