"""The real launcher, driven against a stand-in for the CUDA driver."""

import importlib.util
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import stand_in
import torch
from triton.backends.nvidia.driver import make_launcher

import shapescript
from shapescript import commands
from shapescript.runtime import _core, cuda, entries

SOURCE = """
extern fn doubled(x: [n]) -> [n] = "test_launcher_externs.doubled"
fn pick(table: [n], ids: i64[k]) -> [k] = table[ids] + 1
fn positive(x: [n]) -> [?k] = x[x > 0]
fn outside(x: [n]) -> [n] = doubled(x + 1) + 1
fn product[T: float](a: T[m k], b: T[k n]) -> T[m n] = a @ b
fn chain(x: [m d], up: [d h], down: [h d]) -> [m d] = relu(x @ up) @ down
"""
TABLE, IDS = torch.arange(4.0), torch.tensor([3, 0])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return stand_in.StandIn(stand_in.build(tmp_path_factory.mktemp("driver")))


@pytest.fixture
def driver(library, monkeypatch):
    """CPU tensors count as being on a GPU, whose number is `driver.ordinal`."""

    def image(self, number, real=cuda.Kernels.image):
        found = real(self, number)
        library.offered = found and (self._kernels[number].triton, found.content)
        return found

    def card_of(device):
        return cuda.Card(_core.Driver.open(library.path), library.ordinal, lambda: library.stream)

    library.reset()
    library.ordinal, library.stream = 0, 1 << 41
    monkeypatch.setattr(entries.Entries, "target", lambda self, device: "cuda")
    monkeypatch.setattr(cuda, "card_of", card_of)
    monkeypatch.setattr(cuda.Kernels, "image", image)
    yield library
    assert (library.faults, library.contexts, library.capture_mode) == ([], [], 0)
    library.failing = None
    shapescript.synchronize()


