"""Joins the front end to the lowering for StableHLO, as `compiler.py` does for native code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.context import session
from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.types import DTYPES, DType, TensorType
from shapescript.frontend.diagnostics import CompileError
from shapescript.frontend.diagnostics.inexpressible import inexpressible
from shapescript.frontend.emit import to_ss
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.program import DefineError, Module
from shapescript.frontend.typed.types import Leaf, ListType, StructType, Type, map_sizes, parts
from shapescript.lowering.errors import Inexpressible, blamed
from shapescript.lowering.stablehlo import entry
from shapescript.lowering.stablehlo.entry import HloArgument, HloOptions
from shapescript.samples import instances


@contextmanager
def reporting(module: Module, function: str) -> Iterator[None]:
    """Turns what the lowering refuses into a coded error at its line."""
    try:
        yield
    except Inexpressible as error:
        sources = (each.source for each in module.program.modules.values())
        raise inexpressible(error.cause, error.where, function, error.names, sources) from None


def build(function: Definition, dtypes: tuple[DType, ...]) -> ir.Module:
    """The function in the `ss` dialect, with the new values of its `mut` arguments as further results."""
    with blamed(function.name, "to_ss"):
        module = to_ss.build(function, dtypes, function.name)
        entry.make_pure(module)
    return module


def _leaf_count(type_: Type) -> int:
    return sum(isinstance(part, Leaf) for part in parts(type_))


def _arguments(function: Definition, dtypes: tuple[DType, ...], symbols: Mapping[Symbol, Size]) -> list[HloArgument]:
    """`symbols` gives each generic size as the `ss` function has it."""
    signature, found, number = function.signature(dtypes), list[HloArgument](), 0

    def add(type_: Type, path: str, leaf: int, where: str) -> None:
        if isinstance(type_, TensorType) and not all(0 <= (x.literal or 0) < 2**62 for x in type_.shape):
            raise DefineError(f"these sizes give `{path}` of `{function.name}` the shape {list(type_.shape)}")
        if isinstance(type_, Leaf):
            found.append(HloArgument(leaf, type_, path, where, f"argument `{path}` of `{function.name}`"))
        elif isinstance(type_, ListType):
            if type_.length.literal is None:
                raise Inexpressible("list", where, [path])
            for i in range(type_.length.literal):
                add(type_.element, f"{path}[{i}]", leaf, where)
        else:
            for i, member in enumerate(type_.members):
                add(
                    member,
                    f"{path}.{type_.fields[i]}" if isinstance(type_, StructType) else f"{path}[{i}]",
                    leaf,
                    where,
                )
                leaf += _leaf_count(member)

    for p in signature.parameters:
        add(map_sizes(p.type, lambda size: size.substitute(symbols).concrete()), p.name, number, str(p.span))
        number += _leaf_count(p.type)
    return found + [HloArgument(number, TensorType(DType.I64, ()), "seed")] * function.is_random


def own_functions(module: Module) -> dict[str, Definition]:
    """All but the declarations of externs."""
    return {name: function for name, function in module.functions.items() if function.extern is None}


def generic_names(functions: Mapping[str, Definition]) -> set[str]:
    return {symbol.name for function in functions.values() for symbol in function.signature(None).generics}


def _add(
    into: ir.Module,
    function: Definition,
    dtypes: tuple[DType, ...],
    name: str,
    value_checks: bool,
    fixed: Mapping[str, int],
) -> None:
    built = build(function, dtypes)
    pairs = list(zip(function.signature(dtypes).generics, entry.generics(built), strict=True))
    arguments = _arguments(function, dtypes, {theirs: Size.of(fixed.get(theirs.name, ours)) for theirs, ours in pairs})
    known = {ours: fixed[theirs.name] for theirs, ours in pairs if theirs.name in fixed}
    entry.add_function(into, built, name, arguments, HloOptions(value_checks, known))


def export(
    module: Module,
    functions: Mapping[str, Definition],
    value_checks: bool,
    is_portable: bool,
    fixed: Mapping[str, int] | None = None,
) -> bytes:
    """Gives one StableHLO module with these functions of a file, as text or in the portable form.

    `fixed` gives some generic sizes their values, by name. A function that is built for several dtypes has them after
    its name. The error lists every function that is refused.
    """
    with session():
        lowered, refusals = ir.Module.create(ir.Location.file(module.source.path, 1, 1)), []
        for name, function in functions.items():
            choices = instances(function, module.program.defines)
            try:
                for choice in choices:
                    title = "_".join([name, *choice]) if choices[1:] else name
                    if title != name and title in functions:
                        raise DefineError(
                            f"`{name}` for {', '.join(choice)} would have the name of the function `{title}`"
                        )
                    with reporting(module, name):
                        _add(lowered, function, tuple(DTYPES[x] for x in choice), title, value_checks, fixed or {})
            except CompileError as error:
                refusals += error.diagnostics
        if refusals:
            raise CompileError(refusals)
        entry.finish(lowered)
        return entry.serialise(lowered) if is_portable else f"{mlir.print_module(lowered)}\n".encode()
