"""Runs the system's compiler, linker and binutils, for this machine's architecture or for another."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from shapescript.lowering.errors import ToolError
from shapescript.lowering.native.target import own_architecture

# For a tool of ours: the variable that can name another, and what the tool is called in a cross toolchain.
_VARIABLES, _CROSS_NAMES = {"cc": "CC", "c++": "CXX"}, {"cc": "gcc", "c++": "g++"}


def run_tool(tool: str, architecture: str, purpose: str, *arguments: str | Path, folder: Path | None = None) -> str:
    """Gives what the tool has printed. `purpose` begins the message if it is missing or fails."""
    if architecture == own_architecture():
        candidates, advice = [os.environ.get(_VARIABLES.get(tool, ""), tool), tool], ""
    else:
        triple = f"{architecture}-linux-gnu"
        candidates = [f"{triple}-{_CROSS_NAMES.get(tool, tool)}"]
        advice = f"; on Debian and Ubuntu, the package g++-{triple.replace('_', '-')} brings it"
    program = next((path for name in candidates if (path := shutil.which(name))), None)
    if program is None:
        raise ToolError(f"{purpose} needs `{candidates[-1]}`, which is not on the PATH{advice}")
    command = [os.path.abspath(program), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise ToolError(f"{purpose} failed: {done.stderr.strip()}")
    return done.stdout
