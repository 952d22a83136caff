"""The contract between compiled code and the runtime. `core/abi.h` is its twin in C++.

A host program is `void host(Call *call, const Services *table, const int64_t *sizes, const int64_t *leaves)`.
`sizes` holds whether value checks are on, the number of workers, and then the generic sizes.
`leaves` holds each argument's address or value. A service that fails does not return.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from shapescript.runtime import dtypes

VERSION = 2
SERVICES = (
    "allocate",
    "release",
    "result",
    "give",
    "launch",
    "read",
    "fail",
    "call_extern",
    "receive",
    "offers",
    "exchange",
    "choose",
    "poll",
    "announce",
    "recall",
    "keep",
)
DTYPES = tuple(dtypes.DTYPES)
HOST_SYMBOL = "ss_host"
# A CUDA status record: the failed check's number plus one, its function's number, then the values for its message.
STATUS_SLOTS = 32
# The `exchange` service gives this many bytes of counters, and then this many for partial results.
COUNTER_BYTES, EXCHANGE_BYTES = 16 << 10, 8 << 20
# A launcher passes these after a CUDA kernel's own arguments. Each program has `scratch_bytes` of `scratch`.
LAUNCH_PARAMETERS = {"scratch": "*i8", "scratch_bytes": "i64", "tiles": "i64", "status": "*i64", "owner": "i64"}


class Architecture(NamedTuple):
    shared_bytes: int  # the most shared memory that a block may have
    multiprocessors: int  # how many a well-known GPU of this architecture has


# Code for sm_80 also serves sm_86 and sm_89, so it keeps to their shared memory.
ARCHITECTURES = {
    "sm_80": Architecture(99 << 10, 108),
    "sm_86": Architecture(99 << 10, 84),
    "sm_87": Architecture(99 << 10, 16),
    "sm_89": Architecture(99 << 10, 128),
    "sm_90": Architecture(227 << 10, 132),
    "sm_100": Architecture(227 << 10, 148),
    "sm_103": Architecture(227 << 10, 148),
    "sm_120": Architecture(99 << 10, 170),
    "sm_121": Architecture(99 << 10, 48),
}
# The GPUs whose bf16 products are about 15 times as fast as their f32 ones. On the others it is 2 to 4 times.
FAST_TENSOR_CORES = (80, 90, 100, 103)


@dataclass(frozen=True)
class TritonKernel:
    """A Python module that defines `kernel`, and what compiling and launching that function takes."""

    source: str
    parameters: tuple[str, ...]  # their types; each takes 8 bytes
    multiples: tuple[int, ...]  # for each parameter, a number that divides it
    warps: int = 4
    stages: int = 2  # how many steps of a loop are in flight
    is_tf32: bool = False
    is_optional: bool = False  # The host has another plan to fall back on.
    is_split: bool = False  # It multiplies f32 in bf16 parts, which pays only on `FAST_TENSOR_CORES`.
    plan: str = ""  # how it works, in a few words
    descriptor_bytes: int = 0  # The TMA descriptors that a program makes take the place of its scratch memory.


def as_float(bits: int) -> float:
    """Undoes `as_bits`."""
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def as_bits(number: float) -> int:
    """A float crosses the ABI as the bits of an f64."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


@dataclass(frozen=True)
class DeviceCode:
    """A `TritonKernel`, compiled for one architecture."""

    cubin: bytes
    ptx: str
    threads: int
    shared_bytes: int
    registers: int = 0  # Those of one thread. Files of format 1 do not say.
