"""Functions that run compiled code, through the C++ core."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from shapescript.runtime import _core, errors
from shapescript.runtime.arguments import BLOCK, TORCH_DTYPES, Checker, evaluate
from shapescript.runtime.compiled import Compiled
from shapescript.runtime.errors import ArtifactError, DTypeError, Json
from shapescript.runtime.externs import call_extern
from shapescript.runtime.function import Function
from shapescript.runtime.values import Leaf, leaf_types

if TYPE_CHECKING:
    from shapescript.runtime.cuda import Assembler

# Gives a function's code, for its dtype variables' dtypes and a device.
Provider = Callable[[tuple[str, ...], str], Compiled]
Run = Callable[[tuple[Any, ...]], Any]
Copy = Callable[[int, int, int], object]  # like `memmove`
_BLOCK_AXIS = {"value": [[BLOCK]], "solves": [BLOCK, 1, 0]}


def supported_cpus() -> list[str]:
    return list(_core.supported_cpus())


def _as_float(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def _fail(sites: Sequence[Json], number: int, values: Sequence[int]) -> NoReturn:
    site = sites[number]
    if "found" not in site:
        errors.fail(site, values)
    convert = _as_float if site["found"] == "f64" else int
    errors.fail(site, values[2:], (convert(values[0]), convert(values[1])))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as the core takes it. It is copied only if it must be."""
    tensor = tensor.detach().as_subclass(torch.Tensor).resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def _from_slots(type_: Json, slots: Iterator[int], device: str, copy: Copy) -> Any:
    """A tensor is copied, because the extern may keep it or change it."""
    first = next(slots)
    if type_["kind"] != "tensor":
        return _as_float(first) if type_["kind"] == "float" else bool(first) if type_["kind"] == "bool" else first
    shape = [next(slots) for _ in type_["axes"]]
    tensor = torch.empty(shape, dtype=TORCH_DTYPES[type_["dtype"]], device=device)
    copy(tensor.data_ptr(), first, math.prod(shape) * tensor.element_size())
    return tensor


def _call_extern(
    externs: Sequence[Json], device: str, copy: Copy, number: int, values: Sequence[int]
) -> tuple[list[int], object]:
    described, slots = externs[number], iter(values)
    arguments = [
        _from_slots(leaf, slots, device, copy) for p in described["parameters"] for leaf in leaf_types(p["type"])
    ]
    sizes, results = call_extern(described, arguments, torch.device(device))
    kept = [_plain(value).clone() if isinstance(value, torch.Tensor) else value for value in results]
    bits = [
        x.data_ptr()
        if isinstance(x, torch.Tensor)
        else struct.unpack("q", struct.pack("d", x))[0]
        if isinstance(x, float)
        else int(x)
        for x in kept
    ]
    return sizes + bits, kept


