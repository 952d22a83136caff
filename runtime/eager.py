"""What the code from `shapescript build` calls: its checks, and the few ops that PyTorch spells in several steps.

Users keep such files, so what is here stays compatible.
"""

from __future__ import annotations

import contextvars
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from shapescript.runtime import errors
from shapescript.runtime.call import externs, printing, tensors
from shapescript.runtime.call.attributes import attribute
from shapescript.runtime.call.blocks import join_block, split_block
from shapescript.runtime.call.checked import CheckedCall
from shapescript.runtime.call.checker import Checker
from shapescript.runtime.call.frozen import unwrapped
from shapescript.runtime.call.function import BaseFunction
from shapescript.runtime.call.slots import SlotTables
from shapescript.runtime.eager_random import dropout as dropout
from shapescript.runtime.eager_random import normal as normal
from shapescript.runtime.eager_random import perturbed as perturbed
from shapescript.runtime.eager_random import stream as stream
from shapescript.runtime.eager_random import uniform as uniform
from shapescript.runtime.eager_windows import adaptive_pool as adaptive_pool
from shapescript.runtime.eager_windows import avg_pool as avg_pool
from shapescript.runtime.eager_windows import conv as conv
from shapescript.runtime.eager_windows import conv_transpose as conv_transpose
from shapescript.runtime.eager_windows import max_pool as max_pool
from shapescript.runtime.eager_windows import pad_axes as pad_axes
from shapescript.runtime.eager_windows import resize as resize
from shapescript.runtime.eager_windows import windows as windows
from shapescript.runtime.errors import Json
from shapescript.runtime.settings import Checks
from shapescript.runtime.ssx.entry_specs import ExternSpec, SiteSpec
from shapescript.runtime.ssx.specs import FunctionSpec, NumberSpec, read_function
from shapescript.runtime.values import nest

Tensor = torch.Tensor
# For each choice of dtypes, joined by commas: what checks the domains of the arguments, if anything, and the body.
Variants = Mapping[str, tuple[Callable[..., None] | None, Callable[..., Any]]]
_device = contextvars.ContextVar("device", default=torch.device("cpu"))  # noqa: B039
device = _device.get
at = np.s_
_steps = contextvars.ContextVar("steps", default="")  # how a message names the loops around the calls under way


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for member in value:
            yield from _leaves(member)
    else:
        yield value


def _as_tuples(name: str, fields: tuple[str, ...]) -> Callable[..., tuple[Any, ...]]:
    return lambda *parts: parts


class _EagerFunction(BaseFunction):
    """A function whose body is PyTorch code.

    The body takes structs as tuples, then the seed if it is random, and then the generic sizes that are not parameters.
    It gives its result, and then the new value of each `mut` argument.
    """

    def __init__(self, spec: FunctionSpec, devices: Sequence[str], strict: bool, variants: Variants) -> None:
        super().__init__(spec, devices)
        self._strict, self._variants, self._tables = strict, variants, SlotTables(spec)
        self.__module__ = next(iter(variants.values()))[1].__module__

    def _check(self, leaves: Sequence[Any]) -> CheckedCall:
        leaves = unwrapped(leaves)
        return CheckedCall(self._spec, self._tables.of(leaves), leaves, Checker(self._devices, self._strict))

    def _arguments(self, call: CheckedCall) -> list[Any]:
        """What the body takes."""
        leaves = (join_block(slot.spec, leaf) for slot, leaf in zip(call.table.slots, call.leaves, strict=True))
        passed = [p.name for p in self._spec.parameters if isinstance(p.spec, NumberSpec) and p.spec.kind == "size"]
        sizes = [call.checker.sizes[name] for name in self._spec.generics if name not in passed]
        return [*(nest(p.spec, leaves, _as_tuples) for p in self._spec.arguments), *sizes]

    def _unchecked(self, values: Sequence[Any]) -> Callable[[], Any]:
        """Gives a call of the PyTorch code alone, which is the fair baseline for a timing."""
        call = self._check(self._flatten(values, {}))
        (_, body), arguments = self._variants[",".join(call.dtypes)], self._arguments(call)
        return lambda: body(*arguments)

    def _run(self, leaves: tuple[Any, ...]) -> Sequence[Any]:
        call = self._check(leaves)
        if torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in call.leaves):
            for i in call.table.changed:  # A gradient may need what a `mut` argument was before it is overwritten.
                call.leaves[i] = call.leaves[i].clone()
        (check_domains, body), arguments = self._variants[",".join(call.dtypes)], self._arguments(call)
        token, outer_steps = _device.set(torch.device(call.checker.device or "cpu")), _steps.set("")
        try:
            if check_domains:
                check_domains(*arguments)
            with tensors.without_autocast(device().type):
                outputs = body(*arguments)
        except tuple(errors.CHECK_ERRORS.values()) as error:
            raise error.with_traceback(_last_frame(error)) from None
        finally:
            _device.reset(token)
            _steps.reset(outer_steps)
        fresh = [
            x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in _leaves(outputs)
        ]
        results = [split_block(*pair, call.checker.block) for pair in zip(self._spec.results, fresh, strict=False)]
        return call.finish(results, fresh[len(results) :])


