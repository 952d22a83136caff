"""What a back end tells the host program about one way to run a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect.sizes import Size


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
