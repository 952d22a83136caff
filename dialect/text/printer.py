"""Prints `ss` functions in the form that this package describes."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.attributes import from_attribute

_HOLD_JSON = ("leaf", "site", "callee")
_IMPLIED = ("operandSegmentSizes", "effects", "function", "symbol", "sym_name", "function_type")


def print_module(module: ir.Module) -> str:
    return "\n".join(_Printer().function(function) for function in mlir.functions(module))


def _axis(text: str) -> str:
    name, equals, size = text.rpartition("=")
    return f"{name}{equals}({size})" if " " in size else text


def _type(type_: ir.Type) -> str:
    if not isinstance(type_, ops.Tensor):
        return str(type_)
    dtype, axes, domain = (from_attribute(x.maybe_downcast()) for x in (type_.dtype, type_.axes, type_.domain))
    return f"{dtype}[{' '.join(map(_axis, axes))}]" + f"<{domain}>" * bool(domain)


def _attribute(name: str, attribute: ir.Attribute) -> str:
    match attribute:
        case ir.UnitAttr():
            return name
        case ir.AffineMapAttr():
            return f"{name} = {attribute.value}"
        case ir.DenseI64ArrayAttr():
            return f"{name} = {list(attribute)}"
    data = from_attribute(attribute)
    return f"{name} = {data if name in _HOLD_JSON else json.dumps(data)}"


def _attributes(op: ir.OpView) -> str:
    shown = [_attribute(name, op.attributes[name]) for name in op.attributes if name not in _IMPLIED]
    return f"{{{', '.join(shown)}}}" if shown else ""


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[ir.Value, str] = {}
        self.numbers = itertools.count()
        self.position = ("", 0, 0)

    def function(self, op: ir.OpView) -> str:
        checks, *generics = mlir.arguments(mlir.body(op))
        body = list(mlir.body(op).operations)
        self.names[checks] = "%checks"
        parameters = ", ".join(["%checks", *(self.define(symbol) for symbol in body[: len(generics)])])
        name = mlir.function_name(op)
        self.line(0, op, "func", f"@{name}({parameters})", _attributes(op), "{")
        self.block(body[len(generics) :], 1)
        return "\n".join([*self.lines, "}"])

    def line(self, depth: int, op: ir.OpView, *parts: str) -> None:
        text, at = "  " * depth + " ".join(filter(None, parts)), mlir.positions(op.location)
        if at and (new := at[0]) != self.position:
            file = f"{json.dumps(new[0], ensure_ascii=False)}:" * (new[0] != self.position[0])
            text, self.position = f"{text}  // {file}{new[1]}:{new[2]}", new
        self.lines.append(text)

    def fresh(self, value: ir.Value) -> str:
        return self.names.setdefault(value, f"%{next(self.numbers)}")

    def define(self, op: ir.OpView) -> str:
        """Names the results of an op. The first may be a size's symbol."""
        symbols = [mlir.text(op, "symbol")] if "symbol" in op.attributes else []
        self.names.update(zip(op.results, (f"<{symbol}>" for symbol in symbols), strict=False))
        return ", ".join([*symbols, *map(self.fresh, mlir.results(op)[len(symbols) :])])

    def operands(self, values: Iterable[ir.Value]) -> str:
        return ", ".join(self.names[value] for value in values)

    def block(self, body: Sequence[ir.OpView], depth: int) -> None:
        for op in body:
            if op.name == "ss.size":
                self.names[op.result] = f"<{mlir.text(op, 'expression')}>"
            elif op.name == "arith.constant":
                number = mlir.constant_value(op.result)
                is_size = isinstance(op.result.type, ir.IndexType)
                self.names[op.result] = f"<{number}>" if is_size else json.dumps(number)
            elif op.name in ("func.return", "scf.yield"):
                self.lines.append(f"{'  ' * depth}{op.name.partition('.')[2]} {self.operands(op.operands)}".rstrip())
            else:
                {"scf.for": self.loop, "scf.if": self.branch}.get(op.name, self.plain)(op, depth)

    def head(self, op: ir.OpView) -> str:
        return f"{self.define(op)} = {op.name}" if len(op.results) else op.name

    def result_types(self, op: ir.OpView) -> str:
        types = [_type(result.type) for result in mlir.results(op)["symbol" in op.attributes :]]
        return f": {', '.join(types)}" if types else ""

    def plain(self, op: ir.OpView, depth: int) -> None:
        operands = list(op.operands)
        if op.name in ops.END_IN_SHAPE and isinstance(op.result.type, ops.Tensor):
            del operands[len(operands) - ops.tensor_type(op.result).rank :]
        function = mlir.text(op, "function") if "function" in op.attributes else ""
        self.line(depth, op, self.head(op), function, self.operands(operands), _attributes(op), self.result_types(op))

    def loop(self, op: ir.OpView, depth: int) -> None:
        head, (counter, *body) = self.head(op), mlir.body(op).operations
        pairs = zip(mlir.carried(op), mlir.initial(op), strict=True)
        carried = ", ".join(f"{self.fresh(own)} = {self.names[start]} : {_type(own.type)}" for own, start in pairs)
        bound = f"{self.define(counter)} < {self.names[mlir.upper_bound(op)]}"
        self.line(depth, op, head, bound, f"({carried})", _attributes(op), "{")
        self.block(body, depth + 1)
        self.lines.append("  " * depth + "}")

    def branch(self, op: ir.OpView, depth: int) -> None:
        self.line(depth, op, self.head(op), self.operands(op.operands), _attributes(op), self.result_types(op), "{")
        for block, end in zip(mlir.blocks(op), ("} else {", "}"), strict=True):
            self.block(list(block.operations), depth + 1)
            self.lines.append("  " * depth + end)
