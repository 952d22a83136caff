"""What `ssc --c-library` does once it has checked the file."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shapescript import ahead_of_time
from shapescript.c_library import header, linking
from shapescript.c_library.declarations import Declarations
from shapescript.c_library.spelling import CNames
from shapescript.c_library.tables import Tables
from shapescript.frontend.emit.interface import describe_module
from shapescript.frontend.program import Module
from shapescript.lowering.native import target
from shapescript.runtime.atomic import write_whole
from shapescript.runtime.call.attributes import attribute_kind
from shapescript.runtime.call.reports import is_report
from shapescript.runtime.errors import Json
from shapescript.runtime.ssx.entry_specs import ExternCall
from shapescript.runtime.ssx.specs import read_function
from shapescript.runtime.values import StructFactory


class CLibrary(NamedTuple):
    path: Path
    declarations: Declarations
    lines: list[str]  # about each function that it has
    left_out: dict[str, str]  # why it lacks each of the others


def _why_python(described: Json) -> str:
    if is_report(described):
        return f"its `print` at {Path(described['where']).name} needs Python"
    return f"it calls the Python function `{ExternCall.read(described).extern.path}`"


def build(
    module: Module,
    targets: ahead_of_time.Targets,
    value_checks: bool,
    folder: Path,
    show: Callable[[str], None] = lambda step: None,
) -> CLibrary:
    """Writes `libNAME.so` and `NAME.h`. The CPUs of `targets` must be of one architecture."""
    interface, source = describe_module(module), Path(module.source.path)
    built = ahead_of_time.compile_module(module, targets, show, as_objects=True)
    left_out = {name: _why_python(code.externs[0]) for (name, _, _), code in built.code.items() if code.externs}
    functions = {name: read_function(f) for name, f in interface["functions"].items() if name not in left_out}
    structs = {
        name: StructFactory(value) for name, value in interface["values"].items() if attribute_kind(value) == "struct"
    }
    dims = {name: value for name, value in interface["values"].items() if type(value) is int}
    prefix = CNames().new(f"{source.stem}_").removesuffix("_")
    declarations = Declarations(prefix, functions, structs, dims)

    tables = Tables(declarations, targets.gpus if "cuda" in targets.devices else ())
    for name, function in declarations.functions.items():
        tables.add_function(function, {key[1:]: code for key, code in built.code.items() if key[0] == name})
    for loader in declarations.loaders:
        tables.add_loader(loader)
    for name, struct in declarations.freers.items():
        tables.add_freer(name, struct)
    tables.add_library(targets.devices, value_checks)
    signatures = {name: [x.signature for x in built.summaries if x.name == name] for name in functions}
    texts = {"entries.c": tables.source, "header.h": header.write(declarations, source.name, signatures, left_out)}

    show("linking")
    path, architecture = folder / f"lib{prefix}.so", target.CPUS[targets.cpus[0]].architecture
    library = linking.link(path.name, architecture, texts, tables.objects, tables.blobs, declarations.exported)
    write_whole(path, library)
    write_whole(folder / f"{prefix}.h", texts["header.h"].encode())
    return CLibrary(path, declarations, [str(x) for x in built.summaries if x.name in functions], left_out)
