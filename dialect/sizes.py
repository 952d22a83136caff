"""The size algebra: polynomials over symbols, dims and `//`, `min`, `max`, kept in a normal form.

Two sizes that normalise alike are equal for every value of their symbols. `at_least` proves a
little more, from the fact that symbols are never negative. It is sound, and not complete.
"""

from __future__ import annotations

import ast
import enum
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, lru_cache, partial, reduce
from typing import TypeVar, cast

T = TypeVar("T")


class Origin(enum.Enum):
    GENERIC = "generic"  # read from an argument
    FRESH = "fresh"  # made while the program runs, as `?k` is
    LOOP = "loop"  # a loop's counter
    BLOCK = "block"  # the number of elements under `...`


class _Atom:
    @cached_property
    def as_size(self) -> Size:
        return Size([(((cast("Atom", self), 1),), 1)])


@dataclass(frozen=True)
class Symbol(_Atom):
    """A size that is known only at run time. A loop's counter is below its `bound`."""

    name: str
    origin: Origin = Origin.GENERIC
    bound: Size | None = None

    @cached_property
    def key(self) -> str:
        # Caches outlive a function, so two functions' counters of one name must differ by their bounds.
        return f"0{self.name}:{self.origin.value}" + ("" if self.bound is None else f"<({self.bound.key})")


@dataclass(frozen=True)
class Dim(_Atom):
    """A named constant. It stays apart from its value so that coincidences can be told from proofs."""

    name: str
    value: int
    definition: Size | None = field(default=None, compare=False)  # in other dims, if it is derived

    @cached_property
    def key(self) -> str:
        return f"1{self.name}:{self.value}"


@dataclass(frozen=True)
class Call(_Atom):
    """`left // right`, `min(left, right)` or `max(left, right)`, where it does not simplify."""

    function: str
    left: Size
    right: Size

    @cached_property
    def key(self) -> str:
        return f"2{self.function}({self.left.key},{self.right.key})"


Atom = Symbol | Dim | Call
Monomial = tuple[tuple[Atom, int], ...]
Number = int | Fraction


def _monomial(powers: Iterable[tuple[Atom, int]]) -> Monomial:
    merged: dict[Atom, int] = {}
    for atom, power in powers:
        merged[atom] = merged.get(atom, 0) + power
    return tuple(sorted(((a, p) for a, p in merged.items() if p), key=lambda item: item[0].key))


def _term_order(term: tuple[Monomial, Number]) -> tuple[int, list[tuple[str, int]]]:
    return -sum(abs(p) for _, p in term[0]), [(a.key, -p) for a, p in term[0]]


