"""Low-level MLIR to the LLVM dialect, to an object file, and to a shared library."""

from __future__ import annotations

import ctypes
import json
import subprocess
import tempfile
from pathlib import Path

from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine

from shapescript.dialect import mlir
from shapescript.lowering.errors import ToolError
from shapescript.lowering.native import cross
from shapescript.lowering.native.target import Cpu, own_architecture
from shapescript.lowering.native.tools import run_tool
from shapescript.runtime.abi import HOST_SYMBOL

# Vectors go first: that pass also simplifies branches between blocks, and on some loops it never finishes doing so.
_TO_LLVM = "cse,convert-vector-to-llvm,convert-scf-to-cf,convert-to-llvm,reconcile-unrealized-casts,strip-debuginfo"


def to_llvm(module: ir.Module, cpu: Cpu) -> None:
    mlir.run_passes(module, _TO_LLVM)
    for function in module.body.operations:
        if function.operation.name == "llvm.func" and mlir.blocks(function):
            function.attributes["target_cpu"] = ir.StringAttr.get(cpu.llvm_cpu)
            function.attributes["no_inline"] = ir.UnitAttr.get()  # Code that is shared is to be compiled once.
            own = mlir.text(function, "ss.features").split(",") if "ss.features" in function.attributes else []
            features = json.dumps([cpu.base_feature, *own])
            function.attributes["target_features"] = ir.Attribute.parse(f"#llvm.target_features<{features}>")


def _write_object(engine: ExecutionEngine, path: Path) -> None:
    """LLVM ends the process if a write fails. So it writes to a pipe, whose reader takes everything whatever happens.

    The reader is a process, as LLVM holds Python's lock meanwhile. It has a session of its own, to be spared Ctrl-C.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", 'command -p cat > "$0" || { command -p cat > /dev/null; exit 1; }', path],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        restore_signals=False,
    ) as reader:
        assert reader.stdin
        engine.dump_to_object_file(f"/proc/self/fd/{reader.stdin.fileno()}")
        complaint = reader.communicate()[1]
    if reader.returncode:
        cause = complaint.strip().rpartition(": ")[2]
        raise ToolError(f"cannot write compiled code to {path}: {cause}; TMPDIR can name another folder")
    if not path.stat().st_size:  # LLVM has printed the cause, and raises nothing.
        raise ToolError("LLVM could not generate code")


def object_code(module: ir.Module, cpu: Cpu) -> bytes:
    if cpu.architecture != own_architecture():
        return cross.object_code(module, cpu)
    if cpu.vector_abi:  # The engine looks every symbol up in this process, though it runs nothing.
        ctypes.CDLL("libmvec.so.1", ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as folder:
        engine = ExecutionEngine(module, opt_level=2, enable_pic=True)  # type: ignore[call-arg]  # The stub lacks it.
        engine.raw_lookup(HOST_SYMBOL)  # Code is generated on demand, and dumping would ask for internal functions too.
        _write_object(engine, code := Path(folder, "code.o"))
        return code.read_bytes()


def link(module: ir.Module, cpu: Cpu) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        code, library = Path(folder, "code.o"), Path(folder, "code.so")
        code.write_bytes(object_code(module, cpu))
        run_tool(
            "cc", cpu.architecture, "linking compiled code", "-shared", "-nostartfiles", "-o", library, code, "-lm"
        )
        return library.read_bytes()


def disassemble(module: ir.Module, cpu: Cpu) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(link(module, cpu))
        file.flush()
        options = "--disassemble", "--no-show-raw-insn"
        listing = run_tool("objdump", cpu.architecture, "showing assembly", *options, file.name)
    return listing[listing.index("Disassembly") :]
