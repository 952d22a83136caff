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
    scales_vectors: bool = False  # by powers of two, in one instruction
    may_multiply_bf16: bool = False  # Some CPUs of this variant have AVX512-BF16, so the code asks as it runs.


X86_64 = (
    Cpu("x86-64", "x86-64", "+sse2", vector_bytes=16, registers=16, converts_f16=False),
    Cpu("x86-64-v3", "x86-64-v3", "+sse2", vector_bytes=32, registers=16, converts_f16=True),
    Cpu(
        "x86-64-v4",
        "x86-64-v4",
        "+sse2",
        vector_bytes=64,
        registers=32,
        converts_f16=True,
        scales_vectors=True,
        may_multiply_bf16=True,
    ),
)
AARCH64 = (Cpu("aarch64", "generic", "+neon", vector_bytes=16, registers=32, converts_f16=True),)


def family() -> dict[str, Cpu]:
    """The variants of this machine's architecture, the plainest first. LLVM here has no others."""
    return {cpu.name: cpu for cpu in (AARCH64 if platform.machine() in ("aarch64", "arm64") else X86_64)}
