"""Reads a struct's field, and explains what to write in place of a tensor's attributes, such as `.shape`."""

from __future__ import annotations

from shapescript.dialect.sizes import Size
from shapescript.dialect.types import TensorType
from shapescript.frontend.diagnostics import Failure, error, unknown
from shapescript.frontend.rules.axes import describe
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import StructType, show


def read_field(node: s.Field, whole: Expr) -> Expr:
    position = field_position(whole, node.name)
    assert isinstance(whole.type, StructType)
    return tree.Member(whole.type.members[position], node.span, whole, position)


def no_shape(value: Expr, node: s.Node, index: Size | None) -> Failure:
    axes, at, size = value.tensor.axes, None if index is None else index.constant, None
    if at is not None and -len(axes) <= at < len(axes):
        passed = axes[at:] if at < 0 else axes[: at + 1]
        size = None if any(axis.is_block for axis in passed) else axes[at].name or f"({axes[at].size})"
    help = f"a size is written as in a type: `{size}`" if size else "an axis's name is its size"
    return error("E0104", "a tensor has no `.shape`", node.span, describe(value), help=help, replacement=size)


def field_position(value: Expr, name: s.Name) -> int:
    if isinstance(value.type, TensorType):
        if name.text == "shape":
            raise no_shape(value, name, None)
        help = "transpose with `rearrange(x, i j -> j i)`" if name.text in ("T", "mT") else None
        raise error("E0104", f"a tensor has no `.{name.text}`", name.span, describe(value), help=help)
    fields = value.type.fields if isinstance(value.type, StructType) else ()
    if name.text not in fields:
        help = f"its fields are {', '.join(fields)}" if fields else None
        raise unknown("E0207", f"`{show(value.type)}` has no field `{name.text}`", name.span, fields, help)
    return fields.index(name.text)
