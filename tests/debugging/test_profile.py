"""The profiler, its command and its page, and what `torch.profiler` and `perf` are shown."""

import json
import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import shapescript
from shapescript import commands
from shapescript.runtime.profiling import peaks, profile

SOURCE = """\
struct Layer(d):
    weight: [d d]

fn model(x: [b d], layers: Layer(d)[count]) -> [b d]:
    for layer in layers:
        x = x @ layer.weight  # </td><script>alert(1)</script> & net.py:7
    return cumsum(x, over=d)

fn noisy(x: [b d], layer: Layer(d), p = 0.5) -> [b d] = dropout(x @ layer.weight, p)
"""
X, LAYERS = torch.ones(8, 16), [{"weight": torch.eye(16)}] * 3
BYTES = 8 * 16 * 4


@pytest.fixture(autouse=True)
def known_peaks(monkeypatch):
    monkeypatch.setattr(profile, "peaks_of", lambda device: peaks.Peaks(100e9, 10e9))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("profiled") / "model.ss").write_text(SOURCE)
    return path


def by_lines(found):
    return {",".join(kernel["lines"]): kernel for kernel in found["kernels"]}


def run(capsys, *words):
    status, captured = commands.shapescript(list(map(str, words))), capsys.readouterr()
    return status, captured.out, captured.err


@pytest.mark.parametrize("kind", ["native", "cuda-interpreter"])
def test_each_kernel_has_its_lines_its_calls_and_its_work(path, kind):
    model = shapescript.load(path, backend=kind).model
    with shapescript.profile() as p:
        model(X, LAYERS)
        model(X.numpy(), [{"weight": np.eye(16, dtype="float32")}])
    model(X, LAYERS)
    found = p.to_json()
    product, scan = (by_lines(found)[f"model.ss:{line}"] for line in (6, 7))
    assert (product["calls"], product["flops"], product["bytes"]) == (4, 4 * 2 * 8 * 16 * 16, 4 * 4 * BYTES)
    assert (scan["calls"], scan["reason"]) == (2, "`scan` is a kernel of its own")
    assert product["python_lines"] == ["net.py:7"]
    assert 0 < sum(kernel["seconds"] for kernel in found["kernels"]) < found["seconds"]
    assert sum(kernel["share"] for kernel in found["kernels"]) == pytest.approx(1)
    assert 2 * BYTES <= found["peak_bytes"] == sum(holder["bytes"] for holder in found["memory"])
    assert "model.ss:6, from net.py:7" in str(p)


def test_a_library_s_lines_name_their_callers():
    text = "from std.nn import Linear, linear\nfn f(x: [b 4], p: Linear(4, 4)) -> [b 4]:\n    return linear(x, p)  # a.py:3"
    with shapescript.profile() as p:
        shapescript.compile(text).f(torch.ones(2, 4), {"weight": torch.eye(4), "bias": torch.ones(4)})
    (kernel,), lines = p.kernels, {x["file"]: x for x in p.to_json()["lines"]}
    assert kernel["lines"][0].startswith("nn.ss:")
    assert (kernel["callers"], kernel["python_lines"]) == (["model.ss:3"], ["a.py:3"])
    assert (
        lines["model.ss"]["seconds_in_calls"] == pytest.approx(kernel["seconds"]) and not lines["model.ss"]["seconds"]
    )


def test_memory_that_was_released_is_not_at_the_peak():
    f = shapescript.compile("fn f(x: [n]) -> [n]:\n    for t in 9:\n        x = cumsum(x)\n    return x * 2").f
    with shapescript.profile() as p:
        f(torch.zeros(1000))
    assert 8000 <= p.to_json()["peak_bytes"] <= 12000


def test_profiles_nest_and_outlast_a_failed_call():
    pick = shapescript.compile("fn pick(x: [n], i: int) -> [] = x[i]").pick
    with shapescript.profile() as outer:
        with shapescript.profile() as inner:
            pick(X[0], 0)
        with pytest.raises(shapescript.DomainError):
            pick(X[0], 99)
        pick(X[0], 0)
    assert [p.to_json()["functions"][0]["calls"] for p in (inner, outer)] == [1, 2]
    assert str(shapescript.profile()) == "No compiled function was called."


