"""Loads a function's compiled code into the C++ core.

An entry is the function compiled for one device and one choice of dtypes. Training has two more, the forward entry
and the backward entry.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from shapescript.runtime import _core
from shapescript.runtime.call.nans import detects_anomalies
from shapescript.runtime.call.reports import ReportServer, is_report
from shapescript.runtime.errors import Json
from shapescript.runtime.profiling import perf
from shapescript.runtime.profiling.observer import EntryObserver
from shapescript.runtime.profiling.records import EntryName
from shapescript.runtime.ssx.compiled import Compiled, Training
from shapescript.runtime.ssx.encoding import encode
from shapescript.runtime.ssx.entry_specs import BackwardSpec, ExternCall, SiteSpec
from shapescript.runtime.ssx.specs import FunctionSpec, with_first_axis

if TYPE_CHECKING:
    from shapescript.runtime.cuda.gpu import Assembler

_CORE_INTERFACE = 4
if getattr(_core, "INTERFACE", 1) != _CORE_INTERFACE:
    raise ImportError(f"{_core.__file__} was built from another version of runtime/core; build the core again")

# Gives a function's code, for its dtype variables' dtypes and a device. Only code for training can be missing.
Provider = Callable[[tuple[str, ...], str, Training | None], Compiled | None]
# Takes the leaves of a call. Unless they are exactly right, it does nothing and gives `NotImplemented`. Otherwise it
# gives a single result, or a tuple of any other number of them.
Run = Callable[[tuple[Any, ...]], Any]
# Takes the number of an extern's call and the values passed. Gives the values to receive, and what keeps them alive.
ExternServer = Callable[[int, Sequence[int]], tuple[list[int], object]]

# A `fork` waits for a compilation on another thread, which the child could never finish.
_loading = threading.RLock()
os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def supported_cpus() -> list[str]:
    """The CPU variants that this machine can run, the best first."""
    return list(_core.supported_cpus())


class Variant(NamedTuple):
    """What an entry is made for."""

    device: str  # PyTorch's name for one, or "numpy"
    dtypes: tuple[str, ...]
    training: Training | None = None
    nan_checks: bool = False


@dataclass(frozen=True, eq=False)
class Entry:
    run: Run
    variant: Variant
    code: Compiled
    backward: BackwardSpec | None  # Only a backward entry has this.
    architecture: str  # of the code that runs, as tunings name it
    tune: Callable[[list[tuple[list[int], list[int]]]], None]  # takes each tuning's sizes and picks


def _fail(sites: Sequence[SiteSpec], number: int, values: Sequence[int]) -> NoReturn:
    sites[number].fail_with_bits(values)


def _serve_extern(*arguments: Any) -> tuple[list[int], object]:
    from shapescript.runtime.call import externs  # It imports PyTorch, which a call that reaches no extern must not.

    return externs.call_from_core(*arguments)


class Entries:
    """The entries of one function. If they are `interpreted`, they run the CUDA kernels on CPU memory."""

    has_memory = True

    def __init__(
        self, spec: FunctionSpec, provider: Provider, value_checks: bool, interpreted: bool, assemble: Assembler | None
    ) -> None:
        self.spec, self.provider, self._value_checks = spec, provider, value_checks
        self.interpreted, self._assemble = interpreted, assemble
        self.sources: Mapping[str, str] = {}  # the text of each file, for a profiler
        # Gives code that finds the first NaN. Only a `.ss` file has this.
        self.nan_provider: Provider | None = None
        self._loaded: dict[Variant, Entry | None] = {}

    def get(self, variant: Variant) -> Entry | None:
        """Loads the entry if this is its first use, and compiles it if need be."""
        if variant not in self._loaded:
            with _loading:
                if variant not in self._loaded:
                    self._loaded[variant] = self._load(variant)
        return self._loaded[variant]

    def wants_nan_checks(self) -> bool:
        """Whether a call that is made now should take the code of `nan_provider`, in the place of its usual code."""
        return detects_anomalies() and self.nan_provider is not None

    def loaded(self) -> list[Entry]:
        return [entry for entry in self._loaded.values() if entry]

    def target(self, device: str) -> str:
        """The target whose code runs on a device."""
        return "cuda" if self.interpreted or device.startswith("cuda") else "cpu"

    def launcher(self, device: str, code: Compiled, fail: Callable[..., NoReturn]) -> tuple[Any, str | None]:
        """Gives what launches the CUDA kernels, if there are any, and the GPU architecture whose code it runs."""
        if self.interpreted:
            from shapescript.runtime.cuda.interpreter import Interpreter

            return Interpreter(code.kernels, fail), None
        if self.target(device) == "cpu":
            return None, None
        from shapescript.runtime.cuda import gpu

        card = gpu.card_of(device)
        kernels = gpu.Kernels(code.kernels, card, self._assemble, self.spec.where)
        return _core.Gpu(card.driver, card.ordinal, kernels, fail), kernels.architecture

    def extern_server(self, device: str, externs: Sequence[Json], launcher: Any) -> ExternServer:
        copy = launcher.copy if isinstance(launcher, _core.Gpu) else ctypes.memmove
        calls = {i: ExternCall.read(described) for i, described in enumerate(externs) if not is_report(described)}
        reports = ReportServer(device, copy)

        def serve(number: int, values: Sequence[int]) -> tuple[list[int], object]:
            if number in calls:
                return _serve_extern(calls[number], device.replace("numpy", "cpu"), copy, values)
            return reports.serve(externs[number], values), None

        return serve

    def _signature(self, variant: Variant, backward: BackwardSpec | None) -> list[int]:
        spec, dtypes = self.spec, dict(zip(self.spec.variables, variant.dtypes, strict=True))
        if backward:  # It writes to no argument, and gives gradients with one axis in the place of `...`.
            arguments = [*(p.spec for p in spec.arguments), *backward.arguments]
            batches = [x.leaves for x in variant.training.transforms if x.name == "batch"] if variant.training else []
            for name, batched in zip(backward.generics[len(spec.generics) :], batches, strict=False):
                arguments = with_first_axis(arguments, batched, name)
            return encode([(each, False) for each in arguments], backward.generics, dtypes, ())
        written = [(p.spec, p.is_mutable and self.has_memory) for p in spec.arguments]
        return encode(written, spec.generics, dtypes, spec.results)

    def _load(self, variant: Variant) -> Entry | None:
        provider = self.nan_provider if variant.nan_checks and self.nan_provider else self.provider
        code = provider(variant.dtypes, self.target(variant.device), variant.training)
        if code is None:
            return None
        cpu = next(name for name in supported_cpus() if name in code.libraries)
        fail = functools.partial(_fail, list(map(SiteSpec.read, code.sites)))
        launcher, gpu = self.launcher(variant.device, code, fail)
        serve = self.extern_server(variant.device, code.externs, launcher)
        backward = BackwardSpec.read(code.gradient) if code.gradient else None
        signature = self._signature(variant, backward)
        role = variant.training.role if variant.training else "inference"
        name = EntryName(self.spec.name, role, variant.device.replace("numpy", "cpu"))
        observer = EntryObserver(name, self.spec.where, code.workloads, self.sources, isinstance(launcher, _core.Gpu))
        library, path = code.libraries[cpu], perf.file_for(code.libraries[cpu])
        entry = _core.Entry(
            library, signature, self._value_checks, fail, serve, launcher, variant.device, observer, path
        )
        entry.tune(code.picks_for(gpu or cpu))
        return Entry(entry.run, variant, code, backward, gpu or cpu, entry.tune)


def results_of(returned: Any) -> tuple[Any, ...]:
    """Takes what a `Run` gives."""
    return returned if type(returned) is tuple else (returned,)
