"""Joins a function's compiled forward and backward entries to PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from shapescript.runtime.call import externs, tensors
from shapescript.runtime.call.blocks import join_block
from shapescript.runtime.call.entries import results_of
from shapescript.runtime.call.executable import Executable
from shapescript.runtime.errors import ArtifactError, DeviceError, raise_at
from shapescript.runtime.pytorch import transforms
from shapescript.runtime.ssx.compiled import Training, Transform
from shapescript.runtime.ssx.entry_specs import BackwardSpec
from shapescript.runtime.ssx.specs import FunctionSpec

Tensor = torch.Tensor


class Passes(Protocol):
    """The two passes of one call. `inputs` are its tensors, and `needs` says which of them need a gradient."""

    function: FunctionSpec

    def forward(self, inputs: Sequence[Tensor], needs: Sequence[bool]) -> tuple[Sequence[Any], list[Tensor]]:
        """Gives the result's leaves, and the residuals, which are the other tensors that backward will need."""

    def backward(
        self, inputs: Sequence[Tensor], residuals: Sequence[Tensor], given: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """`given` has the gradient of each of the result's leaves. Gives that of each input."""


class _Form(NamedTuple):
    """The dtype and shape with which a tensor went into compiled code, or came out of it."""

    dtype: torch.dtype
    shape: torch.Size

    def of(self, tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.dtype == self.dtype else tensor.to(self.dtype)
        return tensor if tensor.shape == self.shape else tensor.reshape(self.shape)


def _form(value: Any) -> Any:
    return _Form(value.dtype, value.shape) if isinstance(value, Tensor) else value


class Recording:
    """The passes on real tensors. It holds no input and no residual, so that autograd decides how long they live."""

    def __init__(self, executable: Executable, leaves: tuple[Any, ...]) -> None:
        self.function, self._executable, self._leaves = executable.spec, executable, leaves
        table, self._tape = executable.tables.of(leaves), externs.Tape()
        # The positions of the leaves that can have gradients. Those of `mut` arguments cannot.
        self.inputs = [i for i in table.read_only if isinstance(leaves[i], Tensor)]
        self._slots = [table.slots[i] for i in self.inputs]

    def forward(self, inputs: Sequence[Tensor], needs: Sequence[bool]) -> tuple[Sequence[Any], list[Tensor]]:
        numbers = {slot.number for slot, is_needed in zip(self._slots, needs, strict=True) if is_needed}
        self._needs, self._wanted = needs, tuple(sorted(number for number in numbers if number is not None))
        given, self._leaves, count = self._leaves, (), len(self.function.results)
        with self._tape:
            values, entry, leaves = self._executable.run(given, Training(self._wanted))
        self._variant, self._arguments = entry.variant, list(leaves)
        for i in self.inputs:
            self._arguments[i] = _form(leaves[i])
        self._results, self._residuals = list(map(_form, values[:count])), list(map(_form, values[count:]))
        return values[:count], [value for value in values[count:] if isinstance(value, Tensor)]

    def backward(
        self, inputs: Sequence[Tensor], residuals: Sequence[Tensor], given: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        name, where = self.function.name, self.function.where
        training = Training(self._wanted, tuple(i for i, d in enumerate(given) if d is not None))
        entries = self._executable.entries
        entry = entries.get(self._variant._replace(training=training, nan_checks=entries.wants_nan_checks()))
        if entry is None or entry.backward is None:
            raise_at(ArtifactError, where, f"`{name}` was built without its backward code; build it with `ssc --grad`")
        rest = iter((*inputs, *residuals))
        values = [x.of(next(rest)) if isinstance(x, _Form) else x for x in (*self._arguments, *self._residuals)]
        for i in entry.backward.given:  # Code that was built ahead of time takes them all.
            form, d = self._results[i], given[i]
            d = torch.zeros(form.shape, dtype=form.dtype, device=self._variant.device) if d is None else d
            values.append(join_block(self.function.results[i], form.of(d).contiguous()))
        with self._tape, torch.no_grad():
            if (returned := entry.run(tuple(values))) is NotImplemented:
                returned = entry.run(tuple(tensors.plain(x) if tensors.is_readable(x) else x for x in values))
        if returned is NotImplemented:
            problem = f"a tensor that the gradient of `{name}` needs has moved, is batched or fake, or has no memory"
            raise_at(DeviceError, where, problem)
        gradients = results_of(returned)
        if torch.is_grad_enabled():
            gradients = self._differentiable(entry.backward, values, gradients)
        # The gradients of a list's elements come stacked in one tensor.
        stacks: dict[int | None, Tensor] = dict(zip(entry.backward.leaves, gradients, strict=True))
        return [
            _form(x).of(stacks[slot.number][slot.position] if slot.position else stacks[slot.number])
            if is_needed and slot.number in stacks
            else None
            for slot, x, is_needed in zip(self._slots, inputs, self._needs, strict=True)
        ]

    def _differentiable(
        self, backward: BackwardSpec, values: list[Any], gradients: Sequence[Tensor]
    ) -> tuple[Any, ...]:
        """Presents the gradients as the results of the function's `vjp`, whose own derivatives need no residuals."""
        own, count = values[: len(self._arguments)], len(backward.given)
        slots = self._executable.tables.of(own).slots
        joined = [join_block(slot.spec, x) for slot, x in zip(slots, own, strict=True)]
        transform = Transform("vjp", tuple(backward.leaves), tuple(backward.given))
        vjp = transforms.Derived.of(self._executable, self._variant, own).then(transform, count)
        return replace(vjp, known=gradients)(*joined, *values[len(values) - count :])


class ShapeScript(torch.autograd.Function):
    """A call's node in autograd's graph. Users see its name in `grad_fn`."""

    @staticmethod
    def forward(context: Any, passes: Passes, *inputs: Tensor) -> tuple[Any, ...]:
        results, residuals = passes.forward(inputs, context.needs_input_grad[1:])
        context.passes = passes
        context.set_materialize_grads(False)
        context.save_for_backward(*inputs, *residuals)
        # Autograd would forbid changing a view in place.
        return tuple(x.detach() if isinstance(x, Tensor) and x._is_view() else x for x in results)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = context.saved_tensors, len(context.needs_input_grad) - 1
        if all(d is None for d in given):
            return (None,) * (count + 1)
        if isinstance(context.passes, Recording):
            return None, *context.passes.backward(saved[:count], saved[count:], given)
        with torch.no_grad():
            gradients = context.passes.backward(saved[:count], saved[count:], given)
        if torch.is_grad_enabled():
            gradients = _NoSecondDerivative.apply(context.passes.function, gradients, *saved[:count], *given)  # type: ignore[no-untyped-call]
        return None, *gradients


class _NoSecondDerivative(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them fails instead of leaving terms out."""

    @staticmethod
    def forward(context: Any, function: FunctionSpec, gradients: list[Tensor | None], *_: Tensor | None) -> Any:
        context.function = function
        return tuple(gradients)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> NoReturn:
        transforms.refuse(context.function, "it was called in a graph or on a tensor subclass")


def differentiably(passes: Passes, inputs: Sequence[Tensor]) -> list[Any]:
    return list(ShapeScript.apply(passes, *inputs))  # type: ignore[no-untyped-call]
