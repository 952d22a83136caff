"""Decides what PyTorch must see of a call on tensors: nothing, a node of autograd's graph, or an operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from shapescript.runtime.call import aliasing, tensors
from shapescript.runtime.call.executable import Executable
from shapescript.runtime.errors import raise_at
from shapescript.runtime.pytorch import autograd, operators, tracing, transforms
from shapescript.runtime.ssx.compiled import Training


def route(
    executable: Executable, leaves: tuple[Any, ...], is_watched: bool, frozen: Training | None = None
) -> Sequence[Any]:
    """Runs a call, and gives the leaves of its result. `is_watched` is what `tracing.is_watched` says.

    `frozen` names the entry for frozen weights, which serves the call if PyTorch need see nothing of it.
    """
    function, table = executable.spec, executable.tables.of(leaves)
    if is_watched and torch._C._is_tracing():
        problem = f"`torch.jit.trace` cannot record `{function.name}`; use `torch.export`"
        raise_at(NotImplementedError, function.where, problem)
    found = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    if any(tensors.is_transformed(x) or (is_watched and tensors.has_tangent(x)) for x in found.values()):
        return transforms.call(executable, leaves)
    if is_watched and torch._C._are_functorch_transforms_active():
        # The arguments are constants to the transform, which would wrap the results before they are written.
        with temporarily_clear_interpreter_stack():
            return route(executable, leaves, bool(tracing.is_watched(or_debugged=False)))
    for i in table.changed:
        aliasing.check_untracked(table.slots[i], leaves[i])
    tracks = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in found.values())
    if is_watched or any(map(tensors.is_dispatched, found.values())):
        return operators.dispatch(executable, leaves, tracks)
    if tracks:
        recording = autograd.Recording(executable, leaves)
        return autograd.differentiably(recording, [leaves[i] for i in recording.inputs])
    return executable.run(leaves, frozen)[0]
