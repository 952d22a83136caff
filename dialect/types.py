"""Dtypes, domains and tensor types, shared by the checker and the `ss` dialect."""

from __future__ import annotations

import enum
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shapescript.dialect.sizes import Origin, Size, Symbol, at_least


class Kind(enum.IntEnum):
    """In the order in which kinds promote."""

    BOOL = 0
    INT = 1
    FLOAT = 2


class DType(enum.Enum):
    F64 = Kind.FLOAT, 8, "float64"
    F32 = Kind.FLOAT, 4, "float32"
    F16 = Kind.FLOAT, 2, "float16"
    BF16 = Kind.FLOAT, 2, "bfloat16"
    I64 = Kind.INT, 8, "int64"
    I32 = Kind.INT, 4, "int32"
    I16 = Kind.INT, 2, "int16"
    I8 = Kind.INT, 1, "int8"
    U8 = Kind.INT, 1, "uint8"
    BOOL = Kind.BOOL, 1, "bool"

    def __init__(self, kind: Kind, width: int, torch_name: str) -> None:
        self.kind, self.bytes, self.torch_name = kind, width, torch_name

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_signed(self) -> bool:
        return self not in (DType.U8, DType.BOOL)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer dtype."""
        bits = 1 if self is DType.BOOL else 8 * self.bytes
        return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if self.is_signed else (0, 2**bits - 1)

    @property
    def working(self) -> DType:
        """The dtype that arithmetic on this one is done in."""
        return DType.F32 if self in (DType.F16, DType.BF16) else self

    def round(self, value: float) -> float:
        """The value of this float dtype that is nearest to `value`."""
        if self is DType.F64 or not math.isfinite(value):
            return value
        code = "e" if self is DType.F16 else "f"
        try:
            packed = struct.pack(f"<{code}", value)
        except OverflowError:
            return math.copysign(math.inf, value)
        if self is DType.BF16:
            bits = int.from_bytes(packed, "little")
            packed = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).to_bytes(4, "little")
        return float(struct.unpack(f"<{code}", packed)[0])


DTYPES = {str(dtype): dtype for dtype in DType}
# What holds a Python number of each kind.
SCALAR_DTYPES = {Kind.BOOL: DType.BOOL, Kind.INT: DType.I64, Kind.FLOAT: DType.F64}


@dataclass(frozen=True)
class Range:
    """The values from `low` to `high`. NaN is in no range."""

    name: str
    low: float
    high: float
    low_open: bool = False
    high_open: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def interval(self) -> str:
        return f"{'(' if self.low_open else '['}{self.low:g}, {self.high:g}{')' if self.high_open else ']'}"


@dataclass(frozen=True)
class Index:
    """The integers from 0 to `size - 1`."""

    size: Size

    def __str__(self) -> str:
        return f"Index({self.size})"


Domain = Range | Index
UNIT = Range("Unit", 0, 1)
RANGES = {
    "Unit": UNIT,
    "NonNeg": Range("NonNeg", 0, math.inf),
    "Pos": Range("Pos", 0, math.inf, low_open=True),
    "Finite": Range("Finite", -math.inf, math.inf, low_open=True, high_open=True),
}


def as_range(domain: Domain) -> Range:
    """The narrowest range that is known to hold a domain."""
    if isinstance(domain, Range):
        return domain
    size = domain.size.constant
    return Range(str(domain), 0, math.inf if size is None else size - 1, high_open=size is None)


def implies(known: Domain | None, wanted: Domain) -> bool:
    if known is None:
        return False
    if isinstance(wanted, Index):
        return isinstance(known, Index) and at_least(wanted.size, known.size)
    inner = as_range(known)
    above = (inner.low, inner.low_open) >= (wanted.low, wanted.low_open)
    return above and (inner.high, not inner.high_open) <= (wanted.high, not wanted.high_open)


BLOCK = Symbol("...", Origin.BLOCK)


@dataclass(frozen=True)
class Axis:
    """One axis. `...` is a single axis too, whose size is the product of those it stands for."""

    size: Size
    name: str | None = None

    @property
    def is_block(self) -> bool:
        return self.size.atom == BLOCK

    def __str__(self) -> str:
        size = str(self.size)
        if self.name in (size, size.removeprefix("?")):
            return size
        if " " in size and not (self.size.atom and size.startswith(("min(", "max("))):
            size = f"({size})"
        return f"{self.name}={size}" if self.name else size


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    axes: tuple[Axis, ...]
    domain: Domain | None = None

    @staticmethod
    def of(dtype: DType, shape: Iterable[Size]) -> TensorType:
        return TensorType(dtype, tuple(Axis(size) for size in shape))

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(axis.size for axis in self.axes)

    def with_axes(self, axes: Iterable[Axis]) -> TensorType:
        return replace(self, axes=tuple(axes))


@dataclass(frozen=True)
class ScalarType:
    """A Python number. An int that is a size, or is computed from sizes, knows which."""

    kind: Kind
    size: Size | None = None

    @property
    def dtype(self) -> DType:
        return SCALAR_DTYPES[self.kind]

    def __str__(self) -> str:
        return self.kind.name.lower()
