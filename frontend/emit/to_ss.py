"""Turns the typed tree into the `ss` dialect. Calls are inlined, and structs fall apart into their leaves.

A list that comes from Python stays among the call's arguments, where a loop can index it. Once a list has been built
or changed, its elements are separate values, so a loop over them is unrolled, and any other index is a branch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.attributes import to_attribute
from shapescript.dialect.autodiff.pullback import pull_back
from shapescript.dialect.builder import Builder, Operand, Value
from shapescript.dialect.sizes import ONE, ZERO, Origin, Size, Symbol, product
from shapescript.dialect.types import Axis, DType, Kind, Range, ScalarType, TensorType
from shapescript.frontend.builtins.scans import associative_scan
from shapescript.frontend.emit.exits import flatten_exits, mentions, zeros
from shapescript.frontend.emit.interface import describe_extern, describe_print, describe_site
from shapescript.frontend.emit.steps import with_steps
from shapescript.frontend.items.functions import Definition, read_schedule
from shapescript.frontend.source import Span
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.types import (
    Leaf,
    ListType,
    StructType,
    TupleType,
    Type,
    forget,
    longest_list,
    map_sizes,
    symbols_in,
)


@dataclass(frozen=True)
class Stored:
    """A struct, tuple or list that still lies among the call's arguments, from `slot` on."""

    type: Type
    slot: Size
    # This numbers its first leaf among those of the parameters' types, where a list counts as one element.
    leaf: int = 0
    # For each list around it, this has its position there and that list's length.
    lists: tuple[tuple[Size, Size], ...] = ()


class Elements(list[Any]):
    """The elements of a list that has been built or changed."""


Item = Value | Stored | list[Any]
Finish = Callable[["InlinedCall", tree.Statement | None], list[Value]]


def _slots(type_: Type) -> Size:
    """Returns the number of argument slots that a value takes. The first slot of a list holds its length."""
    if isinstance(type_, ListType):
        return ONE + type_.length * _slots(type_.element)
    return sum(map(_slots, type_.members), ZERO) if isinstance(type_, TupleType | StructType) else ONE


def _leaf_count(type_: Type) -> int:
    if isinstance(type_, ListType):
        return _leaf_count(type_.element)
    return sum(map(_leaf_count, type_.members)) if isinstance(type_, TupleType | StructType) else 1


def _longest_built(item: Item | None) -> int:
    """Returns the length of the longest list in a value whose elements are separate values."""
    inside = map(_longest_built, item) if isinstance(item, list) else ()
    return max([len(item) if isinstance(item, Elements) else 0, *inside])


def _list_positions(node: object) -> Iterator[Size]:
    """Yields the sizes by which a part of the tree may index a list, which include those that it passes to a call."""
    if isinstance(node, tree.Element | tree.WithElement):
        yield node.position
    elif isinstance(node, tree.Call):
        yield from node.sizes.values()
    for child in tree.children(node):
        yield from _list_positions(child)


def _location(span: Span) -> ir.Location:
    return ir.Location.file(span.source.path, *span.position)


