"""The size algebra against arithmetic on integers."""

import itertools
import operator
import os
import re
from dataclasses import dataclass
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Dim, Origin, Size, Symbol

N, M = Symbol("n"), Symbol("m")
STEP = Symbol("i", Origin.LOOP, Size.of(N))
n, m, i = map(Size.of, (N, M, STEP))
D, H, E = (Size.of(Dim(name, value)) for name, value in (("D", 12), ("H", 4), ("E", 2)))
DH = Size.of(Dim("Dh", 3, sizes.divide_exactly(D, H)))
ON_INTEGERS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "cdiv": lambda a, b: (a + b - 1) // b,
    "min": min,
    "max": max,
}
POINTS = [
    {"n": a, "m": b, "i": step, "D": 12, "H": 4, "E": 2, "Dh": 3, "Z": 0}
    for a, b in itertools.product((0, 1, 2, 3, 7, 24), (0, 1, 2, 5, 24))
    for step in sorted({0, a // 2, max(a - 1, 0)})
]
examples = settings(max_examples=2000 if os.environ.get("SHAPESCRIPT_FUZZ") == "long" else 150)


@dataclass(repr=False)
class Sample:
    """A size, and its value at each point by plain arithmetic. It is None where a division by zero leaves none."""

    size: Size
    values: list

    def _repr_pretty_(self, printer, _):
        printer.text(str(self.size))


def leaf(size):
    values = [eval(str(size), {}, point) for point in POINTS]
    return Sample(size, [None if size == i and p["i"] >= p["n"] else v for p, v in zip(POINTS, values, strict=True)])


def combined(name, a, b):
    if name == "/":
        quotient = sizes.divide_exactly(a.size, b.size)
        return a if quotient is None else Sample(quotient, combined("//", a, b).values)
    if name in ("//", "%", "cdiv") and b.size.constant == 0:
        return a
    values = [
        None if x is None or y is None or (y == 0 and name in ("//", "%", "cdiv")) else ON_INTEGERS[name](x, y)
        for x, y in zip(a.values, b.values, strict=True)
    ]
    return Sample(sizes.CALLS[name](a.size, b.size), values)


def samples(*atoms):
    leaves = st.sampled_from([leaf(size) for size in (*atoms, *map(Size.of, (0, 1, 2, 3, 4, 8, -1, -3)))])
    operators = st.sampled_from([*ON_INTEGERS, "/"])
    return st.recursive(leaves, lambda inner: st.builds(combined, operators, inner, inner), max_leaves=6)


any_size, plain_size = samples(n, m, i, D, H, E, DH, Size.of(Dim("Z", 0))), samples(n, m)


def defined(*samples):
    """Each point at which all have a value, with the values."""
    return [row for row in zip(POINTS, *(s.values for s in samples), strict=True) if None not in row]


def evaluate(size, point):
    return size.rewrite(lambda atom: Size.of(point[atom.name])).literal


@examples
@given(any_size)
def test_every_form_keeps_the_value(a):
    for form in (a.size, a.size.concrete(), a.size.expanded()):
        assert [evaluate(form, point) for point, _ in defined(a)] == [value for _, value in defined(a)]


@examples
@given(any_size)
def test_the_text_has_the_value(a):
    text = compile(
        re.sub(r"\w+", lambda word: f"exact({word[0]})" if word[0] not in ("min", "max") else word[0], str(a.size)),
        "size",
        "eval",
    )
    for point, value in defined(a):
        assert eval(text, {"exact": Fraction}, point) == value


@examples
@given(plain_size)
def test_the_text_parses_back(a):
    assert sizes.parse(str(a.size)) == a.size


@examples
@given(any_size, any_size)
def test_what_is_proved_is_true(a, b):
    claims = {
        operator.ge: sizes.at_least(a.size, b.size),
        operator.eq: sizes.equal(a.size, b.size) or sizes.provably_equal(a.size, b.size),
        operator.ne: sizes.never_equal(a.size, b.size),
    }
    for relation in (relation for relation, is_proved in claims.items() if is_proved):
        assert all(relation(x, y) for _, x, y in defined(a, b))


@examples
@given(any_size)
def test_no_bound_is_proved_that_a_value_breaks(a):
    if values := [value for _, value in defined(a)]:
        assert not sizes.at_least(a.size, min(values) + 1)
        assert not sizes.at_least(-a.size, 1 - max(values))
        assert not any(sizes.never_equal(a.size, Size.of(value)) for value in {min(values), max(values)})


@examples
@given(any_size, any_size, any_size)
def test_an_exact_quotient_times_its_divisor_is_the_size(a, b, rest):
    product = combined("*", a, b)
    for size in (a, product, combined("+", product, rest)):
        if (quotient := sizes.divide_exactly(size.size, b.size)) is not None:
            for point, value, divisor, *_ in defined(size, b, a, rest):
                assert evaluate(quotient, point) * divisor == value


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (n + 1, 1 + n),
        ((n + m) * (n - m), n * n - m * m),
        (H * DH, D),
        ((n + 7) // 8, sizes.cdiv(n, 8)),
        ((2 * n + 1) // 2, n),
        (n // 2 // 3, n // 6),
        (n * H // H, n),
        (n // 8 * 8 + n % 8, n),
        (sizes.minimum(n, n + 1), n),
        (sizes.maximum(n, m), sizes.maximum(m, n)),
        (sizes.divide_exactly(n * n + n * m, n + m), n),
    ],
    ids=str,
)
def test_equalities_that_must_be_proved(a, b):
    assert sizes.provably_equal(a, b)


@pytest.mark.parametrize(
    ("a", "b"), [(n, i + 1), (n, n // 2), (n % 8, 0), (Size.of(7), n % 8), (n, sizes.minimum(n, m))], ids=str
)
def test_bounds_that_must_be_proved(a, b):
    assert sizes.at_least(a, b)


def test_a_counter_is_not_taken_for_another_of_its_name():
    assert sizes.at_least(n, i + 1)
    assert not sizes.at_least(n, Size.of(Symbol("i", Origin.LOOP, m)) + 1)


def test_equal_values_are_no_proof():
    assert sizes.equal(H, 2 * E)
    assert not sizes.provably_equal(H, 2 * E)


def test_a_symbol_never_stays_as_an_exact_divisor():
    assert sizes.divide_exactly(n * m + E - 2, n) == m
    assert sizes.divide_exactly(n, (n + H) // H) is None


def test_a_whole_sum_of_fractions_is_not_divided_term_by_term():
    size = sizes.divide_exactly(2 * DH + E, H) // 2
    assert [evaluate(form, POINTS[0]) for form in (size, size.concrete())] == [1, 1]
