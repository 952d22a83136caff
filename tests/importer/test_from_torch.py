"""`from_torch` and `shapescript import`: the source, its weights, and what is refused."""

import linecache
import re

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import shapescript
from shapescript.commands import shapescript as command


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm, self.mix = heads, nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        b, n, _ = x.shape
        parts = self.mix(self.norm(x)).view(b, n, self.heads, -1).transpose(1, 2)
        return x + parts.softmax(2).transpose(1, 2).reshape(b, n, -1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(40, 16), nn.ModuleList(Block(16, 2) for _ in range(3))
        self.head = nn.Linear(16, 40, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids, scale=2):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        return {"scores": self.head(x) * scale}


SOURCE = """\
from std.nn import Linear, Embedding, LayerNorm, linear, embed, layernorm

dim Width = 16

struct Block:
    norm: LayerNorm(Width)
    mix: Linear(Width, Width)

struct Model:
    tokens: Embedding(40, Width)
    blocks: Block[3]

fn block(x: [batch n Width], p: Block) -> [batch n Width]:
    mix = linear(layernorm(x, p.norm), p.mix)
    mix = softmax(rearrange(mix, batch n (h d) -> batch h n d, h=2), over=n)
    return x + rearrange(mix, batch h n d -> batch n (h d))

fn forward(ids: i64[batch n], model: Model) -> [batch n 40]:
    x = embed(ids as Index(40), model.tokens)
    for layer in model.blocks:
        x = block(x, layer)
    return einsum(x, model.tokens.weight: batch n d, c d -> batch n c) * 2.0
"""


def ids(*shape):
    return torch.randint(40, shape)


@pytest.fixture(scope="module")
def net():
    model = Net()
    return model, shapescript.from_torch(model, (ids(2, 5), 2), ({0: Dim("batch"), 1: Dim("n")}, None))


def test_the_source_has_a_struct_and_a_function_for_each_class(net):
    assert re.sub(r"  # .*", "", net[1].source) == SOURCE


def test_a_profile_names_the_python_lines(net):
    with shapescript.profile() as p:
        net[1](ids(2, 5), 2)
    lines = {line for kernel in p.kernels for line in kernel["python_lines"]}
    texts = [linecache.getline(__file__, int(line.removeprefix("test_from_torch.py:"))) for line in lines]
    assert any("softmax" in text for text in texts) and any("self.mix(" in text for text in texts)


def test_it_is_called_as_the_model_is_and_trains_its_weights(net):
    (model, imported), x = net, ids(3, 7)
    found, wanted = imported(x, 2), model(x, 2)
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(y["scores"].square().mean(), list(model.parameters())) for y in (found, wanted))
    assert_close(*gradients, rtol=1e-3, atol=1e-3)
    with pytest.raises(ValueError, match="imported for `scale` = 2, not 3"):
        imported(x, 3)
    with pytest.raises(TypeError, match="imported for 2 positional arguments"):
        imported(x)


def test_the_saved_files_check_and_load(net, tmp_path):
    (model, imported), x, file = net, ids(1, 4), tmp_path / "new" / "net.ss"
    imported.save(file)
    assert command(["check", str(file)]) == 0 and command(["fmt", "--check", str(file)]) == 0
    program = shapescript.load(file, backend="torch")
    for weights in (shapescript.load_weights(file.with_suffix(".safetensors"), program.Model), model):
        assert_close(program.forward(x, weights), model(x)["scores"], rtol=1e-4, atol=1e-4)


class Stage(nn.Module):
    def __init__(self, i, o, stride):
        super().__init__()
        self.filter = nn.Conv1d(i, o, 3, stride)

    def forward(self, x):
        return self.filter(x).relu()


def test_the_command_merges_layers_that_differ_in_their_sizes(tmp_path):
    model, x = nn.Sequential(Stage(2, 4, 1), Stage(4, 5, 2)), torch.randn(3, 2, 11)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "in.pt2")
    file = tmp_path / "model.ss"
    assert command(["import", str(tmp_path / "in.pt2"), "-o", str(file)]) == 0
    assert file.read_text().count("fn stage") == file.read_text().count("struct Stage") == 1
    program = shapescript.load(file, backend="torch")
    assert_close(program.forward(x, shapescript.load_weights(tmp_path, program.Model)), model(x))


def test_a_recurrent_layer_takes_any_length():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.memory = nn.LSTM(3, 4, num_layers=2, bias=False)

        def forward(self, x):
            return self.memory(x)

    model = Reader()
    imported = shapescript.from_torch(model, (torch.randn(6, 2, 3),), ({0: Dim("n")},))
    assert_close(imported(x := torch.randn(9, 2, 3)), model(x))


def test_arithmetic_on_sizes_is_written_too():
    class Scaled(nn.Module):
        def forward(self, x):
            return nn.functional.interpolate(x, scale_factor=1.5) / x.shape[2] ** 0.5

    imported = shapescript.from_torch(Scaled(), (torch.randn(2, 3, 6),), ({2: Dim.AUTO},))
    assert_close(imported(x := torch.randn(2, 3, 9)), Scaled()(x))


def test_a_module_can_return_a_size_that_the_data_decides():
    class Chosen(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(4, 4)

        def forward(self, x):
            return self.mix(x[x[:, 0] > 0])

    model = nn.Sequential(Chosen(), Chosen())
    imported = shapescript.from_torch(model, (torch.randn(9, 4),))
    assert_close(imported(x := torch.randn(9, 4)), model(x))


def test_a_models_names_cannot_become_code():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ParameterDict({key: torch.randn(2) for key in ("a-b", "a_b", "fn", "x: [2] # fn")})

        def forward(self, softmax):
            return sum(self.parts.values()) + softmax

    model = Odd()
    assert_close(shapescript.from_torch(model, (x := torch.randn(2),))(x), model(x))


class Beyond(nn.Module):
    def forward(self, x):
        x = torch.lgamma(x) + 1
        return torch.linalg.matrix_exp(x)


def test_the_error_lists_every_operator_with_its_line(tmp_path, capsys):
    line = Beyond.forward.__code__.co_firstlineno
    with pytest.raises(shapescript.UnsupportedError) as caught:
        shapescript.from_torch(Beyond(), (x := torch.rand(2, 2),))
    assert [problem.partition(" (")[0] for problem in caught.value.problems] == [
        f"`aten.lgamma.default` at {__file__}:{line + 1}",
        f"`aten.linalg_matrix_exp.default` at {__file__}:{line + 2}",
    ]
    torch.export.save(torch.export.export(Beyond(), (x,)), tmp_path / "in.pt2")
    assert command(["import", str(tmp_path / "in.pt2")]) == 1
    assert "aten.lgamma" in capsys.readouterr().err and not (tmp_path / "in.ss").exists()


def test_bad_input_is_named(tmp_path, capsys):
    with pytest.raises(shapescript.UnsupportedError, match=r"changes `running_mean` in place; call `model.eval\(\)`"):
        shapescript.from_torch(nn.BatchNorm1d(3), (torch.randn(4, 3),))
    with pytest.raises(TypeError, match=r"takes a `torch\.nn\.Module`"):
        shapescript.from_torch(torch.sin, (torch.randn(3),))
    (tmp_path / "text.pt2").write_text("no archive")
    assert command(["import", str(tmp_path / "text.pt2")]) == 2
    assert "is not a program from `torch.export.save`" in capsys.readouterr().err
