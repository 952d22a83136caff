"""What a long-lived server relies on: little to import, threads, `fork`, and flat memory."""

import gc
import multiprocessing
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import shapescript
from shapescript import DomainError, DTypeError, ShapeError

SOURCE = """devices cpu
dtype W = bf16

struct Layer:
    weight: [3 3]

struct Net(n):
    layers: Layer[n]

fn deep(x: [... 3], net: Net(n), mut calls: i64[]) -> [... 3]:
    for layer in net.layers:
        x = x @ layer.weight
    calls = calls + 1
    return x

fn narrow(x: W[n]) -> W[n] = x * 3
fn count(n: size) -> i64[n] = arange(n)
fn rows(x: [n d]) -> [n d] = softmax(x as NonNeg, over=d) * d

fn late(x: [n], room: size) -> ([n], []):
    y = cumsum(x)
    return y * 2, sum(cumsum(ones([room]))) + sum(cumsum(y) as Pos)
"""
WITH_ARRAYS = """
import sys, numpy as np, shapescript
m = shapescript.load(sys.argv[1])
net, calls = {"layers": [{"weight": 2 * np.eye(3, dtype=np.float32)}] * 2}, np.zeros((), np.int64)
for x in (np.ones((2, 1, 3), np.float32), np.ones((2, 1, 3), np.float32), np.ones((3, 1, 2)).T):
    assert (m.deep(x, net, calls) == np.full((2, 1, 3), 4)).all()
assert calls == 3 and m.count(2).tolist() == [0, 1] and isinstance(m.count(2), np.ndarray)
assert [m.narrow(np.array([1.001, -2.5])).tolist() for _ in range(2)] == [[3, -7.5]] * 2
try:
    m.rows(-np.ones((1, 2), np.float32))
except shapescript.DomainError as error:
    print(error)
print(*(name for name in ("torch", "torch_mlir", "triton", "shapescript.frontend.program") if sys.modules.get(name)))
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("serving") / "model.ss"
    path.write_text(SOURCE)
    return path


@pytest.fixture(scope="module")
def m(source):
    return shapescript.load(source)


def python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_arrays_need_neither_pytorch_nor_a_compiler(source):
    subprocess.run([Path(sys.executable).with_name("ssc"), source, "--arch", "native"], check=True, capture_output=True)
    error = f"{source}:18:38: expected NonNeg (values in [0, inf]), got values in [-1, -1]"
    assert python(WITH_ARRAYS, source) == [error, "torch_mlir shapescript.frontend.program"]
    assert python(WITH_ARRAYS, source) == [error, ""]
    uninstalled = "import sys; sys.modules.update(torch=None, torch_mlir=None, triton=None, einops=None)\n"
    assert python(uninstalled + WITH_ARRAYS, source.with_suffix(".ssx")) == [error, ""]


def test_a_module_keeps_the_text_that_it_was_loaded_with(tmp_path):
    (main := tmp_path / "main.ss").write_text("from part import K\nfn times(x: [n]) -> [n] = x * K\n")
    (part := tmp_path / "part.ss").write_text("dim K = 2\n")
    shapescript.load(main)
    warm = shapescript.load(main)
    part.write_text("dim K = 3\n")
    modules = warm, shapescript.load(main), shapescript.load(main, {"K": 4})
    assert [(m.K, m.times(torch.ones(1)).item()) for m in modules] == [(2, 2), (3, 3), (4, 4)]
    part.unlink()
    with pytest.raises(shapescript.CompileError, match="cannot read"):
        shapescript.load(main)


def test_a_link_is_followed_anew_at_each_load(tmp_path):
    link = tmp_path / "main.ss"
    for version in (1, 2):
        (folder := tmp_path / str(version)).mkdir()
        (folder / "main.ss").write_text("from part import K\n")
        (folder / "part.ss").write_text(f"dim K = {version}\n")
        link.unlink(missing_ok=True)
        link.symlink_to(folder / "main.ss")
        assert [shapescript.load(link).K for _ in range(2)] == [version] * 2
    (tmp_path / "part.ss").write_text("dim K = 3\n")
    assert shapescript.load(link).K == 3


def test_a_failed_write_while_compiling_is_an_error_that_passes():
    script = """
import resource, numpy, shapescript
f = shapescript.compile("fn f(x: [n]) -> [n] = x * 2 + 1").f
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (512, limits[1]))
try:
    f(numpy.float32([1, 2]))
except RuntimeError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
print(f(numpy.float32([1, 2])).tolist())
"""
    error, result = python(script)
    assert error.startswith("cannot write compiled code to ") and "File too large" in error and result == "[3.0, 5.0]"


def test_a_parameter_is_updated_without_gradients():
    step, weight = shapescript.compile("fn step(mut w: [n]):\n    w = w + 1").step, torch.nn.Parameter(torch.ones(2))
    with pytest.raises(DTypeError, match=r"`w` of `step` is `mut`.* under `torch.no_grad\(\)`"):
        step(weight)
    with torch.no_grad():
        step(weight)
    assert weight.tolist() == [2, 2]


@pytest.mark.long
def test_pytorch_may_be_imported_later(source):
    script = """
