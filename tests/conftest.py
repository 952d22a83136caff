import gc
import os
import re
import zlib
from collections import Counter

import ptx
import pytest
from cubin_checks import check_cubin
from guarded import guard_new_tensors
from hypothesis import HealthCheck, settings

from shapescript.lowering.native.target import CPUS
from shapescript.runtime.cuda import interpreter

BACKENDS = ("native", "torch", "cuda-interpreter")
IS_LONG = os.environ.get("SHAPESCRIPT_FUZZ") == "long"

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, print_blob=True)
settings.load_profile("long" if IS_LONG else "quick")


def pytest_addoption(parser):
    parser.addoption("--ptx", metavar="ARCH", help="run the compiled PTX, such as sm_90's, in the interpreter's place")
    parser.addoption("--c-library", metavar="CPU", help="call native functions through C libraries, such as aarch64's")
    parser.addoption("--xla", action="store_true", help="run the StableHLO of native functions on XLA instead")


def pytest_configure(config):
    config.addinivalue_line("markers", "ptx(**options): run the compiled PTX, with the options of `ptx.emulating`")
    config.addinivalue_line(
        "markers", "long(cases=''): leave the cases whose names match a pattern to `make test-long`"
    )
    config.addinivalue_line("markers", "sampled: leave all but every fourth case to `make test-long`")
    if config.getoption("numprocesses", None):  # The workers share the cores, so a thread that spins holds another up.
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_modifyitems(config, items):
    cases = Counter()

    def is_long(item):
        mark = item.get_closest_marker("long")
        if mark and re.search(mark.kwargs.get("cases", ""), item.name.partition("[")[2]):
            return True
        cases[test := item.nodeid.partition("[")[0]] += 1
        return item.get_closest_marker("sampled") is not None and cases[test] % 4 != 1

    if not IS_LONG and not any(map(config.getoption, ("--ptx", "--c-library", "--xla"))):
        config.hook.pytest_deselected(items=(left := list(filter(is_long, items))))
        items[:] = sorted(set(items) - set(left), key={item: i for i, item in enumerate(items)}.get)
    items.sort(
        key=lambda item: item.path.name != "test_doctor.py"
    )  # At the end, its slowest test would leave a core idle.
    gc.freeze()  # Each full collection would go through all that PyTorch, JAX and transformers have imported.


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHAPESCRIPT_CACHE", str(tmp_path_factory.mktemp("cache")))
        # The processes of one run share what Triton compiles.
        own = tmp_path_factory.getbasetemp()
        patch.setenv("TRITON_CACHE_DIR", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "triton"))
        yield


@pytest.fixture(autouse=True, scope="session")
def c_libraries(request, tmp_path_factory):
    if not (cpu := request.config.getoption("--c-library")):
        yield
        return
    from c_library import backend, processes

    folder = tmp_path_factory.mktemp("libraries")
    server = processes.Server(folder, CPUS[cpu].architecture)
    with backend.through_libraries(cpu, server, folder):
        yield
    server.close()


@pytest.fixture(autouse=True, scope="session")
def on_xla(request):
    if not request.config.getoption("--xla"):
        yield
        return
    from stablehlo import xla

    with xla.in_place_of_native():
        yield


@pytest.fixture(autouse=True)
def emulator(request):
    """The PTX emulator, if the test's `ptx` mark or `--ptx` asks for it."""
    mark, architecture = request.node.get_closest_marker("ptx"), request.config.getoption("--ptx")
    if not (mark or architecture):
        yield None
        return
    # With as few multiprocessors as the interpreter has, small tensors reach the plans that are meant for large ones.
    options = (
        mark.kwargs if mark else {"architecture": architecture, "multiprocessors": interpreter.Interpreter.workers}
    )
    with ptx.emulating(**options) as running:
        yield running


@pytest.fixture
def compiling_interpreter(emulator, monkeypatch):
    """The interpreter accepts more than Triton's compiler does, so the kernels that it runs are compiled too.

    That takes most of these tests' time, so `make test` does it for one kernel in six.
    """

    def interpret(kernel, *launch, run=interpreter.interpret):
        if IS_LONG or zlib.crc32(kernel.source.encode()) % 6 == 0:
            check_cubin(kernel, "sm_90")
        run(kernel, *launch)

    if not emulator:
        monkeypatch.setattr(interpreter, "interpret", interpret)


@pytest.fixture
def each_plan(emulator, monkeypatch):
    """Calls a function again and again, each time without the optional kernels that it has run so far."""
    withdrawn, launched = set(), []

    def interpret(kernel, *launch, run=interpreter.interpret):
        launched.append(kernel)
        run(kernel, *launch)

    def offers(launcher, number):
        kernel = launcher.kernels[number].triton
        return kernel not in withdrawn and (not emulator or emulator.offers(kernel))

    def results(function, arguments):
        withdrawn.clear()
        while True:
            launched.clear()
            yield function(*arguments), list(launched)
            if not any(kernel.is_optional for kernel in launched):
                return
            withdrawn.update(launched)

    guard_new_tensors(monkeypatch)
    monkeypatch.setattr(interpreter, "interpret", interpret)
    monkeypatch.setattr(interpreter.Interpreter, "offers", offers)
    return results


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "cuda-interpreter":
        request.getfixturevalue("compiling_interpreter")
    return request.param
