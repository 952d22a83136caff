"""A generated program as a tree of lines, with its source and its random arguments."""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import torch

from shapescript.dialect.types import DTYPES, Kind
from shapescript.frontend import program
from shapescript.frontend.source import Source

PATH = Path(__file__).with_name("generated.ss")  # No such file exists, but imports are found beside it.
GENERICS = ("a", "b", "c")
DIMS = {"P": 2, "Q": 5, "R": 19}
SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 13, 16, 17, 37, 67)
BOUNDS = {"Unit": (0, 4), "NonNeg": (0, 8), "Pos": (1, 8), "Signed": (-6, 8)}  # in quarters
ITEMS = {
    "Signed|doubled|scaled|summed|waves": "from library import Signed, doubled, scaled, summed, waves",
    "schedule": "devices cpu, cuda",
    **{name: f"dim {name} = {value}" for name, value in DIMS.items()},
    "Real|Pair": "dtype Real = {float}",
    "HALF": "const HALF = 1 / 2",
    "Small": "domain Small = -40..40",
    "Pair": "struct Pair(d):\n    row: Real[d]\n    one: Real[] = 1",
}


def doubled(x):
    return x * 2


@dataclass
class Statement:
    text: str
    body: list | None = None
    # For an early `return`: what it gives for each result that exists by then. It gives ones for the others.
    given: dict | None = None

    def source(self, results):
        if self.given is not None:
            return f"return {', '.join(self.given.get(x.name, f'ones({x.type})') for x in results)}".strip()
        return self.text if self.body is None else f"{self.text}\n{block_source(self.body, results)}"


def block_source(statements, results):
    return textwrap.indent("\n".join(each.source(results) for each in statements) or "idle = 0", "    ")


@dataclass
class Parameter:
    name: str
    dtype: str
    axes: list
    domain: str = ""
    is_mut: bool = False
    form: str = "tensor"  # or "struct" for a `Pair`, or "list" for two of them

    def __str__(self):
        axes = " ".join(self.axes)
        types = {"struct": f"Pair({axes})", "list": f"Pair({axes})[2]"}
        tensor = f"{self.dtype} {self.domain}".strip() + f"[{axes}]"
        return f"{'mut ' * self.is_mut}{self.name}: {types.get(self.form, tensor)}"

    def argument(self, random, sizes):
        shape = [sizes[name] for name in self.axes]
        if self.form == "tensor":
            return self.tensor(random, shape, sizes)
        pairs = [{"row": self.tensor(random, shape, sizes), "one": self.tensor(random, [], sizes)} for _ in range(2)]
        if not self.is_mut and random.random() < 0.2:
            del pairs[0]["one"]
        return pairs if self.form == "list" else pairs[0]

    def tensor(self, random, shape, sizes):
        """Floats are quarters, so that ties and kinks are met often. One in twenty may leave its domain."""
        low, high = BOUNDS.get(self.domain, (-8, 8))
        if self.domain.startswith("Index"):
            low, high = 0, max(sizes[self.domain[6:-1]] - 1, 0)
        low -= random.random() < 0.05
        order, step = random.sample(range(len(shape)), len(shape)), random.choice([1, 1, 2])
        generator, dtype = torch.Generator().manual_seed(random.getrandbits(32)), DTYPES[self.dtype]
        values = torch.randint(low, high + 1, [shape[i] * step + 1 for i in order], generator=generator)
        values = {Kind.FLOAT: values / 4, Kind.INT: values, Kind.BOOL: values > 0}[dtype.kind]
        values = values.to(getattr(torch, dtype.torch_name))[(slice(1, None, step),) * len(shape)]
        values = values.permute([order.index(i) for i in range(len(shape))])
        return values.contiguous() if self.is_mut or random.random() < 0.5 else values


@dataclass
class Result:
    name: str
    type: str
    exact: bool


@dataclass
class Function:
    name: str
    parameters: list
    body: list = field(default_factory=list)
    results: list = field(default_factory=list)
    schedule: str = ""

    def source(self):
        returns = f" -> ({', '.join(x.type for x in self.results)})" if self.results else ""
        parameters = ", ".join([*map(str, self.parameters), "t: int", "m: size", "s = 0.5"])
        last = Statement("return", given={x.name: x.name for x in self.results})
        body = block_source([*self.body, last], self.results)
        return f"{self.schedule}fn {self.name}({parameters}){returns}:\n{body}\n"


@dataclass
class Program:
    float: str
    for_gradients: bool
    functions: list = field(default_factory=list)  # The last is `f`, which Python calls.
    inexact: set = field(default_factory=set)  # the `mut` parameters of `f` that may differ by rounding

    @property
    def main(self):
        return self.functions[-1]

    def source(self):
        functions = "".join(function.source() for function in self.functions)
        items = [item for words, item in ITEMS.items() if re.search(rf"\b({words})\b", functions)]
        return "".join(f"{item.format(float=self.float)}\n" for item in items) + functions

    def checked(self):
        """What the checker makes of it, or None if it finds an error."""
        found = program.analyse(Source(str(PATH), self.source()))
        return None if any(diagnostic.severity == "error" for diagnostic in found.diagnostics) else found

    def arguments(self, seed, largest):
        """Each parameter has its own stream, so that it keeps its values while the program shrinks."""
        random = Random(seed)
        sizes = {name: random.choice([size for size in SIZES if size <= largest]) for name in GENERICS} | DIMS
        tensors = [each.argument(Random(f"{seed} {each.name}"), sizes) for each in self.main.parameters]
        return [*tensors, random.randint(-1, 3), random.randint(0, 4), random.choice([0.5, -1.25, 2.0])]
