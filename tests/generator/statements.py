"""The templates for state and flow: assignments, updates, loops, branches, early exits, structs and calls."""

from dataclasses import replace
from functools import partial

from generator.expressions import RELATIONS
from generator.programs import Function, Parameter, Statement
from generator.writer import FLOAT, INT, STATEMENTS, Unfit, Writer, template


def target(p, rank=0):
    """A variable to change. Choosing it leaves the new value's exactness open."""
    fitting = [v for v in p.variables if not v.is_fixed and v.type.rank >= rank and v.type.dtype.kind in (FLOAT, INT)]
    return p.one(*fitting, *fitting[-3:], *[v for v in fitting if not v.name.startswith("v")])


def position(p, size):
    """An index into an axis, which is nearly always in range unless the axis is empty."""
    size, whole = str(size), f"max({size}, 1)"
    choices = ["0", "-1", f"{p.one(*p.numbers)} % {whole}", f"({size}) // 2"]
    for counter, count in filter(None, p.loops):
        own = [counter, counter, f"{size} - 1 - {counter}", f"{counter} // 2"]
        choices += own * 4 if count.startswith(size) else [f"{counter} % {whole}"] * 3
    ids = [v for v in p.variables if v.type.dtype.kind is INT and v.type.rank == 1]
    if ids and p.random.random() < 0.3:
        chosen = p.one(*ids)
        counters = [counter for counter, count in filter(None, p.loops) if count == str(chosen.type.shape[0])]
        return f"({chosen}[{p.one(*counters or [0])}] to i64) % {whole}"
    return p.one(*choices)


def operand(p, x, shape):
    """A value that can be combined with a part of `x` that has this shape, or stored in it."""
    y = p.pick(*[INT] * (not x.type.dtype.is_float), exact=x.exact)
    wanted, own, text = [str(size) for size in shape], [str(size) for size in y.type.shape], y.name
    if own != wanted:
        single = [i for i in range(len(own)) if own[:i] + own[i + 1 :] == wanted]
        if single:
            axis = p.one(*single)
            text = f"{y}[{':, ' * axis}{position(p, y.type.shape[axis])}]"
        elif own and (x.exact or p.one(True, False)):
            text = f"{y}[{', '.join(position(p, size) for size in y.type.shape)}]"
        elif own:
            text = f"{p.one('sum', 'sum', 'mean')}({y})"
    return text if y.type.dtype == x.type.dtype else f"({text} to {x.type.dtype})"


def combined(p, x, old, shape):
    """A new value for `old`, which is `x` or a part of it. In a loop it grows slowly, so that it stays finite."""
    y, number = operand(p, x, shape), p.one(1, 2, -3, *p.numbers)
    exact = [y, y, f"{old} + {y}", f"{old} + {y}", f"{y} - {old}", f"{old} + {number}", f"-{old}"]
    kinked = [f"maximum({old}, {y})", f"minimum({old}, {y})", f"{old} + {y} * {operand(p, x, shape)}"]
    smooth = [f"tanh({old} + {y})", f"sin({old}) * {y}", f"{old} * 0.75 + {y} / 3", f"{old} * sigmoid({y})"]
    p.is_rounded |= not x.exact
    return p.one(*exact, *kinked, *([] if x.exact else smooth * 2))


def augmented(p, assignment):
    """Now and then, `x = x + y` becomes `x += y` or `x -= y`."""
    place, _, value = assignment.partition(" = ")
    rest = value.removeprefix(f"{place} + ")
    return assignment if rest == value else p.one(assignment, f"{place} += {rest}", f"{place} -= {rest}")


def condition(p):
    counters = [counter for counter, _ in filter(None, p.loops)]
    number = p.one(*p.numbers, *counters * 2, p.size(), "m")
    if p.random.random() < 0.55:
        return p.one(f"{number} {p.one(*RELATIONS)} {p.one(0, 1, 2, 't')}", f"{number} % 2 == 0", "(s > 0) & (m > 1)")
    x = p.pick(FLOAT, INT, exact=True)
    element = f"{x}[{', '.join(position(p, size) for size in x.type.shape)}]" if x.type.rank else x
    return p.one(f"{element} > {p.one(0, 1)}", f"any({x} > 1)", f"!all({x} < {p.one(2, 'm')})")


