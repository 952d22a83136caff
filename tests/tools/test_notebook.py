"""`%%shapescript`, in a real IPython shell."""

import re
import sys
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

CELL = "dim K = 2\n## Multiplies by K.\nfn times(x: Unit[n]) -> [n] = x * K\n"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path), colors="nocolor")
    assert shell.run_cell("%load_ext shapescript\nimport torch").success
    yield shell
    InteractiveShell.clear_instance()


def test_a_cell_defines_its_names_and_can_be_run_again(shell):
    assert shell.run_cell(f"%%shapescript\n{CELL}").success
    assert shell.run_cell("times(torch.ones(1)).item(), K, times.__doc__, __name__").result == (
        2,
        2,
        "Multiplies by K.",
        "__main__",
    )
    assert shell.run_cell(f"%%shapescript -D K=3 --backend torch --value-checks off\n{CELL}").success
    assert shell.run_cell("times(-torch.ones(1)).item()").result == -3


def test_a_cell_imports_files(shell, tmp_path):
    (tmp_path / "layers.ss").write_text(CELL)
    assert shell.run_cell("%%shapescript\nfrom layers import K\ndim L = K + 1").success and shell.user_ns["L"] == 3


def test_errors_point_into_the_cell(shell, capsys):
    shell.run_cell(f"%%shapescript\n{CELL}")
    assert not shell.run_cell("%%shapescript\nfn times(x: [n], y: [m]) -> [n] = x + y").success
    shown = capsys.readouterr().out
    assert shown.startswith("error[E0404]") and ".ss:2:35" in shown and ".py" not in shown
    assert not shell.run_cell("times(-torch.ones(1))").success  # The wrong cell has left the function as it was.
    shown = capsys.readouterr().out
    assert "DomainError" in shown and "fn times(x: Unit[n])" in shown


@pytest.mark.parametrize(
    ("options", "message"), [("-D N=1", "`N` is not a dim"), ("--fast", "--fast"), ("--backend x", "`backend`")]
)
def test_a_wrong_option(shell, capsys, options, message):
    assert not shell.run_cell(f"%%shapescript {options}\n{CELL}").success
    shown = capsys.readouterr().err
    assert shown.startswith("UsageError") and message in shown


def test_the_manual_s_cells(shell):
    page = (Path(__file__).parents[2] / "docs/editors.md").read_text(encoding="utf-8")
    cells = re.findall(r"```ipython\n(.*?)```", page, re.DOTALL)
    assert [shell.run_cell(cell).success for cell in cells] == [True] * 3
