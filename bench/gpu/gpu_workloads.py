"""What is timed on a GPU: the CPU's workloads, larger ones, and those for each kind of kernel that must fill it."""

import itertools
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace as Struct
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randn
from workloads import PROGRAMS, SPOTTER, WORKLOADS, Workload, mlp, spotter_at, weight

HERE = Path(__file__).absolute().parent
HALF, KINDS, TRAINING = (HERE / f"{name}.ss" for name in ("half", "kinds", "training"))
GPT2 = SPOTTER.parents[1] / "pretrained/gpt2.ss"


def chain(m: int, d: int) -> Workload:
    return Workload(HALF, "mlp", mlp, lambda: [x.bfloat16() for x in (randn(m, d), weight(d, 4 * d), weight(4 * d, d))])


def attention(source: Path, batch: int) -> Workload:
    return Workload(
        source,
        "attend",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda: list(randn(3, batch, 12, 2048, 64).bfloat16()),
    )


def product(m: int, k: int, n: int, dtype: torch.dtype = torch.float32) -> Workload:
    others = {torch.bfloat16: (KINDS, "half_product"), torch.float64: (KINDS, "double_product")}
    source, name = others.get(dtype, (PROGRAMS / "chains.ss", "gemm"))
    return Workload(source, name, lambda a, b: a @ b, lambda: [randn(m, k).to(dtype), weight(k, n).to(dtype)])


def recall(queries: int) -> Workload:
    return Workload(
        KINDS,
        "recalled",
        F.scaled_dot_product_attention,
        lambda: [randn(1, 12, n, 128).bfloat16() for n in (queries, 32768, 32768)],
    )


def smoothed(x: Tensor) -> Tensor:
    return torch.stack(list(itertools.accumulate(x, lambda level, row: torch.add(row, level, alpha=0.9))))


def gpt2_arguments() -> list[Any]:
    def layer(*shape: int) -> Struct:
        return Struct(weight=weight(*shape) if len(shape) > 1 else rand(shape) + 0.5, bias=randn(shape[-1]) / 10)

    def block() -> Struct:
        attn = Struct(c_attn=layer(768, 2304), c_proj=layer(768, 768))
        return Struct(
            ln_1=layer(768), attn=attn, ln_2=layer(768), mlp=Struct(c_fc=layer(768, 3072), c_proj=layer(3072, 768))
        )

    model = Struct(wte=layer(50257, 768), wpe=layer(1024, 768), h=[block() for _ in range(12)], ln_f=layer(768))
    cache = Struct(keys=randn(12, 1, 12, 1024, 64), values=randn(12, 1, 12, 1024, 64))
    return [torch.randint(50257, (1, 1)), 127, model, cache]


def gpt2_token(ids: Tensor, start: int, model: Struct, cache: Struct) -> Tensor:
    def norm(x: Tensor, p: Struct) -> Tensor:
        return F.layer_norm(x, (768,), p.weight, p.bias)

    def linear(x: Tensor, p: Struct) -> Tensor:
        return torch.addmm(p.bias, x, p.weight)

    x = model.wte.weight[ids[:, 0]] + model.wpe.weight[start]
    for i, block in enumerate(model.h):
        q, k, v = linear(norm(x, block.ln_1), block.attn.c_attn).view(-1, 3, 12, 64).unbind(1)
        cache.keys[i, :, :, start], cache.values[i, :, :, start] = k, v
        seen = (part[i, :, :, : start + 1] for part in (cache.keys, cache.values))
        x = x + linear(F.scaled_dot_product_attention(q[:, :, None], *seen).flatten(1), block.attn.c_proj)
        x = x + linear(F.gelu(linear(norm(x, block.ln_2), block.mlp.c_fc), approximate="tanh"), block.mlp.c_proj)
    return F.linear(norm(x, model.ln_f), model.wte.weight)


ALL = WORKLOADS | {
    "spotter_65536": spotter_at(65536),
    "norm_gelu_large": replace(WORKLOADS["norm_gelu"], arguments=lambda: [randn(131072, 768), *randn(2, 768)]),
    "bf16_chain_128": chain(262144, 128),
    "bf16_chain_1024": chain(32768, 1024),
    "bf16_attention": attention(HALF, 8),
    "bf16_gemm_4096": product(4096, 4096, 4096, torch.bfloat16),
    "bf16_odd_columns": product(1024, 768, 50257, torch.bfloat16),
    "bf16_batched": Workload(KINDS, "half_products", torch.bmm, lambda: list(randn(2, 16, 2048, 2048).bfloat16())),
    "f64_gemm_2048": product(2048, 2048, 2048, torch.float64),
    "one_query": recall(1),
    "few_queries": recall(8),
    "one_row": product(1, 3072, 768),
    "long_sum": product(64, 65536, 64),
    "long_cumsum": Workload(KINDS, "running_total", lambda x: x.cumsum(0), lambda: [rand(1 << 24)]),
    "bf16_cumsum": Workload(KINDS, "half_total", lambda x: x.cumsum(0), lambda: [rand(1 << 24).bfloat16()]),
    "long_sort": Workload(KINDS, "ordered", lambda x: x.sort(stable=True)[0], lambda: [randn(1, 1 << 22)]),
    "long_topk": Workload(KINDS, "best", lambda x: x.topk(50)[0], lambda: [randn(1, 1 << 22)]),
    "long_softmax": Workload(KINDS, "chances", lambda x: x.softmax(1), lambda: [randn(1, 1 << 24)]),
    "wide_softmax": Workload(KINDS, "chances", lambda x: x.softmax(1), lambda: [randn(256, 50257)]),
    "long_argmax": Workload(KINDS, "winner", lambda x: x.argmax(1), lambda: [randn(1, 1 << 24)]),
    "rotated": Workload(KINDS, "rotated", lambda x: x.roll(-1), lambda: [randn(1 << 24)]),
    "checked": Workload(KINDS, "checked", lambda x: x.sqrt(), lambda: [rand(1 << 24)]),
    "picked": Workload(KINDS, "picked", lambda x, ids: x[ids], lambda: [randn(4096), torch.randint(4096, (1 << 24,))]),
    "recurrence": Workload(KINDS, "smoothed", smoothed, lambda: [randn(64, 1 << 18)]),
    "convolution": Workload(
        KINDS,
        "convolved",
        lambda x, k: F.conv2d(x, k, padding=1).relu(),
        lambda: [randn(32, 64, 56, 56), randn(128, 64, 3, 3) / 24],
    ),
    "i8_weights": Workload(
        KINDS,
        "quantised",
        lambda x, w, scale: F.linear(x, w.float()) * scale,
        lambda: [randn(1, 768), torch.randint(-127, 128, (50257, 768), dtype=torch.int8), rand(50257)],
    ),
    "gpt2_token": Workload(GPT2, "advance", gpt2_token, gpt2_arguments),
    "train_lookup": Workload(
        TRAINING,
        "lookup",
        lambda table, ids: F.embedding(ids, table),
        lambda: [randn(50257, 768), torch.randint(50257, (8192,))],
    ),
    "train_attention": attention(TRAINING, 2),
}