class _NoGradient(torch.autograd.Function):
    """Ties a result to the inputs that need gradients, so that `backward` fails instead of leaving them out."""

    @staticmethod
    def forward(context: Any, name: str, result: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        context.function_name = name
        return result[0]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise NotImplementedError(
            f'`{context.function_name}` has no compiled gradient; to train, load it with backend="torch"'
        )


def _refuse(arguments: tuple[Any, ...]) -> Any:
    return NotImplemented


class NativeFunction(Function):
    """With `interpreted`, it runs the CUDA kernels on CPU tensors."""

    def __init__(
        self,
        described: Json,
        devices: Sequence[str],
        provider: Provider,
        value_checks: bool,
        interpreted: bool,
        assemble: Assembler | None = None,
    ) -> None:
        super().__init__(described, ["cpu"] if interpreted else devices)
        self._provider, self._value_checks, self._interpreted = provider, value_checks, interpreted
        self._assemble_kernel = assemble
        self._entries: dict[tuple[str, tuple[str, ...], tuple[int, ...]], Run] = {}
        self._lock = threading.RLock()
        # The core can take a call by itself unless something must be reshaped or written back.
        self._is_simple = BLOCK not in described["generics"] and not any("mutable" in p for p in self._parameters)
        self._is_flat = all(
            type_["kind"] not in ("struct", "list", "tuple") for type_ in (*self._types, described["result"])
        )
        self._direct: Run = _refuse  # takes the arguments as they come
        self._latest: Run = _refuse  # takes their leaves

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if not keywords and (result := self._direct(arguments)) is not NotImplemented:
            return result
        groups = self._flatten(arguments, keywords)
        if (result := self._latest(tuple([leaf.value for group in groups for leaf in group]))) is not NotImplemented:
            return self._assemble(result if isinstance(result, tuple) else [result])
        return self._checked_call(groups)

    def _load(self, device: str, dtypes: dict[str, str], leaves: Sequence[Leaf]) -> Run:
        code = self._provider(tuple(dtypes.values()), "cuda" if self._interpreted or device != "cpu" else "cpu")
        cpu = next((name for name in supported_cpus() if name in code.libraries), None)
        if cpu is None:
            problem = f"`{self._name}` was built for {', '.join(code.libraries)}, and this CPU runs {', '.join(supported_cpus())}"
            errors.raise_at(ArtifactError, self._described["where"], problem)
        fail = functools.partial(_fail, code.sites)
        launcher: object = None
        copy: Copy = ctypes.memmove
        if self._interpreted:
            from shapescript.runtime.interpreter import Interpreter

            launcher = Interpreter(code.kernels, fail)
        elif device != "cpu":
            from shapescript.runtime import cuda

            card, where = cuda.card_of(device), self._described["where"]
            launcher = gpu = cuda.launcher(code.kernels, card, self._assemble_kernel, where, fail)
            copy = gpu.copy
        types = [
            leaf.type
            | {"dtype": dtypes.get(leaf.type.get("variable", ""), leaf.type["dtype"])}
            | {"axes": [_BLOCK_AXIS if a == BLOCK else a for a in leaf.type["axes"]]}
            if leaf.type["kind"] == "tensor"
            else leaf.type
            for leaf in leaves
        ]
        call = functools.partial(_call_extern, code.externs, device, copy)
        run: Run = _core.Entry(
            code.libraries[cpu], types, self._described["generics"], self._value_checks, fail, call, launcher, device
        ).run
        return run

    def _run(
        self, checker: Checker, leaves: list[Leaf], changed: list[Leaf]
    ) -> tuple[Sequence[Any], Sequence[torch.Tensor]]:
        tensors = [leaf for leaf in leaves if leaf.type["kind"] == "tensor"]
        tracked = [leaf.value for leaf in tensors if leaf.value.requires_grad and torch.is_grad_enabled()]
        for leaf in tensors:
            if type(leaf.value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                leaf.fail(DTypeError, f"is a {type(leaf.value).__name__}, whose memory compiled code cannot read")
            leaf.value = _plain(leaf.value)
        dtypes = {name: checker.dtypes[name] for name in self._described["variables"]}
        # A function that takes no tensor runs on the CPU if it may.
        device = str(checker.device or ("cpu" if "cpu" in self._devices else f"cuda:{torch.cuda.current_device()}"))
        key = device, tuple(dtypes.values()), tuple(leaf.value for leaf in leaves if "list" in leaf.type)
        with self._lock:
            if key not in self._entries:
                self._entries[key] = self._load(device, dtypes, leaves)
        run = self._entries[key]
        # An entry is made for lists of certain lengths, and trusts them.
        if self._is_simple and all(
            evaluate(leaf.type["size"], {}) is not None for leaf in leaves if "list" in leaf.type
        ):
            self._latest, self._direct = run, run if self._is_flat else _refuse
        result = run(tuple(leaf.value for leaf in leaves))
        if result is NotImplemented:
            errors.raise_at(
                errors.ShapeError, self._described["where"], f"the sizes of this call of `{self._name}` overflow"
            )
        results = list(result) if isinstance(result, tuple) else [result]
        for i, x in enumerate(results):
            if tracked and isinstance(x, torch.Tensor) and x.is_floating_point():
                results[i] = _NoGradient.apply(self._name, [x], *tracked)  # type: ignore[no-untyped-call]
        return results, [leaf.value for leaf in changed]
