"""`rearrange`, `reduce`, `repeat`, `einsum` and `split`: the builtins that take a pattern."""

from __future__ import annotations

from collections.abc import Sequence

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE, Size
from shapescript.dialect.types import Axis, TensorType
from shapescript.frontend.builtins import contractions, reductions
from shapescript.frontend.builtins.registry import Use, composite
from shapescript.frontend.diagnostics import count, error, unknown
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.axes import describe, with_value
from shapescript.frontend.rules.promotion import expect_tensor
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import TupleType

Side = list[list[str]]  # One side of a pattern lists the labels of each axis's factors.
_REDUCTIONS = ("sum", "mean", "max", "min", "prod", "any", "all")
_MAX_LABELS = 52
_USAGE = {
    "rearrange": ("a tensor and a pattern", "x, i j -> j i"),
    "reduce": ("a tensor, a pattern and a reduction", "x, i j -> i, sum"),
    "repeat": ("a tensor and a pattern", "x, i -> i r, r=3"),
    "split": ("a tensor and a pattern", "x, i (2 j) -> i j"),
    "einsum": ("tensors, a colon and a pattern", "x, y: i j, j k -> i k"),
}


def _flat(side: Side) -> list[str]:
    return [label for group in side for label in group]


class _Pattern:
    """A call's pattern, matched against its operands. Numbers and the axes under `...` get made-up labels."""

    def __init__(self, use: Use, extra: int = 0) -> None:
        self.use, self.scope = use, use.scope
        nodes = [a.value for a in use.call.arguments if not a.keyword]
        at = next((i for i, node in enumerate(nodes) if isinstance(node, s.Pattern)), None)
        if at is None or at == 0 or (at > 1 and use.name != "einsum") or len(nodes) != at + 1 + extra:
            wanted, example = _USAGE[use.name]
            raise error("E0407", f"{use.user} takes {wanted}", use.span, help=f"write it like `{use.name}({example})`")
        self.operands = use.scope.each(lambda node: expect_tensor(use.scope.check(node), use.user), nodes[:at])
        pattern, self.extra = nodes[at], nodes[at + 1 :]
        assert isinstance(pattern, s.Pattern)
        if len(pattern.inputs) != at:
            message = f"this pattern has {count(len(pattern.inputs), 'input')}, for {count(at, 'operand')}"
            raise error("E0407", message, pattern.span)
        self.span = pattern.span
        self.factors: dict[str, Axis] = {}
        self.spans: dict[str, Span] = {}
        self.block: list[str] | None = None
        self._read_given_sizes(pattern)
        self.inputs = [self._side(groups, value) for groups, value in zip(pattern.inputs, self.operands, strict=True)]
        self._solve()
        self.output = self._side(pattern.output, None)
        self._bind()

    def _read_given_sizes(self, pattern: s.Pattern) -> None:
        names = {
            f.text: f
            for side in (*pattern.inputs, pattern.output)
            for g in side
            for f in g.factors
            if isinstance(f, s.Name)
        }
        self.factors |= {text: axis for text, name in names.items() if (axis := self.scope.fixed_axis(name))}
        self.rigid = set(self.factors)
        for argument in self.use.call.arguments:
            if name := argument.keyword:
                if name.text not in names:
                    raise unknown("E0407", f"the pattern has no `{name.text}`", name.span, names)
                size = self.scope.annotations().size(argument.value)
                ops.require_size(self.scope, size, argument.value.span)
                known = self.factors.setdefault(name.text, Axis(size, name.text))
                if not self.scope.same_size(known.size, size, name.span):
                    raise error("E0407", f"{with_value(known.size)} cannot be given another size", argument.value.span)

    def _block(self, node: s.Node, groups: Sequence[s.PatternAxis], value: Expr | None) -> list[str]:
        if value is not None:
            labels = [f"...{i}" for i in range(max(value.tensor.rank - len(groups) + 1, 0))]
            if self.block not in (None, labels):
                raise error(
                    "E0407", "`...` stands for different numbers of axes in two operands", node.span, describe(value)
                )
            self.block = labels
        if self.block is None:
            raise error("E0407", "`...` is on the right of this pattern only", node.span)
        return self.block

    def _side(self, groups: Sequence[s.PatternAxis], value: Expr | None) -> Side:
        side: Side = []
        if len(dots := [f for group in groups for f in group.factors if isinstance(f, s.AnyAxes)]) > 1:
            raise error("E0407", "each side of a pattern can have only one `...`", dots[1].span)
        for group in groups:
            labels: list[str] = []
            for factor in group.factors:
                match factor:
                    case s.Name(_, text):
                        found = [text]
                    case s.Literal(span, int(number)):
                        found = [f"#{span.start}"] * (number != 1)
                        self.factors |= dict.fromkeys(found, Axis(Size.of(number)))
                    case s.AnyAxes() if value is None or not group.bracketed:
                        found = self._block(factor, groups, value)
                    case _:
                        raise error("E0407", f"`{factor.span.text}` cannot stand here", factor.span)
                for label in found:
                    repeated = label in labels + _flat(side)
                    if repeated and (self.use.name != "einsum" or value is None or label in self.rigid):
                        help = "a name in a pattern is one axis, so give the second another name"
                        raise error(
                            "E0407",
                            f"`{factor.span.text}` is on this side of the pattern twice",
                            factor.span,
                            help=help,
                        )
                    self.spans.setdefault(label, factor.span)
                labels += found
            side += _apart(labels) if not group.bracketed and isinstance(group.factors[0], s.AnyAxes) else [labels]
        if value is not None:
            self._check_names(side, value)
        return side

    def _check_names(self, side: Side, value: Expr) -> None:
        axes = value.tensor.axes
        if len(side) != len(axes):
            raise error(
                "E0407",
                f"the pattern gives this {count(len(side), 'axis')}, but it has {len(axes)}",
                self.span,
                describe(value),
            )
        for i, (group, axis) in enumerate(zip(side, axes, strict=True)):
            if axis.is_block and not (group and group[0].startswith("...")):
                raise error("E0407", "the axes under `...` match only `...`", self.span, describe(value))
            if len(group) == 1 and group[0] != axis.name:
                for j in (j for j, other in enumerate(axes) if other.name == group[0] and side[j] != group):
                    message = f"the pattern calls axis {i + 1} `{group[0]}`, but that is the name of axis {j + 1}"
                    raise error(
                        "E0408",
                        message,
                        self.spans[group[0]],
                        describe(value),
                        help="write the operand's axes in their own order",
                    )

    def _solve(self) -> None:
        """Reads each unknown factor from the axis that it is part of, and checks the rest."""
        pending = [
            (g, axis, v)
            for side, v in zip(self.inputs, self.operands, strict=True)
            for g, axis in zip(side, v.tensor.axes, strict=True)
        ]
        while pending:
            pending.sort(key=lambda item: sum(label not in self.factors for label in item[0]))
            group, axis, value = pending.pop(0)
            missing = [label for label in group if label not in self.factors]
            known = sizes.product(self.factors[label].size for label in group if label in self.factors)
            span = self.spans[group[0]] if group else self.span
            if len(missing) > 1:
                message = f"the sizes of `{missing[0]}` and `{missing[1]}` cannot both be inferred"
                raise error("E0407", message, span, help=f"give one, as in `{missing[1]}=4`")
            if missing:
                size = axis.size if len(group) == 1 else sizes.divide_exactly(axis.size, known)
                if size is None:
                    help = (
                        f"claim that it is, with `as` and the axis `?{missing[0]}*{Axis(known)}`"
                        if axis.size.symbols()
                        else None
                    )
                    relation = "is not known to be" if axis.size.symbols() or known.symbols() else "is not"
                    message = f"{with_value(axis.size)} {relation} a multiple of {with_value(known)}"
                    raise error("E0403", message, span, describe(value), help=help)
                self.factors[missing[0]] = axis if missing[0].startswith("...") else Axis(size, missing[0])
            elif not self.scope.same_size(known, axis.size, span):
                message = f"the pattern has {with_value(known)} where the operand has {with_value(axis.size)}"
                fixed = [label for label in group if label in self.rigid]
                note = (
                    f"`{fixed[0]}` is a dim or a generic, so a pattern cannot give it another size" if fixed else None
                )
                raise error("E0407", message, span, describe(value), note=note)

    def _bind(self) -> None:
        for label in _flat(self.output):
            if label not in self.factors:
                # A name from an earlier pattern or claim still has its size.
                if self.use.name != "repeat" or label not in self.scope.axes:
                    help = f"give its size, as in `{label}=3`" if self.use.name == "repeat" else None
                    raise unknown(
                        "E0407", f"`{label}` is not on the left of the pattern", self.spans[label], self.factors, help
                    )
                self.factors[label] = self.scope.axes[label]
        if len(self.factors) > _MAX_LABELS:
            raise error("E0105", f"a pattern has at most {_MAX_LABELS} names", self.span)
        for label, axis in self.factors.items():
            if label.isidentifier() and label not in self.rigid:
                self.scope.bind_axis(label, axis.size)

    def dropped(self, allowed: bool) -> list[str]:
        labels = [label for label in _flat(self.inputs[0]) if label not in _flat(self.output)]
        if labels and not allowed:
            message = f"`{self.spans[labels[0]].text}` is missing on the right of the pattern"
            raise error("E0407", message, self.spans[labels[0]], help="to combine its elements, use `reduce`")
        return labels

    def added(self, allowed: bool) -> list[str]:
        labels = [label for label in _flat(self.output) if not any(label in _flat(side) for side in self.inputs)]
        if labels and not allowed:
            message = f"`{self.spans[labels[0]].text}` is not on the left of the pattern"
            raise error("E0407", message, self.spans[labels[0]], help="to make a new axis, use `repeat`")
        return labels

    def arrange(self, value: Expr, source: Side, result: Side) -> Expr:
        return ops.rearrange(value, source, result, self.factors, self.use.span)