class Size:
    """A sum of terms. Fractions and negative powers come only from exact division of dims."""

    __slots__ = ("key", "terms")

    def __init__(self, terms: Iterable[tuple[Monomial, Number]] = ()) -> None:
        merged: dict[Monomial, Number] = {}
        for monomial, factor in terms:
            merged[monomial] = merged.get(monomial, 0) + factor
        kept = [(m, int(f) if f.denominator == 1 else f) for m, f in merged.items() if f]
        self.terms: tuple[tuple[Monomial, Number], ...] = tuple(sorted(kept, key=_term_order) if kept[1:] else kept)
        self.key: str = "+".join(f"{f}" + "".join(f"*{a.key}^{p}" for a, p in m) for m, f in self.terms)

    @staticmethod
    def of(value: Size | Atom | Number) -> Size:
        if isinstance(value, Size):
            return value
        return value.as_size if isinstance(value, _Atom) else _number(value)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.literal == other
        return isinstance(other, Size) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Size | int) -> Size:
        other = Size.of(other)
        return Size(self.terms + other.terms) if self.terms and other.terms else self if self.terms else other

    def __neg__(self) -> Size:
        return Size((m, -f) for m, f in self.terms)

    def __sub__(self, other: Size | int) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __mul__(self, other: Size | Number) -> Size:
        other = Size.of(other)
        if "1" in (self.key, other.key):
            return other if self.key == "1" else self
        return Size((_monomial(m + n), f * g) for m, f in self.terms for n, g in other.terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: Size | int) -> Size:
        # Two dims may be equal and yet have different definitions, so only sizes without dims are looked up.
        divisor = Size.of(other)
        is_plain = self == self.concrete() and divisor == divisor.concrete()
        return (_known_quotient if is_plain else _floor_divide)(self, divisor)

    def __mod__(self, other: Size | int) -> Size:
        return self - self // other * other

    @property
    def literal(self) -> int | None:
        """The value, if this is a bare number."""
        if not self.terms:
            return 0
        monomial, factor = self.terms[0]
        return factor if not monomial and isinstance(factor, int) else None

    @property
    def constant(self) -> int | None:
        """The value, if only numbers and dims occur."""
        return None if self.symbols() else self.concrete().literal

    @property
    def atom(self) -> Atom | None:
        match self.terms:
            case ((((atom, 1),), 1),):
                return atom
        return None

    def atoms(self) -> Iterator[Atom]:
        """Every atom, the innermost first."""
        for monomial, _ in self.terms:
            for atom, _ in monomial:
                if isinstance(atom, Call):
                    yield from atom.left.atoms()
                    yield from atom.right.atoms()
                yield atom

    def symbols(self) -> list[Symbol]:
        return list(_symbols(self))

    def divisors(self) -> list[Size]:
        """The divisors that may be zero at run time, the innermost first."""
        calls = (a for a in self.atoms() if isinstance(a, Call) and a.function == "//")
        return [call.right for call in calls if not at_least(call.right, 1)]

    def rewrite(self, leaf: Callable[[Symbol | Dim], Size]) -> Size:
        if isinstance(single := self.atom, Symbol | Dim):
            return leaf(single)
        terms: list[tuple[Monomial, Number]] = []
        for monomial, factor in self.terms:
            term = Size.of(factor)
            for atom, power in monomial:
                if isinstance(atom, Call):
                    value = CALLS[atom.function](atom.left.rewrite(leaf), atom.right.rewrite(leaf))
                else:
                    value = leaf(atom)
                for _ in range(abs(power)):
                    term *= value if power > 0 else _reciprocal(value)
            terms += term.terms
        return Size(terms)

    def fold(self, number: Callable[[int], T], atom: Callable[[Atom], T | None], apply: Callable[[str, T, T], T]) -> T:
        """Computes a size that has no dims in other arithmetic, such as IR or source text.

        `atom` gives each symbol's value. For a `Call` it may give None, and the call is then folded too.
        `apply` takes "+", "*", "//", "min" or "max", and that operator's two operands.
        """

        def value(item: Atom) -> T:
            if (given := atom(item)) is not None:
                return given
            assert isinstance(item, Call)
            return apply(item.function, item.left.fold(number, atom, apply), item.right.fold(number, atom, apply))

        terms = []
        for monomial, factor in self.terms or [((), 0)]:
            factors = [value(item) for item, power in monomial for _ in range(power)]
            if factor != 1 or not factors:
                factors.append(number(int(factor)))
            terms.append(reduce(partial(apply, "*"), factors))
        return reduce(partial(apply, "+"), terms)

    def substitute(self, values: Mapping[Symbol, Size]) -> Size:
        return self.rewrite(lambda a: values[a] if isinstance(a, Symbol) and a in values else Size.of(a))

    def concrete(self) -> Size:
        """This size with each dim replaced by its value."""
        return _concrete(self)

    def expanded(self) -> Size:
        """This size with each derived dim replaced by its definition."""
        terms: list[tuple[Monomial, Number]] = []
        for monomial, factor in self.terms:
            divisors = {atom for atom, power in monomial if power < 0}
            terms += Size([(monomial, factor)]).rewrite(partial(_expand, divisors)).terms
        return Size(terms)

    def linear(self, symbol: Symbol) -> tuple[Size, Size] | None:
        """`(a, c)` if this is `a * symbol + c`, with no `symbol` in either."""
        if self.atom == symbol:
            return ONE, ZERO
        rest = self.substitute({symbol: ZERO})
        slope = self.substitute({symbol: ONE}) - rest
        return (slope, rest) if slope * Size.of(symbol) + rest == self else None

    def format(self, name: Callable[[Symbol | Dim], str]) -> str:
        text = ""
        for monomial, factor in sorted(self.terms, key=lambda term: term[1] < 0):
            alone = abs(factor) == 1 and [p for _, p in monomial] == [1] and (factor > 0 or bool(text))
            above = [_format_atom(a, name, alone) for a, p in monomial for _ in range(p)]
            below = [_format_atom(a, name, False) for a, p in monomial for _ in range(-p)]
            above = [str(abs(factor.numerator))] * (abs(factor.numerator) != 1 or not above) + above
            below = [str(factor.denominator)] * (factor.denominator != 1) + below
            sign = (" - " if text else "-") if factor < 0 else (" + " if text else "")
            text += sign + " / ".join(["*".join(above), *below])
        return text or "0"

    def __str__(self) -> str:
        return self.format(lambda a: "?" * (isinstance(a, Symbol) and a.origin is Origin.FRESH) + a.name)

    __repr__ = __str__


