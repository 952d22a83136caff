"""Frozen weights give the same results, cannot change, and have the work on them done once."""

import copy
import gc
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import shapescript
from shapescript import DTypeError, ShapeError, freeze, modules
from shapescript.commands import ssc
from shapescript.importer.backend import compile_graph
from shapescript.runtime import _core
from shapescript.runtime.call.entries import supported_cpus

SOURCE = """
struct Layer(d):
    weight: [d d]
    variance: [d]

fn linear[T: float](x: T[m k], w: T[n k]) -> T[m n] = einsum(x, w: m k, n k -> m n)

fn twice(x: [m k], w: [n k]) -> [m n] = 2 * einsum(x, w: m k, n k -> m n)

fn layers(x: [m 48], all: Layer(48)[count]) -> [m 48]:
    for layer in all:
        x = relu(x @ layer.weight) * rsqrt(layer.variance + 1)
    return x

fn stacked(x: [m 32], w: [count 32 32]) -> [m 32]:
    for i in count:
        x = x @ w[i]
    return x

fn heads(x: [m 20], w: [3 24 20], v: bf16[20 40]) -> ([m 3 24], [m 40]):
    return einsum(x, w: m k, h d k -> m h d), x @ (v to f32)

@schedule(tile=(n=10))
fn scheduled(x: [m k], w: [k n]) -> [m n] = x @ w

fn changing(w: [n], t: float, k: size) -> [] = sum(exp(w * t)) + sum(sin(w[:k]))

fn add(mut total: [n], x: [n]):
    total = total + x
"""


def small(*shape, dtype=torch.float32):
    """Sums of these are exact, in any order."""
    return torch.randint(-2, 3, shape).to(dtype)


@pytest.fixture(scope="module")
def ours():
    return shapescript.compile(SOURCE)


@pytest.fixture
def kept():
    """Gives the bytes that the runtime has come to keep during the test."""
    gc.collect()
    before = _core.kept_bytes()
    return lambda: _core.kept_bytes() - before


@pytest.mark.parametrize(
    ("cpu", "dtype"),
    [(cpu, torch.float32) for cpu in supported_cpus()]
    + [(supported_cpus()[0], x) for x in (torch.float64, torch.bfloat16)],
    ids=str,
)
def test_a_product_at_any_size(cpu, dtype, monkeypatch):
    monkeypatch.setattr(modules, "supported_cpus", lambda: [cpu])
    linear = shapescript.compile(SOURCE).linear
    for m, k, n in [(1, 2070, 33), (7, 600, 200), (100, 1301, 64), (300, 5, 700), (4, 0, 9), (0, 3, 17), (30, 9, 1)]:
        x, w = small(m, k, dtype=dtype), small(n, k, dtype=dtype)
        assert torch.equal(linear(x, freeze(w)), (x.double() @ w.double().T).to(dtype)), (m, k, n)


def test_weights_of_other_layouts(ours):
    x, w, v = small(9, 20), small(3, 24, 20), small(20, 40, dtype=torch.bfloat16)
    got = ours.heads(x, freeze(w), freeze(v))
    assert torch.equal(got[0], torch.einsum("mk,hdk->mhd", x, w)) and torch.equal(got[1], x @ v.float())
    x, w = small(5, 32), small(3, 32, 32)
    assert torch.equal(ours.stacked(x, freeze(w)), x @ w[0] @ w[1] @ w[2])
    x, w = small(5, 7), small(7, 150)
    assert torch.equal(ours.scheduled(x, freeze(w)), x @ w)


def test_every_backend_takes_them(backend):
    x, w = small(3, 5), small(20, 5)
    assert torch.equal(shapescript.compile(SOURCE, backend=backend).twice(x, freeze(w)), 2 * x @ w.T)


def test_a_change_of_the_original_is_seen_only_where_it_is_not_frozen(ours):
    x, w = small(8, 200), small(100, 200)
    frozen, before = freeze(w), 2 * x @ w.T
    assert torch.equal(ours.twice(x, frozen), before) and torch.equal(ours.twice(x, w), before)
    w.add_(1)
    frozen.thaw().zero_()
    assert torch.equal(ours.twice(x, frozen), before) and torch.equal(ours.twice(x, w), 2 * x @ w.T)


def test_functions_and_batch_sizes_share_one_packed_copy_which_goes_with_the_weights(ours, kept):
    frozen = freeze(w := small(128, 50))
    for rows in (1, 40, 400):
        ours.linear(small(rows, 50), frozen), ours.twice(small(rows, 50), frozen)
    assert kept() == w.nbytes
    del frozen
    assert kept() == 0


def test_new_weights_at_an_old_address_are_packed_again(ours):
    for _ in range(20):
        x, w = small(5, 8), small(16, 8)
        assert torch.equal(ours.twice(x, freeze(w)), 2 * x @ w.T)


def test_the_unpacked_copy_leaves_memory(ours):
    def resident():
        return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    x, weights = small(8, 512), [torch.randn(512, 512) for _ in range(64)]
    ours.twice(x, freeze(weights[0]))
    before, frozen = resident(), freeze(weights)
    for w in frozen:
        ours.twice(x, w)
    assert resident() - before < 1.25 * sum(w.nbytes for w in weights)


def some_layers():
    return [{"weight": torch.randn(48, 48) / 7, "variance": torch.rand(48)} for _ in range(3)]


