"""The runtime's one list of dtypes. A dtype's place in it is its number in the ABI, which `core/dtypes.h` shares."""

from __future__ import annotations

from typing import NamedTuple


class DTypeSpec(NamedTuple):
    long_name: str  # as PyTorch spells it
    bytes: int


DTYPES = {
    "f64": DTypeSpec("float64", 8),
    "f32": DTypeSpec("float32", 4),
    "f16": DTypeSpec("float16", 2),
    "bf16": DTypeSpec("bfloat16", 2),
    "i64": DTypeSpec("int64", 8),
    "i32": DTypeSpec("int32", 4),
    "i16": DTypeSpec("int16", 2),
    "i8": DTypeSpec("int8", 1),
    "u8": DTypeSpec("uint8", 1),
    "bool": DTypeSpec("bool", 1),
}
# The dtype that holds each kind of Python number without loss.
NUMBER_DTYPES = {"float": "f64", "int": "i64", "size": "i64", "bool": "bool"}


def kind_of(name: str) -> str:
    """What a dtype holds, in the words of an error message. `name` is ours, or PyTorch's for a dtype that we lack."""
    if name.startswith(("f", "bf")):
        return "floats"
    return "booleans" if name == "bool" else "complex numbers" if name.startswith("complex") else "integers"
