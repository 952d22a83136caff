"""Finds what run-time sizes must be multiples of, for the rows of a kernel's large operands to start on a vector.

Triton is told only what the host has checked. So a poor choice here costs speed, and never a right answer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from shapescript.dialect.sizes import Size, Symbol
from shapescript.lowering.cuda.steps import Steps
from shapescript.lowering.shapes import element_bytes

VECTOR_BYTES = 16
_MOST_LANES = 8


def _wanted(steps: Steps) -> Iterator[tuple[Size, int]]:
    """Each size that should be a whole number of vectors, and the elements in such a vector."""
    has_reductions = any(step.op.combiner for step in steps.all)
    for step in steps.all:
        if has_reductions and not (step.inner_loops or step.summed_loops):
            continue  # It has one value for each row.
        for layout in step.layouts:
            runs = [n for n, stride in zip(layout.shape, layout.strides, strict=True) if stride == 1 and n != 1]
            if runs and (step.op.product or 0 not in layout.strides):
                lanes = min(VECTOR_BYTES // element_bytes(layout.root.type.element_type), _MOST_LANES)
                jumps = [stride for stride in layout.strides if stride != 1]
                yield from ((size, lanes) for size in (*runs, *jumps, layout.offset))


def find_multiples(steps: Steps) -> dict[Symbol, int]:
    # A tile's extent is a multiple of whatever divides both its full size and the whole axis.
    known = {**steps.largest, **{axis.extent: axis.tile + axis.size for axis in steps.fixed}}
    positions = {axis.position for axis in steps.fixed}
    terms = [(*term, lanes) for size, lanes in _wanted(steps) for term in size.substitute(known).terms]
    chosen: dict[Symbol, int] = {}
    for monomial, factor, lanes in sorted(terms, key=lambda term: len(term[0])):
        symbols = [atom for atom, _ in monomial if isinstance(atom, Symbol) and atom not in positions]
        missing = lanes // math.gcd(int(factor) * math.prod(chosen.get(symbol, 1) for symbol in symbols), lanes)
        if symbols and missing > 1:
            chosen[symbols[-1]] = chosen.get(symbols[-1], 1) * missing
    return chosen
