"""Controls: the emulator finds each kind of fault when one is planted, and passes the mended twin."""

from dataclasses import replace

import pytest
import torch

import ptx
import shapescript
from ptx.sources import altered, compiled, launch

REVERSE = """
i = tl.arange(0, 128)
tl.store(staged + i, tl.load(x + i))
{barrier}
tl.store(y + i, tl.load(staged + 127 - i))
"""
LAST_BLOCK = """
i, block = tl.arange(0, 128), tl.program_id(0)
tl.store(parts + block * 128 + i, tl.load(x + block * 128 + i) * 2)
{barrier}
if tl.atomic_add(counter, 1, sem="{sem}") != tl.num_programs(0) - 1:
    return
rows = tl.arange(0, 16)[:, None]
tl.store(y + i, tl.sum(tl.load(parts + rows * 128 + i, rows < tl.num_programs(0), 0, cache_modifier=".cg"), 0))
tl.store(counter, 0)
"""
RELAY = """
i, block = tl.arange(0, 128), tl.program_id(0)
total = tl.load(x + block * 128 + i)
if block > 0:
    while {poll} == 0:
        pass
    total += tl.load(y + (block - 1) * 128 + i) + tl.load(y + i) * 0.5
tl.store(y + block * 128 + i, total)
tl.debug_barrier()
tl.atomic_xchg(flags + block, 1, sem="release")
"""
PRODUCT = """
i, total = tl.arange(0, 64), tl.zeros([64, 64], tl.float32)
for k in range(0, tl.load(depth), 64):
    total = tl.dot(tl.load(a + i[:, None] * 320 + k + i), tl.load(b + (k + i[:, None]) * 64 + i), total)
tl.store(c + i[:, None] * 64 + i, total)
"""


def test_threads_race_unless_a_barrier_parts_them():
    tensors = {"x": torch.randn(128), "staged": torch.zeros(128), "y": torch.zeros(128)}
    with pytest.raises(ptx.Race, match="thread 0 reads what thread 127 of block 0 wrote"):
        launch(REVERSE.format(barrier=""), tensors)
    launch(REVERSE.format(barrier="tl.debug_barrier()"), tensors)
    assert torch.equal(tensors["y"], tensors["x"].flip(0))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("tl.store(x, tl.program_id(0) + 1)", "overwrites what thread 0 of block . wrote"),
        ("tl.store(x + tl.program_id(0), tl.load(x + 1 - tl.program_id(0)) + 1)", "of block"),
        ("tl.store(x + 1 + tl.program_id(0), tl.load(x))\nif tl.program_id(0) == 1:\n    tl.store(x, 1)", "of block"),
        ("i = tl.arange(0, 128)\ntl.store(x + i // 2, i)", "different values"),
        (
            "i = tl.arange(0, 128)\ntl.store(x + i, tl.load(x + 127 - i) + 1)",
            "overwrites what thread 127 of block . read",
        ),
    ],
)
def test_other_races(body, words):
    with pytest.raises(ptx.Race, match=words):
        launch(body, {"x": torch.zeros(128, dtype=torch.int32)}, programs=2)


def test_blocks_may_write_the_same_value():
    x = torch.zeros(1)
    launch("tl.store(x, 7.0)", {"x": x}, programs=3)
    assert x.item() == 7


def last_block(seed=0, **source):
    x, y, counter = torch.randn(13, 128), torch.zeros(128), torch.zeros(1, dtype=torch.int32)
    tensors = {"x": x, "parts": torch.zeros(13, 128), "y": y, "counter": counter}
    launch(LAST_BLOCK.format(**source), tensors, programs=13, seed=seed)
    torch.testing.assert_close(y, x.sum(0) * 2)
    assert counter.item() == 0


@pytest.mark.parametrize("seed", range(3))
def test_the_last_block_may_read_what_the_others_released(seed):
    last_block(seed, barrier="tl.debug_barrier()", sem="acq_rel")


@pytest.mark.parametrize(
    ("barrier", "sem"), [("", "acq_rel"), *(("tl.debug_barrier()", sem) for sem in ("relaxed", "acquire", "release"))]
)
def test_the_last_block_needs_the_barrier_the_release_and_the_acquire(barrier, sem):
    with pytest.raises(ptx.Race, match="reads what thread"):
        last_block(barrier=barrier, sem=sem)


