"""The host program: native code that evaluates sizes, runs loops and checks, and launches kernels.

It is the same for every target. It reaches the outside only through the table of services in
`runtime.abi`, and never touches a tensor's memory, which may be on a device.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch_mlir import ir
from torch_mlir.dialects import llvm, scf

from shapescript.dialect import mlir, scalars
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DType
from shapescript.lowering import intrinsics
from shapescript.lowering.cpu import code
from shapescript.lowering.cpu.code import Int, Unit, integer, pointer
from shapescript.lowering.cpu.lanes import Lanes, Spread, held_type, memory_type
from shapescript.lowering.cpu.target import Cpu
from shapescript.lowering.kernels import Kernel, Primitive, Report, read_kernel
from shapescript.lowering.launches import Host, Launch
from shapescript.lowering.shapes import VIEWS, Shapes, element_bytes, is_tensor, ravel
from shapescript.runtime import abi


class Backend(Protocol):
    checks_on_device: bool

    def handle(self, kernel: Report) -> ir.Value:
        """Makes a kernel's code, and gives the i64 that the launcher knows it by."""

    def run_primitive(
        self, host: Host, primitive: Primitive, buffers: Sequence[ir.Value], extents: Sequence[Size]
    ) -> None:
        """Emits the launches of a primitive."""

    def launches(self, kernel: Kernel) -> list[Launch]:
        """Makes the code of each way to run a kernel, the most favoured first."""


def _carried_type(value: ir.Value) -> ir.Type:
    return pointer() if is_tensor(value) else held_type(value.type)


