"""Runs other tests again, on a core that is built to catch any stray access."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind
import pytest

from shapescript.runtime.call.entries import supported_cpus

HERE = Path(__file__).parent
CORE = HERE.parents[1] / "runtime/core"
SOURCES = [*sorted(CORE.glob("*.cpp")), *sorted(CORE.glob("python/*.cpp"))]


def run_tests(folder, sources, flags, tests, **environment):
    core, binding = folder / "_core.so", Path(nanobind.source_dir())
    headers = [CORE, nanobind.include_dir(), binding.parent / "ext/robin_map/include", sysconfig.get_path("include")]
    whole = folder / "whole.cpp"  # One unit compiles several times sooner.
    whole.write_text("".join(f'#include "{source}"\n' for source in sources))
    options = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", *flags, *(f"-I{path}" for path in headers)]
    subprocess.run(["c++", *options, whole, binding / "nb_combined.cpp", "-o", core, "-ldl"], check=True)
    environment |= {"OTHER_CORE": str(core), "PYTHONPATH": os.pathsep.join(map(str, (HERE, HERE.parent)))}
    command = [sys.executable, "-m", "pytest", "-qsx", "-p", "other_core", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(command, cwd=HERE.parent, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-6000:]


@pytest.mark.long
def test_the_core_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run_tests(
        tmp_path,
        SOURCES,
        ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
        [
            "runtime/test_calls.py",
            "cuda/test_launcher.py",
            "-k",
            # The last three run `ssc`, which forks. GCC's sanitizer may leave its allocator locked in the child.
            "not file and not tritons and not shared and not seldom and not built and not cuda_12 and not too_new",
        ],
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0",
    )


@pytest.mark.long
def test_kernels_with_every_buffer_against_a_guard_page(tmp_path):
    sources = [
        *(path for path in SOURCES if path.stem != "workspace"),
        HERE / "guarded_workspace.cpp",
    ]
    tests = ["lowering/test_kernels.py", "-k", f"test_values_on_each_cpu and {supported_cpus()[0]}"]
    run_tests(tmp_path, sources, [], tests, GUARD_RESULTS="1")
