"""Makes random well-typed programs, and arguments for them.

A statement is proposed from a template, and kept if the checker accepts it. Each variable knows whether
it is exact, meaning that every backend gives it the same bits. Whatever jumps or is ill-conditioned
(comparing, sorting, rounding, dividing) reads only exact variables, so results can be compared closely.
In a program for gradients, so does whatever has a kink.
"""

import re
from dataclasses import dataclass

import torch

from shapescript.dialect.types import DTYPES, Kind, TensorType
from shapescript.frontend import program, tree
from shapescript.frontend.source import Source

GENERICS = ("a", "b", "c")
DIMS = {"P": 2, "Q": 5, "R": 19}
HEADER = "".join(f"dim {name} = {value}\n" for name, value in DIMS.items())
SIZES = (0, 1, 1, 2, 3, 4, 7, 13, 16, 17, 37, 67)
KINKS = re.compile(r"\b(max|min|maximum|minimum|relu|abs)\b")


@dataclass
class Variable:
    name: str
    type: TensorType
    exact: bool

    def __str__(self):
        return self.name


class Program:
    def __init__(self, random, for_gradients=False):
        self.random, self.for_gradients, self.lines, self.variables = random, for_gradients, [], []
        self.float = random.choice(["f32"] * 6 + ["f64", "f16", "bf16"])
        self.int = random.choice(["i64", "i64", "i32", "i16", "i8", "u8"])
        names = random.sample([*GENERICS, *DIMS], 4)
        self.parameters = []
        for i in range(random.randint(1, 4)):
            axes = [name for name in names if random.random() < 0.6][:3]
            axes = random.sample(axes, len(axes)) if random.random() < 0.25 else axes
            dtype = random.choice([self.float] * 4 + [self.int] * 2 + ["bool"])
            self.parameters.append((f"x{i}", self.float if for_gradients and i < 2 else dtype, axes))
        self.variables = [Variable(name, type_, True) for name, type_ in self.types([]).items()]
        steps = random.randint(2, 9)
        for _ in range(steps * 12):
            if len(self.lines) < steps:
                self.propose()
        others = random.sample(self.variables, random.randint(0, min(2, len(self.variables))))
        self.results = [self.variables[-1], *others]

    def source(self, results, lines=None):
        def declared(variable, i):
            axes = [
                f"?r{i}_{j}" if "?" in str(axis) else f"({axis.size.concrete()})"
                for j, axis in enumerate(variable.type.axes)
            ]
            return f"{variable.type.dtype}[{' '.join(axes)}]"

        parameters = ", ".join(f"{name}: {dtype}[{' '.join(axes)}]" for name, dtype, axes in self.parameters)
        returns = f" -> ({', '.join(declared(v, i) for i, v in enumerate(results))})" if results else ""
        body = "\n".join([*(self.lines if lines is None else lines), f"return {', '.join(map(str, results))}"])
        indented = body.replace("\n", "\n    ")
        return f"{HEADER}fn f({parameters}, t: int, s: float){returns}:\n    {indented}\n"

    def types(self, lines):
        used = [f"last = {self.new}"] if lines else []
        checked = program.analyse(Source("generated.ss", self.source([], [*lines, *used])))
        if any(diagnostic.severity == "error" for diagnostic in checked.diagnostics):
            return None
        function = checked.main.functions["f"].instance(())
        found = {p.name: p.type for p in function.signature.parameters}
        found |= {s.name: s.value.type for s in function.body if isinstance(s, tree.Assign)}
        return {name: t for name, t in found.items() if isinstance(t, TensorType) and name[0] in "xv"}

    def propose(self):
        self.exact, self.is_rounded, self.new = True, False, f"v{len(self.lines)}"
        template = self.random.choice(TEMPLATES)
        try:
            text = template(self)
        except (IndexError, ValueError):  # There is no variable or axis of the kind that it needs.
            return
        # PyTorch has no derivative of `//` on floats.
        if self.for_gradients and (re.match(r"\w+ // ", text) or (self.is_rounded and KINKS.search(text))):
            return
        line = text if text.startswith(self.new) else f"{self.new} = {text}"
        type_ = (self.types([*self.lines, line]) or {}).get(self.new)
        if type_ and type_.rank <= 4 and sum(len(size.symbols()) for size in type_.shape) <= 4:
            self.lines.append(line)
            self.variables.append(Variable(self.new, type_, self.exact or not type_.dtype.is_float))

    def one(self, *choices):
        return self.random.choice(choices)

    def pick(self, *kinds, exact=False, rank=0):
        fitting = [v for v in self.variables if (not kinds or v.type.dtype.kind in kinds) and v.type.rank >= rank]
        fitting = [v for v in fitting if v.exact or not exact]
        chosen = self.random.choice(fitting[-2:] if self.random.random() < 0.6 else fitting)
        self.exact &= chosen.exact
        self.is_rounded |= not chosen.exact
        return chosen

    def rounded(self, text):
        self.exact = False
        return text

    def axis(self, x):
        return self.random.choice([axis.name for axis in x.type.axes if axis.name])

    def labels(self, x):
        names = [axis.name for axis in x.type.axes]
        return [name if name and names.count(name) == 1 else f"{x}_{i}" for i, name in enumerate(names)]

    def arguments(self, largest):
        random = self.random
        sizes = {name: random.choice([size for size in SIZES if size <= largest]) for name in GENERICS} | DIMS
        generator = torch.Generator().manual_seed(random.getrandbits(32))
        tensors = []
        for _, dtype, axes in self.parameters:
            shape, order = [sizes[name] for name in axes], random.sample(range(len(axes)), len(axes))
            step = random.choice([1, 1, 2])
            values = torch.randint(-8, 9, [shape[i] * step + 1 for i in order], generator=generator)
            values = {Kind.FLOAT: values / 4, Kind.INT: values, Kind.BOOL: values > 0}[DTYPES[dtype].kind]
            values = values.to(getattr(torch, DTYPES[dtype].torch_name))[(slice(1, None, step),) * len(axes)]
            values = values.permute([order.index(i) for i in range(len(axes))])
            tensors.append(values.contiguous() if random.random() < 0.5 else values)
        return [*tensors, random.randint(-2, 3), random.choice([0.5, -1.25, 2.0])]


