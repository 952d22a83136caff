"""The examples that train, run as a user would run them."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shapescript

EXAMPLES = Path(__file__).parents[2] / "examples"
ONE_STEP = """
import os, sys, torch, distributed
model = distributed.main(steps=1)
torch.save([weight.grad for weight in model.weights], os.path.join(sys.argv[1], os.environ["RANK"]))
"""


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Many short steps are slow on threads that share their cores with other tests."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def run(*command, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.long
def test_the_spotter_learns_alone_and_two_processes_get_the_same_gradients(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES / "spotter")
    import train

    train.train(model := train.Spotter())
    train.report(model)
    assert float(capsys.readouterr().out.partition("%")[0]) >= 95

    (tmp_path / "step.py").write_text(ONE_STEP)
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launch = [*torchrun.split(), "--local-addr", "127.0.0.1", tmp_path / "step.py", tmp_path]
    run(*launch, PYTHONPATH=str(EXAMPLES / "spotter"), GLOO_SOCKET_IFNAME="lo")
    train.train(model := train.Spotter(), steps=1)
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / rank), [weight.grad for weight in model.weights])


@pytest.mark.long
def test_the_word_model_learns_a_text_and_continues_it_in_a_new_process(tmp_path):
    weights = tmp_path / "words.safetensors"
    assert "100/100" in run(EXAMPLES / "lstm.py", "train", EXAMPLES / "ferry.txt", weights, "--steps", 100).stderr
    assert "heron" in shapescript.load_metadata(weights)["vocabulary"]
    text = run(EXAMPLES / "lstm.py", "continue", weights, "The pilot keeps", "--words", 6).stdout
    assert text == "the pilot keeps a notebook by the wheel.\n"


@pytest.mark.long
def test_the_network_solves_the_spring(capsys):
    runpy.run_path(str(EXAMPLES / "training/spring.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 0.01


def test_a_whole_step_of_the_gpt_is_pytorchs():
    bench = runpy.run_path(str(EXAMPLES.parent / "bench/gpt_step.py"))
    torch.manual_seed(0)
    ours, eager = bench["steps"](shapescript.load(bench["SOURCE"], define={"Layers": 1, "Width": 32}), batch=2)
    losses = [(ours(0.0), eager(0.0)) for _ in range(4)]
    torch.testing.assert_close(*zip(*losses, strict=True), rtol=1e-4, atol=0)
    with_dropout = [ours(0.1) for _ in range(40)]
    assert with_dropout[-1] < losses[-1][0] - 1
