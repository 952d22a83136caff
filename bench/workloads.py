"""What is timed: each program with its arguments, and its twin in idiomatic eager PyTorch.

A twin uses PyTorch's fastest built-in for the job, so a win is not a win over a straw man.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, rand, randn

PROGRAMS = Path(__file__).with_name("programs")
SPOTTER = Path(__file__).parents[1] / "examples/spotter/spotter.ss"


@dataclass(frozen=True)
class Workload:
    source: Path
    function: str
    eager: Callable[..., Tensor]
    arguments: Callable[[], list[Tensor]]
    multiply_adds: int = 0  # those of its matrix products, less what a mask hides


def weight(*shape: int) -> Tensor:
    return randn(shape) / shape[0] ** 0.5


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def spotter(images: Tensor, *weights: Tensor) -> Tensor:
    embedding, token_up, token_down, channel_up, channel_down, classifier = weights
    x = rearrange(images, "b 1 (row y) (column x) -> b (row column) (y x)", y=4, x=4) @ embedding
    x = x + (F.gelu(norm(x).mT @ token_up) @ token_down).mT
    x = x + F.gelu(norm(x) @ channel_up) @ channel_down
    return norm(x).mean(1) @ classifier


def spotter_at(batch: int) -> Workload:
    sizes = [(16, 32), (16, 64), (64, 16), (32, 64), (64, 32), (32, 4)]
    return Workload(
        SPOTTER, "forward", spotter, lambda: [rand(batch, 1, 16, 16), *(weight(*s) for s in sizes)], batch * 139_392
    )


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return torch.addmm(x, F.gelu(norm(x) @ up), down)


def mlp_at(m: int, d: int, h: int) -> Workload:
    return Workload(
        PROGRAMS / "chains.ss", "mlp", mlp, lambda: [randn(m, d), weight(d, h), weight(h, d)], 2 * m * d * h
    )


def near(r: Tensor) -> Tensor:
    return (r[:, None] - r[None, :]).abs() <= 0.2


def products(r: Tensor, q: Tensor) -> Tensor:
    i, j = near(r).nonzero(as_tuple=True)
    return q[i] * q[j]


def lstm(x: Tensor, from_input: Tensor, from_state: Tensor, bias: Tensor) -> Tensor:
    state = x.new_zeros(1, x.shape[0], from_state.shape[0])
    weights = [from_input.T.contiguous(), from_state.T.contiguous(), bias, torch.zeros_like(bias)]
    return torch.lstm(x, (state, state), weights, True, 1, 0.0, False, False, True)[0]


def gated(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    normed = F.rms_norm(x, x.shape[-1:], eps=1e-5)
    return torch.addmm(x, F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def diffuse(u: Tensor) -> Tensor:
    return (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.2


def awkward(
    name: str, eager: Callable[..., Tensor], arguments: Callable[[], list[Tensor]], multiply_adds: int = 0
) -> dict[str, Workload]:
    return {name: Workload(PROGRAMS / "awkward.ss", name, eager, arguments, multiply_adds)}


WORKLOADS = {
    "spotter_4": spotter_at(4),
    "spotter_1024": spotter_at(1024),
    "mlp_narrow": mlp_at(16384, 32, 64),
    "mlp_wide": mlp_at(1568, 512, 2048),
    "norm_gelu": Workload(
        PROGRAMS / "chains.ss",
        "norm_gelu",
        lambda x, *p: x + F.gelu(F.layer_norm(x, x.shape[-1:], *p)),
        lambda: [randn(4096, 768), *randn(2, 768)],
    ),
    "gemm_1024": Workload(
        PROGRAMS / "chains.ss", "gemm", lambda a, b: a @ b, lambda: list(randn(2, 1024, 1024)), 1024**3
    ),
    "attention_1024": Workload(
        PROGRAMS / "attention.ss",
        "attend",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda: list(randn(3, 1, 12, 1024, 64)),
        12 * 1024 * 1025 * 64,
    ),
    "pair_energy": Workload(
        PROGRAMS / "pairs.ss",
        "energy",
        lambda r, q: torch.where(near(r), q[:, None] * q[None, :], 0).sum(),
        lambda: list(rand(2, 2000)),
    ),
    "pair_products": Workload(PROGRAMS / "pairs.ss", "products", products, lambda: list(rand(2, 2000))),
    "lstm_1x256": Workload(
        PROGRAMS / "lstm.ss",
        "lstm",
        lstm,
        lambda: [randn(1, 256, 64), weight(64, 512), weight(128, 512), randn(512)],
        256 * 192 * 512,
    ),
    **awkward(
        "linear",
        lambda x, w, b: F.gelu(F.linear(x, w, b)),
        lambda: [randn(333, 769), weight(1531, 769), randn(1531)],
        333 * 769 * 1531,
    ),
    **awkward("gated", gated, lambda: [randn(1, 1543), *(weight(4099, 1543) for _ in range(3))], 3 * 4099 * 1543),
    **awkward(
        "batched", lambda a, b: torch.bmm(a, b), lambda: [randn(1201, 17, 23), randn(1201, 23, 19)], 1201 * 17 * 23 * 19
    ),
    **awkward("standardise", lambda x: F.batch_norm(x, None, None, training=True), lambda: [randn(50021, 173)]),
    **awkward("loss", lambda x, y: F.cross_entropy(x, y), lambda: [randn(1009, 5003), torch.randint(5003, (1009,))]),
    **awkward(
        "nearest",
        lambda x, c: torch.addmm(c.square().sum(1), x, c.T, alpha=-2).argmin(1),
        lambda: [randn(20011, 13), randn(37, 13)],
        20011 * 13 * 37,
    ),
    **awkward("diffuse", diffuse, lambda: [randn(1023, 1531)]),
    **awkward(
        "depthwise",
        lambda x, f: F.conv2d(x[None], f[:, None], groups=len(f))[0],
        lambda: [randn(67, 115, 131), randn(67, 3, 3)],
    ),
    **awkward("pool", lambda x: F.max_pool2d(x, 2), lambda: [randn(37, 19, 62, 74)]),
    **awkward("symmetrise", lambda a, c: (a + c.T) / 2, lambda: [randn(1531, 2039), randn(2039, 1531)]),
    **awkward("chances", lambda x: x.softmax(1), lambda: [randn(1009, 5003)]),
    **awkward("running_total", lambda x: x.cumsum(1), lambda: [randn(1009, 5003)]),
    **awkward("narrow_linear", F.linear, lambda: [randn(n, 769).bfloat16() for n in (333, 1531)], 333 * 769 * 1531),
}