@pytest.fixture
def model(driver):
    return shapescript.compile(SOURCE)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a `.ssx` file for one architecture."""
    source = tmp_path_factory.mktemp("built") / "add.ss"
    source.write_text("fn add(x: [n]) -> [n] = x + 1")

    def build(architecture):
        output = source.with_name(f"{architecture}.ssx")
        if not output.exists():
            assert commands.ssc([str(source), "--arch", architecture, "-o", str(output)]) == 0
        return output

    return build


def test_a_call_runs_on_the_current_stream_and_never_waits(driver, model):
    for driver.stream in (1 << 41, 0):
        driver.launches.clear()
        assert model.pick(TABLE, IDS).tolist() == [4, 1]
        assert {launch.stream for launch in driver.launches} == {driver.stream}
    assert not stand_in.WAITS & set(driver.calls)


def test_a_later_call_only_launches_so_a_graph_can_capture_it(driver, model):
    model.pick(TABLE, IDS)
    driver.calls.clear()
    model.pick(TABLE, IDS)
    assert set(driver.calls) == {"cuCtxPushCurrent_v2", "cuLaunchKernel", "cuCtxPopCurrent_v2"}


def test_each_gpu_gets_its_own_context(driver):
    for driver.ordinal in (1, 0):
        shapescript.compile(SOURCE).pick(TABLE, IDS)
        assert driver.modules[-1].context == 1100 + driver.ordinal


def test_a_size_that_depends_on_data_waits_once(driver, model):
    assert model.positive(torch.tensor([1.0, -2, 3])).tolist() == [1, 3]
    assert driver.calls.count("cuStreamSynchronize") == 1


def test_an_extern_is_given_a_copy_made_on_the_stream(driver, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "test_launcher_externs", SimpleNamespace(doubled=lambda x: x * 2))
    assert model.outside(TABLE).tolist() == [3, 5, 7, 9]
    assert "cuMemcpyDtoDAsync_v2" in driver.calls and not stand_in.WAITS & set(driver.calls)


def test_a_plan_with_scratch_memory(driver, model):
    x, up, down = torch.randn(70, 5), torch.randn(5, 3), torch.randn(3, 5)
    torch.testing.assert_close(model.chain(x, up, down), (x @ up).relu() @ down)
    (launch,) = driver.launches
    assert launch.arguments[-7] != 0


def test_gradients(driver, model):
    table = TABLE.clone().requires_grad_()
    model.pick(table, torch.tensor([3, 0, 3])).sum().backward()
    assert table.grad.tolist() == [1, 0, 0, 2]


@pytest.mark.parametrize("raiser", ["synchronize", "the same function", "another function"])
def test_a_failed_check_is_raised_later_and_once(driver, model, raiser):
    with pytest.raises(shapescript.DomainError) as expected:
        shapescript.compile(SOURCE, backend="torch").pick(TABLE, torch.tensor([1 << 40, 0]))
    model.pick(TABLE, torch.tensor([1 << 40, 0]))
    assert not stand_in.WAITS & set(driver.calls)
    with pytest.raises(shapescript.DomainError, match=r"^model\.ss:3:") as raised:
        if raiser == "synchronize":
            shapescript.synchronize()
        model.pick(TABLE, IDS) if raiser == "the same function" else model.positive(TABLE)
    assert str(raised.value) == str(expected.value)
    assert model.pick(TABLE, IDS).tolist() == [4, 1]


@pytest.mark.parametrize(("precision", "is_tf32"), [("highest", False), ("high", True)])
def test_f32_products_follow_the_precision_setting(driver, model, precision, is_tf32):
    before, x = torch.get_float32_matmul_precision(), torch.ones(32, 32)
    torch.set_float32_matmul_precision(precision)
    try:
        assert model.product(x, x).eq(32).all()
    finally:
        torch.set_float32_matmul_precision(before)
    assert driver.modules[driver.launches[0].function - 1].kernel.is_tf32 == is_tf32


@pytest.mark.parametrize("available", [227 << 10, 48 << 10])
def test_much_shared_memory_is_asked_for_or_done_without(driver, model, available):
    driver.shared_bytes, x = available, torch.ones(256, 256, dtype=torch.float16)
    assert model.product(x, x).eq(256).all()
    assert (driver.launches[0].shared_bytes > 48 << 10) == (available > 48 << 10)


@pytest.mark.parametrize(
    "name",
    [
        "cuDeviceGet",
        "cuDeviceGetAttribute",
        "cuCtxPushCurrent_v2",
        "cuThreadExchangeStreamCaptureMode",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuLaunchKernel",
        "cuMemcpyDtoHAsync_v2",
        "cuStreamSynchronize",
    ],
)
def test_a_driver_error_is_raised_and_the_next_call_works(driver, model, name):
    driver.failing = name
    with pytest.raises(RuntimeError, match=rf"{name} failed with CUDA_ERROR_LAUNCH_FAILED \(719\)"):
        model.positive(TABLE)
    driver.failing = None
    assert model.positive(TABLE).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "name", ["cuInit", "cuDevicePrimaryCtxRetain", "cuMemHostAlloc", "cuFuncSetAttribute", "cuCtxSynchronize"]
)
def test_an_error_in_a_step_that_is_seldom_taken(driver, model, name, tmp_path, monkeypatch):
    again = tmp_path / "link.so"  # The core takes another path for a driver that it has not yet set up.
    again.symlink_to(driver.path)
    monkeypatch.setattr(driver, "path", str(again))
    driver.failing, driver.runs_kernels, x = name, False, torch.ones(256, 256, dtype=torch.float16)
    with pytest.raises(RuntimeError, match=f"{name} failed"):
        model.product(x, x)
        shapescript.synchronize()


def test_a_missing_driver(tmp_path):
    with pytest.raises(RuntimeError, match="cannot open the CUDA driver"):
        _core.Driver.open(str(tmp_path / "libcuda.so.1"))


@pytest.mark.parametrize(
    ("architecture", "capability", "is_cubin"), [("sm_90", 90, True), ("sm_80", 86, True), ("sm_80", 120, False)]
)
def test_a_file_serves_a_gpu_by_its_cubin_or_its_ptx(driver, built, architecture, capability, is_cubin):
    driver.capability = capability
    assert shapescript.load(built(architecture)).add(TABLE).tolist() == [1, 2, 3, 4]
    assert driver.modules[-1].image.startswith(b"\x7fELF") == is_cubin


@pytest.mark.parametrize(("capability", "message"), [(80, "--arch sm_80"), (100, "--arch sm_100"), (75, "need sm_80")])
def test_a_gpu_that_a_file_has_no_code_for(driver, built, capability, message):
    driver.capability = capability
    with pytest.raises(shapescript.DeviceError, match=message):
        shapescript.load(built("sm_90")).add(TABLE)


def test_tritons_own_launcher_asks_the_driver_for_the_same(driver, model, tmp_path):
    x = torch.ones(256, 256, dtype=torch.float16)
    model.product(x, x)
    (ours,) = driver.launches
    module, driver.runs_kernels = driver.modules[ours.function - 1], False
    source, extension = tmp_path / "launcher.c", tmp_path / "launcher.so"
    source.write_text(
        make_launcher({}, dict(enumerate(module.kernel.parameters)), None).replace("libcuda.so.1", driver.path)
    )
    headers = [f"-I{stand_in.CUDA_HEADERS}", f"-I{sysconfig.get_path('include')}"]
    subprocess.run(["cc", "-shared", "-fPIC", *headers, source, driver.path, "-o", extension], check=True)
    theirs = importlib.util.module_from_spec(importlib.util.spec_from_file_location("__triton_launcher", extension))
    driver.contexts.append(module.context)
    shape = (module.kernel.warps, 1, ours.shared_bytes)
    theirs.launch(
        *ours.grid, ours.stream, ours.function, 0, 0, None, None, shape, None, None, None, *ours.arguments[:-2]
    )
    driver.contexts.pop()
    assert driver.launches == [ours, ours]
