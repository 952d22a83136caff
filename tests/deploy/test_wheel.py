"""The package as users get it: a wheel, built from the sdist, in an environment that cannot see this checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy
import pytest
import torch

ROOT = Path(__file__).parents[2]
NO_COMPILER = """
import importlib.util, shutil
assert not any(map(importlib.util.find_spec, ["torch", "torch_mlir", "triton"])) and not shutil.which("cc")
"""


def first_example(page, folder):
    """Saves the page's first program, and gives the Python that uses it."""
    text = (ROOT / page).read_text(encoding="utf-8")
    name, program, script = re.search(r"```ss (\w+\.ss)\n(.*?)```.*?```python\n(.*?)```", text, re.DOTALL).groups()
    (folder / name).write_text(program, encoding="utf-8")
    return script


@pytest.mark.long
def test_the_whole_install_and_the_small_one(tmp_path):
    def run(*command, **variables):
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    venv.create(tmp_path / "env", symlinks=True)
    programs, packages = (
        Path(sysconfig.get_path(kind, "venv", {"base": tmp_path / "env"})) for kind in ("scripts", "purelib")
    )
    python = programs / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", *tmp_path.glob("*.whl"))

    # The dependencies are borrowed. A folder named in a .pth file brings its packages, and not its editable installs.
    borrowed = packages / "borrowed.pth"
    borrowed.write_text(str(Path(torch.__file__).parents[1]))
    script, serving = first_example("README.md", tmp_path), first_example("docs/deploying.md", tmp_path)
    assert run(python, "-c", f"{script}print(shapescript.__file__)").startswith(str(packages))
    assert "on cuda" in run(programs / "ssc", "norm.ss")
    sources = {path.relative_to(ROOT) for pattern in ("*.*", "c/*") for path in (ROOT / "runtime/core").glob(pattern)}
    assert sources and all((packages / "shapescript" / path).is_file() for path in sources)  # for `ssc --c-library`
    assert run(programs / "shapescript", "explain", "E0404").startswith("E0404: ")

    borrowed.unlink()
    for folder in Path(numpy.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    run(python, "-c", NO_COMPILER + serving, PATH="")
    # Python looks in the current folder first, which after `pip install .` is the clone's root.
    in_the_clone = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{serving}print(shapescript.api.__file__)"
    assert run(python, "-c", in_the_clone).startswith(str(packages))
    refused = subprocess.run(
        [python, "-c", script.replace(", torch", "")], cwd=tmp_path, capture_output=True, text=True
    )
    assert "install ShapeScript with its dependencies, or load a .ssx" in refused.stderr
