"""CUDA's side of the host program: it chooses among a kernel's plans, and launches Triton modules by number."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import llvm

from shapescript.dialect import scalars, sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.cuda.alignment import VECTOR_BYTES
from shapescript.lowering.cuda.checks import PART, check_arguments, print_checks, print_report
from shapescript.lowering.cuda.configs import Precision
from shapescript.lowering.cuda.descriptors import DESCRIPTOR_BYTES
from shapescript.lowering.cuda.library import triton_module
from shapescript.lowering.cuda.places import Places
from shapescript.lowering.cuda.plans import Plan
from shapescript.lowering.cuda.primitives import run_primitive
from shapescript.lowering.cuda.printer import Printer
from shapescript.lowering.cuda.recurrences import LANES, print_recurrence
from shapescript.lowering.cuda.schedule import read_schedule
from shapescript.lowering.cuda.shares import count_shares
from shapescript.lowering.cuda.spelling import pointer_type
from shapescript.lowering.host.protocols import Host, RangeCheck
from shapescript.lowering.kernel.primitives import Primitive
from shapescript.lowering.kernel.reading import Kernel
from shapescript.lowering.kernel.recurrences import Recurrence
from shapescript.lowering.linalg.shapes import is_tensor
from shapescript.lowering.locations import source_lines
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, integer, pointer
from shapescript.runtime.abi import TritonKernel

_NARROW = 10**9  # Two positions in blocks that start below this still add up within 32 bits.
_MOST_CHECKED = 32 * PART  # by one program of a kernel that leaves multiprocessors idle
_CHECKERS = 8  # programs for each multiprocessor, in a kernel that only checks


class Listed(NamedTuple):
    """A kernel in a function's list."""

    triton: TritonKernel
    lines: tuple[str, ...]
    candidate: tuple[int, ...]  # the numbers of the kernel's choice and of its candidate, if it is only that


class _Printed(NamedTuple):
    plan: Plan
    places: Places
    multiples: list[int]  # for each of the arguments in `places`
    number: int


def _module(parameters: Mapping[str, str], lines: Sequence[str], multiples: Sequence[int] = ()) -> TritonKernel:
    known = [*multiples, *[1] * (len(parameters) - len(multiples))]
    return triton_module(parameters, [f"    {line}" for line in lines], known)


def _spans(places: Places) -> list[Size]:
    """The sizes that bound every position and offset in a kernel."""
    steps, shapes = places.steps, places.steps.kernel.shapes
    return [
        *(sizes.product(shapes.of(x)) for x in places.arguments if is_tensor(x)),
        *(shapes.read(x) for x in places.arguments if isinstance(x.type, ir.IndexType)),
        *(dim.volume.substitute(steps.largest) for dim in places.blocks.dims.values()),
        sizes.product(places.blocks.counts),
        places.scratch_bytes,
    ]


def _conditions(host: Host, printed: _Printed) -> list[ir.Value]:
    plan, places = printed.plan, printed.places
    at_most = dict.fromkeys(_spans(places), _NARROW) | dict(plan.at_most)
    pairs = [(x, multiple) for x, multiple in zip(places.arguments, printed.multiples, strict=True) if multiple > 1]
    tiles = Int(host.size(sizes.product(plan.blocks.counts)))
    return [
        *(scalars.compare("ule", host.size(size), most) for size, most in at_most.items()),
        *(scalars.compare("uge", host.size(size), least) for size, least in plan.at_least.items()),
        *(scalars.compare("eq", (Int(host.slot(x)) % multiple).ir, 0) for x, multiple in pairs),
        *([host.workers * math.ceil(plan.fill * 10) < tiles * 10 + 1] if plan.fill else ()),
        *([tiles * 10 < host.workers * math.ceil(plan.most_fill * 10) + 1] if plan.most_fill else ()),
    ]


