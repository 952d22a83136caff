import os

import pytest
from cubin_checks import check_cubin
from guarded import guard_new_tensors
from hypothesis import HealthCheck, settings

from shapescript.runtime import interpreter

BACKENDS = ("native", "torch", "cuda-interpreter")

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, print_blob=True)
settings.load_profile("long" if os.environ.get("SHAPESCRIPT_FUZZ") == "long" else "quick")


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHAPESCRIPT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture
def compiling_interpreter(monkeypatch):
    """The interpreter accepts more than Triton's compiler does, so each kernel that it runs is compiled too."""

    def interpret(kernel, *launch, run=interpreter.interpret):
        check_cubin(kernel)
        run(kernel, *launch)

    monkeypatch.setattr(interpreter, "interpret", interpret)


@pytest.fixture
def each_plan(monkeypatch):
    """Calls a function again and again, each time without the optional kernels that it has run so far."""
    withdrawn, launched = set(), []

    def interpret(kernel, *launch, run=interpreter.interpret):
        launched.append(kernel)
        run(kernel, *launch)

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
    monkeypatch.setattr(interpreter.Interpreter, "offers", lambda self, i: self.kernels[i].triton not in withdrawn)
    return results


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "cuda-interpreter":
        request.getfixturevalue("compiling_interpreter")
    return request.param