@dataclass
class InlinedCall:
    """One inlined call: the values of its variables and of its symbols."""

    g: Builder
    value_checks: Value
    variables: dict[str, Item]
    sizes: dict[Symbol, Size]
    seed: Callable[[], Value]
    # This has the number of each call and the counter of each loop on the way here, which random numbers hash.
    path: tuple[int | Size, ...] = ()
    # This has the counter and the place of each `for` and `while` around, which a failed check names.
    loops: tuple[tuple[Size, Span], ...] = ()
    caller: ir.Location | None = None  # This is where the call is written, unless it comes from Python.

    def location(self, span: Span) -> ir.Location:
        """The callers go with an op's place, so that a profile and a NaN's error can name them."""
        return ir.Location.callsite(_location(span), [self.caller]) if self.caller else _location(span)

    def fork(self) -> InlinedCall:
        return replace(self, variables=dict(self.variables), sizes=dict(self.sizes))

    def size(self, size: Size) -> Size:
        return size.substitute(self.sizes).concrete()

    def type(self, type_: Type) -> Type:
        return map_sizes(forget(type_), self.size)

    def option(self, value: Any) -> Any:
        return (
            tuple(map(self.option, value))
            if isinstance(value, tuple)
            else self.size(value)
            if isinstance(value, Size)
            else value
        )

    def load(self, item: Stored) -> Item:
        if not isinstance(item.type, Leaf):
            return item
        positions, lengths = ([str(pair[i]) for pair in item.lists] for i in (0, 1))
        return self.g.argument(
            item.slot, item.type, leaf={"number": item.leaf, "positions": positions, "lengths": lengths}
        )

    def member(self, item: Item, position: int) -> Item:
        if isinstance(item, list):
            member: Item = item[position]
            return member
        assert isinstance(item, Stored) and not isinstance(item.type, Leaf)
        if isinstance(item.type, ListType):
            return self.stored_element(item, Size.of(position))
        before = item.type.members[:position]
        slot, leaf = sum(map(_slots, before), item.slot), sum(map(_leaf_count, before), item.leaf)
        return self.load(Stored(item.type.members[position], slot, leaf, item.lists))

    def stored_element(self, items: Stored, position: Size) -> Item:
        assert isinstance(items.type, ListType)
        element, lists = items.type.element, (*items.lists, (position, items.type.length))
        return self.load(Stored(element, items.slot + 1 + position * _slots(element), items.leaf, lists))

    def element(self, items: Item, position: Size, type_: Type, span: Span) -> Item:
        """Reads a list's element.

        A position that is out of range follows a check that fails, so any element will do.
        """
        if isinstance(items, Stored):
            return self.stored_element(items, position)
        assert isinstance(items, list)
        if not items:
            return self.evaluate(zeros(type_, span))
        if position.literal is not None:
            return self.member(items, position.literal % len(items))

        def choose(low: int, high: int) -> list[Value]:
            if high - low == 1:
                return self.flatten(items[low], type_)
            middle = (low + high) // 2
            is_before = self.g.value(position) < middle
            return self.g.branch(is_before, lambda: choose(low, middle), lambda: choose(middle, high))

        with self.location(span):
            return self.unflatten(iter(choose(0, len(items))), type_)

    def with_element(self, expr: tree.WithElement) -> Item:
        assert isinstance(expr.type, ListType)
        items, new, position = self.evaluate(expr.value), self.evaluate(expr.element), self.size(expr.position)
        type_ = expr.type.element

        def either(i: int, old: Item) -> Item:
            if position.literal is not None:
                return new if i == position.literal else old
            is_here = self.g.value(position).equals(i)
            leaves = self.g.branch(is_here, lambda: self.flatten(new, type_), lambda: self.flatten(old, type_))
            return self.unflatten(iter(leaves), type_)

        with self.location(expr.span):
            return Elements(either(i, self.member(items, i)) for i in range(len(expr.type.members)))

    def flatten(self, item: Item, type_: Type) -> list[Value]:
        """Returns the leaves of a value, cast to the sizes that the checker gave them."""
        if isinstance(item, Value):
            return [item.cast([self.size(size) for size in type_.shape]) if isinstance(type_, TensorType) else item]
        assert not isinstance(type_, Leaf)
        return [leaf for i, member in enumerate(type_.members) for leaf in self.flatten(self.member(item, i), member)]

    def unflatten(self, leaves: Iterator[Value], type_: Type) -> Item:
        if isinstance(type_, Leaf):
            return next(leaves)
        members = [self.unflatten(leaves, member) for member in type_.members]
        return Elements(members) if isinstance(type_, ListType) else members

    def pack(self, types: Mapping[str, Type]) -> list[Value]:
        return [leaf for name, type_ in types.items() for leaf in self.flatten(self.variables[name], type_)]

    def unpack(self, types: Mapping[str, Type], values: Sequence[Value]) -> None:
        leaves = iter(values)
        self.variables |= {name: self.unflatten(leaves, type_) for name, type_ in types.items()}

    def value(self, expr: tree.Expr) -> Value:
        item = self.evaluate(expr)
        assert isinstance(item, Value)
        return item

    def evaluate(self, expr: tree.Expr) -> Item:
        match expr:
            case tree.Literal():
                return self.g.value(expr.value)
            case tree.SizeValue():
                return self.g.value(self.size(expr.size))
            case tree.Local():
                return self.variables[expr.name]
            case tree.Seed():
                return self.seed()
            case tree.Stream():
                steps = map(self.g.value, (*self.path, expr.number))
                return functools.reduce(lambda hash_, step: (hash_ + step).map("mix"), steps, self.g.value(0))
            case tree.Aggregate():
                members = [self.evaluate(member) for member in expr.members]
                return Elements(members) if isinstance(expr.type, ListType) else members
            case tree.Member():
                return self.member(self.evaluate(expr.value), expr.position)
            case tree.Element():
                return self.element(self.evaluate(expr.value), self.size(expr.position), expr.type, expr.span)
            case tree.WithElement():
                return self.with_element(expr)
        assert isinstance(expr, tree.Apply)
        if not isinstance(expr.type, Leaf):  # Only an annotation applies to a whole struct, and it changes nothing.
            return self.evaluate(expr.operands[0])
        operands = [self.value(operand) for operand in expr.operands]
        with self.location(expr.span):
            result = expr.operation.expand(
                self.g, *operands, **{key: self.option(v) for key, v in expr.options.items()}
            )
            if self.g.is_for_nan_checks and isinstance(expr.type, TensorType):
                # Later ops take their axes' names from this value, and an error should use those of the source.
                axes = (Axis(size, axis.name) for size, axis in zip(result.shape, expr.type.axes, strict=True))
                result = replace(result, type=TensorType(result.dtype, tuple(axes)))
            # A fresh size is not known until the `Define` that follows.
            return (
                result
                if any(x not in self.sizes for x in symbols_in(expr.type))
                else self.flatten(result, expr.type)[0]
            )

    def run(self, statements: Sequence[tree.Statement], finish: Finish) -> list[Value]:
        """Emits a block. `finish` is told how it ended, and gives what the enclosing op yields."""
        for i, statement in enumerate(statements):
            if isinstance(statement, tree.Exit):
                return finish(self, statement)
            if isinstance(statement, tree.If) and tree.exits([statement]):
                # `scf` has no early exit, so what follows the `if` moves into its branches.
                return self.branch(statement, tuple(statements[i + 1 :]), finish)
            self.statement(statement)
        return finish(self, None)

    def branch(self, node: tree.If, rest: tuple[tree.Statement, ...], finish: Finish) -> list[Value]:
        condition = self.value(node.condition)
        with self.location(node.condition.span):
            return self.g.branch(
                condition,
                lambda: self.fork().run(node.then + rest, finish),
                lambda: self.fork().run(node.otherwise + rest, finish),
            )

    def statement(self, node: tree.Statement) -> None:
        match node:
            case tree.Assign(name, expr):
                self.variables[name] = self.evaluate(expr)
            case tree.Define(symbol, expr):
                value = self.value(expr)
                assert isinstance(value.type, ScalarType)
                self.sizes[symbol] = (
                    self.g.symbol(symbol.name, value.ir) if value.type.size is None else value.type.size
                )
            case tree.Require(condition, site, values):
                with self.location(site.span):
                    self.claim(self.value(condition), [self.value(v) for v in values], describe_site(site))
            case tree.CheckValues(site=site, optional=optional):
                checked = self.value(node.value)
                with self.location(site.span):
                    if optional:
                        self.g.branch(self.value_checks, lambda: self.check_values(checked, node), list)
                    else:
                        self.check_values(checked, node)
            case tree.Assert(site=site):
                with self.location(site.span):
                    self.g.branch(self.value_checks, lambda: self.check_all(node), list)
            case tree.Print(span, _, values):
                with self.location(span):
                    self.g.create("ss.report", [], list(map(self.value, values)), described=describe_print(node))
            case tree.Scan():
                self.scan(node)
            case tree.Call():
                self.call(node)
            case tree.If(merged=merged):
                self.unpack(merged, self.branch(node, (), lambda frame, _: frame.pack(merged)))
            case tree.For():
                self.loop(node)
            case tree.Collect():
                self.collect(node)

    def claim(self, condition: Value, values: Sequence[Operand], site: dict[str, Any]) -> None:
        """The least and the greatest value that a site has `found` come first, and are no fields of its message."""
        site, steps = with_steps(site, len(values) - 2 * ("found" in site), self.loops)
        self.g.claim(condition, [*values, *steps], site)

    def check_all(self, node: tree.Assert) -> list[Value]:
        holds, places = self.value(node.condition), list[Value]()
        if shape := holds.shape:
            count, axes = product(shape), range(holds.rank)
            first = self.g.where(holds, count, self.g.positions(shape)).reduce("min", axes).squeeze(axes)
            holds, places = first >= count, [first // product(shape[i + 1 :]) % shape[i] for i in axes]
        self.claim(holds, places, describe_site(node.site))
        return []

    def check_values(self, x: Value, node: tree.CheckValues) -> list[Value]:
        wide = DType.F64 if x.dtype.is_float else DType.I64
        least, greatest = (x.reduce(f, range(x.rank)).squeeze(range(x.rank)).to(wide) for f in ("min", "max"))
        if isinstance(bounds := node.bounds, Range):
            above = least > bounds.low if bounds.low_open else least >= bounds.low
            within = above & (greatest < bounds.high if bounds.high_open else greatest <= bounds.high)
        else:
            within = (least >= self.size(bounds[0])) & (greatest <= self.size(bounds[1]))
        values: list[Operand] = [least, greatest, *map(self.size, node.values)]
        # The least is above the greatest only if there are no elements.
        self.claim(within | (least > greatest), values, describe_site(node.site, bounds) | {"found": str(wide)})
        return []

    def loop(self, node: tree.For) -> None:
        breaks = tree.exits(node.body, tree.Break)

        def finish(frame: InlinedCall, end: tree.Statement | None) -> list[Value]:
            return frame.pack(node.carried) + [self.g.value(isinstance(end, tree.Break))] * breaks

        def step(counter: Size, values: list[Value]) -> list[Value]:
            frame = self.fork()
            frame.sizes[node.counter], frame.path = counter, (*self.path, counter)
            frame.loops = self.loops if node.independent else (*self.loops, (counter, node.span))
            frame.unpack(node.carried, values)
            return frame.run(node.body, finish)

        with self.location(node.span):
            count, start = self.size(node.count), finish(self, None)
            if count.literal is not None and self.unrolls(node, count.literal):
                for i in range(count.literal):
                    go_on = functools.partial(step, Size.of(i), start)
                    start = self.g.branch(start[-1], start.copy, go_on) if breaks and i else go_on()
                return self.unpack(node.carried, start)
            self.unpack(
                node.carried,
                self.g.loop(node.counter.name, count, start, step, breaks=breaks, independent=node.independent),
            )

    def unrolls(self, node: tree.For, count: int) -> bool:
        """Whether the loop's counter may index a list whose elements are separate values."""
        if not (any(map(_longest_built, self.variables.values())) or longest_list(node.carried.values())):
            return False
        read = (self.variables.get(name) for name in mentions(node.body) if isinstance(name, str))
        longest = max([longest_list(node.carried.values()), *map(_longest_built, read)])
        indexes = any(node.counter in position.symbols() for position in _list_positions(node))
        return indexes and not node.independent and count <= longest

    def collect(self, node: tree.Collect) -> None:
        lists, path = {name: Elements() for name in node.elements}, self.path
        for i in range(node.count.constant or 0):
            self.sizes[node.counter], self.path = Size.of(i), (*path, i)
            for statement in node.body:
                if isinstance(statement, tree.Define):  # An earlier step's value must not pass for this one's.
                    self.sizes.pop(statement.symbol, None)
            self.run(node.body, lambda frame, _: [])
            for name, element in node.elements.items():
                lists[name].append(self.evaluate(element))
        self.variables, self.path = self.variables | lists, path

    def call(self, node: tree.Call) -> None:
        arguments = [self.evaluate(argument) for argument in node.arguments]
        sizes = {symbol: self.size(size) for symbol, size in node.sizes.items()}
        callee = replace(
            self, variables={}, sizes=sizes, path=(*self.path, node.stream.number), caller=self.location(node.span)
        )
        with self.location(node.span):
            if node.order:
                results: list[Item] = [list(callee.differentiate(node, arguments, node.order))]
            else:
                results = callee.enter(node.callee, node.dtypes, arguments)
        self.variables |= dict(zip(node.targets, results, strict=True))

    def differentiate(self, node: tree.Call, arguments: Sequence[Item], order: int) -> tuple[Item, Item]:
        """Gives the callee's derivatives of one order less, and of this order."""
        type_ = node.callee.signature(node.dtypes).parameters[0].type

        def run(inputs: list[Value]) -> list[Value]:
            frame, given = self.fork(), [self.unflatten(iter(inputs), type_), *arguments[1:]]
            if order > 1:
                return list(_leaves(frame.differentiate(node, given, order - 1)[1]))
            return list(_leaves(frame.enter(node.callee, node.dtypes, given)[0]))

        inputs = self.flatten(arguments[0], type_)
        found = pull_back(self.g, inputs, run, lambda results: [self.g.broadcast(1.0, [], results[0].dtype)])
        return found.results[0], self.unflatten(iter(found.gradients), type_)

    def scan(self, node: tree.Scan) -> None:
        sequences = [self.value(argument) for argument in node.arguments[: node.count]]
        others = [self.evaluate(argument) for argument in node.arguments[node.count :]]
        sizes = {symbol: self.size(size) for symbol, size in node.sizes.items()}

        def combine(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
            """Each result is a comprehension over the pairs, which a later pass turns into ops on whole tensors."""

            def step(which: int, i: Size, filled: list[Value]) -> list[Value]:
                pair = [x.narrow(0, i, ONE).squeeze([0]) for x in (*earlier, *later)]
                frame = replace(self, variables={}, sizes=dict(sizes), caller=self.location(node.span))
                total = list(_leaves(frame.enter(node.callee, node.dtypes, [*pair, *others])[0]))[which]
                row = total.align(range(1, total.rank + 1), total.rank + 1).cast([ONE, *filled[0].shape[1:]])
                return [filled[0].update(row, [i, *[ZERO] * total.rank], [1] * row.rank)]

            starts = [self.g.broadcast(0, x.shape, x.dtype) for x in later]
            pairs = later[0].shape[0]
            return [
                self.g.loop("i", pairs, [x], functools.partial(step, k), independent=True)[0]
                for k, x in enumerate(starts)
            ]

        with self.location(node.span):
            alike = [x.cast([sequences[0].shape[0], *x.shape[1:]]) for x in sequences]
            self.variables[node.targets[0]] = associative_scan(self.g, alike, combine)

    def enter(
        self, callee: tree.Callee, dtypes: tuple[DType, ...], arguments: Sequence[Item], from_python: bool = False
    ) -> list[Item]:
        """Inlines a function into this new frame. It returns the result, and then each `mut` parameter's new value."""
        function = callee.instance(dtypes)
        signature = function.signature
        for p, item in zip(signature.parameters, arguments, strict=True):
            self.variables[p.name] = self.flatten(item, p.type)[0] if isinstance(item, Value) else item
        if from_python:
            self.run(function.entry, lambda frame, _: [])
        if callee.extern is not None:
            self.call_python(callee, dtypes)
        changed = {p.name: p.type for p in signature.parameters if p.mutable}
        is_fresh = any(symbol.origin is Origin.FRESH for symbol in symbols_in(signature.result))

        def finish(frame: InlinedCall, end: tree.Statement | None) -> list[Value]:
            assert isinstance(end, tree.Return)
            return frame.flatten(
                frame.evaluate(end.value), end.value.type if is_fresh else signature.result
            ) + frame.pack(changed)

        leaves = iter(self.run(flatten_exits(function, callee.span), finish))
        return [self.unflatten(leaves, type_) for type_ in (signature.result, *changed.values())]

    def call_python(self, callee: tree.Callee, dtypes: tuple[DType, ...]) -> None:
        signature = callee.signature(dtypes)
        operands = self.pack({p.name: p.type for p in signature.parameters})
        self.g.create("ss.extern", [], operands, callee=describe_extern(callee, dtypes))
        for symbol in symbols_in(signature.result):
            if symbol.origin is Origin.FRESH:
                self.sizes[symbol] = self.g.symbol(symbol.name, self.g.emit("ss.receive", ScalarType(Kind.INT), []).ir)

        def receive(type_: Type) -> Item:
            if isinstance(type_, Leaf):
                return self.g.emit("ss.receive", type_, type_.shape if isinstance(type_, TensorType) else [])
            assert isinstance(type_, TupleType | StructType)
            return [receive(member) for member in type_.members]

        self.variables["%result"] = receive(self.type(signature.result))


def build(
    function: Definition,
    dtypes: tuple[DType, ...],
    name: str,
    is_for_gpu: bool = False,
    is_for_nan_checks: bool = False,
) -> ir.Module:
    """Builds a module with one function, which takes its arguments as a call from Python passes them."""
    g, signature, module = Builder(is_for_gpu, is_for_nan_checks), function.signature(dtypes), ir.Module.create()
    slots, own = list[Size](), sum(_leaf_count(p.type) for p in signature.parameters)

    def seed() -> Value:
        """Reads the seed, which a function that draws random numbers has as one more argument."""
        return g.argument(slots[0] - 1, TensorType(DType.I64, ()), leaf={"number": own, "positions": [], "lengths": []})

    def body(value_checks: Value, generics: list[Size]) -> list[Value]:
        frame = InlinedCall(g, value_checks, {}, dict(zip(signature.generics, generics, strict=True)), seed)
        stored = Stored(frame.type(TupleType(tuple(p.type for p in signature.parameters))), ZERO)
        slots.append(_slots(stored.type) + int(function.is_random))
        arguments = [frame.member(stored, i) for i in range(len(signature.parameters))]
        changed = [(p, item) for p, item in zip(signature.parameters, arguments, strict=True) if p.mutable]
        targets = [leaf for p, item in changed for leaf in frame.flatten(item, p.type)]
        result, *updates = frame.enter(function, dtypes, arguments, from_python=True)
        sources = [leaf for (p, _), item in zip(changed, updates, strict=True) for leaf in frame.flatten(item, p.type)]
        for source, target in zip(sources, targets, strict=True):
            g.create("ss.store", [], [source, target])
        return list(_leaves(result))

    with ir.InsertionPoint(module.body), _location(function.syntax.name.span):
        op = g.function(name, [symbol.name for symbol in signature.generics], body)
        op.attributes["ss.slots"] = ir.StringAttr.get(str(slots[0]))
        op.attributes["ss.leaves"] = to_attribute(own + function.is_random)
        if function.syntax.schedule:
            op.attributes["ss.schedule"] = _schedule(function)
    mlir.clean(module)
    return module


def _leaves(item: Item) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    else:
        assert isinstance(item, list)
        for member in item:
            yield from _leaves(member)


def _schedule(function: Definition) -> ir.Attribute:
    """Returns the tile size that is asked of each axis, by name. It is 0 if the axis is only to be run in parallel."""
    assert function.syntax.schedule is not None
    parallel, tiles = read_schedule(function.syntax.schedule)
    wanted = dict.fromkeys((name.text for name in parallel), 0) | {
        name.text: function.tile_size(node) for name, node in tiles
    }
    return ir.DictAttr.get({name: ir.IntegerAttr.get(ir.IndexType.get(), size) for name, size in wanted.items()})
