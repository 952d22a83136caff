"""Reads a file and its imports, resolves each of their names once, and checks every function."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from shapescript.dialect.recursion import deep_recursion
from shapescript.dialect.sizes import Dim, Size, Symbol
from shapescript.dialect.types import DTYPES, RANGES, DType, Range
from shapescript.frontend.check.call_graph import CallGraph
from shapescript.frontend.check.functions import check_body, check_despite_signature
from shapescript.frontend.diagnostics import CompileError, Diagnostic, Failure, error, limits, unknown
from shapescript.frontend.items.annotations import Annotations, ShapeAlias, Struct, check_not_reserved
from shapescript.frontend.items.constants import evaluate_constant
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.items.namespace import Observer
from shapescript.frontend.search import LIBRARY, Search, search_from
from shapescript.frontend.source import Source, Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.syntax.parser import parse
from shapescript.frontend.syntax.reading import read_source

_MODULE_ATTRIBUTES = ("__class__", "__dict__", "__getattr__", "__spec__")
_OBJECT_ATTRIBUTES = ("__class__", "__dict__", "__weakref__")
DEVICES = ("cpu", "cuda")
Entity = Size | ShapeAlias | DType | Range | Struct | Definition | bool | int | float


class DefineError(ValueError):
    """An override names nothing that can be overridden, or has the wrong kind of value."""


class _TooManyErrors(Exception):
    pass


@dataclass
class Program:
    """One compilation: a file, what it imports, and the overrides."""

    defines: Mapping[str, object]
    read: Callable[[str | Path], Source]
    search: Search
    observe: Observer | None
    diagnostics: list[Diagnostic] = field(default_factory=list)
    modules: dict[str, Module] = field(default_factory=dict)
    originals: dict[str, Module] = field(default_factory=dict)  # The keys are the modules' paths with no symbolic link.
    used_defines: set[str] = field(default_factory=set)
    _reported: set[tuple[str, Span]] = field(default_factory=set)
    _errors: int = 0

    @property
    def main(self) -> Module:
        return next(iter(self.modules.values()))

    def report(self, diagnostic: Diagnostic | None) -> None:
        """Records a diagnostic, unless it is known.

        A function is checked once for each dtype, and may repeat its faults.
        """
        if diagnostic is None or (diagnostic.code, diagnostic.span) in self._reported:
            return
        self._reported.add((diagnostic.code, diagnostic.span))
        self._errors += diagnostic.severity == "error"
        if self._errors > limits.ERRORS.most:
            self.diagnostics.append(Diagnostic("E0105", str(limits.ERRORS), diagnostic.span))
            raise _TooManyErrors
        self.diagnostics.append(diagnostic)

    @contextlib.contextmanager
    def recovering(self, span: Span) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.report(failure.diagnostic)
        except RecursionError:
            self.report(
                Diagnostic("E0105", "this is too long or too deeply nested to check", span, help="cut it into steps")
            )


class Module:
    def __init__(self, program: Program, source: Source) -> None:
        self.program, self.source = program, source
        self.devices: tuple[str, ...] = DEVICES
        # An item with a syntax error is None, and an imported one is its module with its name.
        self.items: dict[str, s.Item | tuple[Module, s.Name] | None] = {}
        self.entities: dict[str, Entity | None] = {}
        self.resolving: list[str] = []
        self.undeclared: list[Definition] = []  # The signatures of these functions have errors.
        self.imports: dict[str, Module] = {}  # The keys are the dotted names that follow `from`.
        self.is_loading = True
        self.nodes = parse(source, program.report)
        program.modules[os.path.abspath(source.file)] = program.originals[os.path.realpath(source.file)] = self
        for node in self.nodes:
            with program.recovering(node.span):
                self._collect(node)
        self.is_loading = False

    def _collect(self, node: s.Node) -> None:
        match node:
            case s.Devices(span, names):
                if next(other for other in self.nodes if isinstance(other, s.Devices)) is not node:
                    raise error("E0202", "the devices are declared twice", span)
                for name in names:
                    if name.text not in DEVICES:
                        raise unknown(
                            "E0201", f"there is no device `{name.text}`", name.span, DEVICES, "write `cpu` or `cuda`"
                        )
                self.devices = tuple(device for device in DEVICES if device in [name.text for name in names])
            case s.Import(_, module, names):
                other = None
                with self.program.recovering(node.span):
                    other = self.imports[module.text] = self._import(module)
                for name in names:
                    self._declare(name, (other, name) if other else None)
            case s.Item():
                self._declare(node.name, node)
            case s.Unparsed(_, texts):
                self.items.update({text: None for text in texts if text not in self.items})

    def _warn_of_python(self, name: s.Name, taken: tuple[str, ...]) -> None:
        if name.text in taken:
            message, note = f"Python keeps `{name.text}` for itself", "items and fields become attributes in Python"
            self.program.report(Diagnostic("W0201", message, name.span, note=note, help="choose another name"))

    def _declare(self, name: s.Name, item: s.Item | tuple[Module, s.Name] | None) -> None:
        check_not_reserved(name)
        self._warn_of_python(name, _MODULE_ATTRIBUTES)
        for member, _ in item.fields if isinstance(item, s.Struct) else ():
            self._warn_of_python(member, _OBJECT_ATTRIBUTES)
        if name.text in (*RANGES, "Index", "int", "float", "size"):
            raise error("E0205", f"`{name.text}` is a built-in type", name.span)
        if earlier := self.items.get(name.text):
            first = earlier.name if isinstance(earlier, s.Item) else earlier[1]
            raise error("E0202", f"`{name.text}` is defined twice", name.span, (first.span, "first defined here"))
        self.items[name.text] = item

    def _import(self, name: s.Name) -> Module:
        problems, help = [], None
        for path in self.program.search(self.source.file, name.text):
            try:
                return self._open(path, name)
            except OSError as problem:
                problems.append(f"`{path}`: {problem.strerror}")
                if not isinstance(problem, FileNotFoundError | NotADirectoryError):
                    break
        if name.text.partition(".")[0] == "std":
            help = f"the standard library has {', '.join(f'`std.{p.stem}`' for p in sorted(LIBRARY.glob('std/*.ss')))}"
        raise error("E0204", f"cannot read {', nor '.join(problems)}", name.span, help=help)

    def _open(self, path: Path, name: s.Name) -> Module:
        """Loads an imported file once.

        One that is reached both through a link and directly is one module, with one set of structs.
        """
        if not (known := self.program.modules.get(os.path.abspath(path))):
            limits.FILES.check(len(self.program.modules) + 1, name.span)
            source = self.program.read(path)
            known = self.program.originals.get(os.path.realpath(path))
            if not known or known.source.text != source.text:
                return Module(self.program, source)
        if known.is_loading:
            raise error("E0203", f"`{name.text}` imports this file in turn", name.span)
        return known

    def lookup(self, name: s.Name) -> Entity | None:
        """Returns what a name means in this file, or None. It resolves the item at its first use."""
        text = name.text
        if text not in self.items:
            return None
        if text in self.resolving:
            chain = " -> ".join([*self.resolving[self.resolving.index(text) :], text])
            raise error("E0203", f"`{text}` is defined in terms of itself", name.span, note=chain)
        if text not in self.entities:
            entity = None
            self.resolving.append(text)
            with self.program.recovering(name.span):
                entity = self._resolve(self.items[text])
            self.resolving.pop()
            self.entities[text] = entity
        if self.entities[text] is None:
            raise Failure
        return self.entities[text]

    def lookup_size(self, name: s.Name) -> Entity | None:
        """Like `lookup`, but it does not find functions, because an axis may have the name of one."""
        item = self.items.get(name.text)
        if isinstance(item, tuple) and isinstance(item[0].items.get(name.text), s.Function):
            return None
        return None if isinstance(item, s.Function) else self.lookup(name)

    def _resolve(self, item: s.Item | tuple[Module, s.Name] | None) -> Entity | None:
        match item:
            case (module, name):
                if (entity := module.lookup(name)) is None:
                    raise unknown("E0204", f"`{module.source.path}` has no `{name.text}`", name.span, module.items)
                return entity
            case s.Binding(keyword="dim", value=s.Type(shape=tuple(shape))):
                alias = ShapeAlias(self, shape)
                Annotations(self, invents=True).alias_axes(alias)
                return alias
            case s.Binding(keyword="dim"):
                return self._dim(item)
            case s.Binding(keyword="dtype"):
                return self._dtype(item)
            case s.Binding():
                return evaluate_constant(item.value, self)
            case s.Domain():
                low, high = (evaluate_constant(bound, self) for bound in (item.low, item.high))
                if not low <= high:
                    raise error(
                        "E0306", f"no value lies between {low:g} and {high:g}", item.low.span.to(item.high.span)
                    )
                return Range(item.name.text, low, high)
            case s.Struct():
                return self._struct(item)
            case s.Function():
                return self._function(item)
        return None

    def _function(self, item: s.Function) -> Definition:
        function = Definition(self, item, check_body)
        try:
            function.declare()
        except Failure:
            self.undeclared.append(function)
            raise
        return function

    def _struct(self, item: s.Struct) -> Struct:
        generics = [Size.of(Symbol(p.text)) for p in item.parameters]
        struct = Struct(self, item)
        try:
            struct.instantiate(generics)
        except Failure:
            for each, default in zip(
                item.fields, item.defaults, strict=True
            ):  # One field's error must not hide another's.
                with self.program.recovering(each[0].span):
                    Struct(self, replace(item, fields=(each,), defaults=(default,))).instantiate(generics)
            raise
        return struct

    def _overridden(self, name: str, written: object) -> object:
        self.program.used_defines.add(name)
        return self.program.defines.get(name, written)

    def _dim(self, item: s.Binding) -> Size:
        name, size = item.name.text, Annotations(self).size(item.value)
        if isinstance(item.value, s.Literal):
            value = self._overridden(name, size)
            if not (str(value).isdecimal() and len(str(value)) <= 19):
                raise DefineError(f"`{name}` is a size, so it must be a whole number from 0, not {value!r}")
            size = Size.of(int(str(value)))
        if size.constant is None or not 0 <= size.constant < 2**62:
            raise error("E0402", f"`{name}` comes out as {size.concrete()}, which is not a size", item.value.span)
        # Expanding it here, once, keeps a chain of dims from being expanded anew along every path through it.
        definition = None if isinstance(item.value, s.Literal) else limits.check_size(size.expanded(), item.value.span)
        return Size.of(Dim(name, size.constant, definition))

    def _dtype(self, item: s.Binding) -> DType:
        written = Annotations(self).written(item.value)
        if written.dtype is None or written.axes is not None or written.domain:
            raise error("E0306", "expected a dtype, such as `bf16`", item.value.span)
        return parse_dtype(item.name.text, self._overridden(item.name.text, written.dtype))

    def own(self) -> dict[str, Entity]:
        """Returns the items that this file defines or imports, and that have been resolved without errors."""
        return {name: entity for name in self.items if (entity := self.entities.get(name)) is not None}

    @property
    def is_library(self) -> bool:
        """Whether this is a part of the standard library, of which only what the program uses is checked and compiled."""
        return self is not self.program.main and Path(self.source.file).is_relative_to(LIBRARY)

    @property
    def functions(self) -> dict[str, Definition]:
        """The functions that this file defines or imports, other than those of the standard library."""
        return {
            name: entity
            for name, entity in self.own().items()
            if isinstance(entity, Definition) and not (isinstance(entity.module, Module) and entity.module.is_library)
        }

    def check(self) -> None:
        for item in self.items.values():
            if item is not None:
                name = item.name if isinstance(item, s.Item) else item[1]
                with self.program.recovering(name.span):
                    entity = self.lookup(name)
                    if isinstance(entity, Definition) and entity.module is self:
                        entity.check()
        for function in self.undeclared:
            with self.program.recovering(function.syntax.name.span):
                check_despite_signature(function)


def parse_dtype(name: str, value: object) -> DType:
    spellings = DTYPES | {f"torch.{dtype.torch_name}": dtype for dtype in DType}
    if str(value) not in spellings:
        raise DefineError(f"`{name}` is a dtype, so it must be one of {', '.join(DTYPES)}, not {value!r}")
    return spellings[str(value)]


@deep_recursion()
def analyse(
    source: Source | str | Path,
    defines: Mapping[str, object] | None = None,
    read: Callable[[str | Path], Source] = read_source,
    observe: Observer | None = None,
    search: Search | None = None,
) -> Program:
    """Checks a file or a text, and gathers its diagnostics in the order of their positions."""
    folder = Path(source.file if isinstance(source, Source) else source).parent
    program = Program(dict(defines or {}), read, search or search_from(folder), observe)
    with contextlib.suppress(_TooManyErrors):
        try:
            Module(program, source if isinstance(source, Source) else read(source))
        except Failure as failure:
            program.report(failure.diagnostic)
        for module in list(program.modules.values()):
            if not module.is_library:
                module.check()
        graph = CallGraph(program)
        for module in program.modules.values():
            for function in module.functions.values():
                graph.visit(function)
    program.diagnostics.sort(key=lambda d: (d.span.source.path, d.span.start))
    return program


def check(
    source: Source | str | Path,
    defines: Mapping[str, object] | None = None,
    read: Callable[[str | Path], Source] = read_source,
    search: Search | None = None,
) -> Program:
    """Like `analyse`, but raises unless the program and the overrides are right."""
    program = analyse(source, defines, read, search=search)
    if any(d.severity == "error" for d in program.diagnostics):
        raise CompileError(program.diagnostics)
    variables = {v for module in program.modules.values() for f in module.functions.values() for v in f.variables}
    known = program.used_defines | variables
    for name in program.defines.keys() - known:
        choices = ", ".join(sorted(known)) or "nothing"
        raise DefineError(
            f"`{name}` is not a dim with a literal value, nor a dtype; this file lets you define {choices}"
        )
    return program
