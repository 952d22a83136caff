"""Makes up a function's arguments from sizes on a command line. Only random tensors need PyTorch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.types import BLOCK, DTYPES, Kind, ScalarType, TensorType, as_range
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.program import DefineError, parse_dtype
from shapescript.frontend.typed import types

_READERS: dict[str, Callable[[str], object]] = {
    "bool": lambda text: bool(["false", "true"].index(text)),
    "int": int,
    "float": float,
}


def instances(function: Definition, defines: Mapping[str, object]) -> list[tuple[str, ...]]:
    """Every combination of dtypes that `-D` asks for. Each has one dtype for each of the function's dtype variables."""
    choices = []
    for name, admitted in function.variables.items():
        asked = [parse_dtype(name, text) for text in str(defines[name]).split(",")] if name in defines else admitted[:1]
        # Several functions may share the name `T`, and each takes the dtypes that it admits.
        choices.append([str(dtype) for dtype in dict.fromkeys(asked) if dtype in admitted])
        if not choices[-1]:
            raise DefineError(f"`{name}` of `{function.name}` must be among {', '.join(map(str, admitted))}")
    return list(itertools.product(*choices))


def shape_of(type_: TensorType) -> list[int]:
    shape = [size.constant or 0 for size in type_.shape]
    if not all(0 <= size < 1 << 63 for size in shape):
        raise DefineError(f"these sizes give an argument the shape {shape}")
    return shape


def random_tensor(type_: TensorType) -> Any:
    import torch

    shape, dtype = shape_of(type_), getattr(torch, type_.dtype.torch_name)
    if type_.dtype.kind is Kind.BOOL:
        return torch.rand(shape) < 0.5
    if type_.domain is None:
        return torch.randn(shape).to(dtype) if type_.dtype.is_float else torch.randint(1, 9, shape, dtype=dtype)
    limits = as_range(type_.domain)
    low = limits.low if limits.low > -1e30 else min(limits.high, 1) - 2
    high = limits.high if limits.high < 1e30 else low + 2
    return (low + (high - low) * (0.01 + 0.98 * torch.rand(shape)) + 0.5 * (not type_.dtype.is_float)).to(dtype)


def _value(make: Callable[[TensorType], Any], type_: types.Type) -> Any:
    value = functools.partial(_value, make)
    match type_:
        case TensorType():
            return make(type_)
        case ScalarType(kind, size):
            return size.constant if size is not None else {Kind.BOOL: True, Kind.INT: 1, Kind.FLOAT: 0.5}[kind]
        case types.ListType(element, length):
            return [value(element) for _ in range(length.constant or 0)]
        case types.StructType():
            return dict(zip(type_.fields, map(value, type_.members), strict=True))
    return tuple(map(value, type_.members))


def read_sizes(
    function: str, generics: Sequence[str], scalars: Collection[str], settings: Mapping[str, str]
) -> dict[str, int]:
    """Gives each generic size. `settings` must have them all, and nothing else but scalar parameters."""
    if unknown := settings.keys() - {*generics, *scalars}:
        raise DefineError(f"`{function}` has no size `{unknown.pop()}`; it has {', '.join(generics) or 'none'}")
    if missing := [name for name in generics if not settings.get(name, "1" * (name == BLOCK.name)).isdecimal()]:
        raise DefineError(
            f"`{function}` needs a whole number for each size, like {' '.join(f'{name}=256' for name in missing)}"
        )
    return {name: int(settings.get(name, 1)) for name in generics}


def read_scalar(name: str, kind: str, text: str) -> object:
    try:
        return _READERS[kind](text)
    except ValueError:
        raise DefineError(f"`{name}` is `{kind}`, so it cannot be {text!r}") from None


def sample_arguments(
    function: Definition, settings: Mapping[str, str], make: Callable[[TensorType], Any], dtypes: Sequence[str] = ()
) -> list[Any]:
    """`settings` gives each generic size, and may give numbers to scalar parameters. `...` is one axis.

    `make` gives a tensor of a type whose sizes are all known.
    """
    signature = function.signature(tuple(DTYPES[name] for name in dtypes)) if dtypes else function.signature()
    scalars = [p.name for p in signature.parameters if isinstance(p.type, ScalarType) and p.type.size is None]
    numbers = read_sizes(function.name, [symbol.name for symbol in signature.generics], scalars, settings)
    sizes: dict[Symbol, Size] = {symbol: Size.of(numbers[symbol.name]) for symbol in signature.generics}

    def argument(name: str, type_: types.Type, default: object) -> Any:
        if name in scalars and name in settings:
            return read_scalar(name, str(type_), settings[name])
        return (
            default
            if name in scalars and default is not None
            else _value(make, types.map_sizes(type_, lambda size: size.substitute(sizes)))
        )

    return [argument(p.name, p.type, p.default) for p in signature.parameters]