def _last_frame(error: BaseException) -> Any:
    """Gives the traceback's frame at the `.ss` line. Those of the generated code would only distract."""
    frames = error.__traceback__
    while frames and frames.tb_next:
        frames = frames.tb_next
    return frames


def in_steps(function: Callable[..., Any], text: str, *steps: int) -> Callable[..., Any]:
    """Gives the function for a call inside loops. Its checks add `text`, formatted with `steps`, to their messages."""

    def call(*arguments: Any) -> Any:
        token = _steps.set(text.format(*steps) + _steps.get())
        try:
            return function(*arguments)
        finally:
            _steps.reset(token)

    return call


def _site(site: Json) -> SiteSpec:
    return SiteSpec.read(site | {"message": site["message"] + _steps.get().replace("{", "{{").replace("}", "}}")})


def _bare(x: Tensor) -> Tensor:
    """Takes off the wrappers that a `grad` in the program has put on a tensor."""
    while torch._C._functorch.is_gradtrackingtensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x.detach()


def show(described: Json, *values: Any) -> None:
    with torch._C._DisableFuncTorch():
        arrays = [tensors.to_array(_bare(x).cpu()) if isinstance(x, Tensor) else x for x in values]
    printing.show(described, arrays)


class Module:
    """What a built file keeps about itself: its interface, and which checks it makes."""

    def __init__(self, interface: Json, checks: str = "always", value_checks: str = "debug") -> None:
        self.interface, self.checks = interface, Checks(checks, value_checks)
        errors.register_sources(interface["sources"])

    def export(self, variants: Mapping[str, Variants]) -> tuple[Callable[[str], Any], list[str]]:
        """Gives a module's `__getattr__` and `__all__`. As a global, a function called `max` would hide Python's."""
        functions = self.interface["functions"]
        exported = {name: attribute(value) for name, value in self.interface["values"].items()}
        exported |= {
            name: _EagerFunction(read_function(functions[name]), self.interface["devices"], self.checks.shapes, v)
            for name, v in variants.items()
        }

        def find(name: str) -> Any:
            if name not in exported:
                raise AttributeError(f"{self.interface['path']} has no `{name}`")
            return exported[name]

        return find, list(exported)

    def fail(self, site: Json, *values: int) -> None:
        if self.checks.shapes or site["error"] != "ShapeError":
            _site(site).fail(values)

    def check_values(self, x: Tensor, low: float, high: float, ends: str, site: Json, *values: int) -> None:
        """Checks that `x` lies in a range. `ends` is `[]`, with a round bracket for each end that is left out."""
        if x.numel():
            least, greatest = x.detach().to(torch.float64 if x.is_floating_point() else torch.int64).aminmax()
            holds = (least > low if ends[0] == "(" else least >= low) & (
                greatest < high if ends[1] == ")" else greatest <= high
            )
            if x.is_cuda:
                torch._assert_async(holds, f"{site['where']}: {site['message'].format(*values, found='other values')}")
            elif not holds:
                _site(site).fail(values, (least.item(), greatest.item()))

    def check_all(self, holds: Tensor | bool, site: Json, *steps: int) -> None:
        """Makes an `assert`."""
        if not isinstance(holds, Tensor):
            if not holds:
                _site(site).fail(steps)
        elif holds.is_cuda:
            torch._assert_async(holds.all(), f"{site['where']}: {site['message'].format(*'?' * holds.ndim, *steps)}")
        elif not holds.all():
            first = int(holds.flatten().to(torch.uint8).argmin())
            _site(site).fail([*map(int, np.unravel_index(first, tuple(holds.shape))), *steps])

    def check_domain(self, *arguments: Any) -> None:
        if self.checks.values:
            self.check_values(*arguments)

    def call_extern(self, described: Json, *arguments: Any) -> tuple[Any, ...]:
        copies = [x.clone() if isinstance(x, Tensor) else x for x in _leaves(arguments)]
        sizes, results = externs.call_extern(extern := ExternSpec.read(described), copies, device())
        return nest(extern.function.result, iter(results), _as_tuples), *sizes


def number(value: Any) -> Any:
    """A Python number as a rank-0 tensor that loses nothing."""
    return (
        value
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    )


def wrapped(value: int) -> int:
    """Wraps an int round to 64 bits, as the language does. Python's grow without limit."""
    return (value + 2**63) % 2**64 - 2**63


