"""The emulator gives PyTorch's values for kernels that reach each family of instructions."""

import math

import pytest
import torch

import ptx
from ptx.sources import altered, compiled, launch

LOOK_BACK = """
i, block = tl.arange(0, 128), tl.program_id(0)
values = tl.load(x + block * 128 + i)
own, before, other = tl.sum(values).to(tl.int64), tl.zeros([], tl.int64), block - 1
tl.atomic_xchg(words + block, own << 2 | 1, sem="relaxed")
while other >= 0:
    word = tl.atomic_add(words + other, 0, sem="relaxed")
    before += word >> 2
    tl.atomic_add(steps, (word & 3 == 1).to(tl.int32), sem="relaxed")
    other = tl.where(word & 3 == 2, -1, other - (word & 1).to(tl.int32))
tl.atomic_xchg(words + block, before + own << 2 | 2, sem="relaxed")
tl.store(y + block * 128 + i, tl.cumsum(values, 0) + before)
"""
PERSISTENT = """
m, n, k = tl.load(sizes), tl.load(sizes + 1), tl.load(sizes + 2)
left = tl.make_tensor_descriptor(a, [m, k], [88, 1], [64, {depth}])
right = tl.make_tensor_descriptor(b, [k, n], [n, 1], [{depth}, 64])
result = tl.make_tensor_descriptor(c, [m, n], [n, 1], [64, 64])
columns = tl.cdiv(n, 64)
for tile in tl.range(tl.program_id(0), tl.cdiv(m, 64) * columns, tl.num_programs(0), flatten=True):
    row, column, total = tile // columns * 64, tile % columns * 64, tl.zeros([64, 64], tl.float32)
    for j in range(0, k, {depth}):
        total = tl.dot(left.load([row, j]), right.load([j, column]), total)
    result.store([row, column], total.to(tl.bfloat16))
"""
PRODUCT = """
i, k = tl.arange(0, 64), tl.arange(0, 32)
left, right = tl.load(a + i[:, None] * 32 + k), tl.load(b + k[:, None] * 64 + i)
{rounding}
tl.store(c + i[:, None] * 64 + i, tl.dot(left, right, input_precision="tf32"))
"""
TO_TF32 = '{0} = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [{0}], tl.float32, True, 1)\n'


def mapped(expression, x):
    y = torch.zeros_like(x)
    code = launch(f"i = tl.arange(0, {len(x)})\nv = tl.load(x + i)\ntl.store(y + i, {expression})", {"x": x, "y": y})
    return y, code.ptx


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sines_of_large_numbers_use_local_memory_and_tables(dtype):
    x = (torch.logspace(-3, 37, 128, dtype=torch.float64) * (-1) ** torch.arange(128)).to(dtype)
    y, text = mapped("tl.sin(v)", x)
    want = torch.tensor([math.sin(value) for value in x.tolist()], dtype=dtype)
    torch.testing.assert_close(y, want, rtol=2 * torch.finfo(dtype).eps, atol=0)
    assert "st.local" in text and "ld.global.nc" in text


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_pairs_of_halves(dtype):
    x = torch.randn(512).to(dtype).index_fill(0, torch.tensor([3]), math.nan)
    y, text = mapped("tl.where(v * v < v, v + v, v * v)", x)
    torch.testing.assert_close(y, torch.where(x * x < x, x + x, x * x), rtol=0, atol=0, equal_nan=True)
    assert "f16x2" in text.partition("setp.lt.")[2]


