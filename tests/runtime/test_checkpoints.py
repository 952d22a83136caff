"""Checkpoints as other programs save them."""

import argparse
import json
import os

import pytest
import torch
from safetensors.torch import save_file, save_model

import shapescript
from shapescript import ArtifactError, DTypeError, ShapeError

SOURCE = """
struct Layer:
    weight: [2 2]

struct Model(n):
    layers: Layer[n]
    lm_head: Layer

struct Stack(n):
    layers: Layer[n]

struct Run:
    model: Model(2)
    epoch: int
    rate: float

fn total(model: Model(n)) -> [2 2]:
    sum_ = model.lm_head.weight
    for layer in model.layers:
        sum_ = sum_ * 10 + layer.weight
    return sum_
"""
KEYS = ["layers.0.weight", "layers.1.weight", "lm_head.weight"]
STATE = {key: torch.arange(4.0).view(2, 2) + i for i, key in enumerate(KEYS)}
SAVERS = {
    "safetensors": save_file,
    "pickle": torch.save,
    "old pickle": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}


@pytest.fixture(scope="module")
def m():
    return shapescript.compile(SOURCE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_holds(weights, state=STATE):
    torch.testing.assert_close(dict(weights.state_dict()), state, rtol=0, atol=0)
    assert all(x.is_contiguous() and x.data_ptr() % 64 == 0 for x in weights.parameters())


def prefixed(prefix, state=STATE):
    return {prefix + key: x.clone() for key, x in state.items()}


def write_raw(path, size, **entries):
    header = {key: dict(zip(("dtype", "shape", "data_offsets"), e, strict=True)) for key, e in entries.items()}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(size))


def write_shards(folder, save=save_file, state=STATE, **metadata):
    homes = {key: f"part-{i % 2}.bin" for i, key in enumerate(state)}
    for name in set(homes.values()):
        save({key: x for key, x in state.items() if homes[key] == name}, folder / name)
    (index := folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": metadata, "weight_map": homes})
    )
    return index


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("prefix", ["", "transformer.", "module._orig_mod."])
def test_each_format_whole_and_in_shards(m, path, saver, prefix):
    SAVERS[saver](prefixed(prefix), path)  # The name does not decide the format.
    for given in (path, path.parent):
        assert_holds(shapescript.load_weights(given, m.Model))
    path.unlink()
    index = write_shards(path.parent, SAVERS[saver], prefixed(prefix), total_size=48)
    for given in (index, path.parent):
        assert_holds(shapescript.load_weights(given, m.Model))
        assert shapescript.load_metadata(given) == {"total_size": 48}


def test_safetensors_may_look_like_another_format(m, tmp_path):
    for padding in range(256):
        save_file(STATE, path := tmp_path / "weights.json", {"padding": "x" * padding})
        if path.read_bytes()[0] == 0x80:  # as a pickle starts
            break
    assert padding < 255
    assert_holds(shapescript.load_weights(path, m.Model))


def test_a_training_checkpoint(m, path):
    views = {key: torch.stack([x.T.double()] * 2)[1].T for key, x in STATE.items()}
    rest = {"epoch": 3, "rate": 0.1, "name": "run", "moments": [torch.eye(2).to_sparse(), None], "seed": 2**64}
    torch.save({"model": views, **rest}, path)
    assert_holds(shapescript.load_weights(path, m.Model))
    run = shapescript.load_weights(path, m.Run)
    assert (run.epoch, run.rate) == (3, 0.1) and shapescript.load_metadata(path) == {}


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_a_pickle_runs_no_code(m, path):
    for value, message in (
        ({"x": Trap(path.with_name("made"))}, r"holds a `\w+.mkdir`"),
        (torch.nn.Linear(2, 2), r"holds a `torch.nn.modules.linear.Linear`.*save a `state_dict\(\)`"),
        (torch.ones(2), "holds no tensors with names"),
        (STATE | {"options": argparse.Namespace()}, "`argparse.Namespace`.*safe_globals"),
    ):
        torch.save(value, path)
        with pytest.raises(ArtifactError, match=message):
            shapescript.load_weights(path, m.Model)
    assert list(path.parent.iterdir()) == [path]
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_holds(shapescript.load_weights(path, m.Model))


