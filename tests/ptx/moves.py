"""Moves, comparisons and selections."""

import numpy as np

from ptx.decoding import instruction
from ptx.floats import flushed
from ptx.formats import ANY, BYTES, FLOAT

_RELATIONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@instruction(f"mov.(type_={ANY}|pred)")
def move(block, result, source, type_):
    """Either side may be a vector of the other's parts, the lowest first."""
    if isinstance(result, tuple):
        part = f"b{8 * BYTES[type_] // len(result)}"
        for i, register in enumerate(result):
            block.write(register, block.read(source, type_) >> 8 * BYTES[part] * i, part)
    elif isinstance(source, tuple):
        part = f"b{8 * BYTES[type_] // len(source)}"
        parts = np.stack([block.read(operand, part) for operand in source], 1)
        block.write(result, parts.view(f"u{BYTES[type_]}").ravel(), type_)
    else:
        block.write(result, block.read(source, type_), type_)


@instruction(f"setp.(relation={'|'.join(_RELATIONS)})(or_nan=u)?(ftz=.ftz)?.(type_={ANY}|{FLOAT})")
def compare(block, result, a, b, relation, or_nan, ftz, type_):
    """A second result is that of the upper halves of a packed type, and otherwise the opposite of the first."""
    a, b = block.read(a, type_), block.read(b, type_)
    a, b = (flushed(a), flushed(b)) if ftz else (a, b)
    holds = _RELATIONS[relation](a, b)
    holds = holds | _RELATIONS["nan"](a, b) if or_nan else holds
    if not isinstance(result, tuple):
        return block.write(result, holds, "pred")
    for register, values in zip(result, holds.reshape(-1, 2).T if "x2" in type_ else (holds, ~holds), strict=True):
        block.write(register, values, "pred")


@instruction(f"selp.(type_={ANY})")
def select(block, result, a, b, condition, type_):
    block.write(result, np.where(block.read(condition, "pred"), block.read(a, type_), block.read(b, type_)), type_)


@instruction("prmt.b32")
def permute_bytes(block, result, low, high, choices):
    """Each four bits of `choices` pick a byte. The highest of them asks for that byte's sign, repeated."""
    pool = np.stack([block.read(low, "b32"), block.read(high, "b32")], 1).view(np.uint8)
    choices = block.read(choices, "b32")[:, None] >> np.arange(0, 16, 4)
    picked = pool[block.threads[:, None], choices & 7]
    block.write(result, np.where(choices & 8, (picked >> 7) * 255, picked).view("u4").ravel(), "b32")
