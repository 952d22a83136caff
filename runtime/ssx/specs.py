"""The types and functions of a manifest, read from its JSON. `docs/format.md` describes that.

A spec says what a Python value must be. Compiled code takes a value as a flat row of leaves, which are tensors and
numbers: a struct or a tuple is its members, and a list is its length followed by its elements.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shapescript.runtime.errors import Json
from shapescript.runtime.ssx.extents import BLOCK, Extent


@dataclass(frozen=True, eq=False)
class TensorSpec:
    text: str  # Each spec has its type as the source spells it.
    dtype: str
    axes: tuple[Extent, ...]
    shape_text: str
    block_axis: int | None = None  # the one that stands for `...`
    variable: str | None = None  # the dtype variable that takes the place of `dtype`
    admits: tuple[str, ...] = ()  # the dtypes that the variable can be
    default: bool | int | float | None = None  # An optional field that is absent is filled with this.


@dataclass(frozen=True, eq=False)
class NumberSpec:
    text: str
    kind: str  # "int", "float", "bool" or "size"
    axes: tuple[Extent, ...] = ()  # A size is checked like a shape with one axis.
    is_length: bool = False  # The length of a list is a size, whose `text` is the list's.
    default: bool | int | float | None = None


@dataclass(frozen=True, eq=False)
class TupleSpec:
    text: str
    members: tuple[Spec, ...]
    is_flat: bool  # whether every member is a leaf
    is_list: bool = False  # A list in a result is laid out as a tuple.


@dataclass(frozen=True, eq=False)
class StructSpec:
    text: str
    members: tuple[Spec, ...]
    is_flat: bool
    name: str
    fields: tuple[str, ...]
    optional: tuple[str, ...] = ()  # the fields that have defaults


@dataclass(frozen=True, eq=False)
class ListSpec:
    text: str
    element: Spec
    is_flat: bool
    length: NumberSpec


LeafSpec = TensorSpec | NumberSpec
Spec = LeafSpec | TupleSpec | StructSpec | ListSpec


def _are_leaves(specs: Sequence[Spec]) -> bool:
    return all(isinstance(spec, LeafSpec) for spec in specs)


def read_struct(described: Json) -> StructSpec:
    defaults, members = described.get("defaults", {}), {name: read_spec(x) for name, x in described["fields"].items()}
    specs = tuple(
        replace(spec, default=defaults.get(name)) if isinstance(spec, LeafSpec) else spec
        for name, spec in members.items()
    )
    return StructSpec(described["text"], specs, _are_leaves(specs), described["name"], tuple(members), tuple(defaults))


def read_spec(described: Json) -> Spec:
    text = described["text"]
    match described["kind"]:
        case "tensor":
            axes = described["axes"]
            block_axis = axes.index(BLOCK) if BLOCK in axes else None
            return TensorSpec(text, described["dtype"], tuple(map(Extent.read, axes)), described["shape"], block_axis)
        case "size":
            return NumberSpec(text, "size", (Extent.read(described["size"]),))
        case "struct":
            return read_struct(described)
        case "tuple":
            members = tuple(map(read_spec, described["members"]))
            return TupleSpec(text, members, _are_leaves(members), described.get("is_list", False))
        case "list":
            element, length = read_spec(described["element"]), Extent.read(described["length"])
            return ListSpec(text, element, _are_leaves([element]), NumberSpec(text, "size", (length,), is_length=True))
        case kind:
            return NumberSpec(text, kind)


def leaves_of(spec: Spec) -> list[LeafSpec]:
    """The leaves in the order in which the compiler numbers them. A list counts as one element, with no length."""
    if isinstance(spec, LeafSpec):
        return [spec]
    if isinstance(spec, ListSpec):
        return leaves_of(spec.element)
    return [leaf for member in spec.members for leaf in leaves_of(member)]


def _with_leaves(spec: Spec, leaves: Iterator[LeafSpec]) -> Spec:
    """The spec with other leaves, which come in the order of `leaves_of`."""
    if isinstance(spec, LeafSpec):
        return next(leaves)
    if isinstance(spec, ListSpec):
        return replace(spec, element=_with_leaves(spec.element, leaves))
    return replace(spec, members=tuple(_with_leaves(member, leaves) for member in spec.members))


def with_first_axis(specs: Sequence[Spec], leaves: Container[int], generic: str) -> list[Spec]:
    """Gives the leaves with these numbers one more axis, of a generic size, and one axis in the place of `...`."""
    numbers, extent = itertools.count(), Extent.read({"value": [[generic]], "solves": [generic, 1, 0]})

    def changed(spec: Spec) -> Spec:
        if isinstance(spec, ListSpec):
            return replace(spec, element=changed(spec.element))
        if not isinstance(spec, LeafSpec):
            return replace(spec, members=tuple(map(changed, spec.members)))
        if next(numbers) in leaves and isinstance(spec, TensorSpec):
            return replace(spec, axes=(extent, *spec.axes), block_axis=None)
        return spec

    return list(map(changed, specs))


class ParameterSpec(NamedTuple):
    name: str
    where: str  # file:line:column
    spec: Spec
    default: bool | int | float | None = None
    is_mutable: bool = False


@dataclass(frozen=True, eq=False)
class FunctionSpec:
    name: str
    doc: str | None
    where: str
    parameters: tuple[ParameterSpec, ...]
    generics: tuple[str, ...]  # the generic sizes
    variables: tuple[str, ...]  # the dtype variables
    result: Spec
    results: tuple[LeafSpec, ...]  # the leaves of `result`, each with its dtype variable if it has one
    is_random: bool

    @property
    def arguments(self) -> tuple[ParameterSpec, ...]:
        """What compiled code takes: the parameters, and then the seed if the function draws random numbers."""
        if not self.is_random:
            return self.parameters
        return *self.parameters, ParameterSpec("seed", self.where, TensorSpec("i64[]", "i64", (), "[]"))


def read_function(described: Json) -> FunctionSpec:
    def generic(spec: TensorSpec, variable: str) -> TensorSpec:
        return replace(spec, variable=variable, admits=tuple(described["variables"][variable]))

    def parameter(p: Json) -> ParameterSpec:
        spec = read_spec(p["type"])
        if "variable" in p:
            leaves = [
                generic(leaf, p["variable"])
                if isinstance(leaf, TensorSpec) and i in p.get("variable_leaves", [0])
                else leaf
                for i, leaf in enumerate(leaves_of(spec))
            ]
            spec = _with_leaves(spec, iter(leaves))
        return ParameterSpec(p["name"], p["where"], spec, p.get("default"), "mutable" in p)

    result, variables = read_spec(described["result"]), described["result_variables"]
    return FunctionSpec(
        described["name"],
        described["doc"],
        described["where"],
        tuple(map(parameter, described["parameters"])),
        tuple(described["generics"]),
        tuple(described["variables"]),
        result,
        tuple(
            generic(leaf, variables[str(i)]) if isinstance(leaf, TensorSpec) and str(i) in variables else leaf
            for i, leaf in enumerate(leaves_of(result))
        ),
        described.get("random", False),
    )
