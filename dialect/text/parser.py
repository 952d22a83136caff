"""Reads `ss` functions in the form that this package describes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.attributes import to_attribute
from shapescript.dialect.builder import Builder, make_attribute
from shapescript.dialect.sizes import Symbol

T = TypeVar("T")
_VALUE = r"%\w+|<[^>\n]+>|true\b|false\b|-?Infinity|NaN|-?\d[\d.e+-]*"
_AFFINE_MAP = r"\([^)]*\)(?:\[[^]]*\])? -> \(.*?\)(?=\}|, [a-z_]+ =)"
_POSITION = r'// (?:("(?:[^"\\]|\\.)*"):)?(\d+):(\d+)'


def parse_module(text: str) -> ir.Module:
    """Raises a `SyntaxError` for text that is not in the form, and an `MLIRError` for an op that does not verify."""
    module, parser = ir.Module.create(), _Parser(text)
    with ir.InsertionPoint(module.body):
        while parser.next_line("func"):
            parser.function()
    parser.expect(r"\s*\Z", "a function")
    module.operation.verify()
    mlir.run_passes(module, "cse")  # Each use of a size or a constant has made an op of its own.
    return module


def _split_axes(text: str) -> list[str]:
    axes, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == " " and not depth:
            axes.append("")
        else:
            axes[-1] += character
    return [re.sub(r"^([^(]+=)?\((.*)\)$", r"\1\2", axis) for axis in axes if axis]


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.at, self.g = text, 0, Builder()
        self.values: dict[str, ir.Value] = {}
        self.position = ("", 0, 0)

    def error(self, problem: str) -> SyntaxError:
        line = self.text.count("\n", 0, self.at) + 1
        return SyntaxError(f"line {line}: {problem}")

    def accept(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(f" *({pattern})").match(self.text, self.at)
        self.at = match.end() if match else self.at
        return match

    def expect(self, pattern: str, what: str = "") -> str:
        if match := self.accept(pattern):
            return match[1]
        raise self.error(f"expected {what or pattern.replace(chr(92), '')}")

    def next_line(self, start: str) -> bool:
        return bool(self.accept(rf"\s*{start}"))

    def listed(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def location(self) -> ir.Location:
        """Reads ahead to the comment at the end of this line."""
        if match := re.search(_POSITION + "$", self.text[self.at :].partition("\n")[0]):
            self.position = json.loads(match[1]) if match[1] else self.position[0], int(match[2]), int(match[3])
        return ir.Location.file(*self.position)

    def value(self) -> ir.Value:
        text = self.expect(_VALUE, "an operand")
        try:
            if text.startswith("%"):
                return self.values[text]
            made: ir.Value = self.g.value(sizes.parse(text[1:-1]) if text.startswith("<") else json.loads(text)).ir
        except KeyError as error:
            raise self.error(f"{text} is not defined") from error
        return made

    def operands(self) -> list[ir.Value]:
        return self.listed(self.value) if self.accept(f"(?={_VALUE})") else []

    def type(self) -> ir.Type:
        name = self.expect(r"\w+", "a type")
        if match := self.accept(r"\[([^]]*)\](?:<([^>]*)>)?"):
            return ops.tensor_of(name, _split_axes(match[2]), match[3] or "")
        return ir.Type.parse(name)

    def result_types(self) -> list[ir.Type]:
        return self.listed(self.type) if self.accept(":") else []

    def attribute(self) -> tuple[str, ir.Attribute]:
        name = self.expect(r"[\w.]+", "an attribute")
        if not self.accept("= "):
            return name, ir.UnitAttr.get()
        if match := self.accept(_AFFINE_MAP):
            return name, ir.Attribute.parse(f"affine_map<{match[1]}>")
        data, self.at = json.JSONDecoder().raw_decode(self.text, self.at)
        return name, to_attribute(data) if name == "ss.schedule" else make_attribute(data)

    def attributes(self) -> dict[str, Any]:
        if not self.accept(r"\{(?=\w)"):
            return {}
        found = dict(self.listed(self.attribute))
        self.expect(r"\}")
        return found

    def name_size(self, name: str, value: ir.Value) -> None:
        self.g.symbols[Symbol(name)] = self.g.create("ss.symbol", [ir.IndexType.get()], [value], symbol=name).result

    def function(self) -> None:
        self.g, self.values = Builder(), {}
        with self.location():
            name = self.expect(r"@[^(\n]+", "a name")[1:]
            checks, *generics = self.expect(r"\([^)]+\)", "parameters")[1:-1].split(", ")
            op = mlir.new_function(name, [ir.IntegerType.get_signless(1), *[ir.IndexType.get()] * len(generics)])
            for key, attribute in self.attributes().items():
                op.attributes[key] = attribute
            self.values[checks], *arguments = mlir.arguments(mlir.body(op))
            with ir.InsertionPoint(mlir.body(op)):
                for generic, argument in zip(generics, arguments, strict=True):
                    self.name_size(generic, argument)
                mlir.finish_function(op, self.block("return"))

    def block(self, terminator: str) -> list[ir.Value]:
        """Emits the ops between braces, and gives the operands of the last."""
        self.expect(r"\{")
        while self.accept(rf"(?:{_POSITION})?\s*") and not self.accept(rf"{terminator}\b"):
            with self.location():
                self.op()
        values = self.operands()
        self.expect(r"\s*\}", "}")
        return values

    def op(self) -> None:
        names = match[2].split(", ") if (match := self.accept(r"([%\w, ]+) = ")) else []
        name = self.expect(r"(?:ss|scf)\.\w+", "an op")
        symbol = {"symbol": names[0]} if names and not names[0].startswith("%") else {}
        op = self.loop() if name == "scf.for" else self.branch() if name == "scf.if" else self.plain(name, symbol)
        if len(names) != len(op.results):
            raise self.error(f"{name} has {len(op.results)} results")
        self.values.update(zip(names, op.results, strict=True))
        self.g.symbols |= {Symbol(own): op.results[0] for own in symbol.values()}

    def plain(self, name: str, symbol: dict[str, str]) -> ir.OpView:
        function = {"function": match[1]} if (match := self.accept(rf"(?!{_VALUE})[a-z]\w*")) else {}
        operands: list[Any] = self.operands()
        attributes, types = self.attributes(), [*[ir.IndexType.get()] * len(symbol), *self.result_types()]
        if name in ops.END_IN_SHAPE:
            operands += getattr(ops.from_mlir(types[0]), "shape", ())
        return self.g.create(name, types, operands, **attributes, **function, **symbol)

    def loop(self) -> ir.OpView:
        def carried() -> tuple[str, ir.Value]:
            name, _, start, _ = self.expect(r"%\w+", "a name"), self.expect("="), self.value(), self.expect(":")
            self.type()
            return name, start

        counter, _, bound, _ = self.expect(r"\w+", "a counter"), self.expect("< "), self.value(), self.expect(r"\(")
        starts = dict(self.listed(carried) if self.accept("(?=%)") else [])
        self.expect(r"\)")
        zero, one = (mlir.constant(n, ir.IndexType.get()) for n in (0, 1))
        op = mlir.new_for(zero, bound, one, list(starts.values()))
        for key, attribute in self.attributes().items():
            op.attributes[key] = attribute
        self.values.update(zip(starts, mlir.carried(op), strict=True))
        with ir.InsertionPoint(mlir.body(op)):
            self.name_size(counter, mlir.counter(op))
            mlir.yield_(self.block("yield"))
        return op

    def branch(self) -> ir.OpView:
        condition, attributes = self.value(), self.attributes()
        op = mlir.new_if(condition, self.result_types())
        for key, attribute in attributes.items():
            op.attributes[key] = attribute
        for block, start in zip(mlir.blocks(op), ("", "else"), strict=True):
            self.expect(start)
            with ir.InsertionPoint(block):
                mlir.yield_(self.block("yield"))
        return op
