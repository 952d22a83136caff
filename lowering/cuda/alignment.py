"""Finds what run-time sizes must be multiples of, for the rows of a kernel's large operands to start on a vector.

Triton is told only what the host has checked. So a poor choice here costs speed, and never a right answer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_mlir import ir

from shapescript.dialect.sizes import Size, Symbol
from shapescript.lowering.cuda.steps import Steps
from shapescript.lowering.linalg.shapes import element_bytes, root_of

VECTOR_BYTES = 16
_MOST_LANES = 8
_MOST_SINGLED_OUT = 3  # With more sizes than this, a plan for each would take too long to compile.


@dataclass(frozen=True)
class Alignment:
    """Every buffer starts on a vector, except the `loose` ones."""

    multiples: Mapping[Symbol, int] = field(default_factory=dict)
    loose: frozenset[ir.Value] = frozenset()

    def divides(self, size: Size, lanes: int) -> bool:
        scaled = size.substitute({symbol: Size.of(symbol) * n for symbol, n in self.multiples.items()})
        return all(factor % lanes == 0 for _, factor in scaled.terms)


class _Wish(NamedTuple):
    """A size that should be a whole number of vectors, for the sake of a buffer."""

    buffer: ir.Value
    size: Size
    lanes: int


def _wishes(steps: Steps) -> Iterator[_Wish]:
    has_rows = any(step.inner_loops or (step.op.combiner and not step.op.contraction) for step in steps.all)
    for step in steps.all:
        if has_rows and not (step.inner_loops or step.summed_loops):
            continue  # It has one value for each row.
        for layout in step.layouts:
            runs = [n for n, stride in zip(layout.shape, layout.strides, strict=True) if stride == 1 and n != 1]
            if runs and (step.op.contraction or 0 not in layout.strides):
                lanes = min(VECTOR_BYTES // element_bytes(layout.root.type.element_type), _MOST_LANES)
                jumps = [stride for stride in layout.strides if stride != 1]
                for size in (*runs, *jumps, layout.offset):
                    yield _Wish(root_of(layout.root), size.substitute(steps.largest), lanes)


def _multiples(wishes: Sequence[_Wish]) -> dict[Symbol, int]:
    terms = [(*term, wish.lanes) for wish in wishes for term in wish.size.terms]
    chosen: dict[Symbol, int] = {}
    for monomial, factor, lanes in sorted(terms, key=lambda term: len(term[0])):
        symbols = [atom for atom, _ in monomial if isinstance(atom, Symbol)]
        missing = lanes // math.gcd(int(factor) * math.prod(chosen.get(symbol, 1) for symbol in symbols), lanes)
        if symbols and missing > 1:
            chosen[symbols[-1]] = chosen.get(symbols[-1], 1) * missing
    return chosen


def find_alignments(steps: Steps) -> list[Alignment]:
    """First every operand is aligned. Then those that do not need one size are, for each size, and last no size is."""
    wishes = list(_wishes(steps))
    every = _multiples(wishes)

    def without(*odd: Symbol) -> Alignment:
        rest = Alignment({symbol: n for symbol, n in every.items() if symbol not in odd})
        spoilt = [w for w in wishes if Alignment(every).divides(w.size, w.lanes) and not rest.divides(w.size, w.lanes)]
        loose = frozenset(wish.buffer for wish in spoilt)
        kept = _multiples([wish for wish in wishes if wish.buffer not in loose])
        return Alignment({symbol: n for symbol, n in kept.items() if symbol not in odd}, loose)

    singles = [without(symbol) for symbol in every] if len(every) <= _MOST_SINGLED_OUT else []
    return [Alignment(every), *(x for x in singles if x.multiples), *([without(*every)] if every else ())]
