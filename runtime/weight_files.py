"""Reads a safetensors file, a tensor at a time.

The library's own reader maps the file, which doubles the memory of tensors that are converted, leaves the rest
unaligned and tied to the file, and cannot say which tensors a truncated file has lost.
"""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shapescript.runtime.errors import ArtifactError, DTypeError
from shapescript.runtime.tensors import TORCH_DTYPES

_DTYPES = {name.upper(): dtype for name, dtype in TORCH_DTYPES.items()} | {
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_LONGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Entry:
    key: str
    dtype_name: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def dtype(self) -> torch.dtype:
        if self.dtype_name not in _DTYPES:
            raise DTypeError(f"`{self.key}` is stored as {self.dtype_name}, which cannot be read")
        return _DTYPES[self.dtype_name]


class WeightFile:
    """Entering it checks the header, and that every tensor is all there."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __enter__(self) -> WeightFile:
        self._file = self.path.open("rb")
        try:
            self._read_header()
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _read_header(self) -> None:
        size, length = os.fstat(self._file.fileno()).st_size, int.from_bytes(self._file.read(8), "little")
        try:
            if length > min(size - 8, _LONGEST_HEADER):
                raise ValueError("it ends inside its header")
            header = json.loads(self._file.read(length))
            self.metadata: dict[str, Any] = dict(header.pop("__metadata__", None) or {})
            self.entries = {key: _entry(key, described, 8 + length) for key, described in header.items()}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ArtifactError(f"{self.path} is truncated, damaged or not a safetensors file: {error}") from None
        if lost := [f"`{key}`" for key, entry in self.entries.items() if entry.end > size]:
            raise ArtifactError(f"{self.path} is truncated, and has lost {', '.join(lost)}")

    def read(self, entry: Entry) -> torch.Tensor:
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        self._file.seek(entry.start)
        if self._file.readinto(tensor.reshape(-1).view(torch.uint8).numpy().data) != entry.end - entry.start:
            raise ArtifactError(f"{self.path} was truncated while `{entry.key}` was being read")
        return tensor.view(torch.uint8).ne(0) if entry.dtype == torch.bool else tensor


def _entry(key: str, described: Any, offset: int) -> Entry:
    start, end = described["data_offsets"]
    entry = Entry(key, str(described["dtype"]), tuple(described["shape"]), offset + start, offset + end)
    if not all(type(n) is int and 0 <= n < 2**63 for n in (*entry.shape, start, end)) or (
        entry.dtype_name in _DTYPES and math.prod(entry.shape) * entry.dtype.itemsize != end - start
    ):
        raise ValueError(f"the shape of `{key}` does not match its bytes")
    return entry
