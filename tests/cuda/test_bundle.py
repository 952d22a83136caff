"""A GPU bundle builds its own runtime, and its script runs to the end."""

import subprocess
import sys
from pathlib import Path


def test_the_script_passes(tmp_path):
    bundle = Path(__file__).parents[2] / "bench/gpu/bundle.py"
    subprocess.run([sys.executable, bundle, tmp_path, "pair_energy"], check=True)
    run = subprocess.run([sys.executable, tmp_path / "check.py", "--no-compile"], capture_output=True, text=True)
    assert run.returncode == 0 and "pair_energy        ok" in run.stdout, run.stdout + run.stderr
