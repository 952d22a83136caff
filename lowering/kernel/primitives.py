"""Describes the kernels that linalg cannot express. Each target writes its own code for them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.types import DType

PRIMITIVES = ("scan", "sort", "scatter", "count", "positions")


@dataclass(frozen=True)
class Primitive:
    """A primitive takes the addresses of its buffers, and then its sizes.

    | Name        | Buffers                  | Sizes                 | One tile on a CPU          |
    | `scan`      | source, result           | outer, length, inner  | a strip of one outer slice |
    | `sort`      | keys, result             | rows, length, needed  | a row                      |
    | `scatter`   | target, ids, rows        | height, count, width  | a strip of columns         |
    | `count`     | mask, counts             | length                | a block, after a first 0   |
    | `positions` | mask, starts, result     | length                | a block                    |
    """

    name: str
    element: ir.Type
    function: str = "add"  # This is how a scan or a scatter combines two elements.
    is_reversed: bool = False  # A scan on a CPU may start from the end.
    stored: tuple[DType, DType] | None = None  # A scan on a GPU may read and write narrower dtypes than `element`.

    @property
    def identity(self) -> float:
        """The element that leaves another as it is when the two are combined."""
        if self.function != "max":
            return int(self.function == "mul")
        return -math.inf if isinstance(self.element, ir.FloatType) else -(1 << mlir.width(self.element) - 1)
