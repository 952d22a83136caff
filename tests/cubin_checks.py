"""What must hold of any CUDA kernel's code."""

import functools
import re

from shapescript.lowering.cuda.cubins import compile_kernel


def ptx_parameters(ptx):
    return re.findall(r"\.param \.(\w+)", ptx.partition(".entry")[2].partition(")")[0])


@functools.cache
def check_cubin(kernel, architecture="sm_90"):
    built = compile_kernel(kernel, architecture)
    if built is None:
        assert kernel.is_optional
        return None
    assert built.cubin.startswith(b"\x7fELF") and "trap;" not in built.ptx
    # Every argument is one 8-byte slot, and Triton adds two scratch pointers of its own.
    assert ptx_parameters(built.ptx) == ["u64"] * (len(kernel.parameters) + 2)
    assert f".reqntid {built.threads}" in built.ptx
    assert kernel.is_tf32 or ".tf32" not in built.ptx
    assert not re.search(r"\b(abs|sqrt\.rn|div\.rn|cvt\.r[mp]i)\.ftz", built.ptx), "subnormals would be taken for 0"
    return built
