"""Compiles Triton source to PTX and cubins, and drops the plans that do not fit an architecture. It needs no GPU."""

from __future__ import annotations

import importlib
import itertools
import multiprocessing
import re
import runpy
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from shapescript.lowering.toolchain import ToolError
from shapescript.runtime.abi import DeviceCode, TritonKernel

# The shared memory that a block may have. Code for sm_80 also serves sm_86 to sm_89, so it keeps to their limit.
_SHARED_BYTES = dict.fromkeys(("sm_80", "sm_86", "sm_87", "sm_89"), 99 << 10) | {
    "sm_90": 227 << 10,
    "sm_100": 227 << 10,
    "sm_103": 227 << 10,
    "sm_120": 99 << 10,
    "sm_121": 99 << 10,
}
ARCHITECTURES = tuple(_SHARED_BYTES)
DEFAULT_ARCHITECTURES = ("sm_80", "sm_90")
_OPTIONS = {
    # Fusing multiplies into adds would let two computations of one value differ, which `argmax` cannot bear.
    "enable_fp_fusion": False,
    # Otherwise `log`, `abs` and `ceil` take a subnormal for 0.
    "enable_reflect_ftz": False,
}
_MOST_WARPS = 8
_TABLE_BYTES = 48  # what `sin` and `cos` keep on the stack, which is no spill
_BAD_SPILL_BYTES = 128  # Less costs too little to give up a plan for.


def _triton() -> Any:
    try:
        return importlib.import_module("triton")
    except ImportError:
        raise ToolError("building for CUDA needs the `triton` package, which runs on Linux") from None


def _stack_bytes(cubin: bytes, folder: str) -> int:
    """What ptxas could not keep in a thread's registers."""
    path = Path(folder, "kernel.cubin")
    path.write_bytes(cubin)
    command = [_triton().knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return max(map(int, re.findall(r"STACK:(\d+)", report)))


def compile_kernel(kernel: TritonKernel, architecture: str) -> DeviceCode | None:
    """A kernel that does not fit is tried again with fewer stages or more warps. Then an optional one is dropped."""
    triton = _triton()
    if architecture not in ARCHITECTURES:
        raise ToolError(f"there is no code generator for {architecture}, only for {', '.join(ARCHITECTURES)}")
    target = triton.backends.compiler.GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    hints = {(i,): [["tt.divisibility", multiple]] for i, multiple in enumerate(kernel.multiples) if multiple > 1}
    warps, stages = kernel.warps, kernel.stages
    with tempfile.TemporaryDirectory() as folder, triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # It would put a temporary path into the cubin.
        path = Path(folder, "kernel.py")  # Triton reads a function's source from its file.
        path.write_text(kernel.source)
        function = runpy.run_path(str(path))["kernel"]
        signature = dict(zip(function.arg_names, kernel.parameters, strict=True))
        source = triton.compiler.ASTSource(function, signature, attrs=hints)
        while True:
            options = _OPTIONS | {"num_warps": warps, "num_stages": stages}
            compiled = triton.compile(source, target=target, options=options)
            used, cubin = compiled.metadata, compiled.asm["cubin"]
            is_too_large = used.shared > _SHARED_BYTES[architecture] or used.global_scratch_size
            spilled = _stack_bytes(cubin, folder) - _TABLE_BYTES * bool(re.search(r"tl\.(sin|cos)", kernel.source))
            if is_too_large and stages > 1:
                stages -= 1
            elif spilled > 0 and warps < _MOST_WARPS:
                warps *= 2
            elif (is_too_large or spilled > _BAD_SPILL_BYTES) and kernel.is_optional:
                return None
            elif is_too_large:
                raise ToolError(f"a kernel needs more memory than {architecture} gives a block")
            else:
                return DeviceCode(cubin, compiled.asm["ptx"], 32 * used.num_warps, used.shared)


def compile_kernels(
    kernels: Iterable[TritonKernel], architectures: Sequence[str]
) -> dict[tuple[TritonKernel, str], DeviceCode | None]:
    """Compiles each distinct kernel once for each architecture, on all cores."""
    _triton()  # once, before the workers fork
    # Not threads: Triton parses Python, which CPython 3.11 cannot do on two at once.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        keys = itertools.product(dict.fromkeys(kernels), architectures)
        jobs = {key: pool.submit(compile_kernel, *key) for key in keys}
        return {key: job.result() for key, job in jobs.items()}
