"""Compiles and launches the small Triton kernels that test the emulator."""

import functools
import re
import runpy
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton

import ptx
from shapescript.lowering.cuda.library import indented, triton_module
from shapescript.runtime.abi import DeviceCode

_POINTERS = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
}
_SCRATCH_BYTES = 1024


@functools.cache
def _compile(kernel, architecture):
    """Unlike `compile_kernel`, this keeps the warps and the stages that a test asks for."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.py")
        path.write_text(kernel.source)
        function = runpy.run_path(str(path))["kernel"]
        hints = {(i,): [["tt.divisibility", n]] for i, n in enumerate(kernel.multiples) if n > 1}
        built = triton.compile(
            triton.compiler.ASTSource(
                function, dict(zip(function.arg_names, kernel.parameters, strict=True)), attrs=hints
            ),
            target=triton.backends.compiler.GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32),
            options={"num_warps": kernel.warps, "num_stages": kernel.stages},
        )
    assert built.metadata.global_scratch_size <= _SCRATCH_BYTES
    return DeviceCode(built.asm["cubin"], built.asm["ptx"], 32 * built.metadata.num_warps, built.metadata.shared)


def compiled(body, tensors, architecture="sm_90", **options):
    """`tensors` names the kernel's parameters, which are promised to be multiples of 16."""
    types = {name: _POINTERS[tensor.dtype] for name, tensor in tensors.items()}
    return _compile(replace(triton_module(types, indented(body), [16] * len(types)), **options), architecture)


def altered(code, pattern, replacement):
    text, count = re.subn(pattern, replacement, code.ptx)
    assert count
    return replace(code, ptx=text)


def launch(kernel, tensors, programs=1, seed=0):
    """`kernel` is a body, or what `compiled` made of one."""
    code = compiled(kernel, tensors) if isinstance(kernel, str) else kernel
    scratch = torch.empty(programs * _SCRATCH_BYTES + 128, dtype=torch.uint8)
    start = -(-scratch.data_ptr() // 128) * 128
    ptx.run(code, [*(x.data_ptr() for x in tensors.values()), start, _SCRATCH_BYTES, programs, 0, 0], programs, seed)
    return code
