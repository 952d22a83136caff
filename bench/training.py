"""Times a forward and a backward pass against eager PyTorch, after comparing the gradients."""

from collections.abc import Callable

import torch
from workloads import WORKLOADS, Workload, spotter_at

import shapescript
from shapescript.timing import compare_speed, difference

# Each workload, and how many of its first arguments need no gradient.
CASES = {
    "spotter_256": (spotter_at(256), 1),
    **{name: (WORKLOADS[name], 0) for name in ("mlp_wide", "mlp_narrow", "norm_gelu", "attention_1024", "lstm_1x256")},
}


def steps(workload: Workload, fixed: int) -> list[Callable[[], tuple[torch.Tensor, ...]]]:
    """ShapeScript's and eager's. Each gives the gradients."""
    arguments = workload.arguments()
    seed = torch.randn_like(workload.eager(*arguments))
    trained = [x.requires_grad_() for x in arguments[fixed:]]
    functions = getattr(shapescript.load(workload.source), workload.function), workload.eager
    return [lambda f=f: torch.autograd.grad(f(*arguments), trained, seed) for f in functions]


def main() -> None:
    torch.manual_seed(0)
    print("| Workload | Time, µs | Times as fast as eager |\n|---|--:|--:|")
    for name, case in CASES.items():
        ours, eager = steps(*case)
        assert difference(ours(), eager()) <= 1
        own, theirs = compare_speed([ours, eager], rounds=5)
        print(f"| `{name}` | {own * 1e6:,.0f} | {theirs / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
