"""Serves the `ss.report` ops of compiled code, which reach Python as the calls of externs do.

Only a report from a GPU needs PyTorch.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shapescript.runtime import bfloat16
from shapescript.runtime.abi import as_float
from shapescript.runtime.call import printing
from shapescript.runtime.call.nans import NanLog
from shapescript.runtime.dtypes import DTYPES
from shapescript.runtime.errors import Json


def is_report(described: Json) -> bool:
    """Tells a report from the call of an extern, among an entry's `externs`."""
    return "report" in described


class ReportServer:
    """`copy` is like `memmove`, within the memory of `device`."""

    def __init__(self, device: str, copy: Callable[[int, int, int], object]) -> None:
        self._device, self._copy, self._nans = device, copy, NanLog()

    def _received(self, passed: Json, words: Iterator[int]) -> Any:
        """Gives a number, or a copy of a tensor as an array, with bf16 widened."""
        kind, first = passed["kind"], next(words)
        if kind != "tensor":
            return as_float(first) if kind == "float" else bool(first) if kind == "bool" else first
        is_bf16, shape = passed["dtype"] == "bf16", [next(words) for _ in passed["axes"]]
        array = np.empty(shape, "uint16" if is_bf16 else DTYPES[passed["dtype"]].long_name)
        if self._device.startswith("cuda"):
            import torch

            staged = torch.empty(array.nbytes, dtype=torch.uint8, device=self._device)
            self._copy(staged.data_ptr(), first, array.nbytes)
            staged = staged.cpu()
            first = staged.data_ptr()
        ctypes.memmove(array.ctypes.data, first, array.nbytes)
        return bfloat16.widen(array) if is_bf16 else array

    def serve(self, described: Json, values: Sequence[int]) -> list[int]:
        """Gives the numbers that compiled code will receive."""
        words = iter(values)
        received = (self._received(passed, words) for passed in described["values"])  # Each is copied only if need be.
        if described["report"] == "nan":
            return [self._nans.note(described, received)]
        if described["report"] == "verdict":
            self._nans.judge(described, int(next(received)))
        else:
            printing.show(described, list(received))
        return []
