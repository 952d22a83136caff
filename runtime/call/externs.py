"""Calls the Python function behind an `extern`, checks what it returns, and has PyTorch differentiate it."""

from __future__ import annotations

import contextvars
import math
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shapescript.runtime.abi import as_bits, as_float
from shapescript.runtime.call import tensors
from shapescript.runtime.call.checker import Checker
from shapescript.runtime.call.slots import Slot, Subject, take_apart
from shapescript.runtime.errors import raise_at
from shapescript.runtime.ssx.entry_specs import ExternCall, ExternSpec, PassedValue, TapeRequest
from shapescript.runtime.ssx.specs import leaves_of
from shapescript.runtime.values import nest, struct_class

Copy = Callable[[int, int, int], object]  # like `memmove`


def call_extern(extern: ExternSpec, leaves: Sequence[Any], device: torch.device) -> tuple[list[int], list[Any]]:
    """Takes the leaves of the arguments. Gives the sizes that only the result reveals, and the result's leaves."""
    spec = extern.function
    try:
        function, problem = pkgutil.resolve_name(extern.path), None
    except (ImportError, AttributeError) as error:
        problem = error
    if problem:
        raise_at(ImportError, spec.where, f"cannot find `{extern.path}`: {problem}")
    subject, checker, rest = Subject(spec.where, "the result of "), Checker([device.type]), iter(leaves)
    # The arguments are right. They are checked only to learn the sizes that the result must have.
    checker.check(
        [Slot(leaf, subject, "") for p in spec.parameters for leaf in leaves_of(p.spec)], leaves, spec.generics
    )
    with tensors.without_autocast(device.type):
        result = function(*(nest(p.spec, rest, struct_class) for p in spec.parameters))
    slots, results = take_apart(spec.result, result, subject, spec.name) if spec.results else ([], [])
    results = checker.check(slots, results, extern.fresh)
    return [checker.sizes[name] for name in extern.fresh], results


@dataclass
class _Record:
    arguments: list[Any]
    sizes: list[int]
    results: list[Any]


class Tape:
    """The calls of externs that one forward pass has made, each with the graph that autograd recorded for it.

    The backward entry asks for their results and their gradients. Inside `with tape:`, it is the current one.
    """

    current: contextvars.ContextVar[Tape] = contextvars.ContextVar("tape")

    def __init__(self) -> None:
        self._records: dict[tuple[int, ...], _Record] = {}
        self._has_gradients = False  # Once an extern's result needs a gradient, so may anything after it.

    def __enter__(self) -> None:
        self._token = self.current.set(self)

    def __exit__(self, *_: object) -> None:
        self.current.reset(self._token)

    def serve(
        self, extern: ExternSpec, request: TapeRequest, values: list[Any], device: torch.device
    ) -> tuple[list[int], list[Any]]:
        key, values = (request.site, *values[: request.depth]), values[request.depth :]
        if request.role == "record":
            self._records[key] = self._record(extern, request, values, device)
        elif key not in self._records:
            problem = f"the gradient needs a call of `{extern.function.name}` that the forward pass did not make"
            raise_at(RuntimeError, extern.function.where, problem)
        elif request.role == "differentiate":
            return [], self._differentiate(self._records[key], request, values)
        return self._records[key].sizes, self._records[key].results

    def _record(self, extern: ExternSpec, request: TapeRequest, values: list[Any], device: torch.device) -> _Record:
        # Inside an operator, autograd is switched off in the dispatcher too.
        with (
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
            torch.enable_grad(),
        ):
            for i in request.wanted if self._has_gradients else request.surely_wanted:
                values[i].requires_grad_()
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in values]  # It may change them.
            sizes, results = call_extern(extern, copies, device)
            results = [x.clone() if isinstance(x, torch.Tensor) else x for x in results]
        self._has_gradients |= any(getattr(x, "requires_grad", False) for x in results)
        return _Record(values, sizes, results)

    @staticmethod
    def _differentiate(record: _Record, request: TapeRequest, given: list[torch.Tensor]) -> list[torch.Tensor]:
        pairs = [(record.results[i], d) for i, d in zip(request.given, given, strict=True)]
        pairs = [(result, d.to(result.dtype)) for result, d in pairs if result.requires_grad]
        wanted = [record.arguments[i] for i in request.wanted]
        # The Python function's own parameters get their gradients too, unless the caller has asked only for others.
        takes_all = torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]
        only = None if takes_all else [x for x in wanted if x.requires_grad]
        if pairs and only != []:
            torch.autograd.backward(*zip(*pairs, strict=True), retain_graph=True, inputs=only)  # type: ignore[misc]
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in wanted]
        for x in wanted:
            x.grad = None
        return gradients


def _received(passed: PassedValue, words: Iterator[int], device: str, copy: Copy) -> Any:
    """A tensor is copied, because the extern may keep it or change it."""
    first = next(words)
    if passed.kind != "tensor":
        return as_float(first) if passed.kind == "float" else bool(first) if passed.kind == "bool" else first
    shape = [next(words) for _ in range(passed.rank)]
    tensor = torch.empty(shape, dtype=tensors.TORCH_DTYPES[passed.dtype], device=device)
    copy(tensor.data_ptr(), first, math.prod(shape) * tensor.element_size())
    return tensor


def call_from_core(call: ExternCall, device: str, copy: Copy, values: Sequence[int]) -> tuple[list[int], object]:
    """Gives what compiled code will receive, and the tensors that must live until its call ends."""
    words = iter(values)
    arguments = [_received(passed, words, device, copy) for passed in call.passed]
    if call.request:
        sizes, results = Tape.current.get().serve(call.extern, call.request, arguments, torch.device(device))
    else:
        sizes, results = call_extern(call.extern, arguments, torch.device(device))
    kept = [tensors.plain(value).clone() if isinstance(value, torch.Tensor) else value for value in results]
    bits = [
        x.data_ptr() if isinstance(x, torch.Tensor) else as_bits(x) if isinstance(x, float) else int(x) for x in kept
    ]
    return sizes + bits, kept