def full(shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor:
    """Unlike `torch.full`, it rounds a float that is too large to infinity."""
    return torch.full(tuple(shape), number(value).to(dtype).item(), dtype=dtype, device=device())


def derivatives(function: Callable[..., Any], order: int) -> Callable[..., Any]:
    """Gives a function for the pair of `function`'s derivatives of one order less, and of this order."""
    inner: Callable[..., Any] = (
        function if order == 1 else lambda *arguments: derivatives(function, order - 1)(*arguments)[1]
    )

    def pair(first: Any, *others: Any) -> Any:
        leaves, structure = pytree.tree_flatten(first)
        floats = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()]

        def of_floats(*given: Tensor) -> Any:
            changed = dict(zip(floats, given, strict=True))
            return inner(pytree.tree_unflatten([changed.get(i, x) for i, x in enumerate(leaves)], structure), *others)

        vjp: Callable[..., Any] = torch.func.vjp
        value, pull_back = vjp(of_floats, *(leaves[i] for i in floats))
        found = dict(zip(floats, pull_back(torch.ones_like(value)), strict=True))
        zeros = (torch.zeros_like(x) if isinstance(x, Tensor) else type(x)() for x in leaves)
        return value, pytree.tree_unflatten([found.get(i, zero) for i, zero in enumerate(zeros)], structure)

    return pair


def fits(shape: Sequence[int], width: int) -> bool:
    return math.prod(max(abs(size), 1) for size in shape) * width < 2**62


def divide(a: float, b: float) -> Any:
    return (number(a) / number(b)).item()


def _floored(
    function: Callable[[Tensor, Tensor], Tensor], by_minus_one: Callable[[Tensor], Tensor]
) -> Callable[[Tensor, Tensor], Tensor]:
    """Makes a division that keeps -1 out of the divisor, as the least integer divided by that traps in hardware."""

    def apply(a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point() or not a.dtype.is_signed:
            return function(a, b)
        return torch.where(b == -1, by_minus_one(a), function(a, torch.where(b == -1, 1, b)))

    return apply


floor_divide = _floored(operator.floordiv, operator.neg)
remainder = _floored(operator.mod, torch.zeros_like)


def updated(x: Tensor, key: Any, part: Tensor, copy: bool = True) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format) if copy else x
    x[key] = part
    return x


def joined(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x`, with `axes` as one last axis."""
    return x.movedim(tuple(axes), tuple(range(-len(axes), 0))).flatten(-len(axes))


def along(x: Tensor, axes: Sequence[int], function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Applies a function that works along the last axis."""
    last = tuple(range(-len(axes), 0))
    return function(joined(x, axes), *arguments).reshape(x.movedim(tuple(axes), last).shape).movedim(last, tuple(axes))


def normalise(x: Tensor, axes: Sequence[int], function: Callable[..., Tensor], eps: float) -> Tensor:
    return along(x, axes, lambda rows: function(rows, rows.shape[-1:], eps=eps) if rows.numel() else rows)


def variance(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.var(dim=tuple(axes), correction=0) if x.numel() else x.mean(dim=tuple(axes))


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Narrow floats are summed in f32 from the first product to the last, and integers keep their dtype."""
    dtype = operands[0].dtype
    wide = torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int64)
    return torch.einsum(equation, *(x.to(wide) for x in operands)).to(dtype)


def pad(x: Tensor, axis: int, before: int, after: int, value: float) -> Tensor:
    margins = [full((*x.shape[:axis], size, *x.shape[axis + 1 :]), value, x.dtype) for size in (before, after)]
    return torch.cat([margins[0], x, margins[1]], dim=axis)


def coordinate(positions: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    return positions // max(math.prod(shape[axis + 1 :]), 1) % max(shape[axis], 1)


def scatter_add(x: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else x.dtype
    return x.to(wide).index_add(0, ids, rows.to(wide)).to(x.dtype)


def replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def numbered(shape: Sequence[int]) -> Tensor:
    """Returns a tensor whose elements hold their own positions, in row-major order."""
    return torch.arange(math.prod(shape), device=device()).view(tuple(shape))


def scattered(x: Tensor, numbers: Tensor, values: Tensor, leading: int, function: str) -> Tensor:
    """Combines `values` into `x` by "add", "max" or "replace". `numbers` counts through the first `leading` axes."""
    table, ids = x.reshape(math.prod(x.shape[:leading]), math.prod(x.shape[leading:])), numbers.flatten()
    rows = values.reshape(len(ids), table.shape[1])
    if function == "add":
        table = scatter_add(table, ids, rows)
    elif function == "max":
        table = table.scatter_reduce(0, ids[:, None].expand_as(rows), rows, "amax")
    elif len(ids):  # PyTorch's own assignment does not say which of equal ids wins, and gives them all the gradient.
        last = ids.new_full([len(table)], -1).scatter_reduce(0, ids, numbered([len(ids)]), "amax")
        table = torch.where(last[:, None] < 0, table, rows[last])
    return table.reshape(x.shape)


def scan(combine: Callable[..., Any], *sequences: Tensor) -> tuple[Tensor, ...]:
    """Scans along the first axis, one element at a time."""
    totals = list(zip(*sequences, strict=True))
    for i in range(1, len(totals)):
        totals[i] = tuple(_leaves(combine(*totals[i - 1], *totals[i])))
    return tuple(map(torch.stack, zip(*totals, strict=True))) if totals else sequences
