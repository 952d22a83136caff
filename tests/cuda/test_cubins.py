"""What Triton and ptxas make of each kind of kernel, in every plan."""

import functools
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import triton
from cubin_checks import check_cubin
from triton.backends.nvidia.compiler import get_ptxas

from shapescript import compiler
from shapescript.frontend import program
from shapescript.frontend.source import Source
from shapescript.lowering.cuda.cubins import compile_kernel
from shapescript.runtime.abi import ARCHITECTURES
from shapescript.runtime.ssx import artifact

FUNCTIONS = "sqrt exp expm1 log log1p sin cos tanh erf floor ceil round abs sign gelu"
PROGRAMS = [
    f"fn f[T: float](x: T[n]) -> T[n] = {' + '.join(f'{name}(x)' for name in FUNCTIONS.split())} + x ** x + x // 3 + x % 3",
    "fn f[T: int](x: T[n], k: int) -> bool[n] = (x // k + x % 3 + maximum(x, 2) ** x > abs(x)) & ((x to f32 to T) != 0)",
    "fn f[T](a: T[b m k], c: T[k n]) -> T[b m n] = a @ c",
    "fn f[T](x: T[n m]) -> (T[n], i64[m], T[]) = max(x, over=m), argmin(x, over=n), prod(x) + sum(x) to T",
    "fn f[T](x: T[n m], ids: i64[n]) -> (T[n m], T[n m]) = scatter_add(x, ids, x[ids]), cumsum(x, over=m) to T",
    "fn f(x: [n], flag: bool, s: float) -> [?k] = pad(sort(x[(x > s) | flag])[0], 1, 2)",
]
CHAIN = """dim D = 128
fn f(x: bf16[m D], up: bf16[D h], down: bf16[h D]) -> bf16[m D] = x + gelu(layer_norm(x, over=D) @ up) @ down"""
ATTENTION = """fn f(q: bf16[b n 64], k: bf16[b m 64], v: bf16[b m 64]) -> bf16[b n 64]:
    scores = einsum(q, k: b n d, b m d -> b n m) |> scale(0.125) |> masked_fill(!causal[n m], -inf)
    return softmax(scores, over=m) @ v"""


def kernels_of(text, dtypes=()):
    function = program.check(Source("f.ss", text)).main.functions["f"]
    code, _ = compiler.compile_function(function, dtypes, "cuda", [next(iter(compiler.target.family()))])
    assert code.kernels
    return [kernel.triton for kernel in code.kernels]


def instances():
    for number, text in enumerate(PROGRAMS):
        variables = program.check(Source("f.ss", text)).main.functions["f"].variables
        admitted = [str(dtype) for dtypes in variables.values() for dtype in dtypes]
        for dtypes in [(name,) for name in admitted if name in ("f32", "f64", "bf16", "i64", "u8")] or [()]:
            yield pytest.param(text, dtypes, id=f"{number}{dtypes}")


@pytest.mark.parametrize(("text", "dtypes"), list(instances()))
@pytest.mark.long(cases=r"^(?!1\('u8|2\('f64)")
def test_kernels_compile(text, dtypes):
    for kernel in kernels_of(text, dtypes):
        assert check_cubin(kernel) or kernel.is_optional


def spilled_bytes(ptx, folder):
    target = re.search(r"\.target (\w+)", ptx)[1]
    (folder / "kernel.ptx").write_text(ptx)
    command = [get_ptxas(90).path, "-v", "--fmad=false", f"-arch={target}", "kernel.ptx", "-o", "kernel.cubin"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    assert "Performance Loss" not in report  # as when `wgmma` is serialised
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


@pytest.mark.parametrize(("architecture", "instruction"), [("sm_80", "mma.sync"), ("sm_90", "wgmma.mma_async")])
@pytest.mark.parametrize("text", [CHAIN, ATTENTION], ids=["chain", "attention"])
@pytest.mark.long(cases=r"sm_80|chain")
def test_fused_bf16_products_run_on_tensor_cores_without_spills(text, architecture, instruction, tmp_path):
    *split, fused, _ = (kernel for kernel in kernels_of(text) if kernel.source.count("tl.dot") > 1)
    assert "barrier" not in fused.source and len(split) == (text == ATTENTION)
    for kernel in (*split, fused):
        ptx = check_cubin(kernel, architecture).ptx
        assert instruction in ptx and "cp.async" in ptx
        assert spilled_bytes(ptx, tmp_path) == 0


def test_only_the_tf32_plans_of_an_f32_product_use_tf32_and_they_round_to_it():
    kernels = kernels_of("fn f(a: [m 256], b: [256 256]) -> [m 256] = a @ b")
    assert {("cvt.rna.tf32" in check_cubin(kernel).ptx, kernel.is_tf32) for kernel in kernels} == {
        (True, True),
        (False, False),
    }


@functools.cache
def large_tiles():
    kernels = kernels_of("fn f(a: f16[m k], b: f16[k n]) -> f16[m n] = a @ b")
    return next(kernel for kernel in kernels if kernel.plan == "half products, tiles of 128x128")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.long(cases=r"sm_8[679]|sm_10|sm_121")
def test_every_architecture(architecture):
    assert check_cubin(large_tiles(), architecture)


def test_a_plan_that_needs_too_much_shared_memory_gets_fewer_stages():
    assert 48 << 10 < compile_kernel(replace(large_tiles(), stages=6), "sm_80").shared_bytes <= 99 << 10


def test_hopper_gets_the_older_assembler_whichever_triton_would_take(monkeypatch):
    """From 3.9 on, Triton takes the newer one, whose cubins need the latest drivers."""
    versions = set()

    def get_ptxas(capability):
        versions.add(triton.knobs.nvidia.ptxas_blackwell.version)
        return triton.knobs.nvidia.ptxas_blackwell

    monkeypatch.setattr("triton.backends.nvidia.compiler.get_ptxas", get_ptxas)
    assert compile_kernel(kernels_of("fn f(x: [n]) -> [n] = x + 90")[0], "sm_90")
    assert versions == {triton.knobs.nvidia.ptxas.version} != {triton.knobs.nvidia.ptxas_blackwell.version}


def test_building_while_the_users_own_kernels_are_interpreted(tmp_path):
    (tmp_path / "f.ss").write_text("fn f(x: [8]) -> [] = sum(exp(x))")
    command = [Path(sys.executable).with_name("ssc"), tmp_path / "f.ss", "--target", "cuda", "--arch", "sm_90"]
    subprocess.run(command, env=(environment := os.environ | {"TRITON_INTERPRET": "1"}), check=True)
    (code,) = artifact.read(tmp_path / "f.ssx").code.values()
    assert code.kernels[0].architectures["sm_90"].cubin.startswith(b"\x7fELF")
    call = "import numpy, shapescript; print(shapescript.load('f.ssx', backend='cuda-interpreter').f(numpy.zeros(8)))"
    assert subprocess.check_output([sys.executable, "-c", call], env=environment, cwd=tmp_path) == b"8.0\n"


def test_a_plan_that_spills_is_dropped_unless_it_is_the_last():
    kernel = kernels_of("dim W = 4096\nfn f(x: f64[n W]) -> f64[n W] = layer_norm(x, over=W)")[0]
    bloated = replace(kernel, source=kernel.source.replace("4096", "65536"), warps=8)
    assert compile_kernel(bloated, "sm_90") is None
    assert compile_kernel(replace(bloated, is_optional=False), "sm_90") is not None
