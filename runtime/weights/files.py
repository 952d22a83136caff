"""Reads one file of tensors, in the safetensors format or from `torch.save`. Its first bytes say which."""

from __future__ import annotations

import contextlib
import functools
import json
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shapescript.runtime.call.tensors import TORCH_DTYPES
from shapescript.runtime.dtypes import NUMBER_DTYPES
from shapescript.runtime.errors import ArtifactError

_DTYPES = {name.upper(): dtype for name, dtype in TORCH_DTYPES.items()} | {
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_LONGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A stored tensor. Keys that are tied share one."""

    shape: tuple[int, ...]
    dtype: torch.dtype | str  # or the name of a form that cannot be read
    read: Callable[[], torch.Tensor]
    is_held: bool = False  # whether it is in PyTorch's memory already, so that a copy would be a second one


@dataclass(frozen=True)
class Contents:
    entries: dict[str, StoredTensor]
    metadata: dict[str, Any]


def open_file(path: Path, closing: contextlib.ExitStack) -> Contents:
    """The tensors can be read until `closing` closes."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise ArtifactError(f"{path} is a Git LFS pointer, and not the weights; fetch them with `git lfs pull`")
    # A safetensors file starts with its header's length, whose low bytes may be anything.
    if start.startswith((b"PK\x03\x04", b"\x80")) and any(start[4:8]):
        return _open_pickle(path, is_archive=start.startswith(b"PK"))
    return _open_safetensors(path, closing)


def _open_safetensors(path: Path, closing: contextlib.ExitStack) -> Contents:
    import safetensors

    try:
        # A mapped file would count towards the process's memory, and would end it if the file were cut short.
        file = closing.enter_context(safetensors.safe_open(path, "pt", backend="pread"))
    except safetensors.SafetensorError as error:
        raise ArtifactError(f"{path} {_damage(path) or f'is damaged or not a safetensors file: {error}'}") from None

    def read(key: str) -> torch.Tensor:
        try:
            tensor: torch.Tensor = file.get_tensor(key)
        except safetensors.SafetensorError as error:
            raise ArtifactError(f"{path} changed while `{key}` was being read: {error}") from None
        return tensor.view(torch.uint8).ne(0) if tensor.dtype == torch.bool else tensor

    def entry(key: str) -> StoredTensor:
        part = file.get_slice(key)
        if max(shape := tuple(part.get_shape()), default=0) >= 2**63:
            raise ArtifactError(f"{path} is damaged: `{key}` has the shape {shape}")
        return StoredTensor(shape, _DTYPES.get(part.get_dtype(), part.get_dtype()), functools.partial(read, key))

    return Contents({key: entry(key) for key in file.offset_keys()}, file.metadata() or {})


def _damage(path: Path) -> str | None:
    """Says what is wrong with a file that the safetensors library has refused, in more detail than that does."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError), path.open("rb") as f:
        length, room = int.from_bytes(f.read(8), "little"), path.stat().st_size - 8
        if length > _LONGEST_HEADER or room < 0:
            return "is not a safetensors file, nor one from `torch.save`"
        if length > room:
            return "is truncated: it ends inside its header"
        header, room = json.loads(f.read(length)), room - length
        spans = sorted((*entry["data_offsets"], key) for key, entry in header.items() if key != "__metadata__")
        if lost := [f"`{key}`" for _, end, key in spans if end > room]:
            return f"is truncated, and has lost {', '.join(lost)}"
        reached, last = 0, None
        for start, end, key in spans:
            if start < reached:
                return f"is damaged: `{last}` and `{key}` overlap"
            reached, last = end, key
        if reached < room:
            return f"is damaged: {room - reached} bytes follow its last tensor"
    return None


def _open_pickle(path: Path, is_archive: bool) -> Contents:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle can raise anything.
            has_run_out = not is_archive and not file.read(1)
            raise ArtifactError(f"{path} {'is truncated' if has_run_out else _refusal(error)}") from None
    try:
        values = dict(_dotted(saved, ()))
    except RecursionError:
        raise ArtifactError(f"{path} holds a list or a dict that holds itself") from None
    if not values:
        raise ArtifactError(f"{path} holds no tensors with names; save a `state_dict()`")
    tied = dict[object, StoredTensor]()
    return Contents({key: tied.setdefault(_identity(x), _loaded(x)) for key, x in values.items()}, {})


def _refusal(error: Exception) -> str:
    """Words an error of `torch.load`, whose own messages advise turning `weights_only` off."""
    text = str(error)
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", text)):
        return (
            f"holds a `{found[1]}`, and loading that could run code; save a `state_dict()`, "
            "or allow a class that you trust with `torch.serialization.safe_globals`"
        )
    if "TorchScript" in text:
        return "is a TorchScript archive; save its `state_dict()`"
    cause = (str(error.__context__ or error).strip() or type(error).__name__).splitlines()[0]
    return f"is truncated, damaged or not from `torch.save` with its default pickle protocol: {cause}"


def _dotted(value: object, steps: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Gives each tensor and number in nested dicts and lists, under a dotted key.

    A training checkpoint keeps its `state_dict` under a name, which so becomes a prefix like any other.
    """
    if isinstance(value, Mapping | list | tuple):
        for step, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _dotted(item, (*steps, str(step)))
    elif steps and (isinstance(value, torch.Tensor | float) or (isinstance(value, int) and abs(value) < 2**63)):
        yield ".".join(steps), value


def _is_plain(x: torch.Tensor) -> bool:
    is_special = x.is_nested or x.is_quantized or x.is_meta or x.dtype == torch.float4_e2m1fn_x2
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided and not is_special


def _identity(x: Any) -> object:
    """It is equal for tensors that are tied, which are the same view of the same memory."""
    if not (isinstance(x, torch.Tensor) and _is_plain(x) and x.numel()):
        return object()
    return x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_neg()


def _loaded(x: Any) -> StoredTensor:
    if not isinstance(x, torch.Tensor):
        dtype = TORCH_DTYPES[NUMBER_DTYPES[type(x).__name__]]
        return StoredTensor((), dtype, lambda: torch.tensor(x, dtype=dtype, device="cpu"))
    if not _is_plain(x):
        return StoredTensor((), "a sparse, nested, quantised, distributed or meta tensor", x.detach)
    return StoredTensor(tuple(x.shape), x.dtype, x.detach, is_held=True)
