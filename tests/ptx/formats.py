"""Turns the bits in registers into NumPy values of a PTX type, and back.

16-bit floats are computed on as f32. A packed type, such as `f16x2`, gives two values for each thread.
"""

import numpy as np

INTEGER = "[su](?:8|16|32|64)"
BITS = "b(?:8|16|32|64)"
FLOAT = "f32|f64|b?f16(?:x2)?"
ANY = f"{INTEGER}|{BITS}|f32|f64"

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
DTYPES = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in (("b", "u"), ("u", "u"), ("s", "i"))
    for size in UNSIGNED
} | {"f16": np.dtype("f2"), "bf16": np.dtype("u2"), "f32": np.dtype("f4"), "f64": np.dtype("f8")}
DTYPES |= {f"{name}x2": DTYPES[name] for name in ("f16", "bf16", "s16", "u16")} | {"pred": np.dtype(bool)}
BYTES = {name: dtype.itemsize * (2 if name.endswith("x2") else 1) for name, dtype in DTYPES.items()}
_HALVES = {"f16", "f16x2", "bf16", "bf16x2"}
TF32_BITS = 0xFFFFE000


def to_values(bits, type_):
    if bits.itemsize != BYTES[type_]:
        bits = bits.astype(bool if type_ == "pred" else UNSIGNED[BYTES[type_]])
    values = bits.view(DTYPES[type_])
    if type_ not in _HALVES:
        return values
    return (values.astype("u4") << 16).view("f4") if type_[0] == "b" else values.astype("f4")


def to_bits(values, type_, size):
    """A register of `size` bytes may be wider than the type, and then a signed value keeps its sign."""
    if type_[:2] == "bf":
        bits = values.astype("f4").view("u4")
        values = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    values = np.ascontiguousarray(values, DTYPES[type_])
    if size == BYTES[type_]:
        return values.view(UNSIGNED[size])
    return (values if values.dtype.kind == "i" else values.view(UNSIGNED[BYTES[type_]])).astype(UNSIGNED[size])
