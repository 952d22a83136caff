"""Builds a C library with one tiny function, and runs `c_call.c`, which times a call of it.

Usage: python bench/c_call.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from shapescript import commands

with tempfile.TemporaryDirectory() as folder:
    source, program = Path(folder, "tiny.ss"), Path(folder, "c_call")
    source.write_text("devices cpu\nfn add(x: [n], y: [n]) -> [n] = x + y\n")
    if status := commands.ssc([str(source), "--c-library", folder]):
        sys.exit(status)
    linking = f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-ltiny"
    subprocess.run(["cc", "-O2", Path(__file__).with_suffix(".c"), *linking, "-o", program], check=True)
    subprocess.run([program], check=True)
