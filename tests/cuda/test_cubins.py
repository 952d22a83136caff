"""The interpreter accepts more than Triton's compiler does, so every kind of kernel is compiled too."""

import re

import pytest

from shapescript import compiler
from shapescript.frontend import program
from shapescript.frontend.source import Source

FUNCTIONS = "sqrt exp expm1 log log1p sin cos tanh erf floor ceil round abs sign gelu"
PROGRAMS = [
    f"fn f[T: float](x: T[n]) -> T[n] = {' + '.join(f'{name}(x)' for name in FUNCTIONS.split())} + x ** x + x // 3 + x % 3",
    "fn f[T: int](x: T[n], k: int) -> bool[n] = (x // k + x % 3 + maximum(x, 2) ** x > abs(x)) & ((x to f32 to T) != 0)",
    "fn f[T](a: T[b m k], c: T[k n]) -> T[b m n] = a @ c",
    "fn f[T](x: T[n m]) -> (T[n], i64[m], T[]) = max(x, over=m), argmin(x, over=n), prod(x) + sum(x) to T",
    "fn f[T](x: T[n m], ids: i64[n]) -> (T[n m], T[n m]) = scatter_add(x, ids, x[ids]), cumsum(x, over=m) to T",
    "fn f(x: [n], flag: bool, s: float) -> [?k] = pad(sort(x[(x > s) | flag])[0], 1, 2)",
    "fn f(q: [n 8], v: [m 8]) -> [n 8] = (einsum(q, v: n d, m d -> n m) |> masked_fill(!causal[n m], -inf) |> softmax(over=m)) @ v",
]


def instances():
    for text in PROGRAMS:
        function = program.check(Source("f.ss", text)).main.functions["f"]
        admitted = [str(dtype) for dtypes in function.variables.values() for dtype in dtypes]
        for dtypes in [(name,) for name in admitted if name in ("f32", "f64", "bf16", "i64", "u8")] or [()]:
            yield pytest.param(function, dtypes, id=f"{PROGRAMS.index(text)}{dtypes}")


@pytest.mark.parametrize(("function", "dtypes"), list(instances()))
def test_kernels_compile(function, dtypes):
    key = ("f", dtypes, "cuda")
    code, _ = compiler.compile_function(function, dtypes, "cuda", [next(iter(compiler.target.family()))])
    kernels = compiler.with_cubins({key: code}, ["sm_90"])[key].kernels
    assert kernels
    for kernel in kernels:
        built = kernel.architectures["sm_90"]
        assert built.cubin.startswith(b"\x7fELF") and "trap;" not in built.ptx
        # Every argument is one 8-byte slot, and Triton adds two scratch pointers of its own.
        assert re.findall(r"\.param \.(\w+)", built.ptx.partition(".entry")[2].partition(")")[0]) == ["u64"] * (
            len(kernel.triton.parameters) + 2
        )