class CudaBackend:
    def __init__(self) -> None:
        self.kernels: dict[Listed, int] = {}

    def _number(self, kernel: TritonKernel, candidate: tuple[int, ...] = ()) -> int:
        listed = Listed(kernel, tuple(source_lines(ir.Location.current)), candidate)
        return self.kernels.setdefault(listed, len(self.kernels))

    def _handle(self, kernel: TritonKernel) -> ir.Value:
        return Int(self._number(kernel)).ir

    def report(self, host: Host, site: int, operands: Sequence[ir.Value], in_memory: Sequence[bool]) -> None:
        host.launch(
            self._handle(replace(_module(*print_report(in_memory)), plan="check")), [Int(site).ir, *operands], 1
        )

    def run_checks(self, host: Host, checks: Sequence[RangeCheck]) -> None:
        parts = (functools.reduce(Int.max, (check.count for check in checks)) + (PART - 1)) // PART
        programs = parts.min(host.workers * _CHECKERS)
        host.launch(
            self._handle(replace(_module(*print_checks(checks)), plan="check")), check_arguments(checks), programs
        )

    def run_primitive(
        self, host: Host, primitive: Primitive, buffers: Sequence[ir.Value], extents: Sequence[Size]
    ) -> None:
        run_primitive(
            host, lambda kernel: self._handle(replace(kernel, plan=primitive.name)), primitive, buffers, extents
        )

    def run_recurrence(self, host: Host, recurrence: Recurrence, arguments: Sequence[ir.Value], steps: Int) -> None:
        blocks = sizes.cdiv(sizes.product(recurrence.lanes), LANES)
        host.launch(self._handle(print_recurrence(recurrence)), arguments, Int(host.size(blocks)))

    def run_kernel(self, host: Host, kernel: Kernel, checks: Sequence[RangeCheck]) -> None:
        usual, candidates = read_schedule(kernel)
        *optional, general = (self._print(plan, checks) for plan in usual)
        ways = [(printed, list[ir.Value]()) for printed in optional]
        if candidates:
            choice, pick = host.choose(list(candidates))
            ways[:0] = [
                (self._print(plan, checks, (choice, number)), [scalars.compare("eq", pick.ir, number)])
                for number, plans in enumerate(candidates.values(), 1)
                for plan in plans
            ]
        is_done = scalars.compare("ne", Int(0).ir, 0)
        for printed, conditions in ways:
            (is_done,) = code.choose(
                scalars.compare("eq", is_done, 0),
                functools.partial(self._attempt, host, printed, conditions, checks),
                [is_done],
            )
        with code.when(scalars.compare("eq", is_done, 0)):
            self._launch(host, general, checks)

    def _attempt(
        self, host: Host, printed: _Printed, conditions: Sequence[ir.Value], checks: Sequence[RangeCheck]
    ) -> list[ir.Value]:
        """Launches a plan if it suits the sizes, the addresses and the device. Gives whether it has."""
        both: Callable[..., ir.Value] = functools.partial(scalars.op, "arith.andi")
        suits = functools.reduce(both, [*conditions, *_conditions(host, printed)])
        # Asking for a kernel loads it, so that comes last.
        asking = functools.partial(host.service, "offers", Int(printed.number).ir, result=integer())
        is_offered = Int(code.choose(suits, lambda: [asking()], [Int(0).ir])[0]) > 0
        with code.when(is_offered):
            self._launch(host, printed, checks)
        return [is_offered]

    def _print(self, plan: Plan, checks: Sequence[RangeCheck], candidate: tuple[int, ...] = ()) -> _Printed:
        places, alignment = Printer(plan).places, plan.alignment
        values, arguments = places.steps.kernel.shapes.values, places.arguments
        known = {values[symbol]: n for symbol, n in alignment.multiples.items()} if alignment else {}
        known |= {x: VECTOR_BYTES for x in arguments if alignment and is_tensor(x) and x not in alignment.loose}
        multiples = [known.get(x, 1) for x in arguments]
        types = {name: pointer_type(x.type.element_type) if is_tensor(x) else "i64" for x, name in arguments.items()}
        types |= (
            {"exchange": "*i8", "shares": "i64"} if plan.shared else {"all_tiles": "i64"} if plan.descriptors else {}
        )
        checking, lines = print_checks(checks)
        module = replace(
            _module(types | checking, [*lines, *places.function.lines], multiples + [VECTOR_BYTES] * bool(plan.shared)),
            warps=plan.warps,
            stages=plan.config.stages,
            plan=plan.description + ", with a check" * bool(checks),
            is_tf32=plan.is_tf32,
            is_split=plan.has_dots and plan.config.precision is Precision.SPLIT,
            is_optional=alignment is not None,
            descriptor_bytes=DESCRIPTOR_BYTES * sum(map(len, plan.descriptors.values())),
        )
        return _Printed(plan, places, multiples, self._number(module, candidate))

    def _launch(self, host: Host, printed: _Printed, checks: Sequence[RangeCheck]) -> None:
        plan, places = printed.plan, printed.places
        arguments, tiles = [host.slot(x) for x in places.arguments], Int(host.size(sizes.product(plan.blocks.counts)))
        scratch = Int(host.size(places.scratch_bytes)) + DESCRIPTOR_BYTES * sum(map(len, plan.descriptors.values()))
        if plan.shared:
            shares = count_shares(host, plan.blocks, plan.shared, tiles)
            asking = functools.partial(host.service, "exchange", result=pointer())
            (exchange,) = code.choose(shares > 1, lambda: [asking()], [llvm.mlir_zero(pointer())])
            arguments, tiles = [*arguments, exchange, shares.ir], tiles * shares
        elif plan.descriptors:
            arguments, tiles = [*arguments, tiles.ir], tiles.min(host.workers * plan.config.resident)
        if checks:
            most = functools.reduce(Int.max, (check.count for check in checks))
            are_too_few = tiles < ((most + (_MOST_CHECKED - 1)) // _MOST_CHECKED).min(host.workers)
            with code.when(are_too_few):
                self.run_checks(host, checks)
            arguments += check_arguments(checks, Int(scalars.select(are_too_few, 0, Int(1).ir)))
        host.launch(Int(printed.number).ir, arguments, tiles, scratch)
