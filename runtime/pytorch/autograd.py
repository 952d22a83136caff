"""Joins a function's compiled forward and backward entries to PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

import torch

from shapescript.runtime import errors
from shapescript.runtime.call import externs, tensors
from shapescript.runtime.call.checker import Checker
from shapescript.runtime.call.entries import Entry, results_of
from shapescript.runtime.call.function import Call
from shapescript.runtime.errors import ArtifactError, DeviceError
from shapescript.runtime.ssx.compiled import Training

if TYPE_CHECKING:
    from shapescript.runtime.native import NativeFunction

Tensor = torch.Tensor


class Passes(Protocol):
    """One call's two passes. `inputs` are its tensors other than `mut` ones, and `needs` says which need a gradient."""

    function: NativeFunction

    def forward(self, inputs: Sequence[Tensor], needs: Sequence[bool]) -> tuple[list[Any], list[Tensor]]:
        """Gives the result's leaves, and the tensors that backward will need."""

    def backward(
        self, inputs: Sequence[Tensor], kept: Sequence[Tensor], given: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """`given` has the gradient of each of the result's leaves. Gives that of each input."""


class _Form(NamedTuple):
    """How a tensor that is not held here went into compiled code, or came out of it."""

    dtype: torch.dtype
    shape: torch.Size

    def of(self, tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.dtype == self.dtype else tensor.to(self.dtype)
        return tensor if tensor.shape == self.shape else tensor.reshape(self.shape)


def _form(value: Any) -> Any:
    return _Form(value.dtype, value.shape) if isinstance(value, Tensor) else value


def input_positions(call: Call) -> list[int]:
    return [i for i, leaf in enumerate(call.leaves) if isinstance(leaf.value, Tensor) and i not in call.changed]


class Recording:
    """The passes on real tensors. It holds no input and no kept tensor, so that autograd decides how long they live."""

    def __init__(self, function: NativeFunction, call: Call) -> None:
        self.function, self._call, self._inputs, self._tape = function, call, input_positions(call), externs.Tape()
        self._places, self._types = function._places(call.lengths), [leaf.type for leaf in call.leaves]

    def _entry(self, given: tuple[int, ...] | None) -> Entry | None:
        return self.function._entries.get(self._variant._replace(training=Training(self._wanted, given)), self._types)

    def forward(self, inputs: Sequence[Tensor], needs: Sequence[bool]) -> tuple[list[Any], list[Tensor]]:
        function, call, kept = self.function, vars(self).pop("_call"), list[Tensor]()
        places = (self._places[i] for i, is_needed in zip(self._inputs, needs, strict=True) if is_needed)
        self._needs, self._wanted = needs, tuple(sorted({place[0] for place in places if place}))
        count, key = len(function._result_types), (call.lengths, self._wanted)

        def note(values: list[Any]) -> list[Any]:
            self._arguments = [leaf.value for leaf in call.leaves]
            for i in self._inputs:
                self._arguments[i] = _form(self._arguments[i])
            self._results, self._kept = list(map(_form, values[:count])), list(map(_form, values[count:]))
            kept.extend(value for value in values[count:] if isinstance(value, Tensor))
            return values[:count]

        def run(checker: Checker, call: Call) -> tuple[Sequence[Any], Sequence[Any]]:
            self._variant = function._variant(checker, call)
            if (entry := self._entry(None)) is None:  # Inference needs no backward code, so only backward may complain.
                return function._run(checker, call)
            if not call.changed and checker.block is None:
                function._trained[key] = self._variant, entry.run
            return note(function._enter(entry, checker, call.leaves)), [call.leaves[i].value for i in call.changed]

        with self._tape:
            if key in function._trained:
                self._variant, enter = function._trained[key]
                if (returned := enter(tuple([leaf.value for leaf in call.leaves]))) is not NotImplemented:
                    return note(results_of(returned)), kept
            return function._checked_call(call, run), kept

    def backward(
        self, inputs: Sequence[Tensor], kept: Sequence[Tensor], given: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        name, where = self.function._name, self.function._described["where"]
        if (entry := self._entry(tuple(i for i, d in enumerate(given) if d is not None))) is None:
            errors.raise_at(
                ArtifactError, where, f"`{name}` was built without its backward code; build it with `ssc --grad`"
            )
        rest = iter((*inputs, *kept))
        values = [x.of(next(rest)) if isinstance(x, _Form) else x for x in (*self._arguments, *self._kept)]
        for i in entry.code.gradient["given"]:  # Code that was built ahead of time takes them all.
            form, d = self._results[i], given[i]
            d = torch.zeros(form.shape, dtype=form.dtype, device=self._variant.device) if d is None else d
            values.append(form.of(d).contiguous())
        with self._tape:
            if (returned := entry.run(tuple(values))) is NotImplemented:
                returned = entry.run(tuple(tensors.plain(x) if tensors.is_readable(x) else x for x in values))
        if returned is NotImplemented:
            errors.raise_at(
                DeviceError,
                where,
                f"a tensor that the gradient of `{name}` needs has moved, is batched or fake, or has no memory",
            )
        sums = dict(zip(entry.code.gradient["leaves"], results_of(returned), strict=True))
        gradients: list[Tensor | None] = []
        for i, x, is_needed in zip(self._inputs, inputs, self._needs, strict=True):
            place = self._places[i]
            if place and is_needed and place[0] in sums:
                gradients.append(_form(x).of(sums[place[0]][place[1]] if place[1] else sums[place[0]]))
            else:
                gradients.append(None)
        return gradients


class ShapeScript(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passes: Passes, *inputs: Tensor) -> tuple[Any, ...]:
        results, kept = passes.forward(inputs, context.needs_input_grad[1:])
        context.passes = passes
        context.set_materialize_grads(False)
        context.save_for_backward(*inputs, *kept)
        # Autograd would forbid changing a view in place.
        return tuple(x.detach() if isinstance(x, Tensor) and x._is_view() else x for x in results)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = context.saved_tensors, len(context.needs_input_grad) - 1
        if all(d is None for d in given):
            return (None,) * (count + 1)
        with torch.no_grad():
            gradients = context.passes.backward(saved[:count], saved[count:], given)
        if torch.is_grad_enabled():
            gradients = _NoSecondDerivative.apply(context.passes.function, gradients, *saved[:count], *given)  # type: ignore[no-untyped-call]
        return None, *gradients


class _NoSecondDerivative(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them fails instead of leaving terms out."""

    @staticmethod
    def forward(context: Any, function: NativeFunction, gradients: list[Tensor | None], *_: Tensor | None) -> Any:
        context.function = function
        return tuple(gradients)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> NoReturn:
        refuse(context.function, "second derivative")


def refuse(function: NativeFunction, what: str) -> NoReturn:
    problem = f'`{function._name}` has no compiled {what}; for that, load it with backend="torch"'
    errors.raise_at(NotImplementedError, function._described["where"], problem)


def differentiably(passes: Passes, inputs: Sequence[Tensor]) -> list[Any]:
    return list(ShapeScript.apply(passes, *inputs))  # type: ignore[no-untyped-call]
