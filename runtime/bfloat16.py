"""NumPy has no bf16, so an array of them is held as their bits, in uint16."""

from __future__ import annotations

from typing import Any

import numpy as np


def narrow(array: Any) -> Any:
    """The bits of the nearest bf16 values, with ties to even."""
    bits = array.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(array), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def widen(bits: Any) -> Any:
    """The same values as f32."""
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
