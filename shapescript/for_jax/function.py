"""What `to_jax` gives: it takes a call apart, checks it, and runs the program for its sizes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shapescript import to_stablehlo
from shapescript.dialect.context import session
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DTYPES, TensorType
from shapescript.for_jax import arrays, primitive, sharding
from shapescript.for_jax.programs import SizedProgram
from shapescript.frontend.program import Module
from shapescript.lowering.errors import Inexpressible
from shapescript.lowering.stablehlo import entry
from shapescript.lowering.stablehlo.entry import HloArgument, HloOptions
from shapescript.runtime.call.checker import Checker
from shapescript.runtime.call.defaults import fill_defaults
from shapescript.runtime.call.function import BaseFunction
from shapescript.runtime.call.slots import Slot, SlotTables
from shapescript.runtime.errors import Json
from shapescript.runtime.ssx.entry_specs import SiteSpec
from shapescript.runtime.ssx.specs import FunctionSpec, NumberSpec, ParameterSpec, Spec, TensorSpec
from shapescript.runtime.values import nest, struct_class, struct_classes


@functools.cache
def _register(name: str, fields: tuple[str, ...]) -> None:
    """Makes the values of a struct pytrees."""
    struct = struct_class(name, fields)
    with suppress(ValueError):  # The user has registered it already.
        jax.tree_util.register_pytree_with_keys(
            struct,
            lambda value: ([(jax.tree_util.GetAttrKey(field), getattr(value, field)) for field in fields], None),
            lambda _, parts: struct(*parts),
        )


def _fail(sites: Sequence[Json], number: Any, words: Any) -> None:
    values = np.ascontiguousarray(words).view(np.int64).ravel().tolist()
    SiteSpec.read(sites[int(number) - 1]).fail_with_bits(values)


def _report(sites: Sequence[Json], number: Any, words: Any) -> None:
    """Raises the error of the check that has failed, if any. Traced code calls the host only if one has."""
    if isinstance(number, jax.core.Tracer):
        fail = functools.partial(_fail, sites)
        jax.lax.cond(number != 0, lambda: jax.debug.callback(fail, number, words), lambda: None)
    elif number:
        _fail(sites, number, words)


def _with_key(spec: FunctionSpec) -> FunctionSpec:
    """A function that draws random numbers takes their key as one more parameter."""
    if not spec.is_random:
        return spec
    name = "key"
    while any(p.name == name for p in spec.parameters):
        name += "_"
    return replace(spec, parameters=(*spec.parameters, spec.arguments[-1]._replace(name=name)), is_random=False)


class JaxFunction(BaseFunction):
    def __init__(self, spec: FunctionSpec, module: Module, value_checks: bool) -> None:
        super().__init__(_with_key(spec), ["cpu"])
        self._module, self._value_checks, self._takes_key = module, value_checks, spec.is_random
        self._tables, self._programs = SlotTables(self._spec), dict[tuple[Any, ...], SizedProgram]()
        self._sites: list[Json] = []
        self._has_defaults = False  # They are filled in later, as JAX arrays.
        self._changed: list[ParameterSpec] = [p for p in spec.parameters if p.is_mutable]
        for each in (spec.result, *(p.spec for p in spec.parameters)):
            for name, fields in struct_classes(each):
                _register(name, fields)

    def __repr__(self) -> str:
        return f"<shapescript function {self._spec.name}{self.__signature__} for JAX>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        raise TypeError(f"pickle the function `{self._spec.name}` itself, and call `to_jax` on what is loaded")

    def _assemble(self, results: Sequence[Any]) -> Any:
        specs: list[Spec] = [*[self._spec.result] * self._gives_value, *(p.spec for p in self._changed)]
        rest = iter(results)
        values = [nest(spec, rest, struct_class) for spec in specs]
        return tuple(values) if values[1:] else values[0] if values else None

    def _fill_defaults(self, slots: Sequence[Slot], leaves: list[Any], stand_ins: list[Any]) -> None:
        """An optional field that is absent takes the dtype that its variable has in the others."""
        present = [(slot.spec, x) for slot, x in zip(slots, stand_ins, strict=False) if hasattr(x, "dtype")]
        dtypes = {spec.variable: x.dtype for spec, x in present if isinstance(spec, TensorSpec) and spec.variable}
        fill_defaults([p.spec for p in self._spec.parameters[: -1 if self._takes_key else None]], stand_ins)
        for i, (slot, x) in enumerate(zip(slots, stand_ins, strict=False)):
            if leaves[i] is None and x is not None:
                leaves[i] = x
                if isinstance(spec := slot.spec, TensorSpec) and spec.default is not None:
                    dtype = dtypes.get(spec.variable or "", primitive.jax_dtype(DTYPES[spec.dtype]))
                    leaves[i] = jnp.full(tuple(x.shape), spec.default, dtype)
                    stand_ins[i] = arrays.stand_in(slot, leaves[i])

    def _check(self, slots: Sequence[Slot], leaves: list[Any]) -> tuple[Checker, list[Any], dict[str, Slot]]:
        """Also gives the checked leaves, and the sizes that are left to run time because JAX is tracing them."""
        leaves[: len(slots)] = map(arrays.as_declared, slots, leaves)
        stand_ins = [arrays.stand_in(slot, leaf) for slot, leaf in zip(slots, leaves, strict=False)]
        self._fill_defaults(slots, leaves, stand_ins)
        shaped = [slot.spec for slot in slots if slot.number is None or isinstance(slot.spec, TensorSpec)]
        shown = {name for spec in (*shaped, *self._spec.results) for axis in spec.axes for name in axis.symbols}
        traced: dict[str, Slot] = {}
        for i, slot in enumerate(slots):
            if isinstance(slot.spec, NumberSpec) and slot.spec.axes and isinstance(leaves[i], jax.Array):
                (name,) = slot.spec.axes[0].symbols
                if not isinstance(leaves[i], jax.core.Tracer):
                    stand_ins[i] = leaves[i].item()
                elif name in shown:
                    with to_stablehlo.reporting(self._module, self._spec.name):
                        raise Inexpressible("traced", slot.subject.where, [slot.path])
                else:
                    traced[name] = slot
        checker = arrays.StandInChecker(["cpu"], has_values=False)
        return checker, checker.check(slots, stand_ins, self._spec.generics), traced

    def _program(self, slots: Sequence[Slot], checker: Checker, traced: dict[str, Slot]) -> SizedProgram:
        spec = self._spec
        dtypes = tuple(DTYPES[checker.dtypes.get(name, "f32")] for name in spec.variables)
        values = tuple(None if name in traced else checker.sizes[name] for name in spec.generics)
        if (dtypes, values) in self._programs:
            return self._programs[dtypes, values]
        with session(), to_stablehlo.reporting(self._module, spec.name):
            module = to_stablehlo.build(self._module.functions[spec.name], dtypes)
            symbols = dict(zip(spec.generics, entry.generics(module), strict=True))

        @contextmanager
        def reporting() -> Iterator[None]:
            with to_stablehlo.reporting(self._module, spec.name):
                try:
                    yield
                except Inexpressible as error:
                    if names := [slot.path for name, slot in traced.items() if symbols[name].name in error.names]:
                        raise Inexpressible("traced", error.where, names) from None
                    raise

        def argument(slot: Slot) -> HloArgument:
            assert slot.number is not None
            subject = f"{slot.subject.before}`{slot.path}`{slot.subject.after}"
            if isinstance(slot.spec, TensorSpec):
                shape = [Size.of(axis.evaluate(checker.sizes) or 0) for axis in slot.spec.axes]
                type_ = TensorType.of(DTYPES[checker.dtype(slot.spec)], shape)
                return HloArgument(slot.number, type_, "", slot.subject.where, subject)
            size = Size.of(symbols[slot.spec.axes[0].symbols[0]]) if slot.spec.axes else None
            number = replace(arrays.number_type(slot.spec.kind), size=size)
            return HloArgument(slot.number, number, "", slot.subject.where, subject)

        known = {symbols[name]: value for name, value in zip(spec.generics, values, strict=True) if value is not None}
        options = HloOptions(self._value_checks, known, is_for_host=True, sites=self._sites)
        program = SizedProgram(spec.name, module, list(map(argument, slots)), options, reporting)
        return self._programs.setdefault((dtypes, values), program)

    def _run(self, leaves: tuple[Any, ...]) -> Sequence[Any]:
        table, given = self._tables.of(leaves), list(leaves)
        declared = table.slots[: -1 if self._takes_key else None]
        checker, checked, traced = self._check(declared, given)
        operands = []
        for slot, leaf, value in zip(declared, given, checked, strict=False):
            if isinstance(slot.spec, TensorSpec):
                operands.append(arrays.tensor_operand(slot, leaf, checker.dtype(slot.spec)))
            elif slot.number is not None:
                operands.append(arrays.number_operand(leaf, value, arrays.number_type(slot.spec.kind).dtype))
        if self._takes_key:
            operands.append(arrays.seed_operand(table.slots[-1], given[-1]))
        slots = [slot for slot in table.slots if slot.number is not None]
        program = self._program(slots, checker, traced)
        function = program.lowered[0]
        if (failure := function.failure) and (failure.is_first or any(isinstance(x, jax.core.Tracer) for x in given)):
            SiteSpec.read(self._sites[failure.number - 1]).fail(failure.values)
        specs = [*self._spec.results, *(table.slots[i].spec for i in table.changed)]
        block = checker.block or ()
        *results, number, words = sharding.run(program, [slot.spec for slot in slots], operands, specs, block)
        if function.can_fail:
            _report(self._sites, number, words)
        made = iter(results)
        # The new value of a `mut` argument has the lengths of its lists among its leaves.
        places = {p.where for p in self._changed}
        changed = [i for i, slot in enumerate(table.slots) if slot.subject.where in places]
        return [
            *(next(made) for _ in self._spec.results),
            *(table.lengths[i] if i in table.lengths else next(made) for i in changed),
        ]
