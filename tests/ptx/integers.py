"""Arithmetic on integers, and logic on bits and predicates."""

import numpy as np

from ptx.decoding import instruction
from ptx.formats import BITS, BYTES, DTYPES, INTEGER
from ptx.parser import Register

_CARRY = Register("carry", 4)


def _remainder(a, b):
    return np.fmod(a, np.where(b == 0, 1, b))


def _quotient(a, b):
    """It rounds towards zero. PTX leaves a division by zero undefined, and a GPU gives all ones."""
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // b)


_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": _quotient,
    "rem": _remainder,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "min.relu": lambda a, b: np.minimum(a, b).clip(0),
    "max.relu": lambda a, b: np.maximum(a, b).clip(0),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


@instruction(f"(function={'|'.join(_FUNCTIONS)}).(type_={INTEGER}|{BITS}|[su]16x2|pred)")
def compute(block, result, *operands, function, type_):
    block.write(result, _FUNCTIONS[function](*(block.read(operand, type_) for operand in operands)), type_)


@instruction("(mul|mad).wide.(type_=[su](16|32))")
def multiply_wide(block, result, a, b, addend=0, *, type_):
    wide = f"{type_[0]}{16 * BYTES[type_]}"
    a, b = (block.read(operand, type_).astype(DTYPES[wide]) for operand in (a, b))
    block.write(result, a * b + block.read(addend, wide), wide)


def _exact(block, operand, type_):
    """Values in a dtype that holds their products."""
    return block.read(operand, type_).astype(object if BYTES[type_] == 8 else DTYPES[f"{type_[0]}64"])


@instruction(f"mul.hi.(type_={INTEGER})")
def multiply_high(block, result, a, b, type_):
    block.write(result, _exact(block, a, type_) * _exact(block, b, type_) >> 8 * BYTES[type_], type_)


@instruction("(function=add|sub|mad)(takes=c)?(.(half=lo|hi))?(gives=.cc)?.(type_=u32|u64)")
def carry(block, result, *operands, function, takes, half, gives, type_):
    bits = 8 * BYTES[type_]
    *factors, last = (block.read(operand, type_).astype(object) for operand in operands)
    first = (factors[0] * factors[1] >> bits * (half == "hi")) % 2**bits if function == "mad" else factors[0]
    last = last + block.read(_CARRY if takes else 0, "u32")
    total = first - last if function == "sub" else first + last
    block.write(result, total % 2**bits, type_)
    if gives:
        block.write(_CARRY, total >> bits != 0, "u32")


@instruction(f"(function=shl|shr).(type_={INTEGER}|{BITS})")
def shift(block, result, a, count, function, type_):
    """NumPy, like PTX, shifts every bit out when the count is too large."""
    a = block.read(a, type_)
    count = np.minimum(block.read(count, "u32"), 64).astype(a.dtype)
    block.write(result, a << count if function == "shl" else a >> count, type_)


@instruction("shf.(direction=l|r).(mode=wrap|clamp).b32")
def funnel_shift(block, result, low, high, count, direction, mode):
    low, high, count = (block.read(operand, "u32").astype("u8") for operand in (low, high, count))
    both, count = high << 32 | low, count & 31 if mode == "wrap" else np.minimum(count, 32)
    block.write(result, both << count >> 32 if direction == "l" else both >> count, "b32")


def _field(block, start, length, type_):
    """A field's first bit and its length, cut to the type."""
    bits = 8 * BYTES[type_]
    start = np.minimum(block.read(start, "u8"), bits)
    return start.astype(DTYPES[type_]), np.minimum(block.read(length, "u8"), bits - start).astype(DTYPES[type_])


@instruction("bfe.(type_=[su](32|64))")
def extract_field(block, result, a, start, length, type_):
    (start, length), bits = _field(block, start, length, type_), 8 * BYTES[type_]
    block.write(result, block.read(a, type_) << bits - start - length >> bits - length, type_)


@instruction("bfi.(type_=b32|b64)")
def insert_field(block, result, field, a, start, length, type_):
    start, length = _field(block, start, length, type_)
    mask = (1 << length) - 1 << start
    block.write(result, block.read(a, type_) & ~mask | block.read(field, type_) << start & mask, type_)


@instruction("popc.(type_=b32|b64)")
def count_ones(block, result, a, type_):
    block.write(result, np.bitwise_count(block.read(a, type_)), "u32")


@instruction("clz.(type_=b32|b64)")
def count_leading_zeros(block, result, a, type_):
    block.write(result, [8 * BYTES[type_] - value.bit_length() for value in block.read(a, type_).tolist()], "u32")


@instruction("brev.b32")
def reverse_bits(block, result, a):
    block.write(result, [int(f"{value:032b}"[::-1], 2) for value in block.read(a, "b32").tolist()], "b32")