FLOAT, INT, BOOL = Kind.FLOAT, Kind.INT, Kind.BOOL
TEMPLATES = []


def template(weight):
    return lambda function: TEMPLATES.extend([function] * weight)


@template(6)
def arithmetic(p):
    x, y = p.pick(), p.one(p.pick(), p.pick(), 2, -3, 0.5, "s", "t")
    return p.one(f"{x} + {y}", f"{y} - {x}", f"{x} * {y}", f"maximum({x}, {y})", f"minimum({y}, {x})")


@template(2)
def division(p):
    x, y = p.pick(exact=True), p.one(p.pick(exact=True), 3, -2, "t", "s")
    return p.one(f"{x} // {y}", f"{x} % {y}", p.rounded(f"{x} / {y}"), f"{x} ** {p.one(2, 3)}")


@template(3)
def smooth(p):
    function = p.one("tanh", "sigmoid", "gelu", "gelu_tanh", "silu", "softplus", "erf", "relu", "abs", "neg")
    return p.rounded(f"{function}({p.pick()})")


@template(2)
def steep(p):
    x = p.pick(exact=True)
    function = p.one("exp", "expm1", "sin", "cos", "sqrt", "log1p", "log", "rsqrt")
    return p.rounded(f"{function}(clamp({x} to {p.float}, {0.25 if function in ('log', 'rsqrt') else -0.75}, 3))")


@template(3)
def jumping(p):
    x, y = p.pick(exact=True), p.one(p.pick(exact=True), 0, 1)
    function, relation = p.one("floor", "ceil", "round", "sign", "square"), p.one("<", "<=", "==", "!=", ">", ">=")
    return p.one(f"{function}({x})", f"{x} {relation} {y}", f"{x} to {p.one(*DTYPES)}", f"{x} {p.one('&', '|')} {y}")


@template(2)
def choosing(p):
    mask, x = p.pick(BOOL), p.pick()
    return p.one(f"where({mask}, {x}, {p.pick()})", f"masked_fill({x}, !{mask}, 1)", f"where({mask}, 2, {x})")


