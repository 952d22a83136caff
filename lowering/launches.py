"""What a back end tells the host program about one way to run a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch_mlir import ir

from shapescript.dialect.sizes import Size
from shapescript.lowering.cpu.code import Int


class Host(Protocol):
    """What a back end may emit into the host program, besides the arithmetic and control flow of `cpu.code`."""

    @property
    def workers(self) -> Int:
        """The threads, or the multiprocessors."""

    def size(self, size: Size) -> ir.Value: ...

    def temporary(self, *factors: Int | int) -> AbstractContextManager[ir.Value]:
        """The address of as many bytes as the product of `factors`, which hold anything at first."""

    def launch(
        self,
        handle: ir.Value,
        arguments: Sequence[ir.Value],
        tiles: Int | int,
        scratch_bytes: Int | int = 0,
        work: Int | int = 0,
    ) -> None:
        """With no tiles, nothing is launched."""


@dataclass(frozen=True)
class Launch:
    """The host takes the first of a kernel's launches whose conditions hold. The last has none."""

    handle: ir.Value  # the i64 that the launcher knows the code by
    arguments: Sequence[ir.Value]  # a tensor stands for its buffer
    tiles: Size
    scratch_bytes: Size
    at_most: Sequence[tuple[Size, int]] = ()
    multiples: Sequence[int] = ()  # for each argument, a number that must divide it
    must_fill_device: bool = False
