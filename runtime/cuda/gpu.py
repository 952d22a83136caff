"""Picks the code that a GPU can run, and gives the core a launcher for it."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from shapescript.runtime import _core
from shapescript.runtime.abi import ARCHITECTURES, FAST_TENSOR_CORES, DeviceCode, TritonKernel
from shapescript.runtime.errors import DeviceError, raise_at
from shapescript.runtime.ssx.compiled import CudaKernel

# Compiles a kernel for an architecture. It gives nothing for a plan that does not fit.
Assembler = Callable[[TritonKernel, str], DeviceCode | None]
_assembling = threading.Lock()  # Triton cannot compile on two threads at once.
DRIVER = "libcuda.so.1"
_OLDEST = 80
_FIRST_EXCLUSIVE = 90  # From here on, Triton builds for one architecture alone, as `sm_90a`.
_INTEGRATED = 87  # It shares no cubins with the other GPUs of its generation.
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA


@dataclass(frozen=True)
class Card:
    driver: _core.Driver
    ordinal: int
    stream: Callable[[], int]  # PyTorch's current one


def card_of(device: str) -> Card:
    ordinal = torch.device(device).index
    stream = functools.partial(torch._C._cuda_getCurrentRawStream, ordinal)
    return Card(_core.Driver.open(DRIVER), ordinal, stream)


def choose_architecture(built: Collection[str], capability: int) -> tuple[str, bool] | None:
    """The architecture whose code serves a GPU, and whether the driver must compile its PTX."""

    def has_cubin(number: int) -> bool:
        return number == capability or (number // 10 == capability // 10 and _INTEGRATED not in (number, capability))

    numbers = {int(name.removeprefix("sm_")) for name in built}
    usable = [n for n in numbers if n == capability or n < min(capability, _FIRST_EXCLUSIVE)]
    best = max(usable, key=lambda number: (has_cubin(number), number), default=None)
    return None if best is None else (f"sm_{best}", not has_cubin(best))


def needed_driver(ptx: str, from_ptx: bool) -> int:
    """The CUDA version that a driver must support, as it reports that. A cubin needs only its toolkit's major one."""
    version = re.search(r"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)
    assert version
    major, minor = int(version[1]) + 4, int(version[2])
    minor += major == 12 and minor > 5  # CUDA 12.5 and 12.6 share PTX 8.5.
    minor += major == 12 and minor == 7  # There is no CUDA 12.7.
    return 1000 * major + 10 * minor * from_ptx


def show_version(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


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
        self._driver, self._where, self._splits = card.driver.version(), where, capability in FAST_TENSOR_CORES
        if not (best := choose_architecture(ARCHITECTURES, capability)):
            raise_at(DeviceError, where, f"this GPU is sm_{capability}, and kernels need sm_{_OLDEST} or later")
        built = sorted({name for kernel in kernels for name in kernel.architectures})
        if not (chosen := best if assemble or not kernels else choose_architecture(built, capability)):
            fix = f"build it with `ssc --target cuda --arch {best[0]}`"
            raise_at(DeviceError, where, f"this GPU is sm_{capability}, and the code is for {', '.join(built)}; {fix}")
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
            release = _FIRST_DRIVERS.get(needed // 1000) if needed % 1000 == 0 else None
            problem = f"this code needs a driver for CUDA {show_version(needed)}"
            problem += f" (release {release} or later)" if release else ""
            raise_at(DeviceError, self._where, f"{problem}, and this one is for CUDA {show_version(self._driver)}")
        content = code.ptx.encode() if self._from_ptx else code.cubin
        return Image(content, code.threads, code.shared_bytes, len(kernel.triton.parameters))