def relay(poll):
    x, y = torch.randn(12, 128), torch.zeros(12, 128)
    launch(RELAY.format(poll=poll), {"x": x, "y": y, "flags": torch.zeros(13, dtype=torch.int32)}, programs=12)
    torch.testing.assert_close(y, x.cumsum(0) + torch.arange(12)[:, None] * x[0] * 0.5)


def test_order_passes_along_a_chain_of_flags_that_are_acquired():
    relay('tl.atomic_add(flags + block - 1, 0, sem="acquire")')
    relay("tl.atomic_cas(flags + block - 1, 1, 1)")
    with pytest.raises(ptx.Race, match="reads what thread"):
        relay("tl.load(flags + block - 1, volatile=True)")


def test_a_wait_for_a_flag_that_nobody_sets_ends():
    with pytest.raises(ptx.Deadlock, match="every block"):
        relay("tl.load(flags + 12, volatile=True)")


def test_a_barrier_that_only_some_threads_reach():
    tensors = {"x": torch.randn(128), "staged": torch.zeros(128), "y": torch.zeros(128)}
    code = compiled(REVERSE.format(barrier="tl.debug_barrier()"), tensors)
    leave = "{ .reg .pred upper; setp.gt.u32 upper, %tid.x, 63; @upper ret; } bar.sync"
    with pytest.raises(ptx.Deadlock, match="only some threads"):
        launch(altered(code, "bar.sync", leave), tensors)


def test_a_race_in_shared_memory():
    x, y = torch.randn(512), torch.zeros(1)
    code = compiled("tl.store(y, tl.sum(tl.load(x + tl.arange(0, 512))))", {"x": x, "y": y})
    launch(code, {"x": x, "y": y})
    torch.testing.assert_close(y[0], x.sum())
    with pytest.raises(ptx.Race, match=r"ld\.shared"):
        launch(altered(code, r"bar\.sync\s+0;", ""), {"x": x, "y": y})


@pytest.mark.parametrize(
    ("wait", "words"), [("cp.async", "may not have written yet"), ("wgmma", "may still be reading")]
)
def test_asynchronous_work_must_be_waited_for(wait, words):
    a, b, c = torch.randn(64, 320).half(), torch.randn(320, 64).half(), torch.zeros(64, 64)
    tensors = {"a": a, "b": b, "c": c, "depth": torch.tensor([320], dtype=torch.int32)}
    code = compiled(PRODUCT, tensors, stages=3)
    launch(code, tensors)
    torch.testing.assert_close(c, a.float() @ b.float(), rtol=0, atol=1e-4)
    with pytest.raises(ptx.Race, match=words):
        launch(altered(code, rf"{wait}\.wait_group[^;]*;", ""), tensors)


def test_a_misaligned_access():
    x, y = torch.randn(513), torch.zeros(512)
    code = compiled("i = tl.arange(0, 512)\ntl.store(y + i, tl.load(x + i))", {"x": x, "y": y})
    launch(code, {"x": x, "y": y})
    assert torch.equal(y, x[:-1])
    with pytest.raises(ptx.Misaligned, match="no multiple of 16"):
        launch(code, {"x": x[1:], "y": y})


@pytest.mark.parametrize("opcode", ["testp.finite.f32", "add.rn.relu.f32"])
def test_an_unknown_instruction_or_modifier_is_an_error(opcode):
    tensors = {"x": torch.zeros(1)}
    code = compiled("tl.store(x, tl.load(x) + 1.0)", tensors)
    with pytest.raises(ptx.Unsupported, match=opcode):
        launch(altered(code, r"add(\.rn)?\.f32", opcode), tensors)


def test_a_miscompilation_shows_where_the_interpreter_hides_it():
    function = shapescript.compile("fn f(x: [n], y: [n]) -> [n] = x + y", backend="cuda-interpreter").f
    x, y = torch.randn(2, 100)
    with ptx.emulating() as emulator:
        assert torch.equal(function(x, y), x + y)
        ((_, code, _),) = emulator.launches
        emulator.code = lambda kernel: replace(code, ptx=code.ptx.replace("add.rn.f32", "sub.rn.f32"))
        assert torch.equal(function(x, y), x - y)
    assert torch.equal(function(x, y), x + y)
