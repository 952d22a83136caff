"""Prints the scalar ops of a step's body, on blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.sizes import ZERO, Size
from shapescript.lowering.cuda.blocks import Dim
from shapescript.lowering.cuda.places import Places
from shapescript.lowering.cuda.spelling import constant, scalar_from_slot, slots, spell
from shapescript.lowering.cuda.steps import Element, Place, Source, Step, moved
from shapescript.lowering.cuda.text import Block
from shapescript.lowering.kernel.masked_loops import STEPS, margin_of

Read = Callable[[Source, ir.Type, Sequence[Dim]], Block]


def _is_short(size: Size) -> bool:
    """Whether a size stays within 32 bits, if its symbols are as small as a narrow plan knows them to be."""
    factors = [int(factor) for monomial, factor in size.terms if monomial]
    is_linear = all(Size([(monomial, 1)]).atom in size.symbols() for monomial, _ in size.terms if monomial)
    is_small = all(abs(int(factor)) < 1 << 20 for _, factor in size.terms)
    return is_linear and is_small and all(sum(max(sign * n, 0) for n in factors) <= 2 for sign in (1, -1))


class Bodies:
    """With `is_rough`, every result is rounded to 16 bits, which hides the bits that a quicker `exp` loses."""

    def __init__(self, places: Places, read: Read, is_rough: bool) -> None:
        self.is_rough = is_rough
        self.places, self.text, self.steps, self.read = places, places.text, places.steps, read
        # Rounding to bf16 and widening again is most of what a bf16 body does, so each is done as seldom as can be.
        self._widened: dict[str, str] = {}  # for a bf16 block, an f32 block of the same values
        self._exact: set[str] = set()  # the f32 blocks that bf16 can hold

    def compute(self, step: Step, value: ir.Value, place: Place, order: Sequence[Dim]) -> Block:
        ops, elements = step.needs(value)
        known = {element: self.read(step.sources[element].at(place), element.type, order) for element in elements}

        def block(operand: ir.Value) -> Block:
            return known.get(operand) or self._outer(operand)

        for op in ops:
            if op.name == "linalg.index":
                known[op.result] = self.places.size(step.indices(place)[mlir.number(op, "dim")], order, is_wide=True)
            elif op.name in ("tensor.extract", "scf.if"):
                extract = op if op.name == "tensor.extract" else mlir.body(op).operations[0]
                known[op.result] = self._gather(step, extract, [block(at) for at in list(extract.operands)[1:]], order)
            elif op.name == "arith.cmpi" and (sides := self._short_sides(step, op, place)):
                known[op.result] = self._compare(op, sides, order)
            elif op.name != "arith.constant":
                known[op.result] = self._apply(op, [block(operand) for operand in op.operands], order)
        return block(value)

    def _outer(self, value: ir.Value) -> Block:
        if (number := mlir.constant_value(value)) is not None:
            return Block(self.text.let("c", constant(number, value.type)))
        if isinstance(value.type, ir.IndexType):
            return self.places.size(self.steps.kernel.shapes.read(value), is_wide=True)
        return Block(self.text.let("c", scalar_from_slot(self.places.argument(value, "scalar"), value.type)))

    def _gather(self, step: Step, op: ir.OpView, place: Sequence[Block], order: Sequence[Dim]) -> Block:
        """Every gather is masked to its source's bounds, as a failed check has not stopped the device."""
        layout, names = step.stage.gathered[op.operands[0]], slots(len(place))

        def size(value: Size) -> str:
            return self.places.size(value, is_wide=value.literal is None).name

        start = self.places.address(Element(layout.root, layout.offset), ())
        terms = [f"{at} * {size(stride)}" for at, stride in zip(names, layout.strides, strict=True)]
        bounds = [f"({at} >= 0) & ({at} < {size(extent)})" for at, extent in zip(names, layout.shape, strict=True)]
        mask = self.text.combine(" & ".join(bounds), place, order) if place else None
        return self.places.load(self.text.combine(" + ".join([start.name, *terms]), place, order), op.result.type, mask)

    def _short_sides(self, step: Step, op: ir.OpView, place: Place) -> Place | None:
        """A comparison's operands, if they are made from positions and fit in 32 bits."""
        found = [size for operand in op.operands if (size := step.op.as_size(operand)) is not None]
        sides = moved(tuple(found), step.indices(place))
        are_short = self.places.is_narrow and all(side.literal is None and _is_short(side) for side in sides)
        return sides if len(sides) == 2 and are_short else None

    def _compare(self, op: ir.OpView, sides: Place, order: Sequence[Dim]) -> Block:
        mask = self._apply(op, [self.places.size(side, order) for side in sides], order)
        margin = margin_of(op, *sides)
        for dim in mask.dims:
            slope, rest = (margin and margin.linear(dim.symbol)) or (ZERO, ZERO)
            if slope in (1, -1) and _is_short(rest):
                # A loop that starts late meets the mask's edge first.
                is_after = STEPS in rest.symbols()
                self.places.settle(mask, dim, (slope == -1) != is_after, rest + 1 if slope == -1 else -rest, is_after)
        return mask

    def _apply(self, op: ir.OpView, operands: Sequence[Block], order: Sequence[Dim]) -> Block:
        is_quick = self.is_rough and op.name == "math.exp" and isinstance(op.result.type, ir.F32Type)
        template = "tl.exp({0})" if is_quick else spell(op, slots(len(operands)))
        result, first = self.text.combine(template, operands, order), operands[0]
        match op.name, str(op.operands[0].type), str(op.result.type):
            case "arith.truncf", "f32", "bf16":
                wide = self.text.aligned(first, result.dims)
                self._widened[result.name] = (
                    wide if first.name in self._exact else self.text.let("x", f"_as_bf16({wide})")
                )
            case "arith.extf", "bf16", "f32":
                result = replace(first, name=self._widened[first.name]) if first.name in self._widened else result
                self._exact.add(result.name)
            case "arith.select", _, _ if all(choice.name in self._exact for choice in operands[1:]):
                self._exact.add(result.name)
        return result
