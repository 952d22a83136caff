"""Runs a function's real host program on tensors that have no memory, and records what it would launch on a GPU."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from shapescript.runtime import abi
from shapescript.runtime.call.entries import Entries, Provider, Variant, results_of
from shapescript.runtime.errors import Json
from shapescript.runtime.ssx.compiled import Compiled, CudaKernel, Training
from shapescript.runtime.values import leaf_types

if TYPE_CHECKING:
    from shapescript.runtime.cuda.gpu import Assembler

_ANY_ADDRESS = 1 << 40
MOST_LAUNCHES = 100_000


class TooManyLaunches(Exception):
    pass


@dataclass(eq=False)
class Shape:
    """Stands for a tensor."""

    shape: Sequence[int]
    nbytes: int = 0


@dataclass(frozen=True)
class Launch:
    kernel: CudaKernel
    code: abi.DeviceCode
    blocks: int
    role: str  # "forward" or "backward"
    allocated_bytes: int  # what the call's results and intermediates take while it runs


@dataclass
class Gpu:
    """The GPU that is imagined, and what has happened on it."""

    architecture: str
    multiprocessors: int
    allows_tf32: bool
    assemble: Assembler
    launches: list[Launch] = field(default_factory=list)
    guesses: int = 0  # how often the host has needed a value that only a real run would have
    tensors: weakref.WeakSet[Shape] = field(default_factory=weakref.WeakSet)


class Recorder:
    """A launcher for the core. Every value that the host asks for is 1."""

    def __init__(self, gpu: Gpu, code: Compiled) -> None:
        self.gpu, self.kernels, self.workers = gpu, code.kernels, gpu.multiprocessors
        self.role = "backward" if code.gradient else "forward"

    def _code(self, number: int) -> abi.DeviceCode | None:
        return self.gpu.assemble(self.kernels[number].triton, self.gpu.architecture)

    def offers(self, number: int) -> bool:
        return (self.gpu.allows_tf32 or not self.kernels[number].triton.is_tf32) and self._code(number) is not None

    def launch(self, number: int, arguments: list[int], programs: int) -> None:
        if len(self.gpu.launches) == MOST_LAUNCHES:
            raise TooManyLaunches(
                f"the call makes more than {MOST_LAUNCHES:,} launches, which is the most that are listed"
            )
        code, allocated = self._code(number), sum(tensor.nbytes for tensor in self.gpu.tensors)
        assert code is not None
        self.gpu.launches.append(Launch(self.kernels[number], code, programs, self.role, allocated))

    def read(self) -> int:
        self.gpu.guesses += 1
        return 1

    def empty(self, dtype: int, shape: list[int]) -> Shape:
        name = abi.DTYPES[dtype]
        self.gpu.tensors.add(tensor := Shape(shape, math.prod(shape) * (int(name.lstrip("bfiuol") or 8) // 8)))
        return tensor

    def call_extern(self, externs: Sequence[Json], number: int, values: Sequence[int]) -> tuple[list[int], object]:
        described = externs[number]
        if described.get("tape", {}).get("role") == "differentiate":
            return [_ANY_ADDRESS] * len(described["tape"]["wanted"]), None
        callee = described.get("callee", described)
        leaves = [_ANY_ADDRESS if type_["kind"] == "tensor" else self.read() for type_ in leaf_types(callee["result"])]
        return [*(self.read() for _ in callee["fresh"]), *leaves], None


class DryEntries(Entries):
    def __init__(self, described: Json, provider: Provider, value_checks: bool, gpu: Gpu) -> None:
        super().__init__(described, provider, value_checks, False, None)
        self.gpu = gpu

    def target(self, device: str) -> str:
        return "cuda"

    def launcher(self, device: str, code: Compiled, fail: Callable[..., NoReturn]) -> tuple[Any, str | None]:
        return Recorder(self.gpu, code), self.gpu.architecture

    def caller(self, device: str, code: Compiled, launcher: Any) -> Callable[..., tuple[list[int], object]]:
        return lambda *arguments: launcher.call_extern(code.externs, *arguments)

    def run(self, variant: Variant, types: Sequence[Json], leaves: Sequence[Any]) -> list[Any]:
        entry = self.get(variant, types)
        assert entry is not None
        if (returned := entry.run(tuple(leaves))) is NotImplemented:
            raise OverflowError("these sizes do not fit its arguments")
        return results_of(returned)

    def call(self, variant: Variant, types: Sequence[Json], leaves: Sequence[Any], training: Training | None) -> None:
        """With `training`, which names the backward entry, both passes run."""
        if training is None:
            self.run(variant, types, leaves)
            return
        values = self.run(variant._replace(training=Training(training.wanted)), types, leaves)
        backward, count = variant._replace(training=training), len(leaf_types(self._described["result"]))
        entry = self.get(backward, types)
        assert entry is not None
        self.run(backward, types, [*leaves, *values[count:], *(values[i] for i in entry.code.gradient["given"])])
