"""Times a compiled function against eager PyTorch, for `shapescript bench`."""

from __future__ import annotations

import contextlib
import ctypes
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.types import BLOCK, Kind, ScalarType, TensorType, as_range
from shapescript.frontend import types
from shapescript.frontend.functions import Definition
from shapescript.frontend.program import DefineError
from shapescript.runtime.values import Struct

_READERS: dict[Kind, Callable[[str], object]] = {
    Kind.BOOL: lambda text: bool(["false", "true"].index(text)),
    Kind.INT: int,
    Kind.FLOAT: float,
}


def keep_freed_memory() -> None:
    """Otherwise page faults on its temporaries make eager PyTorch look several times slower than it is."""
    trim_threshold, mmap_max = -1, -4
    with contextlib.suppress(AttributeError):  # Only glibc has `mallopt`.
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def compare_speed(calls: Sequence[Callable[[], object]], rounds: int = 7) -> list[float]:
    """Each call's median time in seconds. They take turns, so a busy moment slows all alike."""

    def burst(call: Callable[[], object]) -> float:
        time.sleep(0.05)  # The last call's threads stop spinning.
        times, end = list[float](), time.perf_counter() + 0.1
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    keep_freed_memory()
    return [
        statistics.median(column)
        for column in zip(*([burst(call) for call in calls] for _ in range(rounds)), strict=True)
    ]


def _random_tensor(type_: TensorType) -> torch.Tensor:
    shape, dtype = [size.constant or 0 for size in type_.shape], getattr(torch, type_.dtype.torch_name)
    if type_.dtype.kind is Kind.BOOL:
        return torch.rand(shape) < 0.5
    if type_.domain is None:
        return torch.randn(shape).to(dtype) if type_.dtype.is_float else torch.randint(1, 9, shape, dtype=dtype)
    limits = as_range(type_.domain)
    low = limits.low if limits.low > -1e30 else min(limits.high, 1) - 2
    high = limits.high if limits.high < 1e30 else low + 2
    return (low + (high - low) * (0.01 + 0.98 * torch.rand(shape)) + 0.5 * (not type_.dtype.is_float)).to(dtype)


def _random_value(type_: types.Type) -> Any:
    match type_:
        case TensorType():
            return _random_tensor(type_)
        case ScalarType(kind, size):
            return size.constant if size is not None else {Kind.BOOL: True, Kind.INT: 1, Kind.FLOAT: 0.5}[kind]
        case types.ListType(element, length):
            return [_random_value(element) for _ in range(length.constant or 0)]
        case types.StructType():
            return dict(zip(type_.fields, map(_random_value, type_.members), strict=True))
    return tuple(map(_random_value, type_.members))


def random_arguments(function: Definition, settings: Mapping[str, str]) -> list[Any]:
    """`settings` gives each generic size, and may give numbers to scalar parameters. `...` is one axis."""
    signature = function.signature()
    scalars = {
        p.name: p.type.kind for p in signature.parameters if isinstance(p.type, ScalarType) and p.type.size is None
    }
    generics = [symbol.name for symbol in signature.generics]
    if unknown := settings.keys() - {*generics, *scalars}:
        raise DefineError(f"`{function.name}` has no size `{unknown.pop()}`; it has {', '.join(generics) or 'none'}")
    if missing := [name for name in generics if not settings.get(name, "1" * (name == BLOCK.name)).isdecimal()]:
        raise DefineError(
            f"`{function.name}` needs a whole number for each size, like {' '.join(f'{name}=256' for name in missing)}"
        )
    sizes: dict[Symbol, Size] = {symbol: Size.of(int(settings.get(symbol.name, 1))) for symbol in signature.generics}

    def argument(name: str, type_: types.Type, default: object) -> Any:
        if name in scalars and name in settings:
            try:
                return _READERS[scalars[name]](settings[name])
            except ValueError:
                raise DefineError(f"`{name}` is `{type_}`, so it cannot be {settings[name]!r}") from None
        return (
            default
            if name in scalars and default is not None
            else _random_value(types.map_sizes(type_, lambda size: size.substitute(sizes)))
        )

    return [argument(p.name, p.type, p.default) for p in signature.parameters]


def difference(got: Any, want: Any) -> float:
    """The largest relative error among the results, as a share of what their dtype allows."""
    if isinstance(want, tuple | Struct):
        pairs = zip(*(vars(x).values() if isinstance(x, Struct) else x for x in (got, want)), strict=True)
        return max((difference(a, b) for a, b in pairs), default=0.0)
    if want is None:
        return 0.0
    a, b = torch.as_tensor(got), torch.as_tensor(want)
    if a.shape != b.shape or not torch.equal(a.isfinite(), b.isfinite()):
        return torch.inf
    if not b.is_floating_point():  # A near tie may fall either way.
        return float((a != b).sum()) / max(b.numel(), 1) / 1e-3
    allowed = max(1e-4, 4 * torch.finfo(b.dtype).eps)
    a, b = (x.double().nan_to_num(0, 0, 0) for x in (a, b))
    return float((a - b).norm() / b.norm().clamp(min=1e-30)) / allowed


def show_time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
