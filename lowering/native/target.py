"""Descriptions of the CPUs that code can be made for."""

from __future__ import annotations

import platform
from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    name: str
    llvm_cpu: str
    base_feature: str  # Naming any feature keeps the compiling machine's own from leaking in.
    vector_bytes: int
    registers: int
    converts_f16: bool
    has_masks: bool = False  # Without mask registers, a masked store takes dozens of cycles, or a branch for each lane.
    scales_vectors: bool = False  # by powers of two, in one instruction
    looks_up_floats: bool = False  # One instruction picks each of 16 lanes from a register of 16.
    has_extensions: bool = (
        False  # Some CPUs of this variant have AVX512-BF16, VNNI or AMX, so the code asks as it runs.
    )
    multiplies_by_lane: bool = False  # A multiply-add can take its factor from one lane of a register.
    has_nan_extremes: bool = False  # One instruction gives the greater or the lesser float, or NaN if either is.
    vector_abi: str | None = None  # the letter by which glibc's libmvec names its functions for this width
    architecture: str = "x86_64"  # as a toolchain's triple spells it

    @property
    def panel_bytes(self) -> int:
        """The width of the result that a product's microkernel holds in registers."""
        return self.vector_bytes * (4 if self.registers >= 32 else 2)


X86_64 = (
    Cpu("x86-64", "x86-64", "+sse2", vector_bytes=16, registers=16, converts_f16=False, vector_abi="b"),
    Cpu("x86-64-v3", "x86-64-v3", "+sse2", vector_bytes=32, registers=16, converts_f16=True, vector_abi="d"),
    Cpu(
        "x86-64-v4",
        "x86-64-v4",
        "+sse2",
        vector_bytes=64,
        registers=32,
        converts_f16=True,
        has_masks=True,
        scales_vectors=True,
        looks_up_floats=True,
        has_extensions=True,
        vector_abi="e",
    ),
)
AARCH64 = (
    Cpu(
        "aarch64",
        "generic",
        "+neon",
        vector_bytes=16,
        registers=32,
        converts_f16=True,
        multiplies_by_lane=True,
        has_nan_extremes=True,
        architecture="aarch64",
    ),
)
CPUS = {cpu.name: cpu for cpu in (*X86_64, *AARCH64)}  # Within an architecture, the plainest comes first.


def own_architecture() -> str:
    return "aarch64" if platform.machine() in ("aarch64", "arm64") else "x86_64"


def family() -> dict[str, Cpu]:
    """The variants of this machine's architecture, the plainest first."""
    return {name: cpu for name, cpu in CPUS.items() if cpu.architecture == own_architecture()}
