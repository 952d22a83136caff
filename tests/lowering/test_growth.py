"""Work grows no faster than the job. It is counted in the IR, and each program's values are checked too."""

import pytest
import torch

import shapescript
from shapescript import compiler
from shapescript.dialect import mlir, sizes
from shapescript.dialect.context import session
from shapescript.frontend import program
from shapescript.frontend.emit import exits
from shapescript.frontend.source import Source
from shapescript.lowering import pipeline
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import Shapes
from shapescript.runtime.ssx.compiled import Training

MOVES = {
    "swap": "row = x[t]; x[t] = x[n - 1 - t]; x[n - 1 - t] = row",
    "swap at once": "x[t], x[n - 1 - t] = x[n - 1 - t], x[t]",
    "swap of columns": "y[:, t], y[:, n - 1 - t] = y[:, n - 1 - t], y[:, t]",
    "swap in a branch": "row = x[t]; if row[0] > x[0, 0]:;     x[t] = x[0];     x[0] = row",
    "copy of a row": "x[t] = x[n - 1 - t]",
    "old value": "old = x[t]; x[t] = tanh(h); h = h + old",
    "old value, computed": "old = x[t] * 2; x[t] = tanh(h); h = h + old",
    "old value by ids": "old = x[ids[t]]; x[t] = tanh(h); h = h + old",
    "read after a branch": "old = x[t]; if t % 2 == 0: x[t] = h; h = h + old",
    "read in an inner loop": "old = x[t]; for k in 2: x[t] = x[t] + old",
    "old version": "old = x; x[t] = h; h = h + old[n - 1 - t]",
}
LOOKUPS = {
    "row": "h = tanh(h + x[ids[t]])",
    "column": "h = tanh(h + y[:, ids[t]])",
    "element": "h = tanh(h + x[ids[t], 0])",
    "window": "two = [x[t // 2 + k] for k in 2]; h = tanh(h + two[0] * two[1])",
    "of a slice": "h = tanh(h + x[1::2][ids[t] % 2])",
    "in a branch": "if t % 2 == 0: h = tanh(h + x[ids[t]])",
    "through a call": "h = tanh(h + pick(x, ids[t]))",
    "of a transpose": "h = tanh(h + flipped[ids[t]])",
    "of what changes": "x[t] = tanh(x[ids[t]] + h)",
}


def looping(body):
    lines = "".join(f"        {line}\n" for line in body.split("; "))
    return f"""
fn pick(table: [v e], id: i64[]) -> [e] = table[id]

fn f(x: [n d], y: [d n], ids: i64[n]) -> ([n d], [d n], [d]):
    h, flipped = zeros([d]), rearrange(y, d n -> n d)
    for t in n:
{lines}    return x, y, h
"""


def lowered(source, device, stage, training=None):
    function = program.analyse(Source("f.ss", source)).main.functions["f"]
    return pipeline.lower(compiler._built(function, (), training, device)[0], device, stage)


def elements(module, generics):
    """The steps of its `linalg.generic` ops before fusion, or the elements that its kernels allocate after.

    Of a choice by sizes, only the side that is taken counts. A size that is found while it runs counts as 7.
    """
    (function,), shapes = mlir.functions(module), Shapes()
    given = {shapes.symbol(value).atom: n for value, n in zip(list(function.arguments)[1:], generics, strict=False)}

    def number(size):
        return size.substitute({x: sizes.Size.of(given.get(x, 7)) for x in size.symbols()}).literal

    def comparison(condition):
        """The sizes in `a >= b`."""
        test = mlir.defined_by(condition, "arith.cmpi")
        casts = [mlir.defined_by(x, "arith.index_cast") for x in test.operands] if test is not None else [None]
        return [shapes.read(cast.operands[0]) for cast in casts] if all(casts) and " sge," in str(test) else None

    def count(op):
        inner = [sum(map(count, block.operations)) for block in mlir.blocks(op) if op.name != "kernel.fused"]
        match op.operation.name:
            case "linalg.generic":
                return number(sizes.product(Generic(op, shapes).extents))
            case "kernel.fused":
                new = [x for x in op.operands if mlir.defined_by(x, "tensor.empty")]
                return sum(number(sizes.product(shapes.of(x))) for x in new)
            case "scf.for":
                return inner[0] * (7 if "breaks" in op.attributes else number(shapes.read(op.upperBound)))
            case "scf.if" if (sides := comparison(op.operands[0])) is not None:
                return inner[number(sides[0]) < number(sides[1])]
        return max(inner, default=0)

    return count(function)