def _apart(labels: Sequence[str]) -> Side:
    return [[label] for label in labels]


@composite("rearrange", None)
def rearrange(use: Use) -> Expr:
    p = _Pattern(use)
    p.dropped(allowed=False)
    p.added(allowed=False)
    return p.arrange(p.operands[0], p.inputs[0], p.output)


@composite("reduce", None)
def reduce(use: Use) -> Expr:
    p = _Pattern(use, extra=1)
    how, dropped, labels = p.extra[0], p.dropped(allowed=True), _flat(p.inputs[0])
    p.added(allowed=False)
    if not isinstance(how, s.Name) or how.text not in _REDUCTIONS:
        raise unknown(
            "E0407",
            f"`reduce` cannot take `{how.span.text}`",
            how.span,
            _REDUCTIONS,
            f"it takes {', '.join(_REDUCTIONS)}",
        )
    apart = p.arrange(p.operands[0], p.inputs[0], _apart(labels))
    reduced = reductions.reduce(use, how.text, apart, [labels.index(label) for label in dropped])
    return p.arrange(reduced, _apart([label for label in labels if label not in dropped]), p.output)


@composite("repeat", None)
def repeat(use: Use) -> Expr:
    p = _Pattern(use)
    p.dropped(allowed=False)
    added, labels = p.added(allowed=True), _flat(p.output)
    thin = p.arrange(p.operands[0], p.inputs[0], [[] if label in added else [label] for label in labels])
    axes = [p.factors[label] for label in labels]
    ops.require_shape(use.scope, thin.tensor.with_axes(axes), use.span)
    return p.arrange(ops.expand(thin, axes), _apart(labels), p.output)


