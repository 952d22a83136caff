"""Makes a StableHLO function of an `ss` function, and gives a module of those its portable form.

The function takes the leaves of the arguments in order, without the lengths of lists. It gives the leaves of the
result, then the new value of each leaf of a `mut` argument, and then the state of its checks if any can fail.
"""

from __future__ import annotations

import importlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.attributes import to_attribute
from shapescript.dialect.autodiff.functions import generics_of
from shapescript.dialect.autodiff.marks import erase_marks
from shapescript.dialect.sizes import ZERO, Size, Symbol, product
from shapescript.dialect.transforms.comprehensions import batch_comprehensions
from shapescript.dialect.transforms.masking import mask_reductions
from shapescript.dialect.types import DType, ScalarType, TensorType
from shapescript.lowering.errors import Inexpressible, blamed
from shapescript.lowering.stablehlo.bounds import NO_LIMIT
from shapescript.lowering.stablehlo.builder import HloBuilder, HloValue, tensor_type
from shapescript.lowering.stablehlo.checks import Doomed, KnownFailure, Status
from shapescript.lowering.stablehlo.from_ss import BodyLowering, position_of

VERSION = "1.0.0"  # of StableHLO, for the portable form. Every later release reads it.
_PASSES = [erase_marks, batch_comprehensions, mlir.clean, mask_reductions, mlir.clean]
_bindings: Any = importlib.import_module("torch_mlir._mlir_libs._stablehlo")  # The wheel has no types for these.


class HloArgument(NamedTuple):
    leaf: int  # The elements of a list share their leaves' numbers.
    type: TensorType | ScalarType  # Its sizes are in the symbols that `generics` gives.
    name: str = ""
    where: str = ""
    subject: str = ""  # what a message calls it


@dataclass
class HloOptions:
    value_checks: bool = True
    known: dict[Symbol, int] = field(default_factory=dict)  # the generics whose values are given now
    # The caller is code of ours. It has checked the `known` sizes, and cannot make any other a constant. It is always
    # given the state of the checks, with the values for the message.
    is_for_host: bool = False
    # The function adds its checks to this list, which several may share.
    sites: list[dict[str, Any]] = field(default_factory=list)


class HloFunction(NamedTuple):
    results: list[TensorType]  # without the state of the checks
    can_fail: bool
    failure: KnownFailure | None


def generics(module: ir.Module) -> list[Symbol]:
    """The symbols of an `ss` function's generic sizes, in the signature's order."""
    return list(map(ops.symbol_of, generics_of(mlir.functions(module)[0])))


def make_pure(module: ir.Module) -> None:
    """Turns each store to a `mut` argument into a result. Refuses a function that StableHLO cannot express at any sizes."""
    (function,) = mlir.functions(module)
    inside, end = list(mlir.walk(function)), mlir.terminator(mlir.body(function))
    for op in inside:
        if op.name == "ss.extern":
            raise Inexpressible("extern", position_of(op), [json.loads(mlir.text(op, "callee"))["name"]])
        if op.name == "ss.report":
            raise Inexpressible("print", position_of(op))
    stores = [op for op in inside if op.name == "ss.store"]
    results = [*end.operands, *(op.operands[0] for op in stores)]
    types = (ops.from_mlir(value.type) for value in results)
    shown = {x for type_ in types if isinstance(type_, TensorType) for size in type_.shape for x in size.symbols()}
    for op in inside:
        if "symbol" in op.attributes and ops.symbol_of(op) in shown - set(generics(module)):
            is_compaction = op.name == "ss.compact"
            raise Inexpressible("hits" if is_compaction else "result", position_of(op if is_compaction else function))
    for op in (*stores, end):
        op.erase()
    with function.location:
        mlir.finish_function(function, results)


def _prepared(module: ir.Module) -> ir.Module:
    """The passes work on a copy, as the module may yet be differentiated."""
    copy = ir.Module.create()
    with ir.InsertionPoint(copy.body):
        name = mlir.function_name(mlir.functions(module)[0].operation.clone())
    for step in _PASSES:
        with blamed(name, step.__name__):
            step(copy)
    return copy


def _read_generic(symbol: Symbol, arguments: Sequence[HloValue]) -> HloValue | None:
    """Reads a generic size from an axis of the form `factor * generic + offset`."""
    for x in arguments:
        for axis, size in enumerate(x.shape):
            if size.symbols() == [symbol] and (found := size.linear(symbol)) and found[0].literal:
                length = x.h.op("get_dimension_size", DType.I32, (), [x], dimension=axis).to(DType.I64)
                return length if size.atom else ((length - found[1]) / found[0]).map("maximum", 0)
    return None


