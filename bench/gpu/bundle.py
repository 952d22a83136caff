"""Writes a folder that checks and times the CUDA back end on a machine with no compiler for ShapeScript.

Usage: python bundle.py FOLDER [WORKLOAD ...]. With no names it takes every workload.
"""

import shutil
import sys
import tomllib
from pathlib import Path

import einops

from shapescript.commands import ssc

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
sys.path.insert(0, str(HERE.parent))


def bundle(folder: Path, names: list[str]) -> None:
    from check import all_workloads

    sources = {workload.source for name, workload in all_workloads().items() if not names or name in names}
    folder.mkdir(parents=True, exist_ok=True)
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]["wheel"]["packages"]
    for package, source in (packages | {"einops": Path(einops.__file__).parent}).items():  # A twin uses einops.
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / source, folder / package, ignore=ignored, dirs_exist_ok=True)
    shutil.copy(ROOT / "CMakeLists.txt", folder / "shapescript")
    for script in (HERE / "check.py", HERE.parent / "workloads.py"):
        shutil.copy(script, folder)
    for source, options in ((HERE / "paths.ss", ["--grad"]), *((source, []) for source in sorted(sources))):
        if status := ssc([str(source), "--target", "cuda", "-o", str(folder / f"{source.stem}.ssx"), *options]):
            sys.exit(status)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    print(f"{folder} holds {size / 2**20:.1f} MiB. On a machine with a GPU, run: python {folder.name}/check.py")


if __name__ == "__main__":
    bundle(Path(sys.argv[1]), sys.argv[2:])
