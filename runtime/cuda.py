"""Picks the code that a GPU can run, and gives the core a launcher for it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch

from shapescript.runtime import _core
from shapescript.runtime.abi import DeviceCode, TritonKernel
from shapescript.runtime.compiled import CudaKernel
from shapescript.runtime.errors import DeviceError, raise_at

# Compiles a kernel for an architecture. It gives nothing for a plan that does not fit.
Assembler = Callable[[TritonKernel, str], DeviceCode | None]
_assembling = threading.Lock()  # Triton cannot compile on two threads at once.
_OLDEST = 80
_FIRST_EXCLUSIVE = 90  # From here on, Triton builds for one architecture alone, as `sm_90a`.


@dataclass(frozen=True)
class Card:
    driver: _core.Driver
    ordinal: int
    stream: Callable[[], int]  # PyTorch's current one


def card_of(device: str) -> Card:
    ordinal = torch.device(device).index
    stream = functools.partial(torch._C._cuda_getCurrentRawStream, ordinal)
    return Card(_core.Driver.open("libcuda.so.1"), ordinal, stream)


def choose_architecture(built: Collection[str], capability: int) -> tuple[str, bool] | None:
    """The architecture whose code serves a GPU, and whether the driver must compile its PTX."""
    numbers = {int(name.removeprefix("sm_")) for name in built}
    usable = [n for n in numbers if n == capability or n < min(capability, _FIRST_EXCLUSIVE)]
    return (f"sm_{max(usable)}", max(usable) // 10 != capability // 10) if usable else None


@dataclass(frozen=True)
class Image:
    content: bytes
    threads: int
    shared_bytes: int
    parameters: int


class Kernels:
    """What the core asks about a function's kernels. Without `assemble`, only their stored code can serve."""

    def __init__(self, kernels: Sequence[CudaKernel], card: Card, assemble: Assembler | None, where: str) -> None:
        self.stream, self._kernels, self._assemble = card.stream, kernels, assemble
        self._shared_bytes, capability = card.driver.shared_bytes(card.ordinal), card.driver.capability(card.ordinal)
        self._architecture, self._from_ptx = f"sm_{capability}", False
        if capability < _OLDEST:
            raise_at(DeviceError, where, f"this GPU is {self._architecture}, and kernels need sm_{_OLDEST} or later")
        if assemble or not kernels:
            return
        built = sorted({name for kernel in kernels for name in kernel.architectures})
        if not (chosen := choose_architecture(built, capability)):
            fix = f"build it with `ssc --target cuda --arch {self._architecture}`"
            raise_at(
                DeviceError, where, f"this GPU is {self._architecture}, and the code is for {', '.join(built)}; {fix}"
            )
        self._architecture, self._from_ptx = chosen

    @staticmethod
    def allows_tf32() -> bool:
        # `torch.get_float32_matmul_precision` says the same, but raises once this newer setting has been used.
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")

    def is_tf32(self, number: int) -> bool:
        return self._kernels[number].triton.is_tf32

    def image(self, number: int) -> Image | None:
        kernel = self._kernels[number]
        code = kernel.architectures.get(self._architecture)
        if self._assemble:
            with _assembling:
                code = self._assemble(kernel.triton, self._architecture)
        if code is None or (kernel.triton.is_optional and code.shared_bytes > self._shared_bytes):
            return None
        content = code.ptx.encode() if self._from_ptx else code.cubin
        return Image(content, code.threads, code.shared_bytes, len(kernel.triton.parameters))


def launcher(
    kernels: Sequence[CudaKernel], card: Card, assemble: Assembler | None, where: str, fail: Callable[..., NoReturn]
) -> _core.Gpu:
    return _core.Gpu(card.driver, card.ordinal, Kernels(kernels, card, assemble, where), fail)
