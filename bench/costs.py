"""What else a user pays: a call's overhead, the first call's wait, attention's memory, and how time grows."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import rand, randn
from workloads import PROGRAMS, SPOTTER, WORKLOADS

import shapescript
from shapescript.timing import compare_speed

FIRST_CALL = """
import time, torch
from workloads import WORKLOADS
arguments, start = WORKLOADS["spotter_4"].arguments(), time.perf_counter()
import shapescript
shapescript.load({path!r}).forward(*arguments)
print(f"{{time.perf_counter() - start:.2f}} s")
"""
ATTENTION_MEMORY = f"""
import re, torch, shapescript
def status(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read()).group(1)) / 1024
attend, operands = shapescript.load({str(PROGRAMS / "attention.ss")!r}).attend, torch.randn(3, 1, 12, 10240, 64)
attend(*operands[..., :8, :])
open("/proc/self/clear_refs", "w").write("5")
before, result = status("VmRSS"), attend(*operands)
print(f"{{status('VmHWM') - before:.0f}} MiB, of which the result is {{result.nbytes / 2**20:.0f}}")
"""


def in_new_process(script: str, cache: str) -> str:
    environment = os.environ | {"SHAPESCRIPT_CACHE": cache}
    return subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment, text=True
    ).strip()


# For each workload, the axis of each argument that grows, and how much more work that is.
GROWTH = {
    "spotter_1024": ([0], 10),
    "mlp_narrow": ([0], 10),
    "mlp_wide": ([0], 10),
    "norm_gelu": ([0], 10),
    "gemm_1024": ([0], 10),
    "attention_1024": ([2, 2, 2], 100),
    "pair_energy": ([0, 0], 100),
    "pair_products": ([0, 0], 100),
    "lstm_1x256": ([1], 10),
}


def main() -> None:
    add, x, y = shapescript.compile("fn add(x: [n], y: [n]) -> [n] = x + y").add, rand(4), randn(4)
    ours, eager = compare_speed([partial(add, x, y), partial(torch.add, x, y)])
    print(f"a call on tiny tensors: {ours * 1e6:.1f} µs (torch.add: {eager * 1e6:.1f} µs)")
    with tempfile.TemporaryDirectory() as cache:
        built = f"{cache}/spotter.ssx"
        ssc = [Path(sys.executable).with_name("ssc"), SPOTTER, "--target", "cpu", "-o", built]
        subprocess.run(ssc, check=True, capture_output=True)
        from_source, from_file = (FIRST_CALL.format(path=path) for path in (str(SPOTTER), built))
        print("the spotter's first call, with an empty cache:", in_new_process(from_source, cache))
        print("the same with a warm cache:", in_new_process(from_source, cache))
        print("the same from a .ssx file:", in_new_process(from_file, cache))
        print("attention at n = 10,240, beyond its inputs:", in_new_process(ATTENTION_MEMORY, cache))
    for name, (axes, work) in GROWTH.items():
        workload = WORKLOADS[name]
        function, small = getattr(shapescript.load(workload.source), workload.function), workload.arguments()
        large = [torch.cat([x] * 10, axis) for x, axis in zip(small, axes, strict=False)] + small[len(axes) :]
        before, after = compare_speed([partial(function, *small), partial(function, *large)], rounds=3)
        print(f"{name} on ten times the rows: {after / before:.1f} times the time, for {work} times the work")


if __name__ == "__main__":
    main()
