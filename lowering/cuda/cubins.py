"""Compiles Triton source to PTX and cubins. It needs no GPU."""

from __future__ import annotations

import importlib
import itertools
import multiprocessing
import runpy
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shapescript.lowering.toolchain import ToolError

if TYPE_CHECKING:
    from shapescript.lowering.cuda.backend import TritonKernel

ARCHITECTURES = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_120")
DEFAULT_ARCHITECTURES = ("sm_80", "sm_90")
_WARPS = 4
_SHARED_BYTES = 99 << 10  # what every one of these architectures can give a block


@dataclass(frozen=True)
class Cubin:
    binary: bytes
    ptx: str
    threads: int
    shared_bytes: int


def _compile(kernel: TritonKernel, architecture: str) -> Cubin:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    triton.knobs.compilation.disable_line_info = True  # It would put a temporary path into the cubin.
    # Fusing multiplies into adds would let two computations of one value differ, which `argmax` cannot bear.
    options = {"num_warps": _WARPS, "num_stages": 2, "enable_fp_fusion": False}
    target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.py")  # Triton reads a function's source from its file.
        path.write_text(kernel.source)
        function = runpy.run_path(str(path))["kernel"]
        source = ASTSource(function, dict(zip(function.arg_names, kernel.parameters, strict=True)))
        compiled = triton.compile(source, target=target, options=options)
    if compiled.metadata.shared > _SHARED_BYTES or compiled.metadata.global_scratch_size:
        raise ToolError(f"a kernel needs more memory than {architecture} gives a block")
    return Cubin(compiled.asm["cubin"], compiled.asm["ptx"], 32 * _WARPS, compiled.metadata.shared)


def compile_kernels(
    kernels: Iterable[TritonKernel], architectures: Sequence[str]
) -> dict[tuple[TritonKernel, str], Cubin]:
    """Compiles each distinct kernel once for each architecture, on all cores."""
    try:
        importlib.import_module("triton")  # once, before the workers fork
    except ImportError:
        raise ToolError("building for CUDA needs the `triton` package, which runs on Linux") from None
    # Not threads: Triton parses Python, which CPython 3.11 cannot do on two at once.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        jobs = {key: pool.submit(_compile, *key) for key in itertools.product(dict.fromkeys(kernels), architectures)}
        return {key: job.result() for key, job in jobs.items()}
