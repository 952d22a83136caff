"""`shapescript tune`, with a clock that the tests set, and the candidates that it chooses among."""

import itertools
from types import ModuleType

import pytest
import torch

import shapescript
from shapescript import commands, modules, timing, tuner, tunings
from shapescript.frontend.source import Source
from shapescript.runtime.cuda import interpreter
from shapescript.runtime.settings import Checks
from shapescript.runtime.ssx import artifact

PRODUCT = "fn f(a: [m k], b: [k n]) -> [m n] = relu(a @ b)"


def tunable(text, backend="native"):
    return modules.fill_from_source(ModuleType("f"), Source("f.ss", text), None, Checks(), backend, True).f


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHAPESCRIPT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "f.ss").write_text(PRODUCT)
    return tmp_path


@pytest.fixture
def second_is_fastest(monkeypatch):
    def search(entries, seconds, progress, real=tuner.search):
        def clock():
            seconds()
            return 1e-3 * (1 + sum(pick != 2 for tuned in entries for pick in tuned.picks))

        return real(entries, clock, progress)

    monkeypatch.setattr(tuner, "search", search)
    monkeypatch.setattr(timing, "cpu_seconds", lambda call, patience: call())
    monkeypatch.setattr(timing, "keep_freed_memory", lambda: None)


def test_winners_reach_a_later_load_and_a_ssx(folder, second_is_fastest, capsys):
    assert commands.shapescript(["tune", "f.ss", "f", "m=100", "k=30", "n=70"]) == 0
    assert capsys.readouterr().out.startswith("f.ss:1: 0.5 times the rows\nf on x86-64")
    assert commands.ssc(["f.ss", "--target", "cpu", "--arch", "native"]) == 0
    assert "(tuned for " in capsys.readouterr().out
    a, b = torch.randn(100, 30), torch.randn(30, 70)
    for name in ("f.ss", "f.ssx"):
        torch.testing.assert_close((f := shapescript.load(name).f)(a, b), (a @ b).relu())
        (entry,) = f._executable.entries.loaded()
        assert [(x["sizes"], x["picks"]) for x in entry.code.tunings] == [([100, 30, 70], [2])]
    (folder / "f.ss").write_text(PRODUCT + " + 1")
    (f := shapescript.load("f.ss").f)(a, b)
    assert [(entry.code.choices, entry.code.tunings) for entry in f._executable.entries.loaded()] == [([], [])]


@pytest.mark.long
def test_both_passes_are_tuned(folder, second_is_fastest, capsys):
    assert commands.shapescript(["tune", "f.ss", "f", "m=10", "k=30", "n=70", "--grad"]) == 0
    assert commands.ssc(["f.ss", "--target", "cpu", "--arch", "native", "--grad"]) == 0
    tuned = {key[0] for key, code in artifact.read(folder / "f.ssx").code.items() if code.tunings}
    assert tuned == {"f:forward", "f:backward"}


def test_a_cache_that_cannot_keep_the_result(folder, second_is_fastest, capsys):
    (folder / "cache").write_text("")
    assert commands.shapescript(["tune", "f.ss", "f", "m=4", "k=4", "n=4"]) == 2
    assert "SHAPESCRIPT_CACHE" in capsys.readouterr().err


def test_a_gain_that_may_be_noise_is_not_taken():
    f, arguments = tunable(PRODUCT), [torch.ones(4, 4)] * 2
    f(*arguments)
    (tuned,) = tuner.loaded_entries(f, arguments)
    assert tuner.search([tuned], lambda: 1 - 0.02 * any(tuned.picks), lambda *_: None) == (1, 1) and tuned.picks == [0]


@pytest.mark.parametrize(
    ("text", "shapes", "backend"),
    [
        ("fn f(a: [m k], b: [k n], c: [n k]) -> [m k] = relu(a @ b) @ c", [(150, 40), (40, 200), (200, 40)], "native"),
        ("fn f(a: f16[m 72], b: f16[72 136]) -> f16[m 136] = a @ b", [(3, 72), (72, 136)], "cuda-interpreter"),
        ("fn f(a: [m d=200]) -> [m d] = softmax(a, over=d)", [(50, 200)], "cuda-interpreter"),
    ],
)
def test_every_candidate_gives_the_same_answer(text, shapes, backend):
    arguments = [(torch.randn(shape) / 4).to(torch.half if "f16" in text else torch.float) for shape in shapes]
    want, f = shapescript.compile(text, backend="torch").f(*arguments), tunable(text, backend)
    f(*arguments)
    (tuned,) = tuner.loaded_entries(f, arguments)
    counts = [len(choice["candidates"]) for choice in tuned.entry.code.choices]
    assert max(counts) >= 4
    for first, pick in itertools.product(range(3 if len(counts) > 1 else 1), range(1, max(counts) + 1)):
        tuned.picks = [first if count == 2 else pick for count in counts]
        tuned.apply()
        torch.testing.assert_close(
            f(*arguments), want, rtol=0, atol=20 * torch.finfo(want.dtype).eps * float(want.abs().max())
        )


def test_a_ssx_has_the_winning_cuda_kernel_and_takes_it_near_the_tuned_size(folder, monkeypatch):
    (folder / "f.ss").write_text(text := "fn f(x: [n]) -> [n] = x + 1")
    (f := tunable(text, "cuda-interpreter"))(x := torch.ones(4096))
    (tuned,) = tuner.loaded_entries(f, [x])
    tuned.picks, blocks = [1], []
    assert tunings.keep(
        {"sources": {"": text}, "values": {}}, ("f", (), "cuda"), tuned.to_json() | {"architecture": "sm_90"}
    )
    assert commands.ssc(["f.ss", "--target", "cuda"]) == 0
    (code,) = artifact.read(folder / "f.ssx").code.values()
    built = {(kernel.candidate, name) for kernel in code.kernels for name in kernel.architectures}
    assert built == {((), "sm_80"), ((), "sm_90"), ((0, 1), "sm_90")}
    monkeypatch.setattr(interpreter, "interpret", lambda kernel, arguments, programs: blocks.append(programs))
    tuned.apply()
    for size in (4096, 5120, 8192):
        f(torch.ones(size))
    assert blocks == [16, 20, 8]
