"""The real launcher, driven against a stand-in for the CUDA driver."""

import itertools
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import stand_in
import torch

import shapescript
from shapescript import commands
from shapescript.runtime import _core
from shapescript.runtime.abi import ARCHITECTURES
from shapescript.runtime.call import entries
from shapescript.runtime.cuda import architectures, gpu
from shapescript.runtime.profiling import observer
from shapescript.runtime.ssx import artifact

SOURCE = """
extern fn doubled(x: [n]) -> [n] = "test_launcher_externs.doubled"
fn pick(table: [n], ids: i64[k]) -> [k] = table[ids] + 1
fn positive(x: [n]) -> [?k] = x[x > 0]
fn outside(x: [n]) -> [n] = doubled(x + 1) + 1
fn product[T: float](a: T[m k], b: T[k n]) -> T[m n] = a @ b
fn total(x: [n]) -> [] = sum(x)
fn chain(x: [m d], up: [d h], down: [h d]) -> [m d] = relu(x @ up) @ down
"""
TABLE, IDS = torch.arange(4.0), torch.tensor([3, 0])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return stand_in.StandIn(stand_in.build(tmp_path_factory.mktemp("driver")))


@pytest.fixture
def driver(library, monkeypatch):
    """CPU tensors count as being on a GPU, whose number is `driver.ordinal`."""

    def image(self, number, real=gpu.Kernels.image):
        found = real(self, number)
        library.offered = found and (self._kernels[number].triton, found.content)
        return found

    def card_of(device):
        return gpu.Card(_core.Driver.open(library.path), library.ordinal, lambda: library.stream)

    library.reset()
    library.ordinal, library.stream = 0, 1 << 41
    monkeypatch.setattr(entries.Entries, "target", lambda self, device: "cuda")
    monkeypatch.setattr(gpu, "card_of", card_of)
    monkeypatch.setattr(gpu.Kernels, "image", image)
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
        "cuDriverGetVersion",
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


def test_an_architecture_is_named_that_can_be_built(driver, built):
    driver.capability = 110
    with pytest.raises(shapescript.DeviceError, match="--arch sm_89"):
        shapescript.load(built("sm_90")).add(TABLE)


def test_a_gpu_that_is_not_in_the_list_compiles_ptx(driver, model):
    driver.capability = 110
    assert model.pick(TABLE, IDS).tolist() == [4, 1]
    assert b".target sm_89" in driver.modules[-1].image


def test_cubins_are_lent_only_as_pytorch_lends_them():
    numbers = [int(name.removeprefix("sm_")) for name in ARCHITECTURES]
    for built, card in itertools.product(numbers, [*numbers, 88, 101, 110]):
        if architectures.choose_architecture([f"sm_{built}"], card) == (f"sm_{built}", False):
            assert card in torch.cuda.DEVICE_REQUIREMENT[built], (built, card)
    assert architectures.choose_architecture(["sm_80"], 87) == ("sm_80", True)
    assert architectures.choose_architecture(["sm_80", "sm_87"], 89) == ("sm_80", False)


@pytest.mark.parametrize(("architecture", "capability"), [("sm_90", 90), ("sm_80", 90)])
def test_code_loads_on_the_first_driver_of_cuda_12(driver, built, architecture, capability):
    driver.capability, driver.version = capability, 12000
    assert shapescript.load(built(architecture)).add(TABLE).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("version", "capability", "needed"), [("9.4", 80, r"13\.0 \(release 580 or later\)"), ("8.7", 90, r"12\.8")]
)
def test_code_that_is_too_new_names_the_driver_that_it_needs(driver, built, tmp_path, version, capability, needed):
    stored = artifact.read(built("sm_80"))
    for kernel in (kernel for code in stored.code.values() for kernel in code.kernels):
        old = kernel.architectures["sm_80"]
        kernel.architectures["sm_80"] = replace(old, ptx=old.ptx.replace(".version 8.0", f".version {version}"))
    artifact.write(stored, tmp_path / "new.ssx")
    driver.capability, driver.version = capability, 12020
    with pytest.raises(
        shapescript.DeviceError, match=rf"needs a driver for CUDA {needed}, and this one is for CUDA 12\.2"
    ):
        shapescript.load(tmp_path / "new.ssx").add(TABLE)


@pytest.mark.parametrize(("capability", "is_split"), [(80, True), (86, False), (120, False)])
def test_f32_products_take_bf16_parts_only_on_fast_tensor_cores(driver, model, capability, is_split):
    driver.capability, driver.runs_kernels = capability, False
    model.product(*torch.ones(2, 256, 256))
    assert driver.modules[driver.launches[0].function - 1].kernel.is_split == is_split


def test_each_gpu_reports_in_a_record_of_its_own(driver):
    models = {}
    for driver.ordinal in (0, 1):
        models[driver.ordinal] = shapescript.compile(SOURCE)
        models[driver.ordinal].pick(TABLE, IDS)
    assert len({launch.arguments[-4] for launch in driver.launches}) == 2
    for model in models.values():
        model.pick(TABLE, IDS + 9)
        with pytest.raises(shapescript.DomainError):
            shapescript.synchronize()


def test_programs_meet_in_memory_of_their_stream_or_of_their_graph(driver, model):
    places = []
    for driver.stream, driver.is_capturing in ((7, False), (7, False), (8, False), (7, True)):
        assert model.total(torch.ones(40_000)) == 40_000
        places.append(driver.launches[-1].arguments[-9])
    assert places[0] == places[1] and len(set(places)) == 3 and all(places)


def test_inductor_keeps_no_operator_in_a_cuda_graph(model):
    from torch._inductor.utils import is_cudagraph_unsafe_fx_node

    shapescript.compile("fn bump(mut x: [n]):\n    x = x + 1")
    for name in ("call", "forward", "backward", "call_in_place_0"):
        assert is_cudagraph_unsafe_fx_node(torch.fx.Graph().call_function(getattr(torch.ops.shapescript, name).default))


def test_a_profile_puts_events_around_launches_and_waits_only_at_its_end(model, driver, monkeypatch):
    """Each event here reads the number of launches so far as its time, in milliseconds."""
    waits = []

    def record_event(device):
        event = SimpleNamespace(time=len(driver.launches), query=lambda: False, synchronize=lambda: waits.append(1))
        event.elapsed_time = lambda end: end.time - event.time
        return event

    monkeypatch.setattr(observer, "record_event", record_event)
    with shapescript.profile() as p:
        for _ in range(2):
            model.pick(TABLE, IDS)
        assert not waits and not {"cuStreamSynchronize", "cuCtxSynchronize"} & set(driver.calls)
    assert sum(kernel["calls"] for kernel in p.kernels) == len(driver.launches)
    assert sum(kernel["seconds"] for kernel in p.kernels) == p.seconds == len(driver.launches) / 1000


def test_an_assert_does_not_wait(driver):
    f = shapescript.compile('fn f(x: [n]) -> [n]:\n    assert x < 3, "too large"\n    return x + 1').f
    f(TABLE)
    assert "cuStreamSynchronize" not in driver.calls
    with pytest.raises(shapescript.DomainError, match=r"model.ss:2:5: too large, at \[n=3\]"):
        shapescript.synchronize()
