"""Writes the C inside a library: the tables that `runtime/core/c/tables.h` declares, and the entry points."""

from __future__ import annotations

import string as formatting
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from shapescript.c_library import spelling
from shapescript.c_library.declarations import CFunction, CLoader, CStruct, Declarations
from shapescript.c_library.spelling import integer, string
from shapescript.runtime import abi
from shapescript.runtime.call import arrays
from shapescript.runtime.cuda import architectures
from shapescript.runtime.dtypes import NUMBER_DTYPES
from shapescript.runtime.ssx.compiled import Compiled, CudaKernel
from shapescript.runtime.ssx.encoding import encode
from shapescript.runtime.ssx.entry_specs import SiteSpec
from shapescript.runtime.ssx.extents import BLOCK
from shapescript.runtime.ssx.specs import (
    FunctionSpec,
    LeafSpec,
    ListSpec,
    NumberSpec,
    Spec,
    StructSpec,
    TensorSpec,
    leaves_of,
)

# A function's code, by its dtype variables' dtypes and its device.
Codes = Mapping[tuple[tuple[str, ...], str], Compiled]
_LATEST_CAPABILITY = 200  # What serves this one is taken to serve all later GPUs.


def _row(*values: object) -> str:
    return "{" + ", ".join(str(value).lower() if isinstance(value, bool) else str(value) for value in values) + "}"


def _symbols(spec: Spec) -> list[str]:
    if isinstance(spec, LeafSpec):
        return [name for axis in spec.axes for name in axis.symbols]
    parts = [spec.length, spec.element] if isinstance(spec, ListSpec) else spec.members
    return [name for part in parts for name in _symbols(part)]


