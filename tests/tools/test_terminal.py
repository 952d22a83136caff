"""Colour and progress appear on a terminal, and nowhere else."""

import contextlib
import os
import pty
import re
import shlex
import subprocess
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest

from shapescript import commands

SUBCOMMANDS = ["check", "run", "build", "bench", "explain", "fmt", "lsp"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    Path("model.ss").write_text("dim Width = 4\nfn forward(x: [b Width]) -> [b Width] = x * 2\n")
    Path("wrong.ss").write_text("fn größe(x: [n], y: [m]) -> [n] = x + y\n", encoding="utf-8")


def installed(command):
    name, *arguments = command.split()
    return [Path(sysconfig.get_path("scripts"), name), *arguments]


def on_terminal(command, **variables):
    ours, theirs = pty.openpty()
    with subprocess.Popen(installed(command), stdout=theirs, stderr=theirs, env=os.environ | variables):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # That is how a terminal ends.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown.decode().replace("\r\n", "\n")


def test_colour():
    command = "shapescript check wrong.ss"
    piped, coloured = subprocess.run(installed(command), capture_output=True, text=True).stderr, on_terminal(command)
    assert coloured.startswith("\x1b[1;31merror[E0404]") and re.sub(r"\x1b\[[\d;]*m", "", coloured) == piped
    assert on_terminal(command, NO_COLOR="1") == on_terminal(command, TERM="dumb") == piped


def test_progress_is_erased_before_the_result():
    *steps, result = on_terminal("ssc model.ss --target cpu --arch native").split("\r\x1b[K")
    assert (
        "compiling 1 of 1: forward for cpu" in steps
        and result == "forward(x: [b Width]) -> [b Width]: 1 kernel on cpu\n"
    )


def test_output_that_cannot_show_a_name():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(installed("shapescript check wrong.ss"), capture_output=True, text=True, env=environment)
    assert done.returncode == 1 and done.stderr.startswith("error[E0404]")


def shown_by(command, capsys):
    name, *arguments = command.split()
    with pytest.raises(SystemExit, match="0"):
        getattr(commands, name)(arguments)
    return capsys.readouterr().out


@pytest.mark.parametrize("name", ["ssc", "shapescript"])
def test_version(name, capsys):
    assert shown_by(f"{name} --version", capsys) == f"{name} {version('shapescript')}\n"


@pytest.mark.parametrize("command", ["ssc", "shapescript", *(f"shapescript {name}" for name in SUBCOMMANDS)])
def test_help_has_examples_that_parse(command, capsys, monkeypatch):
    examples = shown_by(f"{command} --help", capsys).partition("examples:\n")[2].splitlines()
    assert examples and all(example.startswith(f"  {command} ") for example in examples)
    for module in (commands.compiling, commands.subcommands):
        monkeypatch.setattr(module, "dispatch", lambda parser, arguments: parser.parse_args(arguments))
    for name, *arguments in (shlex.split(example, comments=True) for example in examples if "--help" not in example):
        assert getattr(commands, name)(arguments).command