@lru_cache(maxsize=4096)
def _number(value: Number) -> Size:
    return Size([((), value)])


ZERO, ONE = Size.of(0), Size.of(1)


def _format_atom(atom: Atom, name: Callable[[Symbol | Dim], str], alone: bool) -> str:
    if not isinstance(atom, Call):
        return name(atom)
    left, right = atom.left.format(name), atom.right.format(name)
    if atom.function != "//":
        return f"{atom.function}({left}, {right})"
    text = " // ".join(f"({side})" if " " in side or "*" in side else side for side in (left, right))
    return text if alone else f"({text})"


@lru_cache(maxsize=4096)
def _symbols(size: Size) -> tuple[Symbol, ...]:
    return tuple(dict.fromkeys(a for a in size.atoms() if isinstance(a, Symbol)))


@lru_cache(maxsize=4096)
def _concrete(size: Size) -> Size:
    return size.rewrite(lambda a: Size.of(a.value if isinstance(a, Dim) else a))


def _expand(divisors: set[Atom], atom: Symbol | Dim) -> Size:
    if not isinstance(atom, Dim) or atom.definition is None:
        return Size.of(atom)
    definition = atom.definition.expanded()
    return Size.of(atom.value) if atom in divisors and len(definition.terms) != 1 else definition


def _reciprocal(term: Size) -> Size:
    ((monomial, factor),) = term.terms
    return Size([(tuple((a, -p) for a, p in monomial), 1 / Fraction(factor))])


def _has_whole_terms(size: Size) -> bool:
    return all(isinstance(f, int) and all(p > 0 for _, p in m) for m, f in size.terms)


def _is_whole(size: Size) -> bool:
    # Only dims may stay as divisors. `(D - 2) / n` is 0 when `D` is 2, but has no value when `n` is 0.
    divisors = (atom for monomial, _ in size.terms for atom, power in monomial if power < 0)
    return all(isinstance(atom, Dim) and atom.value for atom in divisors) and _has_whole_terms(size.concrete())


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes, start=ONE)


def _long_division(size: Size, divisor: Size) -> Size | None:
    if len(divisor.terms) == 1:
        return size * _reciprocal(divisor)
    quotient, rest, leading = ZERO, size, _reciprocal(Size(divisor.terms[:1]))
    for _ in range(4 * len(size.terms) + 4):
        if rest == 0:
            return quotient
        step = Size(rest.terms[:1]) * leading
        quotient, rest = quotient + step, rest - step * divisor
    return None


def divide_exactly(size: Size, divisor: Size) -> Size | None:
    """The quotient, where it is a whole number for every value of the symbols. It keeps what dims it can."""
    if divisor.concrete() == 0:
        return None
    for above, below in ((size, divisor), (size, divisor.concrete()), (size.concrete(), divisor.concrete())):
        if (quotient := _long_division(above, below)) is not None and _is_whole(quotient):
            return quotient
    return None


