"""Builds the runtime, checks the bundled kernels against PyTorch, and times them. It runs inside a GPU bundle.

Without a GPU, it runs the same kernels on small inputs under Triton's interpreter, and times nothing.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import nanobind
import torch
from gpu_workloads import ALL, GPT2, TRAINING
from workloads import Workload

HERE = Path(__file__).absolute().parent
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
SMALL, SMALLER = 56, 16  # what a run-time size is cut to under the interpreter; the second if a tensor has four axes


def build_core() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"-Dnanobind_DIR={nanobind.cmake_dir()}", f"-DPython_EXECUTABLE={sys.executable}"]
        for arguments in (
            ["-S", HERE / "shapescript", "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *paths],
            ["--build", folder, "--parallel", str(torch.get_num_threads())],
            ["--install", folder, "--prefix", HERE],
        ):
            subprocess.run(["cmake", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def load_runtime() -> ModuleType:
    if not (HERE / f"shapescript/runtime/_core{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
        build_core()
    # An editable install would otherwise win over the folder that this script is in.
    sys.meta_path[:] = [finder for finder in sys.meta_path if "shapescript" not in type(finder).__module__]
    import shapescript

    assert Path(shapescript.__file__).is_relative_to(HERE), "another ShapeScript was imported"
    return shapescript


def load(stem: str) -> Any:
    return shapescript.load(HERE / f"{stem}.ssx", backend="native" if HAS_GPU else "cuda-interpreter")


def cut_down(function: Any, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
    most = SMALLER if any(x.dim() > 3 for x in arguments) else SMALL

    def cut(axis: Any, size: int) -> slice:
        _, factor, offset = axis.solves or ("", 0, size)
        return slice(min(size, factor * most + offset))

    parts = [
        x[tuple(map(cut, p.spec.axes, x.shape))] for p, x in zip(function._spec.parameters, arguments, strict=False)
    ]
    return [(x if x.is_floating_point() else x % most).contiguous() for x in parts]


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


def busy_seconds(function: Callable[..., object], arguments: list[torch.Tensor]) -> float:
    """For one call's kernels, without what the host takes to launch them."""
    from shapescript import timing

    return statistics.median(timing.gpu_seconds(lambda: function(*arguments)) for _ in range(3))


def arguments_of(workload: Workload) -> list[Any]:
    with torch.device(DEVICE):
        arguments = [x.clone() if torch.is_tensor(x) else x for x in workload.arguments()]
    return arguments if HAS_GPU else cut_down(getattr(load(workload.source.stem), workload.function), arguments)


def step_of(workload: Workload, function: Callable[..., torch.Tensor]) -> Callable[..., tuple[torch.Tensor, ...]]:
    """The function with its backward pass, if the workload has one."""

    def train(*arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = [x.requires_grad_() for x in arguments if x.is_floating_point()]
        result = function(*arguments)
        return result.detach(), *torch.autograd.grad(result, inputs, result.detach())

    return train if workload.source == TRAINING else function


def compiled(workload: Workload) -> Callable[..., Any]:
    torch.compiler.reset()
    return step_of(workload, torch.compile(workload.eager))


def compile_rivals(names: list[str]) -> list[subprocess.Popen[bytes]]:
    """Fills Inductor's cache, from several processes. A failure shows again when the workload is timed."""
    count, environment = max((os.cpu_count() or 1) * 3 // 4, 1), os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    commands = [
        [sys.executable, __file__, "--only-compile", *names[::-1][i::count]] for i in range(min(count, len(names)))
    ]
    return [subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) for command in commands]


