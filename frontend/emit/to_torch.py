"""Typed tree to readable PyTorch code, with the same checks as native code makes."""

from __future__ import annotations

import itertools
import keyword
import math
import pprint
import re
import unicodedata
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shapescript.dialect.recursion import deep_recursion
from shapescript.dialect.sizes import Dim, Size, Symbol
from shapescript.dialect.types import DType, Kind, Range, ScalarType
from shapescript.frontend.emit.interface import describe_extern, describe_module, describe_print, describe_site
from shapescript.frontend.emit.steps import steps_text, with_steps
from shapescript.frontend.program import Module
from shapescript.frontend.source import Span
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.types import ListType, symbols_in

_TAKEN = {
    "torch",
    "einops",
    "F",
    "_ss",
    "_module",
    "inf",
    "nan",
    "min",
    "max",
    "range",
    "int",
    "float",
    "bool",
    "__debug__",
}
_HEADER = '''"""Written by `shapescript build`. To change it, edit the `.ss` file."""

from math import inf, nan

import einops
import torch
import torch.nn.functional as F

from shapescript.runtime import eager as _ss
'''


class _Names:
    """Chooses Python names.

    Each thing gets the name it asks for, with underscores added if that is taken or a keyword.
    """

    def __init__(self, taken: set[str]) -> None:
        self.taken, self.given = set(taken), dict[Hashable, str]()

    def __call__(self, thing: Hashable, wish: str) -> str:
        if thing not in self.given:
            name = unicodedata.normalize("NFKC", re.sub(r"%(?=s)", "", wish).replace("%", "t").replace("...", "rest"))
            while name in self.taken or keyword.iskeyword(name):
                name += "_"
            self.taken.add(name)
            self.given[thing] = name
        return self.given[thing]


def _number(value: bool | int | float) -> str:
    return f"({value!r})" if math.copysign(1, value) < 0 else repr(value)


def _docstring(text: str) -> str:
    plain = all(c == "\n" or c.isprintable() for c in text) and "\\" not in text and '"' not in text
    return f'"""{text}"""'.replace("\n", "\n    ") if plain else repr(text)


def _bare(text: str) -> str:
    """Strips the parentheses around a whole expression, unless they make a tuple."""
    depths = list(itertools.accumulate((c in "([") - (c in ")]") for c in text))
    is_tuple = any(c == "," and depth == 1 for c, depth in zip(text, depths, strict=True))
    return text[1:-1] if text.startswith("(") and 0 not in depths[:-1] and not is_tuple and len(text) > 2 else text


