"""How numbers, sizes, types and names are written in source."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

import torch

from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DTYPES, RANGES, Axis, DType, TensorType
from shapescript.frontend.builtins import BUILTINS
from shapescript.frontend.syntax.lexer import KEYWORDS, SOFT_KEYWORDS

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.torch_name) for dtype in DType}
_OURS = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_OTHER_WORDS = ("Index", "int", "float", "size", "range", "grad", "value_and_grad", "cdiv", "_")
TAKEN = frozenset((*KEYWORDS, *SOFT_KEYWORDS, *BUILTINS, *DTYPES, *RANGES, *_OTHER_WORDS))


class Unsupported(Exception):
    """An operator cannot be written in ShapeScript with these arguments. The message says why."""


def our_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _OURS:
        raise Unsupported(f"there is no dtype for {dtype}")
    return _OURS[dtype]


def number(value: float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, int | float):
        raise Unsupported(f"there are no {type(value).__name__} numbers")
    if isinstance(value, int) and value == DType.I64.limits[0]:  # Without its sign, it is too large for a literal.
        return f"({value + 1} - 1)"
    return "nan" if math.isnan(value) else re.sub(r"e\+?(-?)0*", r"e\1", repr(value))


def size(value: Size | int) -> str:
    if not isinstance(value, Size | int):
        raise Unsupported("a size is taken from a tensor's data")
    return Size.of(value).format(lambda atom: atom.name)


def factor(value: Size | int) -> str:
    """A size that can stand in a shape, or beside any operator."""
    text = size(value)
    return text if re.fullmatch(r"\w+", text) else f"({text})"


def option(values: Iterable[Size | int]) -> str:
    """One size for all axes, or a tuple with one for each."""
    texts = [size(value) for value in values]
    return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts)})"


def axis(value: Axis) -> str:
    text = factor(value.size)
    return f"{value.name}={text}" if value.name and value.name != text else text


def shape(axes: Iterable[Axis]) -> str:
    return f"[{' '.join(map(axis, axes))}]"


def tensor_type(type_: TensorType) -> str:
    return ("" if type_.dtype is DType.F32 else str(type_.dtype)) + shape(type_.axes)


def identifier(text: str) -> str:
    """The nearest thing to `text` that is a name. No text of a model's can thus become code."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"x{name}"


def unused(name: str, *taken: Iterable[str]) -> str:
    """`name`, with a number after it if it is among `taken`."""
    used, found, count = {each for names in taken for each in names}, name, 1
    while found in used or found in TAKEN:
        count += 1
        found = f"{name}{'_' * name[-1].isdigit()}{count}"
    return found
