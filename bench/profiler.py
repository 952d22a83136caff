"""Compares the sum of GPT-2's kernels in a profile with the call's own time, and can draw the page for the docs.

Usage: python profiler.py [PAGE.html | PICTURE.png]...

A picture of the page needs `chromium`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import shapescript
from shapescript.timing import compare_speed

sys.path.append(str(Path(__file__).parents[1] / "examples/pretrained"))
import checkpoints

REPEATS, TOLERANCE = 20, 0.1


def photograph(page: str, picture: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "profile.html")).write_text(page, encoding="utf-8")
        quiet = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
        options = ["--headless", "--disable-gpu", "--hide-scrollbars", "--window-size=1200,2000", *quiet]
        options += [f"--user-data-dir={folder}", f"--screenshot={picture.absolute()}"]
        options += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium does not start as root without it.
        subprocess.run(["chromium", *options, file.as_uri()], check=True, capture_output=True)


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
    with shapescript.profile(REPEATS) as p:
        for _ in range(REPEATS):
            program.logits(ids, weights)
    for output in map(Path, sys.argv[1:]):
        photograph(p.to_html(), output) if output.suffix == ".png" else p.write_html(output)
    if any(abs(ratio - 1) > TOLERANCE for ratio in ratios):
        sys.exit("the kernels do not add up to within 10% of the call")


if __name__ == "__main__":
    main()