class _FunctionWriter:
    def __init__(self, writer: _ModuleWriter) -> None:
        self.writer, self.names = writer, _Names(writer.names.taken)
        self.lines: list[str] = []
        self.indent = 1
        self.outputs: list[str] = []
        self.is_random = False
        self.counters: list[str] = []  # These are the counters of the loops around the current line.
        self.loops: list[tuple[str, Span]] = []  # This has those of them that a failed check names, with their places.

    def line(self, text: str) -> None:
        self.lines.append("    " * self.indent + text)

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        before, self.indent = len(self.lines), self.indent + 1
        yield
        if len(self.lines) == before:
            self.line("pass")
        self.indent -= 1

    def local(self, name: str) -> str:
        return self.names(name, name)

    def atom(self, atom: Symbol | Dim) -> str:
        return (
            self.names(atom, atom.name) if isinstance(atom, Symbol) else self.writer.dims.get(atom) or str(atom.value)
        )

    def size(self, size: Size) -> str:
        text = size.format(self.atom)
        text = size.concrete().format(self.atom) if " / " in text else text
        return text if text.isidentifier() or text.isdecimal() else f"({text})"

    def option(self, value: Any) -> Any:
        """Returns an operation's option, with its sizes and dtypes written as Python text."""
        if isinstance(value, tuple):
            return _Tuple(self.option(item) for item in value)
        return (
            self.size(value)
            if isinstance(value, Size)
            else f"torch.{value.torch_name}"
            if isinstance(value, DType)
            else value
        )

    def expression(self, expr: tree.Expr) -> str:
        match expr:
            case tree.Literal():
                return _number(expr.value)
            case tree.SizeValue():
                return self.size(expr.size)
            case tree.Local():
                return self.local(expr.name)
            case tree.Seed():
                return self.local("%seed")
            case tree.Stream():
                return f"_ss.stream({', '.join([self.local('%stream'), *self.counters, str(expr.number)])})"
            case tree.Aggregate(ListType()):
                return f"[{', '.join(_bare(self.expression(member)) for member in expr.members)}]"
            case tree.WithElement(_, _, whole, position, element):
                arguments = self.expression(whole), _bare(self.size(position)), self.expression(element)
                return f"_ss.replaced({', '.join(arguments)})"
            case tree.Aggregate():
                return str(_Tuple(map(self.expression, expr.members)))
            case tree.Member():
                return f"{self.expression(expr.value)}[{expr.position}]"
            case tree.Element():
                return f"{self.expression(expr.value)}[{_bare(self.size(expr.position))}]"
        assert isinstance(expr, tree.Apply)
        operands, spelling = [self.expression(operand) for operand in expr.operands], expr.operation.torch
        options = {key: self.option(value) for key, value in expr.options.items()}
        if not isinstance(spelling, str):
            text = spelling(*operands, **options)
        elif not (
            isinstance(expr.type, ScalarType)
            and operands
            and all(isinstance(o.type, ScalarType) for o in expr.operands)
        ):
            text = spelling.format(*operands, **options)
        elif expr.operation.on_numbers:
            text = expr.operation.on_numbers.format(*operands, **options)
            text = f"_ss.wrapped({_bare(text)})" if expr.type.kind is Kind.INT else text
        else:
            text = spelling.format(*(f"_ss.number({operand})" for operand in operands), **options) + ".item()"
        if len(text) < 100:
            return text
        name = self.names(
            object(), f"part{len(self.lines)}"
        )  # Expressions are pure, so a long one can be cut anywhere.
        self.line(f"{name} = {_bare(text)}")
        return name

    def block(self, statements: Sequence[tree.Statement]) -> None:
        for statement in statements:
            self.statement(statement)

    def site(self, site: dict[str, Any], values: Sequence[str], found: int = 0) -> str:
        """A check's site and the values for its message. The check itself puts `found` more in front of these."""
        site, steps = with_steps(site, found + len(values), self.loops)
        return ", ".join([repr(site), *values, *steps])

    def callee(self, node: tree.Call) -> str:
        """A function that can fail is told the steps of the loops around its call."""
        name = self.writer.function(node.callee, node.dtypes)
        if not self.loops or not self.writer.can_fail(node):
            return name
        text, steps = steps_text(self.loops)
        return f"_ss.in_steps({', '.join([name, repr(text), *steps])})"

    def statement(self, node: tree.Statement) -> None:
        match node:
            case tree.Assign(name, value):
                self.line(f"{self.local(name)} = {_bare(self.expression(value))}")
            case tree.Define(symbol, value):
                self.line(f"{self.atom(symbol)} = {_bare(self.expression(value))}")
            case tree.Require(condition, site, values):
                with self.indented(f"if not {self.expression(condition)}:"):
                    self.line(f"_module.fail({self.site(describe_site(site), list(map(self.expression, values)))})")
            case tree.CheckValues(value, bounds, site, values, optional):
                if isinstance(bounds, Range):
                    limits = [repr(bounds.low), repr(bounds.high), repr(bounds.interval[0] + bounds.interval[-1])]
                else:
                    limits = [*map(self.size, bounds), "'[]'"]
                described = self.site(describe_site(site, bounds), list(map(self.size, values)))
                arguments = [self.expression(value), *limits, described]
                self.line(f"_module.{'check_domain' if optional else 'check_values'}({', '.join(arguments)})")
            case tree.Assert(condition, site):
                described = self.site(describe_site(site), [], len(getattr(condition.type, "axes", ())))
                with self.indented("if _module.checks.values:"):
                    self.line(f"_module.check_all({_bare(self.expression(condition))}, {described})")
            case tree.Print(_, _, values):
                self.line(f"_ss.show({', '.join([repr(describe_print(node)), *map(self.expression, values)])})")
            case tree.Scan(_, (target,), callee, _, arguments, sizes, count=count):
                given = [*map(self.expression, arguments), *(self.size(sizes[x]) for x in _hidden(callee))]
                pair = self.names("%pair", "pair")
                combine = f"{self.callee(node)}({', '.join([f'*{pair}', *given[count:]])})"
                self.line(f"{self.local(target)} = _ss.scan(lambda *{pair}: {combine}, {', '.join(given[:count])})")
            case tree.Call(_, targets, callee, _, arguments, sizes, stream, order):
                hidden = [self.size(sizes[x]) for x in _hidden(callee)]
                hidden = [self.local("%seed"), *hidden, self.expression(stream)] if callee.is_random else hidden
                given = [*map(self.expression, arguments), *hidden]
                name = f"_ss.derivatives({self.callee(node)}, {order})" if order else self.callee(node)
                call = f"{name}({', '.join(map(_bare, given))})"
                self.line(f"{', '.join(map(self.local, targets))} = {call}")
            case tree.For(span, counter, count, _, body, independent):
                is_endless = count == tree.ENDLESS and counter.bound is None and not self.is_random
                is_endless, outer = is_endless and not self.writer.can_fail(node), self.loops
                self.loops = outer if independent else [*outer, (self.atom(counter), span)]
                steps = f"for {self.atom(counter)} in range({_bare(self.size(count))}):"
                self.counters.append(self.atom(counter))
                with self.indented("while True:" if is_endless else steps):
                    self.block(body)
                self.counters.pop()
                self.loops = outer
            case tree.Collect(_, counter, count, body, elements):
                for name in elements:
                    self.line(f"{self.local(name)} = []")
                self.counters.append(self.atom(counter))
                with self.indented(f"for {self.atom(counter)} in range({_bare(self.size(count))}):"):
                    self.block(body)
                    for name, element in elements.items():
                        self.line(f"{self.local(name)}.append({_bare(self.expression(element))})")
                self.counters.pop()
            case tree.If(condition, _, (), otherwise) if otherwise:
                with self.indented(f"if not {self.expression(condition)}:"):
                    self.block(otherwise)
            case tree.If(condition, _, then, otherwise):
                with self.indented(f"if {_bare(self.expression(condition))}:"):
                    self.block(then)
                if otherwise:
                    with self.indented("else:"):
                        self.block(otherwise)
            case tree.Break():
                self.line("break")
            case tree.Continue():
                self.line("continue")
            case tree.Return(value):
                self.line(f"return {', '.join([_bare(self.expression(value)), *self.outputs])}")

    def write(self, name: str, callee: tree.Callee, dtypes: tuple[DType, ...], is_entry: bool) -> list[str]:
        function = callee.instance(dtypes)
        parameters = function.signature.parameters
        names = [
            self.atom(Symbol(p.name)) if p.name in callee.size_parameters else self.local(p.name) for p in parameters
        ]
        self.is_random, hidden = callee.is_random, list(map(self.atom, _hidden(callee)))
        hidden = [self.local("%seed"), *hidden, f"{self.local('%stream')}=0"] if self.is_random else hidden
        header = f"def {name}({', '.join([*names, *hidden])}):"
        self.outputs = [self.local(p.name) for p in parameters if p.mutable]
        if is_entry:
            self.block(function.entry)
            return [header, *self.lines]
        if callee.doc:
            self.line(_docstring(callee.doc))
        if callee.extern is not None:
            fresh = [
                self.atom(x) for x in symbols_in(function.signature.result) if x not in function.signature.generics
            ]
            targets = ", ".join([self.local("%result"), *fresh]) + ","
            self.line(f"{targets} = _module.call_extern({', '.join([repr(describe_extern(callee, dtypes)), *names])})")
        self.block(function.body)
        return [header, *self.lines]


