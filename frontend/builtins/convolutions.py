"""Convolutions. Each is one contraction, with the input's sliding windows or, transposed, followed by their sum."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from shapescript.dialect import sizes, sliding
from shapescript.dialect.sizes import ONE, Size
from shapescript.dialect.types import Axis, Kind, TensorType
from shapescript.frontend.builtins.registry import Use, builtin
from shapescript.frontend.diagnostics import count, error
from shapescript.frontend.rules import axes, slides
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.promotion import common_dtype
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value

_OPTIONS = "stride? padding? dilation? groups? channels?"


def _operands(use: Use) -> tuple[Expr, Expr, int, slides.Sliding]:
    """Gives the input, the weight, the position of the input's channels, and the options."""
    x, weight = use.tensor("x", Kind.FLOAT), use.tensor("weight", Kind.FLOAT)
    common_dtype([x, weight], use.user, use.span)
    over = slides.ordered_axes(use.scope, x, use.nodes["over"])
    if len(over) > 3:
        raise error("E0301", f"{use.user} works over one to three axes", use.nodes["over"].span)
    if weight.tensor.rank != len(over) + 2:
        message = f"over {count(len(over), 'axis')}, a weight has {len(over) + 2} axes"
        note = "two for the channels, and then one for each axis of `over=`"
        raise error("E0415", message, weight.span, axes.describe(weight), note=note)
    channels = axes.find(use.scope, x, use.nodes["channels"]) if "channels" in use.nodes else over[0] - 1
    if channels < 0 or channels in over:
        help = "name their axis with `channels=`, which is not one of `over=`"
        raise error("E0415", f"{use.user} finds no axis of channels", use.span, axes.describe(x), help=help)
    slides.expect_no_block(x, [channels, *over], use.user)
    slides.expect_no_block(weight, range(weight.tensor.rank), use.user)
    return x, weight, channels, slides.Sliding(use.scope, use.nodes, use.span, over)


def _groups(use: Use, divided: Size) -> Size:
    """`divided` is the size of the weight's first axis, which holds the channels of all groups."""
    (groups,) = slides.Sliding(use.scope, use.nodes, use.span, [0]).option("groups", 1)
    if sizes.divide_exactly(divided, groups) is None:
        problem = "{0} channels cannot be divided into {1} groups"
        if divided.constant is not None and groups.constant is not None:
            raise error("E0415", problem.format(divided.constant, groups.constant), use.span)
        site = tree.Site("ShapeError", use.span, problem)
        ops.require(use.scope, [(divided % groups, "==", sizes.ZERO)], site, divided, groups)
    return groups


def _expect_channels(use: Use, x: Expr, weight: Expr, found: Size, wanted: Size, is_open: bool) -> None:
    """With `is_open`, the number of groups comes with the call, so only the call can compare the two."""
    if use.scope.same_size(found, wanted, use.span):
        return
    if is_open and not sizes.never_equal(found, wanted):
        site = tree.Site("ShapeError", use.span, "the input has {0} channels, but the weight takes {1}")
        return ops.require(use.scope, [(found, "==", wanted)], site, found, wanted)
    message = f"the input has {axes.with_value(found)} channels, but the weight takes {axes.with_value(wanted)}"
    help = None if sizes.never_equal(found, wanted) else "if they are equal, say so with `as`"
    raise error("E0415", message, use.span, axes.describe(x), axes.describe(weight), help=help)


def _result(use: Use, x: Expr, channels: int, made: Axis, lengths: dict[int, Size]) -> TensorType:
    own = list(slides.resized(x.tensor, lengths).axes)
    is_taken = any(axis.name == made.name for i, axis in enumerate(own) if i != channels)
    own[channels] = Axis(made.size) if is_taken else made
    ops.require_shape(use.scope, type_ := TensorType(x.tensor.dtype, tuple(own)), use.span)
    return type_


def _conv_rule(use: Use) -> Expr:
    x, weight, channels, options = _operands(use)
    made, taken, *window = weight.tensor.axes
    groups = _groups(use, made.size)
    _expect_channels(use, x, weight, x.tensor.shape[channels], taken.size * groups, bool(groups.symbols()))
    found: Any = options.slides(x, [axis.size for axis in window])
    type_ = _result(use, x, channels, made, {slide[0]: slide[-1] for slide in found})
    return use.apply(type_, x, weight, channels=channels, slides=found, groups=groups)


