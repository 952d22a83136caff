"""A C library's CUDA calls, against the stand-in driver. `make test-c` runs this.

It needs a process of its own, as the library finds the stand-in under the real driver's name.
"""

import ctypes

import pytest
import stand_in
import torch

import shapescript
from c_library.binding import CUDA, Binding, Described
from c_library.processes import ThisProcess
from shapescript import ahead_of_time, compiler
from shapescript.c_library import building
from shapescript.frontend import program
from shapescript.frontend.source import Source

SOURCE = """
struct Table:
    rows: [4]

fn pick(table: Table, ids: i64[k]) -> [k] = table.rows[ids] + 1
fn positive(x: [n]) -> [?k] = x[x > 0]
fn product(a: [m k], b: [k n]) -> [m n] = a @ b
fn total(x: [n]) -> [] = sum(x)
"""
TABLE, IDS, STREAM = {"rows": torch.arange(4.0)}, torch.tensor([3, 0]), 1 << 41


class Driver(stand_in.StandIn):
    """It finds a kernel by its image, and keeps count of the memory that is in use."""

    stream = STREAM

    def __init__(self, library):
        super().__init__(library)
        self.kernels, self.memory = {}, {}

    def cuModuleLoadData(self, module, image):
        head = ctypes.string_at(image, 64)
        starting_so = (pair for pair in self.kernels.items() if pair[0].startswith(head))
        content, kernel = next(pair for pair in starting_so if ctypes.string_at(image, len(pair[0])) == pair[0])
        self.offered = kernel, content
        super().cuModuleLoadData(module, image)

    def cuMemAllocAsync(self, address, count, stream):
        assert self.contexts and stream == self.stream
        block = torch.empty(count, dtype=torch.uint8)
        self.memory[block.data_ptr()] = block
        stand_in.put(address, block.data_ptr())

    def cuMemFreeAsync(self, address, stream):
        assert self.contexts and stream == self.stream
        del self.memory[address]

    def cuMemcpyHtoDAsync_v2(self, into, source, count, stream):
        assert into in self.memory and stream == self.stream
        ctypes.memmove(into, source, count)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    driver = Driver(stand_in.build(folder))
    (folder / "libcuda.so.1").symlink_to(driver.path)

    def with_cubins(*arguments, real=compiler.with_cubins):
        code = real(*arguments)
        for kernel in (kernel for each in code.values() for kernel in each.kernels):
            for own in kernel.architectures.values():
                driver.kernels |= dict.fromkeys([own.cubin, own.ptx.encode()], kernel.triton)
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "with_cubins", with_cubins)
        patch.setenv("LDFLAGS", f"-Wl,-rpath,{folder}")
        targets = ahead_of_time.Targets(["cpu", "cuda"], ["x86-64"], ["sm_80"])
        return driver, building.build(program.check(Source("model.ss", SOURCE)).main, targets, True, folder)


@pytest.fixture
def driver(built):
    built[0].reset()
    built[0].capability = 80
    yield built[0]
    assert (built[0].faults, built[0].contexts, built[0].memory) == ([], [], {})


@pytest.fixture
def c(built, driver):
    binding = Binding(built[1], ThisProcess(), CUDA)
    binding.context = (0, 0, 0, 0, STREAM, False, 0)
    return binding


def test_a_call_runs_on_the_callers_stream_and_never_waits(c, driver):
    assert c.call("pick", TABLE, IDS).tolist() == [4, 1] and c.call("total", torch.ones(40_000)) == 40_000
    assert {launch.stream for launch in driver.launches} == {STREAM} and not stand_in.WAITS & set(driver.calls)
    assert c.call("positive", torch.tensor([1.0, -2, 3])).tolist() == [1, 3]
    assert driver.calls.count("cuStreamSynchronize") == 1


def test_the_same_library_serves_the_cpu(c, driver):
    with pytest.raises(shapescript.DeviceError, match="should be on cuda:0 like the tensors before it, got cpu"):
        c.call("pick", TABLE, Described(IDS, device=(1, 0)))
    c.device = (1, 0)
    assert c.call("pick", TABLE, IDS).tolist() == [4, 1] and not driver.calls


@pytest.mark.parametrize("raiser", ["synchronize", "the next call"])
def test_a_failed_check_is_reported_later_and_once(c, raiser):
    with pytest.raises(shapescript.DomainError) as wanted:
        shapescript.compile(SOURCE, backend="torch").pick(TABLE, IDS + 9)
    c.call("pick", TABLE, IDS + 9)
    with pytest.raises(shapescript.DomainError) as got:
        c.check(c.run("model_synchronize")) if raiser == "synchronize" else c.call("positive", TABLE["rows"])
    assert str(got.value) == str(wanted.value) and c.call("pick", TABLE, IDS).tolist() == [4, 1]


@pytest.mark.parametrize("allows_tf32", [False, True])
def test_tf32_is_used_only_if_it_is_allowed(c, driver, allows_tf32):
    c.context = (0, 0, 0, 0, STREAM, allows_tf32, 0)
    assert c.call("product", torch.ones(32, 32), torch.ones(32, 32)).eq(32).all()
    assert driver.modules[driver.launches[0].function - 1].kernel.is_tf32 == allows_tf32


def test_each_gpu_gets_the_code_that_it_can_run(c, driver):
    for ordinal, driver.capability, is_cubin in ((1, 86, True), (2, 120, False)):
        c.device = (2, ordinal)
        assert c.call("pick", TABLE, IDS).tolist() == [4, 1]
        assert (
            driver.modules[-1].image.startswith(b"\x7fELF") == is_cubin and driver.modules[-1].context == 1100 + ordinal
        )
    c.device, driver.capability = (2, 3), 75
    with pytest.raises(shapescript.DeviceError, match="this GPU is sm_75, and kernels need sm_80 or later"):
        c.call("pick", TABLE, IDS)
    driver.capability, driver.version = 80, 11080
    with pytest.raises(
        shapescript.DeviceError, match=r"CUDA 12.0 \(release 525 or later\), and this one is for CUDA 11.8"
    ):
        c.call("pick", TABLE, IDS)


@pytest.mark.parametrize("name", ["cuMemAllocAsync", "cuLaunchKernel", "cuStreamSynchronize"])
def test_a_driver_error_is_a_status_and_leaks_nothing(c, driver, name):
    driver.failing = name
    with pytest.raises(OSError, match=f"{name} failed with CUDA_ERROR_LAUNCH_FAILED"):
        c.call("positive", TABLE["rows"])
    driver.failing = None
    assert c.call("positive", TABLE["rows"]).tolist() == [1, 2, 3]


def test_weights_are_loaded_on_the_gpu(c, tmp_path):
    shapescript.save_weights(tmp_path / "table", TABLE, shapescript.compile(SOURCE).Table)
    assert c.load("Table", tmp_path / "table").rows.tolist() == [0, 1, 2, 3]
