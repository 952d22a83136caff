"""Finds the sums that can be taken in the same pass as the maximum that their terms are shifted by.

A term must be `exp(t - max(t))`, times factors that are the same all along the loop, and perhaps times values
that do not need the maximum, such as attention's values and its dropout. Such a sum can use the maximum so far,
and be rescaled whenever that grows.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.sizes import Size
from shapescript.lowering.cuda.steps import Element, Place, Result, Source, Step, Steps, loop_place
from shapescript.lowering.linalg.generics import loop_symbol

_CONVERSIONS = ("arith.extf", "arith.truncf")


class Scale(NamedTuple):
    """A multiplication of each weight by a value of some step's body."""

    step: Step
    value: ir.Value
    place: Place


@dataclass(frozen=True)
class SoftmaxSum:
    """Its places are in terms of the summing step's loops."""

    peak: Result
    factors: tuple[tuple[ir.OpView, Source], ...] = ()  # each multiplication or division, and what by
    partner: ir.Value | None = None  # what the summing step multiplies each weight by
    scales: tuple[Scale, ...] = ()  # what each weight is multiplied by before that

    def can_compute(self, step: Step, value: ir.Value) -> bool:
        """What is computed inside the pass cannot wait for what the pass gives."""
        sources = (step.sources[element] for element in step.needs(value)[1])
        return not any(isinstance(x, Result) and self.peak.step in x.step.upstream for x in sources)


class _Matcher:
    def __init__(self, step: Step) -> None:
        self.loop, self.extent, self.element = loop_symbol(step.op.rank), step.extents[-1], step.op.element
        self.numbers: dict[Hashable, int] = {}
        self.weight = functools.cache(self._weight)  # A value that is squared again and again has many paths to it.

    def varies(self, source: Source) -> bool:
        place = (source.offset,) if isinstance(source, Element) else source.place
        return any(self.loop in at.symbols() for at in place)

    def number(self, step: Step, value: ir.Value, place: Place) -> Hashable:
        """The same for two values that are computed alike."""
        ops, elements = step.needs(value)
        known: dict[ir.Value, Hashable] = {element: step.sources[element].at(place) for element in elements}

        def of(operand: ir.Value) -> Hashable:
            constant = mlir.constant_value(operand)
            return known.get(operand, operand) if constant is None else (repr(constant), str(operand.type))

        for op in ops:
            key: Hashable = (
                op.name,
                str(op.result.type),
                *map(of, op.operands),
                *(str(op.attributes[name]) for name in op.attributes),
            )
            if op.name in ("linalg.index", "scf.if"):
                key = step.indices(place)[mlir.number(op, "dim")] if op.name == "linalg.index" else op.result
            known[op.result] = self.numbers.setdefault(key, len(self.numbers))
        return of(value)

    def _weight(self, step: Step, value: ir.Value, place: Place) -> SoftmaxSum | None:
        if value in step.sources:
            source = step.sources[value].at(place)
            if isinstance(source, Element) or source.step.op.combiner:
                return None
            return self.weight(source.step, source.step.op.value, source.place)
        if (op := mlir.defined_by(value, *_CONVERSIONS)) is not None:
            return self.weight(step, op.operands[0], place)
        if (op := mlir.defined_by(value, "arith.mulf", "arith.divf")) is not None:
            a, b = op.operands
            for weight, factor in ((a, b), (b, a))[: 1 + (op.name == "arith.mulf")]:
                if factor.type != self.element or not (found := self.weight(step, weight, place)):
                    continue
                if factor in step.sources and not self.varies(source := step.sources[factor].at(place)):
                    return replace(found, factors=(*found.factors, (op, source)))
                if op.name == "arith.mulf" and found.can_compute(step, factor):
                    return replace(found, scales=(*found.scales, Scale(step, factor, place)))
            return None
        power = mlir.defined_by(value, "math.exp")
        shift = None if power is None else mlir.defined_by(power.operands[0], "arith.subf")
        return None if shift is None else self.shifted(step, shift.operands[0], shift.operands[1], place)

    def shifted(self, step: Step, value: ir.Value, by: ir.Value, place: Place) -> SoftmaxSum | None:
        peak = step.sources[by].at(place) if by in step.sources else None
        if not isinstance(peak, Result) or self.varies(peak):
            return None
        op = peak.step.op
        if op.combiner != "max" or op.element != self.element or peak.step.extents[op.rank :] != (self.extent,):
            return None
        theirs = self.number(peak.step, op.value, (*peak.place, Size.of(self.loop)))
        return SoftmaxSum(peak) if theirs == self.number(step, value, place) else None


def find_softmax_sums(steps: Steps) -> dict[Step, SoftmaxSum]:
    return {step: found for step in steps.all if (found := _as_softmax_sum(step))}


def _as_softmax_sum(step: Step) -> SoftmaxSum | None:
    op = step.op
    if op.combiner != "add" or len(step.summed_loops) != 1:
        return None
    matcher, place = _Matcher(step), loop_place(len(step.extents))
    if (found := matcher.weight(step, op.value, place)) and not found.scales:
        return found
    multiply = mlir.defined_by(op.value, "arith.mulf")
    for weight, partner in () if multiply is None else (list(multiply.operands), list(multiply.operands)[::-1]):
        if (found := matcher.weight(step, weight, place)) and found.can_compute(step, partner):
            return replace(found, partner=partner)
    return None
