"""A function's signature and body.

A dtype-generic function is checked at each dtype that it admits, so no type rule has to reason about
a dtype that it does not know. Sizes stay symbolic throughout.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from shapescript.dialect.sizes import Origin, Size, Symbol
from shapescript.dialect.types import BLOCK, Axis, DType, Index, Kind, ScalarType, TensorType
from shapescript.frontend.check import statements
from shapescript.frontend.check.claims import check_domain
from shapescript.frontend.diagnostics import Diagnostic, Failure, error, limits, unknown
from shapescript.frontend.items.annotations import Annotations, check_distinct, check_not_reserved
from shapescript.frontend.items.constants import evaluate_constant
from shapescript.frontend.rules.matching import members, solvable
from shapescript.frontend.rules.operations import literal
from shapescript.frontend.rules.scope import Scope, Unusable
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
    parts,
    show,
    sizes_in,
    symbols_in,
)

if TYPE_CHECKING:
    from shapescript.frontend.program import Module

_FLOATS = (DType.F32, DType.F64, DType.F16, DType.BF16)
_INTS = (DType.I64, DType.I32, DType.I16, DType.I8, DType.U8)
_ADMITTED = {None: _FLOATS + _INTS, "float": _FLOATS, "int": _INTS}


def _check_mutable(path: str, type_: Type, span: Span) -> None:
    if isinstance(type_, StructType):
        for name, member in zip(type_.fields, type_.members, strict=True):
            _check_mutable(f"{path}.{name}", member, span)
    elif not isinstance(type_, TensorType):
        if isinstance(type_, ListType):
            kind, help = "a list", "give each tensor a first axis in the list's place, and index that"
        elif isinstance(type_, TupleType):
            kind, help = "a tuple", "make it a struct"
        else:
            kind, help = "a number", "keep it in a tensor with no axes, such as `[]` or `i64[]`"
        note = f"`{path}` is {kind}, `{show(type_)}`"
        raise error("E0503", f"{kind} cannot be `mut`, nor can a struct that holds one", span, note=note, help=help)


class Definition:
    def __init__(self, module: Module, syntax: s.Function) -> None:
        self.module, self.syntax, self.name = module, syntax, syntax.name.text
        self.callees: dict[Definition, Span] = {}
        self.size_parameters = [p.name.text for p in syntax.parameters if p.type and p.type.span.text == "size"]
        self.variables: dict[str, tuple[DType, ...]] = {}
        self._signatures: dict[tuple[DType, ...], tuple[tree.Signature, dict[str, Axis]]] = {}
        self._instances: dict[tuple[DType, ...], tree.Function] = {}
        self._doubtful: set[str] = set()  # names that the wrong parts of the signature may have meant to bind

    @property
    def default_dtypes(self) -> tuple[DType, ...]:
        return tuple(dtypes[0] for dtypes in self.variables.values())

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

    def report(self, diagnostic: Diagnostic | None, dtypes: Mapping[str, DType]) -> None:
        if diagnostic and diagnostic.span.text in self._doubtful:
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

    def _parameter(self, annotations: Annotations, node: s.Parameter) -> tree.Parameter:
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
            type_ = ScalarType(
                Kind.BOOL if isinstance(default, bool) else Kind.INT if isinstance(default, int) else Kind.FLOAT
            )
        else:
            raise error(
                "E0306", f"`{name}` needs a type", span, help=f"write it like `{name}: [b n]` or `{name}: float`"
            )
        if node.default and default is not None:
            default = float(default) if type_ == ScalarType(Kind.FLOAT) and not isinstance(default, bool) else default
            found = literal(default, node.default.span).type
            assert isinstance(found, ScalarType)
            if (
                not isinstance(type_, ScalarType)
                or found.kind is not type_.kind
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
                parameters.append(self._parameter(annotations, node))
        if len(parameters) < len(self.syntax.parameters):
            raise Failure
        for name, _ in self.syntax.variables:
            if not any(p.variable == name.text for p in parameters):
                raise error("E0306", f"no parameter has the dtype `{name.text}`", name.span)
        axes = annotations.axes
        generics = tuple(dict.fromkeys(symbol for axis in axes.values() for symbol in axis.size.symbols()))
        _check_readable([p.type for p in parameters], generics, self.syntax.name.span, "the arguments")
        if self.syntax.extern is not None:
            if BLOCK in generics or any(holds_list(p.type) for p in parameters):
                raise error("E0306", "an `extern` cannot take `...` or a list", self.syntax.name.span)
            leaves = sum(isinstance(part, Leaf) for p in parameters for part in parts(p.type))
            limits.EXTERN_VALUES.check(leaves, self.syntax.name.span)
            if "." not in self.syntax.extern or not all(part.isidentifier() for part in self.syntax.extern.split(".")):
                raise error(
                    "E0204", f'"{self.syntax.extern}" is not like "package.module.function"', self.syntax.name.span
                )
        return tree.Signature(tuple(parameters), generics, self._result(axes, dtypes)), axes

    def _result(self, axes: Mapping[str, Axis], dtypes: Mapping[str, DType]) -> Type:
        result: Type = NOTHING
        if written := self.syntax.result:
            result = Annotations(self.module, dict(axes), dtypes, fresh=lambda name: Symbol(name, Origin.FRESH)).type(
                written
            )
            if holds_list(result):
                raise error("E0306", "a result cannot hold a list", written.span)
            domains = [
                p.domain.size for p in parts(result) if isinstance(p, TensorType) and isinstance(p.domain, Index)
            ]
            used = [*symbols_in(result), *(symbol for size in domains for symbol in size.symbols())]
            _check_readable([result], [x for x in used if x.origin is Origin.FRESH], written.span, "the result")
        return result

    def check_despite_signature(self) -> None:
        """Reports the body's own errors. Nothing is said of a name that the signature's errors leave in doubt."""
        dtypes = dict(zip(self.variables, self.default_dtypes, strict=True))
        annotations, known = Annotations(self.module, dtypes=dtypes, invents=True), dict[str, Type]()
        for node in self.syntax.parameters:
            with contextlib.suppress(Failure):  # It has been reported.
                known[node.name.text] = self._parameter(annotations, node).type
        wrong = [p for p in self.syntax.parameters if p.name.text not in known]
        axes = annotations.axes
        if wrong or isinstance(self.syntax.result, s.Unparsed):
            axes["..."] = Axis(Size.of(BLOCK))
        scope, result = Scope(self, dtypes, axes), None

        def doubt(*nodes: object) -> None:
            names = {node.text for node in s.walk(nodes) if isinstance(node, s.Name)}
            names.update(*(node.names for node in nodes if isinstance(node, s.Unparsed)))
            self._doubtful |= names - {*axes, *known, *dtypes, *self.module.items}

        doubt(wrong, self.syntax.variables)
        try:
            result = None if isinstance(self.syntax.result, s.Unparsed) else self._result(axes, dtypes)
        except Failure as failure:
            self.report(failure.diagnostic, dtypes)
        doubt(self.syntax.result if result is None else ())
        scope.locals = {name: type_ for name, type_ in known.items() if name not in self.size_parameters}
        scope.locals |= dict.fromkeys([*self._doubtful, *(p.name.text for p in wrong)], Unusable())
        for p in self.syntax.parameters:
            if p.name.text in known:
                scope.observe(p.name.span, known[p.name.text])
        statements.StatementChecker(scope, result).block(self.syntax.body)

    def tile_size(self, node: s.Node) -> int:
        if (size := Annotations(self.module).size(node).constant or 0) < 1:
            raise error("E0504", "a tile's size is a positive constant", node.span)
        return size

    def instance(self, dtypes: tuple[DType, ...]) -> tree.Function:
        if dtypes not in self._instances:
            self._instances[dtypes] = self._check_body(dtypes)
        return self._instances[dtypes]

    def _check_body(self, dtypes: tuple[DType, ...]) -> tree.Function:
        signature, syntax = self.signature(dtypes), self.syntax
        scope = Scope(self, dict(zip(self.variables, dtypes, strict=True)), dict(self._signatures[dtypes][1]))
        scope.locals = {p.name: p.type for p in signature.parameters if p.name not in self.size_parameters}
        scope.mutable = {p.name: p.type for p in signature.parameters if p.mutable}
        with scope.block("entry") as entry:
            for p in signature.parameters:
                scope.observe(p.span, p.type)
                check_domains(
                    scope, tree.Local(p.type, p.span, p.name), f"argument `{p.name}", f"` of `{self.name}` should be"
                )
        if syntax.extern is None:
            checker = statements.StatementChecker(scope, signature.result)
            if checker.block(syntax.body) and not checker.is_spoilt:
                if syntax.result:
                    message = f"`{self.name}` can end without returning `{show(signature.result)}`"
                    scope.report(Diagnostic("E0502", message, syntax.name.span, help="end it with `return`"))
                scope.emit(tree.Return(tree.Group(NOTHING, syntax.span, ())))
        else:
            # An extern's body is what follows the Python call: the checks on what it returned, `%result`.
            result = tree.Local(signature.result, syntax.name.span, "%result")
            check_domains(scope, result, f"the result of `{self.name}", "` should be")
            scope.emit(tree.Return(result))
        if syntax.schedule:
            _check_schedule(scope, syntax.schedule)
        return tree.Function(signature, tuple(entry), tuple(scope.statements))


def _check_readable(types: Sequence[Type], symbols: Sequence[Symbol], span: Span, where: str) -> None:
    readable = {found[0] for type_ in types for size in sizes_in(type_) if (found := solvable(size, symbols))}
    for symbol in symbols:
        if symbol not in readable:
            note = f"some axis must be `{symbol.name}`, or `a*{symbol.name} + c` with constant `a` and `c`"
            raise error("E0413", f"`{Size.of(symbol)}` cannot be read from {where}", span, note=note)


def check_domains(scope: Scope, value: tree.Expr, path: str, suffix: str, *counters: Size) -> None:
    """Checks every domain in a value that comes from Python."""
    type_ = value.type
    if not any(isinstance(part, TensorType) and part.domain for part in parts(type_)):
        return
    if isinstance(type_, TensorType) and type_.domain:
        check_domain(scope, value, type_.domain, value.span, path + suffix, *counters)
    elif isinstance(type_, ListType):
        counter = scope.symbol("i", Origin.LOOP, type_.length)
        with scope.block("for") as body:
            element = tree.Element(type_.element, value.span, value, Size.of(counter))
            check_domains(scope, element, f"{path}[{{{len(counters)}}}]", suffix, *counters, Size.of(counter))
        scope.emit(tree.For(value.span, counter, type_.length, {}, tuple(body)))
    else:
        for i, member in enumerate(members(scope, value)):
            step = f".{type_.fields[i]}" if isinstance(type_, StructType) else f"[{i}]"
            check_domains(scope, member, path + step, suffix, *counters)


def read_schedule(schedule: s.Call) -> tuple[list[s.Name], list[tuple[s.Name, s.Node]]]:
    """The axes to run in parallel, and the tile size asked of each axis."""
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


def _check_schedule(scope: Scope, schedule: s.Call) -> None:
    parallel, tiles = read_schedule(schedule)
    for name in (*parallel, *(name for name, _ in tiles)):
        if name.text not in scope.axis_names and not isinstance(scope.module.lookup(name), Size):
            raise unknown("E0504", f"`{scope.function.name}` has no axis `{name.text}`", name.span, scope.axis_names)
    for _, node in tiles:
        scope.function.tile_size(node)
