"""Compiles Triton source to PTX and cubins, and drops the plans that do not fit an architecture. It needs no GPU."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from shapescript.lowering.errors import ToolError
from shapescript.runtime.abi import ARCHITECTURES, FAST_TENSOR_CORES, DeviceCode, TritonKernel

DEFAULT_ARCHITECTURES = ("sm_80", "sm_90")
_OPTIONS = {
    # Fusing multiplies into adds would let two computations of one value differ, which `argmax` cannot bear.
    "enable_fp_fusion": False,
    # Otherwise `log`, `abs` and `ceil` take a subnormal for 0.
    "enable_reflect_ftz": False,
}
_MOST_WARPS = 8
_FIRST_WITH_TMA, _FIRST_BLACKWELL = 90, 100
_TABLE_BYTES = 48  # what `sin` and `cos` keep on the stack, which is no spill
_SLIGHT_SPILL_BYTES = 32  # Less costs too little to give up a pipeline stage for.
_BAD_SPILL_BYTES = 128  # Less costs too little to give up a plan for.


def _triton() -> Any:
    try:
        return importlib.import_module("triton")
    except ImportError:
        raise ToolError("building for CUDA needs the `triton` package, which runs on Linux") from None


def _resources(cubin: bytes, folder: str) -> tuple[int, int]:
    """A thread's registers, and the bytes that ptxas could not keep in them."""
    path = Path(folder, "kernel.cubin")
    path.write_bytes(cubin)
    command = [_triton().knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return max(map(int, re.findall(r"REG:(\d+)", report))), max(map(int, re.findall(r"STACK:(\d+)", report)))


def _for_old_drivers(knobs: Any, capability: int) -> dict[str, int]:
    """Gives Triton's options for code that loads on any driver of CUDA 12, where the architecture allows.

    Triton brings two assemblers, and from 3.9 on would give sm_90 to CUDA 13's. And a driver compiles only PTX
    that is no newer than itself, which matters for the architectures whose PTX serves later GPUs.
    """
    if capability < _FIRST_BLACKWELL:
        knobs.ptxas_blackwell = knobs.ptxas.path
    return {"ptx_version": 80} if capability < _FIRST_WITH_TMA and knobs.ptxas.version.startswith("12.") else {}


def _compile_elsewhere(kernel: TritonKernel, architecture: str) -> DeviceCode | None:
    """Triton that was imported under `TRITON_INTERPRET` can compile nothing, so another process does."""
    script = f"import pickle, sys, {__name__} as here; "
    script += "pickle.dump(here.compile_kernel(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)"
    done = subprocess.run(
        [sys.executable, "-P", "-c", script],
        input=pickle.dumps((kernel, architecture)),
        capture_output=True,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        check=False,
    )
    if done.returncode:
        raise ToolError(f"compiling a CUDA kernel failed: {done.stderr.decode(errors='replace').strip()}")
    code: DeviceCode | None = pickle.loads(done.stdout)
    return code


def compile_kernel(kernel: TritonKernel, architecture: str) -> DeviceCode | None:
    """A kernel that does not fit is tried again with fewer stages or more warps. Then an optional one is dropped."""
    triton = _triton()
    if architecture not in ARCHITECTURES:
        raise ToolError(f"there is no code generator for {architecture}, only for {', '.join(ARCHITECTURES)}")
    capability = int(architecture.removeprefix("sm_"))
    if (kernel.descriptor_bytes and capability < _FIRST_WITH_TMA) or (
        kernel.is_split and capability not in FAST_TENSOR_CORES
    ):
        return None
    if triton.knobs.runtime.interpret:
        return _compile_elsewhere(kernel, architecture)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    hints = {(i,): [["tt.divisibility", multiple]] for i, multiple in enumerate(kernel.multiples) if multiple > 1}
    warps, stages = kernel.warps, kernel.stages
    with tempfile.TemporaryDirectory() as folder, triton.knobs.compilation.scope(), triton.knobs.nvidia.scope():
        triton.knobs.compilation.disable_line_info = True  # It would put a temporary path into the cubin.
        options = _OPTIONS | _for_old_drivers(triton.knobs.nvidia, capability)
        path = Path(folder, "kernel.py")  # Triton reads a function's source from its file.
        path.write_text(kernel.source)
        function = runpy.run_path(str(path))["kernel"]
        signature = dict(zip(function.arg_names, kernel.parameters, strict=True))
        source = triton.compiler.ASTSource(function, signature, attrs=hints)
        while True:
            compiled = triton.compile(source, target, options | {"num_warps": warps, "num_stages": stages})
            used, cubin = compiled.metadata, compiled.asm["cubin"]
            is_too_large = used.shared > ARCHITECTURES[architecture].shared_bytes
            is_too_large |= used.global_scratch_size > kernel.descriptor_bytes
            registers, spilled = _resources(cubin, folder)
            spilled -= _TABLE_BYTES * bool(re.search(r"tl\.(sin|cos)", kernel.source))
            if is_too_large and stages > 1:
                stages -= 1
            elif spilled > 0 and warps < _MOST_WARPS:
                warps *= 2
            elif spilled > _SLIGHT_SPILL_BYTES and stages > 2:
                stages -= 1
            elif (is_too_large or spilled > _BAD_SPILL_BYTES) and kernel.is_optional:
                return None
            elif is_too_large:
                raise ToolError(f"a kernel needs more memory than {architecture} gives a block")
            else:
                return DeviceCode(cubin, compiled.asm["ptx"], 32 * used.num_warps, used.shared, registers)


def compile_kernels(wanted: Iterable[tuple[TritonKernel, str]]) -> dict[tuple[TritonKernel, str], DeviceCode | None]:
    """Compiles each distinct pair of a kernel and an architecture once, on all cores."""
    _triton()  # once, before the workers fork
    # Not threads: Triton parses Python, which CPython 3.11 cannot do on two at once.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        jobs = {key: pool.submit(compile_kernel, *key) for key in dict.fromkeys(wanted)}
        return {key: job.result() for key, job in jobs.items()}
