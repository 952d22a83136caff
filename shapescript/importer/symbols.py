"""PyTorch's symbolic sizes, as the sizes of a function that is being written."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size
from shapescript.importer import spelling
from shapescript.importer.spelling import Unsupported
from shapescript.importer.terms import Body, Draft

_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": sizes.cdiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}
_NAMES = ("b", "n", "m")


def expression(size: int | torch.SymInt) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def example(size: int | torch.SymInt) -> int:
    """The value that a size had while tracing. Asking for it this way does not make the graph depend on it."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return 2 if hint is None else int(hint)


def memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The permutation that makes a tensor contiguous, if there is one."""
    shape, strides = [example(size) for size in tensor.shape], [example(stride) for stride in tensor.stride()]
    long = [i for i, size in enumerate(shape) if size > 1]
    ordered, expected = sorted(long, key=lambda i: -strides[i]), 1
    for i in reversed(ordered):
        if strides[i] != expected and 0 not in shape:
            return None
        expected *= shape[i]
    rest = iter(ordered)
    return [next(rest) if i in long else i for i in range(len(shape))]


def _as_fraction(expr: Any) -> tuple[Any, Any] | None:
    """A float such as `n / 2` or `n * 1.5` as the quotient of two sizes, where rounding cannot tell them apart."""
    match type(expr).__name__, expr.args:
        case "IntTrueDiv", (above, below) if above.is_nonnegative:
            return above, below
        case "ToFloat", (whole,) if whole.is_nonnegative:
            return whole, sympy.Integer(1)
        case "Mul", (scale, rest) if scale.is_Float and scale > 0 and type(rest).__name__ == "ToFloat":
            above, below = float(scale).as_integer_ratio()
            return (rest.args[0] * above, sympy.Integer(below)) if below <= 1024 else None
    return None


class Symbols:
    """Names the sizes of one graph. A name stands for a symbol, or for a whole expression if its parts are unknown."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.names: dict[Any, str] = {}
        self.known: set[Any] = set()  # the expressions whose values a function can be given
        draft.symbols.update(_NAMES, "i")

    def name(self, expr: Any, wanted: str | None = None) -> str:
        if expr not in self.names:
            unused = (name for name in _NAMES if name not in self.names.values())
            wanted = wanted or next(unused, f"n{len(self.names)}")
            self.names[expr] = spelling.unused(wanted, self.names.values(), self.draft.module.items)
            self.draft.symbols.add(self.names[expr])
        return self.names[expr]

    def learn(self, found: Iterable[int | torch.SymInt]) -> None:
        self.known.update(expr for expr in map(expression, found) if expr.free_symbols)

    def forget(self, found: Iterable[Any]) -> None:
        """Their names stay taken."""
        for expr in found:
            self.known.remove(expr)
            name = self.names.pop(expr)
            self.names[expr, name] = name

    def size(self, body: Body, value: int | torch.SymInt) -> Size:
        return self.draft.named(self._convert(body, expression(value)))

    def _convert(self, body: Body, expr: Any) -> Size:
        kind = type(expr).__name__
        if expr.is_Integer:
            return Size.of(int(expr))
        if expr.free_symbols <= self.known or expr not in self.known:
            if kind in _FUNCTIONS:
                return functools.reduce(_FUNCTIONS[kind], (self._convert(body, part) for part in expr.args))
            if kind in ("TruncToInt", "FloorToInt", "CeilToInt") and (found := _as_fraction(expr.args[0])):
                above, below = (self._convert(body, part) for part in found)
                return sizes.cdiv(above, below) if kind == "CeilToInt" else above // below
            if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
                return sizes.product([self._convert(body, expr.args[0])] * int(expr.args[1]))
        if expr not in self.known:
            raise Unsupported(f"the size {expr} cannot be written with whole numbers and the sizes of the inputs")
        return body.generic(self.name(expr))