@template(3, STATEMENTS)
def state(p):
    """Up to three variables that start from one value, and so must not share its buffer."""
    x, exact = p.pick(FLOAT, INT), p.one(True, True, False)
    first = f"{x}[{', '.join('0' * x.type.rank)}]" if x.type.rank else x
    start = p.one("zeros(Real[])", "zeros(Real[])", "zeros(i64[])", f"ones(Real[{p.one(1, p.size())}])", first, x, x)
    exact &= x.exact or start not in (first, x)
    for _ in range(p.one(1, 2, 2, 3)):
        p.begin()
        p.exact = exact
        p.define(str(start))


@template(5, STATEMENTS)
def accumulating(p):
    """A loop that changes each of some new variables."""
    made = len(p.variables)
    state(p)
    sums = p.variables[made:]
    with loop(p):
        for x in sums:
            p.fill(1, [partial(reassigning, x=x)])


@template(8, STATEMENTS)
def reassigning(p, x=None):
    x = x or target(p)
    p.assign(x, augmented(p, f"{x} = {combined(p, x, x, x.type.shape)}"))


@template(1, STATEMENTS)
def resetting(p):
    x = target(p)
    p.assign(x, f"{x} = {p.one('zeros', 'ones')}({x.result(0).type})")


@template(2, STATEMENTS)
def overwriting(p):
    """Gives a variable the value of any other template."""
    made = len(p.variables)
    flow, p.flow = p.flow, 0
    p.fill(1)
    p.flow = flow
    y = p.one(*p.variables[made:])
    x = p.one(*[v for v in p.variables[:made] if v.layout == y.layout and not v.is_fixed and y.exact >= v.exact])
    p.begin()
    p.assign(x, f"{x} = {f'tanh({y})' if p.repeats and not x.exact else y}")


@template(8, STATEMENTS)
def updating(p):
    x = target(p, rank=1)
    items, shape = [], list(x.type.shape)
    for size in x.type.shape[: p.random.randint(1, x.type.rank)]:
        items.append(p.one(":", position(p, size), position(p, size), position(p, size)))
    shape = [size for item, size in zip([*items, *":" * 4], shape, strict=False) if item == ":"]
    place = f"{x}[{', '.join(items)}]"
    p.assign(x, augmented(p, f"{place} = {combined(p, x, place, shape)}"))


@template(4, STATEMENTS)
def scattering(p):
    """Updates the elements that ids or a mask select. The ids may repeat."""
    x = target(p, rank=1)
    axis, number = p.random.randrange(x.type.rank), p.one(1, -3, *p.numbers)
    if p.one(True, False):
        ids = f"({p.pick(INT)} to i64) % max({x.type.shape[axis]}, 1)"
        place, other = f"{x}[{':, ' * axis}{ids}]", f"{x}[{':, ' * axis}-1 - {ids}]"
    else:
        mask = p.pick(exact=True, rank=1, where=lambda v: v.layout[1] == x.layout[1][axis : axis + v.type.rank])
        place = other = f"{x}[{':, ' * axis}{mask} > 0]"
    p.assign(x, p.one(f"{place} = {number}", f"{place} = -{other}", f"{place} += {number}"))


@template(3, STATEMENTS)
def shifting(p):
    """Updates a slice from one that overlaps it."""
    x = target(p, rank=1)
    y, dots = p.one(x, x, p.pick(where=lambda v: v.layout == x.layout)), p.one("", "..., ")
    cuts = [("1:", ":-1"), (":-1", "1:"), ("::2", "::2"), ("1:-1", "2:"), (":1", "-1:")]
    cuts += [(f":{counter}", f"1:{counter} + 1") for counter, _ in filter(None, p.loops)]
    to, source = p.one(*cuts)
    p.assign(x, f"{x}[{dots}{to}] = {y}[{dots}{source}]{p.one('', ' * 2', f' + {x}[{dots}{to}]')}")


@template(3, STATEMENTS)
def swapping(p):
    x, kept = target(p), p.new
    y = p.one(*[v for v in p.variables if (v.layout, v.exact) == (x.layout, x.exact) and not v.is_fixed])
    if x.type.rank and (x == y or p.one(True, False)):
        x, y = (f"{v}[{position(p, x.type.shape[0])}]" for v in (x, y))
    p.write(p.one(f"{x}, {y} = {y}, {x}", f"{kept} = {x}\n{x} = {y}\n{y} = {kept}"))


