"""A function that runs compiled code.

A call takes its arguments apart into leaves, runs the `Executable` on them, and builds the result from the leaves
that come back. If autograd or a tracer must see the call, `pytorch/routing.py` stands between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shapescript.runtime.call.entries import results_of
from shapescript.runtime.call.executable import Executable
from shapescript.runtime.call.frozen import Frozen, unwrapped
from shapescript.runtime.call.function import BaseFunction
from shapescript.runtime.call.libraries import has_torch, wants_arrays
from shapescript.runtime.ssx.specs import LeafSpec


def _is_watched() -> object:
    """Stands for `tracing.is_watched` in a function that was loaded before PyTorch was imported."""
    if not has_torch():
        return False
    from shapescript.runtime.pytorch import tracing

    return tracing.is_watched()


class NativeFunction(BaseFunction):
    def __init__(self, executable: Executable) -> None:
        super().__init__(spec := executable.spec, executable.devices)
        self._executable, self._runs = executable, executable.inference_runs
        # So many positional arguments are their own leaves.
        is_flat = not spec.is_random and all(isinstance(p.spec, LeafSpec) and not p.is_mutable for p in spec.parameters)
        self._flat_count = len(spec.parameters) if is_flat else -1
        self._gives_leaf = isinstance(spec.result, LeafSpec)
        self._is_watched = _is_watched
        if has_torch():
            from shapescript.runtime.pytorch import operators, tracing

            self._is_watched = tracing.is_watched
            operators.define_for(spec)  # An exported graph that is loaded next needs them.

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) != self._flat_count:
            arguments = self._flatten(arguments, keywords)
        is_watched = self._is_watched  # CPython is slower to call an attribute that is no method in one step.
        if is_watched():
            return self._assemble(self._run_watched(arguments))
        # `Executable.run` starts with this loop too. Calling it would cost a small call a fifth of its time.
        for run in self._runs:
            if (returned := run(arguments)) is not NotImplemented:
                return returned if self._gives_leaf else self._assemble(results_of(returned))
        return self._assemble(self._run(arguments))

    def _run(self, leaves: tuple[Any, ...]) -> Sequence[Any]:
        variant = None
        if Frozen in map(type, leaves):
            variant, leaves = self._executable.frozen_variant(leaves), unwrapped(leaves)
            if ready := self._executable.run_if_ready(leaves, variant):
                return ready[0]
        if wants_arrays(leaves):
            return self._executable.run(leaves, variant)[0]
        from shapescript.runtime.pytorch import routing

        return routing.route(self._executable, leaves, is_watched=False, frozen=variant)

    def _run_watched(self, leaves: tuple[Any, ...]) -> Sequence[Any]:
        import torch

        leaves = unwrapped(leaves)
        if torch.compiler.is_dynamo_compiling():
            from shapescript.runtime.pytorch import dynamo

            return list(dynamo.call(self._executable.key, *leaves))
        if wants_arrays(leaves[i] for i in self._executable.tables.of(leaves).tensors):
            return self._executable.run(leaves)[0]
        from shapescript.runtime.pytorch import routing, tracing

        return routing.route(self._executable, leaves, is_watched=bool(tracing.is_watched(or_debugged=False)))
