"""Makes a failing case smaller, for as long as it fails in the same way."""

import copy
import time
from dataclasses import replace


def _blocks(statements):
    yield statements
    for each in statements:
        if each.body is not None:
            yield from _blocks(each.body)


def _lists(case):
    """Every list that may lose an item."""
    program = case.program
    yield from (block for function in program.functions[::-1] for block in _blocks(function.body))
    yield from (program.main.results, program.functions, program.main.parameters)


def _smaller(case):
    for number in case.rounds if len(case.rounds) > 1 else ():
        yield replace(case, rounds=(number,))
    for i, items in enumerate(_lists(case)):
        for j in reversed(range(len(items) - (items is case.program.functions))):
            # An item goes, or a block's statements take the block's place.
            for replacement in ([], *filter(None, [getattr(items[j], "body", None)] * hasattr(items[j], "text"))):
                other = copy.deepcopy(case)
                list(_lists(other))[i][j : j + 1] = copy.deepcopy(replacement)
                if other.program.checked():
                    yield other
    for largest in (2, 4, 13):
        if largest < case.largest:
            yield replace(case, largest=largest)


def shrink(case, fails, seconds=float("inf")):
    """`fails` says whether a case still has the fault. After `seconds`, the smallest so far is given."""
    deadline, skipped, has_shrunk = time.monotonic() + seconds, 0, False
    while True:
        # What could not go a moment ago is tried again only in the next pass.
        for i, other in enumerate(_smaller(case)):
            if time.monotonic() > deadline:
                return case
            if i >= skipped and fails(other):
                case, skipped, has_shrunk = other, i * (other.rounds == case.rounds), True
                break
        else:
            if not has_shrunk:
                return case
            skipped, has_shrunk = 0, False
