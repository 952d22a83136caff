"""Writes a random function, a statement at a time.

A statement is proposed from a template, and kept if the checker accepts it. Each variable knows whether
it is exact, meaning that every backend gives it the same bits. Whatever jumps or is ill-conditioned
(comparing, sorting, rounding, dividing) reads only exact variables, so results can be compared closely.
In a program for gradients, so does whatever has a kink. An exact variable is only given exact values.
"""

import contextlib
import re
from dataclasses import dataclass, replace

from generator.programs import DIMS, GENERICS, Function, Parameter, Program, Result, Statement
from shapescript.dialect.types import Kind, TensorType
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.types import ListType, StructType

KINKS = re.compile(r"\b(max|min|maximum|minimum|relu|abs|clamp)\b")
FLOAT, INT, BOOL = Kind.FLOAT, Kind.INT, Kind.BOOL
EXPRESSIONS, STATEMENTS = [], []


class Unfit(Exception):
    """A template lacks a variable or an axis of the kind that it needs, or the checker refuses what it wrote."""


def template(weight, among=EXPRESSIONS):
    def declare(function):
        among.extend([function] * weight)
        return function

    return declare


@dataclass(frozen=True)
class Variable:
    name: str
    type: TensorType
    exact: bool
    is_fixed: bool = False  # It is in a list, and cannot be assigned to.

    def __str__(self):
        return self.name

    @property
    def layout(self):
        return self.type.dtype, [str(size.concrete()) for size in self.type.shape]

    def result(self, number):
        axes = [
            f"?r{number}_{i}" if "?" in str(axis) else f"({axis.size.concrete()})"
            for i, axis in enumerate(self.type.axes)
        ]
        return Result(self.name, f"{self.type.dtype}[{' '.join(axes)}]", self.exact)


def _assignments(statements):
    for each in statements:
        if isinstance(each, tree.Assign):
            yield each.name, each.value.type
        elif isinstance(each, tree.For):
            yield from _assignments(each.body)
        elif isinstance(each, tree.If):
            yield from _assignments(each.then + each.otherwise)


class Writer:
    def __init__(self, random, program, function, exact, flow, repeats=0):
        """`exact` names the exact parameters, and `flow` is the share of statements that make no new variable."""
        self.random, self.program, self.function, self.flow = random, program, function, flow
        self.float, self.block, self.made, self.depth = program.float, function.body, 0, 0
        self.loops = []  # each counter in scope, with its count
        self.repeats = repeats  # how many loops stand around this place, in the callers too
        self.variables, self.numbers, self.structs, self.lists = [], ["t"], [], []
        self.has_returned = False
        types = self.types()
        for parameter in function.parameters:
            self.declare(parameter.name, types[parameter.name], parameter.name in exact)

    def declare(self, name, type_, exact, is_fixed=False):
        if isinstance(type_, ListType):
            self.lists.append((name, type_.element))
            self.declare(f"{name}[{self.one(0, 1, -1)}]", type_.element, exact, is_fixed=True)
        elif isinstance(type_, StructType):
            self.structs.append(name)
            for field, member in zip(("row", "one"), type_.members, strict=True):
                self.declare(f"{name}.{field}", member, exact, is_fixed)
        elif isinstance(type_, TensorType) and type_.rank <= 4 and sum(len(x.symbols()) for x in type_.shape) <= 4:
            self.variables.append(Variable(name, type_, exact or not type_.dtype.is_float, is_fixed))
        else:
            raise Unfit

    def types(self):
        """The type that each name was given last."""
        checked = replace(self.program, functions=[*self.program.functions, self.function]).checked()
        if checked is None:
            raise Unfit
        function = checked.main.functions[self.function.name].instance(())
        return {p.name: p.type for p in function.signature.parameters} | dict(_assignments(function.body))

    def fill(self, count, templates=None):
        """Adds about `count` statements to the current block."""
        for _ in range(count):
            among = templates or (STATEMENTS if self.random.random() < self.flow else EXPRESSIONS)
            any(self.propose(self.random.choice(among)) for _ in range(8))

    def propose(self, chosen):
        """Adds what a template writes. If that is unfit, everything is as it was."""
        lists = (self.block, self.variables, self.numbers, self.structs, self.program.functions)
        lengths = list(map(len, lists))
        self.begin()
        try:
            if (text := chosen(self)) is not None:
                self.define(text)
        except Unfit:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            return False
        return True

    def begin(self):
        self.exact, self.is_rounded, self.new = True, False, self.name("v")

    def name(self, letter):
        self.made += 1
        return f"{letter}{self.made}"

    def write(self, text):
        """Adds a statement, and gives the types that the checker then finds."""
        # PyTorch has no derivative of `//` on floats.
        if self.program.for_gradients and (re.search(r"= \S+ // ", text) or (self.is_rounded and KINKS.search(text))):
            raise Unfit
        self.block.append(Statement(text))
        return self.types()

    def define(self, text):
        """Makes the variable `self.new`, from an expression or from statements that begin with its name."""
        type_ = self.write(text if re.match(rf"{self.new}\b", text) else f"{self.new} = {text}").get(self.new)
        self.declare(self.new, type_, self.exact)

    def assign(self, target, text):
        """Adds a statement that changes `target`, which must keep its type and its exactness."""
        if target.exact and not self.exact:
            raise Unfit
        type_ = self.write(text).get(target.name, target.type)
        if not isinstance(type_, TensorType) or replace(target, type=type_).layout != target.layout:
            raise Unfit

    @contextlib.contextmanager
    def inside(self, head, counter=None):
        """Opens a block, whose variables end with it. `counter` is a loop's, with its count."""
        saved = {name: getattr(self, name) for name in ("block", "variables", "numbers", "structs", "loops")}
        depth, repeats, is_loop = self.depth, self.repeats, head.startswith(("for", "while"))
        if depth >= 3 or (is_loop and repeats >= 2):
            raise Unfit
        statement = Statement(head, [])
        self.block.append(statement)
        vars(self).update({name: list(value) for name, value in saved.items()}, block=statement.body)
        self.depth, self.repeats = depth + 1, repeats + is_loop
        self.loops += [counter] * is_loop
        try:
            self.types()
            yield
        finally:
            vars(self).update(saved, depth=depth, repeats=repeats)

    def finish(self, most):
        """Chooses the results, which favour the variables that were made or changed last."""
        usable = [v for v in self.variables if not (self.has_returned and "?" in str(v.type))]
        text = self.function.source()
        targets = " ".join(re.findall(r"^ +(.*?) = ", text, re.M))
        changed = [v for v in usable if len(re.findall(rf"{re.escape(v.name)}\b", targets)) > v.name.startswith("v")]
        floats = [v for v in usable if v.type.dtype.is_float] * self.program.for_gradients
        chosen = [usable[-1], *floats[-2:], *self.random.sample(changed, len(changed))][:most]
        chosen += self.random.sample(usable, self.random.randint(0, min(2, len(usable))))
        self.function.results = [v.result(i) for i, v in enumerate(chosen[: most + 1])]
        self.types()

    def one(self, *choices):
        if not choices:
            raise Unfit
        return self.random.choice(choices)

    def pick(self, *kinds, exact=False, rank=0, where=bool):
        fitting = [v for v in self.variables if (not kinds or v.type.dtype.kind in kinds) and v.type.rank >= rank]
        fitting = [v for v in fitting if (v.exact or not exact) and where(v)]
        chosen = self.one(*(fitting[-2:] if self.random.random() < 0.6 - self.flow / 2 else fitting))
        self.exact &= chosen.exact
        self.is_rounded |= not chosen.exact
        return chosen

    def rounded(self, text):
        self.exact = False
        return text

    def axis(self, x):
        return self.one(*[axis.name for axis in x.type.axes if axis.name])

    def labels(self, x):
        names = [axis.name for axis in x.type.axes]
        return [name if name and names.count(name) == 1 else f"{self.new}_{i}" for i, name in enumerate(names)]

    def size(self):
        """An axis of a parameter."""
        return self.one("P", *[name for each in self.function.parameters for name in each.axes if name.isalpha()])