@pytest.mark.parametrize("saver", SAVERS)
def test_a_file_that_is_cut_anywhere_is_refused(m, path, saver):
    SAVERS[saver](STATE, path)
    whole = path.read_bytes()
    for length in (*range(0, len(whole), 37), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ArtifactError, match=r"is truncated|is not a safetensors file"):
            shapescript.load_weights(path, m.Model)


def test_bytes_that_belong_to_two_tensors_or_to_none(m, path):
    weight = ("F32", [2, 2], [0, 16])
    for size, entries, message in (
        (24, {"other": ("F32", [4], [8, 24])}, "`weight` and `other` overlap"),
        (19, {}, "3 bytes follow its last tensor"),
        (24, {"other": ("F32", [1], [20, 24])}, "is damaged.*`other`"),
        (16, {"other": ("U8", [0, 2**63], [16, 16])}, "is damaged: `other` has the shape"),
    ):
        write_raw(path, size, weight=weight, **entries)
        with pytest.raises(ArtifactError, match=message):
            shapescript.load_weights(path, m.Layer)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 16\n")
    with pytest.raises(ArtifactError, match="git lfs pull"):
        shapescript.load_weights(path, m.Layer)


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_floats_of_one_byte_are_widened(m, path, name):
    weight = torch.tensor([[0.5, 1], [2, 4]])
    save_file({"weight": weight.to(getattr(torch, f"float8_{name}"))}, path)
    assert_holds(shapescript.load_weights(path, m.Layer), {"weight": weight})


def test_what_cannot_be_read_matters_only_if_it_is_asked_for(m, path):
    write_raw(path, 18, weight=("F32", [2, 2], [0, 16]), packed=("F4", [2, 2], [16, 18]))
    assert_holds(shapescript.load_weights(path, m.Layer), {"weight": torch.zeros(2, 2)})
    with pytest.raises(DTypeError, match="`weight`, as `packed`, is stored as F4"):
        shapescript.load_weights(path, m.Layer, keys={"weight": "packed"})
    for x in (torch.eye(2).to_sparse(), torch.eye(2, device="meta")):
        torch.save({"weight": x}, path)
        with pytest.raises(DTypeError, match=r"`weight` is stored as a sparse, .* or meta tensor"):
            shapescript.load_weights(path, m.Layer)


def test_a_wrong_index(m, tmp_path):
    index = write_shards(tmp_path)
    for text, message in (
        ('{"weight_map": ', "is not valid JSON"),
        ('{"n_layer": 12}', "needs a `weight_map`"),
        ('{"weight_map": {"a": "../part-0.bin"}}', "outside its folder"),
        ('{"weight_map": {"a": "x.bin", "b": "y.bin"}}', "shards that are missing: x.bin, y.bin"),
        ('{"weight_map": {"a": "part-0.bin"}}', "says that `a` is in part-0.bin, but it is not"),
    ):
        index.write_text(text)
        with pytest.raises(ArtifactError, match=message):
            shapescript.load_weights(tmp_path, m.Model)


