"""Writes a folder that checks and times the CUDA back end on a machine with no compiler for ShapeScript."""

import argparse
import shutil
import sys
from pathlib import Path

import einops

from shapescript.commands import ssc

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
sys.path.insert(0, str(HERE.parent))


def copy_sources(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for package, source in (
        ("shapescript", "shapescript"),
        ("einops", Path(einops.__file__).parent),
    ):  # A twin uses einops.
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / source, folder / package, ignore=ignored, dirs_exist_ok=True)
    shutil.copy(ROOT / "CMakeLists.txt", folder / "shapescript")
    for script in (HERE / "check.py", HERE / "gpu_workloads.py", HERE.parent / "workloads.py"):
        shutil.copy(script, folder)


def bundle(folder: Path, names: list[str], architectures: list[str]) -> None:
    from gpu_workloads import ALL, TRAINING

    copy_sources(folder)
    sources = sorted({workload.source for name, workload in ALL.items() if not names or name in names})
    for source in (paths := HERE / "paths.ss", *sources):
        options = [f"--arch={name}" for name in architectures] + ["--grad"] * (source in (paths, TRAINING))
        if status := ssc([str(source), "--target", "cuda", "-o", str(folder / f"{source.stem}.ssx"), *options]):
            sys.exit(status)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    print(f"{folder} holds {size / 2**20:.1f} MiB. On a machine with a GPU, run: python {folder.name}/check.py")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="workloads; by default, all")
    parser.add_argument("--arch", action="append", default=[], help="as for ssc")
    options = parser.parse_args()
    bundle(options.folder, options.names, options.arch)
