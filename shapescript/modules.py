"""Fills a Python module with a program's functions, on one backend."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shapescript.runtime import artifact, errors
from shapescript.runtime.compiled import Compiled, CudaKernel, DeviceCode
from shapescript.runtime.errors import ArtifactError, Json
from shapescript.runtime.function import attributes
from shapescript.runtime.native import NativeFunction, supported_cpus
from shapescript.runtime.settings import Checks

if TYPE_CHECKING:
    from shapescript.frontend.source import Source
    from shapescript.runtime.abi import TritonKernel
    from shapescript.runtime.cuda import Assembler


def _fill(
    module: ModuleType,
    interface: Json,
    provide: Callable[[str, tuple[str, ...], str], Compiled],
    checks: Checks,
    backend: str,
    assemble: Assembler | None = None,
) -> ModuleType:
    errors.register_sources(interface["sources"])
    vars(module).update(attributes(interface))
    for name, described in interface["functions"].items():
        provider = functools.partial(provide, name)
        vars(module)[name] = NativeFunction(
            described, interface["devices"], provider, checks.values, backend == "cuda-interpreter", assemble
        )
    return module


def _assemble(kernel: TritonKernel, architecture: str) -> DeviceCode | None:
    """A plan is compiled for the GPU only once a call wants it."""
    from shapescript import cache

    def build() -> Compiled:
        from shapescript.lowering.cuda.cubins import compile_kernel

        cubin = compile_kernel(kernel, architecture)
        return Compiled({}, [], [], [CudaKernel(kernel, {architecture: DeviceCode(**vars(cubin))} if cubin else {})])

    stored = cache.remember(vars(kernel), ("kernel", (), architecture), build)
    return stored.kernels[0].architectures.get(architecture)


def fill_from_source(
    module: ModuleType, source: Source | Path, define: Mapping[str, object] | None, checks: Checks, backend: str
) -> ModuleType:
    from shapescript import cache
    from shapescript.frontend import program, to_torch
    from shapescript.frontend.interface import describe_module

    checked = program.check(source, define)
    for warning in checked.diagnostics:
        warnings.warn(f"\n{warning}", stacklevel=3)
    interface = describe_module(checked.main)
    if backend == "torch":
        namespace: dict[str, Any] = {}
        exec(
            compile(to_torch.write(checked.main, **vars(checks)), f"<{module.__name__} as PyTorch>", "exec"), namespace
        )
        vars(module).update({name: namespace["__getattr__"](name) for name in namespace["__all__"]})
        return module

    def provide(name: str, dtypes: tuple[str, ...], device: str) -> Compiled:
        def build() -> Compiled:
            from shapescript.compiler import compile_function

            return compile_function(checked.main.functions[name], dtypes, device, [cpu])

        cpu, overrides = supported_cpus()[0], {key: str(value) for key, value in checked.defines.items()}
        return cache.remember([interface["sources"], overrides, cpu], (name, dtypes, device), build)

    return _fill(module, interface, provide, checks, backend, _assemble)


def fill_from_artifact(
    module: ModuleType, path: Path, checks: str | None, value_checks: str | None, backend: str
) -> ModuleType:
    stored = artifact.read(path)

    def provide(name: str, dtypes: tuple[str, ...], device: str) -> Compiled:
        if (name, dtypes, device) not in stored.code:
            variables = zip(stored.interface["functions"][name]["variables"], dtypes, strict=True)
            options = f"--target {device}" + "".join(f" -D {variable}={dtype}" for variable, dtype in variables)
            raise ArtifactError(f"{path} has no code for this call of `{name}`; build it with `ssc {options}`")
        return stored.code[name, dtypes, device]

    return _fill(
        module,
        stored.interface,
        provide,
        Checks(checks or stored.checks.checks, value_checks or stored.checks.value_checks),
        backend,
    )
