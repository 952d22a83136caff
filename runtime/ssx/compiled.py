"""One function's code for one device, as the compiler hands it over and a `.ssx` file holds it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from shapescript.runtime.abi import DeviceCode, TritonKernel
from shapescript.runtime.errors import Json


@dataclass(frozen=True)
class CudaKernel:
    triton: TritonKernel
    # An optional kernel has no code where it does not fit. In the cache, every kernel's is stored apart.
    architectures: dict[str, DeviceCode] = field(default_factory=dict)
    lines: tuple[str, ...] = ()  # the `file:line` of each op in it
    candidate: tuple[int, ...] = ()  # the numbers of its choice and of its candidate, if only tuning can pick it


@dataclass(frozen=True)
class Compiled:
    """The JSON in here is as the file holds it, and `entry_specs.py` reads it.

    The host program is the same in every CPU variant, so the numbers of `sites` and `externs` are too.
    """

    libraries: dict[str, bytes]  # by CPU variant
    sites: list[Json]
    externs: list[Json]
    kernels: list[CudaKernel]
    # Of a backward entry: the `arguments` after the function's own, their `generics`, the results whose gradients
    # are `given`, and the `leaves` whose gradients it gives.
    gradient: Json = field(default_factory=dict)
    # Of code that can be tuned: each choice's source `lines`, and the names of its `candidates`.
    choices: list[Json] = field(default_factory=list)
    # What tuning has found on an `architecture`, for generic `sizes`: the candidate that each choice `picks`.
    tunings: list[Json] = field(default_factory=list)
    # For each kernel that the host program announces to a profiler: its source `places`, and its `reason` to end.
    workloads: list[Json] = field(default_factory=list)

    def picks_for(self, architecture: str) -> list[tuple[list[int], list[int]]]:
        """The sizes and the picks of each tuning that was made on an architecture."""
        return [(found["sizes"], found["picks"]) for found in self.tunings if found["architecture"] == architecture]


class Transform(NamedTuple):
    """One step from a function to another: "vjp", "jvp" or "batch"."""

    name: str
    leaves: tuple[int, ...]  # those that are differentiated or batched. Each step numbers its new arguments next.
    given: tuple[int, ...] = ()  # for "vjp", the leaves of the result that have gradients


@dataclass(frozen=True)
class Training:
    """Names an entry besides the usual one: one of the two for training, or that for `transforms` or `frozen` leaves."""

    wanted: tuple[int, ...]  # the leaves of the parameters' types that need gradients
    given: tuple[int, ...] | None = None  # For the backward entry: the leaves of the result that have gradients.
    transforms: tuple[Transform, ...] = ()
    frozen: tuple[int, ...] = ()  # the leaves that cannot change, in an entry for inference

    @property
    def role(self) -> str:
        if self.frozen:
            return "inference"
        return "transformed" if self.transforms else "forward" if self.given is None else "backward"


def entry_name(function: str, training: Training | None) -> str:
    """What the manifest calls an entry: `f`, `f:forward`, `f:backward`, or `f:frozen:1,2` with the frozen leaves."""
    if training and training.frozen:
        return f"{function}:frozen:{','.join(map(str, training.frozen))}"
    return f"{function}:{training.role}" if training else function
