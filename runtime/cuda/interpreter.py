"""Launches CUDA kernels on CPU memory, through Triton's interpreter.

`TRITON_INTERPRET` would change the user's own kernels too, so the interpreter is switched on only for
the length of a launch. This reaches into Triton's private API, which is why it all stands here.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import linecache
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter, jit

from shapescript.runtime import bfloat16
from shapescript.runtime.abi import STATUS_SLOTS, TritonKernel
from shapescript.runtime.ssx.compiled import CudaKernel

_lock = threading.RLock()
_Builder, _Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
_dot, _cast, _binary = _Builder.create_dot, _Builder.cast_impl, _Builder.binary_op
# The interpreter cannot run libdevice or inline PTX, so these stand in for the kernels' functions that use them.
_STAND_INS: dict[str, Callable[[Any], Any]] = {
    "_exp": lambda x: tl.exp(x),
    "_flushed_exp2": lambda x: tl.exp2(x),
    "_as_bf16": lambda x: x.to(tl.bfloat16).to(tl.float32),
    "_as_tf32": lambda x: x,  # Nor do its products round to tf32.
    "_reciprocal": lambda x: 1.0 / x,
}


@functools.lru_cache(maxsize=512)
def _load(source: str) -> Any:
    path = f"<triton {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)  # Triton reads it back.
    namespace: dict[str, Any] = {"__name__": path}
    exec(compile(source, path, "exec"), namespace)
    return namespace["kernel"]


def _widened(value: Any) -> Any:
    """Turns bf16 into f32. The interpreter holds bf16 as its bits, and would compute on those."""
    if value.dtype.scalar != tl.bfloat16:
        return value
    return _Handle(bfloat16.widen(value.data), tl.float32)


def _cast_exactly(builder: Any, value: Any, target: Any) -> Any:
    if target.scalar != tl.bfloat16:
        return _cast(builder, _widened(value), target)
    return _Handle(bfloat16.narrow(value.data), tl.bfloat16)


def _binary_typed(builder: Any, *arguments: Any) -> Any:
    """The interpreter gives a comparison its operands' type, which shows once a scalar one is broadcast."""
    result = _binary(builder, *arguments)
    return _Handle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _reduce_at_once(reduction: Any, inputs: Any) -> Any:
    """The interpreter would call the combining function once for each element."""
    function: Any = {"_greater": np.max, "_lesser": np.min, "_multiply": np.prod}[reduction.combine_fn.fn.__name__]
    (tensor,) = inputs
    return [reduction.to_tensor(function(tensor.handle.data, axis=reduction.axis), tensor.dtype)]


def _scan_by_doubling(scan: Any, inputs: Any) -> Any:
    """The interpreter would scan element by element. Here each round combines whole tensors, at twice the distance."""
    places = np.indices(inputs[0].handle.data.shape)[scan.axis]
    for distance in (1 << bit for bit in range(int(places.max()).bit_length())):
        earlier = [scan.to_tensor(np.roll(x.handle.data, distance, scan.axis), x.dtype) for x in inputs]
        combined = scan.combine_fn.fn(*earlier, *inputs)
        inputs = [
            scan.to_tensor(np.where(places < distance, old.handle.data, new.handle.data), old.dtype)
            for old, new in zip(inputs, combined if isinstance(combined, tuple) else [combined], strict=True)
        ]
    return inputs


def _call_interpreted(function: Any, *arguments: Any, **keywords: Any) -> Any:
    if written := _STAND_INS.get(function.fn.__name__):
        return written(*arguments)
    return interpreter.InterpretedFunction(function.fn).rewrite()(*arguments, **keywords)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Switches the interpreter on, with our repairs to it, for one thread at a time."""
    with _lock, np.errstate(all="ignore"), contextlib.ExitStack() as stack:
        patch_tensor = interpreter._patch_lang_tensor

        def patch_with_index(tensor: Any, scope: Any) -> None:
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # Its own fails on NumPy 2.4.

        # Outside Triton's debug mode it works out whether each integer overflows, and then ignores the answer.
        options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
        for owner, name, replacement in (
            (interpreter.interpreter_builder, "options", options),
            (jit.JITFunction, "__call__", _call_interpreted),
            (interpreter.InterpretedFunction, "__call__", _call_interpreted),  # as under `TRITON_INTERPRET`
            (interpreter, "_patch_lang_tensor", patch_with_index),
            (interpreter.ReduceOps, "generic_reduce", _reduce_at_once),
            (interpreter.ScanOps, "generic_scan", _scan_by_doubling),
            (_Builder, "binary_op", _binary_typed),
            (_Builder, "cast_impl", _cast_exactly),
            (_Builder, "create_dot", lambda self, a, b, *rest: _dot(self, _widened(a), _widened(b), *rest)),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        # It patches the modules that a function can see, and Triton's own functions see `core`.
        stack.callback(interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
        yield


def _argument(kind: str, value: int) -> Any:
    type_ = tl.str_to_ty(kind, None)
    return tl.tensor(
        _Handle(np.array([value], np.int64).view(np.uint64 if kind.startswith("*") else np.int64), type_), type_
    )


def interpret(kernel: TritonKernel, arguments: Sequence[int], programs: int) -> None:
    if any(value % multiple for value, multiple in zip(arguments, kernel.multiples, strict=True)):
        raise RuntimeError("a kernel was given arguments that are not aligned as it was promised")
    function = _load(kernel.source)
    with _interpreting():
        interpreter.interpreter_builder.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            interpreter.interpreter_builder.set_grid_idx(program, 0, 0)
            function(*(_argument(kind, value) for kind, value in zip(kernel.parameters, arguments, strict=True)))


class Interpreter:
    """A launcher for the core. As on a GPU, a failed value check stops nothing until someone waits."""

    workers = 2

    def __init__(self, kernels: Sequence[CudaKernel], fail: Callable[[int, Sequence[int]], NoReturn]) -> None:
        self.kernels, self.fail, self.local = kernels, fail, threading.local()

    @property
    def status(self) -> Any:
        return vars(self.local).setdefault("status", np.zeros(STATUS_SLOTS, np.int64))

    def offers(self, number: int) -> bool:
        return not self.kernels[number].triton.is_tf32  # It has no such rounding, and PyTorch on a CPU uses none.

    def launch(self, number: int, arguments: list[int], programs: int) -> None:
        interpret(self.kernels[number].triton, [*arguments, self.status.ctypes.data, 0], programs)

    def settle(self) -> None:
        site, _, *values = self.status.tolist()
        if site:
            self.status[0] = 0
            self.fail(site - 1, values)