class _Tuple(tuple[Any, ...]):
    """A tuple that prints its items as text, not as quoted strings."""

    def __str__(self) -> str:
        return f"({', '.join(_bare(str(item)) for item in self)}{',' * (len(self) == 1)})"


def _hidden(function: tree.Callee) -> list[Symbol]:
    """Returns the generic sizes that are not parameters, which are passed after the arguments."""
    return [symbol for symbol in function.signature().generics if symbol.name not in function.size_parameters]


def _calls(statements: Sequence[tree.Statement]) -> Iterator[tuple[tree.Callee, tuple[DType, ...]]]:
    for statement in statements:
        match statement:
            case tree.Call(callee=callee, dtypes=dtypes):
                yield callee, dtypes
            case tree.For(body=body) | tree.Collect(body=body):
                yield from _calls(body)
            case tree.If(then=then, otherwise=otherwise):
                yield from _calls(then + otherwise)


class _ModuleWriter:
    def __init__(self, module: Module) -> None:
        self.names = _Names(_TAKEN | {name for name in module.own() if name.startswith("_")})
        self.dims = {
            atom: self.names(atom, name)
            for name, e in module.own().items()
            if isinstance(e, Size) and isinstance(atom := e.atom, Dim)
        }
        self.instances: list[tuple[tree.Callee, tuple[DType, ...]]] = [
            (function, dtypes)
            for each in module.program.modules.values()
            for function in each.functions.values()
            if function.module is each
            for dtypes in itertools.product(*function.variables.values())
        ]
        self._failing: dict[tuple[tree.Callee, tuple[DType, ...]], bool] = {}
        known = set(self.instances)
        for function, dtypes in self.instances:  # The list grows by what it calls in the standard library.
            self.function(function, dtypes)  # It gets its name before any local can take that.
            for called in dict.fromkeys(_calls(function.instance(dtypes).body)):
                self.instances += [called] * (called not in known)
                known.add(called)

    def can_fail(self, node: object) -> bool:
        """Whether a statement has a check in it, or in a function that it calls."""
        if isinstance(node, tree.Call):
            if (key := (node.callee, node.dtypes)) not in self._failing:
                self._failing[key] = any(map(self.can_fail, node.callee.instance(node.dtypes).body))
            return self._failing[key]
        if isinstance(node, tree.For | tree.Collect | tree.If):
            return any(map(self.can_fail, tree.children(node)))
        return isinstance(node, tree.Require | tree.CheckValues | tree.Assert)

    def function(self, function: tree.Callee, dtypes: tuple[DType, ...]) -> str:
        return self.names((function, dtypes), "_".join(["", function.name, *map(str, dtypes)]))


