"""Says what each of a call's leaves is: its type, its name in messages, and its number for the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from shapescript.runtime.errors import raise_at
from shapescript.runtime.ssx.compiled import Training
from shapescript.runtime.ssx.specs import (
    FunctionSpec,
    LeafSpec,
    ListSpec,
    NumberSpec,
    ParameterSpec,
    Spec,
    TensorSpec,
    leaves_of,
)
from shapescript.runtime.values import Misfit, flatten, step_to


class Subject(NamedTuple):
    """What a message calls a value. `before` and `after` go around its path, as in "argument `x` of `f`"."""

    where: str
    before: str = ""
    after: str = ""

    @staticmethod
    def argument(function: FunctionSpec, parameter: ParameterSpec) -> Subject:
        return Subject(parameter.where, "argument ", f" of `{function.name}`")

    def fail(self, kind: type[Exception], path: str, problem: str) -> NoReturn:
        raise_at(kind, self.where, f"{self.before}`{path}`{self.after} {problem}")


@dataclass(slots=True)
class Slot:
    """The place of one leaf."""

    spec: LeafSpec
    subject: Subject
    path: str
    number: int | None = None  # All elements of a list share their leaves' numbers. Its length has none.
    position: tuple[int, ...] = ()  # in each list around it

    def fail(self, kind: type[Exception], problem: str) -> NoReturn:
        self.subject.fail(kind, self.path, problem)


def _add_slots(
    slots: list[Slot], leaves: Sequence[Any], spec: Spec, subject: Subject, path: str, number: int, at: tuple[int, ...]
) -> None:
    if isinstance(spec, LeafSpec):
        slots.append(Slot(spec, subject, path, number, at))
    elif isinstance(spec, ListSpec):
        length = leaves[len(slots)]
        slots.append(Slot(spec.length, subject, path))
        for i in range(length):
            _add_slots(slots, leaves, spec.element, subject, path + step_to(spec, i), number, (*at, i))
    else:
        for i, member in enumerate(spec.members):
            _add_slots(slots, leaves, member, subject, path + step_to(spec, i), number, at)
            number += len(leaves_of(member))


def take_apart(spec: Spec, value: Any, subject: Subject, name: str) -> tuple[list[Slot], list[Any]]:
    """Gives the slots and the leaves of one value, which messages call `name`."""
    slots, leaves, misfit = list[Slot](), list[Any](), None
    try:
        flatten(spec, value, leaves)
    except Misfit as error:
        misfit = error
    if misfit:
        subject.fail(misfit.kind, name + misfit.path, misfit.problem)
    _add_slots(slots, leaves, spec, subject, name, 0, ())
    return slots, leaves


class SlotTable:
    """The slots of a call. The other attributes are positions among them."""

    def __init__(self, function: FunctionSpec, leaves: Sequence[Any]) -> None:
        self.slots: list[Slot] = []
        self.tensors: list[int] = []
        self.changed: list[int] = []  # the tensors that are `mut`
        # The entry for frozen leaves, by the positions of the tensors that are not frozen.
        self.frozen_variants: dict[tuple[int, ...], Training | None] = {}
        number = 0
        for p in function.arguments:
            start = len(self.slots)
            _add_slots(self.slots, leaves, p.spec, Subject.argument(function, p), p.name, number, ())
            number += len(leaves_of(p.spec))
            tensors = [i for i in range(start, len(self.slots)) if isinstance(self.slots[i].spec, TensorSpec)]
            self.tensors += tensors
            self.changed += tensors if p.is_mutable else ()
        self.read_only = sorted({*self.tensors} - {*self.changed})
        self.lengths = {
            i: leaves[i] for i, s in enumerate(self.slots) if isinstance(s.spec, NumberSpec) and s.spec.is_length
        }


class SlotTables:
    """Keeps a function's tables. Its calls differ in their slots only if their lists differ in length."""

    def __init__(self, function: FunctionSpec) -> None:
        self._function, self._by_count = function, dict[int, SlotTable]()

    def of(self, leaves: Sequence[Any]) -> SlotTable:
        table = self._by_count.get(len(leaves))
        if table is None or (table.lengths and any(leaves[i] != n for i, n in table.lengths.items())):
            table = self._by_count[len(leaves)] = SlotTable(self._function, leaves)
        return table
