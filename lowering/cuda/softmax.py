"""Finds the sums that can be taken in the same pass as the maximum that their terms are shifted by.

A term must be `exp(t - max(t))`, times factors that are the same all along the loop, and perhaps
times one more value. Such a sum can use the maximum so far, and be rescaled whenever that grows.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.sizes import Size
from shapescript.lowering.cuda.steps import Element, Place, Result, Source, Step, Steps, loop_place
from shapescript.lowering.linalg.generics import loop_symbol

_CONVERSIONS = ("arith.extf", "arith.truncf")


@dataclass(frozen=True)
class SoftmaxSum:
    """Its places are in terms of the summing step's loops."""

    peak: Result
    factors: tuple[tuple[ir.OpView, Source], ...] = ()  # each multiplication or division, and what by
    partner: ir.Value | None = None  # what the summing step multiplies each weight by


class _Matcher:
    def __init__(self, step: Step) -> None:
        self.loop, self.extent, self.element = loop_symbol(step.op.rank), step.extents[-1], step.op.element
        self.numbers: dict[Hashable, int] = {}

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

    def weight(self, step: Step, value: ir.Value, place: Place) -> SoftmaxSum | None:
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
                if factor in step.sources and factor.type == self.element:
                    source = step.sources[factor].at(place)
                    if not self.varies(source) and (found := self.weight(step, weight, place)):
                        return replace(found, factors=(*found.factors, (op, source)))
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
    if found := matcher.weight(step, op.value, place):
        return found
    multiply = mlir.defined_by(op.value, "arith.mulf")
    for weight, partner in () if multiply is None else (list(multiply.operands), list(multiply.operands)[::-1]):
        if found := matcher.weight(step, weight, place):
            sources = [step.sources[element] for element in step.needs(partner)[1]]
            # The partner is computed inside the pass, so it cannot wait for what the pass gives.
            if not any(isinstance(x, Result) and found.peak.step in x.step.upstream for x in sources):
                return replace(found, partner=partner)
    return None
