"""The host program: native code that evaluates sizes, runs loops and checks, and launches kernels.

It is the same for every target. It reaches the outside only through the table of services in
`runtime.abi`, and never touches a tensor's memory, which may be on a device.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import llvm, scf

from shapescript.dialect import mlir, scalars, sizes
from shapescript.dialect.attributes import from_attribute
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DTYPES, DType
from shapescript.lowering.host.protocols import Backend, Device, RangeCheck
from shapescript.lowering.kernel.ops import FUSED, PLANS, RECURRENCE, destinations
from shapescript.lowering.kernel.primitives import Primitive
from shapescript.lowering.kernel.reading import read_kernel
from shapescript.lowering.kernel.recurrences import Recurrence, location_of
from shapescript.lowering.kernel.workload import Workload, plain_workload, recurrence_workload, workload_of
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.shapes import VIEWS, Shapes, element_bytes, is_tensor, ravel, root_of
from shapescript.lowering.locations import source_lines
from shapescript.lowering.native import code, features
from shapescript.lowering.native.code import Int, Unit, integer, pointer
from shapescript.lowering.native.lanes import Lanes, Spread, held_type, memory_type
from shapescript.lowering.native.target import Cpu
from shapescript.runtime import abi

_QUICK_STEPS = 1 << 16  # A loop on scalars alone looks for a signal only this seldom.
# A recurrence's launch takes about this many instructions of single lanes. Fewer lanes than these are no quicker.
_MOST_WORK, _QUICK_LANES, _FEWEST_STEPS = 1 << 30, 64, 64
_CHECK = "it only checks values"


def _carried_type(value: ir.Value) -> ir.Type:
    return pointer() if is_tensor(value) else held_type(value.type)


def _may_come_before_checks(op: ir.OpView) -> bool:
    """Whether an op leaves the waiting range checks for later, or sees to them itself."""
    if name := intrinsics.name_of(op):
        return name in ("range_check", "claim", "release", "argument", "workers", "choose")
    if op.name == FUSED:  # One that works in place may overwrite what is to be checked.
        return all(mlir.defined_by(start, "tensor.empty") for start in destinations(op))
    return op.name.startswith(("arith.", "math.")) or PLANS in op.attributes


@dataclass
class _Waiting:
    """Range checks that wait to be made by the next kernel, and the buffers that can be released only then."""

    checks: list[RangeCheck] = field(default_factory=list)
    roots: set[ir.Value] = field(default_factory=set)
    releases: list[ir.Value] = field(default_factory=list)
    location: ir.Location | None = None  # of the last check


class HostProgram:
    """Emits the program on construction. `device` is the back end again, if that is one.

    `sites`, `externs`, `choices` and `workloads` describe the numbers that it passes to the runtime.
    """

    def __init__(self, function: ir.OpView, unit: Unit, cpu: Cpu, backend: Backend, device: Device | None) -> None:
        self.backend, self.device, self.scalar, self.shapes = backend, device, Lanes(unit, cpu), Shapes()
        self.waiting = _Waiting()
        self.choices: list[Any] = []
        self.values: dict[ir.Value, ir.Value] = {}  # each scalar, and the address of each tensor that is no view
        self.sites: list[Any] = []
        self.externs: list[Any] = []
        self.workloads: list[Any] = []
        self.dtypes = [abi.DTYPES.index(name) for name in from_attribute(function.attributes["ss.dtypes"])]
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
                    self.tell("give", Int(index).ir, Int(self.dtypes[index]).ir, self.bits(result))

    def service(self, name: str, *operands: ir.Value, result: ir.Type) -> ir.Value:
        """Calls a service that gives a value."""
        return self._call_service(name, operands, result).result

    def tell(self, name: str, *operands: ir.Value) -> None:
        """Calls a service that gives nothing."""
        self._call_service(name, operands, None)

    def _call_service(self, name: str, operands: Sequence[ir.Value], result: ir.Type | None) -> ir.OpView:
        function = code.load_slot(self.table, abi.SERVICES.index(name), pointer())
        return llvm.CallOp(result, [function, self.call, *operands], [], [])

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
        maker = mlir.owner(tensor)
        if (mark := f"ss.result{mlir.results(maker).index(tensor)}") in maker.attributes:
            (index,) = mlir.numbers(maker, mark)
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
        self.tell("release", memory)

    def launch(
        self,
        handle: ir.Value,
        arguments: Sequence[ir.Value],
        tiles: Int | int,
        scratch_bytes: Int | int = 0,
        work: Int | int = 0,
    ) -> None:
        self.tell("launch", handle, *self.array(arguments), *(Int(n).ir for n in (tiles, scratch_bytes, work)))

    def announce(self, workload: Workload) -> None:
        """Tells a profiler what the next launches are for. Without one the service is null, and nothing is computed."""
        self.workloads.append(workload.described)
        with code.when(scalars.compare("ne", code.load_slot(self.table, abi.SERVICES.index("announce"), integer()), 0)):
            self.tell("announce", Int(len(self.workloads) - 1).ir, self.size(workload.flops), self.size(workload.bytes))

    def slot(self, value: ir.Value) -> ir.Value:
        return self.bits(self.address(value) if is_tensor(value) else self.value(value))

    def choose(self, candidates: Sequence[str]) -> tuple[int, Int]:
        number = len(self.choices)
        self.choices.append({"lines": source_lines(ir.Location.current), "candidates": list(candidates)})
        return number, Int(self.service("choose", Int(number).ir, result=integer()))

    @contextlib.contextmanager
    def taking_checks(self) -> Iterator[list[RangeCheck]]:
        waiting, self.waiting = self.waiting, _Waiting()
        yield waiting.checks
        for address in waiting.releases:
            self.tell("release", address)

    def make_checks(self) -> None:
        location = self.waiting.location
        with self.taking_checks() as checks:
            if self.device and checks and location:
                with location:
                    self.announce(plain_workload(_CHECK, self.shapes))
                self.device.run_checks(self, checks)

    def block(self, block: ir.Block) -> list[ir.Value]:
        *ops, last = block.operations
        for op in ops:
            name = op.operation.name
            if name not in (*VIEWS, "tensor.empty"):
                if self.waiting.checks and not _may_come_before_checks(op):
                    self.make_checks()
                with op.location:
                    emit = getattr(self, f"on_{intrinsics.name_of(op) or name.replace('.', '_')}", self.arithmetic)
                    self.values.update(zip(op.results, emit(op) or [], strict=True))
        self.make_checks()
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
        branch = mlir.new_if(self.value(op.operands[0]), [_carried_type(result) for result in op.results])
        waiting = self.waiting
        for old, new in zip(mlir.blocks(op), mlir.blocks(branch), strict=True):
            self.waiting = _Waiting(list(waiting.checks), set(waiting.roots), list(waiting.releases), waiting.location)
            with ir.InsertionPoint(new):
                scf.YieldOp(self.block(old))
        return list(branch.results)

    def on_scf_for(self, op: ir.OpView) -> list[ir.Value]:
        start, stop, _, *initial = map(self.value, op.operands)
        if RECURRENCE in op.attributes:
            with location_of(op):
                self.recurrence(Recurrence(op, self.shapes), Int(start), Int(stop))
            return initial
        types = [integer(), *(value.type for value in initial)]
        loop = scf.WhileOp(types, [start, *initial])
        with ir.InsertionPoint(test := loop.before.blocks.append(*types)):
            values = list(test.arguments)
            goes_on = Int(values[0]) < Int(stop)
            scf.ConditionOp(scalars.select(values[-1], 0, goes_on) if "breaks" in op.attributes else goes_on, values)
        with ir.InsertionPoint(step := loop.after.blocks.append(*types)):
            self.values.update(zip(mlir.body(op).arguments, step.arguments, strict=True))
            is_quick = all(
                inner.name.startswith(("arith.", "scf.yield")) or intrinsics.name_of(inner) == "claim"
                for inner in mlir.body(op).operations
            )
            with code.when(Int(step.arguments[0]) % (_QUICK_STEPS if is_quick else 1) < 1):
                self.tell("poll")
            scf.YieldOp([(Int(step.arguments[0]) + 1).ir, *self.block(mlir.body(op))])
        return mlir.results(loop)[1:]

    def recurrence(self, recurrence: Recurrence, start: Int, stop: Int) -> None:
        """A very long one takes several launches, so that it can be interrupted."""
        self.announce(recurrence_workload(recurrence))
        arguments = [self.bits(self.value(x)) for x in (*recurrence.buffers.values(), *recurrence.scalars)]
        work = Int(self.size(sizes.product(recurrence.lanes))).max(_QUICK_LANES) * max(recurrence.cost, 1)
        most = (Int(_MOST_WORK) // work).max(_FEWEST_STEPS)

        def launch(first: Int) -> None:
            self.tell("poll")
            end = first + most.min(stop - first)
            self.backend.run_recurrence(self, recurrence, [*arguments, first.ir, end.ir], end - first)

        code.repeat(start, stop, most, launch)

    def on_kernel_fused(self, op: ir.OpView) -> list[ir.Value]:
        kernel = read_kernel(op)
        self.shapes = kernel.shapes  # The back end will ask for sizes in the kernel's own symbols.
        self.announce(workload_of(kernel))
        for start, result in zip(destinations(op), op.results, strict=True):
            self.values[result] = self.allocate(result) if mlir.defined_by(start, "tensor.empty") else self.value(start)
        with self.taking_checks() as checks:
            self.backend.run_kernel(self, kernel, checks)
        return [self.values[result] for result in op.results]

    def on_unfilled(self, op: ir.OpView) -> list[ir.Value]:
        return [self.allocate(op.result)]

    def on_workers(self, op: ir.OpView) -> list[ir.Value]:
        return [self.workers.ir]

    def on_cache_kibibytes(self, op: ir.OpView) -> list[ir.Value]:
        unit, cpu = self.scalar.unit, self.scalar.cpu
        return [(features.cache_kibibytes(unit) if cpu.architecture == "x86_64" else Int(0)).ir]

    def on_choose(self, op: ir.OpView) -> list[ir.Value]:
        return [self.choose(from_attribute(op.attributes["candidates"]))[1].ir]

    def on_argument(self, op: ir.OpView) -> list[ir.Value]:
        return [
            code.load_slot(self.leaves, Int(self.value(op.operands[len(op.operands) - 1])), _carried_type(op.result))
        ]

    def on_recall(self, op: ir.OpView) -> list[ir.Value]:
        return [self.service("recall", *self.array(list(map(self.value, op.operands))), result=integer())]

    def on_keep(self, op: ir.OpView) -> list[ir.Value]:
        (address, *key), tensor = map(self.value, op.operands), op.operands[0]
        bytes_ = self.size(sizes.product(self.shapes.of(tensor)) * element_bytes(tensor.type.element_type))
        return [self.service("keep", *self.array(key), address, bytes_, result=integer())]

    def on_kept(self, op: ir.OpView) -> list[ir.Value]:
        return [self.from_bits(self.value(intrinsics.operands_of(op)[0]), pointer())]

    def on_release(self, op: ir.OpView) -> None:
        if op.operands[0] in self.waiting.roots:
            self.waiting.releases.append(self.value(op.operands[0]))
        else:
            self.tell("release", self.value(op.operands[0]))

    def on_store(self, op: ir.OpView) -> None:
        """`plan_buffers` has put the value in place."""

    def site(self, op: ir.OpView) -> int:
        self.sites.append(json.loads(mlir.text(op, "site")))
        return len(self.sites) - 1

    def on_claim(self, op: ir.OpView) -> None:
        site, (condition, *values) = self.site(op), op.operands
        if is_tensor(condition) and self.device:
            self.make_checks()
            self.announce(plain_workload(_CHECK, self.shapes))
            return self.device.report(self, site, list(map(self.value, op.operands)), list(map(is_tensor, values)))

        def fetch(value: ir.Value) -> ir.Value:
            return self.read(self.value(value), value.type.element_type) if is_tensor(value) else self.value(value)

        with code.when(scalars.compare("eq", fetch(condition), 0)):
            if self.device and self.waiting.checks:  # They come first.
                self.device.run_checks(self, self.waiting.checks)
            self.tell("fail", Int(site).ir, *self.array([fetch(value) for value in values]))

    def on_range_check(self, op: ir.OpView) -> None:
        is_on, address, steps, low, high, *values = map(self.value, op.operands)
        tensor, dtype = op.operands[1], DTYPES[mlir.text(op, "dtype")]
        count = Int(scalars.select(is_on, self.size(sizes.product(self.shapes.of(tensor))), Int(0).ir))
        relations = mlir.text(op, "above"), mlir.text(op, "below")
        joins = "joins" in op.attributes and bool(mlir.number(op, "joins"))
        parts = Int(self.shapes.read(op.operands[2]).literal or steps)
        self.waiting.checks.append(
            RangeCheck(self.site(op), dtype, relations, address, count, low, high, values, parts, joins)
        )
        self.waiting.roots.add(root_of(tensor))
        self.waiting.location = op.location

    def on_extern(self, op: ir.OpView) -> None:
        """A tensor is passed as its address, then its sizes."""
        self.externs.append(json.loads(mlir.text(op, "described")))
        slots = [
            x
            for v in op.operands
            for x in (self.value(v), *(map(self.size, self.shapes.of(v)) if is_tensor(v) else ()))
        ]
        self.tell("call_extern", Int(len(self.externs) - 1).ir, *self.array(slots))

    def on_receive(self, op: ir.OpView) -> list[ir.Value]:
        return [self.from_bits(self.service("receive", result=integer()), _carried_type(op.result))]

    def primitive(self, op: ir.OpView, extents: Sequence[Size], in_place: bool = False) -> list[ir.Value]:
        tensors, name = list(filter(is_tensor, intrinsics.operands_of(op))), str(intrinsics.name_of(op))
        moved = [*tensors[1:], tensors[-1]] if in_place else [*tensors, op.result]  # A scatter touches only its rows.
        self.announce(plain_workload(f"`{name}` is a kernel of its own", self.shapes, moved))
        buffers = [*map(self.value, tensors), *([] if in_place else [self.allocate(op.result)])]
        function = mlir.text(op, "function") if "function" in op.attributes else "add"
        primitive = Primitive(name, op.result.type.element_type, function, "reversed" in op.attributes)
        if "dtypes" in op.attributes:
            source, working, result = (DTYPES[name] for name in from_attribute(op.attributes["dtypes"]))
            primitive = replace(primitive, element=mlir.element_type(working), stored=(source, result))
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
