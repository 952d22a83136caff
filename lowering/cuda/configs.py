"""The block sizes that plans start from, and the candidates that tuning tries in their place."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from shapescript.lowering.cuda.blocks import Room


class Precision(enum.Enum):
    """How products multiply."""

    HALF = "half"  # 16-bit floats, on tensor cores
    TF32 = "tf32"  # f32 that is rounded to tf32, on tensor cores
    SPLIT = "split"  # f32 as the sum of three bf16 values, on tensor cores
    FULL = "f32"  # f32, with fused multiply-adds
    DOUBLE = "f64"  # on tensor cores, where Triton has them for f64


@dataclass(frozen=True)
class Config:
    """About 64 registers a thread suit the largest block."""

    room: Room
    rows: int = 0
    columns: int = 128
    widths: tuple[int, ...] = ()  # the bounds on run-time widths that get a plan
    precision: Precision = Precision.FULL
    warps: int = 0  # With 0, they follow from the largest block.
    stages: int = 3
    is_vector: bool = False  # whether it takes one row at a time, and shares the results' columns among programs
    resident: int = 0  # With TMA, the programs that stay on each multiprocessor and take tile after tile.

    @property
    def name(self) -> str:
        sides = f"{self.rows}x{self.columns}x{self.room.depth}" if self.rows else f"{self.room.elements} elements"
        parts = [f"{self.precision.value} {sides}" if self.room.depth else sides]
        parts += [f"{self.warps} warps"] * bool(self.warps) + [f"{self.stages} stages"] * bool(self.room.depth)
        return ", ".join(parts + ["TMA"] * bool(self.resident))


def tile(
    precision: Precision, rows: int, columns: int, depth: int, warps: int, stages: int, resident: int = 0
) -> Config:
    """For a product that is tiled along its rows and its columns."""
    room = Room(max(rows * columns, rows * depth, columns * depth), held=depth, streamed=64, depth=depth)
    return Config(room, rows, columns, (), precision, warps, stages, resident=resident)


def chain(precision: Precision, rows: int, step: int, elements: int, warps: int = 0, stages: int = 3) -> Config:
    """For products that feed each other, in a tile of whole rows."""
    widths = {Precision.HALF: (64, 128, 256), Precision.TF32: (64, 128)}.get(precision, (32, 64))
    return Config(Room(elements, widths[-1], step, step), rows, 128, widths, precision, warps, stages)


def vector(columns: int, depth: int, warps: int) -> Config:
    """For a product that takes one row at a time, and so only streams its weights."""
    room = Room(columns * depth, held=4096, streamed=depth, depth=depth)
    return Config(room, 1, columns, warps=warps, stages=1, is_vector=True)


def memory(elements: int, streamed: int, warps: int = 0) -> Config:
    return Config(Room(elements, 8192, streamed, 0), widths=(64, 256, 1024, 4096, 8192), warps=warps, stages=1)


_H, _T, _S, _F, _D = Precision
# Of a tiled product: the first whose tiles fill the device serves, and the last shares each tile's sum out.
TILES = {
    _H: [tile(_H, 128, 256, 64, 8, 3, resident=1), tile(_H, 128, 128, 64, 4, 3), tile(_H, 64, 64, 64, 4, 4)],
    _T: [tile(_T, 128, 128, 32, 8, 3), tile(_T, 64, 64, 32, 4, 3)],
    _F: [tile(_S, 128, 64, 32, 4, 3), tile(_F, 64, 64, 16, 4, 3), tile(_F, 32, 32, 32, 4, 3)],
    _D: [tile(_D, 64, 64, 16, 4, 3)],
}
# Where some operand is not aligned
ODD_TILES = {_H: tile(_H, 64, 128, 64, 4, 3), _F: tile(_S, 64, 64, 32, 4, 3), _D: TILES[_D][0]}
CHAINS = {
    _H: chain(_H, 128, 64, 16384),
    _T: chain(_T, 64, 32, 8192),
    _F: chain(_F, 32, 16, 2048),
    _D: chain(_D, 32, 16, 1024),
}
# For attention with few queries and many keys, which several programs share
FEW_TILES = {
    _H: replace(chain(_H, 64, 64, 8192), widths=(128,)),
    _T: replace(CHAINS[_T], widths=(128,)),
    _F: Config(Room(2048, held=128, streamed=16, depth=16), rows=16, widths=(128,)),
}
# For weights that run along their columns, and along their sum
VECTORS = vector(32, 128, 4), vector(8, 512, 4)
# For a chain with one row in each of its batch, as attention has for one new token
ONE_ROW = Config(Room(8192, held=256, streamed=128, depth=128), rows=1, widths=(128,), warps=8, stages=1)
MEMORY, LONG_ROWS = memory(2048, 512), replace(memory(4096, 4096, 8), columns=2048)
ODD_WIDTHS = (1024, 8192)
# Addresses of 64 bits, one for each element, leave fewer registers.
GENERAL = {
    _H: replace(chain(_H, 64, 32, 4096, stages=2), columns=64),
    _F: replace(chain(_F, 32, 16, 2048, stages=2), columns=64),
    _D: replace(chain(_D, 32, 16, 1024, stages=2), columns=32),
}

TILE_CANDIDATES = {
    _H: [
        tile(_H, 128, 256, 64, 8, 4, resident=1),
        tile(_H, 128, 128, 64, 4, 3, resident=2),
        tile(_H, 128, 256, 64, 8, 3),
        tile(_H, 128, 128, 64, 8, 3),
        tile(_H, 128, 64, 64, 4, 4),
        tile(_H, 64, 128, 64, 4, 4),
        tile(_H, 64, 64, 128, 4, 3),
        tile(_H, 64, 32, 128, 4, 3),
        tile(_H, 16, 64, 128, 4, 4),
    ],
    _T: [
        tile(_T, 128, 128, 32, 8, 3, resident=1),
        tile(_T, 128, 128, 32, 4, 3),
        tile(_T, 128, 64, 32, 4, 4),
        tile(_T, 64, 128, 32, 4, 4),
    ],
    _F: [
        tile(_S, 128, 128, 32, 8, 3, resident=1),
        tile(_S, 128, 128, 32, 8, 3),
        tile(_S, 128, 64, 32, 8, 3),
        tile(_S, 64, 128, 32, 4, 3),
        tile(_S, 64, 64, 32, 4, 3),
        tile(_S, 64, 32, 32, 4, 3),
        tile(_F, 128, 64, 16, 4, 3),
        tile(_F, 16, 32, 32, 2, 3),
    ],
    _D: [tile(_D, 128, 64, 16, 4, 3), tile(_D, 128, 128, 16, 8, 3), tile(_D, 32, 32, 32, 4, 3)],
}
CHAIN_CANDIDATES = {
    _H: [
        chain(_H, 128, 64, 16384, 8, 3),
        chain(_H, 128, 128, 16384, 8, 2),
        chain(_H, 128, 32, 16384, 4, 3),
        chain(_H, 64, 64, 8192, 4, 3),
        chain(_H, 64, 128, 8192, 4, 2),
        chain(_H, 64, 32, 8192, 4, 3),
    ],
    _T: [chain(_T, 128, 32, 16384, 8), chain(_T, 64, 64, 8192, 4)],
    _F: [
        chain(_S, 128, 32, 8192, 8, 2),
        chain(_S, 64, 64, 4096, 4, 2),
        chain(_S, 64, 32, 4096, 4, 2),
        chain(_F, 64, 32, 4096, 4, 2),
        chain(_F, 16, 32, 1024, 2, 2),
        chain(_F, 16, 64, 1024, 1, 2),
    ],
}
VECTOR_CANDIDATES = [
    vector(4, 1024, 4),
    vector(8, 1024, 8),
    vector(16, 256, 4),
    vector(16, 512, 8),
    vector(32, 256, 8),
    vector(64, 64, 4),
    vector(128, 64, 8),
]
MEMORY_CANDIDATES = [
    memory(512, 256, 2),
    memory(1024, 1024, 4),
    memory(2048, 2048, 8),
    memory(4096, 1024, 4),
    memory(4096, 2048, 8),
    memory(8192, 4096, 16),
]
