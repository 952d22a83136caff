"""Compiles the runtime and a library's generated C, and links them with the object code of its functions."""

from __future__ import annotations

import base64
import hashlib
import os
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from shapescript import cache
from shapescript.lowering.native.tools import run_tool
from shapescript.runtime import abi
from shapescript.runtime.settings import Checks
from shapescript.runtime.ssx.artifact import Artifact

CORE = Path(abi.__file__).with_name("core")
_PURPOSE = "building a C library"


def _flags(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def _runtime_object(architecture: str, folder: Path) -> bytes:
    """The part of the core that needs no Python. It takes seconds to compile, so it is kept in the cache."""
    files = sorted(path for place in (CORE, CORE / "c") for path in place.glob("*.*"))
    options = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-DSHAPESCRIPT_OWN_DLPACK", *_flags("CXXFLAGS")]

    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    inputs = ["C runtime", digest, architecture, options, run_tool("c++", architecture, _PURPOSE, "--version")]
    if found := cache.find(inputs):
        return base64.b64decode(found.interface["object"])
    # As one unit it compiles several times sooner, and the steps of a call can be inlined.
    included = [path.relative_to(CORE) for path in files if path.suffix == ".cpp"]
    (folder / "runtime.cpp").write_text("".join(f'#include "{path}"\n' for path in included))
    run_tool("c++", architecture, _PURPOSE, *options, "-iquote", CORE, "-c", "runtime.cpp", folder=folder)
    code = (folder / "runtime.o").read_bytes()
    cache.keep(inputs, Artifact({"object": base64.b64encode(code).decode()}, Checks(), {}))
    return code


def link(
    name: str,
    architecture: str,
    texts: Mapping[str, str],
    objects: Mapping[str, bytes],
    blobs: Mapping[bytes, str],
    exported: Sequence[str],
) -> bytes:
    """`texts` has `entries.c` and `header.h`. Each of `objects` has a host program, which is renamed to its key."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        script = f"{{ global: {' '.join(f'{symbol};' for symbol in exported)} local: *; }};\n"
        for file, text in {**texts, "exports": script}.items():
            (folder / file).write_text(text, encoding="utf-8")
        for content, file in blobs.items():
            (folder / file).write_bytes(content)
        for symbol, code in objects.items():
            (folder / f"{symbol}.o").write_bytes(code)
            renaming = f"--redefine-sym={abi.HOST_SYMBOL}={symbol}", f"--keep-global-symbol={symbol}"
            run_tool("objcopy", architecture, _PURPOSE, *renaming, f"{symbol}.o", folder=folder)
        (folder / "runtime.o").write_bytes(_runtime_object(architecture, folder))
        entries = (
            "-xc",
            "-std=gnu99",
            "-O1",
            "-fPIC",
            "-DSHAPESCRIPT_OWN_DLPACK",
            "-iquote",
            CORE / "c",
            "-c",
            "entries.c",
        )
        run_tool("c++", architecture, _PURPOSE, *entries, folder=folder)
        # It is never unloaded, as threads that have called it keep memory that only its code can free.
        options = f"-Wl,-soname,{name},--version-script=exports,-z,nodelete,-z,noexecstack"
        inputs = "entries.o", "runtime.o", *(f"{symbol}.o" for symbol in objects), "-lm", "-ldl", "-pthread"
        flags = *_flags("CXXFLAGS"), *_flags("LDFLAGS")
        run_tool("c++", architecture, _PURPOSE, "-shared", options, *flags, "-o", "library.so", *inputs, folder=folder)
        return (folder / "library.so").read_bytes()
