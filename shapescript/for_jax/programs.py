"""A function at the sizes of one call, with the functions that JAX's transformations derive from it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.autodiff import activity, functions
from shapescript.dialect.context import session
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import TensorType
from shapescript.lowering.errors import blamed
from shapescript.lowering.stablehlo import entry
from shapescript.lowering.stablehlo.entry import HloArgument, HloFunction, HloOptions


@dataclass(eq=False)
class SizedProgram:
    """It takes one operand for each of `arguments`. After its results it gives the state of its checks."""

    name: str
    module: ir.Module  # in the `ss` dialect
    arguments: list[HloArgument]
    options: HloOptions
    reporting: Callable[[], AbstractContextManager[None]]
    leaves: Sequence[int] = ()  # For a derivative: the leaves whose gradients it gives, or whose tangents it takes.
    primal: SizedProgram | None = None  # the program whose tangent this is
    jitted: Callable[..., Any] | None = None  # runs it outside any trace
    _derived: dict[tuple[Any, ...], SizedProgram] = field(default_factory=dict)

    @cached_property
    def lowered(self) -> tuple[HloFunction, bytes]:
        """The function, which is called `main`, and its module in the portable form."""
        with session(), self.reporting():
            module = ir.Module.create()
            function = entry.add_function(module, self.module, "main", self.arguments, self.options)
            return function, entry.serialise(entry.finish(module))

    @cached_property
    def differentiable(self) -> list[int]:
        """The positions of the results that are tensors of floats."""
        with session():
            results = mlir.yielded(mlir.body(mlir.functions(self.module)[0]))
            return [i for i, value in enumerate(results) if activity.is_differentiable(value)]

    def positions(self, leaf: int) -> list[int]:
        """Those of a leaf's operands. A leaf in a list has one for each element."""
        return [i for i, argument in enumerate(self.arguments) if argument.leaf == leaf]

    def _derive(self, transform: Callable[..., functions.Transformed], *settings: Any) -> SizedProgram:
        with session(), blamed(self.name, transform.__name__):
            first = mlir.number(mlir.functions(self.module)[0], functions.LEAVES)
            made = transform(self.module, *settings)
            known = {symbol: Size.of(value) for symbol, value in self.options.known.items()}
            extras = [TensorType.of(x.dtype, [size.substitute(known) for size in x.shape]) for x in made.extras]
        arguments = [*self.arguments, *(HloArgument(first + i, type_) for i, type_ in enumerate(extras))]
        return SizedProgram(self.name, made.module, arguments, self.options, self.reporting, made.leaves)

    def _once(self, key: tuple[Any, ...], make: Callable[[], SizedProgram]) -> SizedProgram:
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def tangent(self, wanted: Collection[int]) -> SizedProgram:
        """It also takes a tangent for each of its `leaves`, and gives one for each differentiable result."""
        key = "jvp", frozenset(wanted)
        return self._once(key, lambda: replace(self._derive(functions.jvp, wanted), primal=self))

    def gradient(self, wanted: Collection[int], given: Collection[int]) -> SizedProgram:
        """It also takes the gradients of the `given` results, and gives one for each of its `leaves`."""
        key = "vjp", frozenset(wanted), frozenset(given)
        return self._once(key, lambda: self._derive(functions.vjp, wanted, given))

    def batched(self, leaves: Collection[int], count: int) -> SizedProgram:
        """Those leaves, which are tensors, and all results have one more axis in front."""

        def widened(argument: HloArgument) -> HloArgument:
            type_ = argument.type
            if argument.leaf not in leaves or not isinstance(type_, TensorType):
                return argument
            return argument._replace(type=TensorType.of(type_.dtype, [Size.of(count), *type_.shape]))

        def make() -> SizedProgram:
            program = self._derive(functions.batch, leaves)
            with session():
                known = self.options.known | {entry.generics(program.module)[-1]: count}
            program.arguments, program.options = list(map(widened, self.arguments)), replace(self.options, known=known)
            return program

        return self._once(("batch", frozenset(leaves), count), make)