def test_other_work_on_them_is_done_once(ours):
    x, layers = torch.randn(6, 48), some_layers()
    frozen = freeze(layers)

    def launches():
        with shapescript.profile() as p:
            torch.testing.assert_close(ours.layers(x, frozen), want)
        return sum(kernel["calls"] for kernel in p.to_json()["kernels"])

    want = ours.layers(x, layers)
    assert launches() - launches() == 2 * len(layers)  # Each has a weight to pack, and a scale to compute.


def test_a_list_that_is_only_partly_frozen_sees_changes(ours):
    x, layers = torch.randn(6, 48), some_layers()
    mixed = [freeze(layers[0]), *layers[1:]]
    ours.layers(x, mixed)
    layers[2]["weight"].mul_(2)
    torch.testing.assert_close(ours.layers(x, mixed), ours.layers(x, layers))


def test_nothing_is_kept_that_depends_on_a_number(ours, kept):
    frozen = freeze(w := torch.rand(30))
    for t, k in ((1.0, 3), (2.0, 3), (2.0, 9)):
        torch.testing.assert_close(ours.changing(frozen, t, k), (w * t).exp().sum() + w[:k].sin().sum())
    assert kept() == 0


def test_weights_that_must_be_converted_are_not_kept(ours, kept):
    x, frozen = small(5, 8), freeze(w := small(16, 8, dtype=torch.float64))
    assert torch.equal(ours.twice(x, frozen), 2 * x @ w.float().T) and kept() == 0
    with pytest.raises(ShapeError, match=r"argument `w` of `twice` should be \[n k\] = \(\?, 3\), got shape"):
        ours.twice(small(5, 3), frozen)


def test_each_kind_of_struct(ours):
    x, layers = torch.randn(6, 48), some_layers()
    module = nn.ModuleList(nn.ParameterDict(layer) for layer in layers)
    for value in (module, [SimpleNamespace(**layer) for layer in layers], [ours.Layer(**layer) for layer in layers]):
        frozen = freeze(value)
        for each in (frozen, pickle.loads(pickle.dumps(frozen)), copy.deepcopy(frozen), freeze(frozen)):
            torch.testing.assert_close(ours.layers(x, each), ours.layers(x, layers))


def test_tied_weights_stay_one():
    first, second, turned = freeze([w := torch.randn(4, 4), w.detach(), w.T])
    assert first is second and torch.equal(turned.thaw(), w.T) and repr(first) == "<frozen f32[4 4]>"


def test_arrays(ours, kept):
    x, w = small(5, 200).numpy(), small(128, 200).numpy()
    frozen = freeze(np.asfortranarray(w).astype(">f4"))
    assert np.array_equal(ours.twice(x, frozen), 2 * x @ w.T) and kept() == w.nbytes
    assert torch.equal(ours.twice(torch.from_numpy(x), frozen), torch.from_numpy(2 * x @ w.T))


def test_gradients_reach_the_other_arguments(ours):
    x, w = small(5, 8).requires_grad_(), small(16, 8).requires_grad_()
    ours.twice(x, freeze(w)).sum().backward()
    assert torch.equal(x.grad, 2 * w.sum(0).expand(5, 8)) and w.grad is None


def test_torch_compile_traces_through_them(ours):
    x, frozen = small(5, 8), freeze(w := small(16, 8))
    assert torch.equal(torch.compile(lambda x: ours.twice(x, frozen), backend="eager", fullgraph=True)(x), 2 * x @ w.T)


def test_errors(ours):
    with pytest.raises(DTypeError, match="argument `total` of `add` is `mut`, so it cannot be frozen"):
        ours.add(freeze(torch.ones(3)), torch.ones(3))
    with pytest.raises(DTypeError, match=r"`value\['w'\]` cannot be frozen, as it has no values"):
        freeze({"w": torch.empty(3, device="meta")})
    with pytest.raises(DTypeError, match="takes a tensor, an array or a struct, not set"):
        freeze(set())
    (circle := []).append(circle)
    with pytest.raises(ValueError, match="holds itself"):
        freeze(circle)


@pytest.mark.parametrize("options", [[], ["--frozen", "w"]])
def test_a_compiled_file_packs_if_it_was_built_to(tmp_path, kept, options, capsys):
    (path := tmp_path / "a.ss").write_text("fn f(x: [3 8], w: [8 64]) -> [3 64] = x @ w")
    assert ssc([str(path), "--target", "cpu", *options]) == 0
    x, frozen = small(3, 8), freeze(w := small(8, 64))
    assert torch.equal(shapescript.load(tmp_path / "a.ssx").f(x, frozen), x @ w)
    assert kept() == (w.nbytes if options else 0)
    assert ssc([str(path), "--frozen", "v"]) and "has `v`" in capsys.readouterr().err


@torch.no_grad()
def test_the_option_of_torch_compile(kept):
    torch._dynamo.reset()
    x, models = torch.randn(5, 32), [nn.Sequential(nn.Linear(32, 64), nn.ReLU()) for _ in range(2)]
    run = torch.compile(lambda model, x: model(x), backend=compile_graph, fullgraph=True, options={"freeze": True})
    for model in (*models, *models):
        torch.testing.assert_close(run(model, x), model(x))
    assert kept() == 2 * models[0][0].weight.nbytes
    torch.testing.assert_close(run(model, x.mul_(2)), model(x))
    model.load_state_dict(models[0].state_dict())
    torch.testing.assert_close(run(model, x), models[0](x))
