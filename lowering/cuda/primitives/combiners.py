"""Spells, in Triton, the function by which a scan or a scatter combines its elements."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch_mlir import ir

from shapescript.lowering.cuda.library import COMBINERS
from shapescript.lowering.cuda.spelling import type_name
from shapescript.lowering.kernel.primitives import Primitive


@dataclass(frozen=True)
class Combiner:
    """Each method takes and gives Triton source."""

    primitive: Primitive

    @property
    def element(self) -> ir.Type:
        return self.primitive.element

    @property
    def identity(self) -> str:
        return 'float("-inf")' if self.primitive.identity == -math.inf else str(self.primitive.identity)

    def identities(self, shape: str, is_wide: bool = False) -> str:
        """With `is_wide`, floats are f64."""
        dtype = type_name(self.primitive.element)
        return f"tl.full([{shape}], {self.identity}, {'tl.float64' if is_wide and 'float' in dtype else dtype})"

    def pair(self, earlier: str, later: str) -> str:
        function = self.primitive.function
        if function in COMBINERS:
            return f"{COMBINERS[function]}({earlier}, {later})"
        return later if function == "replace" else f"{earlier} + {later}"

    def total(self, x: str) -> str:
        """Combines all elements along the first axis."""
        name = COMBINERS.get(self.primitive.function)
        return f"tl.reduce({x}, 0, {name})" if name else f"tl.sum({x}, 0)"

    def running(self, x: str) -> str:
        name = COMBINERS.get(self.primitive.function)
        return f"tl.associative_scan({x}, 0, {name})" if name else f"tl.cumsum({x}, 0)"

    @property
    def in_run(self) -> str:
        """With this function, `tl.associative_scan` gives running totals that start again at each head."""
        return f"""
@triton.jit
def _combine_in_run(total, has_head, x, is_head):
    return tl.where(is_head, x, {self.pair("total", "x")}), has_head | is_head
"""
