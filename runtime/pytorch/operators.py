"""The `torch.library` operators through which `torch.compile`, `torch.export` and tensor subclasses see a call.

Each takes a function's key, and its leaves sorted by kind, with a `layout` that has a letter for each: `t` for a
tensor, `i`, `b` and `f` for numbers. A number in a result is a rank-0 tensor.

| Operator | Does |
|---|---|
| `call` | Gives the result's leaves, then a new value for each `mut` leaf. It is differentiable. |
| `call_in_place_N` | Gives the result's N leaves, and writes to the `mut` leaves, whose letter is `m`. |
| `forward`, `backward` | What `call` becomes under autograd |

The residuals of `forward` are attached to the storage of a small token tensor, which is all that `backward` is given.
Their shapes thus stay out of the graph, and tracing compiles nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shapescript.runtime.call import tensors
from shapescript.runtime.call.executable import EXECUTABLES, Executable
from shapescript.runtime.dtypes import NUMBER_DTYPES
from shapescript.runtime.errors import ArtifactError, raise_at
from shapescript.runtime.pytorch import autograd
from shapescript.runtime.ssx.specs import FunctionSpec, LeafSpec, TensorSpec

Tensor = torch.Tensor
_NUMBER_LETTERS = {"int": "i", "size": "i", "bool": "b", "float": "f"}
_ARGUMENTS = "str function, str layout, Tensor[] tensors, SymInt[] integers, float[] floats"
_library: Any = torch.library.Library("shapescript", "DEF")  # type: ignore[no-untyped-call]
_operators = torch.ops.shapescript
_traced: dict[str, Executable] = {}  # A graph may outlive the module that it calls.


def find(key: str) -> Executable:
    if key not in _traced:
        found = next((executable for (own, _), executable in list(EXECUTABLES.items()) if own == key), None)
        if found is None:
            raise ArtifactError(
                f"this graph calls `{key}`; load its file first, with the text and the options that it had"
            )
        _traced[key] = found
    return _traced[key]


def dispatch(executable: Executable, given: Sequence[Any], tracks: bool) -> list[Any]:
    """Makes a call through an operator, and gives the result's leaves. `tracks` says whether autograd records it."""
    _traced.setdefault(executable.key, executable)
    call, count = executable.check(given, has_values=False), len(executable.spec.results)
    leaves, changed, letters = call.leaves, call.table.changed, list[str]()
    in_place = changed and not tracks
    for i, slot in enumerate(call.table.slots):
        if not isinstance(slot.spec, TensorSpec):
            letters.append(_NUMBER_LETTERS[slot.spec.kind])
            continue
        letters.append("m" if in_place and i in changed else "t")
        if slot.spec.variable:  # A graph does not remember autocast, so its promotion is made here.
            leaves[i] = tensors.converted(leaves[i], call.checker.dtype(slot.spec))

    def sorted_out(kinds: str) -> list[Any]:
        return [leaf for leaf, letter in zip(leaves, letters, strict=True) if letter in kinds]

    arguments = executable.key, "".join(letters), sorted_out("t"), sorted_out("ib"), sorted_out("f")
    if in_place:
        returned = _in_place_operator(count)(*arguments, sorted_out("m"))
        results = [returned] if count == 1 else list(returned or ())
    else:
        results = _operators.call(*arguments)
        for i, update in zip(changed, results[count:], strict=True):
            leaves[i].copy_(update.detach())

    def unpacked(spec: LeafSpec, value: Tensor) -> Any:
        if isinstance(spec, TensorSpec):
            return value
        size = spec.axes[0].evaluate(call.checker.sizes) if spec.kind == "size" else None
        return value.item() if size is None else size

    return [unpacked(spec, value) for spec, value in zip(executable.spec.results, results, strict=False)]


def _unpack(key: str, layout: str, *lists: Sequence[Any]) -> tuple[Executable, tuple[Any, ...]]:
    """Puts an operator's arguments back in the order of the function's leaves."""
    sources = dict(zip("tifm", map(iter, lists), strict=False))
    return find(key), tuple([bool(next(sources["i"])) if letter == "b" else next(sources[letter]) for letter in layout])


def _packed(results: Sequence[Any]) -> list[Tensor]:
    """An operator gives only tensors, so each number becomes one."""
    return [
        x
        if isinstance(x, Tensor)
        else torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None, device="cpu")
        for x in results
    ]


def _unpack_copies(key: str, layout: str, *lists: Sequence[Any]) -> tuple[Executable, tuple[Any, ...], list[Tensor]]:
    """Like `_unpack`, with a copy in the place of each `mut` leaf. It also gives those copies."""
    executable, given = _unpack(key, layout, *lists)
    leaves, changed = list(given), executable.tables.of(given).changed
    for i in changed:
        leaves[i] = leaves[i].detach().clone(memory_format=torch.contiguous_format)
    return executable, tuple(leaves), [leaves[i] for i in changed]


def _run(executable: Executable, leaves: tuple[Any, ...]) -> list[Tensor]:
    return _packed(executable.run(leaves)[0])


def _call(*arguments: Any) -> list[Tensor]:
    executable, leaves, copies = _unpack_copies(*arguments)
    return _run(executable, leaves) + copies