def _transposed_rule(use: Use) -> Expr:
    x, weight, channels, options = _operands(use)
    taken, made, *window = weight.tensor.axes
    groups, scope = _groups(use, taken.size), use.scope
    _expect_channels(use, x, weight, x.tensor.shape[channels], taken.size, is_open=False)
    given = [options.option(*x) for x in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0))]
    found, lengths = [], {}
    for axis, own, stride, padding, dilation, extra in zip(options.over, window, *given, strict=True):
        for size in (own.size, x.tensor.shape[axis]):
            slides.require_at_least(scope, size, ONE, use.span, f"{use.user} needs axes of at least {{1}}, not {{0}}")
        problem = "the greater of `stride` and `dilation` is {0}, but `output_padding` needs it to be {1}"
        slides.require_at_least(scope, sizes.maximum(stride, dilation), extra + 1, use.span, problem)
        lengths[axis] = (x.tensor.shape[axis] - 1) * stride - 2 * padding + dilation * (own.size - 1) + extra + 1
        slides.require_at_least(scope, lengths[axis], ONE, use.span, "the padding leaves {0} elements, and not {1}")
        found.append((axis, own.size, stride, padding, dilation, x.tensor.shape[axis]))
    type_ = _result(use, x, channels, made if groups == 1 else Axis(made.size * groups), lengths)
    return use.apply(
        type_, x, weight, channels=channels, slides=tuple(found), groups=groups, lengths=tuple(lengths.values())
    )


def _grouped(x: Value, axis: int, groups: Size, each: Size) -> Value:
    """Splits an axis of channels into the groups and the channels of one."""
    parts = [[i] for i in range(axis)], [[i] for i in range(axis + 2, x.rank + 1)]
    return x.ungroup([*parts[0], [axis, axis + 1], *parts[1]], [*x.shape[:axis], groups, each, *x.shape[axis + 1 :]])


def _ungrouped(x: Value, axis: int) -> Value:
    return x.regroup([[i, i + 1] if i == axis else [i] for i in range(x.rank) if i != axis + 1])


class _Layout:
    """Labels the axes of the contraction. Those of the tensor with the windows go by position, once it is grouped."""

    def __init__(self, rank: int, channels: int, fields: Sequence[Any]) -> None:
        self.group, self.channel = channels, channels + 1
        self.slides = [sliding.Slide(axis + (axis > channels), *rest) for axis, *rest in fields]
        self.inner, axes = sliding.inner_labels(self.slides), list[Hashable](range(rank + 1))
        # The summed axes stand together, and whichever axis is contiguous in memory stays the last.
        self.is_channels_last = self.channel == rank
        cut = self.channel + (not self.is_channels_last)
        self.windows = [*axes[:cut], *self.inner, *axes[cut:]]
        self.other_side = ["other" if label == self.channel else label for label in axes]

    def weight(self, weight: Value, groups: Size) -> tuple[Value, list[Hashable]]:
        """A weight's first axis has the other side's channels, and its second those of the windows."""
        each = sizes.divide_exactly(weight.shape[0], groups) or weight.shape[0] // groups
        inner = [[3 + i] for i, slide in enumerate(self.slides) if slide.size != 1]
        grouped = _grouped(weight, 0, groups, each)
        if self.is_channels_last:
            return grouped.regroup([[0], [1], *inner, [2]]), [self.group, "other", *self.inner, self.channel]
        return grouped.regroup([[0], [1], [2], *inner]), [self.group, "other", self.channel, *self.inner]


@builtin("conv", f"x weight over {_OPTIONS}", _conv_rule, "_ss.conv({0}, {1}, {channels}, {slides}, {groups})")
def conv(g: Builder, x: Value, weight: Value, channels: int, slides: Sequence[Any], groups: Size) -> Value:
    layout = _Layout(x.rank, channels, slides)
    grouped, (factor, labels) = _grouped(x, channels, groups, weight.shape[1]), layout.weight(weight, groups)
    windows = sliding.unfold_padded(grouped, layout.slides, layout.windows, 0, may_overhang=False)
    return _ungrouped(g.contract(factor, labels, windows, layout.windows, layout.other_side), channels).to(x.dtype)


@builtin(
    "conv_transpose",
    "x weight over stride? padding? output_padding? dilation? groups? channels?",
    _transposed_rule,
    "_ss.conv_transpose({0}, {1}, {channels}, {slides}, {groups}, {lengths})",
)
def conv_transpose(
    g: Builder, x: Value, weight: Value, channels: int, slides: Sequence[Any], groups: Size, lengths: Sequence[Size]
) -> Value:
    """It is the gradient of `conv` with respect to the input."""
    from shapescript.dialect.autodiff.gathers import gather_gradient  # Checking a program must not load MLIR.

    layout = _Layout(x.rank, channels, slides)
    factor, labels = layout.weight(weight, groups)
    grouped = _grouped(x, channels, groups, factor.shape[1])
    changed = {layout.channel: weight.shape[1]} | {s.axis: n for s, n in zip(layout.slides, lengths, strict=True)}
    shape = [changed.get(i, size) for i, size in enumerate(grouped.shape)]
    windows = g.contract(factor, labels, grouped, layout.other_side, layout.windows)
    windows, lines = sliding.transposed(windows, layout.slides, layout.windows, shape)
    total = gather_gradient(windows, g.places(lines, shape, windows.shape), lines, shape, None, in_place=False)
    return _ungrouped(total, channels).to(x.dtype)
