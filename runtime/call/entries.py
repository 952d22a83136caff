"""Loads a function's compiled code into the C++ core."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from shapescript.runtime import _core, errors
from shapescript.runtime.abi import as_float
from shapescript.runtime.call.checker import BLOCK
from shapescript.runtime.errors import Json
from shapescript.runtime.ssx.compiled import Compiled, Training

if TYPE_CHECKING:
    from shapescript.runtime.cuda.gpu import Assembler

# Gives a function's code, for its dtype variables' dtypes and a device. Only code for training can be missing.
Provider = Callable[[tuple[str, ...], str, Training | None], Compiled | None]
# Gives one result or a tuple of any other number, or `NotImplemented` unless the arguments are exactly right.
Run = Callable[[tuple[Any, ...]], Any]
_BLOCK_AXIS = {"value": [[BLOCK]], "solves": [BLOCK, 1, 0]}

# A `fork` waits for a compilation on another thread, which the child could never finish.
_loading = threading.RLock()
os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def supported_cpus() -> list[str]:
    return list(_core.supported_cpus())


class Variant(NamedTuple):
    """What an entry is made for. It trusts that lists have these lengths."""

    device: str  # PyTorch's name for one, or "numpy"
    dtypes: tuple[str, ...]
    lengths: tuple[int, ...]
    training: Training | None = None


@dataclass(frozen=True)
class Entry:
    run: Run
    code: Compiled
    architecture: str  # of the code that runs, as tunings name it
    tune: Callable[[list[tuple[list[int], list[int]]]], None]  # takes each tuning's sizes and picks


def _fail(sites: Sequence[Json], number: int, values: Sequence[int]) -> NoReturn:
    site = sites[number]
    if "found" not in site:
        errors.fail(site, values)
    convert = as_float if site["found"] == "f64" else int
    errors.fail(site, values[2:], (convert(values[0]), convert(values[1])))


def _call_extern(*arguments: Any) -> tuple[list[int], object]:
    from shapescript.runtime.call import externs

    return externs.call_from_core(*arguments)


class Entries:
    """One function's. With `interpreted`, they run the CUDA kernels on CPU memory."""

    def __init__(
        self, described: Json, provider: Provider, value_checks: bool, interpreted: bool, assemble: Assembler | None
    ) -> None:
        self._described, self.provider, self._value_checks = described, provider, value_checks
        self.interpreted, self._assemble = interpreted, assemble
        self._loaded: dict[Variant, Entry | None] = {}

    def get(self, variant: Variant, types: Sequence[Json]) -> Entry | None:
        """`types` are those of the arguments' leaves."""
        if variant not in self._loaded:
            with _loading:
                if variant not in self._loaded:
                    self._loaded[variant] = self._load(variant, types)
        return self._loaded[variant]

    def loaded(self) -> dict[Variant, Entry]:
        return {variant: entry for variant, entry in self._loaded.items() if entry}

    def target(self, device: str) -> str:
        """Whose code runs on a device."""
        return "cuda" if self.interpreted or device.startswith("cuda") else "cpu"

    def launcher(self, device: str, code: Compiled, fail: Callable[..., NoReturn]) -> tuple[Any, str | None]:
        """Also gives the GPU architecture whose code it runs."""
        if self.interpreted:
            from shapescript.runtime.cuda.interpreter import Interpreter

            return Interpreter(code.kernels, fail), None
        if self.target(device) == "cpu":
            return None, None
        from shapescript.runtime.cuda import gpu

        card = gpu.card_of(device)
        kernels = gpu.Kernels(code.kernels, card, self._assemble, self._described["where"])
        return _core.Gpu(card.driver, card.ordinal, kernels, fail), kernels.architecture

    def caller(self, device: str, code: Compiled, launcher: Any) -> Callable[..., tuple[list[int], object]]:
        """What calls the code's externs."""
        copy = launcher.copy if isinstance(launcher, _core.Gpu) else ctypes.memmove
        return functools.partial(_call_extern, code.externs, device.replace("numpy", "cpu"), copy)

    def _load(self, variant: Variant, types: Sequence[Json]) -> Entry | None:
        code = self.provider(variant.dtypes, self.target(variant.device), variant.training)
        if code is None:
            return None
        cpu = next(name for name in supported_cpus() if name in code.libraries)
        fail = functools.partial(_fail, code.sites)
        launcher, gpu = self.launcher(variant.device, code, fail)
        dtypes = dict(zip(self._described["variables"], variant.dtypes, strict=True))
        leaves = [
            type_
            | {"dtype": dtypes.get(type_.get("variable", ""), type_["dtype"])}
            | {"axes": [_BLOCK_AXIS if axis == BLOCK else axis for axis in type_["axes"]]}
            if type_["kind"] == "tensor"
            else type_
            for type_ in (*types, *code.gradient.get("arguments", ()))
        ]
        generics = (code.gradient or self._described)["generics"]
        library, call = code.libraries[cpu], self.caller(variant.device, code, launcher)
        entry = _core.Entry(library, leaves, generics, self._value_checks, fail, call, launcher, variant.device)
        entry.tune(
            [(found["sizes"], found["picks"]) for found in code.tunings if found["architecture"] == (gpu or cpu)]
        )
        return Entry(entry.run, code, gpu or cpu, entry.tune)


def results_of(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple) else [returned]
