"""One function's code for one device, as the compiler hands it over and a `.ssx` file holds it."""

from __future__ import annotations

from dataclasses import dataclass, field

from shapescript.runtime.errors import Json


@dataclass(frozen=True)
class DeviceCode:
    cubin: bytes
    ptx: str
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class CudaKernel:
    source: str  # a Triton module that defines `kernel`
    parameters: tuple[str, ...]
    architectures: dict[str, DeviceCode] = field(default_factory=dict)


@dataclass(frozen=True)
class Compiled:
    """The host program is the same in every CPU variant, so the numbers of `sites` and `externs` are too."""

    libraries: dict[str, bytes]  # by CPU variant
    sites: list[Json]
    externs: list[Json]
    kernels: list[CudaKernel]