@template(4)
def reduction(p):
    function = p.one("sum", "sum", "mean", "max", "min", "any", "all", "var", "logsumexp", "argmax", "argmin", "prod")
    x = p.pick(*[INT] * (function == "prod"), exact=function.startswith("arg"), rank=1)
    text = p.one(
        f"{function}({x})",
        *[f"{function}({x}, over={p.axis(x)})"] * 3,
        f"{function}({x}, over=({p.axis(x)}, {p.axis(x)}))",
    )
    if function == "prod":  # A huge factor would magnify the rounding in whatever it is later multiplied by.
        return f"{text} % 11"
    return text if function in ("max", "min") else p.rounded(text)


@template(3)
def along(p):
    function = p.one("softmax", "log_softmax", "layer_norm", "rms_norm", "cumsum")
    x = p.pick(exact=function.endswith("norm"), rank=1)
    return p.rounded(f"{function}({x}, over={p.axis(x)}{', eps=0.5' * function.endswith('norm')})")


@template(3)
def moving(p):
    x = p.pick(rank=1)
    over = f"over={p.axis(x)}"
    return p.one(
        f"flip({x}, {over})",
        f"roll({x}, {p.one('t', 1, -3)}, {over})",
        f"pad({x}, {p.one(0, 2)}, {p.one(1, 'a')}, {over}, value={p.one(0, 1)})",
        f"concat({x}, {p.pick()}, {over})",
        f"stack({x}, {p.pick()})",
    )


@template(5)
def product(p):
    x, y = p.pick(FLOAT, INT, rank=1), p.pick(FLOAT, INT, rank=1)
    operands = [x, y, p.pick(FLOAT, INT)][: p.one(2, 2, 2, 3)]
    labels = list(dict.fromkeys(label for v in operands for label in p.labels(v)))
    output = p.random.sample(labels, p.random.randint(0, min(len(labels), 3)))
    pattern = f"{', '.join(' '.join(p.labels(v)) for v in operands)} -> {' '.join(output)}"
    return p.rounded(p.one(f"{x} @ {y}", *[f"einsum({', '.join(map(str, operands))}: {pattern})"] * 2))


@template(4)
def pattern(p):
    x = p.pick(rank=1)
    labels, given = p.labels(x), ""
    left = list(labels)
    if p.random.random() < 0.5:
        i, inner, outer = p.random.randrange(len(labels)), f"{p.new}i", f"{p.new}o"
        left[i], labels[i : i + 1], given = f"({outer} {inner})", [outer, inner], f", {inner}={p.one(1, 2, 5, 'P')}"
    function, extra = p.one("rearrange", "rearrange", "repeat", "reduce"), ""
    labels = p.random.sample(labels, len(labels))
    if function == "repeat":
        labels.insert(p.random.randint(0, len(labels)), p.one("2", "3", "a"))
    elif function == "reduce":
        labels, extra = labels[1:], p.rounded(f", {p.one('sum', 'max', 'mean')}")
    if len(labels) > 1 and p.random.random() < 0.6:
        i = p.random.randrange(len(labels) - 1)
        labels[i : i + 2] = [f"({labels[i]} {labels[i + 1]})"]
    return f"{function}({x}, {' '.join(left)} -> {' '.join(labels)}{extra}{given})"


@template(4)
def slicing(p):
    x = p.pick(rank=1)
    forms = [":", ":", ":", "1:", ":-1", "1:-1", "::2", "1::3", "-2:", ":P", ":a", "a:", "0", "-1", "t", "None"]
    return f"{x}[{'..., ' * p.one(0, 0, 1)}{', '.join(p.one(*forms) for _ in range(p.random.randint(1, x.type.rank)))}]"


