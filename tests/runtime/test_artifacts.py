"""`.ssx` files."""

import json
import subprocess
import sys
import zipfile

import pytest
import torch

import shapescript
from shapescript import ArtifactError
from shapescript.commands import ssc

SOURCE = "dim K = 2\nfn twice[T](x: T Unit[n]) -> T[n] = x * K\n"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    source = tmp_path_factory.mktemp("built") / "model.ss"
    source.write_text(SOURCE)
    assert ssc([str(source), "--target", "cpu", "-D", "T=f32,f16", "-D", "K=3"]) == 0
    source.unlink()
    return source.with_suffix(".ssx")


def test_it_runs_without_its_source_or_the_compiler(built):
    script = f"""
import sys, torch, shapescript
m = shapescript.load({str(built)!r})
print(m.K, m.twice(torch.ones(1).half()).item(), [name for name in ("torch_mlir", "triton") if name in sys.modules])
m.twice(-torch.ones(1))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "3 3.0 []\n"
    assert 'model.ss", line 2' in done.stderr and "DomainError: " in done.stderr


def test_checks_can_be_changed_at_load(built):
    assert shapescript.load(built, value_checks="off").twice(-torch.ones(1)) == -3


def test_code_that_was_not_built(built):
    with pytest.raises(ArtifactError, match="build it with `ssc --target cpu -D T=f64`"):
        shapescript.load(built).twice(torch.ones(1).double())
    with pytest.raises(ArtifactError, match="--target cuda"):
        shapescript.load(built, backend="cuda-interpreter").twice(torch.ones(1))


def rewritten(built, path, change):
    with zipfile.ZipFile(built) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path


def test_a_bad_file(built, tmp_path):
    path = tmp_path / "bad.ssx"
    path.write_bytes(built.read_bytes()[:-40])
    with pytest.raises(ArtifactError, match="truncated"):
        shapescript.load(path)
    with pytest.raises(ArtifactError, match="does not match its checksum"):
        shapescript.load(rewritten(built, path, lambda name, data: data[:-1] if name.endswith(".so") else data))
    newer = rewritten(
        built, path, lambda name, data: json.dumps(json.loads(data) | {"format": 2}) if name.endswith(".json") else data
    )
    with pytest.raises(ArtifactError, match="newer"):
        shapescript.load(newer)
    foreign = rewritten(
        built,
        path,
        lambda name, data: (
            data.replace(b'"x86-64', b'"riscv').replace(b'"aarch64', b'"riscv') if name.endswith(".json") else data
        ),
    )
    with pytest.raises(ArtifactError, match="was built for riscv"):
        shapescript.load(foreign).twice(torch.ones(1))
