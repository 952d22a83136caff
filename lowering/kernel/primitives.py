"""Describes the kernels that linalg cannot express. Each target writes its own code for them."""

from __future__ import annotations

from dataclasses import dataclass

from torch_mlir import ir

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
