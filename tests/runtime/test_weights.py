import json
import pickle

import pytest
import safetensors.torch
import torch

import shapescript

SOURCE = """
dim D = 3
dim L = 2
dtype W = f32

struct Linear(i, o):
    weight: W[i o]
    bias: [o]

struct Stack(n):
    layers: Linear(D, D)[n]

struct Model:
    layers: Linear(D, D)[L]
    float: [D]
    order: i16[D]
    gain: float

fn apply(x: [b D], model: Model) -> [b D]:
    for layer in model.layers:
        x = x @ (layer.weight to f32) + layer.bias
    return (x * model.float * model.gain)[:, model.order]
"""
KEYS = ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias", "float", "order"]


def make(key, shape):
    return {"order": torch.tensor([2, 0, 1]), "gain": 0.1}.get(key, torch.randn(shape))


@pytest.fixture(scope="module")
def m():
    return shapescript.compile(SOURCE, backend="torch")


@pytest.fixture
def saved(m, tmp_path):
    model, path = shapescript.init_weights(m.Model, make), tmp_path / "model.safetensors"
    shapescript.save_weights(path, model, m.Model, metadata={"words": ["é", 1]})
    return model, path


def test_new_weights_are_a_module_that_a_function_takes(m):
    model, x = shapescript.init_weights(m.Model, make), torch.rand(4, 3)
    assert sorted(model.state_dict()) == sorted(KEYS) and len(list(model.parameters())) == 5
    assert model.order.dtype == torch.int16 and model.gain == 0.1 and len(model.layers) == 2
    first, second = model.layers
    expected = ((x @ first.weight + first.bias) @ second.weight + second.bias) * model.state_dict()["float"] * 0.1
    torch.testing.assert_close(m.apply(x, model), expected[:, [2, 0, 1]])
    torch.testing.assert_close(m.apply(x, pickle.loads(pickle.dumps(model))), expected[:, [2, 0, 1]])


def test_initial_values_are_checked(m):
    with pytest.raises(shapescript.ShapeError, match=r"initial value of `layers.0.weight` should be"):
        shapescript.init_weights(m.Model, lambda key, shape: torch.zeros(7))
    with pytest.raises(shapescript.ShapeError, match="depends on a parameter of `Linear`"):
        shapescript.init_weights(m.Linear, make)
    with pytest.raises(TypeError, match="one of a module's structs"):
        shapescript.init_weights(m, make)


def test_a_round_trip_keeps_every_bit(m, saved):
    model, path = saved
    loaded = shapescript.load_weights(path, m.Model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.gain == 0.1 and shapescript.load_metadata(path) == {"words": ["é", 1]}
    assert sorted(safetensors.torch.load_file(path)) == sorted([*KEYS, "gain"])
    assert shapescript.load_weights(path, m.Model, device="meta").layers[1].bias.is_meta


def test_widths_are_converted_and_open_sizes_are_read(m, saved):
    model, path = saved
    narrow = shapescript.load_weights(path, shapescript.compile(SOURCE, define={"W": "bf16", "L": 1}).Model)
    assert len(narrow.layers) == 1 and torch.equal(narrow.layers[0].weight, model.layers[0].weight.bfloat16())
    assert len(shapescript.load_weights(path, m.Stack).layers) == 2


def test_tied_and_strided_tensors_are_saved(m, tmp_path):
    square = torch.rand(3, 3)
    layers = [{"weight": square.T, "bias": square[0]}, {"weight": square, "bias": square[0].numpy()}]
    shapescript.save_weights(tmp_path / "w", {"layers": layers}, m.Stack)
    loaded = shapescript.load_weights(tmp_path / "w", m.Stack)
    assert torch.equal(loaded.layers[0].weight, square.T) and torch.equal(loaded.layers[1].bias, square[0])


def test_every_problem_is_reported_at_once(m, saved):
    _, path = saved
    tensors = safetensors.torch.load_file(path)
    del tensors["layers.1.bias"]
    changed = {"layers.0.weight": torch.zeros(3, 4), "float": torch.zeros(3).long(), "extra": torch.zeros(1)}
    safetensors.torch.save_file(tensors | changed, path, {"by": "another writer"})
    with pytest.raises(shapescript.ShapeError) as caught:
        shapescript.load_weights(path, m.Model)
    assert str(caught.value).splitlines()[1:] == [
        "  `layers.0.weight` should be [i=D o=D] = (3, 3), got shape (3, 4)",
        "  `layers.1.bias` is missing",
        "  `float` should hold floats (f32), got integers (i64)",
    ]
    assert shapescript.load_metadata(path) == {"by": "another writer"}
    safetensors.torch.save_file(safetensors.torch.load_file(path) | {"ids": torch.tensor([300])}, path)
    with pytest.raises(shapescript.DomainError, match=r"`ids` in .* do not fit in u8"):
        shapescript.load_weights(path, shapescript.compile("struct Ids:\n    ids: u8[1]\n").Ids)


def test_a_damaged_file_is_refused(m, saved):
    _, path = saved
    whole = path.read_bytes()
    header = json.dumps({"float": {"dtype": "F32", "shape": [3], "data_offsets": [0, 4]}}).encode()
    for content, message in (
        (whole[:-1], "is truncated, and has lost `order`"),
        (whole[:20], "ends inside its header"),
        (b"", "not a safetensors file"),
        (len(header).to_bytes(8, "little") + header + bytes(4), "is damaged.*invalid shape"),
    ):
        path.write_bytes(content)
        with pytest.raises(shapescript.ArtifactError, match=message):
            shapescript.load_weights(path, m.Model)


def test_a_failed_save_leaves_the_old_file(m, saved, monkeypatch):
    model, path = saved
    before = path.read_bytes()
    with pytest.raises(shapescript.ShapeError, match=r"`Stack.layers\[0\].bias` should be"):
        shapescript.save_weights(path, {"layers": [{"weight": torch.rand(3, 3), "bias": torch.rand(2)}]}, m.Stack)
    with pytest.raises(TypeError, match="JSON"):
        shapescript.save_weights(path, model, m.Model, metadata={"words": {1}})

    def fill_the_disk(tensors, draft, header):
        draft.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space left"):
        shapescript.save_weights(path, model, m.Model)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