def _start(
    h: HloBuilder,
    function: ir.OpView,
    arguments: Sequence[HloArgument],
    values: Sequence[HloValue],
    options: HloOptions,
    shaping: Collection[str],
) -> BodyLowering:
    """Finds the generic sizes. One that only a `size` parameter gives varies, unless it is among `shaping`."""
    leaves: dict[int, list[HloValue]] = {}
    body = BodyLowering(h, Status(h, options.sites, options.is_for_host), leaves)
    given = {x.type.size: value for x, value in zip(arguments, values, strict=True) if isinstance(x.type, ScalarType)}
    for op in generics_of(function):
        if (symbol := ops.symbol_of(op)) in options.known:
            body.fixed[symbol] = Size.of(options.known[symbol])
        elif (value := _read_generic(symbol, values)) is not None:
            h.symbols[symbol] = value
        elif Size.of(symbol) not in given:
            body.fixed[symbol] = ZERO  # Only the elements of an empty list could have shown it.
        elif symbol.name in shaping:
            h.symbols[symbol] = given[Size.of(symbol)]
        else:
            body.define(symbol, given[Size.of(symbol)], None)
        body.values[op.results[0]] = h.size(body.size(Size.of(symbol)))
    body.values[mlir.body(function).arguments[0]] = h.constant(options.value_checks, DType.BOOL)
    for argument, value in zip(arguments, values, strict=True):
        if isinstance(argument.type, ScalarType) and argument.type.size is not None:
            size = h.size(body.size(argument.type.size))
            if size.known is None or not options.is_for_host:
                _check_size(body.status, argument, value, size)
            value = size
        leaves.setdefault(argument.leaf, []).append(value)
    return body


def _check_size(status: Status, argument: HloArgument, value: HloValue, size: HloValue) -> None:
    """A `size` parameter is a value, so the function's type cannot say what it must be."""
    is_source = value.ir == size.ir
    message = f"{argument.subject} should be {'a size, so at least 0' if is_source else '{1}'}, got {{0}}"
    site = json.dumps({"error": "ShapeError", "where": argument.where, "message": message})
    status.claim(value >= 0 if is_source else value.equals(size), [value, size], site)


def _emit(
    function: ir.OpView, name: str, arguments: Sequence[HloArgument], options: HloOptions, shaping: Collection[str]
) -> tuple[ir.OpView, HloFunction]:
    """Leaves no function behind if it fails."""
    h, block = HloBuilder(_bindings), mlir.body(function)
    types = [(x.type.dtype, x.type.shape if isinstance(x.type, TensorType) else ()) for x in arguments]
    new = mlir.new_function(name, [tensor_type(*type_) for type_ in types])
    try:
        with ir.InsertionPoint(mlir.body(new)):
            values = [HloValue(h, x, *type_) for x, type_ in zip(mlir.body(new).arguments, types, strict=True)]
            body = _start(h, function, arguments, values, options, shaping)
            sizes_shown = [size for value in mlir.yielded(block) for size in body.lengths(value)]
            sizes_shown += [size for _, shape in types for size in shape]
            if varying := {x.name for size in sizes_shown for x in size.symbols() if x in h.bounds.limits}:
                raise Inexpressible("unbounded", position_of(function), varying)
            try:
                results = body.run(list(block.operations)[len(block.arguments) - 1 :])
            except Doomed:
                # The check may be that a result is too large, and XLA aborts on such a shape.
                results = [
                    h.zeros(x.dtype, [ZERO] * x.rank) if (product(x.shape).literal or 0) >= NO_LIMIT else x
                    for x in body.stand_ins(mlir.yielded(block))
                ]
    except BaseException:
        new.erase()
        raise
    status = body.status
    mlir.finish_function(new, [x.ir for x in (*results, *status.state * (status.can_fail or options.is_for_host))])
    return new, HloFunction([TensorType.of(x.dtype, x.shape) for x in results], status.can_fail, status.failure)


def add_function(
    into: ir.Module, module: ir.Module, name: str, arguments: Sequence[HloArgument], options: HloOptions
) -> HloFunction:
    """Lowers the function of an `ss` module that `make_pure` has been through.

    A `size` parameter that a shape cannot do without becomes a fixed size, which XLA needs to be a constant.
    """
    _bindings.register_dialect(into.context)
    prepared, shaping = _prepared(module), set[str]()
    (function,) = mlir.functions(prepared)
    scalars = (x.type.size for x in arguments if isinstance(x.type, ScalarType) and not options.is_for_host)
    parameters = {symbol.name for size in scalars if size is not None for symbol in size.symbols()}
    while True:
        try:
            with blamed(name, "lower_to_stablehlo"), ir.InsertionPoint(into.body), function.location:
                new, made = _emit(function, name, arguments, options, shaping)
                new.operation.verify()
            break
        except Inexpressible as error:
            if not (more := parameters.intersection(error.names) - shaping):
                raise
            shaping |= more
    if any(x.name for x in arguments):
        new.attributes["arg_attrs"] = to_attribute([{"ss.name": x.name} for x in arguments])
    if made.can_fail and not options.is_for_host:
        described = [{key: site[key] for key in ("error", "where", "message")} for site in options.sites]
        new.attributes["ss.checks"] = to_attribute(described)
    return made


def finish(module: ir.Module) -> ir.Module:
    """Merges repeated ops, and erases unused ones."""
    for function in mlir.functions(module):
        mlir.erase_dead_ops(mlir.body(function))
    mlir.run_passes(module, "cse")
    return module


def serialise(module: ir.Module) -> bytes:
    """Gives the portable form. This uses up the module."""
    return bytes(_bindings.serialize_portable_artifact(module, VERSION))
