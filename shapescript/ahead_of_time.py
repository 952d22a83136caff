"""What `ssc` does once it has read its options and checked the file."""

from __future__ import annotations

import itertools
import multiprocessing
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from shapescript import compiler
from shapescript.dialect.types import DTYPES
from shapescript.frontend.diagnostics import count
from shapescript.frontend.functions import Definition
from shapescript.frontend.interface import describe_module, show_signature
from shapescript.frontend.program import DefineError, Module, parse_dtype
from shapescript.runtime import artifact
from shapescript.runtime.compiled import Compiled
from shapescript.runtime.settings import Checks


@dataclass(frozen=True)
class Targets:
    devices: Sequence[str]
    cpus: Sequence[str]  # the plainest first
    gpus: Sequence[str]


def _instances(function: Definition, defines: Mapping[str, object]) -> list[tuple[str, ...]]:
    choices = []
    for name, admitted in function.variables.items():
        asked = [parse_dtype(name, text) for text in str(defines[name]).split(",")] if name in defines else admitted[:1]
        # Several functions may share the name `T`, and each takes the dtypes that it admits.
        choices.append([str(dtype) for dtype in dict.fromkeys(asked) if dtype in admitted])
        if not choices[-1]:
            raise DefineError(f"`{name}` of `{function.name}` must be among {', '.join(map(str, admitted))}")
    return list(itertools.product(*choices))


def emit(module: Module, stage: str, targets: Targets) -> str:
    functions = dict.fromkeys(module.functions.values())
    instances = [(f, dtypes) for f in functions for dtypes in _instances(f, module.program.defines)]
    device = "cuda" if stage in ("triton", "ptx") else targets.devices[0]
    return compiler.show_stage(stage, instances, device, targets.cpus[-1], targets.gpus[-1])


_job: tuple[Module, Targets]  # Workers inherit it by `fork`, as a checked program does not pickle.


def _compile(key: artifact.Key) -> tuple[Compiled, int]:
    (module, targets), (name, dtypes, device) = _job, key
    return compiler.compile_and_count(
        module.functions[name], dtypes, device, targets.cpus if device == "cpu" else targets.cpus[:1]
    )


def build(module: Module, targets: Targets, checks: Checks, output: Path) -> list[str]:
    """Writes the `.ssx` file, and gives a line about each function."""
    global _job
    _job = module, targets
    instances = [
        (name, dtypes) for name, f in module.functions.items() for dtypes in _instances(f, module.program.defines)
    ]
    keys = [(name, dtypes, device) for name, dtypes in instances for device in targets.devices]
    with ProcessPoolExecutor(max(min(len(keys), os.cpu_count() or 1), 1), multiprocessing.get_context("fork")) as pool:
        results = dict(zip(keys, pool.map(_compile, keys), strict=True))
    code = compiler.with_cubins({key: compiled for key, (compiled, _) in results.items()}, targets.gpus)
    artifact.write(
        artifact.Artifact(describe_module(module) | {"devices": list(targets.devices)}, checks, code), output
    )

    def line(name: str, dtypes: tuple[str, ...]) -> str:
        counts = [f"{count(results[name, dtypes, device][1], 'kernel')} on {device}" for device in targets.devices]
        return f"{show_signature(module.functions[name], tuple(DTYPES[d] for d in dtypes))}: {', '.join(counts)}"

    return [line(*instance) for instance in instances]