@composite("split", None)
def split(use: Use) -> Expr:
    p = _Pattern(use)
    p.added(allowed=False)
    dropped = p.dropped(allowed=True)
    number = p.factors[dropped[0]].size.constant if len(dropped) == 1 else None
    if number is None or not 2 <= number <= 64:
        help = "write it like `split(x, b (3 d) -> b d)`"
        raise error(
            "E0407", "`split` needs one number from 2 to 64 on the left that is not on the right", p.span, help=help
        )
    labels = _flat(p.inputs[0])
    apart, rest = (
        use.scope.named(p.arrange(p.operands[0], p.inputs[0], _apart(labels))),
        [x for x in labels if x not in dropped],
    )
    pieces = []
    for i in range(number):
        windows = [ops.AxisPart(Size.of(i), ONE, point=True) if label in dropped else None for label in labels]
        pieces.append(p.arrange(ops.window(apart, windows, use.span), _apart(rest), p.output))
    return tree.Aggregate(TupleType(tuple(piece.type for piece in pieces)), use.span, tuple(pieces))


@composite("einsum", None)
def einsum(use: Use) -> Expr:
    p = _Pattern(use)
    p.added(allowed=False)
    order, operands = list(p.factors), []
    for value, side in zip(contractions.promoted(use, p.operands), p.inputs, strict=True):
        # A diagonal repeats a label, so the factors are told apart by position here.
        positions = iter(range(len(_flat(side))))
        source = [[next(positions) for _ in group] for group in side]
        factors = {i: p.factors[label] for i, label in enumerate(_flat(side))}
        operands.append(ops.rearrange(value, source, [[i] for i in factors], factors, use.span))
    *inputs, output = (tuple(order.index(label) for label in _flat(side)) for side in (*p.inputs, p.output))
    type_ = TensorType(operands[0].tensor.dtype, tuple(p.factors[label] for label in _flat(p.output)))
    result = ops.apply(contractions.EINSUM, type_, use.span, *operands, inputs=tuple(inputs), output=output)
    return p.arrange(result, _apart(_flat(p.output)), p.output)