@deep_recursion()
def write(module: Module, **settings: object) -> str:
    """Returns the text of a Python module. For each function it exports a wrapper that checks the arguments first."""
    writer, pieces, table = _ModuleWriter(module), [], dict[str, list[str]]()
    for function, dtypes in writer.instances:
        name = writer.function(function, dtypes)
        pieces.append("\n".join(_FunctionWriter(writer).write(name, function, dtypes, is_entry=False)))
        entry = "None"
        if function.instance(dtypes).entry:
            entry = writer.names((function, dtypes, "entry"), f"_check{name}")
            pieces.append("\n".join(_FunctionWriter(writer).write(entry, function, dtypes, is_entry=True)))
        for exported in (key for key, f in module.functions.items() if f is function):
            table.setdefault(exported, []).append(f"{','.join(map(str, dtypes))!r}: ({entry}, {name})")
    constants = "".join(f"{name} = {dim.value}\n" for dim, name in writer.dims.items())
    interface = pprint.pformat(describe_module(module), width=120, compact=True, sort_dicts=False)
    rows = "".join(f"    {name!r}: {{{', '.join(variants)}}},\n" for name, variants in table.items())
    options = "".join(f", {key}={value!r}" for key, value in settings.items())
    footer = f"_module = _ss.Module({interface}{options})\n\n__getattr__, __all__ = _module.export({{\n{rows}}})\n"
    return "\n\n\n".join([f"{_HEADER}\n{constants}".rstrip(), *pieces, footer])
