"""Finds the loops that run as one kernel, and describes what one lane of such a loop does in a step.

A recurrence is a loop of elementwise kernels in which no position reads what another has written. Each position is
then a lane that can take all its steps alone, with its state in registers:

    %out, %run = scf.for %t (%0 = %zeros, %1 = %ones) {        lanes [b], and for each of them
      %2 = "kernel.fused" { %1 * %x[:, %t] }              =>     run = run * x[lane * n + t]
      %3 = "kernel.fused"(%0) { [:, %t] = %2 }                   out[lane * n + t] = run
      scf.yield %3, %2 } {ss.recurrence}

It is read once buffers have been planned, so that its reads and writes are right in the order in which they stand.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import ZERO, Size
from shapescript.lowering.kernel.ops import FUSED, RECURRENCE, destinations
from shapescript.lowering.kernel.reading import read_kernel
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import VIEWS, Layout, Shapes, is_tensor, root_of, row_major

WHOLE_LOOP = "it takes all the steps of a loop"  # in the place of a kernel's reason to end
_FEW_LANES = 8


class _NoRecurrence(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoRecurrence


@dataclass(frozen=True)
class Step:
    """One generic on one lane. A layout has a stride for each axis of the lanes."""

    op: Generic
    inputs: dict[ir.Value, ir.Value | Layout]  # An element is in memory, or is a state or an earlier step's result.
    target: Layout | None


def mark_recurrences(module: ir.Module) -> None:
    for loop in (op for function in mlir.functions(module) for op in mlir.walk(function) if op.name == "scf.for"):
        with contextlib.suppress(_NoRecurrence):
            recurrence = Recurrence(loop, Shapes())
            loop.attributes[RECURRENCE] = ir.UnitAttr.get()
            for buffer in filter(recurrence.overwrites, recurrence.updated):
                _leave_unfilled(recurrence.buffers[buffer], recurrence.shapes)


def _leave_unfilled(tensor: ir.Value, shapes: Shapes) -> None:
    """Drops the kernel that fills a tensor, such as `zeros`, if only the loop that overwrites it would see that."""
    maker = mlir.defined_by(tensor, FUSED)
    if maker is None or len(maker.results) > 1 or len(mlir.users(tensor)) > 1:
        return
    if not mlir.defined_by(destinations(maker)[0], "tensor.empty"):
        return
    marks = {name: maker.attributes[name] for name in maker.attributes if name.startswith("ss.result")}
    with ir.InsertionPoint(maker), maker.location:
        unfilled = intrinsics.call_for_tensor(
            "unfilled", [], shapes, shapes.of(tensor), tensor.type.element_type, **marks
        )
    tensor.replace_all_uses_with(unfilled)
    maker.erase()


def location_of(loop: ir.OpView) -> ir.Location:
    """The lines of all the kernels in a recurrence."""
    return ir.Location.fused([op.location for op in mlir.body(loop).operations if op.name == FUSED])


def _over_loops(layout: Layout, loops: Sequence[int], op: Generic) -> Layout:
    """The layout with a dimension for each of an op's loops, less those of one step."""
    pairs, kept = list(zip(loops, layout.strides, strict=True)), [i for i, n in enumerate(op.extents) if n != 1]
    strides = [sum((stride for loop, stride in pairs if loop == i), ZERO) for i in kept]
    return Layout(layout.root, tuple(op.extents[i] for i in kept), tuple(strides), layout.offset)


def _dimensions_along(layout: Layout, shape: Sequence[Size]) -> dict[int, int]:
    """Each dimension of a layout must go through all of one dimension of a dense tensor, or stand still."""
    own = [pair for pair in zip(shape, row_major(shape), strict=True) if pair[0] != 1]
    moving = {i: pair for i, pair in enumerate(zip(layout.shape, layout.strides, strict=True)) if pair[1] != 0}
    _require(set(moving.values()) <= set(own) and len(set(moving.values())) == len(moving))
    return {own.index(pair): i for i, pair in moving.items()}


