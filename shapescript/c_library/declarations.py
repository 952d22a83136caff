"""Gives each of a library's types and functions its name and its declaration in C."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from shapescript.c_library.spelling import CNames
from shapescript.runtime.ssx.extents import Extent
from shapescript.runtime.ssx.specs import (
    FunctionSpec,
    LeafSpec,
    ListSpec,
    NumberSpec,
    Spec,
    StructSpec,
    TensorSpec,
    TupleSpec,
)
from shapescript.runtime.values import StructFactory

_NUMBER_TYPES = {"int": "int64_t", "size": "int64_t", "float": "double", "bool": "bool"}


@dataclass(frozen=True)
class CStruct:
    """The C type of a struct, a tuple or a list. Types that differ only in their shapes and dtypes share one."""

    name: str
    spec: StructSpec | TupleSpec | ListSpec  # the first that needed it
    fields: Sequence[tuple[str, str]]  # the C type and the name of each


@dataclass(frozen=True)
class CFunction:
    name: str
    spec: FunctionSpec
    results: Sequence[Spec]  # Each has a parameter that points to where it goes.
    parameters: Sequence[tuple[str, str]]  # the context, the function's own, and then those for the results

    @property
    def prototype(self) -> str:
        return f"ss_status {self.name}({', '.join(f'{type_} {name}' for type_, name in self.parameters)})"


@dataclass(frozen=True)
class CLoader:
    """The function that loads one of a module's structs from a file."""

    name: str
    struct: StructFactory
    type: str

    @property
    def prototype(self) -> str:
        source = "const ss_context* context, const char* path, const char* prefix, DLDevice device"
        return f"ss_status {self.name}({source}, {self.type}* value)"


def _with_lists(spec: Spec) -> Spec:
    """A result's lists are described as tuples. In C they are lists again, so that a result can be an argument."""
    if not isinstance(spec, TupleSpec | StructSpec):
        return spec
    members = tuple(map(_with_lists, spec.members))
    if isinstance(spec, StructSpec) or not spec.is_list:
        return replace(spec, members=members)
    length = NumberSpec(spec.text, "size", (Extent((len(members),)),), is_length=True)
    return ListSpec(spec.text, members[0] if members else length, spec.is_flat, length)


class Declarations:
    """The program's own functions get their names first, so that those never change to make room for ours."""

    def __init__(
        self,
        prefix: str,
        functions: Mapping[str, FunctionSpec],
        structs: Mapping[str, StructFactory],
        dims: Mapping[str, int],
    ) -> None:
        self.prefix, self._names = prefix, CNames()
        self._structs: dict[object, CStruct] = {}
        self.freers: dict[str, CStruct] = {}  # by the name of the function that frees one
        names = {name: self._new(name) for name in functions}
        self.dims = {self._new(name): value for name, value in dims.items()}  # They are macros.
        types = {name: self.type_of(struct.spec) for name, struct in structs.items()}
        self.functions = {name: self._function(names[name], spec) for name, spec in functions.items()}
        self.loaders = [CLoader(self._new(f"load_{name}"), struct, types[name]) for name, struct in structs.items()]
        made = [struct.spec for struct in structs.values()] + [x for f in self.functions.values() for x in f.results]
        for struct in {s.name: s for s in (self.struct_of(x) for x in made if not isinstance(x, LeafSpec))}.values():
            self.freers[self._new(f"free_{self._short(struct.name)}")] = struct
        self.last_error, self.synchronize = self._new("last_error"), self._new("synchronize")

    @property
    def structs(self) -> list[CStruct]:
        """Each comes after those that it holds."""
        return list(self._structs.values())

    @property
    def exported(self) -> list[str]:
        own = [*(f.name for f in self.functions.values()), *(loader.name for loader in self.loaders), *self.freers]
        return [*own, self.last_error, self.synchronize]

    def _new(self, name: str) -> str:
        return self._names.new(f"{self.prefix}_{name}")

    def _short(self, type_: str) -> str:
        return "tensor" if type_ == "DLTensor*" else type_.removeprefix(f"{self.prefix}_").removesuffix("_t")

    def type_of(self, spec: Spec) -> str:
        if isinstance(spec, TensorSpec):
            return "DLTensor*"
        return _NUMBER_TYPES[spec.kind] if isinstance(spec, NumberSpec) else self.struct_of(spec).name

    def struct_of(self, spec: StructSpec | TupleSpec | ListSpec) -> CStruct:
        if isinstance(spec, ListSpec):
            element = self.type_of(spec.element)
            wanted, fields = f"{self._short(element)}_list", [("int64_t", "length"), (f"{element}*", "items")]
        else:
            types, names = [self.type_of(member) for member in spec.members], CNames(self.dims)
            if isinstance(spec, StructSpec):
                wanted, own = spec.name, [f"_{field}" if field[0].isdecimal() else field for field in spec.fields]
            else:
                wanted, own = "_".join([*map(self._short, types), "tuple"]), [f"_{i}" for i in range(len(types))]
            names.taken |= set(types)
            fields = list(zip(types, map(names.new, own), strict=True))
        if (key := (wanted, *fields)) not in self._structs:
            self._structs[key] = CStruct(self._new(wanted), spec, fields)
        return self._structs[key]

    def _function(self, name: str, spec: FunctionSpec) -> CFunction:
        result = _with_lists(spec.result)
        results = result.members if isinstance(result, TupleSpec) else [result]
        types = []
        for p in spec.parameters:
            own, constant = self.type_of(p.spec), "" if p.is_mutable else "const "
            types.append(own if isinstance(p.spec, NumberSpec) else f"{constant}{own.removesuffix('*')}*")
        types += [f"{self.type_of(result)}*" for result in results]
        names = CNames(self._names.taken)
        own_names = [names.new(p.name) for p in spec.parameters]
        own_names += [names.new("result" if len(results) == 1 else f"result_{i}") for i in range(len(results))]
        return CFunction(
            name, spec, results, [("ss_context*", names.new("context")), *zip(types, own_names, strict=True)]
        )
