"""Picks the code that a GPU can run, and gives the core a launcher for it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from shapescript.runtime import _core
from shapescript.runtime.abi import ARCHITECTURES, FAST_TENSOR_CORES, DeviceCode, TritonKernel
from shapescript.runtime.cuda.architectures import (
    choose_architecture,
    needed_driver,
    show_requirement,
    show_version,
    why_not_served,
)
from shapescript.runtime.errors import DeviceError, raise_at
from shapescript.runtime.ssx.compiled import CudaKernel

# Compiles a kernel for an architecture. It gives nothing for a plan that does not fit.
Assembler = Callable[[TritonKernel, str], DeviceCode | None]
_assembling = threading.Lock()  # Triton cannot compile on two threads at once.
DRIVER = "libcuda.so.1"


@dataclass(frozen=True)
class Card:
    """One GPU."""

    driver: _core.Driver
    ordinal: int
    stream: Callable[[], int]  # gives PyTorch's current stream


def card_of(device: str) -> Card:
    ordinal = torch.device(device).index
    stream = functools.partial(torch._C._cuda_getCurrentRawStream, ordinal)
    return Card(_core.Driver.open(DRIVER), ordinal, stream)


@dataclass(frozen=True)
class Image:
    """A kernel's cubin or PTX, with what the core needs to launch it."""

    content: bytes
    threads: int
    shared_bytes: int
    parameters: int


class Kernels:
    """Answers the core's questions about a function's kernels on one GPU.

    `assemble` compiles a kernel when it is first wanted. Without it, only the code that a `.ssx` holds can serve.
    """

    def __init__(self, kernels: Sequence[CudaKernel], card: Card, assemble: Assembler | None, where: str) -> None:
        self.stream, self._kernels, self._assemble = card.stream, kernels, assemble
        self._shared_bytes, capability = card.driver.shared_bytes(card.ordinal), card.driver.capability(card.ordinal)
        self._driver, self._where, self._splits = card.driver.version(), where, capability in FAST_TENSOR_CORES
        built = {name for kernel in kernels for name in kernel.architectures}
        if not (chosen := choose_architecture(ARCHITECTURES if assemble or not kernels else built, capability)):
            raise_at(DeviceError, where, f"this GPU is sm_{capability}, and {why_not_served(built, capability)}")
        self.architecture, self._from_ptx = chosen

    @staticmethod
    def allows_tf32() -> bool:
        # `torch.get_float32_matmul_precision` says the same, but raises once this newer setting has been used.
        return bool(torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32")

    def is_tf32(self, number: int) -> bool:
        return self._kernels[number].triton.is_tf32

    def image(self, number: int) -> Image | None:
        kernel = self._kernels[number]
        if kernel.triton.is_split and not self._splits:
            return None
        code = kernel.architectures.get(self.architecture)
        if self._assemble:
            with _assembling:
                code = self._assemble(kernel.triton, self.architecture)
        if code is None or (kernel.triton.is_optional and code.shared_bytes > self._shared_bytes):
            return None
        if (needed := needed_driver(code.ptx, self._from_ptx)) > self._driver:
            problem = show_requirement(needed)
            raise_at(DeviceError, self._where, f"{problem}, and this one is for CUDA {show_version(self._driver)}")
        content = code.ptx.encode() if self._from_ptx else code.cubin
        return Image(content, code.threads, code.shared_bytes, len(kernel.triton.parameters))
