"""Describes a module's interface as JSON, for the runtime, which checks calls without the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shapescript.dialect.sizes import Call, Origin, Size, Symbol
from shapescript.dialect.types import DType, Range, ScalarType, TensorType
from shapescript.frontend.items.annotations import Struct
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.program import Module
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.types import (
    Leaf,
    ListType,
    StructType,
    TupleType,
    Type,
    map_sizes,
    show,
    show_shape,
    solvable,
    symbols_in,
)

Json = dict[str, Any]
Postfix = list[int | str | list[str]]


def _postfix(size: Size) -> Postfix:
    """Writes a size in reverse Polish notation: numbers, symbols (each in a list of its own) and binary operators.

    Pickled functions and exported programs hold a digest of these very tokens, so even a factor of 1 must stay.
    """
    tokens: Postfix = []
    for i, (monomial, factor) in enumerate(size.terms):
        tokens.append(int(factor))
        for atom, power in monomial:
            operand: Postfix = (
                [*_postfix(atom.left), *_postfix(atom.right), atom.function]
                if isinstance(atom, Call)
                else [[atom.name]]
            )
            tokens += [*operand, "*"] * power
        tokens += ["+"] * (i > 0)
    return tokens or [0]


def _size(size: Size) -> Json:
    size = size.concrete()
    described: Json = {"value": _postfix(size)}
    if found := solvable(size, size.symbols()):
        described["solves"] = [found[0].name, found[1].literal, found[2].literal]
    return described


def describe_type(type_: Type, is_result: bool = False) -> Json:
    """Describes a type. A list in a result has a constant length, and is described as a tuple with a flag."""
    match type_:
        case TensorType(dtype, axes):
            described = ["..." if axis.is_block else _size(axis.size) for axis in axes]
            return {
                "kind": "tensor",
                "dtype": str(dtype),
                "axes": described,
                "shape": show_shape(axes),
                "text": show(type_),
            }
        case ScalarType(_, Size() as size):
            return {"kind": "size", "size": _size(size), "text": "size"}
        case StructType(name, _, _, fields, members, defaults):
            optional = {field: default for field, default in zip(fields, defaults, strict=True) if default is not None}
            return {
                "kind": "struct",
                "name": name,
                "fields": {field: describe_type(m, is_result) for field, m in zip(fields, members, strict=True)},
                "text": show(type_),
            } | ({"defaults": optional} if optional else {})
        case TupleType(members):
            return {"kind": "tuple", "members": [describe_type(m, is_result) for m in members], "text": show(type_)}
        case ListType() if is_result:
            return describe_type(TupleType(type_.members), is_result) | {"text": show(type_), "is_list": True}
        case ListType(element, length):
            return {"kind": "list", "element": describe_type(element), "length": _size(length), "text": show(type_)}
    return {"kind": str(type_), "text": str(type_)}


def _parameter(function: tree.Callee, parameter: tree.Parameter, position: int) -> Json:
    described = {"name": parameter.name, "where": str(parameter.span), "type": describe_type(parameter.type)}
    optional: Json = {
        "default": parameter.default,
        "mutable": parameter.mutable or None,
        "variable": parameter.variable,
    }
    if parameter.variable and not isinstance(parameter.type, TensorType):
        one, other = (
            s.parameters[position].type for s in (function.signature(), function.with_other_dtype(parameter.variable))
        )
        optional["variable_leaves"] = _differing(one, other, is_result=False)
    return described | {key: value for key, value in optional.items() if value is not None}


def _leaf_dtypes(type_: Type, is_result: bool) -> list[DType]:
    if isinstance(type_, Leaf):
        return [type_.dtype]
    members = (type_.element,) if isinstance(type_, ListType) and not is_result else type_.members
    return [dtype for member in members for dtype in _leaf_dtypes(member, is_result)]


def _differing(one: Type, other: Type, is_result: bool) -> list[int]:
    """Returns the positions of the leaves whose dtypes differ."""
    pairs = zip(_leaf_dtypes(one, is_result), _leaf_dtypes(other, is_result), strict=True)
    return [i for i, (a, b) in enumerate(pairs) if a is not b]


def _result_variables(function: tree.Callee) -> dict[str, str]:
    """Returns the dtype variable of each leaf of the result that has one, by the leaf's position."""
    return {
        str(i): name
        for name in function.variables
        for i in _differing(function.signature().result, function.with_other_dtype(name).result, is_result=True)
    }