def growth(source, device, small, large, training=None):
    with session():
        modules = [lowered(source, device, stage, training) for stage in ("linalg", "buffers")]
        return max(elements(module, large) / max(elements(module, small), 1) for module in modules)


def check_values(source, backend, arguments, trains):
    def outcome(name):
        own = [
            x.clone().requires_grad_(trains and x.is_floating_point()) if torch.is_tensor(x) else x for x in arguments
        ]
        results = shapescript.compile(source, backend=name).f(*own)
        results = results if isinstance(results, tuple) else (results,)
        wanted = [x for x in own if torch.is_tensor(x) and x.requires_grad]
        loss = sum(y.sin().sum() for y in results)
        return results, torch.autograd.grad(loss, wanted, materialize_grads=True) if trains else ()

    torch.testing.assert_close(outcome(backend), outcome("torch"), rtol=1e-5, atol=1e-5)


def rows():
    torch.manual_seed(0)
    return torch.randn(5, 3), torch.randn(3, 5), torch.tensor([3, 0, 3, 4, 1])


@pytest.mark.parametrize("name", MOVES)
def test_a_step_copies_only_the_parts_that_it_moves(name):
    source = looping(MOVES[name])
    assert all(growth(source, device, (1000, 4), (8000, 4)) <= 8 for device in ("cpu", "cuda"))
    check_values(source, "native", rows(), trains=False)


def test_a_swap_is_cheap_in_a_tensor_of_any_shape():
    source = """
fn f(x: [n], w: [K]) -> [(n - K + 1)]:
    y = zeros([(n - K + 1)]) + x[0]
    for t in (n - K + 1) // 2:
        y[t], y[n - K - t] = y[n - K - t], y[t]
    return y
"""
    assert growth(source, "cpu", (1000, 1), (8000, 1)) <= 8


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.sampled
def test_a_lookup_in_a_loop_adds_only_to_what_it_read(name):
    source = looping(LOOKUPS[name])
    for training in (Training((0, 1)), Training((0, 1), (0, 1, 2))):
        assert growth(source, "cpu", (1000, 4), (8000, 4), training) <= 8
    check_values(source, "native", rows(), trains=True)


CORRELATE = "fn f(x: [n], w: [K]) -> [(n - K + 1)] = [sum([x[i + k] * w[k] for k in K]) for i in n - K + 1]"
CORRELATE_2D = """
fn f(x: [n m], w: [K L]) -> [(n - K + 1) (m - L + 1)]:
    return [sum([x[i + k, j + l] * w[k, l] for k in K, l in L]) for i in n - K + 1, j in m - L + 1]
"""


@pytest.mark.parametrize(
    ("source", "small", "large", "shapes"),
    [
        (CORRELATE, (1000, 16), (8000, 16), [(9,), (3,)]),
        (CORRELATE, (1000, 985), (8000, 7985), [(9,), (7,)]),
        (CORRELATE.replace("w: [K]", "w: [2000]").replace("K", "2000"), (4000,), (32000,), [(2002,), (2000,)]),
        (CORRELATE_2D, (1000, 100, 3, 98), (8000, 100, 3, 98), [(7, 6), (2, 5)]),
    ],
    ids=["short filter", "long filter", "known filter", "two axes"],
)
@pytest.mark.sampled
def test_a_correlation_sums_over_its_shorter_axis(source, small, large, shapes):
    job = growth(source, "cpu", small, large)
    assert growth(source, "cpu", small, large, Training((0, 1), (0,))) <= 1.1 * job
    torch.manual_seed(0)
    check_values(source, "native", [torch.randn(shape) / max(shape) ** 0.5 for shape in shapes], trains=True)


