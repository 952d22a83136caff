"""Compiles Triton source to PTX and cubins. It needs no GPU."""

from __future__ import annotations

import os
import runpy
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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


def _compile(function: object, kernel: TritonKernel, architecture: str) -> Cubin:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    source = ASTSource(function, dict(zip(function.arg_names, kernel.parameters, strict=True)))  # type: ignore[attr-defined]
    # Fusing multiplies into adds would let two computations of one value differ, which `argmax` cannot bear.
    options = {"num_warps": _WARPS, "num_stages": 2, "enable_fp_fusion": False}
    compiled = triton.compile(
        source, target=GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32), options=options
    )
    if compiled.metadata.shared > _SHARED_BYTES or compiled.metadata.global_scratch_size:
        raise ToolError(f"a kernel needs more memory than {architecture} gives a block")
    return Cubin(compiled.asm["cubin"], compiled.asm["ptx"], 32 * _WARPS, compiled.metadata.shared)


def compile_kernels(
    kernels: Iterable[TritonKernel], architectures: Sequence[str]
) -> dict[tuple[TritonKernel, str], Cubin]:
    """Compiles each distinct kernel once for each architecture, on all cores."""
    try:
        from triton import knobs
    except ImportError:
        raise ToolError("building for CUDA needs the `triton` package, which runs on Linux") from None
    with tempfile.TemporaryDirectory() as folder, knobs.compilation.scope(), ThreadPoolExecutor(os.cpu_count()) as pool:
        knobs.compilation.disable_line_info = True  # It would put this folder's path into the cubins.
        jobs: dict[tuple[TritonKernel, str], Future[Cubin]] = {}
        for i, kernel in enumerate(dict.fromkeys(kernels)):
            path = Path(folder, f"kernel{i}.py")  # Triton reads a function's source from its file.
            path.write_text(kernel.source)
            function = runpy.run_path(str(path))["kernel"]
            jobs |= {(kernel, name): pool.submit(_compile, function, kernel, name) for name in architectures}
        return {key: job.result() for key, job in jobs.items()}