class Recurrence:
    """The loop's results are left in the buffers that it starts from."""

    def __init__(self, loop: ir.OpView, shapes: Shapes) -> None:
        self.loop, self.shapes, self.counter = loop, shapes, shapes.symbol(mlir.counter(loop))
        self.count = shapes.read(mlir.upper_bound(loop)) - shapes.read(loop.operands[0])
        carried = mlir.carried(loop)
        _require(
            any(op.name == FUSED for op in mlir.body(loop).operations)
            and all(map(is_tensor, carried))
            and "breaks" not in loop.attributes
        )
        self.scalar_ops: list[ir.OpView] = []  # those that are the same for all lanes, and no arithmetic on sizes
        self._same: dict[
            ir.Value, ir.Value
        ] = {}  # for a kernel's result, the buffer or the generic's result that it is
        self._generics: dict[ir.Value, tuple[Generic, Layout | None]] = {}
        for op in list(mlir.body(loop).operations)[:-1]:
            self._take(op)
        ends = dict(zip(carried, mlir.yielded(mlir.body(loop)), strict=True))
        _require(all(map(shapes.is_whole, ends.values())))
        # For each tensor that every step makes anew, the value that it has after a step.
        self.states = {start: new for start, end in ends.items() if (new := self._resolved(root_of(end))) != start}
        self.updated = [start for start in carried if start not in self.states]
        self._find_lanes()
        self.steps = self._find_steps()
        self._check_independence()
        self._arrange_lanes()
        self.buffers = {
            layout.root: layout.root for layout in self.layouts
        }  # each root, and what the host passes for it
        self.buffers.update(zip(carried, mlir.initial(loop), strict=True))
        self.scalars = self._find_scalars()

    @property
    def layouts(self) -> list[Layout]:
        return [x for step in self.steps for x in (*step.inputs.values(), step.target) if isinstance(x, Layout)]

    @property
    def cost(self) -> int:
        """Estimates the instructions that one lane takes for a step."""
        return sum(step.op.cost for step in self.steps) + len(self.layouts)

    def _resolved(self, root: ir.Value) -> ir.Value:
        return self._same.get(root, root)

    def _take(self, op: ir.OpView) -> None:
        if op.name == FUSED:
            kernel, starts = read_kernel(op, self.shapes), dict(zip(mlir.results(op), destinations(op), strict=True))
            for generic in kernel.ops:
                _require(not (generic.combiner or generic.gathered or generic.indexed_loops))
                target, (result, window) = None, kernel.outputs.get(generic, (None, None))
                if result is not None and mlir.defined_by(starts[result], "tensor.empty"):
                    _require(window is None)
                    self._same[result] = generic.result
                elif result is not None:
                    self._same[result] = self._resolved(root_of(starts[result]))
                    layout = replace(self.shapes.layout(result), root=self._same[result])
                    layout = layout.window(window).squeezed(generic.shape) if window else layout
                    target = _over_loops(layout, range(generic.rank), generic)
                self._generics[generic.result] = generic, target
        elif op.name.startswith(("arith.", "math.")):
            self.scalar_ops += [op] * (not isinstance(op.result.type, ir.IndexType))
        else:
            _require(op.name in (*VIEWS, "tensor.empty") or intrinsics.name_of(op) == "release")

    def _find_lanes(self) -> None:
        shapes = {tuple(n for n in self.shapes.of(x) if n != 1) for pair in self.states.items() for x in pair}
        shapes |= {target.shape for _, target in self._generics.values() if target}
        _require(len(shapes) == 1)
        self.lanes = shapes.pop()
        self.state_strides = row_major(self.lanes)

    def _find_steps(self) -> list[Step]:
        """Goes from the last to the first, as an op with fewer axes learns from its readers which lanes those are."""
        every, steps = tuple(range(len(self.lanes))), list[Step]()
        axes = dict.fromkeys([*self.states, *self.states.values()], every)
        _require(all(x in self.states or x in self._generics for x in axes))
        for result, (op, target) in reversed(self._generics.items()):
            _require(target is None or axes.setdefault(result, every) == every)
            if (own := axes.get(result)) is None:
                continue
            inputs: dict[ir.Value, ir.Value | Layout] = {}
            for element, (tensor, loops) in zip(op.arguments, op.inputs, strict=True):
                layout = _over_loops(self.shapes.layout(tensor), loops, op)
                if (root := self._resolved(layout.root)) in self.states or root in self._generics:
                    along = _dimensions_along(layout, shape := self.shapes.of(root))
                    theirs = tuple(own[along[i]] for i in sorted(along))
                    _require(len(along) == sum(n != 1 for n in shape) and axes.setdefault(root, theirs) == theirs)
                    inputs[element] = root
                else:
                    strides = dict(zip(own, layout.strides, strict=True))
                    inputs[element] = Layout(
                        root, self.lanes, tuple(strides.get(k, ZERO) for k in every), layout.offset
                    )
            steps.insert(0, Step(op, inputs, target))
        return steps

    def _check_independence(self) -> None:
        """In a buffer that is written, each lane must keep to a row of its own."""
        _require(all(step.target is None or step.target.root in self.updated for step in self.steps))
        _require(not any(mlir.defined_by(layout.root, "tensor.empty") for layout in self.layouts))
        for buffer in self.updated:
            own = [layout for layout in self.layouts if layout.root == buffer]
            _require(len({layout.strides for layout in own}) <= 1)
            _require(not own or len(_dimensions_along(own[0], self.shapes.of(buffer))) == len(self.lanes))

    def _arrange_lanes(self) -> None:
        """Joins the axes that run on in every buffer. There is at least one, and the last is the one to vectorise."""
        every = [self.state_strides, *(layout.strides for layout in self.layouts)]
        extents: dict[int, Size] = {}
        for k, extent in enumerate(self.lanes):
            runs_on = k > 0 and all(strides[k - 1] == strides[k] * extent for strides in every)
            extents[k] = extent * (extents.pop(k - 1) if runs_on else 1)
        order = sorted(extents, key=lambda k: min(sizes.estimate(extents[k]), _FEW_LANES))
        self.lanes = tuple(extents[k] for k in order) or (sizes.ONE,)

        def arranged(strides: Sequence[Size]) -> tuple[Size, ...]:
            return tuple(strides[k] for k in order) or (sizes.ONE,)

        def moved(x: Layout) -> Layout:
            return Layout(x.root, self.lanes, arranged(x.strides), x.offset)

        self.state_strides = arranged(self.state_strides)
        self.steps = [
            Step(
                step.op,
                {element: moved(x) if isinstance(x, Layout) else x for element, x in step.inputs.items()},
                step.target and moved(step.target),
            )
            for step in self.steps
        ]

    def _find_scalars(self) -> list[ir.Value]:
        """Lists the run-time sizes and the other scalars that the host must pass."""
        read = [*(x for op in self.scalar_ops for x in op.operands), *(x for s in self.steps for x in s.op.captured)]
        used = [*self.lanes, *(size for x in self.layouts for size in (x.offset, *x.strides))]
        used += [self.shapes.read(x) for x in read if isinstance(x.type, ir.IndexType)]
        symbols = [self.shapes.values[s] for size in used for s in size.symbols() if Size.of(s) != self.counter]
        inside = {result for op in mlir.body(self.loop).operations for result in op.results}
        _require(inside.isdisjoint(symbols) and not any(op.name == "arith.floordivsi" for op in self.scalar_ops))
        others = (x for x in read if x not in inside and not isinstance(x.type, ir.IndexType))
        return list(dict.fromkeys([*symbols, *(x for x in others if mlir.constant_value(x) is None)]))

    def overwrites(self, buffer: ir.Value) -> bool:
        """Whether the loop writes each element of a buffer that it updates, and reads none."""
        own = [x for x in self.layouts if x.root == buffer]
        if len(own) != 1 or not any(step.target is own[0] for step in self.steps):
            return False
        # Each step writes a row or a column that no other does, so the volumes tell.
        (slope, _), shape = own[0].offset.linear(*self.counter.symbols()) or (ZERO, ZERO), self.shapes.of(buffer)
        return not {slope, -slope}.isdisjoint(row_major(shape)) and self.count * sizes.product(
            self.lanes
        ) == sizes.product(shape)

    def state_layout(self, state: ir.Value) -> Layout:
        return Layout(state, self.lanes, self.state_strides)
