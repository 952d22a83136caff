"""`ssc --c-library`. One library serves all these tests, under the address and undefined-behaviour sanitizers."""

import math
import struct
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch

import shapescript
from c_library.binding import Binding, Described
from c_library.processes import Server
from shapescript import ArtifactError, DeviceError, DTypeError, ShapeError, commands
from shapescript.c_library import building

SOURCE = Path(__file__).with_name("model.ss")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
X, ROW, IDS = torch.arange(12.0).view(2, 2, 3), torch.ones(3), torch.tensor([1, 0])


def net(*gains):
    layers = [{"gain": gain, "is_on": i != 1, "shift": i / 2} for i, gain in enumerate(gains)]
    return {"layers": layers, "steps": torch.tensor(7)}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXXFLAGS", " ".join(["-O0", *SANITIZERS, *STRICT]))
        patch.setattr(building, "build", lambda *a, real=building.build: built.append(real(*a)) or built[0])
        options = ["--c-library", str(tmp_path_factory.mktemp("library")), "--arch", "native", "-D", "T=f32,f64"]
        assert commands.ssc([str(SOURCE), *options]) == 0
    return built[0]


@pytest.fixture(scope="module")
def c(library):
    server = Server(library.path.parent, flags=["-fsanitize=address"])
    yield Binding(library, server)
    server.close()


@pytest.fixture(scope="module")
def python():
    return shapescript.load(SOURCE, backend="torch")


def test_results_are_those_of_python(c, python):
    for name, *arguments in (
        ("scaled", X, net(ROW * 2, ROW * 3, X[0, 1])),
        ("scaled", ROW, net()),
        ("scaled", X[:0], net(ROW)),
        ("pick", X[0], ROW, IDS),
        ("pick", X[0].double(), ROW.double(), IDS),
        ("padded", torch.ones(6), X[0], 4),
    ):
        torch.testing.assert_close(c.call(name, *arguments), getattr(python, name)(*arguments))
    summary, kept = c.call("summary", torch.tensor([0.5, 0, 1]), True)
    assert summary == python.Summary(3, 3) and kept.tolist() == [0.5, 1]
    c.call("last_error", total := torch.zeros(2), Described(ROW * X[0, 0], shape=(2,), byte_offset=4), 0.5)
    assert total.tolist() == [0.5, 1]


@pytest.mark.parametrize(
    "call",
    [
        ("scaled", X.mT.contiguous(), net()),
        ("scaled", X[0, 0, 0], net()),
        ("scaled", X, net(ROW, X[0])),
        ("scaled", X.long(), net()),
        ("scaled", X.cfloat(), net()),
        ("scaled", X > 0, net()),
        ("pick", X[0], ROW[:2], IDS),
        ("pick", X[0], ROW.double(), IDS),
        ("pick", X[0].int(), ROW, IDS),
        ("pick", X[0], ROW, IDS - 2**40),
        ("padded", torch.ones(5), X[0], 1),
        ("padded", torch.ones(6), X[0], -1),
        ("last_error", ROW, ROW, 1.0),
        ("last_error", ROW.double(), ROW, 1.0),
        *(("summary", torch.tensor([-0.0, x]), False) for x in (2.5, 1.0000001, -1e-30, 3e38, math.inf, math.nan)),
    ],
)
def test_errors_are_those_of_python(c, python, call):
    with pytest.raises(ValueError) as wanted:
        getattr(python, call[0])(*call[1:])
    with pytest.raises(wanted.type) as got:
        c.call(*call)
    assert str(got.value) == str(wanted.value)


@pytest.mark.parametrize(
    ("kind", "x", "message"),
    [
        (DTypeError, None, r"should be a tensor \[... Width\], got NULL"),
        (DTypeError, X.double(), r"should hold floats \(f32\), got floats \(f64\)"),
        (DeviceError, Described(X, device=(2, 1)), "should be on cpu, got cuda:1"),
        (DeviceError, Described(X, device=(14, 0)), "should be on cpu, got a device of type 14"),
        (DeviceError, Described(X, data=0), "has no memory"),
        (DeviceError, Described(X, byte_offset=1), "should start at a multiple of 4 bytes"),
        (ShapeError, Described(X, strides=(6, 1, 2)), r"should be contiguous, got strides \(6, 1, 2\)"),
        (ShapeError, Described(X, shape=(-1, 3)), r"has the impossible shape \(-1, 3\)"),
        (ShapeError, Described(X, shape=(2**40, 2**40, 3)), "has the impossible shape"),
    ],
)
def test_a_tensor_that_c_cannot_take(c, kind, x, message):
    with pytest.raises(kind, match=rf"model.ss:21:11: argument `x` of `scaled` {message}"):
        c.call("scaled", x, net())


