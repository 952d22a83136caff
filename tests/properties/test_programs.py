"""The compiled backends agree with the PyTorch one on generated programs, which use all of the language."""

import inspect
import itertools
import re
from random import Random

import pytest
from generator import generate, writer
from generator.agreement import Case, Disagreement
from generator.programs import PATH
from generator.shrinking import shrink

from shapescript.frontend.builtins import BUILTINS
from shapescript.frontend.source import Source
from shapescript.frontend.syntax import lexer, parser
from shapescript.frontend.syntax import nodes as syntax

SAMPLE = {("native", False): 28, ("cuda-interpreter", False): 12, ("native", True): 7, ("cuda-interpreter", True): 3}


@pytest.mark.parametrize(
    ("backend", "for_gradients", "seed"), [(*kind, seed) for kind, count in SAMPLE.items() for seed in range(count)]
)
@pytest.mark.sampled
def test_backends_agree(backend, for_gradients, seed):
    case = Case.of(seed, backend, for_gradients)
    print(case)
    case.check()


def constructs(text):
    """The kinds of node, the keywords and the builtins in a source."""
    found = set(re.findall(r"\w+", text)) & set(lexer.KEYWORDS)
    for node in syntax.walk(parser.parse(Source("generated.ss", text), lambda _: None)):
        found.add(type(node).__name__)
        match node:
            case syntax.Call(callee=callee) | syntax.Subscript(value=syntax.Name() as callee):
                found.add(callee.text)
            case syntax.Binary(operator=operator):
                found.add(operator)
            case syntax.Unary(operator=operator):
                found.add(f"unary {operator}")
    return found


def test_the_generator_writes_all_of_the_language(monkeypatch):
    """If this fails for a new node, keyword or builtin, give `generator` a template that uses it."""
    kinds = [kind for kind in vars(syntax).values() if inspect.isclass(kind) and issubclass(kind, syntax.Node)]
    nodes = {kind.__name__ for kind in kinds if not kind.__subclasses__()} - {"Unparsed"}
    missing = {*nodes, *lexer.KEYWORDS, *BUILTINS} - constructs(PATH.with_name("library.ss").read_text())
    seeds = map(Random, range(600))
    for _, random in zip(range(30), seeds, strict=False):
        missing -= constructs(generate(random).source())

    def define(self, text, checked=writer.Writer.define):
        """The rare ones are found sooner if the checker sees only what has something new."""
        if missing.isdisjoint(constructs(f"fn f():\n    {text}")):
            raise writer.Unfit
        checked(self, text)

    monkeypatch.setattr(writer.Writer, "define", define)
    while missing and (random := next(seeds, None)):
        p = writer.start(random)
        p.fill(10, writer.EXPRESSIONS)
        p.fill(1, writer.STATEMENTS)
        p.program.functions.append(p.function)
        missing -= constructs(p.program.source())
    assert not missing


@pytest.mark.long
def test_a_failure_shrinks_to_its_cause():
    def fails(case):
        return "  break" in case.program.main.source()

    cases = (Case.of(seed, "native", False) for seed in range(100))
    case = next(case for case in cases if fails(case) and case.program.source().count("\n") > 20)
    small = shrink(case, fails)
    lines = [
        line.split()[0].rstrip("0123456789") for line in small.program.source().partition("fn ")[2].splitlines()[1:]
    ]
    assert lines in (["for", "break", "return"], ["left", "while", "left", "break", "return"])  # `left` is a counter.
    assert (len(small.rounds), small.largest) == (1, 2)


@pytest.mark.parametrize(("dtype", "factor"), [("bf16", 0), ("f32", 1.01)])
def test_a_wrong_gradient_is_noticed(dtype, factor, monkeypatch):
    """The oracle plays both sides, with the gradients of one side scaled."""

    def spoilt(function, *others, outcome=Case.outcome):
        found = outcome(case, oracle, *others)
        if function is oracle or isinstance(found, str):
            return found
        matters.append(any(x.abs().max() > 0.01 and x.isfinite().all() for x in found[2] if x.numel()))
        return *found[:2], [x * factor for x in found[2]]

    seeds, noticed = (
        (seed for seed in range(1000) if writer.start(Random(f"{seed} native True"), True).float == dtype),
        [],
    )
    for seed in itertools.islice(seeds, 10):
        case = Case.of(seed, "native", True)
        oracle, matters = case.compiled("torch"), []
        monkeypatch.setattr(case, "outcome", spoilt)
        try:
            for number in case.rounds:
                case.compare(None, oracle, number)
            noticed += [False] * any(matters)
        except Disagreement:
            noticed.append(True)
    assert len(noticed) >= 4 and all(noticed)
