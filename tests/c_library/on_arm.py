"""What `ssc --arch aarch64` makes on x86-64, besides what the language's tests run. `make test-arm` runs this."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shapescript
from shapescript import commands
from shapescript.runtime.ssx import artifact

HERE = Path(__file__).parent
ELF_AARCH64 = 183


@pytest.fixture
def product(tmp_path):
    (path := tmp_path / "product.ss").write_text("devices cpu\nfn f(x: [m k], w: [k n]) -> [m n] = relu(x @ w)\n")
    return path


def test_one_file_can_serve_both_architectures(product):
    assert commands.ssc([str(product), "--arch", "aarch64", "--arch", "x86-64"]) == 0
    (code,) = artifact.read(product.with_suffix(".ssx")).code.values()
    assert code.libraries["aarch64"][18] == ELF_AARCH64
    assert shapescript.load(product.with_suffix(".ssx")).f(torch.ones(1, 2), torch.ones(2, 1)) == 2


def test_the_microkernel_multiplies_by_lane(product, capsys):
    assert commands.ssc([str(product), "--arch", "aarch64", "--emit", "asm"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert sum("fmla" in line and ".s[3]" in line for line in lines) >= 24 and any("fmax\t" in line for line in lines)


def test_threads_with_failing_calls_and_an_allocator(tmp_path):
    assert commands.ssc([str(HERE / "model.ss"), "--arch", "aarch64", "--c-library", str(tmp_path)]) == 0
    options = [f"-I{tmp_path}", f"-L{tmp_path}", f"-Wl,-rpath,{tmp_path}", "-pthread", "-lmodel"]
    subprocess.run(["aarch64-linux-gnu-gcc", HERE / "threads.c", *options, "-o", tmp_path / "threads"], check=True)
    subprocess.run(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "threads"], check=True)


def test_a_missing_tool_is_named(product, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert commands.ssc([str(product), "--arch", "aarch64"]) == 2
    assert (
        "`aarch64-linux-gnu-gcc`, which is not on the PATH; on Debian and Ubuntu, the package g++-aarch64"
        in capsys.readouterr().err
    )
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    assert commands.ssc([str(product), "--arch", "aarch64"]) == 2
    assert "needs llvmlite 0.50 or later; run `pip install llvmlite`" in capsys.readouterr().err