UNTIL = """
fn until(x: [d], w: [d d], most: size) -> [d]:
    for t in most:
        x = tanh(x @ w) + 1
        if t == 6:
            break
    return x

fn f(x: [d], w: [d d], most: size) -> [d]:
    for t in 2:
        x = until(x, w, most)
    return until(x, w, most)
"""


@pytest.mark.parametrize("backend", ["native", "cuda-interpreter"])
@pytest.mark.sampled
def test_a_loop_that_breaks_keeps_only_the_steps_that_it_takes(backend):
    """No machine has room for the steps that it may take."""
    torch.manual_seed(0)
    check_values(UNTIL, backend, [torch.randn(12), torch.randn(12, 12) / 4, 10**15], trains=True)


EXITS = {
    "returns": "    if t == {i}:\n        return x * {i}\n",
    "returns between steps": "    y = x * 0.5\n    if y[0] * t > 9 - {i}:\n        return y\n    x = y + 1\n",
    "nested returns": "    if t > {i}:\n        x = x + 1\n        if x[0] > 4:\n            return x\n",
    "returns after a mask": "    if sum(x[x > {i}]) < t:\n        return x * {i}\n",
    "breaks": "        if t + k > {i}:\n            x = x + 1\n            if x[0] > 7:\n                break\n",
}


def exiting(name, count):
    exits = "".join(EXITS[name].format(i=i) for i in range(count))
    return f"fn f(x: [n], t: int) -> [n]:\n{'    for k in 3:' * (name == 'breaks')}\n{exits}    return -x"


@pytest.mark.parametrize("name", EXITS)
def test_early_exits_stand_side_by_side(name):
    def visits(block, depth):
        """A pass that looks into each block's ops sees an op once for each block around it."""
        return sum(depth + sum(visits(inner, depth + 1) for inner in mlir.blocks(op)) for op in block.operations)

    def cost(count):
        with session():
            module = lowered(exiting(name, count), "cpu", "ss")
            return visits(mlir.body(mlir.functions(module)[0]), 1)

    few, many = (4, 10) if name in ("nested returns", "breaks") else (10, 100)
    assert cost(many) <= 1.3 * many / few * cost(few)
    ours, oracle = (shapescript.compile(exiting(name, few), backend=backend).f for backend in ("native", "torch"))
    for t in range(-1, 12):
        assert torch.equal(ours(torch.arange(1.0, 4), t), oracle(torch.arange(1.0, 4), t))


CROSSING = """
struct Pair(d):
    row: [d]
    one: []

fn f(x: [n], t: int) -> ([n], int):
    if t == 0: return x, 1
    k, j, p = 2, n - 1, Pair(x * 2, x[0])
    if t == 1: return x, k
    y = x[x > 0]
    if t == 2: return x + sum(y), k
    q = p.row, j
    if t == 3: return x ** k, j
    if t == 4: return roll(x, j) + sum(x[:j]) + x[k] + sum(y), q[1]
    x = sum(x)
    if t == 5: return q[0] * x, 0
    return p.row * p.one, t
"""
GUARDING = """
fn f(x: [n], t: int) -> ([n], int):
    if n < 5: return x, 0
    y = ones([(n - 5)])
    if t == 1: return x, 1
    return x + sum(y), 2
"""


@pytest.mark.parametrize("source", [CROSSING, GUARDING], ids=["every kind of value", "a size that would be negative"])
def test_values_pass_from_one_exit_to_the_next(source, monkeypatch):
    monkeypatch.setattr(exits, "MOST_PATHS", 1)
    ours, oracle = (shapescript.compile(source, backend=backend).f for backend in ("native", "torch"))
    for t in range(7):
        torch.testing.assert_close(*(f(torch.tensor([1.0, -2, 3, 4]), t) for f in (ours, oracle)))
