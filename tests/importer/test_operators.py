"""A seeded sample of PyTorch's operators, and the table of them all. `make test-operators` runs every one."""

import random
import re
from pathlib import Path

import operator_samples
import pytest
import torch

from shapescript.importer import decompositions
from shapescript.importer.rules import find_rule

TABLE = (Path(__file__).parents[2] / "docs/operators.md").read_text("utf-8")
PASSING = re.findall(r"`(\S+)`", TABLE.partition("## All in ShapeScript")[2].partition("##")[0])


def test_a_sample_of_the_operators_that_the_table_says_pass():
    for name in random.Random(0).sample(PASSING, 6):
        assert operator_samples.check(name, 2) == (operator_samples.PASSES, ""), name


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_core_operator_has_a_rule_or_a_decomposition():
    names = (name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    operators = (getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names)
    # Tracing has replaced the operators that write in place before a rule is looked for.
    core = [op for op in operators if torch.Tag.core in op.tags and not op._schema.is_mutable]
    left = {op._opname for op in core if not find_rule(op) and op not in decompositions.table()}
    # These have complex results or operands, or give Python's numbers.
    assert {name for name in left if not name.startswith("sym_")} == {"_fft_c2r", "_fft_r2c", "_local_scalar_dense"}
