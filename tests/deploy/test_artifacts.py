"""`.ssx` files."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import shapescript
from shapescript import ArtifactError
from shapescript.commands import ssc
from shapescript.runtime.ssx import artifact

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


def with_manifest(built, path, change):
    return rewritten(built, path, lambda name, data: change(data.decode()) if name == "manifest.json" else data)


@pytest.fixture
def bad(tmp_path):
    return tmp_path / "bad.ssx"


def test_a_file_that_is_cut_anywhere(built, bad):
    data = built.read_bytes()
    for length in [*range(50), *range(50, len(data), 97), *range(len(data) - 30, len(data))]:
        bad.write_bytes(data[:length])
        with pytest.raises(ArtifactError, match=rf"bad.ssx is truncated: it stops after {length:,} bytes$"):
            shapescript.load(bad)


def test_a_changed_byte_is_noticed_unless_it_means_nothing(built, bad):
    data, whole, noticed = built.read_bytes(), artifact.read(built), 0
    places = [*range(60), *range(60, len(data) - 22, 41), *range(len(data) - 18, len(data))]
    for at in places:
        bad.write_bytes(data[:at] + bytes([data[at] ^ 0x06]) + data[at + 1 :])
        try:
            assert artifact.read(bad) == whole
        except ArtifactError as error:
            assert "bad.ssx is damaged: " in str(error)
            noticed += 1
    assert noticed > 0.8 * len(places)


def test_a_member_that_was_replaced(built, bad):
    with pytest.raises(ArtifactError, match=r"is damaged: .* does not match its checksum"):
        shapescript.load(rewritten(built, bad, lambda name, data: data[:-1] if name.endswith(".so") else data))


def test_another_kind_of_file(bad):
    for save in (lambda: bad.write_text(SOURCE), lambda: torch.save({}, bad)):
        save()
        with pytest.raises(ArtifactError, match=r"is not a \.ssx file"):
            shapescript.load(bad)


@pytest.mark.parametrize("versions", [{"format": 4, "abi": 2}, {"format": 2, "abi": 3}])
def test_a_newer_file(built, bad, versions):
    with pytest.raises(ArtifactError, match="newer ShapeScript, with format {format} and ABI {abi}".format(**versions)):
        shapescript.load(with_manifest(built, bad, lambda _: json.dumps(versions)))


def test_another_architecture(built, bad):
    with pytest.raises(ArtifactError, match="is for another architecture: it was built for riscv"):
        shapescript.load(with_manifest(built, bad, lambda text: re.sub('"(x86-64|aarch64)', '"riscv', text)))


@pytest.mark.parametrize("fault", ["a wrong program", "no linker", "a full disk", "an interrupt"])
def test_a_failed_build_leaves_the_old_output(built, tmp_path, monkeypatch, capsys, fault):
    source, output = tmp_path / "model.ss", Path(shutil.copy(built, tmp_path))
    source.write_text(SOURCE + "?" * (fault == "a wrong program"))
    if fault == "no linker":
        monkeypatch.setenv("PATH", "")
        monkeypatch.delenv("CC", raising=False)
    problem = OSError(errno.ENOSPC, "No space left") if fault == "a full disk" else KeyboardInterrupt()
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=problem))
    status, message = {
        "a wrong program": (1, "error[E0102]"),
        "no linker": (2, "needs `cc`"),
        "a full disk": (2, "model.ssx: No space left"),
        "an interrupt": (130, ""),
    }[fault]
    assert ssc([str(source), "--target", "cpu", "--arch", "native"]) == status and message in capsys.readouterr().err
    assert output.read_bytes() == built.read_bytes() and sorted(tmp_path.iterdir()) == [source, output]
