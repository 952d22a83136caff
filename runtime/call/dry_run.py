"""Runs a function's real host program on tensors that have no memory, and records what it would launch on a GPU."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from shapescript.runtime import abi
from shapescript.runtime.call.entries import Entries, Entry, ExternServer, Variant, results_of
from shapescript.runtime.call.reports import is_report
from shapescript.runtime.dtypes import DTYPES
from shapescript.runtime.errors import Json
from shapescript.runtime.ssx.compiled import Compiled, CudaKernel, Training
from shapescript.runtime.ssx.entry_specs import ExternCall
from shapescript.runtime.ssx.specs import TensorSpec

if TYPE_CHECKING:
    from shapescript.runtime.cuda.gpu import Assembler

_ANY_ADDRESS = 1 << 40
MOST_LAUNCHES = 100_000


class TooManyLaunches(Exception):
    pass


@dataclass(eq=False)
class ShapeOnly:
    """Stands for a tensor, and has no memory."""

    shape: Sequence[int]
    nbytes: int = 0


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel that a real call would make."""

    kernel: CudaKernel
    code: abi.DeviceCode
    blocks: int
    role: str  # "forward" or "backward"
    allocated_bytes: int  # what the call's results and intermediates take while it runs


@dataclass
class ImaginedGpu:
    """The GPU that is imagined, and what has happened on it."""

    architecture: str
    multiprocessors: int
    allows_tf32: bool
    assemble: Assembler
    launches: list[Launch] = field(default_factory=list)
    guesses: int = 0  # how often the host has needed a value that only a real run would have
    tensors: weakref.WeakSet[ShapeOnly] = field(default_factory=weakref.WeakSet)


class Recorder:
    """A launcher for the core. Every value that the host asks for is 1."""

    def __init__(self, gpu: ImaginedGpu, code: Compiled) -> None:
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

    def empty(self, dtype: int, shape: list[int]) -> ShapeOnly:
        self.gpu.tensors.add(tensor := ShapeOnly(shape, math.prod(shape) * DTYPES[abi.DTYPES[dtype]].bytes))
        return tensor

    def call_extern(self, call: ExternCall) -> tuple[list[int], object]:
        if call.request and call.request.role == "differentiate":
            return [_ANY_ADDRESS] * len(call.request.wanted), None
        leaves = [_ANY_ADDRESS if isinstance(x, TensorSpec) else self.read() for x in call.extern.function.results]
        return [*(self.read() for _ in call.extern.fresh), *leaves], None


class DryEntries(Entries):
    """The same code as in `entries`, with a `Recorder` as its launcher."""

    has_memory = False

    def __init__(self, entries: Entries, value_checks: bool, gpu: ImaginedGpu) -> None:
        super().__init__(entries.spec, entries.provider, value_checks, False, None)
        self.gpu = gpu

    def target(self, device: str) -> str:
        return "cuda"

    def launcher(self, device: str, code: Compiled, fail: Callable[..., NoReturn]) -> tuple[Any, str | None]:
        return Recorder(self.gpu, code), self.gpu.architecture

    def extern_server(self, device: str, externs: Sequence[Json], launcher: Any) -> ExternServer:
        """A dry run prints nothing."""
        calls = {i: ExternCall.read(described) for i, described in enumerate(externs) if not is_report(described)}
        return lambda number, values: launcher.call_extern(calls[number]) if number in calls else ([], None)

    def _entry(self, dtypes: tuple[str, ...], training: Training | None) -> Entry:
        entry = self.get(Variant("dry", dtypes, training))
        assert entry is not None
        return entry

    @staticmethod
    def _run(entry: Entry, leaves: Sequence[Any]) -> tuple[Any, ...]:
        if (returned := entry.run(tuple(leaves))) is NotImplemented:
            raise OverflowError("these sizes do not fit its arguments")
        return results_of(returned)

    def call(self, dtypes: tuple[str, ...], leaves: Sequence[Any], training: Training | None) -> None:
        """If `training` names a backward entry, both passes run. The axes under `...` must be one."""
        values = self._run(self._entry(dtypes, training and Training(training.wanted)), leaves)
        if training:
            entry = self._entry(dtypes, training)
            assert entry.backward
            gradients = [values[i] for i in entry.backward.given]
            self._run(entry, [*leaves, *values[len(self.spec.results) :], *gradients])
