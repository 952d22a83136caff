"""Rows that fill no whole number of registers, on each CPU variant and against guard pages. All values are exact."""

import pytest
import torch
import torch.nn.functional as F
from guarded import guard_new_tensors, guarded

import shapescript
from shapescript import modules
from shapescript.runtime.call.entries import supported_cpus

# The function, its twin, and the shapes of its arguments for a width.
CASES = {
    "every third byte": (
        "(x: u8[b w 3]) -> [b 3 w] = rearrange(x to f32, b w c -> b c w)",
        lambda x: x.mT.float(),
        lambda w: [(5, w, 3)],
    ),
    "every fourth element": (
        "(x: [b 4*w]) -> [b w] = x[:, 3::4] + 1",
        lambda x: x[:, 3::4] + 1,
        lambda w: [(3, 4 * w)],
    ),
    "interleaved": (
        "(x: [b 2 w]) -> [b 2*w] = rearrange(x, b z w -> b (w z))",
        lambda x: x.mT.flatten(1),
        lambda w: [(3, 2, w)],
    ),
    "joined": (
        "(x: [b w], y: [b 5]) -> [b (w + 5)] = concat(x, y, over=w)",
        lambda x, y: torch.cat([x, y], 1),
        lambda w: [(3, w), (3, 5)],
    ),
    "flipped": ("(x: [b w]) -> [b w] = flip(x, over=w) + 1", lambda x: x.flip(1) + 1, lambda w: [(3, w)]),
    "reflected": (
        "(x: [b n=(w + 5)]) -> [b (w + 12)] = pad(x, 3, 4, over=n, mode=reflect)",
        lambda x: F.pad(x, (3, 4), mode="reflect"),
        lambda w: [(3, w + 5)],
    ),
    "clamped": (
        "(x: [b w]) -> [b (w + 20)] = x[:, minimum(maximum(arange(w + 20) - 9, 0), w - 1)]",
        lambda x: F.pad(x, (9, 11), mode="replicate"),
        lambda w: [(3, w)],
    ),
    "scattered": (
        "(x: [6 3*w], y: [9 3*w]) -> [6 3*w] = scatter_add(x, arange(9) % 4, y)",
        lambda x, y: x.index_add(0, torch.arange(9) % 4, y),
        lambda w: [(6, 3 * w), (9, 3 * w)],
    ),
    "depthwise": (
        "(x: [b 2 h w], k: [2 1 3 3]) -> [b 2 h w] = conv(x, k, over=(h, w), padding=1, groups=2)",
        lambda x, k: F.conv2d(x, k, padding=1, groups=2),
        lambda w: [(2, 2, 9, w), (2, 1, 3, 3)],
    ),
    "a stage that overwrites its input": (
        "(x: [m k], a: [k w], b: [w 3]) -> [m 3] = (x @ a * 2 + 1) @ b",
        lambda x, a, b: (x @ a * 2 + 1) @ b,
        lambda w: [(7, 3), (3, w), (w, 3)],
    ),
    "a mask of positions": (
        "(x: [n w]) -> [n] = sum(where(arange(n)[:, None] + 2 >= arange(w)[None], x, 0), over=w)",
        lambda x: x.tril(2).sum(1),
        lambda w: [(40, w)],
    ),
    "one row": ("(x: [m k], a: [k 9*w]) -> [m 9*w] = x @ a", torch.matmul, lambda w: [(1, 600), (600, 9 * w)]),
}


@pytest.mark.parametrize("cpu", supported_cpus())
@pytest.mark.parametrize("name", CASES)
def test_row_ends(name, cpu, monkeypatch):
    monkeypatch.setattr(modules, "supported_cpus", lambda: [cpu])
    guard_new_tensors(monkeypatch)
    text, twin, shapes = CASES[name]
    dtype = torch.uint8 if "u8" in text else torch.float32
    for start, widths in (("", range(1, 42)), ("dim w = 7\n", [7]), ("dim w = 11\n", [11])):
        function = shapescript.compile(f"{start}fn f{text}").f
        for width in widths:
            arguments = [guarded(torch.randint(9, shape).to(dtype), width % 3 > 0) for shape in shapes(width)]
            assert torch.equal(function(*arguments), twin(*arguments)), (start, width)
