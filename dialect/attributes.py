"""Converts between plain Python data and MLIR attributes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from torch_mlir import ir

Data: TypeAlias = bool | int | str | Sequence["Data"] | Mapping[str, "Data"]


def to_attribute(data: Data) -> ir.Attribute:
    match data:
        case bool():
            return ir.BoolAttr.get(data)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), data)
        case str():
            return ir.StringAttr.get(data)
        case Mapping():
            return ir.DictAttr.get({name: to_attribute(item) for name, item in data.items()})
    return ir.ArrayAttr.get([to_attribute(item) for item in data])


def from_attribute(attribute: ir.Attribute) -> Any:
    match attribute:
        case ir.DictAttr():
            entries = (attribute[i] for i in range(len(attribute)))
            return {entry.name: from_attribute(entry.attr) for entry in entries}
        case ir.ArrayAttr():
            return [from_attribute(item) for item in attribute]
        case ir.BoolAttr() | ir.IntegerAttr() | ir.StringAttr():
            return attribute.value
    raise ValueError(f"the attribute {attribute} is not plain data")