def _shapes(executable: Executable, leaves: tuple[Any, ...]) -> list[Tensor]:
    """Makes empty results from the function's type alone. Each `?k` is a new unbacked size."""
    call, results = executable.check(leaves, has_values=False), []
    sizes, device = call.checker.sizes, executable.device_of(call)
    for spec in executable.spec.results:
        if not isinstance(spec, TensorSpec):
            results.append(torch.empty((), dtype=tensors.TORCH_DTYPES[NUMBER_DTYPES[spec.kind]], device="cpu"))
            continue
        for name in (name for axis in spec.axes for name in axis.symbols if name not in sizes):
            sizes[name] = torch.library.get_ctx().new_dynamic_size()  # type: ignore[assignment]
        shape: list[Any] = [axis.evaluate(sizes) for axis in spec.axes]
        if spec.block_axis is not None and call.checker.block is not None:
            shape[spec.block_axis : spec.block_axis + 1] = call.checker.block
        results.append(torch.empty(shape, dtype=tensors.TORCH_DTYPES[call.checker.dtype(spec)], device=device))
    return results


def _call_shapes(*arguments: Any) -> list[Tensor]:
    executable, leaves, copies = _unpack_copies(*arguments)
    return _shapes(executable, leaves) + copies


def _token() -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def _forward(
    key: str, layout: str, inputs: list[Tensor], integers: Any, floats: Any, needs: list[bool]
) -> list[Tensor]:
    executable, leaves, copies = _unpack_copies(key, layout, inputs, integers, floats)
    recording, token = autograd.Recording(executable, leaves), _token()
    positions = (i for i, letter in enumerate(layout) if letter == "t")
    among_inputs = {i: n for n, i in enumerate(positions)}
    own = [among_inputs[i] for i in recording.inputs]
    results, residuals = recording.forward([inputs[n] for n in own], [needs[n] for n in own])
    vars(token.untyped_storage())["shapescript"] = recording, residuals, own
    return [*_packed(results), *copies, token]


def _backward(
    key: str, token: Tensor, inputs: list[Tensor], given: list[Tensor | None], needs: list[bool]
) -> list[Tensor]:
    if "shapescript" not in vars(token.untyped_storage()):
        problem = "was copied between forward and backward, as a hook on saved tensors may do in a compiled graph"
        function = find(key).spec
        raise_at(RuntimeError, function.where, f"what `{function.name}` keeps for its gradient {problem}")
    recording, residuals, own = vars(token.untyped_storage())["shapescript"]
    found = dict(zip(own, recording.backward([inputs[n] for n in own], residuals, given), strict=True))
    # The gradients of a list's elements are parts of one tensor, and an operator's results must not be.
    return [
        x.new_zeros(x.shape) if (d := found[n]) is None else d.clone() if d._is_view() else d
        for n, x in enumerate(inputs)
        if needs[n]
    ]


@dataclass
class _ThroughOperators:
    """A call's `autograd.Passes`, for tensors that may be fake."""

    function: FunctionSpec
    key: str
    layout: str
    numbers: tuple[Any, Any]
    needs: Sequence[bool] = ()

    def forward(self, inputs: Sequence[Tensor], needs: Sequence[bool]) -> tuple[list[Any], list[Tensor]]:
        self.needs = list(needs)
        *results, token = _operators.forward(self.key, self.layout, inputs, *self.numbers, self.needs)
        return results, [token]

    def backward(
        self, inputs: Sequence[Tensor], residuals: Sequence[Tensor], given: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        given = given[: len(self.function.results)]
        gradients = iter(_operators.backward(self.key, residuals[0], inputs, given, self.needs))
        return [next(gradients) if is_needed else None for is_needed in self.needs]


def _call_with_autograd(key: str, layout: str, inputs: list[Tensor], integers: Any, floats: Any) -> list[Tensor]:
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        with torch._C._AutoDispatchBelowAutograd():
            return list(_operators.call(key, layout, inputs, integers, floats))
    # A `mut` leaf is overwritten after the call, which autograd would hold against a saved input.
    executable, leaves = _unpack(key, layout, inputs, integers, floats)
    table = executable.tables.of(leaves)
    inputs = [leaves[i].clone() if i in table.changed else leaves[i] for i in table.tensors]
    return autograd.differentiably(_ThroughOperators(executable.spec, key, layout, (integers, floats)), inputs)


def _define(schema: str, run: Any, shapes: Any, with_autograd: Any = torch.library.fallthrough_kernel) -> Any:
    # A call may wait for the device or run Python, and a replayed `forward` would leave its token empty.
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe])
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, with_autograd, "Autograd")
    torch.library.register_fake(f"shapescript::{name}", shapes, lib=_library)
    return getattr(_operators, name)


@functools.cache
def _in_place_operator(count: int) -> Any:
    """There is one for each number of results, as PyTorch must know that to make a writing operator functional."""

    def kernel(run: Any) -> Any:
        def call(*arguments: Any) -> Any:
            results = run(*_unpack(*arguments))
            return results[0] if count == 1 else tuple(results) or None

        return call

    schema = f"call_in_place_{count}({_ARGUMENTS}, Tensor(a!)[] changed) -> ({', '.join(['Tensor'] * count)})"
    return _define(schema, kernel(_run), kernel(_shapes))


def define_for(function: FunctionSpec) -> None:
    """Defines the operator that a function with `mut` arguments needs, which depends on its number of results."""
    if any(p.is_mutable for p in function.parameters):
        _in_place_operator(len(function.results))


_define(f"call({_ARGUMENTS}) -> Tensor[]", _call, _call_shapes, _call_with_autograd)
_define(f"forward({_ARGUMENTS}, bool[] needs) -> Tensor[]", _forward, lambda *a: [*_call_shapes(*a[:-1]), _token()])
_define(
    "backward(str function, Tensor token, Tensor[] tensors, Tensor?[] given, bool[] needs) -> Tensor[]",
    _backward,
    lambda key, token, inputs, given, needs: [x.new_empty(x.shape) for x, n in zip(inputs, needs, strict=True) if n],
)