def test_a_folder_must_leave_no_doubt(m, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds no \.safetensors"):
        shapescript.load_weights(tmp_path, m.Model)
    (tmp_path / "._best.pt").write_bytes(b"what macOS leaves")
    torch.save(STATE, tmp_path / "best.pt")
    assert_holds(shapescript.load_weights(tmp_path, m.Model))
    torch.save(STATE, tmp_path / "last.pt")
    with pytest.raises(ArtifactError, match=r"holds best.pt, last.pt; give the path of one"):
        shapescript.load_weights(tmp_path, m.Model)
    save_file({}, tmp_path / "adapter_model.safetensors")
    torch.save(STATE, tmp_path / "pytorch_model.bin")
    assert_holds(shapescript.load_weights(tmp_path, m.Model))


def test_tied_weights_are_one_parameter(m, tmp_path):
    model = shapescript.init_weights(m.Run, lambda key, shape: STATE.get(key.removeprefix("model."), 0)).model
    model.lm_head.weight = model.layers[0].weight
    kept = {key: STATE[key] for key in KEYS[:2]}
    save_model(model, tmp_path / "noted.safetensors")
    torch.save(model.state_dict(), tmp_path / "shared.pt")
    write_shards(tmp_path, state=kept, **{KEYS[2]: KEYS[0]})
    for name in ("noted.safetensors", "shared.pt", "."):
        loaded = shapescript.load_weights(tmp_path / name, m.Model)
        assert_holds(loaded, kept | {KEYS[2]: STATE[KEYS[0]]})
        assert loaded.lm_head.weight is loaded.layers[0].weight


def test_a_head_is_tied_only_if_the_settings_say_so(m, path):
    save_file({key: STATE[key] for key in KEYS[:2]} | {"model.embed_tokens.weight": STATE[KEYS[2]]}, path)
    path.with_name("config.json").write_text('{"tie_word_embeddings": true}')
    assert_holds(shapescript.load_weights(path, m.Model))
    path.with_name("config.json").write_text('{"tie_word_embeddings": false}')
    with pytest.raises(ShapeError, match=r"`lm_head.weight` is missing"):
        shapescript.load_weights(path, m.Model)


def test_choosing_a_prefix(m, path):
    other = {key: -x for key, x in STATE.items()}
    save_file(prefixed("model.") | prefixed("ema.", other), path)
    with pytest.raises(ShapeError, match=r"under each of `ema.`, `model.`; choose one"):
        shapescript.load_weights(path, m.Model)
    assert_holds(shapescript.load_weights(path, m.Model, keys=lambda key: "ema." + key), other)
    save_file(STATE | prefixed("ema.", other), path)
    assert_holds(shapescript.load_weights(path, m.Model))
    save_file(STATE | {KEYS[0]: torch.ones(3)} | prefixed("ema.", other), path)
    with pytest.raises(ShapeError, match=r"`layers.0.weight` should be"):
        shapescript.load_weights(path, m.Model)
    save_file(prefixed("module.", {key: STATE[key] for key in KEYS[:2]}), path)
    assert len(shapescript.load_weights(path, m.Stack).layers) == 2
    with pytest.raises(ShapeError, match=r":\n  `lm_head.weight`, as `module.lm_head.weight`, is missing$"):
        shapescript.load_weights(path, m.Model)


def test_a_list_with_a_gap_is_not_cut_short(m, path):
    save_file({f"module.layers.{i}.weight": torch.eye(2) for i in (0, 1, 5)}, path)
    for keys in (None, {}, lambda key: "module." + key):
        with pytest.raises(ShapeError, match=r"as `module.layers.2.weight`, is missing"):
            shapescript.load_weights(path, m.Stack, keys=keys)


def test_renaming(m, path):
    names = dict(zip(KEYS, ["first/kernel", "second/kernel", "head/kernel"], strict=True))
    save_file({f"module.{names[key]}": x for key, x in STATE.items()}, path)
    for keys in (names, names.__getitem__):
        assert_holds(shapescript.load_weights(path, m.Model, keys=keys))
    with pytest.raises(ShapeError, match=r"such keys as `module.first/kernel`.*`keys=`"):
        shapescript.load_weights(path, m.Model)
    with pytest.raises(ShapeError, match="none of its keys was found"):
        shapescript.load_weights(path, m.Stack, keys=str.upper)
    for keys, message in (("module.", "a function or a dict"), ({}.get, "as a str, got NoneType")):
        with pytest.raises(TypeError, match=message):
            shapescript.load_weights(path, m.Model, keys=keys)


def test_a_state_dict_is_a_struct(m, path):
    state = {key: x.clone().requires_grad_() for key, x in reversed(STATE.items())}
    expected = STATE[KEYS[2]] * 100 + STATE[KEYS[0]] * 10 + STATE[KEYS[1]]
    compiled, eager = (
        torch.compile(m.total, backend="eager", fullgraph=True),
        shapescript.compile(SOURCE, backend="torch"),
    )
    for total in (m.total, m.total, compiled, eager.total):
        assert torch.equal(total(STATE), expected)
    eager.total(state).sum().backward()
    assert [state[key].grad[0, 0] for key in KEYS] == [10, 1, 100]
    shapescript.save_weights(path, state, m.Model)
    assert_holds(shapescript.load_weights(path, m.Model))
    with pytest.raises(DTypeError, match=r"`model.layers` .* got dict with the keys 1$"):
        m.total({key: STATE[key] for key in KEYS[1:]})