@template(2, STATEMENTS)
def reading(p):
    """A view, which must keep its value when its tensor is updated."""
    x = p.pick(rank=1)
    axis = p.random.randrange(x.type.rank)
    return f"{x}[{':, ' * axis}{position(p, x.type.shape[axis])}]"


@template(2, STATEMENTS)
def counting(p):
    number = p.one(p.name("k"), *p.numbers[1:] * 2)
    if number in p.numbers:
        p.write(f"{number} = {p.one(f'{number} + 1', f'{number} * 2 % 5', f't - {number}')}")
    else:
        p.write(f"{number} = {p.one(0, 1, 't')}")
        p.numbers.append(number)


def loop(p):
    counter, size = p.name("i"), str(p.one(*p.pick(rank=1).type.shape))
    outer = [f"{name} + 1" for name, _ in filter(None, p.loops)]
    count = p.one(size, size, size, size, f"{size} // 2", "m", "3", *outer)
    if not count.replace("//", "").replace("+", "").replace(" ", "").isalnum() or (p.repeats and "R" in count):
        raise Unfit
    steps = [f"range({count})", f"range(1, {count}, 2)", f"range({count} - 1, -1, -1)", f"range(t + 1, {count}, m + 1)"]
    return p.inside(f"for {counter} in {p.one(count, count, p.one(*steps))}:", (counter, count))


@template(3, STATEMENTS)
def repeating(p):
    """The count comes first in the body, so that the loop ends whatever follows."""
    left = p.name("left")
    p.write(f"{left} = {p.one(2, 't', 'm')}")
    with p.inside(f"while ({left} > 0) & ({p.one('true', condition(p))}):\n    {left} -= 1"):
        p.fill(p.one(0, 1))
        p.fill(p.one(1, 2), [reassigning, updating, swapping, breaking, returning])


@template(9, STATEMENTS)
def looping(p):
    with loop(p):
        p.fill(p.one(0, 1, 2))
        p.fill(p.one(1, 2), [reassigning, updating, reassigning, updating, swapping, breaking])


@template(4, STATEMENTS)
def visiting(p):
    (name, element), item = p.one(*p.lists), p.name("item")
    by_index = p.one(True, False)
    with p.inside(f"for {item} in {2 if by_index else name}:", (item, "2") if by_index else None):
        p.declare(f"{name}[{item}]" if by_index else item, element, exact=True, is_fixed=True)
        p.fill(p.one(0, 1))
        p.fill(2, [reassigning, updating])


@template(4, STATEMENTS)
def branching(p):
    heads = [f"if {condition(p)}:", *[f"elif {condition(p)}:"] * p.one(0, 0, 1), *["else:"] * p.one(0, 1)]
    for head in heads:
        with p.inside(head):
            p.fill(p.one(0, 0, 1))
            p.fill(1, [reassigning, updating, swapping, breaking, returning])


@template(1, STATEMENTS)
def merging(p):
    """A variable that each branch makes."""
    x = p.pick()
    y = p.pick(where=lambda v: v.layout == x.layout)
    p.define(f"{p.new} = {x}\nif {condition(p)}: {p.new} = {y}\nelse: {p.new} = {p.one(x, f'{x} + {y}')}")


@template(3, STATEMENTS)
def breaking(p):
    if not p.loops:
        raise Unfit
    with p.inside(f"if {condition(p)}:"):
        p.fill(p.one(0, 0, 1), [reassigning, updating])
        p.write(p.one("break", "break", "continue"))


@template(3, STATEMENTS)
def returning(p):
    with p.inside(f"if {condition(p)}:"):
        p.fill(p.one(0, 0, 1), [reassigning, updating])
        twins = {x.name: [v for v in p.variables if v.layout == x.layout and v.exact >= x.exact] for x in p.variables}
        p.block.append(Statement("return", given={x: p.one(x, *map(str, own)) for x, own in twins.items()}))
    p.has_returned = True


