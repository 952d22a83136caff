"""Proves that values have the types asked of them, solving for generic sizes on the way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.types import BLOCK, Axis, Index, Kind, ScalarType, TensorType, implies
from shapescript.frontend.diagnostics import Failure, Label, count, error
from shapescript.frontend.rules.axes import describe, with_value
from shapescript.frontend.rules.operations import convert, merge, retype, unmerge
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import (
    ListType,
    StructType,
    TupleType,
    Type,
    map_sizes,
    parts,
    show,
    show_shape,
    solvable,
)


def members(scope: Scope, value: Expr) -> list[Expr]:
    assert isinstance(value.type, TupleType | StructType)
    if isinstance(value, tree.Aggregate):
        return list(value.members)
    whole = scope.named(value)
    return [tree.Member(member, value.span, whole, i) for i, member in enumerate(value.type.members)]


@dataclass(frozen=True)
class _Subject:
    """One value that is being matched, for messages."""

    value: Expr
    wanted: Type
    what: str
    labels: tuple[Label, ...]

    def failure(self, code: str, note: str | None, help: str | None = None) -> Failure:
        wanted, found = show(self.wanted), show(self.value.type)
        # Two files can each have a dim or a struct of one name.
        other = f"another `{found}`, defined elsewhere" if wanted == found else f"`{found}`"
        message = f"{self.what} should be `{wanted}`, but is {other}"
        return error(code, message, self.value.span, *self.labels, note=note, help=help)


class Matcher:
    """Matches values with types.

    Give it every value with `add`, then call `finish` to solve for the `unknown` symbols.
    """

    def __init__(self, scope: Scope, unknown: Iterable[Symbol] = ()) -> None:
        self.scope, self.unknown = scope, list(unknown)
        self.solved: dict[Symbol, Axis] = {}
        self.block: tuple[Axis, ...] | None = None
        self._pairs: list[tuple[Size, Axis, str, _Subject]] = []
        self._domains: list[tuple[TensorType, TensorType, _Subject]] = []

    def add(self, value: Expr, wanted: Type, what: str, *labels: Label) -> Expr:
        """Returns the value as the wanted type holds it: ints as floats, and the axes under `...` joined."""
        subject = _Subject(value, wanted, what, labels)
        value = self._adapt(value, wanted, subject)
        self._compare(value.type, wanted, "", subject)
        return value

    def _adapt(self, value: Expr, wanted: Type, subject: _Subject) -> Expr:
        match value.type, wanted:
            case ScalarType(Kind.INT), ScalarType(Kind.FLOAT):
                return convert(value, ScalarType(Kind.FLOAT).dtype)
            case TupleType(have), TupleType(want) if len(have) == len(want):
                items = [self._adapt(v, t, subject) for v, t in zip(members(self.scope, value), want, strict=True)]
                return tree.Aggregate(TupleType(tuple(item.type for item in items)), value.span, tuple(items))
            case TensorType(_, axes), TensorType() if BLOCK in self.unknown and Size.of(BLOCK) in wanted.shape:
                start = wanted.shape.index(Size.of(BLOCK))
                stop = start + len(axes) - wanted.rank + 1
                if stop < start:
                    raise subject.failure("E0401", f"it needs at least {count(wanted.rank - 1, 'axis')}")
                self.block = axes[start:stop] if self.block is None else self.block
                pairs = zip(self.block, axes[start:stop], strict=False)
                if len(self.block) != stop - start or not all(
                    self.scope.same_size(a.size, b.size, value.span) for a, b in pairs
                ):
                    raise subject.failure("E0401", f"`...` is already `{show_shape(self.block)}`")
                return merge(value, start, stop)
        return value

    def _compare(self, have: Type, wanted: Type, path: str, subject: _Subject) -> None:
        match have, wanted:
            case TensorType(), TensorType():
                if have.rank != wanted.rank:
                    raise subject.failure("E0401", f"{path}it has {count(have.rank, 'axis')}, not {wanted.rank}")
                if have.dtype is not wanted.dtype:
                    raise subject.failure(
                        "E0303", f"{path}it holds `{have.dtype}`", f"convert it with `to {wanted.dtype}`"
                    )
                for i, (a, b) in enumerate(zip(have.axes, wanted.axes, strict=True), 1):
                    if a.is_block and not b.is_block:
                        raise subject.failure("E0401", f"{path}axis {i}: `...` pairs only with itself")
                    self._pairs.append((b.size, a, f"{path}axis {i}: ", subject))
                self._domains.append((have, wanted, subject))
            case ScalarType(kind, size), ScalarType() if kind is wanted.kind:
                if wanted.size is not None:
                    if size is None:
                        raise subject.failure("E0402", "it must be a size, not any int", "declare the int as `n: size`")
                    self._pairs.append((wanted.size, Axis(size), path, subject))
            case TupleType(), TupleType() if len(have.members) == len(wanted.members):
                for i, (x, y) in enumerate(zip(have.members, wanted.members, strict=True), 1):
                    self._compare(x, y, f"{path}member {i}, ", subject)
            case StructType(), StructType() if have.origin == wanted.origin:
                for name, x, y in zip(have.fields, have.members, wanted.members, strict=True):
                    self._compare(x, y, f"{path}field `{name}`, ", subject)
            case ListType(), ListType():
                self._pairs.append((wanted.length, Axis(have.length), f"{path}its length: ", subject))
                self._compare(have.element, wanted.element, path, subject)
            case ScalarType(), TensorType():
                raise subject.failure("E0302", None, f"make a tensor with `full({show(wanted)}, x)`")
            case _:
                raise subject.failure("E0302", None)

    def finish(self) -> dict[Symbol, Size]:
        for bare in (True, False):
            for size, axis, path, subject in self._pairs:
                unsolved = [symbol for symbol in self.unknown if symbol not in self.solved]
                found = solvable(size, unsolved) if unsolved else None
                if found and bare == (size.atom is not None):
                    symbol, factor, offset = found
                    quotient = axis.size if bare else sizes.divide_exactly(axis.size - offset, factor)
                    if quotient is None or not (bare or sizes.at_least(quotient, 0)):
                        note = f"{path}{with_value(axis.size)} is not known to have the form `{size}`"
                        raise subject.failure("E0403", note, "claim that it has, with `as` and a `?` size")
                    self.solved[symbol] = axis if bare else Axis(quotient)
        for size, axis, path, subject in self._pairs:
            wanted = self.substitute(size)
            if not self.scope.same_size(axis.size, wanted, subject.value.span):
                possible = not sizes.never_equal(axis.size, wanted)
                relation = " is not known to equal" if possible else ", not"
                claim = self.result(subject.wanted)
                help = (
                    f"if they are equal, say so with `as {show_shape(claim.axes)}`"
                    if possible and isinstance(claim, TensorType)
                    else None
                )
                raise replace(subject, wanted=claim).failure(
                    "E0401", f"{path}{with_value(axis.size)}{relation} {with_value(wanted)}", help
                )
        for have, want, subject in self._domains:
            domain = Index(self.substitute(want.domain.size)) if isinstance(want.domain, Index) else want.domain
            if domain and not implies(have.domain, domain):
                message = f"{subject.what} must be `{domain}`, which is not known of this"
                labels = (describe(subject.value), *subject.labels)
                raise error("E0305", message, subject.value.span, *labels, help=f"claim it with `as {domain}`")
        return {symbol: axis.size for symbol, axis in self.solved.items()}

    def substitute(self, size: Size) -> Size:
        found = {symbol: self.solved[symbol].size for symbol in size.symbols() if symbol in self.solved}
        return size.substitute(found) if found else size

    def result(self, type_: Type, expand_block: bool = True) -> Type:
        """Substitutes the solved sizes into a type. A generic also takes the name of the axis that it was read from."""

        def axis(old: Axis) -> Sequence[Axis]:
            if old.is_block and self.block is not None and expand_block:
                return self.block
            if isinstance(atom := old.size.atom, Symbol) and atom in self.solved and old.name == atom.name:
                return [self.solved[atom]]
            return [Axis(self.substitute(old.size), old.name)]

        return map_sizes(type_, self.substitute, axis)

    def restore_block(self, value: Expr, declared: Type) -> Expr:
        """Cuts a result's joined `...` axis back into the caller's axes."""
        has_block = any(isinstance(part, TensorType) and Size.of(BLOCK) in part.shape for part in parts(declared))
        if self.block is None or not has_block:
            return value
        if isinstance(declared, TensorType):
            return retype(unmerge(value, declared.shape.index(Size.of(BLOCK)), self.block), self.result(declared))
        assert isinstance(declared, TupleType)
        items = [self.restore_block(v, t) for v, t in zip(members(self.scope, value), declared.members, strict=True)]
        return tree.Aggregate(self.result(declared), value.span, tuple(items))


def prove(scope: Scope, value: Expr, wanted: Type, what: str, *labels: Label, unknown: Iterable[Symbol] = ()) -> Expr:
    matcher = Matcher(scope, unknown)
    value = matcher.add(value, wanted, what, *labels)
    matcher.finish()
    return value
