"""What the host program and a back end know of each other."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch_mlir import ir

from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DType
from shapescript.lowering.kernel.primitives import Primitive
from shapescript.lowering.kernel.reading import Kernel
from shapescript.lowering.kernel.recurrences import Recurrence
from shapescript.lowering.native.code import Int


@dataclass(frozen=True)
class RangeCheck:
    """A check that a tensor's values lie between two bounds. Its values are the host program's."""

    site: int
    dtype: DType
    relations: tuple[str, str]  # what the least value must be to `low`, and the greatest to `high`: ">=", "<" or so
    address: ir.Value
    count: Int  # of elements; 0 if value checks are off
    low: ir.Value  # an f64 for floats, and otherwise an i64
    high: ir.Value
    values: Sequence[ir.Value]  # for the message
    steps: Int  # The tensor has this many parts, and the message is about the first that fails.
    joins: bool  # whether it has the steps of the check before it, and comes first if it fails at an earlier one


class Host(Protocol):
    """What a back end may emit into the host program, besides the arithmetic and control flow of `cpu.code`."""

    @property
    def workers(self) -> Int:
        """The threads, or the multiprocessors."""

    def service(self, name: str, *operands: ir.Value, result: ir.Type) -> ir.Value: ...

    def size(self, size: Size) -> ir.Value: ...

    def slot(self, value: ir.Value) -> ir.Value:
        """A scalar, or the address of a buffer, as a kernel's i64 argument."""

    def temporary(self, *factors: Int | int) -> AbstractContextManager[ir.Value]:
        """The address of as many bytes as the product of `factors`, which hold anything at first."""

    def choose(self, candidates: Sequence[str]) -> tuple[int, Int]:
        """Gives a new choice's number, and the candidate that tuning has picked, counted from 1. 0 is for none."""

    def launch(
        self,
        handle: ir.Value,
        arguments: Sequence[ir.Value],
        tiles: Int | int,
        scratch_bytes: Int | int = 0,
        work: Int | int = 0,
    ) -> None:
        """With no tiles, nothing is launched."""


class Backend(Protocol):
    """Each method makes the code that it needs, and emits its launches."""

    def run_kernel(self, host: Host, kernel: Kernel, checks: Sequence[RangeCheck]) -> None:
        """`checks` are made with it. There are some only if the target's pipeline leaves them to the device."""

    def run_primitive(
        self, host: Host, primitive: Primitive, buffers: Sequence[ir.Value], extents: Sequence[Size]
    ) -> None: ...

    def run_recurrence(self, host: Host, recurrence: Recurrence, arguments: Sequence[ir.Value], steps: Int) -> None:
        """`arguments` are its buffers, its scalars, its first step and the one to stop at, which are `steps` apart."""


class Device(Backend, Protocol):
    """A back end whose memory the host cannot read without waiting, so that it makes value checks itself."""

    def run_checks(self, host: Host, checks: Sequence[RangeCheck]) -> None: ...

    def report(self, host: Host, site: int, operands: Sequence[ir.Value], in_memory: Sequence[bool]) -> None:
        """Of a claim whose condition, the first operand, is in memory. `in_memory` says which others are."""