def test_other_failures_are_a_status_too(c):
    with pytest.raises(DTypeError, match=r"argument `net` of `scaled` should be Net\(k\), got NULL"):
        c.call("scaled", X, None)
    with pytest.raises(
        ArtifactError, match="no code for this call of `pick`; build it with `ssc --target cpu -D T=f16`"
    ):
        c.call("pick", X[0].half(), ROW.half(), IDS)
    with pytest.raises(ShapeError, match=r"model.ss:\d+:\d+: "):
        c.call("padded", torch.ones(6), X[0], 2**62)


def test_a_struct_is_loaded_from_safetensors(c, python, tmp_path):
    shapescript.save_weights(path := tmp_path / "net.safetensors", net(X[0, 0], X[0, 1]), python.Net)
    loaded = c.load("Net", path)
    assert [(x.gain.tolist(), x.is_on, x.shift) for x in loaded.layers] == [
        ([0, 1, 2], True, 0),
        ([3, 4, 5], False, 0.5),
    ]
    assert loaded.steps == 7 and c.load("Layer", path, "layers.1.").shift == 0.5
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        gain, others = torch.tensor([-1.5, 3e-7, math.inf], dtype=dtype), {"is_on": torch.tensor(True)}
        safetensors.torch.save_file({"é": gain, "shift": gain[0].clone(), **others}, path, {"gain": "é"})
        assert torch.equal(c.load("Layer", path).gain, gain.float())


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (ShapeError, {"layers.0.gain": X[0]}, r"`layers.0.gain` should be \[Width\] = \(3,\), got shape \(2, 3\)"),
        (ShapeError, {"layers.1.gain": ROW.clone()}, "`layers.1.is_on` is missing"),
        (ShapeError, {"layers.0.shift": ROW.clone()}, r"`layers.0.shift` should be a number, got shape \(3,\)"),
        (DTypeError, {"steps": torch.tensor(1.0)}, r"`steps` should hold integers \(i64\), got floats \(f32\)"),
        (DTypeError, {"steps": torch.tensor(1j)}, "`steps` is stored as C64, which cannot be read"),
    ],
)
def test_a_file_that_does_not_hold_the_struct(c, python, tmp_path, kind, change, message):
    shapescript.save_weights(path := tmp_path / "net.safetensors", net(ROW), python.Net)
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()) | change, path)
    with pytest.raises(kind, match=rf"model.ss:12:8: {path} does not hold a `Net`:\n  {message}"):
        c.load("Net", path)


def test_a_damaged_file_is_an_error(c, python, tmp_path):
    with pytest.raises(OSError, match=r"cannot open .*: No such file"):
        c.load("Net", path := tmp_path / "net.safetensors")
    with pytest.raises(ArtifactError, match="is not a safetensors file"):
        c.load("Net", tmp_path)
    shapescript.save_weights(path, net(ROW), python.Net)
    whole = path.read_bytes()
    (length,) = struct.unpack_from("q", whole)
    cut = [whole[:size] for size in (0, 7, 8, length, len(whole) - 1)]
    shortened = [struct.pack("q", size) + whole[8:] for size in range(0, whole.rindex(b"}}") - 8, 3)]
    for data in (*cut, *shortened, whole.replace(b"[3]", b"[4]"), whole.replace(b"[3]", b"[-]")):
        path.write_bytes(data)
        with pytest.raises(ArtifactError, match=r"is (truncated|damaged|not a safetensors file)"):
            c.load("Net", path)


def test_threads_with_failing_calls_and_an_allocator(library):
    folder = library.path.parent
    options = ["-std=c99", *STRICT, *SANITIZERS, f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-pthread"]
    subprocess.run(["cc", SOURCE.with_name("threads.c"), *options, "-lmodel", "-o", folder / "threads"], check=True)
    subprocess.run([folder / "threads"], check=True)


def test_the_header(library):
    header = library.path.with_name("model.h")
    for options in (["-xc", "-std=c99", "-DSHAPESCRIPT_OWN_DLPACK"], ["-xc++", "-std=c++11"]):
        subprocess.run(["cc", *options, *STRICT, "-fsyntax-only", header], check=True)
    text = header.read_text()
    assert " * Scales each row by every layer's gain.\n *\n * fn scaled(x: [... Width], net: Net(k))" in text
    assert "model_scaled(ss_context* context, const DLTensor* x, const model_Net* net, DLTensor** result);" in text
    assert "model_last_error(ss_context* context_, DLTensor* class_, const DLTensor* new_, double context);" in text
    assert "`negated` is not here, because it calls the Python function `operator.neg`." in text
    assert "`noisy` is not here, because its `print` at model.ss:" in text
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--just-symbols", library.path], text=True)
    assert sorted(symbols.split()) == sorted(library.declarations.exported)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--grad"], "--c-library cannot be given with --grad"),
        (["--arch", "aarch64", "--arch", "x86-64"], "for one architecture, so it cannot hold x86-64 and aarch64"),
        (["--c-library", str(SOURCE)], "takes a folder"),
    ],
)
def test_wrong_options(options, message, tmp_path, capsys):
    assert commands.ssc([str(SOURCE), "--c-library", str(tmp_path), *options]) == 2
    assert message in capsys.readouterr().err