@pytest.mark.parametrize(
    ("expression", "twin"),
    [
        ("tl.histogram(v, 256)", lambda x: x.bincount(minlength=256)),
        ("tl.sort(v)", lambda x: x.sort().values),
        ("tl.gather(v * 3, v, 0)", lambda x: x[x] * 3),
        ("tl.cumsum(v, 0)", lambda x: x.cumsum(0)),
        ('tl.load(x + v, eviction_policy="evict_first")', lambda x: x[x]),
    ],
)
def test_work_across_a_block(expression, twin):
    x = torch.randint(256, [256], dtype=torch.int32)
    assert mapped(expression, x)[0].tolist() == twin(x).tolist()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_atomics(dtype):
    body = """
i = tl.program_id(0) * 128 + tl.arange(0, 128)
v = tl.load(x + i)
tl.atomic_add(cells + i % 2, v)
tl.atomic_max(cells + 2 + i * 0, v, sem="relaxed")
tl.atomic_or(cells + 3 + i * 0, v & -v, sem="relaxed")
own = (tl.program_id(0) + 1).to(v.dtype)
tl.store(seen + tl.program_id(0), tl.atomic_xchg(cells + 4, own))
tl.store(seen + 3 + tl.program_id(0), tl.atomic_cas(cells + 5, own * 0, own))
"""
    x, (cells, seen) = (
        torch.randint(-999, 999, [384], dtype=dtype) << 5 * dtype.itemsize,
        torch.zeros(2, 8, dtype=dtype),
    )
    launch(body, {"x": x, "cells": cells, "seen": seen}, programs=3)
    sums = x.view(-1, 2).sum(0, dtype=dtype).tolist()
    assert cells[:4].tolist() == [*sums, x.max(), (x & -x).unique().sum()]
    assert sorted([*seen[:3].tolist(), cells[4]]) == [0, 1, 2, 3]
    assert sorted(seen[3:6].tolist()) == [0, cells[5], cells[5]] and cells[5] > 0


def test_blocks_take_turns_so_that_a_scan_has_to_look_back():
    x, y = torch.randint(100, [20 * 128], dtype=torch.int32), torch.zeros(20 * 128, dtype=torch.int64)
    steps = torch.zeros(1, dtype=torch.int32)
    launch(LOOK_BACK, {"x": x, "y": y, "words": torch.zeros(20, dtype=torch.int64), "steps": steps}, programs=20)
    assert torch.equal(y, x.cumsum(0)) and steps > 0


def test_launches_that_may_overlap():
    x = torch.ones(1)
    body = "tl.extra.cuda.gdc_wait()\ntl.store(x, 3.0)\ntl.extra.cuda.gdc_launch_dependents()"
    assert "griddepcontrol" in launch(body, {"x": x}).ptx and x.item() == 3


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("rounds", [False, True])
def test_tensor_cores_truncate_to_tf32_unless_the_kernel_has_rounded(architecture, rounds):
    tensors = {"a": torch.randn(64, 32), "b": torch.randn(32, 64), "c": torch.zeros(64, 64)}
    body = PRODUCT.format(rounding=(TO_TF32.format("left") + TO_TF32.format("right")) * rounds)
    launch(compiled(body, tensors, architecture), tensors)
    a, b = ((tensors[name].view(torch.int32) + 0x1000 * rounds & -0x2000).view(torch.float32) for name in "ab")
    torch.testing.assert_close(tensors["c"], a @ b, rtol=0, atol=1e-5)


def persistent_product(depth, change=lambda code: code):
    """No size is a multiple of its tile, and there is NaN beyond the rows of `a` and after the end of `c`."""
    a, b = torch.randint(-1, 2, [130, 88]).bfloat16(), torch.randint(-1, 2, [83, 72]).bfloat16()
    a[:, 83:], c = math.nan, torch.full([131, 72], math.nan).bfloat16()
    tensors = {"a": a, "b": b, "c": c, "sizes": torch.tensor([130, 72, 83], dtype=torch.int32)}
    code = launch(change(compiled(PERSISTENT.format(depth=depth), tensors, stages=3)), tensors, programs=2)
    assert (
        torch.equal(c[:130].float(), a[:, :83].float() @ b.float())
        and c[130].isnan().all()
        and "cp.async.bulk.tensor" in code.ptx
    )


@pytest.mark.parametrize("depth", [16, 32, 128])
def test_tensor_maps_with_each_swizzle(depth):
    """The deepest tile is wider than any swizzle, so two warps each copy a half."""
    persistent_product(depth)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault", "words"),
    [
        (r"mbarrier\.try_wait\S* (\w+),[^;]*", r"mov.pred \1, 1", ptx.Race, "may not have written yet"),
        (r"cp\.async\.bulk\.wait_group[^;]*", "bar.warp.sync -1", ptx.Race, "may still be reading"),
        (r"(expect_tx[^;]*), 8192", r"\1, 8208", ptx.Deadlock, "lacks 16 bytes"),
        ("%ctaid.x", "0", ptx.Race, "of block"),
    ],
    ids=["no wait for a load", "no wait for a store", "too many bytes expected", "one map for two blocks"],
)
def test_faults_with_tensor_maps(pattern, replacement, fault, words):
    with pytest.raises(fault, match=words):
        persistent_product(32, lambda code: altered(code, pattern, replacement))
