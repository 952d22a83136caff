"""The public functions. Importing this loads neither PyTorch nor MLIR."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shapescript.runtime.settings import Checks

if TYPE_CHECKING:
    from shapescript.runtime.profiling.profile import Profile

_BACKENDS = ("native", "torch", "cuda-interpreter")


def _check_backend(backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"`backend` must be one of {', '.join(map(repr, _BACKENDS))}, not {backend!r}")


def load(
    path: str | os.PathLike[str],
    define: Mapping[str, object] | None = None,
    *,
    checks: str | None = None,
    value_checks: str | None = None,
    backend: str = "native",
    nan_checks: bool = False,
) -> ModuleType:
    """Opens a `.ss` file, whose functions compile at their first call, or a `.ssx` file from `ssc`.

    `define` overrides dims and dtypes. `checks` and `value_checks` are "always", "debug" or "off";
    left out, they are "always" and "debug", or what a `.ssx` was built with. With `nan_checks`, a call raises
    `FloatingPointError` at the first operation that makes a NaN.
    """
    from shapescript import modules

    _check_backend(backend)
    file = Path(path).absolute()
    module = ModuleType(file.stem)
    module.__file__ = str(file)
    if file.suffix != ".ssx":
        return modules.fill_from_source(
            module, file, define, Checks(checks or "always", value_checks or "debug"), backend, nan_checks=nan_checks
        )
    if define or nan_checks or backend == "torch":
        option = "`define`" if define else "`nan_checks`" if nan_checks else "the torch backend"
        raise ValueError(f"{file} is already compiled, so {option} needs its `.ss` file")
    return modules.fill_from_artifact(module, file, checks, value_checks, backend)


def compile(
    source: str,
    name: str = "model",
    define: Mapping[str, object] | None = None,
    *,
    checks: str = "always",
    value_checks: str = "debug",
    backend: str = "native",
    nan_checks: bool = False,
) -> ModuleType:
    """Like `load`, for the text of a file called `name`.ss in the current folder."""
    from shapescript import modules
    from shapescript.frontend.source import Source

    _check_backend(backend)
    if not isinstance(source, str):
        raise TypeError(f"`compile` takes source text, not {type(source).__name__}; `load` takes a path")
    return modules.fill_from_source(
        ModuleType(name),
        Source(f"{name}.ss", source),
        define,
        Checks(checks, value_checks),
        backend,
        nan_checks=nan_checks,
    )


class _Importer:
    """Finds `.ss` files. It comes last, so a Python module of the same name wins."""

    def __init__(self, checks: Checks, backend: str) -> None:
        self.checks, self.backend = checks, backend

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        for folder in sys.path if path is None else path:
            file = Path(folder, f"{name.rpartition('.')[2]}.ss").absolute()
            if os.path.isfile(file):
                return importlib.util.spec_from_file_location(name, file, loader=self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from shapescript import modules

        modules.fill_from_source(module, Path(str(module.__file__)), None, self.checks, self.backend)


def install(checks: str = "always", value_checks: str = "debug", backend: str = "native") -> None:
    """Lets `import spotter` find `spotter.ss`. Calling it again changes the settings for later imports."""
    _check_backend(backend)
    importer = _Importer(Checks(checks, value_checks), backend)
    sys.meta_path[:] = [*(finder for finder in sys.meta_path if not isinstance(finder, _Importer)), importer]


def synchronize() -> None:
    """Waits for the GPUs that compiled code has used, and raises the error of a value check that has failed there.

    On the CPU and under the interpreter, a call raises its own errors before it returns.
    """
    from shapescript.runtime import _core

    _core.synchronize()


def profile(repeats: int = 1) -> Profile:
    """In `with shapescript.profile() as p:`, records the kernels of every call. Afterwards `print(p)` lists them.

    If the block makes the same calls `repeats` times, the figures are for one time.
    """
    from shapescript.runtime.profiling.profile import Profile

    return Profile(repeats)


def manual_seed(seed: int) -> None:
    """Seeds the random numbers of calls on NumPy's arrays. Calls on tensors follow `torch.manual_seed` instead."""
    from shapescript.runtime.call import seeds

    seeds.manual_seed(seed)


def to_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, of JAX arrays and pytrees. It works under `jax.jit`, `jax.grad` and `jax.vmap`.

    If it draws random numbers, it takes a `key` as one more argument. If it has `mut` parameters, it gives their new
    values after its result.
    """
    from shapescript.runtime.call.function import BaseFunction

    if not isinstance(function, BaseFunction):
        raise TypeError(f"`to_jax` takes a function of a `.ss` file, not {type(function).__name__}")
    if function._source is None:
        raise ValueError(f"`to_jax` needs the source of `{function.__name__}`, so load its `.ss` file")
    if importlib.util.find_spec("jax") is None:
        raise ModuleNotFoundError("`to_jax` needs JAX; install ShapeScript with its extra `jax`", name="jax")
    from shapescript.for_jax.function import JaxFunction

    checked, value_checks = function._source
    return JaxFunction(function._spec, checked(), value_checks)


def init_weights(struct: object, make: Callable[[str, tuple[int, ...]], Any]) -> Any:
    """A `torch.nn.Module` with the struct's fields. `make(key, shape)` gives each one's value."""
    from shapescript.runtime import weights

    return weights.init_weights(struct, make)


def save_weights(path: str | os.PathLike[str], value: object, struct: object, metadata: object = None) -> None:
    """Checks `value` against the struct, and writes it as safetensors, whole or not at all. `metadata` is any JSON."""
    from shapescript.runtime import weights

    weights.save_weights(Path(path), value, struct, metadata)


def load_weights(
    path: str | os.PathLike[str],
    struct: object,
    device: object = "cpu",
    *,
    keys: Callable[[str], str] | Mapping[str, str] | None = None,
) -> Any:
    """A `torch.nn.Module` with the struct's fields, from safetensors, `torch.save`, an index of shards or a folder.

    `keys` maps the struct's dotted keys to the file's. A prefix that they all have there is found, and keys that the
    struct lacks are ignored.
    """
    from shapescript.runtime import weights

    return weights.load_weights(Path(path), struct, device, keys)


def quantize(value: object, struct: object) -> Any:
    """A `torch.nn.Module` for a struct with layers from `std.q8` or `std.q4`, made from float weights with its keys."""
    from shapescript.runtime.weights import quantization

    return quantization.quantize(value, struct)


def freeze(value: Any) -> Any:
    """Copies a tensor or a struct into weights that cannot change, to be passed in its place.

    On a CPU, work on frozen weights alone, such as packing them for a product, is then done only once.
    """
    from shapescript.runtime import freezing

    return freezing.freeze(value)


def load_metadata(path: str | os.PathLike[str]) -> Any:
    """The metadata that `save_weights` was given. For another writer's file, its table of strings."""
    from shapescript.runtime import weights

    return weights.load_metadata(Path(path))
