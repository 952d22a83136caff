"""Gives a convolution its output channels as the last axis, and the layers after it too.

A contraction's last axis goes across the lanes. With pixels there, each window must be copied into a panel, and a
narrow image leaves lanes empty. With channels there, the microkernel broadcasts the image's elements from where they lie.

    %y = linalg.generic (o, y, x) { %w[o, c, u, v] * %image[c, y + u, x + v] }
    %z = linalg.generic ins(%y) (o, y, x) { relu }
    =>
    %y = linalg.generic (y, x, o) { %image[c, y + u, x + v] * %w[o, c, u, v] }
    %moved = linalg.generic ins(%y) (y, x, o) { relu }
    %z = linalg.generic ins(%moved) (o, y, x) {}

Each result that moves is also transposed back, and that copy stays only if something needs the old layout.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir

from shapescript.dialect import mlir, scalars, sizes
from shapescript.dialect.scalars import compare
from shapescript.dialect.sizes import Size, estimate
from shapescript.lowering.cpu.winograd import Convolution
from shapescript.lowering.fusion.choices import either
from shapescript.lowering.linalg.constants import Constants
from shapescript.lowering.linalg.generics import Generic, Input, Read, loop_index, loop_symbol, make_generic
from shapescript.lowering.linalg.reads import in_order, make_contraction
from shapescript.lowering.linalg.shapes import Shapes, tensor_type

_LEAST_CHANNELS, _LEAST_PIXELS = 16, 12


@dataclass(frozen=True)
class _Moved:
    """A tensor in its new layout, whose dimension `i` is the old `order[i]`. The channels are the last."""

    tensor: ir.Value
    order: Sequence[int]


def put_channels_last(module: ir.Module) -> None:
    for function in mlir.functions(module):
        mover = _Mover(function)
        for op in [op for op in mlir.walk(function) if op.name == "linalg.generic"]:
            with ir.InsertionPoint(op), op.location:
                mover.visit(Generic(op, mover.shapes))
        mlir.erase_dead_ops(mlir.body(function))


def _last(loop: int, op: Generic) -> list[int]:
    """The order of an op's loops in which this one is the last of its result's."""
    return [*(i for i in range(op.rank) if i != loop), loop, *range(op.rank, len(op.extents))]


def _slides(op: Generic, read: Read) -> bool:
    """Whether a sum goes through a window that slides along a tensor, as in a convolution and in both its gradients."""
    return any(min(steps) < op.rank <= max(steps) for steps in read.steps if steps)


class _Mover:
    def __init__(self, function: ir.OpView) -> None:
        self.shapes, self.moved = Shapes(), dict[ir.Value, _Moved]()
        self.constants = Constants(function, self.shapes)
        ops = (Generic(op, self.shapes) for op in mlir.walk(function) if op.name == "linalg.generic")
        # A contraction with one tap goes the way of those with more that read the same image.
        self.images = {x.tensor for op in ops if op.gathered and op.contraction for x in op.reads if _slides(op, x)}

    def visit(self, op: Generic) -> None:
        if op.contraction:
            if (channel := self.channel_of_weights(op)) is not None:
                self.swap_operands(op, channel)
        elif loops := self.channel_loops(op):
            channel = loops[0]
            order = _last(channel, op) if channel is not None and channel < op.rank else range(len(op.extents))
            self.replace(op, self.reordered(op, order, channel), order)

    def swap_operands(self, op: Generic, channel: int) -> None:
        """If the sizes do not yet say whether Winograd's algorithm pays, the host decides."""
        assert op.contraction
        (weights,), image = op.contraction.left.reads, self.from_new_layout(op.contraction.right.reads[0])
        found = Convolution.find(op, image, weights)
        order = found.order if found else _last(channel, op)

        def directly() -> ir.Value:
            return make_contraction(
                op, [op.extents[i] for i in order], in_order(image, order), in_order(weights, order)
            )

        margins = found.margins(self.constants.is_worth_keeping(weights.tensor)) if found else []
        if not found or any(size.literal is not None and size.literal < least for size, least in margins):
            return self.replace(op, directly(), order)
        tests = [compare("sge", self.shapes.emit(size), least) for size, least in margins if size.literal is None]
        if not tests:
            return self.replace(op, found.emit(), order)
        pays, type_ = (
            functools.reduce(functools.partial(scalars.op, "arith.andi"), tests),
            tensor_type([op.extents[i] for i in order[: op.rank]], op.element),
        )
        branch = either(pays, [type_], "Winograd's algorithm pays", lambda: [found.emit()], lambda: [directly()])
        return self.replace(op, branch.result, order)

    def channel_of_weights(self, op: Generic) -> int | None:
        """Gives the loop over the output channels, if a contraction is better with its operands swapped."""
        assert op.contraction
        left, right = op.contraction.left, op.contraction.right
        if right.has_prologue or not isinstance(op.element, ir.F32Type | ir.F64Type) or "ss.tiles" in op.op.attributes:
            return None
        (image,) = right.reads
        own = self.moved.get(image.tensor)
        sums_channels = own is not None and any(loop >= op.rank for loop in image.steps[own.order[-1]])
        channel = max(left.loops - right.loops, key=lambda loop: estimate(op.extents[loop]))
        pixels = estimate(sizes.product(op.extents[loop] for loop in right.loops - left.loops))
        suits = estimate(op.extents[channel]) >= _LEAST_CHANNELS and pixels >= _LEAST_PIXELS
        return channel if suits and (sums_channels or _slides(op, image) or image.tensor in self.images) else None

    def from_new_layout(self, read: Read) -> Read:
        if (own := self.moved.get(read.tensor)) is None:
            return read
        starts, steps = tuple(read.starts[i] for i in own.order), tuple(read.steps[i] for i in own.order)
        return replace(read, tensor=own.tensor, starts=starts, steps=steps)

    def channel_loops(self, op: Generic) -> list[int | None]:
        """For each tensor that has moved and that an op reads, gives the loop that runs along its channels."""
        found: list[int | None] = [loops[self.moved[x].order[-1]] for x, loops in op.inputs if x in self.moved]
        symbols: dict[Size | None, int] = {Size.of(loop_symbol(loop)): loop for loop in range(len(op.extents))}
        for inner in op.nested:
            if inner.name == "tensor.extract" and (own := self.moved.get(inner.operands[0])):
                found.append(symbols.get(op.as_size(inner.operands[1 + own.order[-1]])))
        return found

    def transposed(self, tensor: ir.Value, order: Sequence[int]) -> ir.Value:
        shape, loops = self.shapes.of(tensor), tuple(order.index(i) for i in range(len(order)))
        element = tensor.type.element_type
        return make_generic(self.shapes, [shape[i] for i in order], [(tensor, loops)], element, lambda x: x)

    def input(self, op: Generic, tensor: ir.Value, loops: Sequence[int], channel: int | None) -> Input:
        """The weights of a depthwise convolution are read for every pixel, so they are transposed first."""
        own = self.moved.get(tensor)
        if own is None and channel in loops[:-1] and op.combiner and len(loops) < len(op.extents) - 1:
            order = sorted(range(len(loops)), key=lambda i: loops[i] == channel)
            own = _Moved(self.transposed(tensor, order), order)
        return (tensor, tuple(loops)) if own is None else (own.tensor, tuple(loops[i] for i in own.order))

    def reordered(self, op: Generic, order: Sequence[int], channel: int | None) -> ir.Value:
        inputs = [self.input(op, tensor, loops, channel) for tensor, loops in op.inputs]
        result = make_generic(
            self.shapes,
            [op.extents[loop] for loop in order],
            [(tensor, tuple(map(order.index, loops))) for tensor, loops in inputs],
            op.element,
            lambda *elements: op.replay(elements, lambda loop: loop_index(order.index(loop))),
            op.rank,
            op.combiner,
        )
        for inner in mlir.walk(mlir.owner(result)):
            if inner.name == "tensor.extract" and (own := self.moved.get(inner.operands[0])):
                for i, operand in enumerate([own.tensor, *(inner.operands[1 + d] for d in own.order)]):
                    inner.operands[i] = operand
        return result

    def replace(self, op: Generic, result: ir.Value, order: Sequence[int]) -> None:
        own = order[: op.rank]
        if list(own) != sorted(own):
            moved, result = _Moved(result, own), self.transposed(result, [own.index(i) for i in range(op.rank)])
            self.moved[result] = moved
        op.result.replace_all_uses_with(result)
