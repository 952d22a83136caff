"""A function's declaration: its parameters, its result and its dtype variables.

A dtype-generic function is checked at each dtype that it admits, so no type rule has to reason about
a dtype that it does not know. Sizes stay symbolic throughout.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from shapescript.dialect.sizes import Origin, Size, Symbol
from shapescript.dialect.types import BLOCK, Axis, DType, Index, Kind, ScalarType, TensorType
from shapescript.frontend.diagnostics import Diagnostic, Failure, error, limits
from shapescript.frontend.items.annotations import Annotations, check_distinct, check_not_reserved
from shapescript.frontend.items.constants import evaluate_constant
from shapescript.frontend.items.namespace import Namespace
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.types import (
    NOTHING,
    Leaf,
    ListType,
    StructType,
    TupleType,
    Type,
    holds_list,
    kind_of,
    parts,
    required,
    show,
    sizes_in,
    solvable,
    symbols_in,
)

# The first dtype of each kind is the one that a dtype variable has unless a call says otherwise.
_FLOATS = (DType.F32, *(dtype for dtype in DType if dtype.is_float and dtype is not DType.F32))
_INTS = tuple(dtype for dtype in DType if dtype.kind is Kind.INT)
_ADMITTED = {None: _FLOATS + _INTS, "float": _FLOATS, "int": _INTS}


def _check_mutable(path: str, type_: Type, span: Span) -> None:
    if isinstance(type_, StructType):
        for name, member in zip(type_.fields, type_.members, strict=True):
            _check_mutable(f"{path}.{name}", member, span)
    elif isinstance(type_, ListType):
        limits.check_lists(type_, "`mut`", span)
        _check_mutable(f"{path}[0]", type_.element, span)
    elif not isinstance(type_, TensorType):
        if isinstance(type_, TupleType):
            kind, help = "a tuple", "make it a struct"
        else:
            kind, help = "a number", "keep it in a tensor with no axes, such as `[]` or `i64[]`"
        note = f"`{path}` is {kind}, `{show(type_)}`"
        raise error("E0503", f"{kind} cannot be `mut`, nor can a struct that holds one", span, note=note, help=help)


class Definition:
    """A function of the program. `check_body` turns its body into the typed tree, when that is first asked for."""

    def __init__(
        self,
        module: Namespace,
        syntax: s.Function,
        check_body: Callable[[Definition, tuple[DType, ...]], tree.Function],
    ) -> None:
        self.module, self.syntax, self._check_body = module, syntax, check_body
        self.name, self.span, self.doc, self.extern = syntax.name.text, syntax.name.span, syntax.doc, syntax.extern
        self.callees: dict[Definition, Span] = {}
        self.differentiated: dict[Definition, Span] = {}  # These are the callees that it takes a gradient of.
        self.draws = False  # Whether its own body draws random numbers.
        self.size_parameters = [p.name.text for p in syntax.parameters if p.type and p.type.span.text == "size"]
        self.variables: dict[str, tuple[DType, ...]] = {}
        self._signatures: dict[tuple[DType, ...], tuple[tree.Signature, dict[str, Axis]]] = {}
        self._instances: dict[tuple[DType, ...], tree.Function] = {}
        self.doubtful: set[str] = set()  # A wrong part of the signature may have meant to bind these names.

    @property
    def default_dtypes(self) -> tuple[DType, ...]:
        return tuple(dtypes[0] for dtypes in self.variables.values())

    def reached(self) -> list[Definition]:
        """Returns this function and all that it calls, directly or not."""
        found = [self]
        for function in found:
            function.instance(function.default_dtypes)
            found += [callee for callee in function.callees if callee not in found]
        return found

    @cached_property
    def is_random(self) -> bool:
        return any(function.draws for function in self.reached())

    def declare(self) -> None:
        syntax = self.syntax
        if isinstance(syntax.result, s.Unparsed):
            raise Failure
        check_distinct((p.name for p in syntax.parameters), "parameter")
        check_distinct((name for name, _ in syntax.variables), "dtype variable")
        for name, kind in syntax.variables:
            check_not_reserved(name)
            if kind and kind.text not in _ADMITTED:
                raise error("E0306", "a dtype variable is narrowed by `float` or `int`", kind.span)
            limits.DTYPE_VARIABLES.check(len(self.variables) + 1, name.span)
            self.variables[name.text] = _ADMITTED[kind.text if kind else None]
        self.signature()
        for name, _ in syntax.variables:
            if not self._can_read_dtype(name.text):
                message = f"`{name.text}` cannot be read from the arguments, as no tensor that must be given has it"
                raise error("E0306", message, name.span, note="a struct's dtype is that of its fields that name none")

    def _can_read_dtype(self, variable: str) -> bool:
        pairs = zip(self.signature().parameters, self.with_other_dtype(variable).parameters, strict=True)
        return any(required(a.type) != required(b.type) for a, b in pairs)

    def with_other_dtype(self, variable: str) -> tree.Signature:
        """Returns the signature in which only this dtype variable is not at its default."""
        return self.signature(tuple(dtypes[name == variable] for name, dtypes in self.variables.items()))

    def report(self, diagnostic: Diagnostic | None, dtypes: Mapping[str, DType]) -> None:
        if diagnostic and diagnostic.span.text in self.doubtful:
            return
        if diagnostic and tuple(dtypes.values()) != self.default_dtypes:
            when = "this is when " + " and ".join(f"`{name}` is `{dtype}`" for name, dtype in dtypes.items())
            diagnostic = replace(diagnostic, note=f"{diagnostic.note}; {when}" if diagnostic.note else when)
        self.module.program.report(diagnostic)

    def check(self) -> None:
        for dtypes in itertools.product(*self.variables.values()):
            before = len(self.module.program.diagnostics)
            self.instance(dtypes)
            if any(d.severity == "error" for d in self.module.program.diagnostics[before:]):
                return

    def signature(self, dtypes: tuple[DType, ...] | None = None) -> tree.Signature:
        dtypes = self.default_dtypes if dtypes is None else dtypes
        if dtypes not in self._signatures:
            self._signatures[dtypes] = self._resolve(dict(zip(self.variables, dtypes, strict=True)))
        return self._signatures[dtypes][0]

    def axes(self, dtypes: tuple[DType, ...]) -> dict[str, Axis]:
        """Returns the axes that the signature names, which the body starts with."""
        self.signature(dtypes)
        return dict(self._signatures[dtypes][1])

    def resolve_parameter(self, annotations: Annotations, node: s.Parameter) -> tree.Parameter:
        check_not_reserved(node.name)
        name, span = node.name.text, node.name.span
        default = evaluate_constant(node.default, self.module) if node.default else None
        if name in self.size_parameters:
            if self.module.lookup_size(node.name) is not None:
                raise error("E0202", f"`{name}` is already defined in this file", span, help="choose another name")
            type_: Type = ScalarType(Kind.INT, annotations.size(node.name))
        elif node.type:
            type_ = annotations.type(node.type)
        elif default is not None:
            type_ = ScalarType(kind_of(default))
        else:
            raise error(
                "E0306", f"`{name}` needs a type", span, help=f"write it like `{name}: [b n]` or `{name}: float`"
            )
        if node.default and default is not None:
            default = float(default) if type_ == ScalarType(Kind.FLOAT) and not isinstance(default, bool) else default
            if isinstance(default, int) and default >= 2**63:
                raise error("E0304", "this integer does not fit in 64 bits", node.default.span)
            if (
                not isinstance(type_, ScalarType)
                or kind_of(default) is not type_.kind
                or (type_.size is not None and default < 0)
            ):
                raise error(
                    "E0302",
                    f"{default} is no default for `{node.type.span.text if node.type else ''}`",
                    node.default.span,
                )
        if node.mutable and self.syntax.extern:
            raise error("E0503", "a parameter of an `extern` cannot be `mut`", span, help="return the new value")
        if node.mutable:
            _check_mutable(name, type_, span)
        words = node.type.words if isinstance(node.type, s.Type) else ()
        variable = next((word.text for word in words if isinstance(word, s.Name) and word.text in self.variables), None)
        return tree.Parameter(name, span, type_, default, node.mutable, variable)

    def _resolve(self, dtypes: Mapping[str, DType]) -> tuple[tree.Signature, dict[str, Axis]]:
        annotations, parameters = Annotations(self.module, dtypes=dtypes, invents=True), []
        for node in self.syntax.parameters:
            with self.module.program.recovering(node.name.span):
                # The runtime reads dtype variables from whole parameters only.
                annotations.dtypes = {} if isinstance(node.type, s.Tuple) else dtypes
                parameters.append(self.resolve_parameter(annotations, node))
        if len(parameters) < len(self.syntax.parameters):
            raise Failure
        for name, _ in self.syntax.variables:
            if not any(p.variable == name.text for p in parameters):
                raise error("E0306", f"no parameter has the dtype `{name.text}`", name.span)
        axes = annotations.axes
        generics = tuple(dict.fromkeys(symbol for axis in axes.values() for symbol in axis.size.symbols()))
        _check_readable([required(p.type) for p in parameters], generics, self.syntax.name.span, "the arguments")
        result = self.resolve_result(axes, dtypes)
        if self.syntax.extern is not None:
            if BLOCK in generics or any(map(holds_list, [result, *(p.type for p in parameters)])):
                raise error("E0306", "an `extern` cannot take `...`, nor take or return a list", self.syntax.name.span)
            leaves = sum(isinstance(part, Leaf) for p in parameters for part in parts(p.type))
            limits.EXTERN_VALUES.check(leaves, self.syntax.name.span)
            if "." not in self.syntax.extern or not all(part.isidentifier() for part in self.syntax.extern.split(".")):
                raise error(
                    "E0204", f'"{self.syntax.extern}" is not like "package.module.function"', self.syntax.name.span
                )
        return tree.Signature(tuple(parameters), generics, result), axes

    def resolve_result(self, axes: Mapping[str, Axis], dtypes: Mapping[str, DType]) -> Type:
        result: Type = NOTHING
        if written := self.syntax.result:
            result = Annotations(self.module, dict(axes), dtypes, fresh=lambda name: Symbol(name, Origin.FRESH)).type(
                written
            )
            limits.check_lists(result, "returned", written.span)
            for part in (part for part in parts(result) if isinstance(part, ListType)):
                if fresh := [x for x in symbols_in(part) if x.origin is Origin.FRESH]:
                    raise error("E0306", f"a list cannot have a size such as `{Size.of(fresh[0])}`", written.span)
            domains = [
                p.domain.size for p in parts(result) if isinstance(p, TensorType) and isinstance(p.domain, Index)
            ]
            used = [*symbols_in(result), *(symbol for size in domains for symbol in size.symbols())]
            _check_readable([result], [x for x in used if x.origin is Origin.FRESH], written.span, "the result")
        return result

    def tile_size(self, node: s.Node) -> int:
        if (size := Annotations(self.module).size(node).constant or 0) < 1:
            raise error("E0504", "a tile's size is a positive constant", node.span)
        return size

    def instance(self, dtypes: tuple[DType, ...]) -> tree.Function:
        if dtypes not in self._instances:
            self._instances[dtypes] = self._check_body(self, dtypes)
        return self._instances[dtypes]


def _check_readable(types: Sequence[Type], symbols: Sequence[Symbol], span: Span, where: str) -> None:
    readable = {found[0] for type_ in types for size in sizes_in(type_) if (found := solvable(size, symbols))}
    for symbol in symbols:
        if symbol not in readable:
            note = f"some axis must be `{symbol.name}`, or `a*{symbol.name} + c` with constant `a` and `c`"
            raise error("E0413", f"`{Size.of(symbol)}` cannot be read from {where}", span, note=note)


def read_schedule(schedule: s.Call) -> tuple[list[s.Name], list[tuple[s.Name, s.Node]]]:
    """Returns the axes to run in parallel, and the tile size that is asked of each axis."""
    parallel, tiles = list[s.Name](), list[tuple[s.Name, s.Node]]()
    for setting in schedule.arguments:
        items = setting.value.items if isinstance(setting.value, s.Tuple) else (setting.value,)
        match setting:
            case s.Argument(s.Name(_, "parallel")) if all(isinstance(item, s.Name) for item in items):
                parallel += [item for item in items if isinstance(item, s.Name)]
            case s.Argument(s.Name(_, "tile"), s.Call(_, s.Name(_, "tile"), arguments)):
                tiles += [(argument.keyword, argument.value) for argument in arguments if argument.keyword]
            case _:
                raise error("E0504", "expected `parallel=M` or `tile=(M=64, N=128)`", setting.value.span)
    return parallel, tiles