@template(2, STATEMENTS)
def building(p):
    """Makes a struct, or a copy of one."""
    name = p.name("pair")
    row = p.pick(FLOAT, where=lambda v: v.type.rank == 1)
    one = p.one(p.pick(FLOAT, where=lambda v: v.type.rank == 0), f"{row}[0]")
    text = p.one(f"Pair({row}, {one})", f"Pair(one={one}, row={row})", *p.structs)
    exact = all(v.exact for v in p.variables if v.name.startswith(f"{text}.")) if text in p.structs else p.exact
    p.declare(name, p.write(f"{name} = {text}").get(name), exact)


@template(2, STATEMENTS)
def listing(p):
    """Builds a list of two structs, changes it, and reads an element back."""
    first, name, items = p.one(*p.structs), p.name("pair"), p.name("items")
    other = p.one(first, f"Pair(row=-{first}.row)", f"each(scaled, {first})", f"each(summed, {first}, {first})")
    made = p.one(f"[{first}, {other}]", f"[Pair({first}.row + i, {first}.one) for i in 2]")
    change = p.one(
        f"{items}[{p.one(0, -1, 't % 2')}] = {other}",
        f"{items}[t % 2].row *= 2",
        f"for at in 2:\n    {items}[at].one += {items}[1 - at].one",
        f"{items} = each(scaled, {items}, by=-1)",
    )
    exact = all(v.exact for v in p.variables if v.name.startswith(f"{first}."))
    types = p.write(f"{items} = {made}\n{change}\n{name} = {items}[{p.one(0, 1, 'm % 2')}]")
    p.declare(name, types.get(name), exact)


@template(1, STATEMENTS)
def checking(p):
    p.write(f"{p.pick(exact=True)} as {p.one('Small', 'Finite', 'Signed')}")


@template(4, STATEMENTS)
def calling(p):
    """Writes another function, which may change its first argument, and calls it."""
    if p.function.name.count("_") >= 2 or len(p.program.functions) >= 2:
        raise Unfit
    x, parameters, arguments = target(p), [], []
    is_mut = p.one(True, False)
    if "." in x.name and p.one(True, False):
        name = x.name.split(".")[0]
        row = next(v for v in p.variables if v.name == f"{name}.row")
        parameters.append(Parameter("pair", p.float, [str(row.type.shape[0])], is_mut=is_mut, form="struct"))
        x, chosen = replace(x, name=name), []
        arguments.append(x)
    elif x.type.rank and p.one(True, False, False):
        part = f"{x}[{position(p, x.type.shape[0])}]"
        chosen = [replace(x, name=part, type=replace(x.type, axes=x.type.axes[1:]))]
    else:
        chosen = [x]
    for v in [*chosen, *[p.pick() for _ in range(p.one(0, 1, 2))]]:
        axes = [str(size) if str(size).isalpha() else f"({size})" for size in v.type.shape]
        parameters.append(Parameter(f"x{len(parameters)}", str(v.type.dtype), axes, is_mut=is_mut and not parameters))
        arguments.append(v)
    exact = {each.name for each, v in zip(parameters, arguments, strict=True) if v.exact}
    callee = Function(f"{p.function.name}_{p.made}", parameters)
    inner = Writer(p.random, p.program, callee, exact, max(p.flow, 0.5), p.repeats)
    inner.fill(p.one(1, 2))
    inner.fill(1, [reassigning, updating, returning])
    if not is_mut or p.one(True, False):
        inner.finish(1)
    p.program.functions.append(callee)
    names = [p.name("v") for _ in callee.results]
    call = f"{callee.name}({', '.join(map(str, arguments))}, {p.one(*p.numbers)}, m{p.one('', ', s=s')})"
    p.is_rounded = False
    types = p.write(f"{', '.join(names)} = {call}" if names else call)
    for name, result in zip(names, callee.results, strict=True):
        p.declare(name, types.get(name), result.exact)


@template(1, STATEMENTS)
def inspecting(p):
    """The backends must agree on which element fails first, and in which step. What is printed is not compared."""
    x = p.pick(FLOAT, INT, exact=True)
    p.write(f'print("{x}", {x})')
    p.write(p.one(f'assert {x} < {p.one(3, 99, 99, 99)}, "{x} is {{large}}"', f"assert {p.one(*p.numbers)} < 99, 'no'"))
