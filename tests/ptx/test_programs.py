"""A sample of ShapeScript's own kernels, as compiled PTX. `make test-ptx` runs many more."""

import math

import pytest
import torch
import torch.nn.functional as F

import ptx
import shapescript

ATTENTION = """fn f(q: bf16[n 16], k: bf16[m 16], v: bf16[m 16]) -> bf16[n 16]:
    return softmax(masked_fill(einsum(q, k: n d, m d -> n m), !causal[n m], -inf), over=m) @ v"""


def compiled(text):
    return shapescript.compile(text, backend="cuda-interpreter").f


@pytest.mark.parametrize(("architecture", "instruction"), [("sm_90", "wgmma"), ("sm_80", "mma.sync")])
def test_attention_on_tensor_cores(architecture, instruction):
    q, k, v = torch.randn(3, 150, 16).bfloat16()
    with ptx.emulating(architecture) as emulator:
        got = compiled(ATTENTION)(q, k, v)
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True, scale=1)
    torch.testing.assert_close(got.float(), want, rtol=0, atol=4 * torch.finfo(torch.bfloat16).eps * want.abs().max())
    assert any(instruction in code.ptx for _, code, _ in emulator.launches)


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_used_only_if_it_is_allowed(tf32):
    x, w = torch.randn(70, 40), torch.randn(40, 24)
    with ptx.emulating(tf32=tf32):
        error = (compiled("fn f(x: [m 40], w: [40 24]) -> [m 24] = x @ w")(x, w) - x @ w).abs().max()
    assert 1e-3 < error < 0.1 if tf32 else error < 1e-5


def test_the_number_of_multiprocessors_picks_the_plan():
    function, kernels = compiled("fn f(x: f16[m k], w: f16[k n]) -> f16[m n] = x @ w"), []
    x, w = torch.randint(-2, 3, [256, 32]).half(), torch.randint(-2, 3, [32, 256]).half()
    for multiprocessors in (1, 132):
        with ptx.emulating(multiprocessors=multiprocessors) as emulator:
            assert torch.equal(function(x, w), x @ w)
        kernels.append([kernel for kernel, _, _ in emulator.launches])
    assert kernels[0] != kernels[1]


@pytest.mark.ptx
def test_division_of_negative_integers(emulator):
    x = torch.arange(-130, 126)
    got = compiled("fn f(x: i64[n], k: int) -> (i64[n], i64[n]) = x // k, (arange(n) - 130) // 4")(x, -7)
    assert [part.tolist() for part in got] == [(x // -7).tolist(), (x // 4).tolist()] and emulator.launches


@pytest.mark.ptx
def test_scans_sorts_and_compaction():
    x = torch.randint(-99, 99, [300]).float()
    sums, order, kept = compiled("fn f(x: [n]) -> ([n], [n], [?k]) = cumsum(x), sort(x)[0], x[x > 0]")(x)
    assert torch.equal(sums, x.cumsum(0)) and torch.equal(order, x.sort().values) and torch.equal(kept, x[x > 0])


@pytest.mark.ptx
def test_a_failed_check_is_reported():
    with pytest.raises(shapescript.DomainError, match=r"got values in \[-2, 3.14159\]"):
        compiled("fn f(x: [n]) -> [n] = x as Pos")(torch.tensor([1, -2, math.pi]))