def check_workload(workload: Workload, rivals: bool, figures: dict[str, float]) -> str:
    ours, eager = (
        step_of(workload, f) for f in (getattr(load(workload.source.stem), workload.function), workload.eager)
    )
    arguments = arguments_of(workload)
    is_half = arguments[0].dtype == torch.bfloat16
    exact = [x.detach().float() if is_half else x for x in arguments]
    got, again, want = (
        x if isinstance(x, tuple) else (x,) for x in (ours(*arguments), ours(*arguments), eager(*exact))
    )
    shapescript.synchronize()
    figures["error"] = max(compare(*pair, 1e-2 if is_half else 1e-4) for pair in zip(got, want, strict=True))
    assert all(map(torch.equal, got, again)), "a second call gave other bits"
    report = f"error {figures['error']:.0e}"
    if not HAS_GPU:
        return report
    timed = {"ours": ours, "eager": eager} | ({"torch.compile": compiled(workload)} if rivals else {})
    figures |= {name: seconds(function, arguments) for name, function in timed.items()}
    figures |= {f"{name}, kernels alone": busy_seconds(function, arguments) for name, function in timed.items()}
    report += f", {figures['ours'] * 1e6:.1f} us"
    report += "".join(f", {figures[name] / figures['ours']:.2f}x {name}" for name in list(timed)[1:])
    if workload.multiply_adds and not is_half:
        torch.set_float32_matmul_precision("high")
        try:
            compare(ours(*arguments), want[0], 1e-2)
            figures |= {f"{name} with tf32": seconds(timed[name], arguments) for name in ("ours", "eager")}
        finally:
            torch.set_float32_matmul_precision("highest")
        report += f"; with tf32 {figures['eager with tf32'] / figures['ours with tf32']:.2f}x eager"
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


def shared_sums(paths: Any) -> None:
    """Programs that share a sum meet in memory of their stream's, or of their graph's. Here all those run at once."""
    inputs = [torch.rand(1 << 22, device=DEVICE) for _ in range(3)]
    wanted, streams = [paths.total(x) for x in inputs], [torch.cuda.Stream() for _ in inputs]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=streams[1]):
        replayed = paths.total(inputs[0])
    torch.cuda.synchronize()
    got = list[torch.Tensor]()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1 << 24)
    for _ in range(100):
        for x, stream in zip(inputs, streams, strict=True):
            with torch.cuda.stream(stream):
                got.append(paths.total(x) if x is not inputs[0] else (graph.replay(), replayed.clone())[1])
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(got), torch.stack(wanted * 100)), "a sum gave other bits"
    compare(wanted[0], inputs[0].double().sum())


def compiled_graphs(paths: Any) -> None:
    """Inductor must leave a call out of its CUDA graphs, or a replayed forward pass would keep nothing."""
    table, ids = table_and_ids()
    step = torch.compile(lambda table, ids: paths.pick(table * 2, ids).sum(), mode="reduce-overhead")
    for _ in range(4):
        table = torch.randn_like(table, requires_grad=True)
        compare(*(torch.autograd.grad(y, table)[0] for y in (step(table, ids), (table * 2)[ids].tanh().sum())))


def attempt(name: str, check: Callable[..., str | None], *arguments: object) -> bool:
    try:
        print(f"{name:18} ok  {check(*arguments) or ''}", flush=True)
    except Exception:
        print(f"{name:18} FAILED\n{traceback.format_exc()}", flush=True)
        return False
    return True


def main(names: list[str], rivals: bool, output: Path | None) -> int:
    global shapescript
    names = names or [name for name, workload in ALL.items() if (HERE / f"{workload.source.stem}.ssx").exists()]
    names = [name for name in names if HAS_GPU or ALL[name].source != GPT2]  # Its sizes are fixed, and large.
    compilers = compile_rivals(names) if HAS_GPU and rivals else []
    shapescript = load_runtime()
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if HAS_GPU else 'no GPU: interpreting'}")
    checks = [failed_checks, primitives, gradients]
    checks += [mixed_devices, side_stream, graph_capture, shared_sums, *[compiled_graphs] * rivals] if HAS_GPU else []
    for compiler in compilers:
        compiler.wait()
    passed = [attempt(check.__name__, check, load("paths")) for check in checks]
    if HAS_GPU:
        block = torch.empty(1 << 28, device=DEVICE)
        print(f"a copy moves {2 * block.nbytes / seconds(torch.clone, [block]) / 1e9:.0f} GB/s")
    figures: dict[str, dict[str, float]] = {name: {} for name in names}
    passed += [attempt(name, check_workload, ALL[name], rivals, figures[name]) for name in names]
    print(f"{sum(passed)} of {len(passed)} passed")
    if output:
        output.write_text(json.dumps(figures, indent=2))
    return not all(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads; by default, all that are in the bundle")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write each workload's error and seconds there")
    parser.add_argument("--only-compile", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(ALL):
        parser.error(f"there is no workload {unknown.pop()}; there are {', '.join(ALL)}")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    if not options.only_compile:
        sys.exit(main(options.names, not options.no_compile, options.json))
    for workload in map(ALL.get, options.names):
        with contextlib.suppress(Exception):
            compiled(workload)(*arguments_of(workload))