def test_the_page_shades_the_source_and_keeps_it_as_text(path):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, text):
            texts.append(text)

    tags, texts = [], []
    with shapescript.profile() as p:
        shapescript.load(path).model(X, LAYERS)
    Page().feed(p.to_html())
    assert SOURCE.split("\n")[5] in texts
    assert {"svg", "circle"} <= {tag for tag, _ in tags} and "script" not in {tag for tag, _ in tags}
    assert all(x.get("href", "#").startswith("#") and "src" not in x for _, x in tags)
    shades = [float(x["style"].partition(":")[2]) for _, x in tags if "style" in x]
    assert shades[5] > 0 == shades[0]


def test_torch_profiler_has_an_event_for_each_kernel(path):
    model = shapescript.load(path).model
    model(X, LAYERS)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as traced:
        model(X, LAYERS)
    counts = {event.key: event.count for event in traced.key_averages()}
    assert counts["shapescript::model model.ss:6 (from net.py:7)"] == 3 and counts["shapescript::model model.ss:7"] == 1


def test_for_perf_the_code_is_a_file_whose_symbols_have_lines(path, monkeypatch):
    monkeypatch.setenv("SHAPESCRIPT_PERF", "1")
    model = shapescript.load(path).model
    assert model(X, LAYERS)[0, -1] == 16
    (library,) = set(re.findall(r"/\S*shapescript-perf-\S+\.so", Path(f"/proc/{os.getpid()}/maps").read_text()))
    assert re.search(rb"kernel\d+\.model\.ss:6\0", Path(library).read_bytes())
    shutil.rmtree(Path(library).parent)


def test_the_command_gives_json_and_a_page_for_one_call(path, capsys, tmp_path):
    page = tmp_path / "new/page.html"
    status, out, _ = run(capsys, "profile", path, "model", "b=8", "d=16", "count=3", "--format", "json", "--html", page)
    assert status == 0 and by_lines(json.loads(out))["model.ss:6"]["calls"] == 3
    assert page.read_text(encoding="utf-8").startswith("<!doctype html>")


def test_the_commands_take_real_arguments_and_a_random_function(path, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("shapescript.timing.compare_speed", lambda calls: [1.0 for call in calls if call() is not None])
    save_file({"x": X, "weight": torch.eye(16), "p": torch.tensor(0.25)}, inputs := tmp_path / "inputs.safetensors")
    assert run(capsys, "bench", path, "noisy", "--inputs", inputs)[::2] == (0, "")
    status, out, _ = run(capsys, "profile", path, "noisy", "--inputs", inputs, "--grad")
    assert status == 0 and "noisy (backward) model.ss:9" in out
    for words, problem in [
        (["noisy", "b=9"], "`b` is 8 in"),
        (["model"], "needs a whole number for each size, like count=256"),
        (["noisy", "--html", path], "ends in .html"),
    ]:
        status, _, err = run(capsys, "profile", path, *words, "--inputs", inputs)
        assert status == 2 and problem in err
    save_file({"other": X}, inputs)
    assert "holds no argument of `noisy`" in run(capsys, "bench", path, "noisy", "--inputs", inputs)[2]


def test_a_built_file_is_profiled_by_line(capsys, tmp_path):
    (source := tmp_path / "add.ss").write_text("fn add(x: [n]) -> [n]:\n    return x + 1")
    assert commands.ssc([str(source), "--target", "cpu", "--arch", "native"]) == 0
    source.unlink()
    capsys.readouterr()
    _, out, _ = run(capsys, "profile", source.with_suffix(".ssx"), "add", "n=100", "--format", "json")
    assert by_lines(json.loads(out))["add.ss:2"]["flops"] == 100
    assert "build it with `ssc --grad`" in run(capsys, "profile", source.with_suffix(".ssx"), "add", "n=1", "--grad")[2]


def test_a_file_of_an_earlier_release_is_one_row(capsys):
    stored = Path(__file__).parents[1] / "deploy/version1/model.ssx"
    (kernel,) = json.loads(run(capsys, "profile", stored, "scaled", "n=4", "--format", "json")[1])["kernels"]
    assert "an earlier release" in kernel["reason"] and kernel["seconds"] > 0


def test_the_peaks_are_measured(monkeypatch):
    monkeypatch.setattr(peaks, "_READ_BYTES", 4 << 20)
    assert all(1e6 < rate < 1e15 for rate in peaks._cpu_peaks.__wrapped__(2))
