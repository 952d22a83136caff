"""What needs a library of its own, and so more time than `make test` has. `make test-c` runs this."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import shapescript
from c_library.binding import Binding
from c_library.processes import ThisProcess
from shapescript import ahead_of_time, commands
from shapescript.c_library import building
from shapescript.frontend import program
from shapescript.frontend.emit import interface
from shapescript.frontend.source import Source
from shapescript.lowering.native.target import family


def built(name, text, folder):
    targets = ahead_of_time.Targets(["cpu"], list(family())[:1], [])
    return Binding(building.build(program.check(Source(name, text)).main, targets, True, folder), ThisProcess())


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/deploying.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    for name, fence in (("norm.ss", "ss norm.ss"), ("main.c", "c")):
        Path(name).write_text(re.search(rf"```{fence}\n(.*?)```", page, re.DOTALL)[1])
    assert commands.ssc(["norm.ss", "--target", "cpu", "--c-library", "out"]) == 0
    subprocess.run(re.search(r"^cc main.c .*", page, re.MULTILINE)[0].split(), check=True)
    assert subprocess.check_output(["./a.out"], text=True) == "1.000\n"


def test_a_library_draws_the_seeds_that_arrays_get(tmp_path, monkeypatch):
    def describe(*arguments, real=interface.describe_function):  # as in `tests/runtime/test_seeds.py`
        described = real(*arguments)
        return described | {"parameters": described["parameters"][:-1], "random": True}

    monkeypatch.setattr(interface, "describe_function", describe)
    text = "fn drawn(x: [n], seed: i64[]) -> i64[] = seed + 0"
    c, drawn = built("seeds.ss", text, tmp_path), shapescript.compile(text).drawn
    shapescript.manual_seed(0)
    assert [int(c.call("drawn", torch.ones(1))) for _ in range(3)] == [drawn(np.ones(1, "f")) for _ in range(3)]
    shapescript.manual_seed(77)
    c.context = (0, 0, 0, 0, 0, False, 77)
    assert int(c.call("drawn", torch.ones(1))) == drawn(np.ones(1, "f"))


def test_names_that_c_keeps_for_itself(tmp_path):
    text = """
dim t = 2

struct Pair:
    errno: [t]
    x3d_view_t: (bool, int)

fn Pair_list(int64_t: Pair[n], ss_call: [t], result: int, __x: float) -> (Pair, (int, float)):
    return int64_t[result], (n, __x)
"""
    c, x = built("3d view.ss", text, tmp_path), torch.ones(2)
    pair, numbers = c.call("Pair_list", [{"errno": x * i, "x3d_view_t": (True, i)} for i in range(3)], x, 2, 0.5)
    assert (pair.errno.tolist(), pair.x3d_view_t, numbers) == ([2, 2], (True, 2), (3, 0.5))
    subprocess.run(["c++", "-include", "cerrno", "-fsyntax-only", "-xc++", tmp_path / "x3d_view.h"], check=True)


def test_lists_as_results_optional_fields_and_the_dtypes_of_structs(tmp_path):
    text = """
struct Layer(d):
    weight: [d]
    bias: [d 2] = 1.5
    rate: float = 0.25

fn doubled[T: float](layers: T Layer(d)[2]) -> T Layer(d)[2]:
    return [Layer(layers[i].weight * 2, layers[i].bias, layers[i].rate) for i in 2]

fn count[T: float](layers: T Layer(d)[n]) -> int = n
"""
    c, x = built("layers.ss", text, tmp_path), torch.ones(3)
    python = shapescript.compile(text)
    layers = c.call("doubled", [{"weight": x, "rate": 1.0}, {"weight": x, "bias": torch.zeros(3, 2), "rate": 2.0}])
    assert [(y.weight.sum(), y.bias.sum(), y.rate) for y in layers] == [(6, 9, 1), (6, 0, 2)]
    assert c.call("count", []) == python.count([]) == 0
    with pytest.raises(shapescript.DTypeError, match=r"`layers\[1\].weight` of `count` should hold T = f32, got f64"):
        c.call("count", [{"weight": x, "rate": 1.0}, {"weight": x.double(), "rate": 1.0}])
    shapescript.save_weights(tmp_path / "layer", {"weight": x}, python.Layer)
    loaded = c.load("Layer", tmp_path / "layer")
    assert (loaded.weight.tolist(), loaded.bias, loaded.rate) == ([1, 1, 1], None, 0.25)
    assert "const layers_Layer_list* layers, layers_Layer_list* result);" in (tmp_path / "layers.h").read_text()
