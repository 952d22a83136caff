"""`mma` and `wgmma`, and the loads and stores of their fragments.

A warp's lanes stand in 8 rows of 4. A register holds a part of an 8-row tile: each row of lanes has one row of it,
and each lane 4 bytes of an operand, or one f64, or 2 elements of a sum.
"""

import functools

import numpy as np

from ptx import formats
from ptx.accesses import as_tuple
from ptx.copies import swizzled
from ptx.decoding import instruction
from ptx.faults import Unsupported

_WARPGROUP = 128
_MATRIX = "matrix.sync.aligned.m8n8.x[124](transposed=.trans)?.shared(::cta)?.b16"


def _elements(words, type_):
    """Tensor cores do not round an f32 to tf32. They ignore its low bits."""
    return (words & formats.TF32_BITS).view("f4") if type_ == "tf32" else formats.to_values(words, f"{type_}x2")


def _tiles(block, registers, type_):
    """The axes are the warp, the register, and the tile's row and column."""
    words = np.stack([block.read(register, "f64" if type_ == "f64" else "b32") for register in registers])
    return (
        (words if type_ == "f64" else _elements(words, type_))
        .reshape(len(registers), len(block.threads) // 32, 8, -1)
        .swapaxes(0, 1)
    )


def _left(block, registers, type_):
    """Each warp's 16 rows. The tiles go down first, and then across."""
    tiles = _tiles(block, registers, type_)
    return tiles.reshape(len(tiles), -1, 16, tiles.shape[-1]).swapaxes(1, 2).reshape(len(tiles), 16, -1)


def _accumulate(block, results, products, addends, total="f32"):
    """`products` has each warp's 16 rows, and `addends` a row for each register."""
    by_lane = products.reshape(len(products), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(results), -1)
    for register, values in zip(results, by_lane + addends, strict=True):
        block.write(register, values.astype("f4" if total == "f32" else "f8"), total)


@instruction(
    "mma.sync.aligned.m16n8k(4|8|16).row.col.(total=f32|f64).(type_=b?f16|tf32|f64).(?P=type_).(?P=total)",
    gathers="warp",
)
def multiply(block, results, left, right, addends, total, type_):
    tiles = _tiles(block, right, type_)
    products = _left(block, left, type_) @ tiles.swapaxes(2, 3).reshape(len(tiles), -1, 8)
    _accumulate(block, results, products, np.stack([block.read(addend, total) for addend in addends]), total)


@instruction("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64", gathers="warp")
def multiply_one_tile(block, results, left, right, addends):
    a, b = (_tiles(block, as_tuple(registers), "f64")[:, 0] for registers in (left, right))
    for result, addend, values in zip(results, addends, (a @ b.swapaxes(1, 2)).reshape(-1, 2).T, strict=True):
        block.write(result, values + block.read(addend, "f64"), "f64")


@functools.lru_cache(maxsize=4096)
def _chunks(descriptor, rows, is_transposed):
    """Where each 16 bytes of an operand lie in shared memory. It has 32 bytes along the summed axis."""
    if descriptor >> 49 & 7:
        raise Unsupported("the emulator knows no matrix descriptor with a base offset")
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = (16, 128, 64, 32)[descriptor >> 62]
    if is_transposed:
        line, byte = np.ogrid[:16, : 2 * rows : 16]
        across, down = (leading, stride) if span > 16 else (stride, leading)
    else:
        line, byte = np.ogrid[:rows, :32:16]
        across, down = leading, stride
    return swizzled(start + line // 8 * down + line % 8 * span + byte // span * across + byte % span, span).ravel()


def _from_shared(block, first, descriptor, rows, type_, is_transposed):
    """The operand of the warpgroup that starts at thread `first`, with the summed axis last."""
    addresses = _chunks(int(block.read(descriptor, "b64")[first]), rows, is_transposed)
    shared, threads = block.spaces["shared"], first + np.arange(len(addresses)) % _WARPGROUP
    values = _elements(shared.load(block.order, threads, addresses, 16).view("u4"), type_)
    block.unfinished["wgmma"][-1].append(shared.hold(block.order, threads, addresses, 16, is_write=False))
    return values.reshape(-1, rows).T if is_transposed else values.reshape(rows, -1)


@instruction(r"wgmma.mma_async.sync.aligned.m64n\d+k(8|16).f32.(type_=b?f16|tf32).(?P=type_)", gathers="block")
def multiply_in_warpgroups(block, results, left, right, keeps, left_sign, right_sign, *transposes, type_):
    *_, left_is_transposed, right_is_transposed = 0, 0, *transposes
    firsts, columns = range(0, len(block.threads), _WARPGROUP), 2 * len(results)
    if isinstance(left, tuple):
        a = _left(block, left, type_).reshape(len(firsts), 64, -1)
    else:
        a = np.stack([_from_shared(block, first, left, 64, type_, left_is_transposed) for first in firsts])
    b = np.stack([_from_shared(block, first, right, columns, type_, right_is_transposed).T for first in firsts])
    addends = np.where(block.read(keeps, "pred"), np.stack([block.read(result, "f32") for result in results]), 0)
    _accumulate(block, results, (a @ b * (left_sign * right_sign)).reshape(-1, 16, columns), addends)


@instruction("wgmma.fence.sync.aligned", gathers="warp")
def fence_registers(block):
    """A product reaches its registers at once here, so there is nothing to order."""


def _rows(block, address, count):
    """The first 8 lanes of a warp give the addresses of the first tile's rows, and so on."""
    if block.active is not block.everyone:
        raise Unsupported("the emulator moves matrices only for all the warps of a block")
    threads = block.threads[block.threads % 32 < 8 * count]
    return block.order, threads, block.addresses(address)[threads]


@instruction(f"ld{_MATRIX}", gathers="warp")
def load_matrices(block, results, address, transposed):
    results = as_tuple(results)
    rows = block.spaces["shared"].load(*_rows(block, address, len(results)), 16)
    tiles = rows.view("u2").reshape(-1, len(results), 8, 8).swapaxes(0, 1)
    for register, tile in zip(results, tiles.swapaxes(2, 3) if transposed else tiles, strict=True):
        block.write(register, tile.ravel().view("u4"), "b32")


@instruction(f"st{_MATRIX}", gathers="warp")
def store_matrices(block, address, values, transposed):
    values = as_tuple(values)
    tiles = np.stack([block.read(value, "b32").view("u2").reshape(-1, 8, 8) for value in values], 1)
    rows = (tiles.swapaxes(2, 3) if transposed else tiles).ravel().view(np.uint8).reshape(-1, 16)
    block.spaces["shared"].store(*_rows(block, address, len(values)), rows)
