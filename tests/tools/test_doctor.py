"""`shapescript doctor`, and the GPU bundle in its mode for no GPU."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shapescript import commands, doctor, timing
from shapescript.doctor import checks
from shapescript.runtime import _core


@pytest.mark.long
@pytest.mark.filterwarnings("error::UserWarning")
def test_all_is_well_here(capsys):
    assert commands.shapescript(["doctor"]) == 0
    out = capsys.readouterr().out
    assert f"PyTorch      {torch.__version__}" in out and "Triton       3." in out and "Driver  " in out
    assert out.count("  ok  ") == (len(checks.CHECKS) + 1) * (1 + torch.cuda.device_count())


def test_it_says_what_is_wrong(capsys, monkeypatch):
    monkeypatch.setattr(checks, "CHECKS", checks.CHECKS[:1])
    monkeypatch.setattr(timing, "difference", lambda got, want: 50)
    monkeypatch.setattr(doctor, "_driver", lambda: "12.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert commands.shapescript(["doctor"]) == 1
    out = capsys.readouterr().out
    assert "problem: PyTorch is for CUDA 13.0 and finds no GPU, with a driver for CUDA 12.2" in out
    assert "problem: on cpu, a norm and an activation: ArithmeticError: it differs from PyTorch by 50 times" in out


@pytest.mark.parametrize("core", ["builds", "is given"])
@pytest.mark.long(cases="builds")
def test_the_bundle_passes(core, tmp_path):
    script, names = Path(__file__).parents[2] / "bench/gpu/bundle.py", ["spotter_4"]
    subprocess.run([sys.executable, script, tmp_path, *names, "--arch", "sm_90"], check=True)
    if core == "is given":
        shutil.copy(_core.__file__, tmp_path / "shapescript/runtime")
    done = subprocess.run([sys.executable, tmp_path / "check.py", *names], capture_output=True, text=True)
    assert done.returncode == 0 and "spotter_4          ok" in done.stdout, done.stdout + done.stderr