class Tables:
    """Collects the C source, and the files that go with it."""

    def __init__(self, declarations: Declarations, gpus: Sequence[str]) -> None:
        self._declarations, self._gpus = declarations, gpus
        self._lines = ["#include <math.h>\n", '#include "tables.h"', '#include "header.h"\n']
        self._defined: dict[tuple[str, str], str] = {}
        self.objects: dict[str, bytes] = {}  # by the name that the host program in each must be given
        self.blobs: dict[bytes, str] = {}  # the name of the file that the source takes each from

    @property
    def source(self) -> str:
        return "\n".join(self._lines) + "\n"

    def _array(self, type_: str, items: Iterable[str], is_constant: bool = True) -> str:
        """Defines an array, unless it is empty or has been defined before. Gives what points to it."""
        if not (text := ", ".join(items)):
            return "NULL"
        if (type_, text) not in self._defined:
            self._defined[type_, text] = name = f"ss_table_{len(self._defined)}"
            self._lines.append(f"static {type_}{' const' * is_constant} {name}[] = {{{text}}};")
        return self._defined[type_, text]

    def _counted(self, type_: str, items: Sequence[str], is_constant: bool = True) -> tuple[int, str]:
        return len(items), self._array(type_, items, is_constant)

    def _dtypes(self, names: Sequence[str]) -> tuple[int, str]:
        return self._counted("int", [str(abi.DTYPES.index(name)) for name in names])

    def _defaults(self, spec: Spec) -> str:
        if not isinstance(spec, LeafSpec) or spec.default is None:
            return "NULL"
        values = (arrays.converted(np.array([spec.default]), name).tobytes() for name in abi.DTYPES)
        return self._array("int64_t", [integer(int.from_bytes(bits, "little", signed=True)) for bits in values])

    def _type(self, spec: Spec, variables: Sequence[str] = ()) -> str:
        """`variables` are the dtype variables of the function that has it as a parameter."""
        c_type, members, text, dtype = self._declarations.type_of(spec), list[str](), spec.text, "i64"
        if isinstance(spec, TensorSpec):
            kind, text, dtype = "tensor", spec.shape_text, spec.dtype
        elif isinstance(spec, NumberSpec):
            kind, dtype = spec.kind, NUMBER_DTYPES[spec.kind]
        elif isinstance(spec, ListSpec):
            kind, members = "list", [_row("NULL", 0, self._type(spec.element, variables))]
        else:
            kind = "struct" if isinstance(spec, StructSpec) else "tuple"
            for i, (_, field) in enumerate(self._declarations.struct_of(spec).fields):
                name = string(spec.fields[i]) if isinstance(spec, StructSpec) else "NULL"
                members.append(_row(name, f"offsetof({c_type}, {field})", self._type(spec.members[i], variables)))
        head = f"SS_KIND_{kind.upper()}", string(text), f"sizeof({c_type})", abi.DTYPES.index(dtype)
        variable = variables.index(spec.variable) if isinstance(spec, TensorSpec) and spec.variable in variables else -1
        length = spec.length.axes[0].evaluate({}) if isinstance(spec, ListSpec) else None
        return self._array(
            "ss_type", [_row(*head, variable, self._defaults(spec), length or 0, *self._counted("ss_member", members))]
        )

    def _site(self, site: SiteSpec) -> str:
        pieces, waiting = [], ""
        for text, field, _, _ in formatting.Formatter().parse(site.message):
            waiting += text
            if field is not None:
                pieces.append(_row(string(waiting), "SS_PIECE_FOUND" if field == "found" else int(field)))
                waiting = ""
        message = self._array("ss_piece", [*pieces, _row(string(waiting), "SS_PIECE_LAST")])
        status, found = site.error.removesuffix("Error").upper(), abi.DTYPES.index(site.found) if site.found else -1
        bounds = self._counted("double", list(map(spelling.double, site.bounds)))
        return _row(f"SS_{status}_ERROR", string(site.where), message, found, *bounds)

    def _blob(self, content: bytes) -> tuple[str, str]:
        """Gives the start and the end of some bytes. The assembler reads a file far sooner than C parses an array."""
        if content not in self.blobs:
            self.blobs[content] = name = f"ss_blob_{len(self.blobs)}"
            assembly = f'.pushsection .rodata\n{name}: .incbin "{name}"\n{name}_end:\n.popsection'
            self._lines.append(f"__asm__({string(assembly)});")
            self._lines.append(f'extern __attribute__((visibility("hidden"))) const char {name}[], {name}_end[];')
        return self.blobs[content], f"{self.blobs[content]}_end"

    def _kernel(self, kernel: CudaKernel) -> str:
        images, triton = [], kernel.triton
        for name in self._gpus:
            for is_ptx in (False, True):
                # Only the oldest architectures' PTX can serve another GPU.
                if (code := kernel.architectures.get(name)) is None or (is_ptx and not architectures.lends_ptx(name)):
                    images.append(_row("NULL"))
                    continue
                content = self._blob(code.ptx.encode() if is_ptx else code.cubin)
                needed = architectures.needed_driver(code.ptx, is_ptx)
                requirement = string(architectures.show_requirement(needed))
                images.append(_row(*content, code.threads, code.shared_bytes, needed, requirement))
        flags = triton.is_tf32, triton.is_optional, triton.is_split
        return _row(len(triton.parameters), *flags, self._array("ss_image", images))

    def _host(self, cpu: str, code: bytes) -> str:
        self.objects[name := f"ss_host_{len(self.objects)}"] = code
        self._lines.append(f"void {name}(void);")
        return _row(string(cpu), name)

    def _code(self, spec: FunctionSpec, dtypes: tuple[str, ...], device: str, code: Compiled) -> str:
        arguments = [(p.spec, p.is_mutable) for p in spec.arguments]
        signature = encode(arguments, spec.generics, dict(zip(spec.variables, dtypes, strict=True)), spec.results)
        tunings = [
            _row(string(name), len(sizes), len(picks), self._array("int64_t", map(integer, [*sizes, *picks])))
            for name in (*code.libraries, *self._gpus)
            for sizes, picks in code.picks_for(name)
        ]
        return _row(
            device == "cuda",
            self._dtypes(dtypes)[1],
            self._array("int64_t", map(integer, signature)),
            *self._counted("ss_host", [self._host(*pair) for pair in code.libraries.items()]),
            self._array("ss_site", [self._site(SiteSpec.read(site)) for site in code.sites]),
            self._array("ss_kernel", list(map(self._kernel, code.kernels))),
            *self._counted("ss_tuning", tunings),
            "NULL",
        )

    def add_function(self, function: CFunction, codes: Codes) -> None:
        spec = function.spec
        admitted = {
            x.variable: x.admits for p in spec.parameters for x in leaves_of(p.spec) if isinstance(x, TensorSpec)
        }
        parameters = [
            _row(string(p.name), string(p.where), self._type(p.spec, spec.variables), p.is_mutable)
            for p in spec.parameters
        ]
        described = _row(
            string(spec.name),
            string(spec.where),
            spec.is_random,
            *self._counted("ss_parameter", parameters),
            *self._counted("ss_variable", [_row(string(v), *self._dtypes(admitted[v])) for v in spec.variables]),
            *self._counted("const ss_type*", list(map(self._type, function.results))),
            *self._counted("ss_code", [self._code(spec, *key, code) for key, code in codes.items()], is_constant=False),
        )
        table, (context, *names) = self._array("ss_function", [described]), (name for _, name in function.parameters)
        # A struct, a tuple or a list is passed by its address already.
        arguments = ["&" * isinstance(p.spec, LeafSpec) + name for p, name in zip(spec.parameters, names, strict=False)]
        self._lines += [
            f"{function.prototype} {{",
            f"  const void* const ss_arguments[] = {_row(*arguments, 'NULL')};",
            f"  void* const ss_results[] = {_row(*names[len(arguments) :], 'NULL')};",
            f"  return ss_call({table}, {context}, ss_arguments, ss_results);\n}}",
        ]

    def add_loader(self, loader: CLoader) -> None:
        spec = loader.struct.spec
        generics = list(dict.fromkeys([*_symbols(spec), BLOCK]))
        signature = self._array("int64_t", map(integer, encode([(spec, False)], generics, {}, ())))
        table = self._array(
            "ss_struct", [_row(string(spec.name), string(loader.struct.where), self._type(spec), signature)]
        )
        self._lines.append(f"{loader.prototype} {{ return ss_load({table}, context, path, prefix, device, value); }}")

    def add_freer(self, name: str, struct: CStruct) -> None:
        type_ = self._type(struct.spec)
        self._lines.append(f"void {name}({struct.name}* value) {{ ss_free_value({type_}, value); }}")

    def _served_gpus(self) -> list[str]:
        """A row for each compute capability at which the code that serves it changes."""
        rows: list[str] = []
        last = None
        for capability in range(_LATEST_CAPABILITY + 1):
            if chosen := architectures.choose_architecture(self._gpus, capability):
                image, text = 2 * self._gpus.index(chosen[0]) + chosen[1], chosen[0]
            else:
                image, text = -1, architectures.why_not_served(self._gpus, capability)
            if (served := (image, string(text), capability in abi.FAST_TENSOR_CORES)) != last:
                rows.append(_row(capability, *(last := served)))
        return rows

    def add_library(self, devices: Sequence[str], value_checks: bool) -> None:
        declarations, gpus = self._declarations, self._counted("ss_gpu", self._served_gpus() if self._gpus else [])
        library = _row(string(f"lib{declarations.prefix}.so"), value_checks, "cpu" in devices, "cuda" in devices, *gpus)
        self._lines += [
            f"const ss_library ss_this_library = {library};",
            f"const char* {declarations.last_error}(void) {{ return ss_last_error(); }}",
            f"ss_status {declarations.synchronize}(void) {{ return ss_synchronize(); }}",
        ]
