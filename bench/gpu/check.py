"""Builds the runtime, checks the bundled kernels against PyTorch, and times them. It runs inside a GPU bundle.

Without a GPU, it runs the same kernels on small inputs under Triton's interpreter, and times nothing.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import nanobind
import torch
import torch.nn.functional as F
from workloads import WORKLOADS, Workload, mlp, spotter_at, weight

HERE = Path(__file__).absolute().parent
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
SMALL = 24  # what a run-time size is cut to under the interpreter


def all_workloads() -> dict[str, Workload]:
    def chain(m: int, d: int) -> Workload:
        return Workload(
            HERE / "half.ss",
            "mlp",
            mlp,
            lambda: [x.bfloat16() for x in (torch.randn(m, d), weight(d, 4 * d), weight(4 * d, d))],
        )

    return WORKLOADS | {
        "spotter_65536": spotter_at(65536),
        "norm_gelu_large": replace(
            WORKLOADS["norm_gelu"], arguments=lambda: [torch.randn(131072, 768), *torch.randn(2, 768)]
        ),
        "bf16_chain_128": chain(262144, 128),
        "bf16_chain_1024": chain(32768, 1024),
        "bf16_attention": Workload(
            HERE / "half.ss",
            "attend",
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
            lambda: list(torch.randn(3, 8, 12, 2048, 64).bfloat16()),
        ),
    }


def build_runtime() -> ModuleType:
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"-Dnanobind_DIR={nanobind.cmake_dir()}", f"-DPython_EXECUTABLE={sys.executable}"]
        for arguments in (
            ["-S", HERE / "shapescript", "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *paths],
            ["--build", folder, "--parallel", str(torch.get_num_threads())],
            ["--install", folder, "--prefix", HERE],
        ):
            subprocess.run(["cmake", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    # An editable install would otherwise win over the folder that this script is in.
    sys.meta_path[:] = [finder for finder in sys.meta_path if "shapescript" not in type(finder).__module__]
    import shapescript

    assert Path(shapescript.__file__).is_relative_to(HERE), "another ShapeScript was imported"
    return shapescript


def load(stem: str) -> Any:
    return shapescript.load(HERE / f"{stem}.ssx", backend="native" if HAS_GPU else "cuda-interpreter")


def cut_down(function: Any, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
    def cut(axis: Any, size: int) -> slice:
        _, factor, offset = ("", 1, 0) if isinstance(axis, str) else axis.get("solves", ("", 0, size))
        return slice(min(size, factor * SMALL + offset))

    parts = [
        x[tuple(map(cut, p["type"]["axes"], x.shape))] for p, x in zip(function._parameters, arguments, strict=False)
    ]
    return [(x if x.is_floating_point() else x % SMALL).contiguous() for x in parts]


def compare(got: torch.Tensor, want: torch.Tensor, allowed: float = 1e-4) -> float:
    """Gives the relative error. Integers are choices among nearly equal floats, so a few may differ."""
    assert got.shape == want.shape and got.device == want.device, f"got {got.shape} on {got.device}"
    if got.is_floating_point():
        error = float((got.double() - want.double()).norm() / want.double().norm().clamp_min(1e-30))
    else:
        error = float((got != want).double().mean())
    assert error <= allowed, f"the relative error is {error:.1e}"
    return error


def seconds(function: Callable[..., object], arguments: list[torch.Tensor]) -> float:
    """For one call, when many follow each other."""

    def burst(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            function(*arguments)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    burst(3)
    count = min(max(int(0.02 / burst(3)), 3), 1000)
    return statistics.median(burst(count) for _ in range(7))


@torch.no_grad()
def check_workload(workload: Workload, rivals: bool) -> str:
    function = getattr(load(workload.source.stem), workload.function)
    arguments = [x.to(DEVICE).clone() for x in workload.arguments()]
    arguments = arguments if HAS_GPU else cut_down(function, arguments)
    is_half = arguments[0].dtype == torch.bfloat16
    got, want = function(*arguments), workload.eager(*(x.float() if is_half else x for x in arguments))
    shapescript.synchronize()
    report = f"error {compare(got, want, 1e-2 if is_half else 1e-4):.0e}"
    assert torch.equal(got, function(*arguments)), "a second call gave other bits"
    if not HAS_GPU:
        return report
    ours = seconds(function, arguments)
    moved = sum(x.numel() * x.element_size() for x in (*arguments, got))
    report += (
        f", {ours * 1e6:.1f} us, {moved / ours / 1e9:.0f} GB/s, {seconds(workload.eager, arguments) / ours:.2f}x eager"
    )
    if rivals:
        torch.compiler.reset()
        report += f", {seconds(torch.compile(workload.eager), arguments) / ours:.2f}x torch.compile"
    if workload.multiply_adds and not is_half:
        torch.set_float32_matmul_precision("high")
        try:
            compare(function(*arguments), want, 1e-2)
            report += f"; with tf32 {seconds(workload.eager, arguments) / seconds(function, arguments):.2f}x eager"
        finally:
            torch.set_float32_matmul_precision("highest")
    return report


@contextlib.contextmanager
def raises(kind: type[Exception], text: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert text in str(error), f"the message is: {error}"
    else:
        raise AssertionError(f"there was no {kind.__name__}")


def table_and_ids() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(50, 72, device=DEVICE), torch.randint(50, (300,), device=DEVICE)


def failed_checks(paths: Any) -> None:
    table, ids = table_and_ids()
    with raises(shapescript.DomainError, "paths.ss:5:"):
        paths.pick(table, ids + (1 << 40))
        shapescript.synchronize()
    with raises(shapescript.DomainError, "paths.ss:7:"):
        paths.claim(table[0] + 9)
        paths.positive(table[0])
    with raises(shapescript.ShapeError, "`ids`"):
        paths.pick(table, ids[None])
    compare(paths.pick(table, ids), table[ids].tanh())


def primitives(paths: Any) -> None:
    x = torch.randn(100_000 if HAS_GPU else 300, device=DEVICE)
    assert torch.equal(paths.positive(x), x[x > 0])
    compare(paths.ordered(x), x.sort().values.double().cumsum(0))
    compare(paths.outside(x), (x + 1).sin() * 2)


def gradients(paths: Any) -> None:
    table, ids = table_and_ids()
    table.requires_grad_()
    compare(*(torch.autograd.grad(y.square().sum(), table)[0] for y in (paths.pick(table, ids), table[ids].tanh())))


def mixed_devices(paths: Any) -> None:
    table, ids = table_and_ids()
    with raises(shapescript.DeviceError, "`ids`"):
        paths.pick(table, ids.cpu())


def side_stream(paths: Any) -> None:
    """The call must return while the stream is still busy, and must run after what is queued there."""
    table, ids = table_and_ids()
    paths.pick(table, ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        got = paths.pick(table.add_(1), ids)
        assert not stream.query(), "the call waited for the device"
        compare(got, table[ids].tanh())


def graph_capture(paths: Any) -> None:
    table, ids = table_and_ids()
    paths.pick(table, ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = paths.pick(table, ids)
    table.normal_()
    graph.replay()
    compare(got, table[ids].tanh())
    ids.fill_(50)
    with raises(shapescript.DomainError, "paths.ss:5:"):
        graph.replay()
        shapescript.synchronize()


def attempt(name: str, check: Callable[..., str | None], *arguments: object) -> bool:
    try:
        print(f"{name:18} ok  {check(*arguments) or ''}", flush=True)
    except Exception:
        print(f"{name:18} FAILED\n{traceback.format_exc()}", flush=True)
        return False
    return True


def main(names: list[str], rivals: bool) -> int:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if HAS_GPU else 'no GPU: interpreting'}")
    if HAS_GPU:
        block = torch.empty(1 << 28, device=DEVICE)
        print(f"a copy moves {2 * block.nbytes / seconds(torch.clone, [block]) / 1e9:.0f} GB/s")
    checks = [failed_checks, primitives, gradients, *([mixed_devices, side_stream, graph_capture] if HAS_GPU else [])]
    passed = [attempt(check.__name__, check, load("paths")) for check in checks]
    for name, workload in all_workloads().items():
        if name in names or (not names and (HERE / f"{workload.source.stem}.ssx").exists()):
            passed.append(attempt(name, check_workload, workload, rivals))
    print(f"{sum(passed)} of {len(passed)} passed")
    return not all(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads; by default, all that are in the bundle")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    options = parser.parse_args()
    shapescript = build_runtime()
    sys.exit(main(options.names, not options.no_compile))