def _parameters(random, program, flow):
    integer = random.choice(["i64", "i64", "i32", "i16", "i8", "u8"])
    names = random.sample([*GENERICS, *DIMS][: 5 if flow > 0.5 else 6], 3 if flow > 0.5 else 4)
    parameters = []
    for i in range(random.randint(1, 3) + (flow > 0)):
        axes = [name for name in names if random.random() < 0.6][:3]
        axes = random.sample(axes, len(axes)) if random.random() < 0.25 else axes
        dtype = random.choice([program.float] * 4 + [integer] * 2 + ["bool"])
        dtype = program.float if i < program.for_gradients + (flow > 0 or program.for_gradients) else dtype
        domains = {program.float: ["Unit", "NonNeg", "Pos", "Finite", "Signed"], "i64": ["Index(P)", "Index(Q)"]}
        domain = random.choice(domains.get(dtype, [""])) if random.random() < 0.15 else ""
        parameters.append(Parameter(f"x{i}", dtype, axes, domain))
    for name, form in (("pair", "struct"), ("pairs", "list")):
        if random.random() < flow / 3:
            parameters.append(Parameter(name, program.float, [random.choice(names)], form=form))
    for each in parameters[1:]:
        each.is_mut = each.form != "list" and not each.domain and random.random() < flow / 3
    return parameters


def start(random, for_gradients=False):
    """A writer for the empty function `f` of a new program. Some programs are mostly flow, and some have none."""
    flow = random.choice([0, 0.3, 0.6, 0.8])
    program = Program(random.choice(["f32"] * 6 + ["f64", "f16", "bf16"]), for_gradients)
    function = Function("f", _parameters(random, program, flow))
    program.inexact = {each.name for each in function.parameters if each.is_mut and random.random() < 0.4}
    exact = {each.name for each in function.parameters} - program.inexact
    writer = Writer(random, program, function, exact, flow)
    if random.random() < 0.1:
        function.schedule = f"@schedule(parallel={(axis := writer.size())}, tile=({axis}={writer.one(1, 2, 8)}))\n"
    return writer


def generate(random, for_gradients=False):
    while True:
        with contextlib.suppress(Unfit):
            writer = start(random, for_gradients)
            writer.fill(random.randint(2, 8))
            writer.finish(6)
            writer.program.functions.append(writer.function)
            return writer.program
