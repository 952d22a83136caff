"""`ssc` and `shapescript`, as a user runs them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch_mlir import ir

import shapescript
from shapescript import commands
from shapescript.dialect import mlir
from shapescript.dialect.context import session
from shapescript.dialect.text.parser import parse_module
from shapescript.dialect.text.printer import print_module
from shapescript.runtime.ssx import artifact

ROOT = Path(__file__).parents[1]
SPOTTER = str(ROOT / "examples/spotter/spotter.ss")
PROGRAMS = [str(path) for folder in ("examples", "bench") for path in sorted(ROOT.glob(f"{folder}/**/*.ss"))]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.ss").write_text("devices cpu\n## Doubles.\nfn twice(x: Unit[n]) -> [n] = x * 2\n")
    Path("wrong.ss").write_text("fn f(x: [n], y: [m]) -> [n] = x + y\n")

    def command(name, *arguments):
        return getattr(commands, name)(arguments), *capsys.readouterr()

    return command


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@pytest.mark.long
def test_the_spotter_builds_for_both_targets(run):
    status, out, _ = run("ssc", SPOTTER, "-o", "out/spotter.ssx")
    assert status == 0 and "-> [b Classes]: 1 kernel on cpu, 1 kernel on cuda" in out
    for (_, _, device), code in artifact.read(Path("out/spotter.ssx")).code.items():
        assert bool(code.kernels) == (device == "cuda")
        assert all(list(kernel.architectures) == ["sm_80", "sm_90"] for kernel in code.kernels)
    arguments = [
        torch.randn(shape) / 4 for shape in [(3, 1, 16, 16), (16, 32), (16, 64), (64, 16), (32, 64), (64, 32), (32, 4)]
    ]
    want = shapescript.load(SPOTTER, backend="torch").forward(*arguments)
    for backend in ("native", "cuda-interpreter"):
        torch.testing.assert_close(shapescript.load("out/spotter.ssx", backend=backend).forward(*arguments), want)


def test_a_target_overrides_devices_with_a_note(run):
    status, out, err = run("ssc", "good.ss", "--target", "cuda", "--arch", "sm_89")
    assert status == 0 and out.startswith("twice(x: Unit[n]) -> [n]: ") and err.startswith("note: building for cuda")
    assert Path("good.ssx").exists()


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: Path(path).stem)
@pytest.mark.parametrize("stage", ["ss", "linalg", "fused"])
@pytest.mark.long(cases=r"gpt|resnet")
@pytest.mark.sampled
def test_mlir_stages_parse_again(run, path, stage):
    status, out, _ = run("ssc", path, "--emit", stage)
    with session():
        module = parse_module(out) if stage == "ss" else ir.Module.parse(out)
        assert stage != "ss" or f"{print_module(module)}\n" == out
        dialects = {op.operation.name.partition(".")[0] for op in mlir.walk(module.operation)}
    assert status == 0 and ("ss" in dialects) == (stage == "ss") and ("linalg" in dialects) == (stage != "ss")


@pytest.mark.parametrize(
    ("stage", "text"),
    [
        ("kernels", "from good.ss:3"),
        ("llvm", "llvm.func @ss_host"),
        ("asm", "<ss_host>:"),
        ("triton", "@triton.jit"),
        ("ptx", ".entry"),
    ],
)
def test_other_stages(run, stage, text):
    status, out, _ = run("ssc", "good.ss", "--emit", stage)
    assert status == 0 and text in out


@pytest.mark.parametrize(
    ("status", "message", "command"),
    [
        (1, "error[E0404]", "ssc wrong.ss"),
        (1, "error[E0404]", "shapescript check good.ss wrong.ss"),
        (1, "error[E0404]", "shapescript build wrong.ss"),
        (2, "missing.ss: No such file", "shapescript check missing.ss"),
        (2, "missing.py: No such file", "shapescript run missing.py"),
        (2, "`N` is not a dim", "ssc good.ss -D N=1"),
        (2, "unknown --arch `sm_1`", "ssc good.ss --arch sm_1"),
        (2, "is a source file", "ssc good.ss -o good.ss"),
        (2, "there is no code `E9`", "shapescript explain E9"),
        (2, "has no function `thrice`", "shapescript bench good.ss thrice"),
        (2, "like n=256", "shapescript bench good.ss twice"),
    ],
)
def test_mistakes(run, status, message, command):
    found, _, err = run(*command.split())
    assert found == status and message in err


def test_check_as_json(run):
    status, out, _ = run("shapescript", "check", "--format", "json", "wrong.ss")
    (found,) = json.loads(out)
    assert (status, found["code"], found["line"], found["column"]) == (1, "E0404", 1, 31)


def test_check_imports_neither_torch_nor_mlir():
    script = f"import sys; from shapescript.commands import shapescript as s; s(['check', {SPOTTER!r}]); print({{'torch', 'torch_mlir'}} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"


def test_build_writes_a_module_with_its_checks(run):
    assert run("shapescript", "build", "good.ss", "-o", "built.py")[0] == 0
    script = "import torch; from built import twice; print(twice.__doc__, twice(torch.ones(1)).item()); print(twice(-torch.ones(1)).item())"
    assert python("-O", "-c", script).stdout == "Doubles. 2.0\n-2.0\n"
    assert "DomainError: good.ss:3:10: argument `x` of `twice` should be Unit" in python("-c", script).stderr


@pytest.mark.long
def test_run_imports_ss_files(run):
    Path("script.py").write_text(
        "import sys, torch\nfrom good import twice\nprint(twice(torch.full([1], float(sys.argv[1]))).item())\n"
    )

    def script(*arguments):
        return subprocess.run(
            [shutil.which("shapescript", path=Path(sys.executable).parent), "run", *arguments],
            capture_output=True,
            text=True,
        )

    assert script("--value-checks", "off", "script.py", "3").stdout == "6.0\n"
    failed = script("script.py", "3")
    assert failed.returncode == 1 and 'good.ss", line 3' in failed.stderr


def test_bench(run):
    status, out, _ = run("shapescript", "bench", "good.ss", "twice", "n=100")
    assert status == 0 and re.fullmatch(r"ShapeScript \S+ .s, eager PyTorch \S+ .s: \S+x\n", out)
