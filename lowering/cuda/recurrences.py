"""Prints a recurrence's kernel. Each thread has one lane, so it reads back only what it has written itself."""

from __future__ import annotations

import itertools
from dataclasses import replace

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.cuda.library import triton_module
from shapescript.lowering.cuda.spelling import constant, pointer_type, scalar_from_slot, size_text, spell
from shapescript.lowering.kernel.recurrences import Recurrence
from shapescript.lowering.linalg.shapes import Layout
from shapescript.runtime.abi import TritonKernel

LANES = 64  # in a block
_WARP = 32
# A thread loads for several steps at once, as it would otherwise wait for memory in each.
_MOST_AHEAD, _LOADS_AHEAD, _LONGEST_BODY = 16, 32, 512


def print_recurrence(recurrence: Recurrence) -> TritonKernel:
    """The kernel takes the addresses of the buffers, the scalars, the first step, and the step to stop at."""
    printer = _Printer(recurrence)
    kernel = triton_module(printer.parameters, printer.lines)
    return replace(kernel, warps=LANES // _WARP, stages=1, plan="recurrence")


class _Printer:
    def __init__(self, recurrence: Recurrence) -> None:
        self.recurrence, self.lines, self.indent, self.numbers = recurrence, list[str](), 1, itertools.count()
        self.buffers = {root: f"buffer{i}" for i, root in enumerate(recurrence.buffers)}
        scalars = {value: f"scalar{i}" for i, value in enumerate(recurrence.scalars)}
        self.parameters = {name: pointer_type(root.type.element_type) for root, name in self.buffers.items()}
        self.parameters |= dict.fromkeys([*scalars.values(), "start", "stop"], "i64")
        self.scalars = {value: self.let(scalar_from_slot(name, value.type)) for value, name in scalars.items()}
        self.symbols = {s: scalars[value] for s, value in recurrence.shapes.values.items() if value in scalars}

        rest = self.let(f"tl.program_id(0).to(tl.int64) * {LANES} + tl.arange(0, {LANES})")
        self.live, self.place = self.let(f"{rest} < {self.size(sizes.product(recurrence.lanes))}"), list[str]()
        for extent in map(self.size, reversed(recurrence.lanes[1:])):
            self.place, rest = [self.let(f"{rest} % {extent}"), *self.place], self.let(f"{rest} // {extent}")
        self.place.insert(0, rest)
        homes = {state: recurrence.state_layout(state) for state in recurrence.states}
        self.states = {state: self.load(home, "") for state, home in homes.items()}

        unchanging = list(dict.fromkeys(x for x in recurrence.layouts if x.root not in recurrence.updated))
        ahead = min(_MOST_AHEAD, _LOADS_AHEAD // len(unchanging), _LONGEST_BODY // recurrence.cost) if unchanging else 1
        middle = self.let(f"stop - (stop - start) % {ahead}") if ahead > 1 else "start"
        if ahead > 1:
            self.loop("start", middle, ahead, unchanging)
        self.loop(middle, "stop", 1, unchanging)
        for state, home in homes.items():
            self.store(self.states[state], home, "")

    def add(self, line: str) -> None:
        self.lines.append("    " * self.indent + line)

    def let(self, text: str) -> str:
        self.add(f"{(name := f'x{next(self.numbers)}')} = {text}")
        return name

    def size(self, size: Size, step: str = "") -> str:
        (counter,) = self.recurrence.counter.symbols()
        return size_text(size, self.symbols | {counter: step})

    def address(self, layout: Layout, step: str) -> str:
        along = (f"{at} * {self.size(stride)}" for at, stride in zip(self.place, layout.strides, strict=True))
        return " + ".join([self.buffers[layout.root], *along, self.size(layout.offset, step)])

    def load(self, layout: Layout, step: str) -> str:
        is_bool = str(layout.root.type.element_type) == "i1"
        return self.let(f"tl.load({self.address(layout, step)}, mask={self.live}, other=0)" + " != 0" * is_bool)

    def store(self, value: str, layout: Layout, step: str) -> None:
        value += ".to(tl.int8)" * (str(layout.root.type.element_type) == "i1")
        self.add(f"tl.store({self.address(layout, step)}, {value}, mask={self.live})")

    def loop(self, start: str, stop: str, count: int, unchanging: list[Layout]) -> None:
        self.add(f"for step{count} in range({start}, {stop}, {count}):")
        self.indent += 1
        steps = [self.let(f"tl.cast(step{count} + {i}, tl.int64)") for i in range(count)]
        for step, loaded in [(step, {x: self.load(x, step) for x in unchanging}) for step in steps]:
            self.step(step, loaded)
        self.indent -= 1

    def step(self, step: str, loaded: dict[Layout, str]) -> None:
        recurrence, values = self.recurrence, self.scalars | self.states

        def name(value: ir.Value) -> str:
            if value in values:
                return values[value]
            if isinstance(value.type, ir.IndexType):
                return self.let(f"tl.cast({self.size(recurrence.shapes.read(value), step)}, tl.int64)")
            return self.let(constant(mlir.constant_value(value), value.type))

        def apply(ops: list[ir.OpView]) -> None:
            for op in (op for op in ops if op.name != "arith.constant"):
                values[op.result] = self.let(spell(op, list(map(name, op.operands))))

        apply(recurrence.scalar_ops)
        for each in recurrence.steps:
            for element, x in each.inputs.items():
                values[element] = (loaded.get(x) or self.load(x, step)) if isinstance(x, Layout) else values[x]
            apply(each.op.body)
            values[each.op.result] = self.let(f"tl.broadcast({name(each.op.value)}, {self.live})[0]")
            if each.target:
                self.store(values[each.op.result], each.target, step)
        if self.states:
            self.add(f"{', '.join(self.states.values())} = {', '.join(values[x] for x in recurrence.states.values())}")
