"""Writes a function's argument types as a row of numbers, which `Signature` in `core/signature.h` reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from shapescript.runtime import abi
from shapescript.runtime.ssx.extents import BLOCK, OPERATORS, Extent
from shapescript.runtime.ssx.specs import LeafSpec, ListSpec, NumberSpec, Spec, TensorSpec

LEAF_KINDS = ("tensor", "size", "length", "int", "float", "bool")
_NUMBER, _SYMBOL, _FIRST_OPERATOR = range(3)


def _extent(extent: Extent, generics: Sequence[str]) -> Iterator[int]:
    yield from (generics.index(extent.solves[0]), *extent.solves[1:]) if extent.solves else (-1, 1, 0)
    yield len(extent.postfix)
    for token in extent.postfix:
        if isinstance(token, str):
            yield from (_FIRST_OPERATOR + list(OPERATORS).index(token), 0)
        else:
            yield from (_NUMBER, token) if isinstance(token, int) else (_SYMBOL, generics.index(token[0]))


def _rows(spec: Spec) -> list[tuple[LeafSpec, int]]:
    """Each leaf once. A list's length comes with the number of rows after it that describe an element."""
    if isinstance(spec, LeafSpec):
        return [(spec, 0)]
    if isinstance(spec, ListSpec):
        element = _rows(spec.element)
        return [(spec.length, len(element)), *element]
    return [row for member in spec.members for row in _rows(member)]


def _block_axis(leaf: LeafSpec) -> int:
    return leaf.block_axis if isinstance(leaf, TensorSpec) and leaf.block_axis is not None else -1


def encode(
    arguments: Sequence[tuple[Spec, bool]],
    generics: Sequence[str],
    dtypes: Mapping[str, str],
    results: Sequence[LeafSpec],
) -> list[int]:
    """Each argument comes with whether the call writes to it. `dtypes` gives each dtype variable its dtype."""
    rows = [(leaf, span, is_mutable) for spec, is_mutable in arguments for leaf, span in _rows(spec)]
    words = [len(generics), generics.index(BLOCK) if BLOCK in generics else -1]
    words += [len(results), *map(_block_axis, results), len(rows)]
    for leaf, span, is_mutable in rows:
        if isinstance(leaf, NumberSpec):
            words += [LEAF_KINDS.index("length" if leaf.is_length else leaf.kind), 0, False]
        else:
            dtype = dtypes[leaf.variable] if leaf.variable else leaf.dtype
            words += [LEAF_KINDS.index("tensor"), abi.DTYPES.index(dtype), is_mutable]
        words += [_block_axis(leaf), span, len(leaf.axes)]
        for axis in leaf.axes:
            words += _extent(axis, generics)
    return [int(word) for word in words]
