"""Quantised weights are widened inside the contraction's kernel."""

import pytest
import torch

import shapescript
from shapescript.commands import ssc

SOURCE = """
fn rows[T: float](x: T[m k], w: i8[n k], scale: T[n]) -> T[m n] = einsum(x, (w to T) * scale: m k, n k -> m n)

fn columns(x: [m k], w: u8[k n]) -> [m n] = x @ ((w to f32) - 128)

fn nibbles(x: [m 32*g], w: u8[n g 16], scale: [n g]) -> [m n]:
    codes = (w[:, :, None] >> ((4 * arange(2)) to u8)[None, None, :, None]) & 15
    return einsum(x, rearrange(((codes to f32) - 8) * scale, n g h j -> n (g h j)): m k, n k -> m n)
"""


def small(*shape, dtype=torch.float32):
    """Sums of these are exact, in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
def test_values(backend):
    ours, oracle = (shapescript.compile(SOURCE, backend=name) for name in (backend, "torch"))
    torch.manual_seed(0)
    for m, k, n in [(1, 37, 5), (13, 300, 43), (6, 0, 3)][: 3 if backend == "native" else 2]:
        calls = [
            ("rows", small(m, k), small(n, k, dtype=torch.int8), small(n)),
            ("rows", small(m, k).bfloat16(), small(n, k, dtype=torch.int8), small(n).bfloat16()),
            ("columns", small(m, k), small(k, n, dtype=torch.uint8)),
            ("nibbles", small(m, k // 32 * 32), torch.randint(256, (n, k // 32, 16)).byte(), small(n, k // 32)),
        ]
        for name, *arguments in calls:
            assert torch.equal(getattr(ours, name)(*arguments), getattr(oracle, name)(*arguments)), (name, m)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_wide_weights_are_never_in_memory(tmp_path, capsys, target):
    (path := tmp_path / "a.ss").write_text(SOURCE)
    assert ssc([str(path), "--target", target, "--emit", "kernels"]) == 0
    counts = [line for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    assert len(counts) >= 3 and all(line.endswith(": 1 kernel") for line in counts)


def test_weights_are_widened_inside_a_product_with_all_heads(tmp_path, capsys):
    (path := tmp_path / "a.ss").write_text(
        "from std.q4 import Projection, project\n"
        "fn f(x: [n 3 3 64], p: Projection(576, 40)) -> [n 40] = rearrange(x, n h g d -> n (h g d)) |> project(p)"
    )
    assert ssc([str(path), "--target", "cpu", "--emit", "kernels"]) == 0
    assert "f: 1 kernel" in capsys.readouterr().out
    weights = {"weight": torch.randint(256, (40, 18, 16)).byte(), "scale": small(40, 18)}
    for x in (small(1, 3, 3, 64), small(9, 3, 3, 64)):
        assert torch.equal(*(shapescript.load(path, backend=name).f(x, weights) for name in ("native", "torch")))


@pytest.mark.parametrize(("dtype", "bits"), [("u8", 1), ("u8", 2), ("i8", 4), ("i16", 2)])
def test_fields_of_any_width(dtype, bits):
    source = f"""
fn f(x: [m g {8 // bits} j], w: {dtype}[n g j]) -> [m n]:
    codes = (w[:, :, None] >> (({bits} * arange({8 // bits})) to {dtype})[None, None, :, None]) & {2**bits - 1}
    return einsum(x, codes to f32: m g h j, n g h j -> m n)
"""
    ours, oracle = (shapescript.compile(source, backend=name).f for name in ("native", "torch"))
    torch.manual_seed(0)
    codes = torch.randint(-(2**15), 2**15, (7, 3, 19)).to(getattr(torch, {"u8": "uint8"}.get(dtype, "int" + dtype[1:])))
    for x in (small(1, 3, 8 // bits, 19), small(9, 3, 8 // bits, 19)):
        assert torch.equal(ours(x, codes), oracle(x, codes))


def test_a_field_keeps_its_high_bit_and_a_long_shift_gives_zero():
    f = shapescript.compile("fn f(w: u8[n], by: u8[n]) -> f64[n] = ((w >> by) & 254) to f64").f
    w, by = torch.arange(256).repeat(12), torch.arange(12).repeat_interleave(256)
    assert torch.equal(f(w.byte(), by.byte()), ((w >> by) & 254).double())
