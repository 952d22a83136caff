"""What `ssc` does once it has read its options and checked the file."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from shapescript import compiler, tunings
from shapescript.dialect.types import DTYPES
from shapescript.frontend.diagnostics import count
from shapescript.frontend.emit.interface import describe_function, describe_module, show_signature
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.program import Module
from shapescript.lowering.native.target import CPUS
from shapescript.runtime.errors import Json
from shapescript.runtime.settings import Checks
from shapescript.runtime.ssx import artifact
from shapescript.runtime.ssx.compiled import Compiled, Training, entry_name
from shapescript.runtime.ssx.specs import TensorSpec, leaves_of, read_function
from shapescript.samples import instances


@dataclass(frozen=True)
class Targets:
    devices: Sequence[str]
    cpus: Sequence[str]  # the plainest first
    gpus: Sequence[str]
    gradients: bool = False
    frozen: Sequence[str] = ()  # the names of parameters that calls may be given frozen


def training_entries(function: Definition, dtypes: tuple[str, ...]) -> list[Training]:
    """The forward and the backward entry that give every gradient, if the function has any."""
    spec = read_function(describe_function(function, tuple(DTYPES[name] for name in dtypes)))
    wanted = tuple(range(sum(len(leaves_of(p.spec)) for p in spec.parameters)))
    given = tuple(i for i, x in enumerate(spec.results) if isinstance(x, TensorSpec) and DTYPES[x.dtype].is_float)
    return [Training(wanted), Training(wanted, given)] if given else []


def _frozen_entries(function: Definition, dtypes: tuple[str, ...], names: Sequence[str]) -> list[Training]:
    spec = read_function(describe_function(function, tuple(DTYPES[name] for name in dtypes)))
    leaves = [(p, leaf) for p in spec.parameters for leaf in leaves_of(p.spec)]
    frozen = [
        i for i, (p, x) in enumerate(leaves) if p.name in names and not p.is_mutable and isinstance(x, TensorSpec)
    ]
    return [Training((), frozen=tuple(frozen))] if frozen else []


def _entries(function: Definition, dtypes: tuple[str, ...], targets: Targets, device: str) -> list[Training | None]:
    """None is the entry for inference. Those for training give every gradient, as any may be needed later."""
    frozen = _frozen_entries(function, dtypes, targets.frozen) if device == "cpu" and targets.frozen else []
    return [None, *frozen, *(training_entries(function, dtypes) if targets.gradients else ())]


def emit(module: Module, stage: str, targets: Targets) -> str:
    device = "cuda" if stage in ("triton", "ptx") else targets.devices[0]
    shown = [
        (f, dtypes, training)
        for f in dict.fromkeys(module.functions.values())
        for dtypes in instances(f, module.program.defines)
        for training in _entries(f, dtypes, targets, device)
    ]
    return compiler.show_stage(stage, shown, device, targets.cpus[-1], targets.gpus[-1])


@dataclass(frozen=True)
class Summary:
    """What `ssc` prints about a function, for one choice of its dtypes."""

    name: str
    signature: str
    kernels: Sequence[str]  # on each device

    def __str__(self) -> str:
        return f"{self.signature}: {', '.join(self.kernels)}"


@dataclass(frozen=True)
class CompiledModule:
    code: dict[artifact.Key, Compiled]
    summaries: list[Summary]


_job: tuple[Module, Targets, Json, bool]  # Workers inherit it by `fork`, as a checked program does not pickle.


def _compile(task: tuple[str, tuple[str, ...], str, Training | None]) -> tuple[Compiled, int]:
    (module, targets, interface, as_objects), (name, dtypes, device, training) = _job, task
    # For CUDA the CPU runs only the host program, so the plainest variant of each architecture will do.
    plainest = {CPUS[cpu].architecture: cpu for cpu in reversed(targets.cpus)}.values()
    cpus = [cpu for cpu in targets.cpus if device == "cpu" or cpu in plainest]
    found = tunings.find(interface, (entry_name(name, training), dtypes, device))
    function = module.functions[name]
    code, kernels = compiler.compile_function(function, dtypes, device, cpus, training, bool(found), as_objects)
    return tunings.attached(code, found), kernels


def compile_module(
    module: Module, targets: Targets, show: Callable[[str], None], as_objects: bool = False
) -> CompiledModule:
    """Compiles every function, on as many processes as there are cores. `show` is told of each step."""
    global _job
    _job = module, targets, describe_module(module), as_objects
    functions = [
        (name, dtypes) for name, f in module.functions.items() for dtypes in instances(f, module.program.defines)
    ]
    tasks = [
        (name, dtypes, device, training)
        for name, dtypes in functions
        for device in targets.devices
        for training in _entries(module.functions[name], dtypes, targets, device)
    ]
    keys = [(entry_name(name, training), dtypes, device) for name, dtypes, device, training in tasks]
    with ProcessPoolExecutor(max(min(len(keys), os.cpu_count() or 1), 1), multiprocessing.get_context("fork")) as pool:
        pending, results = pool.map(_compile, tasks), {}
        for number, key in enumerate(keys, 1):
            show(f"compiling {number} of {len(keys)}: {key[0]} for {key[2]}")
            results[key] = next(pending)
    if "cuda" in targets.devices:
        show("assembling CUDA kernels")
    code = compiler.with_cubins({key: compiled for key, (compiled, _) in results.items()}, targets.gpus)

    def kernels(name: str, dtypes: tuple[str, ...], device: str) -> str:
        compiled, number = results[name, dtypes, device]
        text = f"{count(number, 'kernel')} on {device}"
        if tuned := dict.fromkeys(found["architecture"] for found in compiled.tunings):
            text += f" (tuned for {' and '.join(tuned)})"
        if backward := results.get((entry_name(name, Training((), ())), dtypes, device)):
            text += f" ({backward[1]} backward)"
        return text

    def summary(name: str, dtypes: tuple[str, ...]) -> Summary:
        signature = show_signature(module.functions[name], tuple(DTYPES[d] for d in dtypes))
        return Summary(name, signature, [kernels(name, dtypes, device) for device in targets.devices])

    return CompiledModule(code, [summary(*instance) for instance in functions])


def build(
    module: Module, targets: Targets, checks: Checks, output: Path, show: Callable[[str], None] = lambda step: None
) -> list[str]:
    """Writes the `.ssx` file, and gives a line about each function."""
    compiled, interface = compile_module(module, targets, show), describe_module(module)
    artifact.write(artifact.Artifact(interface | {"devices": list(targets.devices)}, checks, compiled.code), output)
    return list(map(str, compiled.summaries))
