"""`torch.compile(backend="shapescript")` on small functions and modules."""

import copy
import logging
import re
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing import assert_close

import shapescript
from shapescript.importer.backend import compile_graph


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def sources(caplog):
    """Gives the text of every program that has been written so far."""
    caplog.set_level(logging.DEBUG, "shapescript.importer")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "shapescript.importer"]


def compiled(function, dynamic=None, **options):
    return torch.compile(
        function, backend=compile_graph, fullgraph=True, dynamic=dynamic, options={"strict": True} | options
    )


@torch.library.custom_op("test_importer::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def with_own_operator(x):
    return twice(x.sin()).cos()


def test_the_entry_point_is_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((name, value),) = project["entry-points"]["torch_dynamo_backends"].items()
    assert (name, EntryPoint(name, value, "").load()) == ("shapescript", compile_graph)


def test_new_sizes_compile_nothing_and_changed_weights_are_seen(sources):
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU())
    fast = compiled(model, dynamic=True)
    with torch.no_grad():
        for shape in ((2, 3, 6), (5, 7, 6)):
            assert_close(fast(x := torch.randn(shape)), model(x))
            model[0].weight.data.mul_(-2)
    assert len(sources()) == 1


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
def test_training_has_gradients_and_running_statistics(backend):
    model = nn.Sequential(nn.Conv1d(2, 3, 3, stride=2), nn.BatchNorm1d(3), nn.MaxPool1d(2))
    other, x = copy.deepcopy(model), torch.randn(4, 2, 9)
    for run in (compiled(model, backend=backend), other):
        run(x).pow(3).mean().backward()
    assert_close(model.state_dict(), other.state_dict())
    assert_close([p.grad for p in model.parameters()], [p.grad for p in other.parameters()])


def test_dropout_follows_the_seed_and_keeps_its_mask_for_backward():
    drop, x = compiled(lambda x: F.dropout(x, 0.25)), torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    first, second = drop(x), drop(x)
    torch.manual_seed(1)
    assert torch.equal(drop(x), first) and not torch.equal(first, second)
    assert 0.22 < (first == 0).float().mean() < 0.28
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_autocast():
    model, x = nn.Linear(8, 4), torch.randn(3, 8)
    with torch.autocast("cpu"), torch.no_grad():
        found = compiled(model)(x)
        assert found.dtype is torch.bfloat16
        assert_close(found, model(x), rtol=2e-2, atol=1e-2)


def test_updates_views_and_strides_are_pytorchs():
    def update(x, y):
        x[1:].mul_(torch.tensor([2.0, 3.0, 4.0]))
        return x.t()[0], y + 1

    x, y = torch.randn(4, 3), torch.randn(5, 2).t()
    found, wanted = compiled(update)(own := x.clone(), y), update(x, y)
    assert_close((own, *found), (x, *wanted), check_stride=True)
    assert found[0].data_ptr() == own.data_ptr()


def test_sizes_that_the_data_decides():
    def positive(x):
        return x[x > 0].exp() * x.nonzero().shape[0]

    for x in (torch.randn(9), -torch.ones(9)):
        assert_close(compiled(positive)(x), positive(x))


def test_attention_gives_zeros_where_every_key_is_hidden():
    def attend(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)

    q, k = torch.randn(2, 4, 3, 8, requires_grad=True), torch.randn(2, 2, 5, 8, requires_grad=True)
    mask = torch.ones(3, 5, dtype=torch.bool).tril(-1)
    found, wanted = compiled(attend)(q, k, mask), attend(q, k, mask)
    assert_close(found, wanted)
    assert_close(*(torch.autograd.grad(y.square().sum(), (q, k)) for y in (found, wanted)), rtol=1e-4, atol=1e-4)


def test_a_recurrent_layer_stays_a_loop(sources):
    model, x = nn.GRU(3, 4, bidirectional=True), torch.randn(30, 2, 3)
    with torch._dynamo.config.patch(allow_rnn=True), torch.no_grad():
        assert_close(compiled(model)(x), model(x))
    assert "sigmoid" not in "".join(sources())


def test_an_operator_with_no_rule_runs_in_pytorch_with_one_warning():
    line = with_own_operator.__code__.co_firstlineno + 1
    fast, x = compiled(with_own_operator, strict=False), torch.randn(5)
    with pytest.warns(shapescript.FallbackWarning) as caught:
        assert_close([fast(x), fast(x)], [with_own_operator(x)] * 2)
    (message,) = [str(each.message) for each in caught if each.category is shapescript.FallbackWarning]
    assert f"`test_importer.twice.default` at {__file__}:{line} (`return twice(x.sin()).cos()`)" in message


def test_strict_makes_that_an_error():
    with pytest.raises(BackendCompilerFailed, match=re.escape("test_importer.twice.default")) as caught:
        compiled(with_own_operator)(torch.randn(5))
    assert isinstance(caught.value.inner_exception, shapescript.UnsupportedError)


def test_an_unknown_option_is_refused():
    with pytest.raises(BackendCompilerFailed, match="has no option 'frozen'"):
        compiled(torch.sin, frozen=True)(torch.randn(5))


def test_torch_profiler_shows_the_python_line():
    fast = compiled(own := lambda x: x.sin() + 1)
    fast(torch.ones(3))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as traced:
        fast(torch.ones(3))
    assert any(f"(from test_backend.py:{own.__code__.co_firstlineno})" in event.name for event in traced.events())
