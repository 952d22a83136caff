"""What `ssc --emit stablehlo` gives: its interface, its ops, its errors, and its values on XLA."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import shapescript
from shapescript.commands import ssc
from stablehlo import xla

SPOTTER = Path(__file__).parents[2] / "examples/spotter/spotter.ss"
SOURCE = """
struct Layer(d):
    weight: [d d]
    gain: []

fn layers(x: [... d], stack: Layer(d)[2], mut total: [], scale: float) -> [... d]:
    for layer in stack:
        x = x @ layer.weight * layer.gain
    total += sum(x)
    return x * scale

fn stem(x: [b 4 h w], weight: [6 2 3 3]) -> [b 6 ?p ?q]:
    return conv(x, weight, over=(h, w), stride=2, padding=1, groups=2) |> max_pool(2, over=(h, w))

fn checked(x: [n], ids: i64[k], place: int) -> [k] = x[ids] * x[place]
fn twice[T: float](x: T[2*g], count: size) -> T[count g] = repeat(x[:g] + x[g:], g -> count g)
"""
# Each has the parameters `x: [n m]` and `ids: i64[n]`. In most, a size depends on values.
BODIES = {
    "a slice that grows": "y = zeros([n])\nfor t in n:\n    y[t] = max(x[: t + 1]) + mean(x[t:, ::2])\nreturn y",
    "an update that grows": "for t in m:\n    x[:, :t] = x[:, m - t :] * 2\nreturn x",
    "hits that are sorted": "rows = x[ids > 0]\nreturn sum(cumsum(sort(rearrange(rows, k m -> (m k)))[0]))",
    "hits that are padded": "rows, columns = nonzero(x > 0, size=n * m)\nreturn rows * m + columns",
    "a scatter and a gather": "return scatter_add(x, ids, x)[ids] + take_along(x, ids[:, None], over=m)",
    "a search": "k = 0\nwhile sum(x) > -9:\n    x -= 1\n    k += 1\n    if k > ids[0] + 2:\n        break\nreturn x",
    "random numbers": "return dropout(x, 0.3) + uniform([n m]) + ids ** ids // -3",
}
RESULTS = ["[n]", "[n m]", "[]", "i64[n*m]", "[n m]", "[n m]", "[n m]"]


@pytest.fixture
def emit(tmp_path, monkeypatch, capsys):
    """Gives the text, or with `-o` the portable form."""
    monkeypatch.chdir(tmp_path)

    def run(source, *options):
        Path("model.ss").write_text(source)
        assert ssc(["model.ss", "--emit", "stablehlo", *options]) == 0
        return Path(options[-1]).read_bytes() if "-o" in options else capsys.readouterr().out

    return run


def signature(text, name):
    line = next(line for line in text.splitlines() if line.startswith(f"  func.func @{name}("))
    return [re.findall(r"tensor<(.*?)>", part) for part in line.split(" attributes ")[0].split(" -> ")]


def test_the_functions_have_their_own_names_and_flat_signatures(emit):
    text = emit(SOURCE, "-D", "T=f32,bf16")
    assert re.findall(r"func.func (\S+)\(", text) == ["@layers", "@stem", "@checked", "@twice_f32", "@twice_bf16"]
    layer = ["?x?xf32", "f32"]
    assert signature(text, "layers") == [["?x?xf32", *layer, *layer, "f32", "f64"], ["?x?xf32", "f32"]]
    assert signature(text, "checked") == [["?xf32", "?xi64", "i64"], ["?xf32", "i32"]]
    assert 'ss.name = "stack[1].gain"' in text
    assert re.search(r'stablehlo.dot_general .* loc\("model.ss":8:', text)
    assert re.search(r"stablehlo.convolution.*feature_group_count = 2", text) and "stablehlo.reduce_window" in text
    assert set(re.findall(r'= "?(\w+)\.\w+', text)) - {"model"} == {"stablehlo"}


def test_one_module_serves_every_size(emit):
    portable, oracle = emit(SOURCE, "-o", "model.bc"), shapescript.compile(SOURCE, backend="torch")
    assert portable.startswith(b"ML\xefR") and b"StableHLO_v1.0.0" in portable[:32]
    for shape in ((2, 4, 7, 9), (1, 4, 4, 3)):
        x, weight = torch.randn(shape), torch.randn(6, 2, 3, 3)
        (got,), _ = xla.run_module(portable, "stem", [x, weight])
        np.testing.assert_allclose(got, oracle.stem(x, weight), atol=1e-5)
    (got,), _ = xla.run_module(portable, "twice", [np.arange(4, dtype="f"), np.int64(3)], constants=[1])
    assert got.tolist() == [[2, 4]] * 3
    layer = [np.eye(2, dtype="f"), np.float32(3)]
    results, _ = xla.run_module(portable, "layers", [np.ones((1, 2), "f"), *layer, *layer, np.float32(1), 0.5])
    assert [x.tolist() for x in results] == [[[4.5, 4.5]], 19]


def test_the_last_result_says_which_check_failed_first(emit):
    portable = emit(SOURCE, "--function", "checked", "-o", "model.bc")

    def failure(size, ids, place):
        found = xla.run_module(portable, "checked", [np.ones(size, "f"), np.int64(ids), np.int64(place)])[1]
        return found and (found["error"], found["where"])

    assert failure(3, [2, -3], -1) is None
    assert failure(3, [2, 3], 3) == ("DomainError", "model.ss:15:56")
    assert failure(0, [], 0) == ("DomainError", "model.ss:15:65")


def test_generics_can_be_fixed(emit):
    text = emit(
        SOURCE.replace("Layer(d)[2]", "Layer(d)[depth]"), *(f"--size={x}" for x in ("...=5", "d=3", "depth=1", "g=2"))
    )
    assert signature(text, "layers") == [["5x3xf32", "3x3xf32", "f32", "f32", "f64"], ["5x3xf32", "f32"]]
    assert signature(text, "twice") == [["4xf32", "i64"], ["?x2xf32", "i32"]]


def test_value_checks_can_be_left_out(emit):
    source = "fn f(x: Unit[n]) -> [n] = x * 2"
    assert signature(emit(source), "f")[1] == ["?xf32", "i32"]
    assert signature(emit(source, "--value-checks", "off"), "f")[1] == ["?xf32"]


@pytest.mark.parametrize(("body", "result"), list(zip(BODIES.values(), RESULTS, strict=True)), ids=BODIES)
def test_xla_agrees_with_pytorch(body, result):
    source = f"fn f(x: [n m], ids: i64[n]) -> {result}:\n    " + body.replace("\n", "\n    ")
    x, ids = torch.linspace(-2, 3, 15).view(3, 5).sin(), torch.tensor([2, 0, 2])
    torch.manual_seed(0)
    want = shapescript.compile(source, backend="torch").f(x, ids)
    torch.manual_seed(0)
    with xla.in_place_of_native():
        torch.testing.assert_close(shapescript.compile(source).f(x, ids), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_erf_is_accurate(dtype):
    x = torch.cat([torch.linspace(-7, 7, 2001), torch.logspace(-30, 30, 99), torch.tensor([torch.inf, torch.nan])])
    with xla.in_place_of_native():
        got = shapescript.compile("fn f[T: float](x: T[n]) -> T[n] = erf(x)").f(x.to(dtype))
    torch.testing.assert_close(got, x.double().erf().to(dtype), rtol=8 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


def test_every_refusal_is_reported_and_nothing_is_written(tmp_path, capsys):
    path = tmp_path / "model.ss"
    path.write_text(
        'extern fn soft(x: [n]) -> [n] = "torch.tanh"\nfn f(x: [n]) -> [n] = soft(x)\n'
        "fn g(x: [n]) -> [?k] = x[x > 0]\nfn fine(x: [n]) -> [] = mean(x[x > 0])\n"
        "fn loud(x: [n]):\n    print(x)\n"
    )
    assert ssc([str(path), "--emit", "stablehlo", "-o", str(tmp_path / "model.bc")]) == 1
    printed = capsys.readouterr().err
    assert re.findall(r"error\[(\w+)\].*\n.*model.ss:(\d+)", printed) == [
        ("E0602", "2"),
        ("E0601", "3"),
        ("E0602", "6"),
    ]
    assert "nonzero(mask, size=K)" in printed and not (tmp_path / "model.bc").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--emit", "stablehlo", "--function", "backward"], "has no function `backward`; choose from tokenise"),
        (["--emit", "stablehlo", "--grad"], "cannot be given with --grad"),
        (["--emit", "stablehlo", "--size", "Width=3"], "no function has the generic size `Width`; they have b"),
        (["--function", "forward"], "--function goes with --emit stablehlo"),
    ],
)
def test_wrong_options(options, message, capsys):
    assert ssc([str(SPOTTER), *options]) == 2
    assert message in capsys.readouterr().err
