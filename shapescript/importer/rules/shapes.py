"""Operators that view, cut, join and pad tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE, ZERO, Size
from shapescript.dialect.types import Axis, DType
from shapescript.importer import layouts, spelling, symbols
from shapescript.importer.arithmetic import Operand, along, apply, arange, cast, full, narrow, operand_as, spell, where
from shapescript.importer.rules.reductions import with_axis
from shapescript.importer.rules.registry import Step, constant, positions, pullback, rule
from shapescript.importer.spelling import Unsupported
from shapescript.importer.terms import Term, same_shape

Extent = Size | int


@rule(
    "view.default _unsafe_view reshape squeeze unsqueeze prims.squeeze prims.split_dim prims.collapse_view prims.view_of"
)
def view(step: Step, x: Term, *_: Any) -> Term:
    return layouts.reshape(x, step.shape)


@rule("permute prims.transpose")
def permute(step: Step, x: Term, order: Sequence[int]) -> Term:
    return layouts.permute(x, [dim % x.rank for dim in order])


@rule("expand")
def expand(step: Step, x: Term, *_: Any) -> Term:
    return layouts.expand(x, step.shape)


@rule("prims.broadcast_in_dim")
def broadcast_in_dim(step: Step, x: Term, shape: Sequence[Extent], kept: Sequence[int]) -> Term:
    return layouts.expand(layouts.unsqueeze(x, *(i for i in range(len(shape)) if i not in kept)), step.shape)


@rule("repeat")
def repeat(step: Step, x: Term, counts: Sequence[Extent]) -> Term:
    pairs = list(zip(map(Size.of, counts), [ONE] * (len(counts) - x.rank) + x.shape, strict=True))
    thin = layouts.reshape(x, [size for _, own in pairs for size in (ONE, own)])
    return layouts.reshape(layouts.expand(thin, [size for pair in pairs for size in pair]), step.shape)


def _index(index: Extent | Term, size: Size) -> Size:
    """An index that may count from the end."""
    if isinstance(index, Term):
        raise Unsupported("a position is taken from a tensor's data")
    index = Size.of(index)
    if sizes.at_least(index, 0) or sizes.at_least(-index, 0 if index.symbols() else 1):
        return index if sizes.at_least(index, 0) else index + size
    # The sign is known only at run time. For a negative index, the last factor is 1.
    return index + size * sizes.minimum(sizes.maximum(-index, 0), 1)


def _start(start: Extent | None, size: Size) -> Size:
    return ZERO if start is None else sizes.maximum(_index(start, size), 0)


@rule("slice.Tensor")
def slice_(step: Step, x: Term, dim: int, start: Extent | None, _: Any, stride: int) -> Term:
    axis = dim % x.rank
    return narrow(x, axis, _start(start, x.shape[axis]), step.shape[axis], constant(stride, "the step"))


@rule("select.int")
def select(step: Step, x: Term, dim: int, index: Operand) -> Term:
    return step.body.let(f"{x}[{':, ' * (dim % x.rank)}{spell(index)}]")


@rule("split_with_sizes split.Tensor")
def split(step: Step, x: Term, _: Any, dim: int) -> list[Term]:
    axis, start, parts = dim % x.rank, ZERO, []
    for i in range(len(step.values)):
        length = step.shape_of(i)[axis]
        parts.append(step.zeros(i) if length == 0 else narrow(x, axis, start, length))
        start += length.concrete()
    return parts


@rule("slice_scatter")
def slice_scatter(step: Step, x: Term, part: Term, dim: int, start: Extent | None, _: Any, stride: int) -> Term:
    axis, part = dim % x.rank, cast(part, x.dtype)
    if same_shape(x.shape, part.shape) or part.shape[axis] == 0:
        return x if part.shape[axis] == 0 else part
    first = _start(start, x.shape[axis])
    last = first + (part.shape[axis] - 1) * constant(stride, "the step") + 1
    cut = f"{':, ' * axis}{spelling.size(first)}:{spelling.size(last)}{f':{stride}' * (stride != 1)}"
    part = layouts.claim(part, [Axis(part.shape[i]) if i == axis else own for i, own in enumerate(x.axes)])
    return step.body.updated(x, lambda own: f"{own}[{cut}] = {part}")


@rule("select_scatter")
def select_scatter(step: Step, x: Term, part: Term, dim: int, index: Operand) -> Term:
    axis, part = dim % x.rank, cast(part, x.dtype)
    part = layouts.claim(part, [*x.axes[:axis], *x.axes[axis + 1 :]])
    return step.body.updated(x, lambda own: f"{own}[{':, ' * axis}{spell(index)}] = {part}")


@rule("cat")
def cat(step: Step, parts: Sequence[Term], dim: int) -> Term:
    shape = step.shape
    axis = dim % len(shape)
    parts = [cast(x, step.dtype) for x in parts if x.rank == len(shape) and x.shape[axis] != 0]
    parts = [
        x
        if same_shape(x.shape, own := [*shape[:axis], x.shape[axis], *shape[axis + 1 :]])
        else layouts.with_shape(x, own)
        for x in parts
    ]
    if len(parts) == 1:
        return parts[0]
    # `concat` looks the name up in the first operand that has it.
    first = parts[0]
    if not first.axes[axis].name:
        name = step.body.new_label(each.name for x in parts for each in x.axes)
        first = layouts.claim(first, [Axis(a.size, name) if i == axis else a for i, a in enumerate(first.axes)])
    first, name = layouts.over(first, [axis])
    return step.body.let(f"concat({', '.join(map(format, [first, *parts[1:]]))}, over={name})")


@rule("flip prims.rev")
def flip(step: Step, x: Term, dims: Sequence[int]) -> Term:
    return along("flip", x, sorted(positions(x, dims))) if dims and x.rank else x


def pad(x: Term, amounts: Sequence[Extent], options: str = "") -> Term:
    """`amounts` are in PyTorch's order: before and after the last axis, then the one before it."""
    pairs = {x.rank - 1 - i // 2: amounts[i : i + 2] for i in reversed(range(0, len(amounts), 2))}
    if not (pairs := {axis: pair for axis, pair in pairs.items() if any(amount != 0 for amount in pair)}):
        return x
    before, after = (spelling.option(side) for side in zip(*pairs.values(), strict=True))
    return along("pad", x, list(pairs), f", {before}, {after}", options)


@rule("constant_pad_nd")
def constant_pad(step: Step, x: Term, amounts: Sequence[Extent], value: Operand) -> Term:
    if ZERO in x.shape:
        return full(step.body, step.shape, step.dtype, value)
    return pad(x, amounts, "" if value == 0 else f", value={spell(operand_as(value, x.dtype))}")


@rule("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(step: Step, x: Term, amounts: Sequence[Extent]) -> Term:
    return pad(x, amounts, ", mode=reflect")


@rule("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(step: Step, x: Term, amounts: Sequence[Extent]) -> Term:
    return pad(x, amounts, ", mode=replicate")


@rule("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def replication_pad_backward(step: Step, gradient: Term, x: Term, amounts: Sequence[Extent]) -> Term:
    return pullback("padded", lambda x: pad(x, amounts, ", mode=replicate"), gradient, x)


@rule("resize")
def resize(step: Step, x: Term, *_: Any) -> Term:
    flat = layouts.flatten(x)
    return layouts.reshape(pad(flat, [0, sizes.product(step.shape) - flat.shape[0]]), step.shape)


@rule("unfold")
def unfold(step: Step, x: Term, dim: int, size: int, stride: int) -> Term:
    x, axis = with_axis(x, dim)
    return along("windows", x, [axis], f", {spelling.size(size)}", f", stride={spelling.size(stride)}")


@rule("diagonal")
def diagonal(step: Step, x: Term, offset: int, first: int, second: int) -> Term:
    pair = [first % x.rank, second % x.rank]
    x = layouts.permute(x, [*(i for i in range(x.rank) if i not in pair), *pair])
    steps, offset = arange(step.body, step.shape[-1]), constant(offset, "the offset")
    return step.body.let(f"{x}[..., {steps} + {max(-offset, 0)}, {steps} + {max(offset, 0)}]")


@rule("diagonal_scatter")
def diagonal_scatter(step: Step, x: Term, part: Term, offset: int, first: int, second: int) -> Term:
    if ZERO in part.shape:
        return x
    first, second, offset = first % x.rank, second % x.rank, constant(offset, "the offset")
    rows, columns = (arange(step.body, x.shape[i], i, x.rank) for i in (first, second))
    along_it = apply(
        "minimum({}, {})", arange(step.body, x.shape[first if offset >= 0 else second]), part.shape[-1] - 1
    )
    spread = layouts.move(
        step.body.let(f"{part}[..., {along_it}]"),
        part.rank - 1,
        (first - (first > second)) if offset >= 0 else (second - (second > first)),
    )
    spread = layouts.unsqueeze(spread, second if offset >= 0 else first)
    return where(apply("{} - {} == {}", columns, rows, offset), spread, x, x.dtype)


def _storage(step: Step) -> tuple[Term, Any, Size]:
    """The elements of the tensor that the first argument is a view of, in the order in which PyTorch stores them.

    Also gives that tensor's fake, and the offset of its first element.
    """
    base = step.node.args[0]
    while isinstance(base, fx.Node) and getattr(base.target, "is_view", False):
        base = base.args[0]
    assert isinstance(base, fx.Node)
    fake = base.meta["val"]
    if (order := symbols.memory_order(fake)) is None or fake.dtype != step.fake(0).dtype:
        raise Unsupported("it reads the memory of a tensor that has gaps in it")
    return layouts.flatten(layouts.permute(step.argument(base), order)), fake, step.size(fake.storage_offset())


@rule("as_strided")
def as_strided(step: Step, _: Term, shape: Sequence[Extent], strides: Sequence[Extent], offset: Extent | None) -> Term:
    flat, base, first = _storage(step)
    value = step.values[0]
    reach = sum((symbols.example(n) - 1) * symbols.example(s) for n, s in zip(value.shape, value.stride(), strict=True))
    start = symbols.example(value.storage_offset()) - symbols.example(base.storage_offset())
    if start < 0 or start + reach >= symbols.example(base.numel()):
        raise Unsupported("it reads memory outside its argument")
    places = full(step.body, [], DType.I64, step.size(value.storage_offset()) - first)
    for i, (size, stride) in enumerate(zip(step.shape, strides, strict=True)):
        places = apply("{} + {} * {}", places, arange(step.body, size, i, len(shape)), stride)
    return step.body.let(f"{flat}[{places}]")
