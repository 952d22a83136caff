"""The `torch.library` operators through which `torch.compile`, `torch.export` and tensor subclasses see a call.

Each takes a function's key, and its leaves sorted by kind, with a `layout` that has a letter for each: `t` for a
tensor, `i`, `b` and `f` for numbers. A number in a result is a rank-0 tensor.

| Operator | Does |
|---|---|
| `call` | Gives the result's leaves, then a new value for each `mut` leaf. It is differentiable. |
| `call_in_place_N` | Gives the result's N leaves, and writes to the `mut` leaves, whose letter is `m`. |
| `forward`, `backward` | What `call` becomes under autograd |

What `forward` keeps hangs on a token tensor. Its shapes thus stay out of the graph, and tracing compiles nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from shapescript.runtime import errors
from shapescript.runtime.call import aliasing, tensors
from shapescript.runtime.call.checker import BLOCK, evaluate
from shapescript.runtime.call.function import Call
from shapescript.runtime.errors import ArtifactError, DTypeError
from shapescript.runtime.native import FUNCTIONS, NativeFunction
from shapescript.runtime.pytorch import autograd, tracing

Tensor = torch.Tensor
_LETTERS = {"tensor": "t", "int": "i", "size": "i", "bool": "b", "float": "f"}
_ARGUMENTS = "str function, str layout, Tensor[] tensors, SymInt[] integers, float[] floats"
_library: Any = torch.library.Library("shapescript", "DEF")  # type: ignore[no-untyped-call]
_operators = torch.ops.shapescript
_traced: dict[str, NativeFunction] = {}  # A graph may outlive the module that it calls.


def find(key: str) -> NativeFunction:
    if key not in _traced:
        function = next((function for (own, _), function in list(FUNCTIONS.items()) if own == key), None)
        if function is None:
            raise ArtifactError(
                f"this graph calls `{key}`; load its file first, with the text and the options that it had"
            )
        _traced[key] = function
    return _traced[key]


def route(function: NativeFunction, call: Call, is_watched: bool) -> list[Any]:
    """Runs a call that PyTorch may have to know about. Gives the result's leaves."""
    if is_watched and torch._C._is_tracing():
        problem = f"`torch.jit.trace` cannot record `{function._name}`; use `torch.export`"
        errors.raise_at(NotImplementedError, function._described["where"], problem)
    found = [leaf for leaf in call.leaves if isinstance(leaf.value, Tensor)]
    for leaf in found:
        if tensors.is_transformed(leaf.value):
            leaf.fail(DTypeError, 'is inside a `torch.func` transform, which needs backend="torch"')
        if is_watched and tensors.has_tangent(leaf.value):
            autograd.refuse(function, "forward-mode derivative")
    if is_watched and torch._C._are_functorch_transforms_active():
        # The arguments are constants to the transform, which would wrap the results before they are written.
        with temporarily_clear_interpreter_stack():
            return route(function, call, bool(tracing.is_watched()))
    for i in call.changed:
        aliasing.check_untracked(call.leaves[i], call.leaves[i].value)
    tracks = torch.is_grad_enabled() and any(leaf.value.requires_grad for leaf in found)
    if is_watched or any(tensors.is_dispatched(leaf.value) for leaf in found):
        return _dispatch(function, call, tracks)
    if tracks:
        inputs = [call.leaves[i].value for i in autograd.input_positions(call)]
        return autograd.differentiably(autograd.Recording(function, call), inputs)
    return function._checked_call(call, function._run)


