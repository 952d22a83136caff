"""Prints one plan of a kernel as Triton: each use of a step, in the blocks that `Blocks` chose."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from torch_mlir import ir

from shapescript.dialect import mlir, scalars, sizes
from shapescript.lowering.cuda.blocks import Dim, Kind, Pass, Use, elements
from shapescript.lowering.cuda.bodies import Bodies
from shapescript.lowering.cuda.configs import Precision
from shapescript.lowering.cuda.exchange import print_exchange
from shapescript.lowering.cuda.library import COMBINERS
from shapescript.lowering.cuda.places import Places
from shapescript.lowering.cuda.plans import Plan
from shapescript.lowering.cuda.softmax import Scale
from shapescript.lowering.cuda.spelling import constant, slots, spell, type_name
from shapescript.lowering.cuda.steps import Element, Source, Step, moved
from shapescript.lowering.cuda.text import Block, shape
from shapescript.lowering.linalg.generics import CASTS, accumulator_dtype

_LONG_SUM = 256  # With more steps than this, a sum keeps what each addition rounds off.


def _narrowest(value: ir.Value) -> ir.Value:
    return value if (cast := mlir.defined_by(value, *CASTS)) is None else cast.operands[0]


class Printer:
    """Prints on construction."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.blocks, self.places = plan, plan.blocks, Places(plan)
        is_rough = plan.has_dots and all(
            str(x.op.element) in ("f16", "bf16") for x in self.blocks.steps.all if x.target
        )
        self.text, self.bodies = self.places.text, Bodies(self.places, self.read, is_rough)
        self.values: dict[Use, Block] = {}
        self.passes: dict[Pass, dict[Use, Block]] = {}  # the maximum, and each sum
        self.stored: set[Step] = set()
        self.streamed: dict[Element, Block] = {}  # A loop loads a block once, though it may want it transposed too.
        lines, rest = self.places.tile.lines, None
        if plan.shared:
            if online := plan.shared[0].online:
                results = self.passes[online] = self.run_pass(online)
            else:
                self.run_steps(set[Step]().union(*(use.step.upstream for use in plan.shared)), stores=False)
                results = self.values
            parts = [results[use] for use in plan.shared]
            results.update(zip(plan.shared, print_exchange(self.places, plan.shared, parts), strict=True))
            rest = len(lines)
        self.run_steps(self.blocks.steps.all, stores=True)
        if rest is not None:
            lines[rest:] = ["if is_last:", *(f"    {line}" for line in lines[rest:])]
        if self.places.is_persistent:
            lines += ["tl.debug_barrier()"] * (self.places.scratch_bytes != 0)
            self.places.tile.close()

    def run_steps(self, steps: Container[Step], stores: bool) -> None:
        for step in self.blocks.steps.all:  # In this order, most of what a use asks for is there already.
            for use in self.blocks.uses[step].values() if step in steps else ():
                self.value(use)
            if stores and step in self.blocks.stored:
                self.store(step)

    def store(self, step: Step) -> None:
        if step in self.stored:
            return
        self.stored.add(step)
        use, inner = self.blocks.stored[step]
        places, loops = self.places, [dim for dim in inner if dim.kind is Kind.STREAMED]
        dims = list(
            dict.fromkeys([*self.blocks.shape_of(use.place), *(d for d in self.blocks.grid if not d.is_scalar)])
        )
        value, address = self.value(use), places.home(step, use.place, dims)
        places.store(address, value, step.op.element, dims, places.scope(loops[-1] if loops else None))
        for dim in reversed(loops):
            places.scope(dim).close()
        places.tile.lines += ["tl.debug_barrier()"] * (step in self.blocks.read_back)

    def read(self, source: Source, element: ir.Type, order: Sequence[Dim]) -> Block:
        if isinstance(source, Element):
            if source in self.streamed:
                return self.streamed[source]
            address = self.places.address(source, order)
        elif source.step in self.blocks.read_back:
            self.store(source.step)
            address = self.places.home(source.step, source.place, order)
        else:
            place, renamed = self.blocks.standard(source.place)
            block = self.value(self.blocks.uses[source.step][place])
            return Block(block.name, tuple(renamed.get(dim, dim) for dim in block.dims))
        block = self.places.load(address, element, self.places.live(address.dims, order))
        block = replace(block, zero_past=frozenset(address.dims))
        if isinstance(source, Element) and any(dim.kind is Kind.STREAMED for dim in block.dims):
            self.streamed[source] = block
        return block

    def value(self, use: Use) -> Block:
        if use not in self.values:
            if use.online:
                self.values[use] = self.from_pass(use, use.online)
            elif use.loops:
                self.run_loop(self.blocks.siblings[use.loops[0]])
            elif use.sides:
                self.values[use] = Block(self.text.let("x", self.dot(use, None)), (*use.sides[0], *use.sides[1]))
            elif use.step.op.combiner:
                self.values[use] = self.reduced(self.terms(use), use.summed, use.step.op.combiner, use.step.op.element)
            else:
                self.values[use] = self.bodies.compute(use.step, use.step.op.value, use.place, self.order(use))
        return self.values[use]

    def order(self, use: Use) -> list[Dim]:
        return self.blocks.shape_of([*use.place, *(dim.position for dim in use.summed)])

    def padded(
        self, block: Block, summed: Sequence[Dim], identity: float, element: ir.Type, order: Sequence[Dim]
    ) -> Block:
        """The block with all of `summed`, and the identity wherever those have ended."""
        summed = [dim for dim in summed if not dim.is_scalar]
        if live := self.places.live([dim for dim in summed if identity != 0 or dim not in block.zero_past], order):
            block = self.text.combine(f"tl.where({{0}}, {{1}}, {constant(identity, element)})", [live, block], order)
        dims = tuple(dim for dim in order if dim in block.dims or dim in summed)
        return Block(self.text.filled(block, dims), dims)

    def reduced(self, block: Block, summed: Sequence[Dim], function: str, element: ir.Type) -> Block:
        name, dims = block.name, list(block.dims)
        for dim in (dim for dim in reversed(summed) if dim in dims):
            if function != "add":
                name = f"tl.reduce({name}, {dims.index(dim)}, {COMBINERS[function]})"
            else:  # Triton would take a sum of products of rank 3 for a `tl.dot` in tf32, so 0 is added first.
                name = f"tl.sum({name}{' + 0' * (len(dims) == 3)}, {dims.index(dim)})"
            dims.remove(dim)
        return Block(self.text.let("x", f"{name}.to({type_name(element)})"), tuple(dims))

    def accumulator(self, start: float, element: ir.Type, dims: Sequence[Dim], loop: Dim) -> Block:
        name = self.text.variable("total", constant(start, element, shape(dims)), self.places.scope(loop.parent))
        return Block(name, tuple(dims))

    def terms(self, use: Use) -> Block:
        op, order = use.step.op, self.order(use)
        identity = scalars.identity(str(op.combiner), accumulator_dtype(op.element))
        terms = self.bodies.compute(use.step, op.value, use.everywhere, order)
        return self.padded(terms, use.summed, identity, op.element, order)

    def accumulate(self, use: Use) -> Block:
        """Adds a reduction's step to its loop, and gives the block that it accumulates in."""
        op, loops, function = use.step.op, use.loops, str(use.step.op.combiner)
        if use.sides:
            total = self.accumulator(0, op.element, (*use.sides[0], *use.sides[1]), loops[0])
            update = f"{total.name} = {self.dot(use, total.name)}"
        else:
            terms, length = self.terms(use), sizes.product(dim.volume for dim in loops).literal
            identity = scalars.identity(function, accumulator_dtype(op.element))
            total = self.accumulator(identity, op.element, terms.dims, loops[0])
            update = f"{total.name} = {COMBINERS.get(function)}({total.name}, {terms.name})"
            if function == "add":
                update = f"{total.name} += {terms.name}"
                if isinstance(op.element, ir.F32Type) and (length is None or length > _LONG_SUM * elements(loops)):
                    both = f"{total.name}, {self.accumulator(0, op.element, terms.dims, loops[0]).name}"
                    update = f"{both} = _add_exactly({both}, {terms.name})"
        self.places.scope(loops[-1]).lines.append(update)
        return total

    def run_loop(self, uses: Sequence[Use]) -> None:
        totals, loops = list(map(self.accumulate, uses)), uses[0].loops
        has_dots, scope = any(use.sides for use in uses), self.places.scope(loops[0])
        if has_dots and (loops[0].volume.literal is None or uses[0] in self.plan.shared):
            # A step that is all masked adds nothing. A path with no step would make ptxas serialise `wgmma`.
            start, stop, step = scope.bounds
            scope.bounds = start, f"tl.maximum({stop}, {'1' if start == '0' else f'{start} + 1'})", step
        peels = has_dots and self.places.is_narrow and bool(self.blocks.steps.kernel.masked) and not self.plan.shared
        for dim in reversed(loops):
            self.places.scope(dim).close(peels)
        if has_dots and loops[0].parent is None:
            self.places.let_go_of_loads()
        for use, total in zip(uses, totals, strict=True):
            op = use.step.op
            self.values[use] = total if use.sides else self.reduced(total, use.summed, str(op.combiner), op.element)

    def dot(self, use: Use, start: str | None, weight: tuple[ir.Value, Block] | None = None) -> str:
        """An expression that adds one block of a product to `start`. `weight` stands in for the factor that is not its first."""
        op, (depth,) = use.step.op, use.summed
        assert use.sides and op.contraction
        rows, columns = use.sides
        factors = op.contraction.left.element, op.contraction.right.element
        is_half = factors[0].type == factors[1].type and factors[0].type.width == 16
        operands = []
        for i, (factor, (down, across)) in enumerate(zip(factors, ((rows, [depth]), ([depth], columns)), strict=True)):
            order = [*down, *across]
            if use in self.plan.descriptors:
                block = self.places.load_through(self.plan.descriptors[use][i])
            elif weight and factor != _narrowest(weight[0]):
                block = weight[1]
            else:
                block = self.padded(
                    self.bodies.compute(use.step, factor, use.everywhere, order), [depth], 0, factor.type, order
                )
            operands.append(
                f"{self.text.matrix(block, down, across)}.to({type_name(factor.type if is_half else op.element)})"
            )
        is_flat = len(rows) == len(columns) == 1
        if start:
            operands.append(start if is_flat else f"tl.reshape({start}, {[elements(rows), elements(columns)]})")
        precision = Precision.HALF if is_half else self.plan.config.precision
        if precision is Precision.TF32:  # Tensor cores would drop the last bits, which biases a sum.
            operands[:2] = (f"_as_tf32({operand})" for operand in operands[:2])
        operands += ["out_dtype=tl.float64"] * (precision is Precision.DOUBLE)
        result = f'tl.dot({", ".join(operands)}, input_precision="{"tf32" if precision is Precision.TF32 else "ieee"}")'
        if precision is Precision.SPLIT:
            result = f"({' + '.join([*operands[2:], f'_dot_in_parts({operands[0]}, {operands[1]})'])})"
        return result if is_flat else f"tl.reshape({result}, {shape([*rows, *columns])})"

    def run_pass(self, shared: Pass) -> dict[Use, Block]:
        """Online softmax. While the maximum is still -inf, the terms are shifted by 0, which keeps them at 0."""
        text, dim, step = self.text, shared.dim, shared.peak.step
        element, place, scope = step.op.element, (*shared.peak.place, dim.position), self.places.scope(dim)
        order, rows = self.blocks.shape_of(place), self.blocks.shape_of(shared.peak.place)
        scores = self.padded(self.bodies.compute(step, step.op.value, place, order), [dim], -math.inf, element, order)
        peak = self.accumulator(-math.inf, element, rows, dim)
        highest = text.aligned(self.reduced(scores, [dim], "max", element), rows)
        grown = text.variable("peak", f"_greater({peak.name}, {highest})", scope)
        shift = Block(text.let("x", f"tl.where({grown} == {constant(-math.inf, element)}, 0.0, {grown})"), peak.dims)
        fade = text.combine("_weight({0} - {1})", [peak, shift], order)
        weights = text.combine("_weight({0} - {1})", [scores, shift], order)
        results = {shared.maximum: peak}
        for use in shared.sums:
            own, partner = self.order(use), self.blocks.softmaxes[use.step].partner
            dims = [*use.sides[0], *use.sides[1]] if use.sides else self.blocks.shape_of(use.place)
            total = results[use] = self.accumulator(0, element, dims, dim)
            faded = f"({total.name} * {text.aligned(fade, dims)})"
            scales = [x._replace(place=moved(x.place, use.everywhere)) for x in self.blocks.softmaxes[use.step].scales]
            scales += [Scale(use.step, partner, use.everywhere)] if partner is not None and not use.sides else []
            terms = weights
            for scale in scales:
                terms = text.combine("{0} * {1}", [terms, self.bodies.compute(*scale, own)], own)
            terms = self.padded(terms, [dim], 0, element, own) if scales else terms
            if use.sides:
                assert partner is not None
                update = self.dot(use, faded, (partner, terms))
            else:
                update = f"{faded} + {text.aligned(self.reduced(terms, [dim], 'add', element), dims)}"
            scope.lines.append(f"{total.name} = {update}")
        scope.lines.append(f"{peak.name} = {grown}")
        # Beside tensor cores, masking the scores is a good part of the work.
        scope.close(peels=self.places.is_narrow and any(use.sides for use in shared.sums) and not self.plan.shared)
        return results

    def from_pass(self, use: Use, shared: Pass) -> Block:
        if shared not in self.passes:
            self.passes[shared] = self.run_pass(shared)
        peak, element = self.passes[shared][shared.maximum], use.step.op.element
        if use not in shared.sums:
            return peak
        total = self.passes[shared][use]
        for op, source in self.blocks.softmaxes[use.step].factors:
            factor = self.read(source.at(use.everywhere), element, total.dims)
            total = self.text.combine(spell(op, slots(2)), [total, factor], total.dims)
        # Terms that were all -inf are NaN once they are shifted by their maximum. No terms at all add up to 0.
        nan, lowest = constant(math.nan, element), constant(-math.inf, element)
        total = self.text.combine(f"tl.where({{0}} == {lowest}, {nan}, {{1}})", [peak, total], total.dims)
        if shared.dim.volume.literal:
            return total
        return self.text.combine(
            f"tl.where({self.places.size(shared.dim.volume, is_wide=True).name} > 0, {{0}}, 0.0)", [total], total.dims
        )
