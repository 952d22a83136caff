"""Writes a library's header, which is both C99 and C++."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from shapescript.c_library import spelling
from shapescript.c_library.declarations import CStruct, Declarations
from shapescript.c_library.linking import CORE
from shapescript.c_library.spelling import comment
from shapescript.runtime.ssx.specs import LeafSpec, ListSpec, Spec, StructSpec, TensorSpec

_ABOUT = """Each function checks its arguments, and gives SS_OK or an error, whose message `{last_error}` has.
Tensors must be contiguous, and have exactly the dtypes that are declared.
Results are written only on success. Each is yours to free, and one whose pointer is NULL is dropped.
Any number of threads may call at once."""


def _note(member: Spec) -> str:
    if not isinstance(member, LeafSpec) or member.default is None:
        return member.text
    return f"{member.text} = {member.default}" + ", which NULL stands for" * isinstance(member, TensorSpec)


def _struct(struct: CStruct, docs: Mapping[str, str | None]) -> Iterator[str]:
    spec = struct.spec
    if isinstance(spec, StructSpec) and (doc := docs.get(spec.name)):
        yield comment(doc)
    yield f"typedef struct {struct.name} {{"
    notes = (
        ["", ""]
        if isinstance(spec, ListSpec)
        else [f" {comment(_note(member))}".replace("/**", "/**<", 1) for member in spec.members]
    )
    yield from (f"  {type_} {name};{note}" for (type_, name), note in zip(struct.fields, notes, strict=True))
    yield f"}} {struct.name};\n"


def write(
    declarations: Declarations,
    source: str,
    signatures: Mapping[str, Sequence[str]],
    left_out: Mapping[str, str],
) -> str:
    """`signatures` has each function's, for each choice of dtypes. `left_out` says why other functions are missing."""
    prefix, guard = declarations.prefix, f"SHAPESCRIPT_LIBRARY_{declarations.prefix}"
    lines = [comment(f"Written by `ssc` from {source}. Link with -l{prefix}.", _ABOUT.format(**vars(declarations)))]
    lines += [f"#ifndef {guard}\n#define {guard}\n", (CORE / "c/interface.h").read_text(encoding="utf-8")]
    lines += ['#ifdef __cplusplus\nextern "C" {\n#endif\n']
    lines += [f"#define {name} {spelling.integer(value)}" for name, value in declarations.dims.items()] + [""] * bool(
        declarations.dims
    )
    docs = {loader.struct.__name__: loader.struct.__doc__ for loader in declarations.loaders}
    lines += [line for struct in declarations.structs for line in _struct(struct, docs)]
    for name, function in declarations.functions.items():
        shown = "\n".join(f"fn {signature}" for signature in signatures[name])
        lines += [comment(function.spec.doc or "", shown), f"{function.prototype};\n"]
    lines += [comment(f"`{name}` is not here, because {reason}.") + "\n" for name, reason in left_out.items()]
    for loader in declarations.loaders:
        about = f"Loads a `{loader.struct.__name__}` from a safetensors file. Its keys start with `prefix`, which may be NULL."
        lines += [comment(about), f"{loader.prototype};\n"]
    for name, struct in declarations.freers.items():
        about = "Frees all that is in a value that this library has loaded or returned, and fills it with zeros."
        lines += [comment(about), f"void {name}({struct.name}* value);\n"]
    lines += [
        comment("The message of the last error on this thread. It lasts until the next one."),
        f"const char* {declarations.last_error}(void);\n",
        comment("Waits for the GPUs that this library has used, and gives the error of a check that has failed there."),
        f"ss_status {declarations.synchronize}(void);\n",
        "#ifdef __cplusplus\n}\n#endif\n\n#endif\n",
    ]
    return "\n".join(lines)
