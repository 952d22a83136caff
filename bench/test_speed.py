"""Times every workload on every rival, after checking its result. `report.py` makes the table."""

import time

import numpy as np
import peaks
import pytest
import torch
from rivals import RIVALS, Unavailable
from workloads import WORKLOADS

from shapescript import timing

pytestmark = pytest.mark.benchmark(max_time=0.2, min_rounds=7, warmup=True, warmup_iterations=3)
timing.keep_freed_memory()


@pytest.mark.parametrize("rival", RIVALS)
@pytest.mark.parametrize("name", WORKLOADS)
@torch.no_grad()
def test_workload(benchmark, name, rival):
    torch.manual_seed(0)
    workload = WORKLOADS[name]
    arguments = workload.arguments()
    try:
        call = RIVALS[rival](workload, arguments)
    except Unavailable as reason:
        pytest.skip(str(reason))
    want = workload.eager(*arguments)
    got = call()
    assert timing.difference(got if torch.is_tensor(got) else torch.tensor(np.asarray(got)), want) <= 1
    if rival != "eager":  # The machine's speed drifts, so a ratio is taken from turns that alternate.
        own, eager = timing.compare_speed([call, RIVALS["eager"](workload, arguments)], rounds=5)
        benchmark.extra_info["speedup"] = eager / own
        time.sleep(0.05)
    benchmark.group = name
    benchmark.extra_info.update(
        rival=rival, multiply_adds=workload.multiply_adds, bytes=sum(x.nbytes for x in (*arguments, want))
    )
    benchmark(call)


@pytest.mark.benchmark(group="peak")
def test_multiply_add_peak(benchmark):
    benchmark.extra_info["multiply_adds"] = benchmark(peaks.multiply_add)


@pytest.mark.benchmark(group="peak")
def test_memory_peak(benchmark):
    """Reads and writes in place, on far more than the caches hold."""
    x = torch.ones(1 << 27)
    benchmark.extra_info["bytes"] = 2 * x.nbytes
    benchmark(x.neg_)