import sys, shapescript
m = shapescript.load(sys.argv[1])
before = m.count(2)
import torch
compiled = torch.compile(m.rows, backend="eager", fullgraph=True)
print(type(before).__name__, type(m.count(2)).__name__, m.W, compiled(torch.ones(1, 2)).tolist())
"""
    assert python(script, source) == ["ndarray Tensor torch.bfloat16 [[1.0, 1.0]]"]


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_a_repeated_call_with_structs_is_checked_like_the_first(m, make, monkeypatch):
    def floats(*shape):
        return make(np.ones(shape, np.float32))

    def net(depth):
        return {"layers": [{"weight": floats(3, 3)} for _ in range(depth)]}

    calls = make(0)
    for depth in (1, 2):
        m.deep(floats(2, 2, 3), net(depth), calls)
    with monkeypatch.context() as patch:
        patch.delattr(type(m.deep._executable), "check")  # the way through Python's checks
        for depth, shape in ((1, (3,)), (2, (4, 3)), (1, (2, 0, 3)), (2, (1, 2, 2, 3))):
            assert m.deep(floats(*shape), calls=calls, net=net(depth)).tolist() == (floats(*shape) * 3**depth).tolist()
    assert calls == 6
    for kind, message, arguments in (
        (ShapeError, r"`x` of `deep` should be", (floats(), net(1), calls)),
        (ShapeError, r"`net.layers\[0\].weight`", (floats(3), {"layers": [{"weight": floats(3)}]}, calls)),
        (DTypeError, "has no `weight`", (floats(3), {"layers": [{}]}, calls)),
        (DTypeError, "should be a tensor", (floats(3), net(1), 6)),
        (DTypeError, "must hold exactly i64", (floats(3), net(1), make(np.int32(6)))),
    ):
        with pytest.raises(kind, match=message):
            m.deep(*arguments)
    x = floats(4)
    with pytest.raises(ShapeError, match="shares memory with `x`"):
        m.deep(x[:3], net(1), x[2:].view(calls.dtype).reshape(()))


def test_arrays_that_must_not_be_written_or_read_plainly(m):
    net, calls = {"layers": []}, np.array(0)
    m.deep(np.ones(3, np.float32), net, calls)
    calls.flags.writeable = False
    with pytest.raises(DTypeError, match="must be a writable array"):
        m.deep(np.ones(3, np.float32), net, calls)
    with pytest.raises(DTypeError, match="masked array"):
        m.rows(np.ma.ones((1, 2), np.float32))
    with pytest.raises(DTypeError, match=r"should hold floats \(bf16\), got integers \(uint16\)"):
        m.narrow(np.ones(2, np.uint16))


def test_many_threads_from_the_first_call_on(source):
    m = shapescript.load(source)

    def call(i):
        x = torch.full((2000, 300), i - 5.0, requires_grad=i % 2 == 0)
        try:
            y = m.rows(x.numpy() if i % 4 == 1 else x)
        except DomainError:
            return None
        if x.requires_grad:
            (y[:, 0].sum()).backward()
            assert float(x.grad[7, 0]) == pytest.approx(299 / 300)
        return float(y[3, 4].item())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(40))) == [None] * 5 + [pytest.approx(1)] * 35


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_compiles(m):
    x = np.ones((2000, 300), np.float32)
    m.rows(x)
    other = shapescript.compile(
        "fn f(x: [n d]) -> [n] = logsumexp(x + 0.125, over=d)\nfn g(x: [n d]) -> [] = max(x) + 0.125"
    )
    (compiling := threading.Thread(target=other.f, args=[x])).start()

    def child():
        sys.exit(not (np.allclose(m.rows(x), 1) and other.g(x) == 1.125 and other.f(x).shape == (2000,)))

    compiling.join(0.05)
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(120)
    process.kill()
    compiling.join()
    assert process.exitcode == 0


def test_a_child_that_is_the_first_to_load_shapescript(m, source):
    """It has threads only if its parent had no OpenMP. A bare OpenMP region stands for PyTorch's, which is slow to import."""
    script = """
import ctypes, os, signal, sys
os.environ.update(OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1")
for has_pool in (False, True):
    if has_pool:
        ctypes.CDLL(sys.argv[2]).GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
    if not os.fork():
        signal.alarm(60)
        ctypes.CDLL(sys.argv[2])
        import numpy, shapescript
        rows = shapescript.load(sys.argv[1]).rows(numpy.ones((2000, 300), numpy.float32))
        print(numpy.allclose(rows, 1), len(os.listdir("/proc/self/task")), flush=True)
        os._exit(0)
    os.wait()
"""
    m.rows(np.ones((1, 2), np.float32))  # The children find it in the cache.
    open_mp = re.search(r"/\S*libgomp\S*", Path("/proc/self/maps").read_text())[0]
    assert python(script, source, open_mp) == ["True 2", "True 1"]


def resident_bytes():
    gc.collect()
    return 1024 * int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.long
def test_a_million_calls_leave_memory_flat(m):
    """A tenth fail: on an argument, or with a result and intermediates made, on a value or for want of memory."""
    x = torch.ones(64)
    failing = [(DomainError, -x, 2), (MemoryError, x, 2**55), (DomainError, -x, 3), (ShapeError, x[None], 2)]

    def run(count):
        failures = 0
        for i in range(count // 10):
            for _ in range(9):
                m.late(x, 2)
            kind, *arguments = failing[i % 4]
            try:
                m.late(*arguments)
            except kind:
                failures += 1
        assert failures == count // 10
        return resident_bytes(), sys.getrefcount(x), sys.getallocatedblocks()

    before, after = run(10_000), run(1_000_000)
    assert after[0] - before[0] < 1 << 20 and after[1] == before[1] and after[2] - before[2] < 1000


def test_a_training_step_leaves_nothing_for_the_collector(m):
    x = torch.ones(2, 3, requires_grad=True)
    m.rows(x).sum().backward()
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is torch.Tensor for each in gc.get_objects())
        for _ in range(20):
            m.rows(x * 2).sum().backward()
            m.rows(x.double())
        assert sum(type(each) is torch.Tensor for each in gc.get_objects()) == before
    finally:
        gc.enable()