@template(4)
def gathering(p):
    x, ids = p.pick(rank=1), p.pick(INT)
    size = p.axis(x)
    safe = p.one(f"(({ids} to i64) % max({size}, 1))", f"(({ids} to i64) % 2 - 1)", ids)
    skip = ":, " * [axis.name for axis in x.type.axes].index(size)
    return p.one(
        f"{x}[{skip}{safe}]",
        f"{x}[{safe}, ..., {safe}]",
        f"take_along({x}, {safe}, over={size})",
        f"one_hot({safe}, {size})",
        f"scatter_add({x}, {safe}, {x}[{safe}])" if x.type.dtype.kind is INT else f"{x}[{safe}]",
    )


@template(3)
def masking(p):
    x, mask = p.pick(rank=1), p.one(f"{p.pick(exact=True, rank=1)} > 0", p.pick(exact=True, rank=1))
    return p.one(
        f"{x}[{mask}]",
        f"{x}[..., {mask}]",
        f"nonzero({mask})",
        f"nonzero({mask})[1]",
        f"nonzero({mask}, size=R)",
        p.rounded(f"{p.one('sum', 'mean', 'max')}({x}[{mask}] * 2)"),
    )


@template(1)
def ordering(p):
    x = p.pick(exact=True, rank=1)
    call = p.one(f"sort({x}, over={p.axis(x)}, descending=t > 0)", f"topk({x}, 2, over={p.axis(x)})")
    return f"{call}[{p.one(0, 1)}]"


@template(1)
def making(p):
    n, m = p.one(*GENERICS, *DIMS), p.one(*GENERICS, *DIMS)
    return p.one(f"arange({n})", f"causal[{n} {m}]", f"eye({n}) to {p.float}", f"full({p.float}[{n} {m}], s)")


@template(2)
def attention(p):
    x, y = p.pick(FLOAT, exact=True, rank=2), p.pick(FLOAT, exact=True, rank=2)
    (*batch, n, d), m = p.labels(x), f"{p.new}m"
    batch = " ".join(batch)
    mask = p.one(
        f"!causal[{n} {m}]", f"arange({m}) > arange({n})[:, None] + t", f"arange({m}) >= 3", f"arange({m}) < 0"
    )
    scores = f"einsum({x}, {y}: {batch} {n} {d}, {batch} {m} {d} -> {batch} {n} {m}) |> masked_fill({mask}, -inf)"
    return p.rounded(
        f"{scores} |> softmax(over={m}) |> einsum({y}: {batch} {n} {m}, {batch} {m} {d} -> {batch} {n} {d})"
    )


@template(3)
def comprehension(p):
    x, y = p.pick(rank=1), p.pick(rank=1)
    n, m = x.type.axes[0].size, y.type.axes[-1].size
    return p.one(
        f"[{x}[i] * i for i in {n}]",
        f"[{x}[i + 1] - {x}[i] for i in max({n} - 1, 0)]",
        f"[{x}[i] + {y}[..., j] for i in {n}, j in {m}]",
        p.rounded(f"[sum([{x}[i + k] * (k - 1) for k in 2]) for i in {n} - 1]"),
        f"[{x}[{n} - 1 - i // 2] for i in {n}]",
        f"[sum({x}[:i]) for i in {n}]",
    ).replace("?", "")


@template(3)
def loop(p):
    x, y, v = p.pick(rank=1), p.pick(), p.new
    body = p.one(
        f"{v}[i] = {v}[i] + {y}",
        f"{v}[i] = {x}[{x.type.axes[0].size} - 1 - i]",
        f"{v} = maximum({v}, {y}) - 1",
        f"{v} = roll({v}, 1, over={p.axis(x)})",
        f"{v}[:i] = {v}[1 : i + 1]",
        f"if i % 2 == 0:\n        {v}[i] = 1\n    else:\n        {v} = -{v}",
        f"if i > t:\n        break\n    {v}[i] = -{x}[i]",
    )
    return f"{v} = {x}\nfor i in {x.type.axes[0].size}:\n    {body}"


@template(2)
def branch(p):
    x, y, v = p.pick(), p.pick(), p.new
    condition = p.one("t > 0", "a > 3", f"any({p.pick(exact=True)} > 1)")
    change = p.one(f"{v} = {v} + {y}", f"{v}[0] = 1", f"{v}[..., 1:] = {v}[..., :-1]", f"{v}[::2] = 0")
    return f"{v} = {x}\nif {condition}:\n    {change}"