def _floor_divide(size: Size, divisor: Size) -> Size:
    value = divisor.constant
    if value is None or value == 0:
        return Size.of(Call("//", size, divisor))
    if value < 0:
        return _floor_divide(-size, -divisor)
    if (quotient := divide_exactly(size, divisor)) is not None:
        return quotient
    if divisor.literal is None or not _has_whole_terms(size):
        return Size.of(Call("//", size, divisor))
    # Whole multiples of the divisor move out, and a common factor of the rest cancels.
    outside = Size((m, f // value if not m or f % value == 0 else 0) for m, f in size.terms)
    inside = size - outside * value
    if inside.literal is not None:
        return outside
    common = math.gcd(value, *(int(f) for m, f in inside.terms if m))
    inside, value = Size((m, f // common) for m, f in inside.terms), value // common
    match inside.atom:
        case Call("//", left, right) if (right.literal or 0) > 0:
            return outside + left // (right * value)
    return outside + Size.of(Call("//", inside, Size.of(value)))


_known_quotient = lru_cache(maxsize=4096)(_floor_divide)


def cdiv(size: Size, divisor: Size | int) -> Size:
    return (size + divisor - 1) // divisor


def _choices(function: str, size: Size) -> list[Size]:
    """The sizes that `size` is the `min` or the `max` of: `max(n, 1) - 2` is the `max` of `n - 2` and `-1`."""
    for monomial, factor in size.terms:
        match monomial, factor:
            case ((Call(found, left, right) as call, 1),), 1 if found == function:
                return [size - Size.of(call) + side for side in (left, right)]
    return [size]


def _extreme(function: str, a: Size | int, b: Size | int) -> Size:
    def beats(winner: Size, loser: Size) -> bool:
        return at_least(winner, loser) if function == "max" else at_least(loser, winner)

    def ordered(sizes: Iterable[Size]) -> list[Size]:
        return sorted(sizes, key=lambda s: (not s.symbols(), s.key))

    first, second = ordered((Size.of(a), Size.of(b)))
    for winner, loser in ((first, second), (second, first)):
        if beats(winner, loser):
            return winner
    # Slices of slices would nest without end, though mostly only two of their bounds can win.
    kept: list[Size] = []
    for choice in (*_choices(function, first), *_choices(function, second)):
        if not any(beats(other, choice) for other in kept):
            kept = [*(other for other in kept if not beats(choice, other)), choice]
    return Size.of(Call(function, *(ordered(kept) if len(kept) == 2 else (first, second))))


def minimum(a: Size | int, b: Size | int) -> Size:
    return _extreme("min", a, b)


def maximum(a: Size | int, b: Size | int) -> Size:
    return _extreme("max", a, b)


CALLS: dict[str, Callable[[Size, Size], Size]] = {
    "+": Size.__add__,
    "-": Size.__sub__,
    "*": Size.__mul__,
    "//": Size.__floordiv__,
    "%": Size.__mod__,
    "cdiv": cdiv,
    "min": minimum,
    "max": maximum,
}
_PROOF_DEPTH = 6
_PROOF_STEPS = 100


@lru_cache(maxsize=4096)
def at_least(size: Size, bound: Size | int) -> bool:
    """Whether `size >= bound` can be proved."""
    return _is_natural((size - bound).concrete())


@lru_cache(maxsize=4096)
def _is_natural(size: Size) -> bool:
    # A size is a whole number, so it is enough that a bound on it exceeds -1.
    return _exceeds_minus_one(size, _PROOF_DEPTH, itertools.count())


def _never_negative(atom: Atom) -> bool:
    if not isinstance(atom, Call):
        return True
    sides = (at_least(side, 0) for side in (atom.left, atom.right))
    return any(sides) if atom.function == "max" else all(sides)


def _exceeds_minus_one(size: Size, depth: int, steps: Iterator[int]) -> bool:
    if all((f > 0 and all(_never_negative(a) for a, _ in m)) if m else f > -1 for m, f in size.terms):
        return True
    if depth == 0 or next(steps) >= _PROOF_STEPS:
        return False
    # Replace one atom by a bound on it, in the direction that can only lower the whole.
    candidates = {a: None for m, _ in size.terms for a, _ in m}
    for atom in sorted(candidates, key=lambda a: not isinstance(a, Call))[:4]:
        slope = Size((_monomial((*m, (atom, -1))), f) for m, f in size.terms if (atom, 1) in m)
        rising = all(f > 0 for _, f in slope.terms)
        if not (rising or all(f < 0 for _, f in slope.terms)) or slope == 0:
            continue
        if not all(_never_negative(a) for m, _ in slope.terms for a, _ in m):
            continue
        rest = size - slope * Size.of(atom)
        bounds, needs_all = _bounds(atom, below=rising)
        if not bounds and (remainder := _bound_by_remainder(atom, slope, below=rising)):
            slope, bounds = remainder[0], [remainder[1]]
        proofs = (_exceeds_minus_one(rest + slope * b, depth - 1, steps) for b in bounds)
        if bounds and (all(proofs) if needs_all else any(proofs)):
            return True
    return False


def _bounds(atom: Atom, below: bool) -> tuple[list[Size], bool]:
    """Bounds on an atom from one side, and whether it is only known that one of them holds."""
    match atom:
        case Symbol(bound=Size() as bound) if not below:
            return [bound.concrete() - 1], False
        case Call("min" | "max", left, right):
            return [left, right], below == (atom.function == "min")
        case Call("//", left, right) if (value := right.literal or 0) > 0:
            return [(left - (value - 1) * below) * Fraction(1, value)], False
    return [], False


def _bound_by_remainder(atom: Atom, slope: Size, below: bool) -> tuple[Size, Size] | None:
    """Where `slope * atom` is `q * (a // n * n)`, gives `q` and a bound on the rest, from `0 <= a % n < n`."""
    match atom:
        # The divisor is not 0 either, or the size would have no value.
        case Call("//", left, right) if at_least(right, 0) and (times := divide_exactly(slope, right)) is not None:
            return times, left - (right - 1) * below
    return None


def provably_equal(a: Size, b: Size) -> bool:
    """Whether two sizes are equal whatever values their symbols and dims have."""
    if a == b:
        return True
    difference = (a - b).expanded()
    if difference == 0:
        return True
    if not any(isinstance(atom, Call) for atom in difference.atoms()):
        return False
    if any(power < 0 for monomial, _ in difference.terms for _, power in monomial):
        return False
    opaque = difference.rewrite(lambda x: Size.of(Symbol(f"dim {x.name}") if isinstance(x, Dim) else x))
    return at_least(opaque, 0) and at_least(-opaque, 0)


@lru_cache(maxsize=4096)
def equal(a: Size, b: Size) -> bool:
    """Whether two sizes are equal, given the values that the dims have now."""
    return a == b or provably_equal(a.concrete(), b.concrete())


def never_equal(a: Size, b: Size) -> bool:
    if at_least(a, b + 1) or at_least(b, a + 1):
        return True
    terms = (a - b).concrete().terms
    step = math.gcd(*(int(f) for m, f in terms if m))
    return step > 1 and any(f % step for m, f in terms if not m)


@lru_cache(maxsize=4096)
def estimate(size: Size, unknown: int = 1024) -> int:
    """A stand-in value for cost models, which must decide before the sizes are known."""
    return size.rewrite(lambda a: Size.of(a.value if isinstance(a, Dim) else unknown)).literal or 0


_OPERATORS: dict[type[ast.AST], str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}


@lru_cache(maxsize=4096)
def parse(text: str) -> Size:
    """Reads back what `str` gives for a size that has no dims."""

    def read(node: ast.expr) -> Size:
        match node:
            case ast.Constant(int(value)):
                return Size.of(value)
            case ast.Name(name):
                return Size.of(Symbol(name))
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return CALLS[_OPERATORS[type(operator)]](read(left), read(right))
            case ast.Call(ast.Name("min" | "max" as name), [left, right]):
                return CALLS[name](read(left), read(right))
        raise ValueError(f"`{text}` is not a size")

    return read(ast.parse(text, mode="eval").body)