def _dispatch(function: NativeFunction, call: Call, tracks: bool) -> list[Any]:
    _traced.setdefault(function._key, function)
    checker, in_place = function._check(call, has_values=False), call.changed and not tracks
    letters = [
        "m" if in_place and i in call.changed else _LETTERS[leaf.type["kind"]] for i, leaf in enumerate(call.leaves)
    ]

    def values(kinds: str) -> list[Any]:
        return [leaf.value for leaf, letter in zip(call.leaves, letters, strict=True) if letter in kinds]

    for leaf in call.leaves:  # A graph does not remember autocast, so its promotion is made here.
        if "variable" in leaf.type:
            leaf.value = tensors.converted(leaf.value, checker.dtype(leaf.type))
    arguments, count = (
        (function._key, "".join(letters), values("t"), values("ib"), values("f")),
        len(function._result_types),
    )
    if in_place:
        returned = _in_place_operator(count)(*arguments, values("m"))
        results = [returned] if count == 1 else list(returned or ())
    else:
        results = _operators.call(*arguments)
        for i, update in zip(call.changed, results[count:], strict=True):
            call.leaves[i].value.copy_(update.detach())

    def unpacked(type_: errors.Json, value: Tensor) -> Any:
        size = evaluate(type_["size"], checker.sizes) if type_["kind"] == "size" else None
        return value if type_["kind"] == "tensor" else value.item() if size is None else size

    return [unpacked(type_, value) for type_, value in zip(function._result_types, results, strict=False)]


def _unpack(key: str, layout: str, *lists: Sequence[Any]) -> tuple[NativeFunction, Call]:
    sources = dict(zip("tifm", map(iter, lists), strict=False))
    values = [bool(next(sources["i"])) if letter == "b" else next(sources[letter]) for letter in layout]
    return find(key), find(key)._from_leaves(values)


def _packed(results: Sequence[Any]) -> list[Tensor]:
    return [
        x
        if isinstance(x, Tensor)
        else torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None, device="cpu")
        for x in results
    ]


def _unpack_copies(key: str, layout: str, *lists: Sequence[Any]) -> tuple[NativeFunction, Call, list[Tensor]]:
    """With a copy in place of each `mut` leaf. It gives those too."""
    function, call = _unpack(key, layout, *lists)
    for i in call.changed:
        call.leaves[i].value = call.leaves[i].value.detach().clone(memory_format=torch.contiguous_format)
    return function, call, [call.leaves[i].value for i in call.changed]


def _run(function: NativeFunction, call: Call) -> list[Tensor]:
    return _packed(function._checked_call(call, function._run))


def _call(*arguments: Any) -> list[Tensor]:
    function, call, copies = _unpack_copies(*arguments)
    return _run(function, call) + copies


def _shapes(function: NativeFunction, call: Call) -> list[Tensor]:
    """Empty results, from the function's type alone. Each `?k` is a new unbacked size."""
    checker, results = function._check(call, has_values=False), []
    for type_ in function._result_types:
        if type_["kind"] != "tensor":
            dtype = {"float": torch.float64, "bool": torch.bool}.get(type_["kind"], torch.int64)
            results.append(torch.empty((), dtype=dtype, device="cpu"))
            continue
        shape: list[Any] = []
        for axis in type_["axes"]:
            for name in () if axis == BLOCK else (token[0] for token in axis["value"] if isinstance(token, list)):
                if name not in checker.sizes:
                    checker.sizes[name] = torch.library.get_ctx().new_dynamic_size()  # type: ignore[assignment]
            shape += (checker.block or ()) if axis == BLOCK else [evaluate(axis, checker.sizes)]
        device = function._variant(checker, call).device
        results.append(torch.empty(shape, dtype=tensors.TORCH_DTYPES[checker.dtype(type_)], device=device))
    return results


def _call_shapes(*arguments: Any) -> list[Tensor]:
    function, call, copies = _unpack_copies(*arguments)
    return _shapes(function, call) + copies


def _token() -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def _forward(
    key: str, layout: str, inputs: list[Tensor], integers: Any, floats: Any, needs: list[bool]
) -> list[Tensor]:
    function, call, copies = _unpack_copies(key, layout, inputs, integers, floats)
    places = [i for i, letter in enumerate(layout) if letter == "t"]
    own = [n for n, i in enumerate(places) if i not in call.changed]
    recording, token = autograd.Recording(function, call), _token()
    results, kept = recording.forward([inputs[n] for n in own], [needs[n] for n in own])
    vars(token.untyped_storage())["shapescript"] = recording, kept, own
    return [*_packed(results), *copies, token]


