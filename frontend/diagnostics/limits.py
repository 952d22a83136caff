"""How large a program may be. The limits lie far above real programs, and keep every stage's time and stack bounded."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from shapescript.dialect.sizes import Dim, Size, Symbol
from shapescript.dialect.types import TensorType
from shapescript.frontend.diagnostics import Failure, error
from shapescript.frontend.source import Span
from shapescript.frontend.typed.types import (
    ListType,
    StructType,
    TupleType,
    Type,
    holds_list,
    leaf_count,
    open_list,
    parts,
    sizes_in,
)


@dataclass(frozen=True)
class Limit:
    most: int
    rule: str  # This states the limit, with `{}` for the number.
    help: str | None = None

    def __str__(self) -> str:
        return self.rule.format(f"{self.most:,}")

    def exceeded(self, span: Span) -> Failure:
        return error("E0105", str(self), span, help=self.help)

    def check(self, found: int, span: Span) -> None:
        if found > self.most:
            raise self.exceeded(span)


CHARACTERS = Limit(1_000_000, "a file has at most {} characters", "pass data as arguments, and move code to imports")
FILES = Limit(256, "a program has at most {} files")
TOKENS = Limit(4096, "a statement has at most {} names, numbers and operators", "cut it into steps")
NESTING = Limit(64, "brackets, and blocks, nest at most {} deep", "give a part of it a name")
LOOPS = Limit(20, "a function's loops and comprehension ranges nest at most {} deep")
RANK = Limit(24, "a tensor has at most {} axes")
SIZE_PARTS = Limit(128, "a size, multiplied out, has at most {} names and operators", "name it with a claim, like `?k`")
TYPE_PARTS = Limit(4096, "a struct or a tuple has at most {} fields in all", "use a list, like `Block[L]`")
LIST_LEAVES = Limit(4096, "a value whose lists are built, changed or returned has at most {} tensors and numbers")
TYPE_NESTING = Limit(16, "structs, lists and tuples nest at most {} deep")
DTYPE_VARIABLES = Limit(3, "a function has at most {} dtype variables")
EXTERN_VALUES = Limit(32, "an `extern` takes at most {} values")
PRINTED_VALUES = Limit(32, "`print` takes at most {} values")
INLINED = Limit(20_000, "a function, with its calls inlined, has at most {} operations", "repeat with a `for` loop")
INLINED_NESTING = Limit(256, "calls, blocks and early exits together nest at most {} deep")
ERRORS = Limit(1000, "checking stops after {} errors")


def check_size(size: Size, span: Span) -> Size:
    if isinstance(size.atom, Symbol | Dim):
        return size
    SIZE_PARTS.check(_size_parts(size), span)
    if any(not -(2**63) <= factor < 2**63 for _, factor in size.concrete().terms):
        raise error("E0304", f"`{size}` does not fit in 64 bits", span)
    return size


def _size_parts(size: Size) -> int:
    powers = sum(abs(power) - 1 for monomial, _ in size.terms for _, power in monomial)
    return powers + sum(1 for _ in itertools.islice(size.atoms(), SIZE_PARTS.most + 1))


def _nesting(type_: Type) -> int:
    if isinstance(type_, ListType):
        return 1 + _nesting(type_.element)
    return 1 + max(map(_nesting, type_.members), default=0) if isinstance(type_, TupleType | StructType) else 0


def members(types: Iterable[Type], span: Span) -> tuple[Type, ...]:
    """Checks the member types of a new struct or tuple against the limits, one by one so that a refusal is quick."""
    found, total = [], 0
    for type_ in types:
        found.append(type_)
        total += sum(1 for _ in parts(type_))
        TYPE_PARTS.check(total, span)
        TYPE_NESTING.check(1 + _nesting(type_), span)
    return tuple(found)


def check_type(type_: Type, span: Span) -> None:
    RANK.check(max((part.rank for part in parts(type_) if isinstance(part, TensorType)), default=0), span)
    for size in dict.fromkeys(sizes_in(type_)):
        check_size(size, span)


def check_lists(type_: Type, fate: str, span: Span) -> None:
    """Checks that compiled code can handle each element of the type's lists separately.

    `fate` is a word like "returned".
    """
    if found := open_list(type_):
        message = f"a list of `{found.length}` elements cannot be {fate}, as its length is not a constant"
        raise error("E0417", message, span, help="give the length as a number or a `dim`, which `define=` can override")
    if holds_list(type_):
        LIST_LEAVES.check(leaf_count(type_), span)