def describe_function(function: tree.Callee, dtypes: tuple[DType, ...] | None = None) -> Json:
    signature = function.signature(dtypes)
    return {
        "name": function.name,
        "doc": function.doc,
        "where": str(function.span),
        "parameters": [_parameter(function, p, i) for i, p in enumerate(signature.parameters)],
        "generics": [symbol.name for symbol in signature.generics],
        "variables": {name: [str(dtype) for dtype in dtypes] for name, dtypes in function.variables.items()},
        "result": describe_type(signature.result, is_result=True),
        "result_variables": _result_variables(function),
    } | ({"random": True} if function.is_random else {})


def show_signature(function: Definition, dtypes: tuple[DType, ...]) -> str:
    signature = function.signature(dtypes)
    parameters = [
        f"{'mut ' * p.mutable}{p.name}: {describe_type(p.type)['text']}"
        + ("" if p.default is None else f" = {p.default}")
        for p in signature.parameters
    ]
    return f"{function.name}({', '.join(parameters)})" + (
        f" -> {show(signature.result)}" if function.syntax.result else ""
    )


def describe_extern(function: tree.Callee, dtypes: tuple[DType, ...]) -> Json:
    fresh = [symbol.name for symbol in symbols_in(function.signature(dtypes).result) if symbol.origin is Origin.FRESH]
    return describe_function(function, dtypes) | {"extern": function.extern, "fresh": fresh}


def describe_extras(
    function: Definition, dtypes: tuple[DType, ...], symbols: Sequence[Symbol], types: Sequence[Type]
) -> Json:
    """Describes the further arguments of a backward entry. `symbols` begins with those of the function's generics."""
    own = [symbol.name for symbol in function.signature(dtypes).generics]
    names = [*own, *(f"%{symbol.name}" for symbol in symbols[len(own) :])]
    renamed = {symbol: Size.of(Symbol(name)) for symbol, name in zip(symbols, names, strict=True)}
    arguments = [describe_type(map_sizes(type_, lambda size: size.substitute(renamed))) for type_ in types]
    return {"arguments": arguments, "generics": names}


def describe_values(module: Module) -> Json:
    """Describes the dims, constants, dtypes and structs that become attributes of the module."""
    values: Json = {}
    for name, entity in module.own().items():
        match entity:
            case Size():
                values[name] = entity.constant
            case bool() | int() | float():
                values[name] = entity
            case DType():
                values[name] = {"kind": "dtype", "dtype": str(entity)}
            case Struct(_, syntax):
                generic = entity.instantiate([Size.of(Symbol(p.text)) for p in syntax.parameters])
                values[name] = describe_type(generic) | {"doc": syntax.doc, "where": str(syntax.name.span)}
    return values


def describe_module(module: Module) -> Json:
    return {
        "path": module.source.path,
        "devices": list(module.devices),
        "sources": {each.source.path: each.source.text for each in module.program.modules.values()},
        "values": describe_values(module),
        "functions": {name: describe_function(function) for name, function in module.functions.items()},
    }


def describe_site(site: tree.Site, bounds: Range | tuple[Size, Size] | None = None) -> Json:
    """Describes a check. Its range is included so that a value just outside it can be shown with enough digits."""
    return site.to_json() | ({"bounds": [bounds.low, bounds.high]} if isinstance(bounds, Range) else {})


def describe_print(node: tree.Print) -> Json:
    """Each value has its kind. A tensor also has its dtype, and the name of each axis or None."""

    def passed(type_: Type) -> Json:
        if isinstance(type_, TensorType):
            names = ["..." if axis.is_block else axis.name for axis in type_.axes]
            return {"kind": "tensor", "dtype": str(type_.dtype), "axes": names}
        assert isinstance(type_, ScalarType)
        return {"kind": str(ScalarType(type_.kind))}

    values = [passed(value.type) for value in node.values]
    return {"report": "print", "where": str(node.span), "label": node.label, "values": values}
