"""Each pass on the `ss` dialect, alone, from text to text. Source positions are left out."""

import re
import textwrap
from pathlib import Path

import pytest

from shapescript.dialect import mlir
from shapescript.dialect.autodiff import entries, functions
from shapescript.dialect.autodiff.marks import erase_marks
from shapescript.dialect.context import session
from shapescript.dialect.text.parser import parse_module
from shapescript.dialect.text.printer import print_module
from shapescript.dialect.transforms.comprehensions import batch_comprehensions
from shapescript.dialect.transforms.loop_checks import skip_passing_checks
from shapescript.dialect.transforms.loop_layouts import transpose_around_loops
from shapescript.dialect.transforms.masking import mask_reductions
from shapescript.dialect.transforms.pruning import prune
from shapescript.dialect.transforms.range_checks import form_range_checks
from shapescript.dialect.transforms.scan_conversions import convert_in_scans
from shapescript.dialect.transforms.simplify import simplify

PASSES = {
    "batch_comprehensions": batch_comprehensions,
    "mask_reductions": mask_reductions,
    "simplify": simplify,
    "skip_passing_checks": skip_passing_checks,
    "transpose_around_loops": transpose_around_loops,
    "erase_marks": erase_marks,
    "form_range_checks": form_range_checks,
    "convert_in_scans": convert_in_scans,
    "prune": lambda module: prune(mlir.functions(module)[0]),
    "forward_entry": lambda module: entries.forward_entry(module, [0]),
    "backward_entry": lambda module: entries.backward_entry(module, [0], [0]).module,
    "vjp": lambda module: functions.vjp(module, [0], [0]).module,
    "jvp": lambda module: functions.jvp(module, [0]).module,
    "batch": lambda module: functions.batch(module, [0]).module,
}
# A file has a line `passes: a, b`, a function, a line `=>`, and what the passes make of the function.
CASES = sorted(Path(__file__).with_name("passes").glob("*.txt"))


def applied(names, text):
    with session():
        module = parse_module(text)
        for name in names:
            module = PASSES[name](module) or module
            module.operation.verify()
        mlir.clean(module)
        printed = print_module(module)
        assert print_module(parse_module(printed)) == printed
    return re.sub(r"  // \S+$", "", printed, flags=re.MULTILINE)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_pass(path):
    names, before, after = re.fullmatch(r"passes: (.*?)\n(.*)\n=>\n(.*)\n", path.read_text(), re.DOTALL).groups()
    assert applied(names.split(", "), before) == after


def test_every_pass_has_a_case():
    assert {name for path in CASES for name in path.read_text().split("\n")[0][8:].split(", ")} == set(PASSES)


@pytest.mark.parametrize(
    ("line", "message"),
    [("%1 = ss.map neg %9 : f32[n]", "line 3: %9 is not defined"), ("%1 = neg %0", "line 3: expected an op")],
)
def test_wrong_text_is_refused_with_its_line(line, message):
    text = f"""\
        func @f(%checks, n) {{
          %0 = ss.argument <0> : f32[n]
          {line}
          return %0
        }}"""
    with session(), pytest.raises(SyntaxError, match=message):
        parse_module(textwrap.dedent(text))