class HostProgram:
    """Emits the program on construction. `sites` and `externs` describe the numbers that it passes to the runtime."""

    def __init__(self, function: ir.OpView, unit: Unit, cpu: Cpu, backend: Backend) -> None:
        self.backend, self.scalar, self.shapes = backend, Lanes(unit, cpu), Shapes()
        self.values: dict[ir.Value, ir.Value] = {}  # each scalar, and the address of each tensor that is no view
        self.sites: list[Any] = []
        self.externs: list[Any] = []
        self.dtypes = [abi.DTYPES.index(name.value) for name in function.attributes["ss.dtypes"]]
        body = mlir.body(function)
        self.returned = list(mlir.terminator(body).operands)
        with unit.function(abi.HOST_SYMBOL, [pointer()] * 4, public=True) as (
            self.call,
            self.table,
            self.settings,
            self.leaves,
        ):
            flag, *generics = body.arguments
            self.values[flag] = code.load_slot(self.settings, 0, flag.type)
            self.values |= {
                generic: code.load_slot(self.settings, i, integer()) for i, generic in enumerate(generics, 2)
            }
            for index, (value, result) in enumerate(zip(self.returned, self.block(body), strict=True)):
                if not is_tensor(value):
                    self.service("give", Int(index).ir, Int(self.dtypes[index]).ir, self.bits(result))

    def service(self, name: str, *operands: ir.Value, result: ir.Type | None = None) -> ir.Value:
        function = code.load_slot(self.table, abi.SERVICES.index(name), pointer())
        return llvm.call(result, [function, self.call, *operands], [], [])

    def bits(self, value: ir.Value) -> ir.Value:
        if value.type == integer():
            return value
        name = (
            "llvm.ptrtoint"
            if value.type == pointer()
            else "arith.extui"
            if value.type == integer(1)
            else "arith.bitcast"
        )
        return scalars.op(name, value, to=integer())

    def from_bits(self, bits: ir.Value, type_: ir.Type) -> ir.Value:
        if type_ == integer(1):
            return scalars.compare("ne", bits, 0)
        return (
            bits
            if type_ == integer()
            else scalars.op("llvm.inttoptr" if type_ == pointer() else "arith.bitcast", bits, to=type_)
        )

    def array(self, values: Sequence[ir.Value]) -> tuple[ir.Value, ir.Value]:
        memory = code.stack_memory(integer(), len(values))
        for i, value in enumerate(values):
            code.store(self.bits(value), code.advance(memory, i, integer()))
        return memory, Int(len(values)).ir

    def size(self, size: Size) -> ir.Value:
        return code.evaluate(
            size, {symbol: Int(self.values[self.shapes.values[symbol]]) for symbol in size.symbols()}
        ).ir

    def value(self, value: ir.Value) -> ir.Value:
        """A scalar, or the address of a tensor's first element."""
        if not is_tensor(value):
            return self.values[value]
        layout = self.shapes.layout(value)
        return code.advance(
            self.address(layout.root), Int(self.size(layout.offset)), memory_type(value.type.element_type)
        )

    def address(self, root: ir.Value) -> ir.Value:
        # A `tensor.empty` that is read has no elements.
        return llvm.mlir_zero(pointer()) if mlir.defined_by(root, "tensor.empty") else self.values[root]

    def allocate(self, tensor: ir.Value) -> ir.Value:
        if (mark := f"ss.result{list(tensor.owner.results).index(tensor)}") in tensor.owner.attributes:
            (index,) = tensor.owner.attributes[mark]
            shape = self.array([self.size(size) for size in self.shapes.of(self.returned[index])])
            return self.service("result", Int(index).ir, Int(self.dtypes[index]).ir, *shape, result=pointer())
        factors = [*map(self.size, self.shapes.of(tensor)), Int(element_bytes(tensor.type.element_type)).ir]
        return self.service("allocate", *self.array(factors), result=pointer())

    def read(self, address: ir.Value, type_: ir.Type) -> ir.Value:
        return self.from_bits(self.service("read", address, Int(element_bytes(type_)).ir, result=integer()), type_)

    @property
    def workers(self) -> Int:
        return Int(code.load_slot(self.settings, 1, integer()))

    @contextlib.contextmanager
    def temporary(self, *factors: Int | int) -> Iterator[ir.Value]:
        memory = self.service("allocate", *self.array([Int(factor).ir for factor in factors]), result=pointer())
        yield memory
        self.service("release", memory)

    def launch(
        self,
        handle: ir.Value,
        arguments: Sequence[ir.Value],
        tiles: Int | int,
        scratch_bytes: Int | int = 0,
        work: Int | int = 0,
    ) -> None:
        self.service("launch", handle, *self.array(arguments), *(Int(n).ir for n in (tiles, scratch_bytes, work)))

    def launch_first(self, launches: Sequence[Launch], work: Size) -> None:
        """Runs the first that suits the sizes, the addresses and the device."""
        first, *others = launches
        arguments = [self.address(x) if is_tensor(x) else self.value(x) for x in first.arguments]
        if not others:
            amounts = map(self.size, (first.tiles, first.scratch_bytes, work))
            self.service("launch", first.handle, *self.array(arguments), *amounts)
            return
        conditions = [scalars.compare("ule", self.size(size), most) for size, most in first.at_most]
        pairs = [(x, multiple) for x, multiple in zip(arguments, first.multiples, strict=True) if multiple > 1]
        conditions += [scalars.compare("eq", (Int(self.bits(x)) % multiple).ir, 0) for x, multiple in pairs]
        if first.must_fill_device:
            conditions.append(self.workers < Int(self.size(first.tiles)) * 2)
        # Asking for a kernel loads it, so that comes last.
        suits = functools.reduce(functools.partial(scalars.op, "arith.andi"), conditions)
        is_offered = scf.IfOp(suits, [integer()], has_else=True)
        with ir.InsertionPoint(is_offered.then_block):
            scf.YieldOp([self.service("offers", first.handle, result=integer())])
        with ir.InsertionPoint(is_offered.else_block):
            scf.YieldOp([Int(0).ir])
        branch = scf.IfOp(Int(is_offered.result) > 0, has_else=True)
        for block, rest in ((branch.then_block, [first]), (branch.else_block, others)):
            with ir.InsertionPoint(block):
                self.launch_first(rest, work)
                scf.YieldOp([])

    def block(self, block: ir.Block) -> list[ir.Value]:
        *ops, last = block.operations
        for op in ops:
            name = op.operation.name
            if name not in (*VIEWS, "tensor.empty"):
                with op.location:
                    emit = getattr(self, f"on_{intrinsics.name_of(op) or name.replace('.', '_')}", self.arithmetic)
                    self.values.update(zip(op.results, emit(op) or [], strict=True))
        return [self.value(value) for value in last.operands]

    def arithmetic(self, op: ir.OpView) -> list[ir.Value]:
        return [self.scalar.apply(op, [Spread(self.values[value]) for value in op.operands]).value]

    def on_arith_floordivsi(self, op: ir.OpView) -> list[ir.Value]:
        return [scalars.divide(DType.I64, *map(self.value, op.operands))[0]]

    def on_tensor_extract(self, op: ir.OpView) -> list[ir.Value]:
        tensor, *place = op.operands
        offset = ravel([self.shapes.read(at) for at in place], self.shapes.layout(tensor).strides)
        return [
            self.read(
                code.advance(self.value(tensor), Int(self.size(offset)), memory_type(op.result.type)), op.result.type
            )
        ]

    def on_scf_if(self, op: ir.OpView) -> list[ir.Value]:
        branch = scf.IfOp(self.value(op.operands[0]), [_carried_type(result) for result in op.results], has_else=True)
        for old, new in zip(mlir.blocks(op), mlir.blocks(branch), strict=True):
            with ir.InsertionPoint(new):
                scf.YieldOp(self.block(old))
        return list(branch.results)

    def on_scf_for(self, op: ir.OpView) -> list[ir.Value]:
        start, stop, _, *initial = map(self.value, op.operands)
        types = [integer(), *(value.type for value in initial)]
        loop = scf.WhileOp(types, [start, *initial])
        with ir.InsertionPoint(test := loop.before.blocks.append(*types)):
            values = list(test.arguments)
            goes_on = Int(values[0]) < Int(stop)
            scf.ConditionOp(scalars.select(values[-1], 0, goes_on) if "breaks" in op.attributes else goes_on, values)
        with ir.InsertionPoint(step := loop.after.blocks.append(*types)):
            self.values.update(zip(op.body.arguments, step.arguments, strict=True))
            scf.YieldOp([(Int(step.arguments[0]) + 1).ir, *self.block(op.body)])
        return list(loop.results)[1:]

    def on_scf_forall(self, op: ir.OpView) -> list[ir.Value]:
        for start, result in zip(op.outputs, op.results, strict=True):
            self.values[result] = self.allocate(result) if mlir.defined_by(start, "tensor.empty") else self.value(start)
        kernel = read_kernel(op, self.shapes, guards_gathers=self.backend.checks_on_device)
        self.launch_first(self.backend.launches(kernel), kernel.work)
        return [self.values[result] for result in op.results]

    def on_workers(self, op: ir.OpView) -> list[ir.Value]:
        return [self.workers.ir]

    def on_argument(self, op: ir.OpView) -> list[ir.Value]:
        return [
            code.load_slot(self.leaves, Int(self.value(op.operands[len(op.operands) - 1])), _carried_type(op.result))
        ]

    def on_release(self, op: ir.OpView) -> None:
        self.service("release", self.value(op.operands[0]))

    def on_store(self, op: ir.OpView) -> None:
        """`plan_buffers` has put the value in place."""

    def on_claim(self, op: ir.OpView) -> None:
        self.sites.append(json.loads(op.attributes["site"].value))
        site, (condition, *values) = Int(len(self.sites) - 1).ir, op.operands
        if is_tensor(condition) and self.backend.checks_on_device:
            report = self.backend.handle(Report(tuple(map(is_tensor, values))))
            return self.launch(report, [site, *map(self.value, op.operands)], 1)

        def fetch(value: ir.Value) -> ir.Value:
            return self.read(self.value(value), value.type.element_type) if is_tensor(value) else self.value(value)

        with code.when(scalars.compare("eq", fetch(condition), 0)):
            self.service("fail", site, *self.array([fetch(value) for value in values]))

    def on_extern(self, op: ir.OpView) -> None:
        """A tensor is passed as its address, then its sizes."""
        self.externs.append(json.loads(op.attributes["described"].value))
        slots = [
            x
            for v in op.operands
            for x in (self.value(v), *(map(self.size, self.shapes.of(v)) if is_tensor(v) else ()))
        ]
        self.service("call_extern", Int(len(self.externs) - 1).ir, *self.array(slots))

    def on_receive(self, op: ir.OpView) -> list[ir.Value]:
        return [self.from_bits(self.service("receive", result=integer()), _carried_type(op.result))]

    def primitive(self, op: ir.OpView, extents: Sequence[Size], in_place: bool = False) -> list[ir.Value]:
        buffers = [self.value(value) for value in intrinsics.operands_of(op) if is_tensor(value)] + (
            [] if in_place else [self.allocate(op.result)]
        )
        primitive = Primitive(str(intrinsics.name_of(op)), op.result.type.element_type)
        self.backend.run_primitive(self, primitive, buffers, extents)
        return [buffers[0 if in_place else -1]]

    def on_scan(self, op: ir.OpView) -> list[ir.Value]:
        return self.primitive(op, self.shapes.of(op.result))

    def on_sort(self, op: ir.OpView) -> list[ir.Value]:
        return self.primitive(op, (*self.shapes.of(op.result), self.shapes.read(intrinsics.operands_of(op)[1])))

    def on_scatter(self, op: ir.OpView) -> list[ir.Value]:
        (height, _), _, (count, width) = map(self.shapes.of, intrinsics.operands_of(op))
        return self.primitive(op, (height, count, width), in_place=True)

    def on_count(self, op: ir.OpView) -> list[ir.Value]:
        return self.primitive(op, self.shapes.of(intrinsics.operands_of(op)[0]))

    on_positions = on_count
