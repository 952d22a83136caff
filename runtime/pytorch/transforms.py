"""Higher derivatives, forward mode and `torch.func`.

The rule for each of those is a call of another compiled function: this one's `vjp`, `jvp` or batched form. That call is
a node of the same kind, so the rules nest to any depth. Each is compiled when it is first met.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from shapescript.runtime.call import tensors
from shapescript.runtime.call.blocks import join_block, split_block
from shapescript.runtime.call.entries import Entry, Variant, results_of
from shapescript.runtime.call.executable import Executable
from shapescript.runtime.errors import DeviceError, raise_at
from shapescript.runtime.ssx.compiled import Training, Transform
from shapescript.runtime.ssx.specs import FunctionSpec, TensorSpec, leaves_of

Tensor = torch.Tensor


def refuse(function: FunctionSpec, reason: str) -> NoReturn:
    what = "higher derivatives, forward mode and `torch.func`"
    problem = f'`{function.name}` needs backend="torch" for {what}, as {reason}'
    raise_at(NotImplementedError, function.where, problem)


@dataclass(frozen=True)
class Derived:
    """A function after some transforms. It takes the function's leaves, with `...` joined, and then those that they add."""

    executable: Executable
    variant: Variant
    leaves: tuple[tuple[int | None, tuple[int, ...]], ...]  # each argument's number, and its position in the lists
    transforms: tuple[Transform, ...] = ()
    added: int = 0
    known: Sequence[Tensor] | None = None  # its results, if they have been computed in another way

    @staticmethod
    def of(executable: Executable, variant: Variant, leaves: Sequence[Any]) -> Derived:
        return Derived(executable, variant, tuple((x.number, x.position) for x in executable.tables.of(leaves).slots))

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        return tuple(ShapeScriptTransform.apply(self, *values))  # type: ignore[no-untyped-call]

    def then(self, transform: Transform, added: int) -> Derived:
        first = sum(len(leaves_of(p.spec)) for p in self.executable.spec.arguments) + self.added
        leaves = (*self.leaves, *((first + i, ()) for i in range(added)))
        return Derived(self.executable, self.variant, leaves, (*self.transforms, transform), self.added + added)

    def numbers(self, chosen: Sequence[object]) -> tuple[int, ...]:
        pairs = zip(self.leaves, chosen, strict=True)
        return tuple(sorted({number for (number, _), is_chosen in pairs if is_chosen and number is not None}))

    def entry(self) -> Entry:
        training = Training((), transforms=self.transforms) if self.transforms else None
        try:
            entries = self.executable.entries
            entry = entries.get(self.variant._replace(training=training, nan_checks=entries.wants_nan_checks()))
        except NotImplementedError as error:
            refuse(self.executable.spec, str(error))
        if entry is None:
            problem = "a .ssx has no code for higher derivatives, forward mode or `torch.func`; load the .ss file"
            raise_at(NotImplementedError, self.executable.spec.where, problem)
        return entry

    def read_leaves(self) -> Sequence[int]:
        """Of the leaves that the last transform names, those that the function reads."""
        backward = self.entry().backward
        assert backward
        return backward.leaves

    def run(self, values: Sequence[Any]) -> tuple[Any, ...]:
        returned = self.entry().run(tuple(tensors.plain(x) if tensors.is_readable(x) else x for x in values))
        if returned is NotImplemented:
            spec = self.executable.spec
            raise_at(DeviceError, spec.where, f"a tensor for `{spec.name}` has moved, is fake, or has no memory")
        return results_of(returned)

    def stacked(self, number: int, values: Sequence[Any], tangents: Sequence[Tensor | None]) -> Tensor:
        """The tangents of one leaf, with an axis for each list around it."""
        own = [i for i, leaf in enumerate(self.leaves) if leaf[0] == number]
        parts = [torch.zeros_like(values[i]) if (d := tangents[i]) is None else d.to(values[i].dtype) for i in own]
        if not (last := self.leaves[own[-1]][1]):
            return parts[0]
        return torch.stack(parts).reshape(*(at + 1 for at in last), *parts[0].shape)


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


class ShapeScriptTransform(torch.autograd.Function):
    @staticmethod
    def forward(derived: Derived, *values: Any) -> tuple[Any, ...]:
        return derived.run(values) if derived.known is None else tuple(derived.known)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        derived, *values = inputs
        context.derived, context.floats = replace(derived, known=None), list(map(_is_float, output))
        context.numbers = [None if isinstance(x, Tensor) else x for x in values]
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(x for x in output if isinstance(x, Tensor) and not _is_float(x)))
        context.save_for_backward(*(x for x in values if isinstance(x, Tensor)))
        context.save_for_forward(*(x for x in values if isinstance(x, Tensor)))

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        derived, needs = context.derived, context.needs_input_grad[1:]
        seeds = {i: d for i, d in enumerate(given) if d is not None and context.floats[i]}
        if not seeds:
            return (None,) * (len(needs) + 1)
        vjp = derived.then(Transform("vjp", derived.numbers(needs), tuple(seeds)), len(seeds))
        found = dict(zip(vjp.read_leaves(), vjp(*_arguments(context), *seeds.values()), strict=True))
        pairs = zip(derived.leaves, needs, strict=True)
        return None, *(
            found[number][at] if is_needed and number in found else None for (number, at), is_needed in pairs
        )

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        derived, values = context.derived, _arguments(context)
        transform = Transform("jvp", derived.numbers([d is not None for d in tangents]))
        read = derived.then(transform, 0).read_leaves()
        found = iter(derived.then(transform, len(read))(*values, *(derived.stacked(n, values, tangents) for n in read)))
        return tuple(next(found) if is_float else None for is_float in context.floats)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], derived: Derived, *values: Any) -> tuple[Any, ...]:
        """The elements of a list have one type, so if one is batched, all are."""
        batched = derived.numbers([dim is not None for dim in dims[1:]])
        moved = [
            x if number not in batched else x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim, (number, _) in zip(values, dims[1:], derived.leaves, strict=True)
        ]
        results = derived.then(Transform("batch", batched), 0)(*moved)
        return results, (0,) * len(results)


def _arguments(context: Any) -> list[Any]:
    saved = iter(context.saved_tensors)
    return [next(saved) if number is None else number for number in context.numbers]


def call(executable: Executable, leaves: tuple[Any, ...]) -> list[Any]:
    """Makes a call that a transform is following, and gives the leaves of its result."""
    spec, checked = executable.spec, executable.check(leaves, has_values=False)
    if checked.table.changed:
        refuse(spec, "it has a `mut` parameter")
    values = list(checked.leaves)
    for i in checked.table.tensors:
        own = checked.table.slots[i].spec
        assert isinstance(own, TensorSpec)
        values[i] = join_block(own, tensors.converted(values[i], checked.checker.dtype(own)))
    results = Derived.of(executable, Variant(executable.device_of(checked), checked.dtypes), leaves)(*values)
    return [split_block(own, x, checked.checker.block) for own, x in zip(spec.results, results, strict=True)]
