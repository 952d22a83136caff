"""Times a linear layer's product beside PyTorch's BLAS, NumPy's OpenBLAS, and oneDNN with packed weights."""

from collections.abc import Callable
from functools import partial

import torch

import shapescript
from shapescript.timing import compare_speed, difference

# The rows, the terms of each sum, and the columns.
CASES = [
    (1024, 1024, 1024, torch.float32),
    (2048, 2048, 2048, torch.float32),
    (197, 768, 3072, torch.float32),
    (16, 384, 1536, torch.float32),
    (1024, 1024, 1024, torch.float64),
    (1024, 1024, 1024, torch.bfloat16),
]
COLUMNS = ("Frozen", "Not frozen", "oneDNN", "PyTorch", "OpenBLAS")
linear = shapescript.compile("fn f[T: float](x: T[m k], w: T[n k]) -> T[m n] = einsum(x, w: m k, n k -> m n)").f


def calls_for(x: torch.Tensor, w: torch.Tensor) -> dict[str, Callable[[], object]]:
    calls: dict[str, Callable[[], object]] = {
        "Frozen": partial(linear, x, shapescript.freeze(w)),
        "Not frozen": partial(linear, x, w),
        "PyTorch": partial(torch.nn.functional.linear, x, w),
    }
    if x.dtype != torch.bfloat16:
        calls["OpenBLAS"] = partial(x.numpy().__matmul__, w.numpy().T)
    if x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        packed = torch.ops.mkldnn._reorder_linear_weight(w, len(x))
        calls["oneDNN"] = partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], "")
    return calls


def main() -> None:
    torch.manual_seed(0)
    print(f"| Product | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    for m, k, n, dtype in CASES:
        calls = calls_for(torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype))
        assert all(difference(call(), calls["PyTorch"]()) <= 1 for call in calls.values())
        times = dict(zip(calls, compare_speed(list(calls.values()), rounds=9), strict=True))
        cells = (f"{2e-9 * m * k * n / times[name]:.0f}" if name in times else "" for name in COLUMNS)
        print(f"| {m} by {k} by {n}, `{str(dtype).removeprefix('torch.')}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
