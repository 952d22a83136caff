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


def training_entries(function: Definition, dtypes: tuple[str, ...]) -> list[Training]:
    """The forward and the backward entry that give every gradient, if the function has any."""
    spec = read_function(describe_function(function, tuple(DTYPES[name] for name in dtypes)))
    wanted = tuple(range(sum(len(leaves_of(p.spec)) for p in spec.parameters)))
    given = tuple(i for i, x in enumerate(spec.results) if isinstance(x, TensorSpec) and DTYPES[x.dtype].is_float)
    return [Training(wanted), Training(wanted, given)] if given else []


def _entries(function: Definition, dtypes: tuple[str, ...], targets: Targets) -> list[Training | None]:
    """None is the entry for inference. Those for training give every gradient, as any may be needed later."""
    return [None, *(training_entries(function, dtypes) if targets.gradients else ())]


def emit(module: Module, stage: str, targets: Targets) -> str:
    shown = [
        (f, dtypes, training)
        for f in dict.fromkeys(module.functions.values())
        for dtypes in instances(f, module.program.defines)
        for training in _entries(f, dtypes, targets)
    ]
    device = "cuda" if stage in ("triton", "ptx") else targets.devices[0]
    return compiler.show_stage(stage, shown, device, targets.cpus[-1], targets.gpus[-1])


_job: tuple[Module, Targets, Json]  # Workers inherit it by `fork`, as a checked program does not pickle.


def _compile(task: tuple[str, tuple[str, ...], str, Training | None]) -> tuple[Compiled, int]:
    (module, targets, interface), (name, dtypes, device, training) = _job, task
    cpus = targets.cpus if device == "cpu" else targets.cpus[:1]
    found = tunings.find(interface, (entry_name(name, training), dtypes, device))
    code, kernels = compiler.compile_function(module.functions[name], dtypes, device, cpus, training, bool(found))
    return tunings.attached(code, found), kernels


def build(
    module: Module, targets: Targets, checks: Checks, output: Path, show: Callable[[str], None] = lambda step: None
) -> list[str]:
    """Writes the `.ssx` file, and gives a line about each function. `show` is told of each step."""
    global _job
    _job = module, targets, (interface := describe_module(module))
    functions = [
        (name, dtypes) for name, f in module.functions.items() for dtypes in instances(f, module.program.defines)
    ]
    tasks = [
        (name, dtypes, device, training)
        for name, dtypes in functions
        for training in _entries(module.functions[name], dtypes, targets)
        for device in targets.devices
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
    artifact.write(artifact.Artifact(interface | {"devices": list(targets.devices)}, checks, code), output)

    def line(name: str, dtypes: tuple[str, ...]) -> str:
        counts = [f"{count(results[name, dtypes, device][1], 'kernel')} on {device}" for device in targets.devices]
        for i, device in enumerate(targets.devices):
            if tuned := dict.fromkeys(found["architecture"] for found in results[name, dtypes, device][0].tunings):
                counts[i] += f" (tuned for {' and '.join(tuned)})"
            if backward := results.get((entry_name(name, Training((), ())), dtypes, device)):
                counts[i] += f" ({backward[1]} backward)"
        return f"{show_signature(module.functions[name], tuple(DTYPES[d] for d in dtypes))}: {', '.join(counts)}"

    return [line(*instance) for instance in functions]
