"""Fills a Python module with a program's functions, on one backend."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shapescript.runtime import errors
from shapescript.runtime.call.attributes import attribute, attribute_kind
from shapescript.runtime.call.entries import Entries, supported_cpus
from shapescript.runtime.call.executable import Executable
from shapescript.runtime.call.function import BaseFunction
from shapescript.runtime.call.libraries import has_torch
from shapescript.runtime.errors import ArtifactError, Json
from shapescript.runtime.native import NativeFunction
from shapescript.runtime.settings import Checks
from shapescript.runtime.ssx import artifact
from shapescript.runtime.ssx.compiled import Compiled, CudaKernel, Training, entry_name
from shapescript.runtime.ssx.specs import read_function

if TYPE_CHECKING:
    from shapescript.frontend.source import Source
    from shapescript.runtime.abi import DeviceCode, TritonKernel
    from shapescript.runtime.cuda.gpu import Assembler

# Opens a module again, in another process.
Reopen = Callable[[], ModuleType]
_unpickled: dict[str, ModuleType] = {}


def _digest(interface: Json, *options: object) -> str:
    """Identifies a module in pickles and exported programs. It is the same wherever the files lie."""
    sources = [(os.path.basename(path), text) for path, text in interface["sources"].items()]
    types = [[[p["type"] for p in f["parameters"]], f["result"]] for f in interface["functions"].values()]
    values = {name: value for name, value in interface["values"].items() if attribute_kind(value) != "struct"}
    return hashlib.sha256(json.dumps([sources, types, values, *options]).encode()).hexdigest()[:16]


def _reopen(fill: Callable[..., ModuleType], name: str, *arguments: Any) -> ModuleType:
    return fill(ModuleType(name), *arguments)


def _unpickle(reopen: Reopen, digest: str, name: str) -> BaseFunction:
    """A pickled function is a call of this, which opens its module again and checks that it is unchanged."""
    module = _unpickled.get(digest) or reopen()
    function = getattr(module, name, None)
    if not isinstance(function, BaseFunction) or function._digest != digest:
        raise ArtifactError(f"the module `{module.__name__}` has changed since its function `{name}` was pickled")
    _unpickled[digest] = module
    return function


def _make_picklable(module: ModuleType, interface: Json, reopen: Reopen, digest: str) -> ModuleType:
    for name in interface["functions"]:
        function = vars(module)[name]
        function._digest, function._reduced = digest, (_unpickle, (reopen, digest, name))
    return module


def _keep_source(module: ModuleType, interface: Json, checked: Callable[[], object], checks: Checks) -> None:
    """`to_jax` compiles a function again from its source."""
    for name in interface["functions"]:
        vars(module)[name]._source = checked, checks.values


def _fill(
    module: ModuleType,
    interface: Json,
    provide: Callable[[str, tuple[str, ...], str, Training | None], Compiled | None],
    checks: Checks,
    backend: str,
    digest: str,
    assembler: Assembler | None = None,
) -> None:
    errors.register_sources(interface["sources"])
    values = interface["values"]

    def dtype(name: str) -> Any:
        if name not in values:
            raise AttributeError(f"{interface['path']} has no `{name}`")
        return attribute(values[name])

    vars(module).update(
        {name: attribute(v) for name, v in values.items() if has_torch() or attribute_kind(v) != "dtype"}
    )
    vars(module)["__getattr__"] = dtype  # A dtype is PyTorch's, which is imported only if one is asked for.
    for name, described in interface["functions"].items():
        provider = functools.partial(provide, name)
        entries = Entries(read_function(described), provider, checks.values, backend == "cuda-interpreter", assembler)
        entries.sources = interface["sources"]
        vars(module)[name] = NativeFunction(Executable(entries, interface["devices"], f"{name}#{digest}"))


@contextlib.contextmanager
def _needing_the_compiler() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        problem = (
            f"compiling a .ss file needs `{error.name}`; install ShapeScript with its dependencies, or load a .ssx"
        )
        raise ModuleNotFoundError(problem, name=error.name) from None


def assemble(kernel: TritonKernel, architecture: str) -> DeviceCode | None:
    """Compiles a Triton kernel for a GPU, or finds it in the cache. This happens only once a call wants the kernel."""
    from shapescript import cache

    def build() -> Compiled:
        from shapescript.lowering.cuda.cubins import compile_kernel

        cubin = compile_kernel(kernel, architecture)
        return Compiled({}, [], [], [CudaKernel(kernel, {architecture: cubin} if cubin else {})])

    stored = cache.remember(vars(kernel), ("kernel", (), architecture), build)
    return stored.kernels[0].architectures.get(architecture)


@_needing_the_compiler()
def fill_from_source(
    module: ModuleType,
    source: Source | Path,
    define: Mapping[str, object] | None,
    checks: Checks,
    backend: str,
    is_tunable: bool = False,
    nan_checks: bool = False,
) -> ModuleType:
    """Checks a `.ss` file now. Each function is compiled, or found in the cache, at its first call."""
    from shapescript import cache, sources, tunings

    define = dict(define or {})
    interface, checked = sources.open_program(source, define)
    overrides = {key: str(value) for key, value in define.items()}
    digest = _digest(interface, overrides, vars(checks), backend, *["nan_checks"] * nan_checks)
    settings = checks, backend, *[False, True] * nan_checks
    reopen = functools.partial(_reopen, fill_from_source, module.__name__, source, define, *settings)
    if backend == "torch":
        if nan_checks:
            raise ValueError("`nan_checks` watches compiled code, so it does not work with the torch backend")
        from shapescript.frontend.emit import to_torch

        namespace: dict[str, Any] = {}
        exec(compile(to_torch.write(checked(), **vars(checks)), f"<{module.__name__} as PyTorch>", "exec"), namespace)
        vars(module).update({name: namespace["__getattr__"](name) for name in namespace["__all__"]})
        _keep_source(module, interface, checked, checks)
        return _make_picklable(module, interface, reopen, digest)

    def provide(
        name: str, dtypes: tuple[str, ...], device: str, training: Training | None, nan_checks: bool = nan_checks
    ) -> Compiled:
        @_needing_the_compiler()
        def build() -> Compiled:
            from shapescript.compiler import compile_function

            function = checked().functions[name]
            return compile_function(function, dtypes, device, [cpu], training, has_choices, nan_checks=nan_checks)[0]

        cpu, key = supported_cpus()[0], (entry_name(name, training), dtypes, device)
        found = [] if nan_checks else tunings.find(interface, key)  # The checks change what is fused.
        has_choices = bool(found) or is_tunable
        inputs = [interface["sources"], overrides, cpu, training and vars(training), has_choices, nan_checks]
        return tunings.attached(cache.remember(inputs, key, build), found)

    _fill(module, interface, provide, checks, backend, digest, assemble)
    for name in () if nan_checks else interface["functions"]:
        vars(module)[name]._executable.entries.nan_provider = functools.partial(provide, name, nan_checks=True)
    _keep_source(module, interface, checked, checks)
    return _make_picklable(module, interface, reopen, digest)


def fill_from_artifact(
    module: ModuleType, path: Path, checks: str | None, value_checks: str | None, backend: str
) -> ModuleType:
    """Opens a `.ssx` file. A setting that is None is the one that the file was built with."""
    stored = artifact.read(path)

    def provide(name: str, dtypes: tuple[str, ...], device: str, training: Training | None) -> Compiled | None:
        if (name, dtypes, device) not in stored.code:
            variables = zip(stored.interface["functions"][name]["variables"], dtypes, strict=True)
            options = f"--target {device}" + "".join(f" -D {variable}={dtype}" for variable, dtype in variables)
            raise ArtifactError(f"{path} has no code for this call of `{name}`; build it with `ssc {options}`")
        return stored.code.get((entry_name(name, training), dtypes, device))

    settings = Checks(checks or stored.checks.checks, value_checks or stored.checks.value_checks)
    digest = _digest(stored.interface, sorted(stored.code), vars(settings), backend)
    _fill(module, stored.interface, provide, settings, backend, digest)
    reopen = functools.partial(_reopen, fill_from_artifact, module.__name__, path, checks, value_checks, backend)
    return _make_picklable(module, stored.interface, reopen, digest)