def _backward(
    key: str, token: Tensor, inputs: list[Tensor], given: list[Tensor | None], needs: list[bool]
) -> list[Tensor]:
    if "shapescript" not in vars(token.untyped_storage()):
        problem = "was copied between forward and backward, as a hook on saved tensors may do in a compiled graph"
        errors.raise_at(
            RuntimeError, find(key)._described["where"], f"what `{find(key)._name}` keeps for its gradient {problem}"
        )
    recording, kept, own = vars(token.untyped_storage())["shapescript"]
    found = dict(zip(own, recording.backward([inputs[n] for n in own], kept, given), strict=True))
    # The gradients of a list's elements are parts of one tensor, and an operator's results must not be.
    return [
        x.new_zeros(x.shape) if (d := found[n]) is None else d.clone() if d._is_view() else d
        for n, x in enumerate(inputs)
        if needs[n]
    ]


@dataclass
class _ThroughOperators:
    """A call's `autograd.Passes`, for tensors that may be fake."""

    function: NativeFunction
    layout: str
    numbers: tuple[Any, Any]
    needs: Sequence[bool] = ()

    def forward(self, inputs: Sequence[Tensor], needs: Sequence[bool]) -> tuple[list[Any], list[Tensor]]:
        self.needs = list(needs)
        *results, token = _operators.forward(self.function._key, self.layout, inputs, *self.numbers, self.needs)
        return results, [token]

    def backward(
        self, inputs: Sequence[Tensor], kept: Sequence[Tensor], given: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        given = given[: len(self.function._result_types)]
        gradients = iter(_operators.backward(self.function._key, kept[0], inputs, given, self.needs))
        return [next(gradients) if is_needed else None for is_needed in self.needs]


def _call_with_autograd(key: str, layout: str, inputs: list[Tensor], integers: Any, floats: Any) -> list[Tensor]:
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        with torch._C._AutoDispatchBelowAutograd():
            return list(_operators.call(key, layout, inputs, integers, floats))
    # A `mut` leaf is overwritten after the call, which autograd would hold against a saved input.
    _, call = _unpack(key, layout, inputs, integers, floats)
    inputs = [
        leaf.value.clone() if i in call.changed else leaf.value
        for i, leaf in enumerate(call.leaves)
        if layout[i] == "t"
    ]
    return autograd.differentiably(_ThroughOperators(find(key), layout, (integers, floats)), inputs)


def _define(schema: str, run: Any, shapes: Any, with_autograd: Any = torch.library.fallthrough_kernel) -> Any:
    # A call may wait for the device or run Python, and a replayed `forward` would leave its token empty.
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe])
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, with_autograd, "Autograd")
    torch.library.register_fake(f"shapescript::{name}", shapes, lib=_library)
    return getattr(_operators, name)


@functools.cache
def _in_place_operator(count: int) -> Any:
    """PyTorch can make a writing operator functional only if it knows the number of results."""

    def kernel(run: Any) -> Any:
        def call(*arguments: Any) -> Any:
            results = run(*_unpack(*arguments))
            return results[0] if count == 1 else tuple(results) or None

        return call

    schema = f"call_in_place_{count}({_ARGUMENTS}, Tensor(a!)[] changed) -> ({', '.join(['Tensor'] * count)})"
    return _define(schema, kernel(_run), kernel(_shapes))


def define_for(function: NativeFunction) -> None:
    if any("mutable" in p for p in function._parameters):
        _in_place_operator(len(function._result_types))


_define(f"call({_ARGUMENTS}) -> Tensor[]", _call, _call_shapes, _call_with_autograd)
_define(f"forward({_ARGUMENTS}, bool[] needs) -> Tensor[]", _forward, lambda *a: [*_call_shapes(*a[:-1]), _token()])
_define(
    "backward(str function, Tensor token, Tensor[] tensors, Tensor?[] given, bool[] needs) -> Tensor[]",
    _backward,
    lambda key, token, inputs, given, needs: [x.new_empty(x.shape) for x, n in zip(inputs, needs, strict=True) if n],
)
