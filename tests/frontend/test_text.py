"""Names, documentation and paths stay text in the Python, MLIR and Triton that the compiler writes."""

import inspect
import os
import runpy

import pytest
import torch
from torch_mlir import ir

import shapescript
from shapescript import commands
from shapescript.dialect.context import session
from shapescript.dialect.text.parser import parse_module

DOC = '''Says """hi""" and \'\'\'bye\'\'\' in C:\\new\\{dir} %s ${x} \x1b \u2028 é\\'''
# Python's keywords and builtins, what generated code imports or defines, and names that Python would normalise.
NAMES = [
    ("lambda", "torch", "tl", "class", "def", "None_", "self"),
    ("triton", "F", "einops", "len", "range", "kernel", "print"),
    ("_ss", "_module", "t1", "rest", "__debug__", "is", "__class__"),
    ("\ufb01", "fi", "\U0001d465", "x", "\u2115", "N", "größe"),
]


def program(x, y, scalar, axis, other, local, function):
    return f"""struct Pair({other}):
    {x}: [{other}]
    {y}: Unit[{other}]

## {DOC}
fn {function}({x}: [{axis} {other}], {y}: Pair({other}), {scalar} = 2.0) -> ([{other}], [?{local}]):
    {local} = rearrange({x}, {axis} {other} -> {other} {axis}) * {scalar}
    for {scalar} in {axis}:
        {local}[:, {scalar}] = {local}[:, {scalar}] + {y}.{y}
    return einsum({local}, {y}.{x}: {other} {axis}, {other} -> {other}) as Pos, {x}[{x} > 3]
"""


@pytest.fixture
def path(tmp_path):
    folder = tmp_path / os.fsdecode('it\'s "modèles" {0} %d \\n \\ a:1:2\n#'.encode() + b"\xff")
    folder.mkdir()
    return folder / "my 'mödel\".ss"


def check(module, names, path):
    x, y, scalar, *_, name = names
    function = module(name)
    assert function.__doc__ == DOC
    ones, given = torch.ones(3), torch.arange(6.0).view(2, 3)
    result = function(**{x: given, y: {x: ones, y: ones}, scalar: 1.0})
    assert [part.tolist() for part in result] == [[5, 7, 9], [4, 5]]
    with pytest.raises(shapescript.DomainError) as raised:
        function(given, {x: -ones, y: ones})
    assert str(raised.value).startswith(f"{path}:10:".replace("\udcff", "\\udcff"))
    assert len(inspect.signature(function).parameters) == 3


@pytest.mark.parametrize("names", NAMES, ids=lambda names: names[0])
@pytest.mark.filterwarnings(r"ignore:\s*warning.W0201")
@pytest.mark.sampled
def test_on_every_backend(names, backend, path):
    path.write_text(program(*names), encoding="utf-8")
    check(vars(shapescript.load(path, backend=backend)).get, names, path)


def test_through_the_commands(path, capsys):
    names = NAMES[0]
    path.write_text(program(*names), encoding="utf-8")
    assert commands.shapescript(["build", str(path), "-o", str(path.with_suffix(".py"))]) == 0
    check(runpy.run_path(str(path.with_suffix(".py")))["__getattr__"], names, path)
    assert commands.ssc([str(path), "--target", "cpu", "--arch", "native"]) == 0
    check(vars(shapescript.load(path.with_suffix(".ssx"))).get, names, path)
    for stage in ("ss", "linalg", "fused", "llvm", "triton", "kernels"):
        capsys.readouterr()
        assert commands.ssc([str(path), "--emit", stage]) == 0
        text = capsys.readouterr().out
        if stage == "triton":
            compile(text, "kernels.py", "exec")
        elif stage != "kernels":
            with session():
                assert (parse_module if stage == "ss" else ir.Module.parse)(text).operation.verify()
