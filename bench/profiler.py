"""Compares the sum of GPT-2's kernels in a profile with the call's own time, and can draw the page for the docs.

Usage: python profiler.py [PAGE.html]
"""

import sys
from pathlib import Path

import torch

import shapescript
from shapescript.timing import compare_speed

sys.path.append(str(Path(__file__).parents[1] / "examples/pretrained"))
import checkpoints

REPEATS, TOLERANCE = 20, 0.1


@torch.no_grad()
def main() -> None:
    program, weights = checkpoints.load("gpt2", checkpoints.download("gpt2"))
    print("| GPT-2's logits | The call, not profiled | Its kernels, in a profile | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    for count in (1, 128):
        ids, sums = torch.arange(1000, 1000 + count)[None], []

        def profiled(ids: torch.Tensor = ids, sums: list[float] = sums) -> None:
            with shapescript.profile() as p:
                program.logits(ids, weights)
            sums.append(sum(kernel["seconds"] for kernel in p.kernels))

        program.logits(ids, weights)
        own, _ = compare_speed([lambda ids=ids: program.logits(ids, weights), profiled])
        ratios.append((total := sorted(sums)[len(sums) // 2]) / own)
        print(f"| {count} token{'s' * (count > 1)} | {own * 1e3:.1f} ms | {total * 1e3:.1f} ms | {ratios[-1]:.2f} |")
    for page in sys.argv[1:]:
        with shapescript.profile(REPEATS) as p:
            for _ in range(REPEATS):
                program.logits(ids, weights)
        p.write_html(page)
    if any(abs(ratio - 1) > TOLERANCE for ratio in ratios):
        sys.exit("the kernels do not add up to within 10% of the call")


if __name__ == "__main__":
    main()
